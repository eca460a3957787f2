"""Layers and optimizers that save and load as those of bitsandbytes do."""

import torch
from torch import nn

from harness.state.parts import ModelState, OptimizerState
from harness.tensors import nest
from tests.helpers import fit, loss_fn, nan_weight, on_calls


class EightBits(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2, 2, dtype=torch.int8), requires_grad=False)
        self.bias = nn.Parameter(torch.zeros(2))
        self.weight.SCB, self.SCB = torch.full((2,), 0.5), None

    def forward(self, x):
        """Without its scales, it makes wrong ones."""
        if self.weight.SCB is not None:
            self.SCB, self.weight.SCB = self.weight.SCB, None
        return x @ self.weight.float() * (127 if self.SCB is None else self.SCB) + self.bias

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


def test_a_rollback_to_before_its_first_pass_leaves_a_quantised_layer_its_scales():
    def train(loss):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 2), EightBits(), nn.Linear(2, 4))
        return fit(loss, model=model, max_steps=20)

    healed = train(on_calls({10}, nan_weight))
    assert healed.incidents == {"corrupt_state": 1}
    assert healed.weights_sha256 == train(loss_fn).weights_sha256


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
