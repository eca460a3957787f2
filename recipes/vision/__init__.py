"""Image classification, with one label for each image or several."""

from .recipe import MultilabelRecipe, VisionRecipe

__all__ = ["MultilabelRecipe", "VisionRecipe"]
