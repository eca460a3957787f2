"""Healing for a training loop that the user keeps."""

from harness.guard.guard import Guard

__all__ = ["Guard"]
