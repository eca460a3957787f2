"""Find the first operation that made a NaN or an infinity that mattered."""
