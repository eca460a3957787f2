"""Everything that a step changes, registered once by name: to save, to restore and to check."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor

from harness.tensors import nest

Snapshot = dict[str, Any]  # `schemas.State` lists its keys.


class Stateful(Protocol):
    """A part may also have `checked_tensors()`: a dict of the tensors that must stay finite.

    One whose state is no plain data has a `for_disk`, like the registry's.
    """

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class StateRegistry:
    def __init__(self, **parts: Stateful) -> None:
        self.parts = parts
        self.step = 0  # Steps committed, which is also the number of the next one.
        self.intact = True  # False from a rejected step that left a trace, until a restore.
        # The symptom of an update that failed, until the other ranks are told or a restore.
        self.failed_update: Any = None

    def register(self, **parts: Stateful) -> None:
        """Add parts at the end of the order of restoring. A name that exists moves there too."""
        self.parts = {name: part for name, part in self.parts.items() if name not in parts} | parts

    def snapshot(self) -> Snapshot:
        return nest.host_copy(self.view())

    def view(self) -> Snapshot:
        """A snapshot that refers to the live tensors, and so is valid only until the next step."""
        return {"step": self.step} | {name: part.state_dict() for name, part in self.parts.items()}

    def restore(self, snapshot: Snapshot) -> None:
        self.step, self.intact, self.failed_update = snapshot["step"], True, None
        for name, part in self.parts.items():
            part.load_state_dict(snapshot[name])

    def for_disk(self, snapshot: Snapshot, with_frozen_weights: bool) -> Snapshot:
        for part in self.parts.values():
            if hasattr(part, "for_disk"):
                snapshot = part.for_disk(snapshot, with_frozen_weights)
        return snapshot

    @contextmanager
    def preserved(self) -> Iterator[Snapshot]:
        """For experiments: after the block, the state is as it was before."""
        before, marks = self.snapshot(), (self.intact, self.failed_update)
        try:
            yield before
        finally:
            self.restore(before)
            self.intact, self.failed_update = marks

    def non_finite(self) -> list[str]:
        """The names of the tensors that hold a NaN or an infinity."""
        return nest.non_finite(self._checked())

    def checked_tensors(self) -> list[Tensor]:
        return [tensor for _, tensor in nest.tensors(self._checked())]

    def _checked(self) -> dict[str, Any]:
        parts = (part for part in self.parts.values() if hasattr(part, "checked_tensors"))
        return {name: value for part in parts for name, value in part.checked_tensors().items()}
