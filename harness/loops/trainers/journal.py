"""What a trainer's observers learn of a step: once, and from the attempt that counts.

Only the first attempt at a step is live. The trainer's callbacks run in it as usual, and its logs
are held until they are known to be good. Any other attempt is hidden: its calls are only written
down, and those of the one that gets committed are made afterwards.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from harness.distributed import DistContext
from harness.state.found.program import Program
from harness.step import stats

# A hook is checked for writes to the model in this many first calls, and then at each power of two.
EARLY_CALLS = 10


class Call(NamedTuple):
    place: int  # Of its batch, in the step.
    key: Hashable  # Which call of which callback it is. None for a log.
    make: Callable[[], Any]


class Attempt:
    def __init__(self, is_live: bool) -> None:
        self.is_live = is_live
        self.calls: list[Call] = []
        self.outputs: dict[int, Any] = {}  # What the trainer's step gave, by place.
        self.update: Any = None  # What the trainer's update gave.


class Journal:
    def __init__(self, program: Program, dist: DistContext) -> None:
        self.program = program
        self.dist = dist
        self.attempt = Attempt(is_live=False)
        self._params = list(program.search.model.parameters())
        self._place = 0
        self._made: Counter[Hashable] = Counter()  # Calls in the running part, by callback.
        self._told: set[Hashable] = set()  # The keys of this step's calls that have been made.
        self._logged: set[int] = set()  # The batches, by place, whose logs have been passed on.
        self._live_calls: Counter[Hashable] = Counter()
        self._writers: set[Hashable] = set()

    @property
    def is_live(self) -> bool:
        return self.program.is_live

    def begin_step(self) -> None:
        self._told = set()
        self._logged = set()
        self.begin_attempt()

    def begin_attempt(self) -> None:
        self.attempt = Attempt(self.is_live)

    def begin_part(self, place: int) -> None:
        self._place = place
        self._made.clear()

    def drop_logs(self) -> None:
        """The running batch has failed, so its logs must not be passed on."""
        calls = self.attempt.calls
        calls[:] = [call for call in calls if call.key or call.place != self._place]

    def tell(self, attempt: Attempt | None) -> None:
        """Make the calls of this attempt that the trainer has not seen yet."""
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

    def callback(self, name: tuple[int, str], function: Callable[..., Any]) -> Callable[..., Any]:
        """A callback's hook, for use inside an attempt. It runs once, unless it is a writer.

        A writer changes the model or its gradients, and so is a part of the step.
        """

        @torch.compiler.disable
        def once(*args: Any, **kwargs: Any) -> Any:
            self._made[name] += 1
            key = self._place, name, self._made[name]
            # One whose state is in the snapshots may run again, too.
            if name in self._writers or self.program.search.is_kept(name[0]):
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
        before = self._marks() if count <= EARLY_CALLS or count.bit_count() == 1 else None
        yield
        if before and before != self._marks():
            self._writers.add(name)

    def _marks(self) -> str:
        """A fingerprint of the weights, the gradients and the program's state.

        It uses norms, since a write through `.data` leaves no other sign. It is text, so that NaN
        equals NaN.
        """
        tensors = [p for p in self._params if p.requires_grad] + stats.gradient_values(self._params)
        return f"{stats.read({'norms': stats.norms(tensors)})} {self.program.count_changes()}"
