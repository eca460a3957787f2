"""Users' own training programs, each of which runs the same with and without `harness.protect`."""

import math
import random
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import harness
from harness.state.parts import weights_sha256
from tests.helpers import Blobs, make_model, unseen

DATA = Blobs()


@contextmanager
def unprotected(function, *objects, **options):
    """Stands in for `harness.protect`, and does nothing."""

    def step(*args, **kwargs):
        return function(*args, **kwargs)

    step.steps, step.summary = 0, None
    yield step


def once(*at):
    """True the first time that it is asked about each of these values."""
    left = unseen(set(at))
    return lambda value: value in left() and not left().remove(value)


def poison(loss):
    loss.register_hook(lambda grad: grad * math.nan)


class Program:
    """A classifier with BatchNorm and dropout. It draws from all three global generators."""

    strikes = staticmethod(lambda it: False)  # Whether this attempt gets a NaN gradient.

    def __init__(self, lr=1e-2, **changes):
        vars(self).update(changes)
        random.seed(0), np.random.seed(0)
        self.model = make_model()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr)
        self.objects = [self.model, self.optimizer]
        self.returned = []

    def loss(self, x, y, it):
        loss = F.cross_entropy(self.model(x + 0.01 * (random.random() + np.random.rand())), y)
        if self.strikes(it):
            poison(loss)
        return loss

    def train_step(self, x, y, it):
        self.optimizer.zero_grad()
        loss = self.loss(x, y, it)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        return loss

    def batch(self, it):
        rows = torch.randint(len(DATA), (16,))
        return DATA.x[rows], DATA.y[rows], it

    def after(self, it, step):
        """What the loop does between calls."""

    def run(self, protect=harness.protect, steps=120, **options):
        with protect(self.train_step, *self.objects, **{"quiet": True} | options) as step:
            self.first = step.steps
            for it in range(step.steps, steps):
                self.returned.append(step(*self.batch(it)))
                self.after(it, step)
        self.step, self.summary = step, step.summary
        self.next_draws = random.random(), np.random.rand(), torch.rand(()).item()
        return self

    @property
    def weights(self):
        return weights_sha256(nn.ModuleList(o for o in self.objects if isinstance(o, nn.Module)))

    @property
    def accuracy(self):
        return (self.model.eval()(DATA.x).argmax(1) == DATA.y).float().mean().item()


class SchedulerInside(Program):
    def __init__(self, **options):
        super().__init__(**options)
        peak = self.optimizer.defaults["lr"]
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, peak, total_steps=300)
        self.objects.append(self.scheduler)

    def train_step(self, *batch):
        loss = super().train_step(*batch)
        self.scheduler.step()
        return loss.item()


class SchedulerOutside(Program):
    """Its loop also freezes a layer for a while, and scores in eval mode."""

    def __init__(self, **options):
        super().__init__(**options)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 7, 0.98)
        self.objects.append(self.scheduler)

    def after(self, it, step):
        self.scheduler.step()
        self.model[0].requires_grad_(not 60 < it < 70)
        if it % 25 == 24:
            self.model.eval()(self.batch(it)[0])
            self.model.train()


class LrFromTheLoopsVariable(Program):
    now = 0

    def train_step(self, *batch):
        self.optimizer.param_groups[0]["lr"] = self.optimizer.defaults["lr"] * (1 - self.now / 400)
        return {"loss": super().train_step(*batch), "accuracy": math.nan}

    def batch(self, it):
        self.now = it
        return super().batch(it)


class AccumulatesOverCalls(Program):
    def train_step(self, x, y, it):
        self.loss(x, y, it).backward()
        if it % 4 == 3:
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=False)


class ZeroesInTheLoop(Program):
    def train_step(self, x, y, it):
        (loss := self.loss(x, y, it)).backward()
        self.optimizer.step()
        return loss

    def after(self, it, step):
        self.optimizer.zero_grad(set_to_none=it % 2 == 0)
        if it == 55:  # As when a loop reloads its best checkpoint. It replaces the groups.
            self.optimizer.load_state_dict(self.optimizer.state_dict())
        self.optimizer.param_groups[0]["lr"] *= 0.995


class Scaled(Program):
    """Its loss scale starts so high that the first steps overflow."""

    fused = False

    def __init__(self, **options):
        super().__init__(**options)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-2, fused=self.fused)
        self.scaler = torch.amp.GradScaler("cpu", 2.0**22, growth_interval=20)
        self.objects = [self.model, self.optimizer, self.scaler]

    def train_step(self, x, y, it):
        self.optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(self.model(x), y)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        if self.strikes(it):  # The scaler has looked already, and would let this through.
            self.model[0].weight.grad.fill_(math.nan)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss


class ScaledAndFused(Scaled):
    fused = True


class WithClosure(Program):
    def train_step(self, x, y, it):
        def closure():
            self.optimizer.zero_grad()
            (loss := self.loss(x, y, it)).backward()
            return loss

        return self.optimizer.step(closure)


class Teacher(Program):
    """The step moves a momentum teacher first, through `.data`."""

    def __init__(self, **options):
        super().__init__(**options)
        self.teacher = make_model().requires_grad_(False)
        self.objects.append(self.teacher)

    def loss(self, x, y, it):
        for old, new in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
            old.data.lerp_(new.data, 0.1)
        return super().loss(x, y, it) + F.mse_loss(self.model(x), self.teacher(x))


class TwoOptimizers(Program):
    """They share one backward pass, and the NaN is in the second one's gradients."""

    def __init__(self, lr=1e-2, **options):
        super().__init__(lr, **options)
        self.optimizer = torch.optim.AdamW(self.model[:2].parameters(), lr)
        self.second = torch.optim.Adam(self.model[4].parameters(), lr)
        self.objects = [self.model, self.optimizer, self.second]

    def train_step(self, x, y, it):
        self.model.zero_grad()
        (loss := F.cross_entropy(self.model(x), y)).backward()
        if self.strikes(it):
            self.model[4].bias.grad[0] = math.inf
        self.optimizer.step()
        self.second.step()
        return loss


class OwnGenerator(Program):
    """The step takes no batch. It draws one."""

    def __init__(self, **options):
        super().__init__(**options)
        self.generators = torch.Generator().manual_seed(1), np.random.default_rng(1)
        self.objects += self.generators

    def batch(self, it):
        return (it,)

    def train_step(self, it):
        rows = torch.randint(300, (16,), generator=self.generators[0])
        rows += int(self.generators[1].integers(20))
        return super().train_step(DATA.x[rows], DATA.y[rows], it)


class Memory(SimpleNamespace):
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class StateInAnObject(Program):
    """The step carries a state, which the loop resets now and then."""

    def __init__(self, **options):
        super().__init__(**options)
        self.memory = Memory(hidden=None)
        self.objects.append(self.memory)

    def loss(self, x, y, it):
        before = 0 if self.memory.hidden is None else self.memory.hidden
        self.memory.hidden = self.model[0](x)[:, :8].tanh().detach()
        return super().loss(x + 0.1 * before, y, it)

    def after(self, it, step):
        if it % 30 == 29:
            self.memory.hidden = None


PROGRAMS = [
    *(Program, SchedulerInside, SchedulerOutside, LrFromTheLoopsVariable, AccumulatesOverCalls),
    *(Scaled, ScaledAndFused, WithClosure, Teacher, TwoOptimizers, OwnGenerator, StateInAnObject),
    ZeroesInTheLoop,
]
