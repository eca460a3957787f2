"""`harness evaluate`, `predict` and `export`: what to do with a trained model."""

import itertools
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness.cli.build import build_recipe, build_task, by_validation_set, require_trust
from harness.cli.compose import with_overrides
from harness.config import DataConfig
from harness.data.names import by_set, under_set_names
from harness.devices.choice import choose_device
from harness.errors import EXIT_FAILED, InputError, describe
from harness.numerics.precision import choose_precision
from harness.recipe import Recipe, Task
from harness.state import files
from harness.state.checkpoints import load_trained
from harness.state.run_folder import FORMAT
from harness.step.scoring import Scorer

MAX_LISTED = 10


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
                f"{run} comes from harness.fit, so only your program can build its model."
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


def evaluate(
    run: Path, overrides: list[str], best: bool, output: Path | None, device: str, trust: bool
) -> int:
    trained = Trained.load(run, best, trust)
    data = with_overrides(trained.saved["config"]["data"], overrides)
    names = (trained.home / "evaluations" / str(number) for number in itertools.count(1))
    output = _unused(output or next(name for name in names if not name.exists()))
    sets = {
        name: trained.recipe.read_test(own, trained.saved["labels"])
        for name, own in by_validation_set(data).items()
    }
    rows, each = [], {}
    for name, samples in sets.items():
        trained.task.prepare(samples)
        scored = trained.scorer(data, device).score(samples)
        each[name], which = trained.task.metrics(scored), {"set": name} if len(sets) > 1 else {}
        for index, row in enumerate(scored):
            rows.append(which | row | {"id": samples.id(index), "label": samples.label(index)})
    metrics = by_set(each)

    plain = (k for row in rows for k, v in row.items() if isinstance(v, int | float | str))
    columns = [*dict.fromkeys(["id", "label", *(k for k in plain if k != "problem")]), "problem"]
    about = {
        "format": FORMAT,
        "step": trained.saved["step"],
        "data": data.valid,
        "metrics": metrics,
    }
    _make(output)
    files.write_csv(output / "samples.csv", columns, ([*map(row.get, columns)] for row in rows))
    files.write_text(output / "metrics.json", files.to_json(about, indent=2))

    print(f"{len(rows):,} samples, with the weights of step {trained.saved['step']}:")
    shown = under_set_names(each)  # The first set's plain keys would pass for the total.
    for name, value in shown.items():
        print(f"  {name:<{max(map(len, shown))}}  {value:.4g}")
    problems = [f"{row['id']}: {row['problem']}" for row in rows if "problem" in row]
    if problems:
        print(
            f"{len(problems)} could not be scored, and count as errors:",
            *problems[:MAX_LISTED],
            sep="\n  ",
        )
    print(f"Each sample's result: {output / 'samples.csv'}")
    return 0


def predict(
    run: Path, files: list[Path], best: bool, log_probs: Path | None, device: str, trust: bool
) -> int:
    """Prints a line for each file, and exits with 1 if any could not be read."""
    trained = Trained.load(run, best, trust)
    data = with_overrides(trained.saved["config"]["data"], [])
    data.cache_gb = 0
    samples = trained.recipe.read_files(files, data, trained.saved["labels"])
    trained.task.prepare(samples)
    if log_probs:
        _make(_unused(log_probs))
    rows, written = trained.scorer(data, device).predict(samples), {}
    for number, (file, row) in enumerate(zip(files, rows, strict=True)):
        if "problem" in row:
            print(f"error: {file}: {row['problem']}", file=sys.stderr)
            continue
        print(f"{file}\t{row['prediction']}")
        if log_probs:
            written[str(file)] = f"{number:04d}-{file.stem[:100]}.npy"
            np.save(log_probs / written[str(file)], row["log_probs"].numpy())
    if log_probs:
        _write_index(log_probs, {"outputs": list(trained.task.outputs()), "files": written})
    return EXIT_FAILED if any("problem" in row for row in rows) else 0


def export(run: Path, output: Path | None, best: bool, trust: bool) -> int:
    trained = Trained.load(run, best, trust)
    output = _unused(output or trained.home / "export")
    _make(output)
    with tempfile.TemporaryDirectory(dir=output) as aside:  # A failure then leaves no files.
        trained.task.export(Path(aside))
        names = sorted(file.rename(output / file.name).name for file in Path(aside).iterdir())
    print(f"Wrote the weights of step {trained.saved['step']} to {output}: {', '.join(names)}")
    return 0


def _write_index(folder: Path, index: dict[str, Any]) -> None:
    files.write_text(folder / "index.json", files.to_json({"format": FORMAT} | index, indent=2))


def _unused(folder: Path) -> Path:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} is in use. Remove it, or name another folder.")
    return folder


def _make(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder} ({describe(error)}). Name another folder."
        ) from None
