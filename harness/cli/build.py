"""Build the recipe and the model that a config names by `_target_`."""

import inspect
import sys
from typing import Any

from hydra.utils import get_object
from torch import nn

from harness.cli.compose import typed
from harness.errors import InputError, describe
from harness.recipe import Labels, Recipe, Task


def locate(node: dict[str, Any], key: str) -> tuple[Any, dict[str, Any]]:
    """The object that a config node names, and the node's other values."""
    options = dict(node)
    target = options.pop("_target_", "")
    if "" not in sys.path:
        sys.path.append("")  # The user's own modules. Last, so that they shadow nothing.
    try:
        return get_object(target), options
    except (ImportError, ValueError) as error:
        why = describe(error.__cause__ or error)
        raise InputError(
            f"Cannot import {key}._target_={target} ({why}). Check the name."
        ) from None


def build_recipe(node: dict[str, Any]) -> Recipe:
    recipe_class, options = locate(node, "recipe")
    if not (isinstance(recipe_class, type) and issubclass(recipe_class, Recipe)):
        raise InputError(f"recipe._target_={node['_target_']} is not a Recipe. Check the name.")
    return typed(recipe_class, options, "recipe.")


def build_task(recipe: Recipe, model_node: dict[str, Any], labels: Labels) -> Task:
    constructor, options = locate(model_node, "model")

    def make_model(**from_recipe: Any) -> nn.Module:
        signature = inspect.signature(constructor)
        try:
            signature.bind(**from_recipe, **options)
        except TypeError as error:
            raise InputError(
                f"The model {model_node['_target_']} does not fit this recipe or these settings: "
                f"{error}. Check model= and model.*."
            ) from None
        for name, value in options.items():
            kind = getattr(signature.parameters.get(name), "annotation", None)
            if kind in (int, float) and not (isinstance(value, int | kind) and value >= 0):
                raise InputError(
                    f"model.{name}={value} is not valid: it must be a number, 0 or more."
                )
        return constructor(**from_recipe, **options)

    return recipe.build(make_model, labels)
