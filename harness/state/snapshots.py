"""Earlier states to go back to.

A rollback's target is a step number, computed from step numbers alone. Whichever state is held
at or before it, in memory or on disk, leads there by replay. So neither the clock nor a resume
changes where a rollback ends.
"""

from functools import cached_property

from harness.config import HealConfig
from harness.devices.budget import MIN_MAPPED_BYTES, budget
from harness.state.checkpoints import CheckpointStore
from harness.state.registry import Snapshot, StateRegistry
from harness.tensors import nest

WEIGHTS = ("model", "outside_parameters")  # The parts of a state that a loss depends on.
AGE_STEPS = 20  # Healthy steps beyond a snapshot before it is trusted.


class Snapshots:
    def __init__(self, config: HealConfig, checkpoints: CheckpointStore, uses_disk: bool) -> None:
        """With `uses_disk`, the checkpoints count as earlier states too."""
        self.config = config
        self.uses_disk = uses_disk
        self.checkpoints = checkpoints
        self.held: dict[int, Snapshot] = {}
        self.keep = config.keep_snapshots  # Or fewer, if neither memory nor the disk has room.
        self.earliest = 0  # The first step whose batch can still be loaded.
        self._changed_at = -1  # The checkpoints up to this step no longer fit the model.

    def take(self, state: StateRegistry) -> Snapshot | None:
        """Copy a state that has just been checked. All ranks call this, and keep the same steps."""
        self.held.pop(state.step, None)
        view = state.view()
        size = nest.bytes_in(view)
        fitting = self.config.keep_snapshots
        if size >= MIN_MAPPED_BYTES and not budget.admits(fitting * size):
            fitting = min(fitting, budget.copies_that_fit(size, freed=nest.bytes_in(self.held)))
        if dropped := self._count_what_was_dropped(view):
            # Snapshots keep alive the objects that the program has dropped, and those cannot be
            # moved to the disk.
            fitting = int(min(fitting, max(budget.size / dropped, 1)))
        self.keep = min(self.checkpoints.dist.all_gather(fitting))
        while self.held and len(self.held) >= self.keep:  # First, to free its memory.
            del self.held[min(self.held)]
        if self.keep:
            self.held[state.step] = nest.host_copy(view)
        return self.held.get(state.step)

    def _count_what_was_dropped(self, now: Snapshot) -> int:
        """The bytes that the program has dropped since the last snapshot, which keeps them alive.

        The old entries of a replay buffer are an example.
        """
        if not self.held:
            return 0
        last = self.held[max(self.held)]["found"]
        budget.count(last, dropped := last.bytes_dropped_by(now["found"]))
        return dropped

    @property
    def is_short(self) -> bool:
        return self.keep < self.config.keep_snapshots

    def shortage(self) -> str | None:
        """What a lack of memory has changed, in words."""
        if self.is_short:
            return (
                f"{budget.describe()} So it keeps {self.keep} of {self.config.keep_snapshots} "
                "snapshots, and alarms only warn. More memory, or a run folder on a disk with "
                "room, would lift that."
            )
        return budget.shortage and f"{budget.shortage} So snapshots are kept on the disk."

    def keeps(self, onset: int) -> bool:
        """Whether a state from before `onset` will still be held after the next snapshot."""
        staying = sorted(self.held, reverse=True)[: max(self.keep - 1, 0)]
        return min(staying, default=onset + 1) <= self.target(onset)

    def forget_after(self, step: int) -> None:
        self.held = {s: snapshot for s, snapshot in self.held.items() if s <= step}
        self.checkpoints.abandon_after(step)

    def forget_up_to(self, step: int, is_another_model: bool) -> None:
        self.held, self.earliest = {}, step
        self.uses_disk = False  # The first checkpoint could no longer stand in for any other.
        if is_another_model:
            self._changed_at = step
            vars(self).pop("first_weights", None)

    def target(self, onset: int, depth: int = 0) -> int:
        """The last snapshot step that was trusted by `onset`. Each depth goes four times as far."""
        every = self.config.snapshot_every_steps
        distance = AGE_STEPS + every * (4**depth - 1)
        return max(self.earliest, (onset - distance) // every * every)

    def on_all_ranks(self, step: int) -> Snapshot | None:
        """`at_or_before`, where every process asks and all must get the same state."""
        if not self.uses_disk:
            return self.at_or_before(step)
        shared = self.checkpoints.on_all_ranks(self._sendable, step)
        own = shared and self.held.get(shared["step"])
        return shared | {"found": own["found"]} if own else shared

    def _sendable(self, step: int) -> Snapshot | None:
        """What was found in this process refers to its own objects, so each rank keeps its own."""
        state = self.at_or_before(step)
        return state | {"found": None} if state and state["step"] in self.held else state

    def at_or_before(self, step: int) -> Snapshot | None:
        step = max(step, self.earliest)
        in_memory = max((s for s in self.held if s <= step), default=-1)
        if not self.uses_disk:
            return self.held.get(in_memory)
        on_disk = self.checkpoints.newest(after=max(in_memory, self._changed_at), up_to=step)
        return on_disk["state"] if on_disk else self.held.get(in_memory)

    @cached_property
    def first_weights(self) -> Snapshot | None:
        """The weights of step 0, or of the oldest snapshot if the model has changed since then."""
        on_disk = None if 0 in self.held else self.checkpoints.newest(self._changed_at, up_to=0)
        first = on_disk["state"] if on_disk else self.held.get(min(self.held, default=0))
        return first and {name: first[name] for name in WEIGHTS}

    def last_good(self, step: int) -> Snapshot | None:
        return self.at_or_before(self.target(step))
