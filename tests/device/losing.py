"""A user's script whose device is lost: `python -m tests.device.losing DEVICE HOW`."""

import sys
from pathlib import Path

import torch

from tests import helpers
from tests.helpers import Blobs, fit

OPTIONS = {"precision": "fp32", "max_steps": 70, "workers": 0, "shuffle": False}
BAD = 900, 1000  # In steps 56 and 62, after the snapshot of step 50.


def lose(device):
    """By a real assert where a device has them. The checks on the host do not cover this one."""
    if device.type == "sim":
        torch.sim.lost = "CUDA error: misaligned address"
    else:
        torch._assert_async(torch.zeros((), device=device))
    torch.ones(1, device=device).item()


def losing(times):
    def loss(model, batch):
        earlier = len(list(Path().glob("lost-*")))
        if torch.is_grad_enabled() and batch[0].max() > 50 and earlier < times:
            Path(f"lost-{earlier}").touch()
            lose(batch[0].device)
        return helpers.loss_fn(model, batch)

    return loss


def marked():
    return Blobs(1200, {BAD[0]: lambda x, y: (x.index_fill(0, torch.tensor(3), 51.0), y)})


def callback(event, record):
    """For the command: it loses the device once, in the middle of the run."""
    if event == "train" and record["step"] >= 60 and not Path("lost").exists():
        Path("lost").touch()
        torch.sim.lost = "CUDA error: uncorrectable ECC error encountered"


if __name__ == "__main__":
    torch.set_num_threads(1)
    device, how = sys.argv[1:]
    options = OPTIONS | {"device": device, "run_dir": "run", "resume": "auto"}
    if how == "bad_labels":
        fit(data=Blobs(1200, dict.fromkeys(BAD, helpers.bad_label)), **options)
    else:
        fit(losing(int(how)), marked(), **options)
