"""Every decision that changes how steps run, each with the step from which it applies.

A rollback leaves them alone. State + overrides + step number then determine the step, which is
what makes replay and resume exact. Only the healer writes to them: healer.py, with remedies.py
for one step, rollbacks.py for many, and false_alarms.py.
"""

import copy
import itertools
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from harness.data.sampler import padded_size, split_to_fit
from harness.data.samples import Draw, Draws, Layout
from harness.healing.scales import TREND_STEPS
from harness.state.schemas import Weighing


@dataclass
class Overrides:
    # Facts about the data and the machine, which hold whatever the weights are.
    quarantine: dict[int, tuple[int, str]] = field(default_factory=dict)  # sample: (step, reason)
    screened: set[int] = field(default_factory=set)  # Those of them that were excluded up front.
    # Of samples that have come back: the steps from which and until which they were out.
    absences: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    # Quarantined samples to try loading again, by the step at which that is due. Not stored: a
    # resumed run brings samples back through `readmit`.
    retries: dict[int, list[int]] = field(default_factory=dict)
    size_limits: dict[int, int] = field(default_factory=dict)  # from step: padded micro-batch size
    _weighing: list[Weighing] = field(default_factory=list)  # A list, so that forks share it.
    # step: {rank: the one that computes its part}. Not stored: a resume may bring other machines.
    stand_ins: dict[int, dict[int, int]] = field(default_factory=dict)
    # Decisions that depend on the weights, so that each branch of a trial has its own.
    lr_scales: dict[int, float] = field(default_factory=dict)  # from step: backoff
    left_out: dict[int, list[int]] = field(default_factory=dict)  # step: samples
    skipped_steps: set[int] = field(default_factory=set)  # Those of a bad stretch.
    tolerated_steps: set[int] = field(default_factory=set)  # Their alarm was a false one.
    fp32_steps: set[int] = field(default_factory=set)
    fp32_from: int | None = None
    reference_kernels_from: int | None = None
    refill_from: int | None = None  # Repeats of other samples replace those that are left out.

    @property
    def weighing(self) -> Weighing | None:
        """Of the parts of a split batch."""
        return next(iter(self._weighing), None)

    @weighing.setter
    def weighing(self, weighing: Weighing | None) -> None:
        self._weighing[:] = [weighing] if weighing else []

    def trying(self, weighing: Weighing | None) -> "Overrides":
        """The same decisions with another weighing, which neither the run nor a fork sees."""
        return replace(self, _weighing=[weighing] if weighing else [])

    def apply(self, step: int, layout: Layout, sizes: np.ndarray | None) -> Layout:
        """Take samples out of a step's fixed batches, and split those that would not fit."""
        if step in self.skipped_steps:
            return []
        left_out = self.left_out.get(step, ())
        limit = min((n for start, n in self.size_limits.items() if start <= step), default=None)
        parts: Layout = []
        for whole in layout:
            part = whole
            if self._may_lose_samples(whole, left_out):
                part = [d for d in whole if d.sample not in left_out and self._admits(d, step)]
            if part and _has_begun(self.refill_from, step):  # The others keep their rows.
                kept, repeats = set(part), itertools.cycle(part)
                part = [draw if draw in kept else next(repeats) for draw in whole]
            if part:
                parts += [part] if limit is None else self._split(step, part, sizes, limit)
        return parts

    def _may_lose_samples(self, draws: Sequence[Draw], left_out: Sequence[int]) -> bool:
        groups = left_out, self.quarantine, self.absences
        own = draws.samples if isinstance(draws, Draws) else None
        if isinstance(own, range) and sum(map(len, groups)) < len(own):
            return any(sample in own for sample in itertools.chain(*groups))
        return any(groups)

    def _split(
        self, step: int, draws: Sequence[Draw], sizes: np.ndarray | None, limit: int
    ) -> Layout:
        if self.weighing and self.weighing.get("is_shuffled") and padded_size(sizes, draws) > limit:
            draws = random.Random(step).sample(draws, len(draws))
        return split_to_fit(sizes, draws, limit)

    def exclude(self, samples: dict[int, tuple[int, str]], now: int) -> None:
        """Leave out samples that are known to be bad, each from a step and for a reason."""
        for sample, (start, reason) in samples.items():
            if sample not in self.quarantine:
                self.quarantine[sample] = max(start, now), reason
                self.screened.add(sample)

    def readmit(self, samples: list[int], now: int) -> None:
        """A replay of earlier steps still leaves them out."""
        for sample in samples:
            start, _ = self.quarantine.pop(sample)
            self.screened.discard(sample)
            self.absences.setdefault(sample, []).append((start, now))

    def retry_later(self, samples: Iterable[int], now: int) -> None:
        """Schedule another try at loading each sample. The wait doubles with each failed try."""
        for sample in samples:
            due = now + max(TREND_STEPS, now - self.quarantine[sample][0])
            self.retries.setdefault(due - due % TREND_STEPS, []).append(sample)

    def take_retries(self, now: int) -> list[int]:
        due = [
            sample for at in sorted(self.retries) if at <= now for sample in self.retries.pop(at)
        ]
        return [sample for sample in dict.fromkeys(due) if sample in self.quarantine]

    def parts_for(self, rank: int, step: int) -> list[int]:
        """The ranks whose parts of the step this one computes."""
        stand_ins = self.stand_ins.get(step, {})
        if rank in stand_ins:
            return []
        return [rank, *(other for other, stand_in in stand_ins.items() if stand_in == rank)]

    def _admits(self, draw: Draw, step: int) -> bool:
        if any(start <= step < end for start, end in self.absences.get(draw.sample, ())):
            return False
        return draw.sample not in self.quarantine or step < self.quarantine[draw.sample][0]

    def left_out_since(self, start: int) -> int:
        return sum(len(samples) for step, samples in self.left_out.items() if step >= start)

    def lr_scale(self, step: int) -> float:
        start = max((start for start in self.lr_scales if start <= step), default=None)
        return 1.0 if start is None else self.lr_scales[start]

    def in_fp32(self, step: int) -> bool:
        return step in self.fp32_steps or _has_begun(self.fp32_from, step)

    def uses_reference_kernels(self, step: int) -> bool:
        return _has_begun(self.reference_kernels_from, step)

    def fork(
        self,
        start: int,
        lr_scale: float | None = None,
        lr_from: int | None = None,
        skip: Iterable[int] = (),
    ) -> "Overrides":
        """A copy for a replay from `start`, without what was decided for single steps after it.

        It shares the facts about data and machine, so that none has to be found twice. `lr_scale`
        holds from `lr_from`, or else from `start`.
        """
        facts: list[Any] = [self.quarantine, self.screened, self.absences, self.retries]
        facts += self.size_limits, self._weighing, self.stand_ins
        shared: dict[int, Any] = {id(fact): fact for fact in facts}
        fork = copy.deepcopy(self, shared)
        fork.left_out = {step: out for step, out in fork.left_out.items() if step < start}
        fork.fp32_steps = {step for step in fork.fp32_steps if step < start}
        fork.skipped_steps.update(skip)
        if lr_scale is not None:
            start = start if lr_from is None else lr_from
            earlier = {step: scale for step, scale in self.lr_scales.items() if step < start}
            fork.lr_scales = earlier | {start: lr_scale}
        return fork


def _has_begun(start: int | None, step: int) -> bool:
    return start is not None and step >= start
