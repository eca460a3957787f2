"""This Python process: its signals, its output, restarting it, and whose code runs in it."""
