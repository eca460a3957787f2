"""How long the page of a run of 100,000 steps takes to write, with every step logged."""

import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import harness
from benchmarks.jobs import print_table
from harness.reporting.handover import Handover
from harness.trainer.showcase import Showcase

STEPS, IMAGES, BROKEN, FLIPPED = 100_000, 20_000, 500, 400


def _timed(owner: type, method: str, seconds: dict[str, float]) -> None:
    own: Callable[..., None] = getattr(owner, method)

    def timed(*arguments: Any) -> None:
        start = time.perf_counter()
        own(*arguments)
        seconds[method] = time.perf_counter() - start

    setattr(owner, method, timed)


def _data(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.arange(count) % 3
    return torch.rand(count, 3, 32, 32) + F.one_hot(labels)[..., None, None], labels


def main() -> None:
    torch.manual_seed(0)
    images, labels = _data(IMAGES)
    images[:BROKEN, 0, 0, 0] = math.nan
    labels[-FLIPPED:] = (labels[-FLIPPED:] + 1) % 3
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    seconds: dict[str, float] = {}
    _timed(Showcase, "write", seconds)
    _timed(Handover, "write_page", seconds)
    with tempfile.TemporaryDirectory() as folder:
        run = harness.fit(
            model,
            torch.optim.SGD(model.parameters(), 0.1),
            lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], reduction="none"),
            TensorDataset(images, labels),
            valid=TensorDataset(*_data(500)),
            batch_size=8,
            max_steps=STEPS,
            log_every_steps=1,
            run_dir=folder,
            quiet=True,
        )
        page = Path(folder, "report.html").read_text("utf-8")
    row = [sum(run.incidents.values()), page.count("<img"), f"{len(page) / 1e6:.1f}"]
    print_table(
        ["Incidents", "Pictures", "MB", "Seconds for the pictures", "Seconds for the page"],
        [[*row, *(f"{seconds[name]:.2f}" for name in ("write", "write_page"))]],
    )


if __name__ == "__main__":
    main()
