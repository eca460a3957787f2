"""What each of two processes runs under torchrun. One launch serves many tests."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

import torch
from torch import nn

import harness
from harness.cli import job, main
from harness.cli.allocator import import_torch
from tests import helpers
from tests.helpers import ROOT, TINY_SPEECH, TINY_VISION, Blobs, fit, on_calls

RANK = int(os.environ.get("RANK", 0))
DRILLS = sorted(path.stem for path in (ROOT / "conf" / "drill").iterdir())
VISION = ["recipe=vision", *TINY_VISION, "data.batch_size=8", "trainer.max_steps=50"]
RECIPES = {
    "ctc_speech": [*TINY_SPEECH, "trainer.max_steps=12", "drill=nan_sample", "data.workers=1"],
    "vision_multilabel": [*VISION, "recipe=vision_multilabel", "trainer.max_steps=12"],
}
# 75 samples in steps of 16 leave a last batch of 11, and quarantine makes others uneven too.
UNEVEN = {"max_steps": 25, "valid": Blobs(37, seed=1), "metrics_fn": helpers.accuracy, "lr": 0.05}


def plain_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def uneven(batch_size, seed=0, **options):
    model = plain_model(seed)
    data = Blobs(75, spoil={3: helpers.nan_input, 40: helpers.unreadable})
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    run = fit(helpers.loss_fn, data, model, optimizer, batch_size=batch_size, **UNEVEN | options)
    return asdict(run) | {"weights": nn.utils.parameters_to_vector(model.parameters()).tolist()}


def command(name, *overrides):
    """This process's own summary, which only the leader writes to the folder."""
    summaries, run_job = [], job.run_job
    job.run_job = lambda *arguments: summaries.append(run_job(*arguments)) or summaries[0]
    try:
        code = main(["train", *overrides, "trainer.device=cpu", f"hydra.run.dir={name}"])
    finally:
        job.run_job = run_job
    return {"code": code} | (asdict(summaries[0]) if summaries else {})


def on_rank_one(fault, calls=frozenset({30})):
    return on_calls(calls if RANK == 1 else (), fault)


def nudge(model, batch):
    model[0].weight.data *= 1.05
    return helpers.loss_fn(model, batch)


def failing(name, loss, **options):
    try:
        return asdict(fit(loss, run_dir=name, **options))
    except (harness.TrainingFailed, NameError) as error:
        return {"raised": type(error).__name__}


def in_backward(model, batch):
    def explode(grad):
        raise RuntimeError("a kernel failed")

    hidden = model[:2](batch[0])
    hidden.register_hook(explode)
    return nn.functional.cross_entropy(model[2:](hidden), batch[1])


def bug_in_validation(model, batch):
    if RANK == 1:
        raise NameError("oops")
    return {}


class IgnoresItsIndex(Blobs):
    """It deals its samples out in order, as a wrapped stream would."""

    dealt = 0

    def __getitem__(self, index):
        self.dealt += 1
        return self.x[self.dealt % len(self)], self.y[self.dealt % len(self)]


def scenarios():
    yield "clean", command("clean", *VISION)
    for drill in DRILLS:
        short = ["trainer.max_steps=8"] if drill in ("overflow", "half_precision") else []
        for rank in (0, 1):
            name = f"{drill}-{rank}"
            yield name, command(name, *VISION, *short, f"drill={drill}", f"drill.rank={rank}")
    for name, overrides in RECIPES.items():
        yield name, command(name, *overrides)
    yield "uneven", uneven(8, seed=RANK, run_dir="uneven")  # The leader's weights win.
    yield "half", uneven(8, run_dir="half", max_steps=12)
    yield "grown", uneven(16, resume="alone")
    yield "fit", failing("fit", helpers.loss_fn)
    yield "same", failing("same", helpers.loss_fn, data=IgnoresItsIndex(), max_steps=8)
    yield "nudged", failing("nudged", on_rank_one(nudge))
    yield "backward", failing("backward", on_rank_one(in_backward))
    yield "too_fast", failing("too_fast", helpers.loss_fn, lr=30, max_steps=200)
    yield "bug", failing("bug", on_rank_one(helpers.raising(NameError("oops"))))
    yield "hopeless", failing("hopeless", on_rank_one(helpers.nan_loss, range(30, 10**6)))
    yield (
        "validation",
        failing("validation", helpers.loss_fn, valid=Blobs(64), metrics_fn=bug_in_validation),
    )


if __name__ == "__main__":
    import_torch()
    torch.set_num_threads(1)
    if sys.argv[1] == "all":
        results = dict(scenarios())
    else:  # Rank 1 gets a signal in the first attempt only.
        first = RANK == 1 and not Path("struck").exists()

        def strike(model, batch):
            Path("struck").touch()
            os.kill(os.getpid(), int(sys.argv[1]))
            return helpers.loss_fn(model, batch)

        options = {"run_dir": "run", "resume": "auto", "checkpoint_every_steps": 20}
        results = asdict(fit(on_calls({70} if first else (), strike), rank_timeout_s=15, **options))
    Path(f"rank{RANK}.json").write_text(json.dumps(results))
