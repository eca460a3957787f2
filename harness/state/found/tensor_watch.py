"""Notice who changes the weights, and the large tensors around them, without copying any.

A few elements of each are compared before and after a step, because a write through `.data`
leaves no other sign. Between steps, checksums show an edit of the weights that those would miss.
A tensor that no optimizer trains is in no snapshot until it has changed.
"""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import compress
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.devices.transfers import is_asynchronous
from harness.state.found import followers
from harness.state.found.followers import Pull, Samples
from harness.state.found.places import MAX_BYTES
from harness.state.found.sampling import WIDTH, Route, Sampler, by_route, can_sample
from harness.state.found.seal import Seal
from harness.state.found.walk import Found
from harness.state.parts import optimized_parameters
from harness.tensors import nest
from harness.tensors.checksums import bits_of, read_sums

# The budget for copying tensors, the smallest first, when they are first seen. Once a tensor has
# changed, its first value could no longer be read.
FIRST_VALUES_BYTES = 2**24
SUMMED_BYTES = 2**24  # A thorough look adds up this much, to see a write that the samples miss.
# After this many gaps without a move, a `Seal` replaces the reads that wait for the device.
QUIET_GAPS = 16


@dataclass(eq=False)
class Slot:
    """A tensor, or whichever takes its place in its container."""

    found: Found
    is_own: bool = False  # Whether it is the model's, or an optimizer trains it.
    is_saved: bool = False  # Whether the snapshots of the model hold it.
    is_read: bool = True  # Whether the step can reach it.
    is_kept: bool = False  # Whether the snapshots of the watch hold it.
    is_written_sparsely: bool = False  # Whether it has had a write that its samples missed.
    is_an_average: bool = False
    is_thawed: bool = False  # Whether an optimizer has begun to train it.
    first_value: Tensor | None = None  # For the snapshots from before it was kept.
    source: "Slot | None" = None  # The weight or buffer that it follows.
    pull: Pull | None = None  # The latest.
    total: str | None = None  # Of its elements, at the last thorough look.

    def __post_init__(self) -> None:
        self.tensor: Tensor = self.found.value

    def earliest(self) -> Tensor | None:
        """The first value, with non-finite elements taken from the weight that it follows."""
        first = self.first_value
        if first is None or self.source is None:
            return first
        return first.where(first.isfinite(), self.source.look_up().detach().to(first))

    def has_never_changed(self) -> bool:
        first = None if self.is_kept else self.first_value
        return first is not None and torch.equal(first, self.tensor.detach().to(first))

    def look_up(self) -> Tensor:
        holder, key = self.found.holder, self.found.key
        if isinstance(holder, Route):
            holder.follow()
        now = self.tensor if holder is None else holder.get(key)
        if now is not self.tensor and can_sample(now) and now.shape == self.tensor.shape:
            self.tensor = now
            self.total = None
            if self.source is None:
                self.first_value = None  # It was that of the tensor before.
        return self.tensor


@dataclass
class Moves:
    """What a loop has done to the tensors between two steps."""

    pulls: list[tuple[Slot, Slot, Pull]] = field(default_factory=list)  # Follower, then weight.
    values: dict[Slot, Tensor] = field(default_factory=dict)  # Small ones that it has set.
    edited: list[str] = field(default_factory=list)  # What no replay could repeat.
    averages: list[Slot] = field(default_factory=list)  # The followers that are new.


Copies = dict[Slot, Tensor]  # A snapshot's values of the tensors that are kept.


