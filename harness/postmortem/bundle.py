"""The bundle: all the state and data of the failing step. docs/formats.md describes it."""

import hashlib
import inspect
import platform
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import nn

from harness import __version__
from harness.data.samples import Batch, Draw, Layout
from harness.errors import InputError
from harness.postmortem.manifest import read_manifest
from harness.state.packing import pack, unpack
from harness.state.registry import Snapshot
from harness.state.tensor_files import load_tensors, save_tensors
from harness.tensors import nest

HAS_LOSS_FN = ("fit", "Guard")  # The entry points whose bundles `harness.replay` accepts.


@dataclass
class Bundle:
    folder: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Bundle":
        return cls(*read_manifest(path))

    def state(self) -> Snapshot:
        return load_tensors(self._need("state.pt", "weights"))

    def batch(self) -> Batch:
        content = load_tensors(self._need("batch.pt", "batch"))
        layout: Layout = [[Draw(*draw) for draw in part] for part in content["layout"]]
        return Batch(layout, [unpack(part) for part in content["parts"]])

    def _need(self, name: str, what: str) -> Path:
        if not (self.folder / name).exists():
            why = " ".join(self.manifest.get("missing", []))
            raise InputError(f"{self.folder} cannot be replayed: it has no {what}. {why}".strip())
        return self.folder / name


def write_tensors(
    folder: Path, state: Snapshot | None, batch: Batch | None, limit_mb: int
) -> list[str]:
    """Write what fits, in the order of its use to a replay. Returns what had to stay out."""
    room, missing = limit_mb * 2**20, []
    over = f"did not fit into heal.max_bundle_mb={limit_mb}."
    if batch is not None:
        parts = [pack(part) for part in batch.parts]
        if nest.bytes_in(parts) > room:
            missing.append(f"The batch {over}")
        else:
            room -= nest.bytes_in(parts)
            layout = [[tuple(draw) for draw in part] for part in batch.layout]
            save_tensors(folder / "batch.pt", {"layout": layout, "parts": parts})
    if state is not None and nest.bytes_in(state) > room:
        state = {key: state[key] for key in ("step", "model", "loop") if key in state}
        missing.append(f"The optimizer's state {over}")
    if state is not None and nest.bytes_in(state) > room:
        missing.append(f"The weights {over}")
    elif state is not None:
        save_tensors(folder / "state.pt", state)
    return missing


def source_hashes(model: nn.Module, task: object) -> dict[str, str]:
    """A checksum of each Python module that defines the loss or a layer, apart from torch's."""
    loss = getattr(task, "loss_fn", type(task))
    owners = [loss, *(type(module) for module in model.modules())]
    hashes = {}
    for name in {getattr(owner, "__module__", None) or "" for owner in owners}:
        if name in sys.modules and name.partition(".")[0] != "torch":
            try:
                source = Path(inspect.getfile(sys.modules[name])).read_bytes()
            except (TypeError, OSError):  # The module has no file, as in a notebook.
                continue
            hashes[name] = hashlib.sha256(source).hexdigest()
    return hashes


def versions() -> dict[str, Any]:
    installed = {"healing-harness": __version__}
    for package in ("torch", "torchaudio", "torchvision", "numpy"):
        try:
            installed[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            installed[package] = "not installed"
    return installed | {"python": platform.python_version(), "cuda": torch.version.cuda}
