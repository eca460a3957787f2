"""Put untrained weights into the model for an experiment."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from harness.devices.seeding import derive_seed
from harness.healing.scales import FAR
from harness.state.snapshots import WEIGHTS, Snapshots
from harness.step.module import TrainModule
from harness.tensors import nest
from harness.tensors.sharding import is_sharded, local, split_like


@contextmanager
def first_weights(
    module: TrainModule, snapshots: Snapshots, shuffled: bool = False
) -> Iterator[None]:
    """The weights of step 0. Shuffling and shrinking them also undoes any pretraining."""
    parts = {name: module.state.parts[name] for name in WEIGHTS}
    own = nest.host_copy({name: part.state_dict() for name, part in parts.items()})
    first = snapshots.first_weights or own
    fixed = module.program.search.fixed
    if fixed:  # A checkpoint has the frozen weights too, which `own` could not put back.
        trained = {
            n: w for n, w in first["model"]["weights"].items() if n in own["model"]["weights"]
        }
        first = first | {"model": first["model"] | {"weights": trained}}
    # Shards stay in place, since other ranks may ask for them meanwhile.
    shards = {name: w for name, w in own["model"]["weights"].items() if is_sharded(w)}
    if shards:
        first = first | {"model": first["model"] | {"weights": first["model"]["weights"] | shards}}
    try:
        for name, part in parts.items():
            part.load_state_dict(first[name])
        generator = torch.Generator().manual_seed(0)
        for weight in module.stats.weights.values() if shuffled else ():
            if weight.ndim > 1 and not (is_sharded(weight) or weight in fixed):
                weight.detach().copy_(_shuffled(weight, generator))
        module.sync.weights_in_use = "random" if shuffled else "first"
        yield
    finally:
        module.sync.weights_in_use = None
        for name, part in parts.items():
            part.load_state_dict(own[name])


def offer_first_weights(module: TrainModule, snapshots: Snapshots) -> None:
    """Serve this rank's shards of the first or of random weights to any rank's experiment."""
    names: dict[Tensor, str] = {weight: name for name, weight in module.model.named_parameters()}

    def first(weight: Tensor) -> Tensor:
        saved = snapshots.first_weights
        return local(
            split_like(weight, saved["model"]["weights"][names[weight]] if saved else weight)
        )

    def random(weight: Tensor) -> Tensor:
        generator = torch.Generator().manual_seed(derive_seed(names[weight], module.sync.dist.rank))
        return _shuffled(first(weight), generator) if weight.ndim > 1 else first(weight)

    module.sync.other_weights = {"first": first, "random": random}


def _shuffled(weight: Tensor, generator: torch.Generator) -> Tensor:
    order = torch.randperm(weight.numel(), generator=generator)
    # On the host, since the device may be full. Small, so that no softmax or sigmoid saturates.
    return weight.detach().cpu().flatten()[order].view(weight.shape) / FAR
