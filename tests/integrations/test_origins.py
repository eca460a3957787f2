"""Under `protect`, a sample that came from a DataLoader is named by its index and its file."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Subset, default_collate

import harness
from tests.helpers import log_of, plain_mlp
from tests.integrations.patterns import descend


class Files:
    def __init__(self):
        self.samples = [(f"{index}.txt", index % 4) for index in range(64)]
        for index, (name, _) in enumerate(self.samples):
            Path(name).write_text("nan" if index == 37 else str(index / 64))

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        name, label = self.samples[index]
        return torch.randn(8) + float(Path(name).read_text()), label


def train(data, prepare=lambda x, y: (x, y), epochs=3, resume=False, **options):
    model, loader = plain_mlp(), DataLoader(data, 8, shuffle=True, **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train_step(x, y):
        return descend(optimizer, F.cross_entropy(model(x.float()), y))

    with harness.protect(train_step, run_dir="run", quiet=True, resume=resume) as step:
        for _ in range(epochs):
            for batch in loader:
                step(*prepare(*batch))
    return step.summary, [(row["id"], row.get("path")) for row in log_of("run", "quarantine")]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 1, "persistent_workers": True},
        {"collate_fn": lambda items: default_collate(items)},
        {"prepare": lambda x, y: (x.double(), y.clone())},
    ],
)
def test_a_bad_row_is_named_and_counted_once(options):
    own = DataLoader.__iter__
    summary, rows = train(Files(), **options)
    assert (rows, summary.quarantined) == ([(37, "37.txt")], 1)
    assert all("(index 37: 37.txt)" in each["message"] for each in log_of("run", "incidents"))
    assert DataLoader.__iter__ is own


def test_a_sample_of_a_split_has_its_index_in_the_whole_data_set():
    assert train(Subset(Files(), range(32, 64)))[1] == [(37, "37.txt")]


@pytest.mark.parametrize(
    "options",
    [
        {"collate_fn": lambda items: default_collate(sorted(items, key=lambda item: item[1]))},
        {"prepare": lambda x, y: (x.flip(0), y.flip(0))},
        {"prepare": lambda x, y: (x + math.pi * x.roll(1, 0), y)},
    ],
)
def test_rows_that_may_have_moved_get_no_index(options):
    _, rows = train(Files(), **options)
    assert {name[:4] for name, _ in rows} == {"call"}


def test_a_resumed_run_keeps_the_names():
    train(Files(), epochs=1)
    assert train(Files(), epochs=1, resume=True)[1] == [(37, "37.txt")]
