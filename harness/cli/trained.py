"""What `evaluate`, `predict` and `export` share: a trained model, and a folder for the result."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.cli.build import build_recipe, build_task
from harness.cli.published import configs_to_try, find_published
from harness.cli.trust import require_trust
from harness.config import DataConfig
from harness.devices.choice import choose_device
from harness.errors import InputError, describe
from harness.numerics.precision import choose_precision
from harness.state.checkpoints import load_trained
from harness.step.scoring import Scorer
from harness.step.transcriber import Search, Transcriber
from harness.tasks.recipe import Labels, Published, Recipe, Task


@dataclass
class Trained:
    recipe: Recipe
    task: Task
    config: dict[str, Any]
    labels: Labels
    step: int | None  # None: it is not known, as for a model from a hub.
    home: Path | None  # The run folder, or that of a checkpoint alone. None: it has no run.
    is_a_program: bool = False  # An exported one stays on the CPU.

    @classmethod
    def load(
        cls, run: Path, best: bool, trust: bool, scoring: dict[str, Any] | None = None
    ) -> "Trained":
        """`scoring` has the settings under `recipe.scoring` that replace its own."""
        run = run.expanduser()
        if published := find_published(run, trust):
            return cls._open(*published, trust, scoring)
        saved = load_trained(run, best)
        config = saved["config"]
        if "recipe" not in config:
            raise InputError(
                f"{run} is not a recipe's run, so only your program can build its model."
            )
        require_trust({key: config[key] for key in ("recipe", "model")}, run, trust)
        recipe = _recipe(config, scoring)
        task = build_task(recipe, config["model"], saved["labels"])
        try:
            task.model.load_state_dict(saved["weights"])
        except RuntimeError as error:
            detail = " ".join(str(error).split())[:300]
            raise InputError(f"The model's code no longer fits {run}. {detail}") from None
        home = run if run.is_dir() else run.parent
        home = home.parent if home.name == "checkpoints" else home
        return cls(recipe, task, config, saved["labels"], saved["step"], home)

    @classmethod
    def _open(
        cls, model: Published, run: dict[str, Any], trust: bool, scoring: dict[str, Any] | None
    ) -> "Trained":
        for config in configs_to_try(run):
            require_trust({"recipe": config["recipe"]}, Path(model.name), trust)
            recipe = _recipe(config, scoring)
            if opened := recipe.open(model):
                task, labels = opened
                return cls(recipe, task, config, labels, run.get("step"), None, bool(model.program))
        raise InputError(
            f"No recipe can run {model.name}. Give an export of ours, a `transformers` model that "
            "`model=wav2vec2` takes and that was trained to transcribe, or a `timm` classifier."
        )

    def scorer(self, data: DataConfig, device_name: str) -> Scorer:
        device = choose_device("cpu" if self.is_a_program else device_name)
        self.task.model.to(device)
        precision = choose_precision(self.config["trainer"]["precision"], device)
        return Scorer(self.task, device, precision, data)

    def transcriber(self, flag: str) -> Transcriber:
        if not isinstance(self.task, Transcriber):
            raise InputError(f"{flag} is for the speech recipe. Leave it out.")
        return self.task

    def decode_with(self, flags: dict[str, Any]) -> Search | None:
        """`flags` are the fields of a Search, with None for those that were not given."""
        if not (given := {key: value for key, value in flags.items() if value is not None}):
            return None
        if "lm" not in given and set(given) != {"beam"}:
            raise InputError("--lm-weight and --word-bonus need a language model. Give --lm too.")
        self.transcriber("--lm" if "lm" in given else "--beam").decode_with(
            search := Search(**given)
        )
        return search


def _recipe(config: dict[str, Any], scoring: dict[str, Any] | None) -> Recipe:
    node = config["recipe"]
    if scoring and "scoring" in node:
        node = node | {"scoring": node["scoring"] | scoring}
    return build_recipe(node)


def unused(folder: Path) -> Path:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} is in use. Remove it, or name another folder.")
    return folder


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder} ({describe(error)}). Name another folder."
        ) from None
