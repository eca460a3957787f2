"""Follow one kind of memory over a run, and decide when to search for a leak or to act.

The room is the growth so far plus what the tightest limit still leaves free. A mark is a sample
that sets a new record by at least one `unit`. A look is a search for what holds the memory; see
leaks.py.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from harness.checks.finding import Finding
from harness.devices.limits import Limit, in_words
from harness.resources.bounds import Bound
from harness.resources.leaks import Leak, Look

MARKS_IN_THE_ROOM = 64
MIN_MARK_BYTES, MAX_MARK_BYTES = 2 * 2**20, 32 * 2**20
LASTING_MARKS = 4  # Growth lasts once so many samples have each set a new record.
# A cache that is filling looks just like a leak, and only waiting tells them apart. So growth that
# may stop by itself is reported only once it has taken this share of the room.
LATE_SHARE = 0.36
EMPTIED_SHARE = 3 / 4  # For what is emptied now and then, which may not be soon enough.
LARGE_BYTES = 2**29  # What nothing ever empties is accused at this size, whatever the room.
SHORT_SHARE = 7 / 8
MAX_POINTS = 256


class Mark(NamedTuple):
    step: int
    level: float


@dataclass
class Growth:
    subject: str  # Such as "the workers' memory".
    look: Callable[[bool], Look]  # Is told whether to be thorough.
    copies: int = 1  # The processes that each hold what a look finds.

    def __post_init__(self) -> None:
        self.marks: list[Mark] = []  # Each is a `unit` above the one before.
        self.now = Mark(0, 0)
        self.limit = Limit(2**62, 2**62, "")
        self.leak: Leak | None = None  # As of the last look, also if it is a cache.
        self.is_named = False
        self.peak = 0.0  # What a step needs beyond the level between steps.
        self.samples_to_a_mark = math.inf  # At the pace of the last one.
        self._since_a_record = 0  # In samples.
        self._looking: Look | None = None
        self._looked_at = 0.0  # The growth at the last look's start.
        self._forgot_at = 0  # The last step at which marks of earlier steps were dropped.

    @property
    def size(self) -> float:
        return max(self.now.level - self.marks[0].level, 0) if self.marks else 0

    @property
    def room(self) -> float:
        return max(self.size + max(self.limit.free, 0), 1)

    @property
    def unit(self) -> float:
        return min(max(self.room / MARKS_IN_THE_ROOM, MIN_MARK_BYTES), MAX_MARK_BYTES)

    @property
    def share(self) -> float:
        """Of the room, that lasting growth has taken."""
        return self.size / self.room if len(self.marks) > 2 else 0

    @property
    def rate(self) -> float:
        """In bytes for each step, over the latest records."""
        first = self.marks[max(len(self.marks) - 1 - LASTING_MARKS, 0)]
        return max(self.now.level - first.level, 0) / max(self.now.step - first.step, 1)

    @property
    def is_bounded(self) -> bool:
        if (leak := self.leak) is None:
            return False
        fits = leak.when_full is not None and leak.when_full * self.copies < self.room
        return leak.bound == Bound.SURE or fits

    @property
    def has_stopped(self) -> bool:
        """Whether the memory has been level for half as long as it had grown.

        One more record does not count, since a few bytes may be all that it lacked. A gap where
        marks were dropped is no sign of level memory.
        """
        if not self.marks or (self.leak and self.leak.is_certain):
            return False
        floor = self.marks[-1].level - 2 * self.unit
        since = max(next(mark.step for mark in self.marks if mark.level > floor), self._forgot_at)
        return self.now.step - since > (since - self.marks[0].step) / 2

    def add(self, step: int, level: float, limit: Limit) -> bool:
        """Returns whether the sample sets a record."""
        rise = level - self.now.level
        self.now, self.limit = Mark(step, level), limit
        if self.marks and level < self.marks[0].level - self.unit:  # The program has freed much.
            self.start_afresh()
        is_a_record = self._mark_a_record()
        if len(self.marks) > MAX_POINTS:
            del self.marks[1:-LASTING_MARKS:2]
        self._since_a_record = 0 if is_a_record else self._since_a_record + 1
        is_growing = rise > 0 and self._since_a_record < LASTING_MARKS
        self.samples_to_a_mark = self.unit / rise if is_growing else math.inf
        return is_a_record

    def start_afresh(self) -> None:
        self.stop()
        self.marks = []
        self._looked_at = 0.0

    def drop_to(self, level: float) -> None:
        """Forget the marks above `level`, after the allocator has given memory back.

        Otherwise new growth would go unnoticed until it passed the old records. What is left may
        be a record itself, and it is the only one of a program that refills the pool in each step.
        """
        self.now = Mark(self.now.step, level)
        if any(mark.level > level and mark.step < self.now.step for mark in self.marks):
            self._forgot_at = self.now.step
        self.marks[1:] = [mark for mark in self.marks[1:] if mark.level <= level]
        self._mark_a_record()

    def fits(self, steps_left: int | None) -> bool:
        """Whether the run will end before the memory does."""
        return steps_left is not None and self.rate * steps_left < SHORT_SHARE * self.limit.free

    def is_short(self, steps_left: int | None) -> bool:
        """Whether the limit is near, and the run would reach it before its end."""
        if not self.share or self.now.level < self.marks[-1].level - self.unit:
            return False
        jump = self.marks[-1].level - self.marks[-2].level
        least = min(self.room / MARKS_IN_THE_ROOM + 2 * jump + self.peak, self.room / 2)
        if steps_left is None or self.is_bounded:  # It may yet fit, so wait as long as possible.
            return self.limit.free < least
        is_near = self.limit.free < least + self.room * (1 - SHORT_SHARE)
        return is_near and self.limit.free - self.rate * steps_left < least

    def investigate(self, steps_left: int | None) -> list[Finding]:
        """Begin a look if one is due, or go on with it. Then judge, if the memory still grows."""
        self.is_named = self.is_named and not self.has_stopped  # It may begin again.
        if self.is_named:
            return []
        if self._looking is None and self._is_due():
            self._looked_at = self.size
            self._looking = self.look(self.size >= self._thorough_from())
        if self._looking:
            try:
                next(self._looking)
            except StopIteration as done:
                self._looking, self.leak = None, done.value
        is_growing = self.marks[-1:] == [self.now] and not self.has_stopped
        # Wait for a look that is under way, unless memory is getting short. In that case, judge by
        # the result of the previous look.
        can_wait = self._looking and self.share < LATE_SHARE
        return self._verdict(steps_left) if is_growing and not can_wait else []

    def stop(self) -> None:
        if self._looking:
            self._looking.close()
        self._looking = None

    def describe(self) -> str:
        left = f"{in_words(max(self.limit.free, 0))} is left of {self.limit.name}"
        return f"{self.subject} has grown by {in_words(self.size)}, and {left}"

    def _mark_a_record(self) -> bool:
        """Make the latest sample a mark if it sets a record. Returns whether it does."""
        is_a_record = not self.marks or self.now.level >= self.marks[-1].level + self.unit
        if is_a_record:
            self.marks.append(self.now)
        return is_a_record

    def _thorough_from(self) -> float:
        """A little before a verdict may be due."""
        return 3 / 4 * min(LATE_SHARE * self.room, LARGE_BYTES)

    def _is_due(self) -> bool:
        if not (len(self.marks) > LASTING_MARKS or self.share >= LATE_SHARE / 2):
            return False
        sizes = 2 * self._looked_at, self._thorough_from(), 3 / 4 * LATE_SHARE * self.room
        # The room is not quite steady, so a size that a look has nearly reached counts as done.
        return any(1.1 * self._looked_at <= size < self.size for size in sizes)

    def _verdict(self, steps_left: int | None) -> list[Finding]:
        leak, rate, free, then = self.leak, self.rate, self.limit.free, self.now
        if leak is None or self.is_bounded or not rate:
            return []
        is_a_leak = leak.is_certain or (leak.bound == Bound.NONE and self.size >= LARGE_BYTES)
        latest = EMPTIED_SHARE if leak.bound == Bound.EMPTIED else LATE_SHARE
        if not (is_a_leak or self.share >= latest):
            return []
        if (fits := self.fits(steps_left)) and not is_a_leak:
            return []
        self.is_named = True
        self.stop()
        end = int(float(f"{then.step + free / rate:.2g}"))
        reaches, limit = "would reach" if fits else "reaches", in_words(self.limit.size)
        text = (
            f"{self.subject} grows by {in_words(rate)} a step, and {reaches} its limit of {limit} "
            f"near step {max(end, then.step):,}. {leak.text}"
        )
        first = self.marks[0]

        def is_refuted() -> bool:
            return self.marks[:1] == [first] and self.has_stopped

        return [Finding("memory_growth", text, is_refuted=is_refuted)]
