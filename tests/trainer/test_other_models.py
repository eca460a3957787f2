"""Models and optimizers unlike ours roll back and resume exactly too."""

import math
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import harness
from tests.helpers import fit, loss_fn, make_model, on_calls


class Centred(nn.Linear):
    def __init__(self):
        super().__init__(8, 4)
        self.register_buffer("mean", None)
        self.register_buffer("graph", torch.eye(4).to_sparse())

    def forward(self, x):
        if self.mean is None:
            self.mean = x.mean(0)
        return (self.graph @ super().forward(x - self.mean).T).T


class Bag(nn.EmbeddingBag):
    def __init__(self):
        super().__init__(8, 4, sparse=True)

    def forward(self, x):
        return super().forward(x.topk(2).indices)


def scripted():
    if not hasattr(torch.jit, "script"):
        pytest.skip("This torch has no TorchScript.")
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(make_model())


MODELS = {
    "lazy": lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()),
    "scripted": scripted,
    "late and sparse buffers": Centred,
    "sparse gradients": Bag,
    "double": lambda: nn.Linear(8, 4).double(),
}


@pytest.mark.one_in(6)
@pytest.mark.parametrize("name", MODELS)
def test_rollback_and_resume(name):
    def run(corrupt_at=(), **options):
        torch.manual_seed(0)
        model, temperature = MODELS[name](), torch.ones((), requires_grad=True)
        lr = np.float64(0.05)
        optimizer = torch.optim.SGD([*model.parameters(), temperature], lr)

        def loss(model, batch):
            x = batch[0].to(next(model.parameters()).dtype)
            return loss_fn(lambda x: model(x) * temperature, (x, batch[1]))

        def corrupt(model, batch):
            temperature.data.fill_(math.nan)
            return loss(model, batch)

        options |= {"seed": np.int64(1), "clip": {"mode": "value", "limit": 0.05}}
        return fit(on_calls(corrupt_at, corrupt, loss), None, model, optimizer, **options)

    healed = run({10}, max_steps=30, run_dir="run")
    assert healed.incidents == {"corrupt_state": 1}
    assert run(max_steps=40, resume="run").weights_sha256 == run(max_steps=40).weights_sha256


def test_what_cannot_be_rolled_back_is_refused():
    model = make_model()
    with pytest.raises(harness.InputError, match="closure"):
        fit(model=model, optimizer=torch.optim.LBFGS(model.parameters()))
    optimizer = torch.optim.SGD(model[4].parameters(), 0.1)

    def unfreeze(model, batch):
        optimizer.add_param_group({"params": model[0].parameters()})
        return loss_fn(model, batch)

    with pytest.raises(harness.InputError, match="group was added"):
        fit(on_calls({5}, unfreeze), None, model, optimizer)
