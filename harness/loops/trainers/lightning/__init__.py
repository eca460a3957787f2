"""Adapts the loop of Lightning's `Trainer`."""
