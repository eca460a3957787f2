"""Notice that a loop has edited the model, without waiting for the device.

A `Seal` takes checksums before and after the loop's turn, and compares them on the device. The
results, its *doubts*, are read in the sync that the next step makes anyway. The answer comes a step
late and names no tensor, so a seal is used only for a loop that has always left the model alone.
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
        """Whether the loop, which now hands over, is known to have edited the model.

        This waits for the device only if a tensor's version has changed. Otherwise the comparison
        is left in `doubts`.
        """
        versions, sums = self._versions, self._sums
        if not self.renew():
            return True
        self.doubts += map(Tensor.ne, sums, self._sums)
        return versions != self._versions and self.settle()

    def settle(self, values: list[float] | None = None) -> bool:
        """Whether any of the `doubts` is true. The step may have read their `values`."""
        doubts, self.doubts = self.doubts, []
        return any(values if values and len(values) == len(doubts) else doubts)
