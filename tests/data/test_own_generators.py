import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import harness
from harness.data.own_generators import SeededDataset


class Noise(torch.utils.data.Dataset):
    def __init__(self):
        self.rng = np.random.default_rng()
        self.transforms = [SimpleNamespace(rng=random.Random(0), old=np.random.RandomState(0))]
        self.generator = torch.Generator()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        inner = self.transforms[0]
        last = torch.rand((), generator=self.generator).item()
        return torch.tensor([self.rng.random(), inner.rng.random(), inner.old.rand(), last])


def test_every_draw_differs_and_depends_on_its_position_alone():
    positions = [(seed, index, epoch) for seed in (0, 1) for index in (0, 1) for epoch in (0, 1)]
    sets = [SeededDataset(torch.utils.data.Subset(Noise(), [3, 2]), None, seed) for seed in (0, 1)]

    def load(positions):
        return torch.stack([sets[seed].load_in_epoch(*draw) for seed, *draw in positions])

    first = load(positions)
    assert len(first.unique()) == first.numel()
    assert torch.equal(load(positions[::-1]), first.flip(0))


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.further)])
def test_neither_a_resume_nor_workers_change_the_weights(tmp_path, workers):
    def fit(name, steps, workers):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        options = {"batch_size": 4, "max_steps": steps, "workers": workers, "resume": "auto"}
        summary = harness.fit(
            model,
            optimizer,
            lambda m, x: m(x).square(),
            Noise(),
            run_dir=tmp_path / name,
            **options,
        )
        return summary.weights_sha256

    fit("broken", 3, workers)
    assert fit("broken", 8, workers) == fit("whole", 8, 0)
