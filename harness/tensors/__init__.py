"""Tensors in containers, and tensors that are split among the ranks."""
