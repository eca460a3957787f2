"""Speech recognition with CTC over characters."""

from .recipe import SpeechRecipe

__all__ = ["SpeechRecipe"]
