"""An exponential moving average of the weights and of the normalisation statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from harness.devices.private_names import foreach
from harness.tensors.nest import host_copy, non_finite
from harness.tensors.sharding import local, split_like


class WeightAverage:
    """With `decay` None it holds nothing and changes nothing."""

    def __init__(self, model: nn.Module, decay: float | None) -> None:
        self.model = model
        self.decay = decay
        tracked = {} if decay is None else self._live()
        masks = non_finite(tracked)  # Averaging -inf with itself would give NaN.
        self.average = {name: t.clone() for name, t in tracked.items() if name not in masks}

    def _live(self) -> dict[str, Tensor]:
        state = self.model.state_dict()
        return {k: t for k, t in state.items() if isinstance(t, Tensor) and t.is_floating_point()}

    def update(self, step: int) -> None:
        if self.decay is not None:
            decay = min(self.decay, (1 + step) / (10 + step))  # Forget the random start quickly.
            live = self._live()
            means = list(map(local, self.average.values()))
            foreach("lerp_", means, [local(live[name]) for name in self.average], 1 - decay)

    def apply(self) -> None:
        self.model.load_state_dict(self.average, strict=False)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block the model holds the average."""
        own = host_copy({name: t for name, t in self._live().items() if name in self.average})
        self.apply()
        try:
            yield
        finally:
            self.model.load_state_dict(own, strict=False)

    def checked_tensors(self) -> dict[str, dict[str, Tensor]]:
        return {"average": self.average}

    def state_dict(self) -> dict[str, Tensor]:
        return self.average

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.average.items():
            tensor.copy_(split_like(tensor, state[name]))
