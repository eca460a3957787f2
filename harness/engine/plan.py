"""Every decision that changes how steps run, each with the step from which it applies.

A rollback leaves the plan alone. State + plan + step number then determine the step, which is
what makes replay and resume exact.
"""

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.data.order import split_to_fit
from harness.data.samples import Layout


@dataclass
class Plan:
    # Facts about the data and the machine, which hold whatever the weights are.
    quarantine: dict[int, tuple[int, str]] = field(default_factory=dict)  # sample: (step, reason)
    screened: set[int] = field(default_factory=set)  # The part of it settled before step 0.
    size_limits: dict[int, int] = field(default_factory=dict)  # from step: padded micro-batch size
    # Decisions about one line of weights.
    lr_scales: dict[int, float] = field(default_factory=dict)  # from step: backoff
    left_out: dict[int, list[int]] = field(default_factory=dict)  # step: samples
    tolerated_steps: set[int] = field(default_factory=set)  # Their alarm was a false one.
    fp32_steps: set[int] = field(default_factory=set)
    fp32_from: int | None = None
    native_ctc_from: int | None = None

    def apply(self, step: int, layout: Layout, sizes: np.ndarray | None) -> Layout:
        """Take samples out of a step's fixed batches, and split those that would not fit."""
        left_out = self.left_out.get(step, ())
        limit = self.size_limit(step)
        parts: Layout = []
        for part in layout:
            part = [d for d in part if self.admits(d.sample, step) and d.sample not in left_out]
            if part:
                parts += [part] if limit is None else split_to_fit(sizes, part, limit)
        return parts

    def admits(self, sample: int, step: int) -> bool:
        return sample not in self.quarantine or step < self.quarantine[sample][0]

    def size_limit(self, step: int) -> int | None:
        return min((n for start, n in self.size_limits.items() if start <= step), default=None)

    def lr_scale(self, step: int) -> float:
        start = max((start for start in self.lr_scales if start <= step), default=None)
        return 1.0 if start is None else self.lr_scales[start]

    def in_fp32(self, step: int) -> bool:
        return step in self.fp32_steps or (self.fp32_from is not None and step >= self.fp32_from)

    def avoids_cudnn(self, step: int) -> bool:
        return self.native_ctc_from is not None and step >= self.native_ctc_from

    def fork(self, start: int) -> "Plan":
        """A copy for a replay from `start`, without what was decided for the weights after it.

        It shares the facts, so that none has to be found twice.
        """
        facts = self.quarantine, self.screened, self.size_limits
        shared: dict[int, Any] = {id(fact): fact for fact in facts}
        plan = copy.deepcopy(self, shared)
        plan.left_out = {step: out for step, out in plan.left_out.items() if step < start}
        plan.fp32_steps = {step for step in plan.fp32_steps if step < start}
        return plan

    def with_lr_scale(self, start: int, scale: float) -> "Plan":
        plan = self.fork(start)
        plan.lr_scales = {s: v for s, v in self.lr_scales.items() if s < start} | {start: scale}
        return plan
