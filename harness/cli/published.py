"""Find a model that comes without a run, and the recipe that can score it."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.cli.hydra_app import config_of
from harness.cli.trust import require_own_export
from harness.errors import InputError, describe, import_extra
from harness.state.migrations import upgrade
from harness.tasks.recipe import Published

RECIPE_FILE = "recipe.json"  # In an export: its run's recipe and labels.
DESCRIPTIONS = "model.json", "config.json"
PROGRAMS = "model.onnx", "model.pt2"


def find_published(path: Path, trust: bool) -> tuple[Published, dict[str, Any]] | None:
    """Also gives what an export says of its run. None for a run, or a checkpoint."""
    folder = path.parent if path.name in PROGRAMS else path
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name := path.as_posix()) and not path.parent.exists():
        return Published(name, _read(_from_the_hub(name)), {}), {}
    described = next(filter(Path.is_file, (folder / name for name in DESCRIPTIONS)), None)
    if not described or (folder / "checkpoints").exists():
        return None
    run = {}
    if (own := folder / RECIPE_FILE).is_file():
        run = upgrade("export", own, _read(own))
    model = Published(str(folder.absolute()), _read(described), run.get("labels", {}))
    if file := next(filter(Path.is_file, [path, *(folder / name for name in PROGRAMS)]), None):
        model.about = upgrade("export", described, model.about)
        model.program = _load_program(file, trust)
    return model, run


def configs_to_try(run: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The export's own recipe, or else each of ours with its defaults."""
    names = sorted(Path(file.name).stem for file in (files("harness.conf") / "recipe").iterdir())
    for name in names[:1] if run else names:
        config = config_of([f"recipe={name}", "trainer.precision=fp32"])
        assert config is not None
        yield asdict(config) | {"recipe": run.get("recipe", config.recipe)}


def _from_the_hub(name: str) -> Path:
    hub = import_extra("huggingface_hub", "transformers")
    try:
        return Path(hub.hf_hub_download(name, "config.json"))
    except Exception as error:
        raise InputError(
            f"{name} is no folder here, and the hub gives no model of that name "
            f"({describe(error)[:200]}). Check the name."
        ) from None


def _read(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({describe(error)}). Copy it again.") from None


def _load_program(file: Path, trust: bool) -> Callable[[Tensor], Tensor]:
    if file.suffix == ".onnx":
        onnxruntime = import_extra("onnxruntime", "onnx")
    elif not trust:
        require_own_export(file)
    try:
        if file.suffix != ".onnx":
            return torch.export.load(file).module()
        session = onnxruntime.InferenceSession(file)
    except Exception as error:
        raise InputError(f"Cannot load {file} ({describe(error)}). Export it again.") from None
    name = session.get_inputs()[0].name
    return lambda inputs: torch.from_numpy(session.run(None, {name: inputs.numpy()})[0])
