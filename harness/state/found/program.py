"""All that a user's program changes besides its model and optimizers, as a part of the registry.

The user's loop and the harness have control in turns. What changes while the loop has control is a
*gap* between steps, which a replay has to repeat. What changes in a step is undone with that step.
A change that can be neither repeated nor undone lowers the `Ladder`, which limits what the healer
may run again.

A step's first attempt is *live*: it is the one that the program would have made without the
harness. Any other attempt is *hidden*, and its output is held back. heap.py explains *looks*, and
places.py explains *places*.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import Tensor

from harness.devices.private_names import without_dispatch_modes
from harness.state import schemas
from harness.state.found import mending, stored_heap
from harness.state.found.gaps import Cursor, Gap, Gaps
from harness.state.found.heap import Change, Heap
from harness.state.found.held_output import Addition, Calls, holding_output
from harness.state.found.ladder import Rung
from harness.state.found.obstacles import Obstacles
from harness.state.found.places import Entries, Items, Place, as_number, is_dense
from harness.state.found.search import Search
from harness.state.found.tensor_watch import Copies, Moves, Slot, is_small
from harness.state.found.walk import Found, is_inside
from harness.state.registry import Snapshot
from harness.state.savepoint import Savepoint

CLOSE_LOOKS = (0, 1, 2, 4, 8, 16, 32)  # The steps of an attempt in which all places are compared.
LOOK_EVERY_STEPS = 50  # Later, that happens this often.
# The next walk is due after this many steps for each object that the last one met, or sooner if the
# loop has made something new.
STEPS_PER_OBJECT = 2
# This many bytes of new tensors and arrays make a walk due, because only a walk releases the
# objects that the program has dropped.
MAX_NEW_BYTES = 2**24
QUICK_OBJECTS = 4000  # With more, most of the close looks come without a walk.


class Saved:
    """The program's state in a snapshot.

    This is a plain object and not a container, so that the snapshot shares its contents and does
    not copy them.
    """

    def __init__(self, heap: Heap, tensors: Copies, cursor: Cursor, log: list[Change]) -> None:
        self.copies = heap.copies()
        self.newest = heap.newest()
        self.tensors = tensors
        self.cursor = cursor
        self.log = log

    def bytes_dropped_by(self, later: "Saved") -> int:
        """The size of what the program had dropped by `later`, and this snapshot keeps alive."""
        changed = ((p, c) for p, c in self.copies.items() if later.copies.get(p, c) is not c)
        return sum(place.bytes_dropped(copy, later.copies[place]) for place, copy in changed)


class Program:
    def __init__(self, search: Search) -> None:
        self.search = search
        self.heap = search.heap
        self.tensors = search.tensors
        self.obstacles = Obstacles(search.heap)
        self.ladder = self.obstacles.ladder
        self.savepoint = Savepoint(search.model, search.fixed)
        self.gaps = Gaps()
        self.is_live = False  # Whether the running attempt is its step's first, with its output.
        # The step before which the loop edited the model, if the edit was noticed only after that
        # step had begun.
        self.edited_before: int | None = None
        self._undone: set[Slot] = set()  # The step writes to these, so each savepoint holds them.
        self._held: set[Slot] = set()  # By the savepoint of the running attempt.
        self._held_at = 0  # The cursor's `inner_moves` when that savepoint was taken.
        self._written: set[Slot] = set()  # By that attempt.
        self._cursor = Cursor()
        self._log: list[Change] = []  # Since the running step began.
        self._progress: dict[int, list[Change]] = {}  # By step: of its first failed attempt.
        self._is_settled = True  # Whether all places were compared since the loop had control.
        self._steps = self._next_walk = 0
        self._latest = -1  # The step that the loop has come with last.
        self._untouched: int | None = None  # That step, until anything is restored or attempted.
        self._unattempted: int | None = None  # That step, until its first attempt.
        self._has_run: int | None = None  # A step whose only attempt has failed.
        self._calls: Calls = []  # For the output of the latest attempt that was hidden.
        self._live_reached = -1, 0  # A step, and a stage of its live attempt.
        self._is_committed = False  # Whether the cursor's step has been committed.
        # Late changes that were noticed after the commit. They go into the next gap.
        self._late: list[Change] = []
        # Late changes that were noticed before the commit, each with the gap that it was put in.
        # They are taken for the loop's, but an attempt may have made them.
        self._doubtful: dict[Place, Gap] = {}
        self._takes_a_risk = False
        self._told_to = 0  # All steps before this one have had their output written.
        self._wiring: list[Any] | None = None  # As it was when the loop got control.
        self._changed_arguments: dict[int, Any] = {}

    @property
    def rung(self) -> Rung:
        """The ladder's rung, but at least REDO after `risk_a_redo`, until the step is committed."""
        return max(self.ladder.rung, Rung.REDO) if self._takes_a_risk else self.ladder.rung

    # Taking turns with the loop.

    def take_over(self, step: int, arguments: Iterable[Found] = ()) -> int:
        """The loop hands over, before `step` or inside it. Returns that step's count of gaps."""
        self.search.arguments = list(arguments)
        is_new = step != self._latest
        self._latest = step
        looks_closely = is_new and (
            self._steps in CLOSE_LOOKS or not self._steps % LOOK_EVERY_STEPS
        )
        if is_new and not self._steps:
            self.heap.start_afresh()
        moves = self.tensors.moves() if self.search.has_a_loop else None
        gap = self._record_gap(step, looks_closely, moves)
        is_rewired = self._wiring is not None and self._wiring != self.search.wiring()
        self._wiring = None
        self._note_edits(step, gap, ["its hooks or its optimizer's state"] if is_rewired else [])
        has_new_roots = gap.moves and self.search.keep_the_owners_of(gap.moves.averages)
        if is_rewired or has_new_roots or (looks_closely and self._needs_a_walk()):
            self._walk()
        return self._cursor.changes

    def begin(self, step: int) -> None:
        """The loop has come with the first batch of this step."""
        self.gaps.begin(step)
        self._log = []
        self._untouched = self._unattempted = step
        self.obstacles.watch_old_graphs()

    def hand_back(self, is_a_new_step: bool = True) -> None:
        """The loop has control again."""
        self._is_settled &= self._steps in CLOSE_LOOKS or not is_a_new_step
        self._look(is_thorough=self._is_settled and is_a_new_step)
        if self.search.has_a_loop:
            self.note_a_late_edit()
            self.tensors.hand_back()
        if is_a_new_step:
            self._steps += 1
            self._wiring = self.search.wiring() if self.search.has_a_loop else None
            self.obstacles.stop_watching_graphs()

    def note_a_late_edit(self, doubts: list[float] | None = None) -> None:
        """The loop may have edited the model before this step, which a `Seal` shows only now."""
        if self.tensors.finds_a_late_edit(doubts):
            self.obstacles.between_steps(self._latest, [], ["the model"])
            self.edited_before = self._latest

    @contextmanager
    def own_step(self, step: int) -> Iterator[None]:
        """Surrounds each step of the run. Without a user's loop, nothing else marks the turns."""
        if self.search.has_a_loop:
            yield
            return
        self._go_on_from(step)
        self.take_over(step)
        self.begin(step)
        yield
        self.hand_back()

    @contextmanager
    def own_gap(self, step: int) -> Iterator[None]:
        """Our own loop calls the user's code in this block, as a validation or a callback."""
        self._go_on_from(step)
        self._look(is_thorough=True)
        self.tensors.take_checksums()
        wiring = self.search.wiring()
        yield
        edited = ["its hooks or what it trains"] if wiring != self.search.wiring() else []
        self._note_edits(step, self._record_gap(step, True, self.tensors.moves()), edited)

    # An attempt at a step.

    def arrive(self, step: int) -> bool:
        """Bring the state to the start of this step. False means that it was left untouched."""
        if step in (self._untouched, self._has_run):
            return False
        start = self.gaps.before_the_start(step)
        if self._cursor.step == step and self._cursor.changes > start:
            self._undo()
        self._look(is_thorough=False)
        self.catch_up(step, start)
        self._log = []
        return True

    def catch_up(self, step: int, count: int | None = None) -> None:
        """Repeat the first `count` gaps of this step, or all, as far as the state lacks them."""
        gaps = self.gaps.of(step)[:count]
        _, changed, inner, outer = self._cursor if self._cursor.step == step else Cursor()
        with without_dispatch_modes():  # A tracer is to see the step's operations alone.
            for index, gap in enumerate(gaps[changed:], changed):
                self._look(is_thorough=False)
                # A follower's new value comes from its old one, which the changes may replace.
                pulled = self.tensors.pulled(gap.moves) if gap.moves else {}
                values = {
                    s: v for s, v in pulled.items() if index >= (inner if s.is_read else outer)
                }
                self._log += self.heap.repeat(gap.changes)
                self.tensors.write(values)
        self._cursor = Cursor(step, *(max(n, len(gaps)) for n in (changed, inner, outer)))

    def jump(self, earlier: Saved | schemas.FoundState, start: int, step: int) -> None:
        """Set the Python state for a step that is taken out of order, as in a trial.

        The loop may have handed the step its data through variables, so all gaps from `start` up to
        `step` are repeated. `earlier` is the state of step `start`. The weights and their followers
        stay as they are.
        """
        if not (isinstance(earlier, Saved) and self.search.has_a_loop):
            return
        self._look(is_thorough=True)
        self.heap.write(earlier.copies.items())
        self.heap.watch_as_new(earlier.newest)
        done = earlier.cursor.changes if earlier.cursor.step == start else 0
        for gap in [gap for each in range(start, step) for gap in self.gaps.of(each)][done:]:
            self.heap.repeat(gap.changes)
        self._cursor = earlier.cursor if step == start else Cursor()
        self._log = []

    def take_savepoint(self, watches_weights: bool) -> None:
        self._held = set(self._undone)
        self._held_at = self._cursor.inner_moves
        self._written = set()
        self.savepoint.take(watches_weights, [slot.look_up() for slot in self._held])

    def attempt(self, step: int, may_be_live: bool) -> bool:
        """An attempt begins, or goes on. Returns whether it is live."""
        self.is_live = may_be_live and (self.is_live or self._unattempted == step)
        self._untouched = None
        self._is_committed = False
        if self.is_live:
            self._unattempted = None
        return self.is_live

    @contextmanager
    def hidden(self) -> Iterator[Calls]:
        with holding_output(self.heap.outputs) as self._calls:
            yield self._calls

    def reaches(self, step: int, stage: int) -> None:
        """Note that the running attempt has reached `stage`.

        If the live attempt got as far, it has already written its output up to here. A hidden
        attempt then drops the `Addition`s that it has held back, or they would appear twice.
        """
        if self.is_live:
            self._live_reached = step, stage
        elif self._live_reached[0] == step and stage <= self._live_reached[1]:
            self._calls[:] = [call for call in self._calls if not isinstance(call, Addition)]

    @contextmanager
    def aside(self) -> Iterator[None]:
        """The user's code may be called in this block. Its output and Python state are dropped."""
        before = self.state_dict()
        try:
            with holding_output(self.heap.outputs):
                yield
        finally:
            self.load_state_dict(before)

    def risk_a_redo(self) -> None:
        """Allow a redo on any rung, because the attempt has raised.

        The redo may leave a trace in state that cannot be restored, but without it the run is lost.
        """
        self._takes_a_risk = not self.obstacles.uses_an_old_graph

    def commit(self, step: int) -> None:
        if self._cursor.changes < len(self.gaps.of(step)):
            self.catch_up(step)
        self._is_settled &= self.is_live or self.search.has_a_loop
        self.is_live = self._takes_a_risk = False
        self._is_committed = True
        self._doubtful = {}

    def tell(self, step: int, held: Calls | None) -> None:
        """Write the `held` output of a committed step, unless that step's output is out already."""
        if step >= self._told_to:
            self._told_to = step + 1
            for call in held or ():
                call()

    def reject(self, step: int) -> bool:
        """Undo what restoring the savepoint has not. Returns whether the undo was complete."""
        self.is_live = False
        self._untouched = None
        self._look(is_thorough=True)
        if step not in self._progress:
            self._progress[step] = list(filter(None, map(mending.finite_part, self._log)))
        is_exact = self.search.has_a_loop or not any(change.is_late for change in self._log)
        self._undo()
        if self.rung < Rung.REDO:
            self._has_run = step
        self._cursor = self._cursor._replace(inner_moves=self._held_at)
        self._undone |= self._written
        return is_exact and self._held.issuperset(self._written)

    def finds_a_repeated_change(self) -> bool:
        """Whether the attempt has changed a place whose earlier change was ascribed to the loop.

        If so, that earlier change was really the failed attempt's. It is removed from its gap, and
        only a replay can take it back.
        """
        if not self._doubtful:
            return False
        known = len(self._log)
        self._look(is_thorough=False)
        repeated = {change.place for change in self._log[known:]} & self._doubtful.keys()
        for place in repeated:
            changes = self._doubtful.pop(place).changes
            changes[:] = [each for each in changes if not (each.is_late and each.place is place)]
        return bool(repeated)

    def count_changes(self) -> int:
        """How many the running attempt has made so far."""
        self._look(is_thorough=True)
        return len(self._log)

    def counters(self, since: int) -> dict[str, int]:
        """The whole numbers that this attempt has set, after `count_changes` gave `since`."""
        self._look(is_thorough=True)
        changes = (change for change in self._log[since:] if isinstance(change.place, Entries))
        pairs = (zip(change.names(), change.added(), strict=True) for change in changes)
        return {name: value for name, (_, value) in chain(*pairs) if type(value) is int}

    def amounts(self, since: int) -> dict[str, float]:
        """What this attempt has added to each number, and how many rows to each list."""
        self._look(is_thorough=True)
        added: dict[str, float] = {}
        for change in (change for change in self._log[since:] if change.before is not None):
            if isinstance(change.place, Items):
                rows = (len(v) if getattr(v, "ndim", 0) else 1 for _, v in change.added())
                added[change.place.path] = sum(rows)
            elif isinstance(change.place, Entries):
                for name, (key, value) in zip(change.names(), change.added(), strict=True):
                    added[name] = as_number(value) - as_number(change.before.get(key))
        return added

    def progress_in(self, step: int) -> list[str]:
        """The names of what the step's first failed attempt had changed."""
        changes = (change for change in self._progress.get(step, ()) if change.before is not None)
        return list(dict.fromkeys(name for change in changes for name in change.names()))

    def tensors_set_before(self, step: int) -> set[str]:
        """The variables to which the loop has just given a tensor with an axis."""
        changes = (
            c for gap in self.gaps.of(step) for c in gap.changes if isinstance(c.place, Entries)
        )
        pairs = chain(*(zip(change.names(), change.added(), strict=True) for change in changes))
        return {name for name, (_, value) in pairs if is_dense(value) and value.ndim}

    def move_on(self, step: int) -> None:
        """Repeat the finite changes of the step's first failed attempt, so that counters advance.

        A loop that skips a bad step by itself would keep those changes too.
        """
        if step != self._has_run:
            self._log += self.heap.repeat(self._progress.get(step, []))

    def rewind(self, earlier: Saved) -> None:
        """The weights have gone back to this state. The program's counters go on."""
        self._look(is_thorough=True)
        mending.mend(self.heap, earlier.copies)
        self.tensors.restore(earlier.tensors)

    def state_arguments(self, step: int) -> dict[int | str, Any]:
        """The arguments of this step's call that hold state, because a step has changed them.

        A repeated call has to get these very objects, or it would change only a recorded copy.
        """
        given = (found for gap in self.gaps.of(step) for found in gap.arguments)
        return {each.key: each.value for each in given if id(each.value) in self._changed_arguments}

    def forget_before(self, step: int) -> None:
        self.gaps.keep_only(range(step, sys.maxsize))
        self._progress = {each: made for each, made in self._progress.items() if each >= step}

    # As a part of the registry.

    def checked_tensors(self) -> dict[str, Tensor]:
        return self.tensors.checked_tensors()

    def state_dict(self) -> Saved:
        self._look(is_thorough=True)
        return Saved(self.heap, self.tensors.copies(), self._cursor, list(self._log))

    def load_state_dict(self, saved: Saved | schemas.FoundState) -> None:
        self._untouched = None
        self._look(is_thorough=True)
        if not isinstance(saved, Saved):
            stored_heap.from_disk(self.search, saved)
            self._cursor = Cursor()
            self._log = []
            return
        self.heap.write(saved.copies.items())
        self.heap.watch_as_new(saved.newest)
        self.tensors.restore(saved.tensors)
        self._written = set()
        self._cursor = saved.cursor
        self._log = list(saved.log)

    def for_disk(self, snapshot: Snapshot, with_frozen_weights: bool) -> Snapshot:
        saved, model = snapshot["found"], snapshot["model"]
        if not isinstance(saved, Saved):
            return snapshot
        if with_frozen_weights and self.search.fixed:
            model = model | {"weights": self.search.all_weights(model["weights"], saved.tensors)}
        found = stored_heap.to_disk(self.search, saved.copies, saved.tensors)
        return snapshot | {"found": found, "model": model}

    def _go_on_from(self, step: int) -> None:
        """Our own loop takes the steps after a rollback anew, with gaps of their own."""
        if step <= self._latest:
            self.gaps.keep_only(range(step + 1))
            self.catch_up(step)

    def _record_gap(self, step: int, is_thorough: bool, moves: Moves | None) -> Gap:
        changes = self.heap.changes(is_thorough)
        if self._is_settled:
            changes = [change._replace(is_late=False) for change in changes]
        self._is_settled = is_thorough
        self._log += changes
        arguments = self.search.arguments
        if self.search.has_a_loop:
            named = [found for found in arguments if found.key is not None]
            gap = Gap(self._late + changes + self.heap.follow(arguments), moves, named)
            self._late = []
        else:  # A late change is far more likely to be a step's.
            gap = Gap([change for change in changes if not change.is_late], moves)
        if gap.changes or moves or self.search.has_a_loop:
            self.gaps.add(step, gap)
        count = len(self.gaps.of(step))
        self._cursor = Cursor(step, count, count, count)
        self._is_committed = False
        if self.gaps.has_begun(step) and gap.moves:  # Inside a window of batches.
            inner = {slot for slot, *_ in gap.moves.pulls if slot.is_read and not slot.is_saved}
            self._written |= inner
            self._undone |= inner
        return gap

    def _note_edits(self, step: int, gap: Gap, others: list[str]) -> None:
        edited = [f"`{path}`" for path in gap.moves.edited] if gap.moves else []
        if self._steps:  # Before the first step, it is the program's set-up.
            self.obstacles.between_steps(step, gap.changes, edited + others)

    def _needs_a_walk(self) -> bool:
        last_early = CLOSE_LOOKS[-1] if self.search.num_objects < QUICK_OBJECTS else 1
        is_due = self._steps <= last_early or self._steps >= self._next_walk
        is_due |= self.heap.new_bytes > MAX_NEW_BYTES
        return is_due or self.search.has_new_objects()

    def _walk(self) -> None:
        self.search.walk()
        present = {id(found.value) for found in self.gaps.arguments()}
        self._changed_arguments = {k: v for k, v in self._changed_arguments.items() if k in present}
        self._next_walk = self._steps + STEPS_PER_OBJECT * self.search.num_objects

    def _look(self, is_thorough: bool) -> None:
        """Note what the step has changed."""
        if self._latest < 0:
            self.heap.start_afresh()
            return
        has_a_loop = self.search.has_a_loop
        for change in self.heap.changes(is_thorough):
            is_late = change.is_late and not self._is_settled
            if is_late and has_a_loop:
                # The loop may have made this change, so it is recorded as part of a gap.
                gaps = [] if self._is_committed else self.gaps.of(self._cursor.step)
                (gaps[-1].changes if gaps else self._late).append(change)
                self._doubtful |= {change.place: gaps[-1]} if gaps else {}
            elif change.before is not None:
                self._log.append(change if has_a_loop else change._replace(is_late=is_late))
                self._note_argument(change.place)
                self.obstacles.in_the_step(change.place)
        self._is_settled |= is_thorough
        written = self.tensors.written_by_the_step() if is_thorough or has_a_loop else []
        self._note_writes(written)
        if is_thorough:
            self._note_writes(self.tensors.written_in_few_places())

    def _note_writes(self, slots: list[Slot]) -> None:
        for slot in slots:
            self._written.add(slot)
            self.obstacles.is_edited |= not self.tensors.keep(slot)
            if is_small(slot.tensor):
                self._undone.add(slot)

    def _undo(self) -> None:
        """Take back what has changed since the step began.

        If the step cannot run again, this attempt was its only one. Then its changes stay, as
        they would without the harness, apart from values that are no longer finite.
        """
        self._look(is_thorough=True)
        log = self._log
        self._log = []
        at_the_start = {c.place: c.before for c in reversed(log) if c.before is not None}
        if self.rung < Rung.REDO:
            mending.mend(self.heap, at_the_start)
        else:
            self.heap.write(at_the_start.items())
            start = self.gaps.before_the_start(self._cursor.step)
            self._cursor = self._cursor._replace(changes=min(start, self._cursor.changes))

    def _note_argument(self, place: Place) -> None:
        for found in self.search.arguments:
            if is_inside(f"{place.path}.", found.path) or place.owner is found.value:
                self._changed_arguments[id(found.value)] = found.value
