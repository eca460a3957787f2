"""Samples, their order, and how they reach a step."""
