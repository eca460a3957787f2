"""What `evaluate`, `predict` and `export` share: a trained model, and a folder for the result."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.cli.build import build_recipe, build_task
from harness.cli.trust import require_trust
from harness.config import DataConfig
from harness.devices.choice import choose_device
from harness.errors import InputError, describe
from harness.numerics.precision import choose_precision
from harness.state.checkpoints import load_trained
from harness.step.scoring import Scorer
from harness.step.transcriber import Search, Transcriber
from harness.tasks.recipe import Recipe, Task


@dataclass
class Trained:
    recipe: Recipe
    task: Task
    saved: dict[str, Any]
    home: Path  # The run folder, or the folder of a checkpoint that stands alone.

    @classmethod
    def load(cls, run: Path, best: bool, trust: bool) -> "Trained":
        saved, run = load_trained(run, best), run.expanduser()
        config = saved["config"]
        if "recipe" not in config:
            raise InputError(
                f"{run} is not a recipe's run, so only your program can build its model."
            )
        require_trust({key: config[key] for key in ("recipe", "model")}, run, trust)
        recipe = build_recipe(config["recipe"])
        task = build_task(recipe, config["model"], saved["labels"])
        try:
            task.model.load_state_dict(saved["weights"])
        except RuntimeError as error:
            detail = " ".join(str(error).split())[:300]
            raise InputError(f"The model's code no longer fits {run}. {detail}") from None
        home = run if run.is_dir() else run.parent
        return cls(recipe, task, saved, home.parent if home.name == "checkpoints" else home)

    def scorer(self, data: DataConfig, device_name: str) -> Scorer:
        device, precision = choose_device(device_name), self.saved["config"]["trainer"]["precision"]
        self.task.model.to(device)
        return Scorer(self.task, device, choose_precision(precision, device), data)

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
