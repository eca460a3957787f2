"""Numerics: they work the same with healing on and off."""
