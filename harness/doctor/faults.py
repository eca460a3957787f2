"""Small runs on synthetic data, each with one real fault. A test raises unless that is healed."""

import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.numerics.self_tests import NotApplicable
from harness.reporting.summary import Summary
from harness.trainer.fit import fit

BATCH_SIZE, STEPS = 16, 40
SPOILT = 300  # The index of the bad sample.
CHILD_S = 300
MORE_THAN_ANY_DEVICE_HAS = 2**56

Loss = Callable[[Any, list[Tensor]], Tensor]


def _loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def _train(device: str, loss: Loss = _loss, spoil: str = "", folder: str | None = None) -> Summary:
    torch.manual_seed(0)
    labels = torch.arange(BATCH_SIZE * STEPS) % 4
    inputs = torch.randn(len(labels), 8) + 2 * F.one_hot(labels, 8)
    if spoil == "input":
        inputs[SPOILT, 0] = math.nan
    elif spoil == "label":
        labels[SPOILT] = 100
    layers = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 4)
    model = nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    with tempfile.TemporaryDirectory() as scratch:
        return fit(
            *(model, optimizer, loss, torch.utils.data.TensorDataset(inputs, labels)),
            batch_size=BATCH_SIZE,
            max_steps=STEPS,
            device=device,
            precision="fp32",
            deterministic=True,
            workers=0,
            run_dir=folder or scratch,
            resume="auto" if folder else False,
            quiet=True,
        )


def _require(run: Summary, incidents: dict[str, int], quarantined: int = 0) -> None:
    if (run.status, run.incidents, run.quarantined) != ("healed", incidents, quarantined):
        raise RuntimeError(run.error or f"it recorded {run.incidents}, and not {incidents}")


def _out_of_memory(device: torch.device) -> str:
    def greedy(model: nn.Module, batch: list[Tensor]) -> Tensor:
        if len(batch[0]) > BATCH_SIZE / 2:
            torch.empty(MORE_THAN_ANY_DEVICE_HAS, dtype=torch.uint8, device=device)
        return _loss(model, batch)

    _require(_train(str(device), greedy), {"out_of_memory": 1})
    return "the batch was split"


def _nan_sample(device: torch.device) -> str:
    _require(_train(str(device), spoil="input"), {"bad_sample": 1}, quarantined=1)
    return "it was set aside"


class _Corruption:
    """A loss function that fills a weight with NaN once, late in the run.

    Rollbacks do not restore objects of the harness's own classes. The call count therefore keeps
    rising, and the replay does not meet the fault again.
    """

    def __init__(self) -> None:
        self._calls = itertools.count()

    def __call__(self, model: nn.Sequential, batch: list[Tensor]) -> Tensor:
        if next(self._calls) == STEPS - 10:
            next(model.parameters()).detach().fill_(math.nan)
        return _loss(model, batch)


def _rollback(device: torch.device) -> str:
    _require(run := _train(str(device), _Corruption()), {"corrupt_state": 1})
    if run.weights_sha256 != _train(str(device)).weights_sha256:
        raise RuntimeError("the weights differ from those of a clean run")
    return "the clean run's weights"


def _bad_label(device: torch.device) -> str:
    """On a GPU this is an assert that ends the context, so it runs in a process of its own."""
    if device.type == "mps":
        raise NotApplicable("MPS does not check labels")
    with tempfile.TemporaryDirectory() as folder:
        command = sys.executable, "-P", "-m", __name__, str(device), folder
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        child = subprocess.run(command, env=environment, capture_output=True, timeout=CHILD_S)
        if child.returncode:
            last = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise RuntimeError(f"the child exited with {child.returncode}: {last}")
        run = Summary(**json.loads(Path(folder, "summary.json").read_bytes()))
    restarts = {} if device.type == "cpu" else {"device_lost": 1}
    _require(run, restarts | {"bad_sample": 1}, quarantined=1)
    return "resumed in a new process" if restarts else "an ordinary error here, and healed"


FAULT_TESTS: dict[str, Callable[[torch.device], str]] = {
    "out of memory": _out_of_memory,
    "NaN sample": _nan_sample,
    "rollback": _rollback,
    "device assert": _bad_label,
}

if __name__ == "__main__":
    _train(sys.argv[1], spoil="label", folder=sys.argv[2])
