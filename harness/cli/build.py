"""Build the recipe and the model that a config names by `_target_`."""

import dataclasses
import inspect
import sys
from typing import Any

from hydra.utils import get_object
from torch import nn

from harness.cli.compose import typed
from harness.config import DataConfig, RunConfig
from harness.data import set_aside
from harness.data.names import short_names
from harness.devices.seeding import seed_host
from harness.errors import InputError, describe
from harness.state.stored_config import OPTIONAL
from harness.tasks.recipe import Corpus, Labels, Recipe, Task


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
        raise InputError(f"Cannot import the {key} {target} ({why}). Check the name.") from None


def build_recipe(node: dict[str, Any]) -> Recipe:
    recipe_class, options = locate(node, "recipe")
    if not (isinstance(recipe_class, type) and issubclass(recipe_class, Recipe)):
        raise InputError(f"recipe._target_={node['_target_']} is not a Recipe. Check the name.")
    if not dataclasses.is_dataclass(recipe_class):
        if options:
            raise InputError(f"{node['_target_']} has options, so it must be a @dataclass.")
        return recipe_class()
    advice = "Remove it. If a model= or an experiment= has set it, give the recipe= that it is for."
    return typed(recipe_class, options, "recipe.", advice)


def build_task(recipe: Recipe, model_node: dict[str, Any], labels: Labels) -> Task:
    def make_model(**offered: Any) -> nn.Module:
        """Pass on only the arguments, such as `num_classes`, that the constructor accepts."""
        constructor, options = locate(model_node, "model")
        signature = inspect.signature(constructor)
        from_recipe = {key: value for key, value in offered.items() if key in signature.parameters}
        takes_any = any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values())
        if not from_recipe and takes_any:
            from_recipe = offered
        for name in options.pop(OPTIONAL, ()):
            if not (takes_any or name in signature.parameters):
                options.pop(name, None)
        try:
            signature.bind(**from_recipe, **options)
        except TypeError as error:
            raise InputError(
                f"The model {model_node['_target_']} does not fit this recipe or these settings: "
                f"{error}. Check model= and model.*, or remove a setting with '~model.NAME'."
            ) from None
        for name, value in options.items():
            kind = getattr(signature.parameters.get(name), "annotation", None)
            if kind in (int, float) and not (isinstance(value, int | kind) and value >= 0):
                raise InputError(
                    f"model.{name}={value} is not valid: it must be a number, 0 or more."
                )
        return constructor(**from_recipe, **options)

    return recipe.build(make_model, labels)


def build_for_training(
    config: RunConfig, resumed: dict[str, Any] | None = None
) -> tuple[Corpus, Task]:
    """Read the corpus and build the task. On resume, `resumed` is the checkpoint's metadata."""
    recipe = build_recipe(config.recipe)
    told = vars(recipe)  # A frozen dataclass would refuse an assignment.
    told["resumed_labels"] = resumed and resumed["labels"]
    corpus = _read_corpus(recipe, config.data)
    entries = [each["entry"] for each in set_aside.stored_in(resumed or {}) if each["entry"]]
    if resumed and entries and not set_aside.differs_only_in_those(corpus.train, resumed):
        # The user may have deleted quarantined samples. The recipe puts their rows back.
        told["set_aside"] = entries
        corpus = _read_corpus(recipe, config.data)
    if config.trainer.best_metric == "auto":
        config.trainer.best_metric = corpus.best_metric
    for key, choose in corpus.model_settings.items():
        if config.model.get(key) == "auto":
            config.model[key], why = choose()
            corpus.description += f"\n{why}" * bool(why)
    seed_host(config.seed, "initial weights")
    task = build_task(recipe, config.model, corpus.labels)
    for samples in (corpus.train, *corpus.validation_sets().values()):
        task.prepare(samples)
    return corpus, task


def by_validation_set(data: DataConfig) -> dict[str, DataConfig]:
    """One data config for each validation set, since a recipe reads one set at a time."""
    if not isinstance(data.valid, list):
        return {"valid": data}
    pairs = zip(short_names(data.valid), data.valid, strict=True)
    return {name: dataclasses.replace(data, valid=path) for name, path in pairs}


def _read_corpus(recipe: Recipe, data: DataConfig) -> Corpus:
    if isinstance(data.train, list) and not recipe.mixes:
        raise InputError(f"{type(recipe).__name__} reads one corpus. Give one in data.train.")
    (first, own), *others = by_validation_set(data).items()
    corpus = recipe.read(own)
    if others and corpus.valid:
        more = {name: recipe.read_test(each, corpus.labels) for name, each in others}
        corpus.named_valid = {first: corpus.valid} | more
        sizes = ", ".join(f"{name} ({len(each):,})" for name, each in corpus.named_valid.items())
        corpus.description += f"\nValidation sets: {sizes}."
    return corpus
