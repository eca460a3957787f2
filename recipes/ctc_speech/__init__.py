"""Speech recognition with CTC."""

from .recipe import SpeechRecipe

__all__ = ["SpeechRecipe"]
