"""One step as a transaction, and the state and decisions that it runs under."""
