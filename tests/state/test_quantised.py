"""Layers and optimizers that save and load as those of bitsandbytes do."""

import torch
from torch import nn

from harness.state.parts import ModelState, OptimizerState
from harness.tensors import nest


class EightBits(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2, 2, dtype=torch.int8), requires_grad=False)
        self.bias = nn.Parameter(torch.zeros(2))

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}SCB"] = torch.ones(2)

    def _load_from_state_dict(self, state, prefix, *others):
        assert f"{prefix}SCB" not in state
        super()._load_from_state_dict(state, prefix, *others)


def test_a_quantised_layer_is_not_given_its_scales_again():
    model = nn.Sequential(EightBits())
    for fixed in set(), {model[0].weight}:
        state = ModelState(model, fixed)
        saved = nest.host_copy(state.state_dict())
        model[0].bias.data += 1
        state.load_state_dict(saved)
        assert not model[0].bias.any()


class Nesting(torch.optim.SGD):
    def state_dict(self):
        state = super().state_dict()
        return state | {"state": {index: {"nested": own} for index, own in state["state"].items()}}


def test_paged_moments_are_restored_where_they_are():
    model = nn.Linear(2, 1)
    optimizer, paged = Nesting(model.parameters(), 0.1), torch.ones(1, 2)
    paged.is_paged = True
    optimizer.state[model.weight] |= {"moment": paged, "step": 1}
    state = OptimizerState("optimizer", optimizer, model)
    saved = nest.host_copy(state.state_dict())
    paged += 1
    optimizer.state[model.weight]["step"] = optimizer.state[model.bias]["step"] = 2
    optimizer.param_groups[0]["lr"] = 1
    state.load_state_dict(saved)
    (own,) = optimizer.state.values()
    assert own["moment"] is paged
    assert (paged.tolist(), own["step"], optimizer.param_groups[0]["lr"]) == ([[1, 1]], 1, 0.1)
