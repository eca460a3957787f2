"""previews.json: what the run's page shows of its samples, while the run still has its data."""

import heapq
import itertools
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch

from harness.data import previews
from harness.data.previews import Preview
from harness.errors import Infeasible
from harness.healing.healer import Healer
from harness.healing.quarantine import shared_by
from harness.reporting.page.samples import MAX_OF_A_GROUP, grouped
from harness.state import files
from harness.state.generators import RandomState
from harness.state.run_folder import FORMAT, RunFolder
from harness.step.symptoms import Kind
from harness.step.transcriber import Transcriber
from harness.tasks.answers import confusions, differs
from harness.tasks.recipe import Row
from harness.trainer.validation import ValidationSet, Validator

MAX_BYTES = 5_000_000
MAX_S = 1.7
AT_ONCE = min(8, os.cpu_count() or 1)
WORST = 18  # Of each validation set.
CONFUSIONS = 12

Wanted = tuple[Row, Callable[[], Preview]]  # Where a preview goes, and how to make it.


class Showcase:
    def __init__(self, healer: Healer, validator: Validator) -> None:
        self.healer = healer
        self.source = healer.source
        self.validator = validator
        self.is_speech = isinstance(healer.module.task, Transcriber)
        # In a user's own loop, only their files are read. Their data set may count its reads.
        self.samples = self.source.samples if self.source.knows_its_length else None
        self.suspects: dict[int, bool] = {}  # Each with whether the model has answered.
        self.blamed: list[int] = []  # Those that have ended the run.
        self.train: dict[str, Row] = {}

    def write(self, folder: RunFolder) -> None:
        reasons = {
            s: self.healer.quarantine[s][1] for s in self.source.distinct(self.healer.quarantine)
        }
        groups = grouped(reasons, list(reasons.values()))
        may_load = self._can_be_loaded()
        left_out = ({s: self._want(s) for s in own[:MAX_OF_A_GROUP]} for own in groups.values())
        wanted = [[want for s, want in own.items() if may_load(s)] for own in left_out]
        wanted.append(list(map(self._want, self.blamed[:MAX_OF_A_GROUP])))
        wanted.append([self._want(s, is_scored=scored) for s, scored in self.suspects.items()])
        validation = []
        for name, each in self.validator.sets.items():
            if each.rows and self.validator.results:
                worst = dict(self._worst(each))
                validation.append(self._describe(name, each) | {"worst": list(worst.values())})
                loadable = (i for i, row in worst.items() if not row["problem"])
                wanted.append([(worst[i], partial(each.samples.preview, i)) for i in loadable])
        content = {
            "format": FORMAT,
            "is_speech": self.is_speech,
            "has_ids": bool(self.source.samples),
            "skipped": self._make(wanted),
            "shared": {
                p: shared_by(self.source, {*own}, self.healer.log) for p, own in groups.items()
            },
            "train": self.train,
            "validation": validation,
        }
        files.write_text(folder.previews, files.to_json(content))

    def _can_be_loaded(self) -> Callable[[int], bool]:
        """A test for the quarantined samples that are known to load, and so are safe to preview.

        Any other quarantined sample might crash or hang its decoder.
        """
        incidents = (each for each in self.healer.log.incidents if each["kind"] != Kind.LOAD)
        loaded = {name for each in incidents for name in each["evidence"].get("samples", ())}

        def can_be_loaded(sample: int) -> bool:
            is_infeasible = self.healer.quarantine[sample][1].startswith(Infeasible.PREFIX)
            return is_infeasible or self.source.id(sample) in loaded

        return can_be_loaded

    def _want(self, sample: int, **facts: Any) -> Wanted:
        row = self.train.setdefault(str(self.source.id(sample)), {"label": ""} | facts)
        if self.samples:
            row |= {"label": self.samples.label(sample), "where": self.samples.where(sample)}
            return row, partial(self.samples.preview, sample)
        return row, lambda: Preview(previews.of_file(self.source.file(sample)))

    def _worst(self, valid: ValidationSet) -> Iterator[tuple[int, Row]]:
        """By their loss, among those that the model has got wrong."""
        samples, rows = valid.samples, valid.rows
        wrong = (
            i for i, row in enumerate(rows) if differs(samples.label(i), row.get("prediction"))
        )
        for index in heapq.nlargest(WORST, wrong, key=lambda i: rows[i].get("loss", math.inf)):
            row = {key: rows[index].get(key) for key in ("prediction", "loss", "problem")}
            yield (
                index,
                row | {"id": samples.id(index), "label": samples.label(index), "is_scored": True},
            )

    def _describe(self, name: str, valid: ValidationSet) -> Row:
        pairs = Counter(
            pair
            for index, row in enumerate(valid.rows)
            if "prediction" in row and (label := valid.samples.label(index))
            for pair in confusions(label, str(row["prediction"]), self.is_speech)
        )
        counted = [[*pair, count] for pair, count in pairs.most_common(CONFUSIONS)]
        return {"name": name, "count": len(valid.rows), "confusions": counted}

    def _make(self, lists: Iterable[list[Wanted]]) -> int:
        """The lists take turns, while time and room last. Returns how many were not made."""
        turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*lists)))
        waiting, room, deadline = list(turns), MAX_BYTES, time.monotonic() + MAX_S
        is_users_code = bool(waiting and self.samples)
        aside = self.healer.module.program.aside() if is_users_code else nullcontext()
        with aside, RandomState(torch.device("cpu")).preserved(), ThreadPoolExecutor() as threads:
            while waiting and room > 0 and time.monotonic() < deadline:
                # Encoding is the slow part. Loading may run a user's code, so it stays here.
                loaded = [(row, _attempt(load)) for row, load in waiting[:AT_ONCE]]
                room -= sum(threads.map(_fill_in, loaded))
                del waiting[:AT_ONCE]
        return len(waiting)


def _attempt(load: Callable[[], Preview]) -> Preview:
    with suppress(Exception):  # The page does without it.
        return load()
    return Preview()


def _fill_in(loaded: tuple[Row, Preview]) -> int:
    """Returns the bytes that this takes."""
    row, preview = loaded
    row["label"] = row["label"] or preview.label
    with suppress(Exception):
        row["media"] = previews.data_url(preview.content) if preview.content else ""
    return len(row.get("media", ""))
