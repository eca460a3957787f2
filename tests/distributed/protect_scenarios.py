"""A user's own loop, with their own DistributedDataParallel."""

from contextlib import nullcontext
from dataclasses import asdict

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import harness
from harness.state.parts import weights_sha256
from tests import helpers
from tests.distributed.launching import RANK, on_rank, report
from tests.distributed.scenarios import in_a_layer

STEPS = 40


def batches(spoilt=None):
    generator = torch.Generator().manual_seed(RANK)
    for step in range(STEPS):
        labels = torch.randint(4, (16,), generator=generator)
        inputs = torch.randn(16, 8, generator=generator) + nn.functional.one_hot(labels, 8)
        if (RANK, step) == spoilt:
            inputs[5, 0] = torch.nan
        yield inputs, labels


def loop(step, objects, name, stop=STEPS, spoilt=None, resume=False):
    """Without a `name`, the loop runs without us."""
    torch.manual_seed(RANK)
    protecting = harness.protect(step, *objects, run_dir=name, resume=resume, quiet=True)
    with protecting if name else nullcontext(step) as protected:
        done = protected.steps if name else 0
        losses = [float(protected(batch)) for batch in list(batches(spoilt))[done:stop]]
    weights = [p for each in objects if isinstance(each, nn.Module) for p in each.parameters()]
    result = asdict(protected.summary) if name else {}
    return result | {
        "weights_sha256": weights_sha256(nn.ParameterList(weights)),
        "last": losses[-1],
    }


def classifier(name, loss_fn=helpers.loss_fn, accumulates=False, **options):
    model = helpers.make_model()
    wrapper, optimizer = DistributedDataParallel(model), torch.optim.AdamW(model.parameters(), 1e-2)

    class Indexable(nn.Module):
        forward, __getitem__ = staticmethod(lambda x: wrapper(x)), staticmethod(model.__getitem__)

    def step(batch):
        optimizer.zero_grad()
        if accumulates:
            with wrapper.no_sync():
                helpers.loss_fn(wrapper, batch).backward()
        loss = loss_fn(Indexable(), batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss.detach()

    return loop(step, [wrapper, optimizer], name, **options)


def gan(name, fails_at=None):
    torch.manual_seed(0)
    generator, critic = (DistributedDataParallel(nn.Linear(8, size)) for size in (8, 1))
    optimizers = [torch.optim.Adam(each.parameters(), 1e-2) for each in (generator, critic)]
    calls = helpers.unseen(iter(range(10**6)))

    def step(batch):
        fake = generator(torch.randn(16, 8))
        optimizers[1].zero_grad()
        critic(torch.cat([batch[0], fake.detach()])).square().mean().backward()
        optimizers[1].step()
        if next(calls()) == fails_at and RANK == 1:  # The critic has been updated by now.
            raise RuntimeError("a kernel failed")
        optimizers[0].zero_grad()
        (loss := (critic(fake) - 1).square().mean()).backward()
        optimizers[0].step()
        return loss.detach()

    return loop(step, [generator, critic, *optimizers], name)


FAULTS = {
    "NaN gradient": (helpers.nan_gradient, "transient"),
    "forward": (in_a_layer("forward"), "transient"),
    "backward": (in_a_layer("backward"), "transient"),
    "NaN weight": (helpers.nan_weight, "corrupt_state"),
}


def skips_backward():
    wrapper = DistributedDataParallel(helpers.make_model())
    optimizer = torch.optim.SGD(wrapper.parameters(), 0.1)

    def step(batch):
        if (loss := helpers.loss_fn(wrapper, batch)).isfinite():
            loss.backward()
            optimizer.step()

    try:
        return loop(lambda batch: step(batch) or 1.0, [wrapper, optimizer], "skips", spoilt=(1, 3))
    except (harness.InputError, harness.TrainingFailed) as error:
        return {"error": str(error)}


def scenarios():
    dist.init_process_group("gloo")
    yield "stock", classifier(None)
    yield "healthy", classifier("healthy")
    for name, (fault, _) in FAULTS.items():
        yield name, classifier(name, on_rank(1, fault, {25}))
    yield "stock, accumulating", classifier(None, accumulates=True)
    yield "accumulating", classifier("accumulating", accumulates=True)
    yield "bad sample", classifier("bad sample", spoilt=(1, 20))
    classifier("resumed", stop=22)
    yield "resumed", classifier("resumed", resume=True)
    yield "stock GAN", gan(None)
    yield "GAN", gan("GAN", fails_at=25)
    yield "skips", skips_backward()
    dist.destroy_process_group()


if __name__ == "__main__":
    report(scenarios())
