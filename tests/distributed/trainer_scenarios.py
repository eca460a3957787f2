"""What test_trainers.py runs under torchrun, in the library that the first argument names."""

import json
import os
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import lightning.pytorch as pl
import torch
import transformers
from torch.utils.data import DataLoader

import harness
from harness.integrations.transformers import Trainer
from harness.state.parts import weights_sha256
from tests.helpers import (
    Blobs,
    bad_label,
    log_of,
    make_model,
    nan_gradient,
    nan_input,
    nan_loss,
    nan_weight,
    on_calls,
    plain_mlp,
    raising,
    unreadable,
)
from tests.integrations.test_transformers import train
from tests.integrations.trainers import Gan, Job, Sentences, lightning_trainer

RANK = int(os.environ.get("RANK", 0))


def in_backward(model, batch):
    """The last layer's gradients are on their way to the other rank by then."""

    def fail(grad):
        raise torch.OutOfMemoryError("out of memory")

    hidden = model[:2](batch[0])
    hidden.register_hook(fail)
    return torch.nn.functional.cross_entropy(model[2:](hidden), batch[1])


PASSING = {
    "NaN loss": nan_loss,
    "NaN gradient": nan_gradient,
    "NaN weight": nan_weight,
    "raises in forward": raising(torch.OutOfMemoryError("out of memory")),
    "raises in backward": in_backward,
}


def jobs():
    for accumulate in 1, 2:
        options = {"accumulate": accumulate, "steps": 30}
        yield f"stock {accumulate}", options | {"healed": False}
        yield f"healthy {accumulate}", options
        for number, (name, fault) in enumerate(PASSING.items()):
            calls = {21} if number % 2 != RANK else {}
            yield f"{name} {accumulate}", options | {"loss": on_calls(calls, fault)}
        spoil = {3: nan_input, 77: bad_label, 150: unreadable}
        yield f"bad samples {accumulate}", options | {"data": Blobs(spoil=spoil)}
    yield "at the start", {"steps": 30, "loss": on_calls({0} if RANK else {}, in_backward)}
    alone = {"data": Blobs(20, {3: nan_input}), "model": plain_mlp(), "batch_size": 1}
    yield "a rank without samples", alone | {"steps": 30}
    yield "high rate", {"model": plain_mlp(), "lr": 10, "clip": 0, "steps": 130, "save_every": 65}
    yield "hopeless", {"loss": on_calls(range(5, 10**6) if RANK else (), nan_weight)}


def outcome(model, summary):
    result = {"sha": weights_sha256(model)}
    if summary:
        torch.distributed.barrier()
        result["quarantined"] = sorted(row["id"] for row in log_of(summary, "quarantine"))
        result["ranks"] = [row["rank"] for row in log_of(summary, "incidents")]
        result |= {key: asdict(summary)[key] for key in ("status", "incidents", "lr_scale")}
    return result


def run_job(library, name, options):
    job = Job(library, ranks=2, folder=name, **{"model": make_model()} | options)
    if library == "lightning":  # Each layer gets a bucket of its own.
        job.options["strategy"] = pl.strategies.DDPStrategy(bucket_cap_mb=1e-4)
    with suppress(harness.TrainingFailed):
        job.run()
    # A stock run leaves each rank its own running statistics.
    trained = torch.nn.ParameterList(job.model.parameters())
    return outcome(trained, job.healed and job.summary)


def run_gan(healed=True, faults=(), spoil=None, batch_size=16):
    pl.seed_everything(0, verbose=False)
    strategy = "ddp_find_unused_parameters_true"
    trainer = lightning_trainer(healed, max_epochs=2, devices=2, strategy=strategy)
    trainer.fit(gan := Gan(faults), DataLoader(Blobs(20 * batch_size, spoil), batch_size))
    return outcome(gan, healed and trainer.summary)


def run_language_model(healed=True, **sentences):
    kind, data = Trainer if healed else transformers.Trainer, Sentences(**sentences)
    trainer = train(kind, data=data, max_steps=8, gradient_accumulation_steps=2, ddp_backend="gloo")
    weights = torch.cat([p.flatten() for p in trainer.model.parameters()])
    return outcome(trainer.model, healed and trainer.summary) | {"weights": weights.tolist()}


def main(library):
    results = {name: run_job(library, name, options) for name, options in jobs()}
    if library == "lightning":
        results |= {
            "stock GAN": run_gan(healed=False),
            "GAN": run_gan(faults={15} if RANK else {24}),
            "GAN with a bad sample": run_gan(spoil={9: nan_input}, batch_size=1),
        }
    else:
        results |= {
            "stock tokens": run_language_model(healed=False, ignored={7}),
            "tokens": run_language_model(ignored={7}),
            "tokens with a bad sample": run_language_model(unknown={7}),
        }
    Path(f"rank{RANK}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
