"""Image classification, with one label for each image or several."""

from .multilabel import MultilabelRecipe
from .single_label import VisionRecipe

__all__ = ["MultilabelRecipe", "VisionRecipe"]
