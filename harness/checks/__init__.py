"""Find the mistakes that raise nothing. Checks only observe: `Inspector` says when each runs."""
