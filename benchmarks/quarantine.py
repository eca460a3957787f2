"""Whether a step, healthy or with an incident, costs more once the quarantine is large."""

import tempfile
import time
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import harness
from benchmarks.jobs import print_table

BATCH = 64
TIMED_STEPS = 400  # At each end of the run. Every other one has a NaN sample.
FILLING_STEPS, BAD_IN_EACH = 10_000, 5  # Between them, with samples that do not load.
STEPS = 2 * TIMED_STEPS + FILLING_STEPS


class Samples:
    def __init__(self) -> None:
        self.points = torch.from_numpy(np.random.default_rng(0).normal(size=(1009, 8))).float()

    def __len__(self) -> int:
        return STEPS * BATCH

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        (step, place), point = divmod(index, BATCH), self.points[index % len(self.points)]
        is_timed = not TIMED_STEPS <= step < STEPS - TIMED_STEPS
        if not is_timed and place < BAD_IN_EACH:
            raise harness.BadSample("it is one of many")
        is_nan = is_timed and step % 2 and place == 0
        return point * torch.nan if is_nan else point, int(point[0] > 0)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, ends = torch.nn.Linear(8, 2), []

    def note(event: str, record: Any) -> None:
        if event == "train":
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        run = harness.fit(
            model,
            torch.optim.SGD(model.parameters(), 0.01),
            lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
            Samples(),
            batch_size=BATCH,
            shuffle=False,
            max_steps=STEPS,
            clip=1.0,
            run_dir=folder,
            heal={"max_bad_share": 0.5},
            device="cpu",
            quiet=True,
            callback=note,
            log_every_steps=1,
        )
    ms = 1000 * np.diff(ends, prepend=ends[0])
    parts = {"at the start": ms[:TIMED_STEPS], "at the end": ms[-TIMED_STEPS:]}
    print(f"{run.quarantined:,} samples quarantined, in {sum(run.incidents.values()):,} incidents.")
    rows = (
        [name, *(f"{median(own[odd::2]):.1f}" for odd in (0, 1))] for name, own in parts.items()
    )
    print_table(["Median ms", "Healthy step", "Step with an incident"], rows)


if __name__ == "__main__":
    main()
