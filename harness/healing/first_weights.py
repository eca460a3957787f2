"""Put untrained weights into the model for an experiment."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from harness import nest
from harness.state.snapshots import WEIGHTS, Snapshots
from harness.step.module import TrainModule

SHRINK = 0.1  # Of random weights, so that no softmax or sigmoid saturates.


@contextmanager
def first_weights(
    module: TrainModule, snapshots: Snapshots, shuffled: bool = False
) -> Iterator[None]:
    """The weights of step 0. Shuffling and shrinking them also undoes any pretraining."""
    parts = {name: module.state.parts[name] for name in WEIGHTS}
    own = nest.host_copy({name: part.state_dict() for name, part in parts.items()})
    try:
        for name, part in parts.items():
            part.load_state_dict((snapshots.first_weights or own)[name])
        generator = torch.Generator().manual_seed(0)
        for weight in module.stats.weights.values() if shuffled else ():
            if weight.ndim > 1:
                order = torch.randperm(weight.numel(), generator=generator)
                values = weight.detach().cpu().flatten()[order]  # The device may be full.
                weight.detach().copy_(SHRINK * values.view(weight.shape))
        yield
    finally:
        for name, part in parts.items():
            part.load_state_dict(own[name])
