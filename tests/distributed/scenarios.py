"""The command and `fit` in two processes, under the engine that the first argument names."""

import os
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from torch import nn

from tests import helpers
from tests.distributed.launching import RANK, command, on_rank, outcome, report, values_of
from tests.helpers import ROOT, TINY_SPEECH, TINY_VISION, Blobs, fit, on_calls

DRILLS = sorted(path.stem for path in (ROOT / "conf" / "drill").iterdir())
VISION = ["recipe=vision", *TINY_VISION, "data.batch_size=8", "trainer.max_steps=30"]
RECIPES = {
    "ctc_speech": [*TINY_SPEECH, "trainer.max_steps=12", "drill=nan_sample", "data.workers=1"],
    "vision_multilabel": [*VISION, "recipe=vision_multilabel", "trainer.max_steps=12"],
}
# 75 samples in steps of 16 leave a last batch of 11, and quarantine makes others uneven too.
UNEVEN = {"max_steps": 25, "valid": Blobs(37, seed=1), "metrics_fn": helpers.accuracy, "lr": 0.05}


def plain_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 15), nn.Tanh(), nn.Linear(15, 4))  # 15 rows shard unevenly.


def uneven(batch_size, seed=0, **options):
    model = plain_model(seed)
    data = Blobs(75, spoil={3: helpers.nan_input, 40: helpers.unreadable})
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    run = fit(helpers.loss_fn, data, model, optimizer, batch_size=batch_size, **UNEVEN | options)
    return asdict(run) | {"weights": values_of(model.parameters())}


def in_a_layer(kind):
    """Between two layers that have weights, so between two of an engine's collectives."""

    def fail(*arguments):
        raise RuntimeError("a kernel failed")

    def fault(model, batch):
        def in_backward(layer, inputs, output):
            output.register_hook(fail)

        with model[2].register_forward_hook(in_backward if kind == "backward" else fail):
            return helpers.loss_fn(model, batch)

    return fault


def failing_update(error):
    """Rank 1's update raises once, after it has changed the weights."""
    model, steps = helpers.make_model(), helpers.unseen(iter(range(10**6)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    def fail(*arguments):
        if RANK == 1 and next(steps()) == 30:
            raise error

    optimizer.register_step_post_hook(fail)
    return {"model": model, "optimizer": optimizer}


def short_of_memory(times, error=None):
    """A loss after which the next gradients' collectives raise, before they have sent anything."""
    left = 0

    def failing(collective, *arguments, **options):
        nonlocal left
        if left and arguments[0].is_floating_point():
            left -= 1
            raise error or torch.OutOfMemoryError("out of memory")
        return collective(*arguments, **options)

    def fault(model, batch):
        nonlocal left
        left = times
        return helpers.loss_fn(model, batch)

    for name in "all_reduce", "all_to_all_single":
        setattr(torch.distributed, name, partial(failing, getattr(torch.distributed, name)))
    return fault


def bug_in_validation(model, batch):
    if RANK == 1:
        raise NameError("oops")
    return {}


def negative_logarithm(model, batch):
    """From some step on, on every rank, and whatever the LR."""
    model.calls += 1
    return helpers.loss_fn(model, batch) * (1 + 0 * (20.5 - model.calls).log())


def counting_model():
    model = helpers.make_model()
    model.register_buffer("calls", torch.tensor(0))
    return model


class IgnoresItsIndex(Blobs):
    """It deals its samples out in order, as a wrapped stream would."""

    dealt = 0

    def __getitem__(self, index):
        self.dealt += 1
        return self.x[self.dealt % len(self)], self.y[self.dealt % len(self)]


def drills():
    """Each on either rank. ALL_DRILLS in the environment runs each on both."""
    for number, drill in enumerate(DRILLS):
        for rank in (0, 1) if os.environ.get("ALL_DRILLS") else (number % 2,):
            yield drill, rank


def scenarios(shard):
    vision, run = [*VISION, f"trainer.shard={shard}"], partial(outcome, max_steps=60, shard=shard)
    yield "clean", command("clean", *vision)
    for drill, rank in drills():
        short = ["trainer.max_steps=8"] if drill in ("overflow", "half_precision") else []
        name = f"{drill}-{rank}"
        yield name, command(name, *vision, *short, f"drill={drill}", f"drill.rank={rank}")
    for name, overrides in RECIPES.items():
        yield name, command(name, *overrides, f"trainer.shard={shard}")
    yield "uneven", uneven(8, seed=RANK, run_dir="uneven", shard=shard)  # Rank 0's weights win.
    yield "half", uneven(8, run_dir="half", max_steps=12, shard=shard, checkpoint_every_steps=4)
    yield "grown", uneven(16, resume="alone", shard=shard)
    yield "fit", run("fit")
    yield "same", run("same", data=IgnoresItsIndex(), max_steps=8)
    for kind in "forward", "backward":
        yield kind, run(kind, on_rank(1, in_a_layer(kind)))
    yield "update", run("update", **failing_update(torch.OutOfMemoryError("out of memory")))
    yield "exchange", run("exchange", on_rank(1, short_of_memory(1)))
    yield "too_fast", run("too_fast", lr=30, max_steps=130)
    yield "bug", run("bug", on_rank(1, helpers.raising(NameError("oops"))))
    yield "bug in the update", run("bug in the update", **failing_update(NameError("oops")))
    yield "validation", run("validation", valid=Blobs(64), metrics_fn=bug_in_validation)
    stubborn = {"model": counting_model(), "heal": {"max_fragile_steps": 1, "policy": "keep_lr"}}
    yield "hopeless", run("hopeless", negative_logarithm, **stubborn)
    model = helpers.make_model().half()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    in_half = lambda model, batch: helpers.loss_fn(model, (batch[0].half(), batch[1]))  # noqa: E731
    yield "bad update", run("bad update", in_half, model=model, optimizer=optimizer)


def struck_once(shard, how):
    """Rank 1 gets a signal, or fails in an exchange, in the first attempt only."""
    first = RANK == 1 and not Path("struck").exists()
    lost = RuntimeError("CUDA error: device-side assert triggered") if how == "device" else None
    in_the_exchange = short_of_memory(2, lost)

    def strike(model, batch):
        Path("struck").touch()
        if how in ("exchange", "device"):
            return in_the_exchange(model, batch)
        os.kill(os.getpid(), int(how))
        return helpers.loss_fn(model, batch)

    options = {"run_dir": "run", "resume": "auto", "checkpoint_every_steps": 20, "shard": shard}
    loss = on_calls({50} if first else (), strike)
    return asdict(fit(loss, rank_timeout_s=15, max_steps=60, **options)).items()


def resumed_on_three():
    yield "resumed", uneven(8, resume="half", shard=True)


if __name__ == "__main__":
    is_sharded, more = sys.argv[1] == "fsdp", sys.argv[2:]
    if more == ["three"]:
        report(resumed_on_three())
    else:
        report(struck_once(is_sharded, *more) if more else scenarios(is_sharded))
