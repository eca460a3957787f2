"""Tell a script that has loaded a checkpoint of its own from one that starts afresh."""

import torch

from harness.state.registry import Snapshot
from harness.step.module import TrainModule


def has_trained_on(module: TrainModule, first: Snapshot, last: Snapshot) -> bool:
    """Whether the module's state comes from the run that led from `first` to `last`."""
    own = module.state.parts["optimizer"].state_dict()
    if _count_of_updates(own) > _count_of_updates(first["optimizer"]):
        return True
    start, end = first["model"]["weights"], last["model"]["weights"]
    to_go = covered = 0.0
    for name, weight in module.model.named_parameters():
        if name not in start or start[name].shape != weight.shape:
            return False
        if torch.equal(start[name], end[name]):
            continue
        if torch.equal(now := weight.detach().cpu(), start[name]):
            return False
        to_go += float((end[name] - now).abs().square().sum())
        covered += float((end[name] - start[name]).abs().square().sum())
    return to_go < covered / 2  # A new initialisation is as far from the end as the first was.


def _count_of_updates(optimizer: dict) -> float:
    """The optimizer's step count. If it keeps none, as SGD with momentum, any state counts as 1."""
    moments = optimizer.get("state", {}).values()
    return max((float(each.get("step", bool(each))) for each in moments), default=0.0)
