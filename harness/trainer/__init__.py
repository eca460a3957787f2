"""The loop, and what surrounds it: start, resume, validation, interrupts and the end."""
