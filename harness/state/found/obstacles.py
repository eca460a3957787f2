"""What in a program keeps its steps from being run again, and takes the run down the ladder."""

from collections import deque
from contextlib import ExitStack
from functools import partial

from torch import Tensor

from harness.state.found import opaque
from harness.state.found.heap import Change, Heap
from harness.state.found.ladder import Ladder, Rung
from harness.state.found.places import Place

HABIT = 4  # A loop that edits weights this often
HABIT_STEPS = 12  # within so many steps would need too many snapshots.


class Obstacles:
    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self.ladder = Ladder()
        self.is_edited = False  # Since the last snapshot, in a way that no replay could repeat.
        # Whether the backward pass has freed a graph from before the step. A redo would then raise.
        self.uses_an_old_graph = False
        self._edits: deque[int] = deque(maxlen=HABIT)  # The latest steps with an edit.
        self._edited: list[str] = []  # In the last of those.
        self._graph_hooks = ExitStack()

    def in_the_step(self, place: Place) -> None:
        """The step has changed this place."""
        if self.ladder.rung > Rung.REWIND and (obstacle := self.heap.obstacle_in(place)):
            what = "draws from" if isinstance(obstacle, opaque.Position) else "changes"
            self.ladder.step_down(
                Rung.REWIND,
                f"The step {what} `{obstacle.path}`, which cannot be put back.",
                "For full healing, do that outside the step, and pass it the result.",
            )

    def between_steps(self, step: int, changes: list[Change], edited: list[str]) -> None:
        """The loop has made these changes before this step, and has `edited` these things."""
        changed = (change.place for change in changes if change.before is not None)
        lost = [p for p in changed if not (p.can_restore or p.may_move_between_steps)]
        edited = [*edited, *(f"`{place.path}`" for place in lost)]
        if edited and step not in self._edits:
            self._edits.append(step)
            self._edited = edited
        if edited and len(self._edits) == HABIT and step - self._edits[0] < HABIT_STEPS:
            self.ladder.step_down(
                Rung.REDO,
                f"Your loop keeps changing {edited[0]} between steps, in a way that cannot be "
                "repeated.",
                "For full healing, pass the step what it needs from that."
                if lost
                else "For full healing, move that into the step.",
            )
        if self.ladder.rung == Rung.REPLAY:
            self.is_edited |= bool(edited)
        elif self._edits and step == self._edits[-1] + HABIT_STEPS:  # The edits have ceased.
            self.is_edited = True

    def edit_lost_after(self, step: int) -> list[str]:
        """A sentence for the user, if a rollback to `step` has lost an edit that the loop made.

        A replay goes back past an edit only if the model broke before the next snapshot was taken.
        """
        if not self._edits or self._edits[-1] <= step:
            return []
        return [f"{self._latest_edit()}, and the replay did not repeat that."]

    def edit_before(self, step: int) -> str | None:
        """A clause for the user, if the loop made its latest edit just before `step`."""
        return self._latest_edit() if self._edits and self._edits[-1] == step else None

    def _latest_edit(self) -> str:
        first, *others = self._edited
        what = f"{first} and {len(others)} more" if others else first
        return f"Your loop had changed {what} before step {self._edits[-1]}"

    def watch_old_graphs(self) -> None:
        """A step begins. It cannot run twice if its backward pass frees a graph from before it."""
        self._graph_hooks.close()
        while self.heap.with_graphs:
            found = self.heap.with_graphs.pop()
            hook = found.value.register_hook(partial(self._meet_an_old_graph, found.path))
            self._graph_hooks.callback(hook.remove)

    def stop_watching_graphs(self) -> None:
        self._graph_hooks.close()

    def _meet_an_old_graph(self, path: str, gradient: Tensor) -> None:
        self.uses_an_old_graph = True
        self.ladder.step_down(
            Rung.REWIND,
            f"The step's backward pass goes through `{path}`, which was computed before it.",
            "For full healing, move that forward pass into the step.",
        )
