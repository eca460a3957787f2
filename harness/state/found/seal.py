"""Notice that a loop has edited the model, without waiting for the device.

The checksums stay on the device, and the next step's one wait tells whether they differ. That is
a step late and names no tensor, so it serves only a loop that has always left the model alone.
"""

from collections.abc import Sequence

from torch import Tensor

from harness.state.found.sampling import Replaceable, Sampler
from harness.tensors.checksums import JointChecksums


class Seal:
    def __init__(self, slots: Sequence[Replaceable]) -> None:
        self.doubts: list[Tensor] = []  # Each is true if the loop has made an edit.
        self.slots = slots
        self._sampler = Sampler(slots)
        self._tensors = self._sampler.tensors()
        self._checksums = JointChecksums(self._tensors)
        self.renew()

    def renew(self) -> bool:
        """The loop gets control. Returns whether the model still has the same tensors."""
        if self._sampler.tensors() is not self._tensors:
            return False
        self._versions, self._sums = self._sampler.versions(), self._checksums.take()
        return True

    def is_broken(self) -> bool:
        """The loop hands over. It waits only after a write that has raised a tensor's version."""
        versions, sums = self._versions, self._sums
        if not self.renew():
            return True
        self.doubts += map(Tensor.ne, sums, self._sums)
        return versions != self._versions and self.settle()

    def settle(self, values: list[float] | None = None) -> bool:
        """Whether any of the `doubts` is true. The step may have read their `values`."""
        doubts, self.doubts = self.doubts, []
        return any(values if values and len(values) == len(doubts) else doubts)
