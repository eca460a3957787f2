import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from harness.state.structure import Structure


@pytest.mark.parametrize(
    ("change", "counts"),
    [
        (lambda model: prune.l1_unstructured(model[0], "weight", 1), True),
        (lambda model: model.append(nn.Linear(2, 2)), True),
        (lambda model: setattr(model, "0", nn.Linear(2, 3)), True),
        (lambda model: setattr(model, "0", nn.Linear(2, 2)), False),
        (lambda model: model.append(nn.ReLU()), False),
    ],
)
def test_only_a_change_that_no_snapshot_would_fit_counts(change, counts):
    structure = Structure(model := nn.Sequential(nn.Linear(2, 2)))
    change(model)
    assert [structure.has_changed(), structure.has_changed()] == [counts, False]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch has no TorchScript.")
def test_a_scripted_model():
    assert not Structure(torch.jit.script(nn.Sequential(nn.Linear(2, 2)))).has_changed()
