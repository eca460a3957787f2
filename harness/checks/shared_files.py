"""Find training samples that are also validation samples, by their files or indices.

Comparing the model's inputs would miss these samples if augmentation changes them.
"""

import filecmp
import stat
import time
import zlib
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from harness.checks.finding import Finding
from harness.data.samples import DatasetSamples, Samples, behind_subsets

MAX_SAMPLES, BUDGET_S = 20_000, 0.1  # For each split. `harness check` reads them all.
READ_BYTES, COMPARED_BYTES = 4096, 2**16
A_FEW = 0.005  # Of the validation samples. Many a public corpus shares that many.


def shared_samples(train: Samples, valid: Samples) -> Iterator[Finding]:
    held_out = _by_key(valid)
    trained_on = _by_key(train) if held_out else {}
    pairs = ((trained_on[key], held_out[key]) for key in held_out if key in trained_on)
    shared = [(own, other) for own, other in pairs if _is_same(train.file(own), valid.file(other))]
    if shared:
        own, other = shared[0]
        yield Finding(
            "validation_overlap",
            f"At least {len(shared):,} of the {len(valid):,} validation samples are also trained "
            f"on, so validation flatters the model: sample {valid.id(other)} is {train.id(own)} of "
            "the training data. Take them out of one split.",
            is_mistake=len(shared) > A_FEW * len(valid),
        )


def _by_key(samples: Samples) -> dict[Hashable, int]:
    """The indices of as many samples as there is time for, from all over the set."""
    deadline, count = time.monotonic() + BUDGET_S, len(samples)
    found: dict[Hashable, int] = {}
    by_file: dict[Path, list[tuple[Hashable, int]]] = {}
    for index in np.random.default_rng(0).choice(count, min(count, MAX_SAMPLES), False).tolist():
        if file := samples.file(index):
            with suppress(OSError):  # Loading the sample reports that.
                by_file.setdefault(file, []).append((_fingerprint(file), index))
        elif isinstance(samples, DatasetSamples):
            data, place = behind_subsets(samples.dataset, index)
            found[id(data), place] = index
        if time.monotonic() > deadline:
            break
    for own in by_file.values():
        for fingerprint, index in own:
            # Only their names tell the segments of one file apart.
            name = samples.id(index) if len(own) > 1 else ""
            if isinstance(name, str):
                found[fingerprint, samples.label(index), name] = index
    return found


def _fingerprint(file: Path) -> Hashable:
    if not stat.S_ISREG((status := file.stat()).st_mode):
        raise OSError  # Opening a pipe would block.
    with file.open("rb", buffering=0) as opened:
        opened.seek(max(0, status.st_size - READ_BYTES) // 2)
        return status.st_size, zlib.crc32(opened.read(READ_BYTES))


def _is_same(one: Path | None, other: Path | None) -> bool:
    if not (one and other) or one == other:
        return True
    return one.stat().st_size > COMPARED_BYTES or filecmp.cmp(one, other, shallow=False)
