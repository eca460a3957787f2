"""Adapts the loop of the Transformers `Trainer`."""
