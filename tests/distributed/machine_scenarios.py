"""Faults of one rank's machine. With three ranks, only a flipped bit."""

import os
import time

import torch
import torch.distributed.fsdp

from tests import helpers
from tests.distributed.launching import RANK, on_rank, outcome, report
from tests.helpers import Blobs, loss_fn

# The rank, the bit of a float32, and whether it is in a weight or in the optimizer's state.
FLIPS = [
    (1, 2, "weight"),
    (0, 12, "weight"),
    (1, 22, "weight"),
    (0, 30, "weight"),
    (1, 20, "exp_avg"),
]


def run(name, *arguments, **options):
    return name, outcome(name, *arguments, **{"max_steps": 60} | options)


def flipped(rank, bit, where):
    model = helpers.make_model()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    def flip(model, batch):
        weight = model[0].weight
        tensor = weight.data if where == "weight" else optimizer.state[weight][where]
        tensor.view(torch.int32)[3, 3] ^= 1 << bit
        return loss_fn(model, batch)

    return run(f"{rank}-{bit}-{where}", on_rank(rank, flip), model=model, optimizer=optimizer)


def faulty_kernel(model, batch):
    """It goes wrong for large values, on rank 1 alone."""
    return loss_fn(model, batch) * (torch.nan if RANK == 1 and batch[0].max() > 4.9 else 1)


def slow(model, batch):
    time.sleep(0.15)
    return loss_fn(model, batch)


def noisy_optimizer():
    model, generator = helpers.make_model(), torch.Generator().manual_seed(RANK)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    def round_at_random(*arguments):
        model[0].weight.data += 1e-7 * torch.randn(16, 8, generator=generator)

    optimizer.register_step_post_hook(round_at_random)
    return {"model": model, "optimizer": optimizer}


def scenarios():
    yield run("clean")
    if os.environ["WORLD_SIZE"] == "3":
        yield flipped(2, 12, "weight")
        return
    for flip in FLIPS:
        yield flipped(*flip)
    yield run("noisy", **noisy_optimizer())
    yield run("slow", on_rank(1, slow, range(10**6)))
    spoilt = {3: helpers.nan_input, 40: helpers.unreadable, 41: helpers.nan_input}
    for shard in {False, hasattr(torch.distributed.fsdp.FSDPModule, "reset_iter_state")}:
        yield run(f"kernel {shard}", faulty_kernel, shard=shard)
        yield run(f"copy {shard}", data=Blobs(spoil=spoilt if RANK else {}), shard=shard)
        yield run(f"broken {shard}", on_rank(1, helpers.nan_loss, range(30, 10**6)), shard=shard)


if __name__ == "__main__":
    report(scenarios())
