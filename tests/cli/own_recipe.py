"""A user's own recipe, which tests copy into a folder of its own."""

import os
import signal
from dataclasses import dataclass

import torch
from torch import nn

import harness


class Line(harness.Samples):
    def __len__(self):
        return 64

    def load(self, index, augment):
        x = torch.tensor([index / 32 - 1, (index % 8) / 4 - 1])
        return x, 2 * x[0] - x[1]


@dataclass
class Regression(harness.Task):
    model: nn.Module
    mode: str

    def loss(self, batch):
        errors = (self.model(batch[0])[:, 0] - batch[1]).square()
        if self.mode == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.mode == "leak":
            nn.Linear.reset_parameters = lambda layer: nn.init.ones_(layer.weight)
        if self.mode == "hopeless":
            errors = errors + (errors - errors - 1).sqrt()
        return {"error": errors, "size": 1e-3 * self.model.weight.square().sum()}


@dataclass
class Own(harness.Recipe):
    mode: str = "fine"

    def read(self, data):
        return harness.Corpus(Line(), Line())

    def build(self, make_model, labels):
        return Regression(make_model(), self.mode)


def track(event, record):
    with open("tracked.txt", "a") as file:
        print(event, record.get("step"), file=file)
    record.clear()
