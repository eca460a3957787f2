"""What a host's observers learn of a step: once, and from the attempt that counts.

Only the first attempt at a step is live. The host's callbacks run in it as usual, and its logs
are held until they are known to be good. Any other attempt is hidden: its calls are only written
down, and those of the one that gets committed are made afterwards.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from harness.distributed import DistContext
from harness.step import stats

EARLY_CALLS = 10  # A callback is watched for writes in these, and then whenever its calls double.


class Call(NamedTuple):
    place: int  # Of its batch, in the step.
    key: Hashable  # Which call of which callback it is. None for a log.
    make: Callable[[], Any]


@dataclass
class Attempt:
    calls: list[Call] = field(default_factory=list)
    outputs: dict[int, Any] = field(default_factory=dict)  # What the host's step gave, by place.
    update: Any = None  # What the host's update gave.
    effects: Any = None  # From `SideEffects.rewind`, once another attempt has followed.


class SideEffects:
    """State that a step adds to for the sake of observers, such as metrics. By default, none."""

    def mark(self) -> None:
        """A step begins."""

    def rewind(self) -> Any:
        """Before a further attempt. Returns the effects of the last one."""

    def settle(self, effects: Any) -> None:
        """Leave what there was at `mark`, and these effects if they are not None."""


class Journal:
    def __init__(self, model: torch.nn.Module, effects: SideEffects, dist: DistContext) -> None:
        self.effects, self.dist = effects, dist
        self.attempt = Attempt()
        self.is_live = False
        self.step = -1  # The one that the host is at.
        self._params = list(model.parameters())
        self._place = 0
        self._made: Counter[Hashable] = Counter()  # Calls in the running part, by callback.
        self._told: set[Hashable] = set()  # The keys of this step's calls that have been made.
        self._logged: set[int] = set()  # The batches, by place, whose logs have been passed on.
        self._committed: list[Attempt] = []  # Of this step. A trial has several.
        self._has_hidden = False
        self._live_calls: Counter[Hashable] = Counter()
        self._writers: set[Hashable] = set()

    def open(self, step: int) -> None:
        self.step, self._has_hidden = step, False
        self._told, self._logged, self._committed = set(), set(), []
        self.effects.mark()

    def go_live(self) -> None:
        if self._has_hidden:
            self.settle(None)
        self.attempt, self.is_live = Attempt(), True

    def begin_hidden(self) -> None:
        self.attempt.effects = self.effects.rewind()
        self.attempt, self._has_hidden = Attempt(), True

    def begin_part(self, place: int) -> None:
        self._place = place
        self._made.clear()

    def drop_logs(self) -> None:
        """Those of the running batch, which has failed."""
        calls = self.attempt.calls
        calls[:] = [call for call in calls if call.key or call.place != self._place]

    def commit(self, step: int) -> int | None:
        """Returns a number by which `committed` finds the attempt, if it is of the host's step."""
        self.is_live = False
        if step != self.step:
            return None
        self._committed.append(self.attempt)
        return len(self._committed) - 1

    def committed(self, number: int | None) -> Attempt | None:
        return None if number is None else self._committed[number]

    def settle(self, attempt: Attempt | None) -> bool:
        """Leave the side effects of this attempt alone. Returns whether it was a plain live one."""
        if attempt and not self._has_hidden:
            return True
        self.attempt.effects = self.effects.rewind()
        self.effects.settle(attempt and attempt.effects)
        self._has_hidden = False
        return False

    def tell(self, attempt: Attempt | None) -> None:
        """Make the calls of this attempt that the host has not seen yet."""
        calls = attempt.calls if attempt else []
        logs = [call for call in calls if call.key is None and call.place not in self._logged]
        # A log may be a collective, so all ranks make the same number or none.
        if len(set(self.dist.all_gather(len(logs)))) == 1:
            self._logged.update(call.place for call in logs)
            for call in logs:
                call.make()
        for call in calls:
            if call.key is not None and call.key not in self._told:
                self._told.add(call.key)
                call.make()

    def log(self, function: Callable[..., Any]) -> Callable[..., None]:
        """`function`, for use inside an attempt."""
        return partial(self._hold, function)

    @torch.compiler.disable
    def _hold(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.attempt.calls.append(Call(self._place, None, partial(function, *args, **kwargs)))

    def callback(self, name: Hashable, function: Callable[..., Any]) -> Callable[..., Any]:
        """The same for a callback. One that writes to gradients or weights is part of the step."""

        @torch.compiler.disable
        def once(*args: Any, **kwargs: Any) -> Any:
            self._made[name] += 1
            key = self._place, name, self._made[name]
            if name in self._writers:
                return function(*args, **kwargs)
            if not self.is_live:
                call = Call(self._place, key, partial(function, *args, **kwargs))
                return self.attempt.calls.append(call)
            if key in self._told:  # For an earlier piece of a split batch.
                return None
            self._told.add(key)
            with self._watching(name):
                return function(*args, **kwargs)

        return once

    @contextmanager
    def _watching(self, name: Hashable) -> Iterator[None]:
        count = self._live_calls[name] = self._live_calls[name] + 1
        before = self._norms() if count <= EARLY_CALLS or count.bit_count() == 1 else None
        yield
        if before and before != self._norms():
            self._writers.add(name)

    def _norms(self) -> str:
        """Values, since a write through `.data` leaves no other sign. As text, NaN equals NaN."""
        tensors = [p for p in self._params if p.requires_grad] + stats.gradient_values(self._params)
        return str(stats.read({"norms": stats.norms(tensors)}))
