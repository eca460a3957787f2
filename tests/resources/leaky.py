"""Programs that leak under a real limit on their data. Tests copy this file as a user's script."""

import contextlib
import ctypes
import multiprocessing
import os
import resource
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import harness

MB = 2**20
kept = []


def limit(room_mb):
    torch.optim.SGD([torch.zeros(1)]), harness.fit, harness.protect
    size = psutil.Process().memory_info().data + room_mb * MB
    resource.setrlimit(resource.RLIMIT_DATA, (size, resource.RLIM_INFINITY))


def leak(megabytes):
    if os.environ.get("LEAK") and megabytes:
        kept.append(torch.ones(int(megabytes * MB / 4)))


def native(size):
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    block = libc.malloc(size)  # the native line
    ctypes.memset(block, 1, size)


class Points(harness.Samples):
    def __init__(self, leaked_mb=0.0):
        self.leaked_mb = leaked_mb

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.load(index, True)

    def load(self, index, augment):
        if self.leaked_mb:
            leak(self.leaked_mb)
        if kept and multiprocessing.parent_process():
            time.sleep(0.001)  # Workers are read by the clock, so no machine may fill them at once.
        x = torch.tensor([index / 32 - 1, (index % 8) / 4 - 1])
        return x + 0.01 * augment * torch.randn(2), (2 * x[0] - x[1])[None]


def loss_fn(model, batch):
    leak(1)
    return F.mse_loss(model(batch[0]), batch[1])


class Regression(harness.Task):
    def __init__(self, model):
        self.model = model

    def loss(self, batch):
        return F.mse_loss(self.model(batch[0]), batch[1])


@dataclass
class Own(harness.Recipe):
    mode: str

    def read(self, data):
        limit(300)
        return harness.Corpus(Points(1 / 16), Points())

    def build(self, make_model, labels):
        return Regression(make_model())


def main(way, folder, resume):
    limit(300)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.1), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    options = {"run_dir": folder, "resume": resume if resume == "auto" else False}
    if way == "fit":
        harness.fit(model, optimizer, loss_fn, Points(), max_steps=340, device="cpu", **options)
    elif way == "careless":  # It catches all errors, and names its folder after the time.
        options["run_dir"] = f"{folder}-{time.time_ns()}"
        with contextlib.suppress(Exception):
            harness.fit(model, optimizer, loss_fn, Points(), max_steps=340, device="cpu", **options)
        next(Path().glob(f"{folder}-*")).rename(folder)
    elif way == "guard":
        loader = DataLoader(Points(), 16, shuffle=True)
        with harness.Guard(model, optimizer, loss_fn, loader, **options) as guard:
            for _ in range(guard.epoch, 85):
                for _ in guard:
                    pass
    else:

        def train_step(batch):
            optimizer.zero_grad()
            (loss := loss_fn(model, batch)).backward()
            optimizer.step()
            return loss

        batches = [batch for _ in range(100) for batch in DataLoader(Points(), 16)]
        with harness.protect(train_step, **options) as step:
            for number in range(step.steps, 340):
                step(batches[number])
                leak(3 * (way == "between steps"))


if __name__ == "__main__":
    main(*sys.argv[1:])
