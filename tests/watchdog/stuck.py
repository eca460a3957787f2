"""Runs that get stuck in their first attempt, each as a process of its own."""

import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import harness
from harness.state.run_folder import RunFolder
from harness.trainer import folder_keeper
from harness.watchdog import watchdog
from tests import helpers

OPTIONS = {"run_dir": "run", "resume": "auto", "checkpoint_every_steps": 20, "max_steps": 60}
# A busy machine can make any step slow, so the limit has room. No test asserts a time.
TIMEOUT_S = 6


def sleeps(model, batch):
    time.sleep(helpers.HANG_S)  # sleeps


def holds_the_gil(model, batch):
    sum(range(10**15))  # holds_the_gil


def naps(model, batch):
    Path("wake").read_text()  # naps
    return helpers.loss_fn(model, batch)


def moves(model, batch):
    """Another run takes the folder. This one moves, and hangs ten steps later."""
    folder_keeper.LOOK_EVERY_S = 0
    shutil.rmtree("run")
    other = RunFolder(Path("run"))
    other.claim().release()
    other.write_config({})
    model.register_forward_pre_hook(helpers.on_calls({10}, sleeps, lambda *_: None))
    return helpers.loss_fn(model, batch)


def debugs(model, batch):
    breakpoint()
    return helpers.loss_fn(model, batch)


def is_suspended(model, batch):
    os.kill(os.getpid(), signal.SIGSTOP)
    return helpers.loss_fn(model, batch)


class Deadlocks(helpers.Blobs):
    """Its 500th read takes a lock twice."""

    reads, lock = 0, threading.Lock()

    def __getitem__(self, index):
        self.reads += 1
        with self.lock:
            if self.reads == 500:
                self.lock.acquire()  # deadlocks
        return super().__getitem__(index)


def line_of(marker):
    lines = Path(__file__).read_text().splitlines()
    number = next(n for n, line in enumerate(lines, 1) if line.endswith(f"  # {marker}"))
    return f"{__file__}:{number}"


def guarded():
    model = helpers.make_model()
    loader = DataLoader(Deadlocks(size=640), 16, num_workers=1)
    optimizer = torch.optim.Adam(model.parameters())
    with harness.Guard(model, optimizer, helpers.loss_fn, loader, run_dir="run") as guard:
        list(guard)


def main(name, timeout_s=None, workers=0):
    watchdog.LEAST_S = TIMEOUT_S
    rank = int(os.environ.get("RANK", 1))
    is_first = rank == 1 and not list(Path("run/hangs").glob("*.json"))
    if name == "guarded":
        return guarded()
    data = Deadlocks() if name == "deadlocks" else None
    loss = helpers.on_calls({30} if is_first and name in globals() else (), globals().get(name))
    options = {"step_timeout_s": timeout_s, "workers": workers, "worker_timeout_s": helpers.HANG_S}
    return helpers.fit(loss, data, **OPTIONS, **options)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(sys.argv[1], float(sys.argv[2]) or None, *map(int, sys.argv[3:]))