def is_small(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.element_size() <= MAX_BYTES


class TensorWatch:
    def __init__(self) -> None:
        self.own: list[Slot] = []  # They are the first of the slots.
        self.slots: list[Slot] = []
        self.shapes: set[torch.Size] = set()  # Of the model's tensors.
        self.seal: Seal | None = None
        # The gaps without a move so far. A move after the first gap makes this minus infinity, so
        # that the loop never gets a `Seal`.
        self._quiet_gaps = 0.0
        # The sampler's tensors, and by row the bits of those that have a checksum.
        self._summed: tuple[list[Tensor] | None, dict[int, Tensor]] = None, {}
        self._room = FIRST_VALUES_BYTES

    def is_like_a_weight(self, tensor: Tensor) -> bool:
        fits = tensor.shape in self.shapes and (tensor.ndim or isinstance(tensor, nn.Parameter))
        return bool(fits) and nest.is_fractional(tensor) and tensor.is_leaf

    def watch(
        self,
        own: Iterable[Found],
        fixed: Collection[Tensor],
        read: Iterable[Found],
        outside: Iterable[Found],
    ) -> None:
        """The model's tensors, others that the step can reach, and those that only its loop can.

        The model's snapshots lack the `fixed` ones.
        """
        old = {id(slot.look_up()): slot for slot in self.slots}
        slots: dict[int, Slot] = {}
        routes: dict[int, Route] = {}
        for group in own, read, outside:
            for found in group:
                if can_sample(found.value) and id(found.value) not in slots:
                    slot = slots[id(found.value)] = old.get(id(found.value)) or Slot(found)
                    slot.found = by_route(found, routes)
                    slot.is_own = group is own
                    slot.is_read = group is not outside
                    slot.is_saved = slot.is_own and found.value not in fixed
        self.slots = list(slots.values())
        self.own = [slot for slot in self.slots if slot.is_own]
        new = (slot for key, slot in slots.items() if key not in old)
        for slot in sorted(new, key=lambda slot: (not slot.is_read, slot.tensor.nbytes)):
            if not slot.is_saved and slot.tensor.nbytes <= self._room:
                slot.first_value = nest.host_copy(slot.tensor)
                self._room -= slot.tensor.nbytes
        self._index_the_slots()
        self.mark()

    def _index_the_slots(self) -> None:
        self._rows = {slot: row for row, slot in enumerate(self.slots)}
        self._rows_by_shape: dict[torch.Size, list[int]] = {}  # Of the model's own.
        for row, slot in enumerate(self.own):
            self._rows_by_shape.setdefault(slot.tensor.shape, []).append(row)
        # One or two elements fit some rate by chance, so such a tensor only joins others.
        self._shows_a_rate = np.array([slot.tensor.numel() > 2 for slot in self.slots], bool)
        self._families = np.array([hash(_variable_of(slot.found.path)) for slot in self.slots])
        self._is_read = np.array([slot.is_read for slot in self.slots], bool)
        is_saved = np.array([slot.is_saved or slot.is_thawed for slot in self.slots], bool)
        self._is_unsaved = self._is_read & ~is_saved
        self._epsilon = np.array([_epsilon(slot.tensor) for slot in self.slots])
        self._frozen = [slot for slot in self.own if not slot.is_saved]
        can_seal = [s.is_saved and is_asynchronous(s.tensor.device) for s in self.slots]
        self._can_seal = np.array(can_seal, bool)
        self._sealable = list(compress(self.slots, can_seal))
        self._sampler = Sampler(self.slots, [slot.is_saved for slot in self.slots])

    def start_afresh(self) -> None:
        """A checkpoint has been loaded, so the present values are the first."""
        for slot in self.slots:
            if slot.first_value is not None and not slot.is_kept:
                slot.first_value = nest.host_copy(slot.look_up())
        self.mark()

    def mark(self) -> None:
        """Take the tensors as they are now for unchanged."""
        if self.seal:
            self.seal.renew()
        self._seen = self._sampler.read()
        self._checksums: dict[int, int] = {}  # By row, while the loop has control.

    @property
    def doubts(self) -> list[Tensor]:
        return self.seal.doubts if self.seal else []

    def finds_a_late_edit(self, values: list[float] | None = None) -> bool:
        """Since the last call. The step may have read the `values` of the `doubts`."""
        is_edited = bool(self.seal and self.seal.settle(values))
        if is_edited:
            self._distrust()
        return is_edited

    def hand_back(self) -> None:
        """The loop gets control."""
        is_thawed = any(map(attrgetter("is_thawed"), self._frozen))
        if self._quiet_gaps < QUIET_GAPS or not self._sealable or is_thawed:
            if self.seal:
                self._distrust()
            self.take_checksums()
        elif not (self.seal and self.seal.slots == self._sealable and self.seal.renew()):
            self.seal = Seal(self._sealable)

    def _distrust(self) -> None:
        self.seal = None
        self._quiet_gaps = -math.inf
        self.mark()

    def take_checksums(self) -> None:
        """Of the model's tensors that a rollback would restore."""
        tensors = self._seen.tensors
        if self._summed[0] is not tensors:
            restored = (row for row, s in enumerate(self.own) if s.is_saved or s.is_thawed)
            rows = [row for row in restored if tensors[row].numel() > WIDTH]
            self._summed = tensors, {row: bits_of(tensors[row]) for row in rows}
        bits = self._summed[1]
        self._checksums = dict(zip(bits, read_sums(bits.values()), strict=True))

    def written_by_the_step(self) -> list[Slot]:
        """The tensors that the step has written to since the last look, apart from saved ones.

        A change to a tensor that only the loop can reach is left for `moves` to find.
        """
        before = self._seen
        now = self._seen = self._sampler.read(before if self.seal else None)
        self._checksums = {}
        if self._sampler.others_are_equal(before, now):
            return []
        changed = (now.moved_since(before) | now.written_since(before)) & self._is_unsaved
        now.take_rows(before, ~self._is_read)
        # A variable that has another tensor now is a change of its holder.
        rows = (row for row in np.flatnonzero(changed) if now.tensors[row] is before.tensors[row])
        return [self.slots[row] for row in rows]

    def written_in_few_places(self) -> list[Slot]:
        """Since the last call, and without a sign in their samples or their versions."""
        written, room = [], SUMMED_BYTES
        for slot in self.slots[len(self.own) :]:
            is_wanted = slot.is_read and (slot.is_written_sparsely or not slot.is_kept)
            if is_wanted and slot.look_up().nbytes <= room:
                room -= slot.tensor.nbytes
                total = _total(slot.tensor)
                if slot.total not in (None, total):
                    slot.is_written_sparsely = True
                    written.append(slot)
                slot.total = total
        return written

    def keep(self, slot: Slot) -> bool:
        """Include this tensor in the snapshots. Returns whether earlier ones can restore it too."""
        was_kept, slot.is_kept = slot.is_kept, not slot.is_saved
        return slot.is_saved or was_kept or slot.first_value is not None

    def keep_thawed(self, optimizer: Optimizer) -> None:
        """Before an update, which may be the first of weights that were frozen at the start."""
        thawed = [s for s in self._frozen if not s.is_thawed and s.tensor.grad is not None]
        params = set(optimized_parameters(optimizer)) if thawed else set()
        for slot in thawed:
            if slot.tensor in params:
                if not slot.is_kept:
                    slot.first_value = nest.host_copy(slot.tensor)
                slot.is_kept = slot.is_thawed = True
                self._is_unsaved[self._rows[slot]] = False
                self._summed = None, {}

    def moves(self) -> Moves | None:
        """What the loop has done since the last look."""
        if self.seal:
            is_broken = self.seal.is_broken()
            if not is_broken and self._sampler.read(self._seen).equals(self._seen):
                return None
            if is_broken or self.seal.settle():
                self._distrust()
                return Moves(edited=["model"])
            # Something else has moved, and may be following the weights as they are now.
            self.seal = None
            self._quiet_gaps = 1
            self._seen.update_rows(self._sampler.read(), self._can_seal)
        moves = self._look_for_moves()
        has_moved = moves and (moves.pulls or moves.values or moves.edited)
        self._quiet_gaps += -math.inf if has_moved and self._quiet_gaps else 1
        return moves

    def _look_for_moves(self) -> Moves | None:
        before, checksums = self._seen, self._checksums
        self.mark()
        self.take_checksums()
        edited = [row for row, now in self._checksums.items() if now != checksums.get(row, now)]
        if self._seen.equals(before) and not edited:
            return None
        has_moved, is_written = self._seen.moved_since(before), self._seen.written_since(before)
        moves = Moves()
        with np.errstate(all="ignore"):
            followed = self._follow(before.values, has_moved, moves)
        own = len(self.own)
        # A loop may swap an average in to validate, and put the weights back afterwards.
        trained = np.array([slot.is_saved and slot.tensor.requires_grad for slot in self.own], bool)
        if is_written[:own][trained].all() and not has_moved[:own][trained].any():
            is_written[:own] = False
        is_written[edited] = True
        for row in np.flatnonzero((has_moved | is_written) & ~followed & self._is_read):
            slot = self.slots[row]
            if row >= own and slot.tensor is not before.tensors[row]:
                continue  # The variable has another tensor now, which is a change of its holder.
            if not has_moved[row] and slot.has_never_changed():
                continue  # An average also writes to its copy of a weight that stands still.
            is_a_weight = row < own and isinstance(slot.tensor, nn.Parameter)
            if self.keep(slot) and is_small(slot.tensor) and not is_a_weight:
                if not nest.non_finite(slot.tensor):
                    moves.values[slot] = slot.tensor.detach().clone()
            elif not (slot.source and not has_moved[row]):
                moves.edited.append(slot.found.path)
        return moves

    def pulled(self, moves: Moves) -> dict[Slot, Tensor]:
        """The values that these moves give now."""
        return moves.values | {
            slot: pull.apply(slot.look_up(), weight.look_up()) for slot, weight, pull in moves.pulls
        }

    def write(self, values: dict[Slot, Tensor]) -> None:
        for slot, value in values.items():
            with torch.inference_mode(slot.look_up().is_inference()):
                slot.tensor.data.copy_(value)
            slot.total = _total(slot.tensor) if slot.is_written_sparsely else None
        self.mark()

    def copies(self) -> Copies:
        kept = [slot for slot in self.slots if slot.is_kept]
        return dict(zip(kept, nest.host_copy([slot.look_up() for slot in kept]), strict=True))

    def restore(self, copies: Copies) -> None:
        kept = (slot for slot in self.slots if slot.is_kept)
        values = {slot: copies[slot] if slot in copies else slot.earliest() for slot in kept}
        self.write({slot: value for slot, value in values.items() if value is not None})

    def first_values_of_followers(self) -> dict[Slot, Tensor]:
        """Of the changing copies of weights that the step can read."""
        slots = (s for s in self.slots if s.is_kept and s.is_read and not s.is_thawed)
        copies = (s for s in slots if s.source or isinstance(s.tensor, nn.Parameter))
        return {slot: first for slot in copies if (first := slot.earliest()) is not None}

    def checked_tensors(self) -> dict[str, Tensor]:
        """The weight averages. They must stay finite, since they are often the final model."""
        return {slot.found.path: slot.look_up() for slot in self.slots if slot.is_an_average}

    def _follow(self, before: np.ndarray, has_moved: np.ndarray, moves: Moves) -> np.ndarray:
        """Add the pulls to `moves`. Returns which rows they explain."""
        known = [s for s in self.slots if s.source and s.pull and not s.pull.is_only_rounding]
        found = self._find_pulls(before, has_moved)
        if not all(slot.source for slot in known):  # Two weights may have been equal so far.
            found = self._find_pulls(before, has_moved)
        self._add_pulls({self.slots[row]: pull for row, pull in found.items()}, moves)
        return np.isin(np.arange(len(self.slots)), list(found))

    def _find_pulls(self, before: np.ndarray, has_moved: np.ndarray) -> dict[int, Pull]:
        """By row. A tensor that has not followed its source loses it."""
        # A weight that has only broken meanwhile can still be followed.
        is_steady = ((self._seen.values == before) | ~np.isfinite(self._seen.values)).all(1)
        for row in np.flatnonzero(has_moved).tolist():
            if self.slots[row].source is None:
                self._find_source(row, before, is_steady)
        sources = [self._rows.get(slot.source, -1) if slot.source else -1 for slot in self.slots]
        rows = np.flatnonzero((np.array(sources) >= 0) & is_steady[sources])
        samples = self._samples(before, rows, np.array(sources)[rows])
        may_found = has_moved & self._shows_a_rate
        found = {
            int(row): pull
            for group, pull in followers.pulls(samples, may_found[rows], self._families[rows])
            for row in rows[group]
        }
        for row in rows[has_moved[rows] & ~np.isfinite(samples.weights).any(1)].tolist():
            # Its weight shows no rate, so take that of the others, or else its own last one.
            if pull := next(iter(found.values()), self.slots[row].pull):
                found[row] = pull
        for row in set(rows[has_moved[rows]].tolist()) - found.keys():
            # It was a wrong guess, or this change is of another kind.
            self.slots[row].source = None
        return found

    def _add_pulls(self, pulls: dict[Slot, Pull], moves: Moves) -> None:
        """A plain copy that only the loop has, such as the best weights so far, stays as it is."""
        aside = [s for s, pull in pulls.items() if pull.is_a_copy and not (s.is_read or s.is_kept)]
        if not nest.non_finite([slot.tensor for slot in aside]):
            for slot in aside:
                del pulls[slot]
                if slot.first_value is not None:  # It may be how an average begins.
                    slot.first_value.copy_(slot.tensor.detach())
        for slot, pull in pulls.items():
            self._add_pull(slot, pull, moves)

    def _add_pull(self, slot: Slot, pull: Pull, moves: Moves) -> None:
        assert slot.source is not None
        if slot.pull:
            pull.ruled_out |= slot.pull.ruled_out
        elif slot.first_value is not None and not pull.is_a_copy:
            pull.test_on(slot.first_value, slot.source.tensor, slot.tensor.detach())
        slot.pull = pull
        if not self.keep(slot):
            slot.first_value = nest.host_copy(pull.reverse(slot.tensor, slot.source.tensor))
            if pull.is_a_copy and slot.is_read:
                moves.edited.append(slot.found.path)
        if not (pull.is_a_copy or slot.is_an_average):
            slot.is_an_average = True
            moves.averages.append(slot)
        moves.pulls.append((slot, slot.source, pull))

    def _find_source(self, row: int, before: np.ndarray, is_steady: np.ndarray) -> None:
        slot = self.slots[row]
        is_trained = isinstance(slot.tensor, nn.Parameter) and (slot.is_saved or slot.is_thawed)
        if is_trained or not nest.is_fractional(slot.tensor):
            return
        alike = self._rows_by_shape.get(slot.tensor.shape, [])
        candidates = np.array([own for own in alike if is_steady[own]], int)
        samples = self._samples(before, np.full(len(candidates), row), candidates)
        if (best := followers.source_among(samples)) is not None:
            slot.source = self.own[candidates[best]]

    def _samples(self, before: np.ndarray, rows: np.ndarray, sources: np.ndarray) -> Samples:
        now = self._seen.values
        return Samples(before[rows], now[rows], now[sources], self._epsilon[rows])


def _total(tensor: Tensor) -> str:
    """As text, NaN equals NaN."""
    return repr(tensor.detach().sum().item())


def _variable_of(path: str) -> str:
    return re.split(r"[.[]", path.removeprefix("self."))[0]


def _epsilon(tensor: Tensor) -> float:
    return torch.finfo(tensor.dtype).eps if nest.is_fractional(tensor) else 0.0
