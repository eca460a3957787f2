"""Small programs with the habits of real ones. None of them tells `protect` what it changes.

Each is given `protect` or a stand-in for it, and returns its step and all that it ends with.
"""

import copy
import csv
import gzip
import itertools
import logging
import os
import random
import tempfile
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim import swa_utils

from tests.helpers import Blobs, make_model

DATA = Blobs()
STEPS = 70
PATTERNS = {}
TOTALS = {"calls": 0}
last_loss = None


def pattern(rung="REPLAY"):
    def register(program):
        PATTERNS[program.__name__] = program, rung
        return program

    return register


def start(lr=1e-2):
    random.seed(0), np.random.seed(0)
    model = make_model()
    return model, torch.optim.AdamW(model.parameters(), lr)


def batches(count=STEPS):
    for rows in torch.randint(len(DATA), (count, 16)):
        yield DATA.x[rows], DATA.y[rows]


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def drive(protect, train_step, between=lambda number: None):
    with protect(train_step) as step:
        for number, batch in enumerate(batches()):
            step(*batch)
            between(number)
    return step


class Meter:
    __slots__ = ("count", "total")
    made = 0

    def __init__(self):
        self.count, self.total = 0, torch.zeros(())

    def add(self, value):
        Meter.made += 1
        self.count += 1
        self.total += value


@pattern()
def counters_of_every_kind(protect):
    global last_loss
    model, optimizer = start()
    TOTALS["calls"], Meter.made, last_loss = 0, 0, None
    meter, recent, seen, by_class = Meter(), deque(maxlen=5), set(), defaultdict(list)
    labels, confusion, calls = Counter(), np.zeros((4, 4)), 0

    def train_step(x, y):
        global last_loss
        nonlocal calls
        calls += 1
        TOTALS["calls"] += 1
        optimizer.param_groups[0]["lr"] = 1e-2 / (1 + calls / 50)
        logits = model(x + 0.01 * sum(recent))
        loss = F.cross_entropy(logits, y)
        meter.add(loss.detach())
        recent.append(last_loss := loss.item())
        seen.add(calls)
        labels.update(y.tolist())
        by_class[int(y[0])].append(calls)
        np.add.at(confusion, (y.numpy(), logits.argmax(1).numpy()), 1)
        return descend(optimizer, loss)

    def between(number):
        nonlocal meter
        if number % 20 == 19:
            meter = Meter()
            by_class.clear()

    step = drive(protect, train_step, between)
    counts = calls, dict(TOTALS), Meter.made, meter.count, sorted(seen), dict(labels)
    return step, [model, counts, meter.total, last_loss, dict(by_class), confusion.tolist()]


@pattern()
def a_state_in_an_argument(protect):
    model, optimizer = start()

    def train_step(model, optimizer, state, x, y):
        state["calls"] += 1
        return descend(optimizer, F.cross_entropy(model(x), y) / (1 + state["calls"] % 3))

    state = {"calls": 0}
    with protect(train_step) as step:
        for batch in batches():
            step(model, optimizer, state, *batch)
    return step, [model, state]


@pattern()
def a_queue_of_features_and_a_teacher(protect):
    model, optimizer = start()
    teacher, queue, place = copy.deepcopy(model).requires_grad_(False), torch.zeros(2**15, 4), [0]

    def train_step(x, y):
        for old, new in zip(teacher.parameters(), model.parameters(), strict=True):
            old.data.mul_(0.9).add_(new.data, alpha=0.1)
        queue[place[0] : place[0] + 16] = teacher(x)
        place[0] += 16
        logits = model(x)
        return descend(optimizer, F.cross_entropy(logits, y) + (logits @ queue[:64].T).mean() / 99)

    return drive(protect, train_step), [model, teacher, queue, place]


@pattern()
def a_target_network_and_a_replay_buffer(protect):
    model, optimizer = start()
    target, memory, chooser = copy.deepcopy(model).eval(), deque(maxlen=50), random.Random(1)

    def learn():
        x, y = map(torch.stack, zip(*chooser.sample(memory, 8), strict=True))
        loss = F.cross_entropy(model(x), y) + F.mse_loss(model(x), target(x).detach())
        return descend(optimizer, loss)

    with protect(learn) as step:
        for number, batch in enumerate(batches()):
            memory.extend(zip(*batch, strict=True))
            step()
            for old, new in zip(target.parameters(), model.parameters(), strict=True):
                old.data.copy_(old.data * (1.0 - 0.005) + new.data * 0.005)
            if number % 25 == 24:
                target.load_state_dict(model.state_dict())
    return step, [model, target]


@pattern()
def a_step_that_empties_what_the_loop_fills(protect):
    model, optimizer = start()
    rollout = {"steps": []}

    def learn():
        nonlocal rollout
        x, y = map(torch.cat, zip(*rollout["steps"], strict=True))
        rollout = {"steps": []}
        return descend(optimizer, F.cross_entropy(model(x), y))

    with protect(learn) as step:
        for batch in batches():
            rollout["steps"].append(batch)
            step()
            model(batch[0])  # In training mode, so it moves the statistics.
    return step, [model]


@pattern()
def two_averages_that_only_the_loop_has(protect):
    model, optimizer = start()
    mean = swa_utils.AveragedModel(model)
    shadow = {name: weight.detach().clone() for name, weight in model.named_parameters()}

    def between(number):
        if number >= 10 and number % 5 == 0:
            mean.update_parameters(model)
        for name, weight in model.named_parameters():
            shadow[name] = 0.9 * shadow[name] + 0.1 * weight.detach()

    step = drive(protect, lambda x, y: descend(optimizer, F.cross_entropy(model(x), y)), between)
    return step, [model, mean, shadow]


@pattern()
def an_average_of_weights_that_stand_still(protect):
    model, optimizer = start()
    model[0].requires_grad_(False)
    task = nn.ModuleDict({"model": model, "average": copy.deepcopy(model)})

    @torch.no_grad()
    def between(number):
        for mean, weight in zip(task["average"].parameters(), model.parameters(), strict=True):
            mean.lerp_(weight, 0.1 if number else 1.0)

    def train_step(x, y):
        return descend(optimizer, F.cross_entropy(task["model"](x), y))

    return drive(protect, train_step, between), task


@pattern()
def pruning_and_thawing(protect):
    model, optimizer = start()
    model[0].requires_grad_(False)
    mask = torch.ones_like(model[4].weight)
    model[4].weight.register_hook(lambda gradient: gradient * mask)

    def between(number):
        if number == 20:
            model[0].requires_grad_(True)
        if number in (25, 55):
            mask.mul_(torch.rand_like(mask) > 0.3)
            model[4].weight.data.mul_(mask)

    step = drive(protect, lambda x, y: descend(optimizer, F.cross_entropy(model(x), y)), between)
    return step, [model, mask]


@pattern()
def pruning_one_weight_through_data(protect):
    model, optimizer = start()

    def between(number):
        if number in (25, 55):
            model[0].weight.data[0, 1] = 0

    step = drive(protect, lambda x, y: descend(optimizer, F.cross_entropy(model(x), y)), between)
    return step, [model]


@pattern()
def hooks_a_reset_and_autocast(protect):
    model, optimizer = start()
    counts = Counter()

    def add_noise(gradient):
        counts["noise"] += 1
        return gradient + torch.randn_like(gradient) / (9 + counts["noise"])

    model[0].weight.register_hook(add_noise)
    optimizer.register_step_post_hook(lambda *_: counts.update(["updates"]))
    with protect(lambda x, y: descend(optimizer, F.cross_entropy(model(x), y))) as step:
        for number, batch in enumerate(batches()):
            with torch.autocast("cpu", enabled=number >= 25):
                step(*batch)
            if number == 15:
                optimizer.state.clear()
            if number == 55:
                model[0].register_forward_hook(lambda layer, inputs, output: output / 2)
    return step, [model, dict(counts)]


@pattern()
def an_update_by_hand(protect):
    torch.manual_seed(0)
    weights, speed = torch.zeros(8, 4, requires_grad=True), torch.zeros(8, 4)

    def train_step(x, y):
        (loss := F.cross_entropy(x @ weights, y)).backward()
        weights.data -= 0.1 * speed.mul_(0.9).add_(weights.grad)
        weights.grad = None
        return loss.item()

    return drive(protect, train_step), [weights, speed]


@pattern()
def output_from_inside_the_step(protect):
    model, optimizer = start()
    messages, logger = [], logging.Logger("program")
    logger.addHandler(handler := logging.Handler())
    handler.emit = lambda record: messages.append(record.getMessage())
    Path("more.txt").write_text("")
    with open("log.txt", "w") as file, open("log.csv", "w", newline="") as table:
        writer, rows = csv.DictWriter(table, ["loss"]), csv.writer(table)

        def train_step(x, y):
            loss = descend(optimizer, F.cross_entropy(model(x), y)).item()
            print(loss, file=file)
            writer.writerow(rowdict={"loss": loss})
            rows.writerow([loss])
            logger.warning("%s", loss)
            with open("more.txt", "a") as more:
                more.write(f"{loss}\n")
            torch.save(loss, "last.pt")
            return loss

        step = drive(protect, train_step)
    texts = [Path(name).read_text() for name in ("log.txt", "log.csv", "more.txt")]
    return step, [model, texts, messages, torch.load("last.pt")]


@pattern("REDO")
def a_loop_that_clamps_the_weights(protect):
    model, optimizer = start()

    def between(number):
        for weight in model.parameters():
            weight.data.clamp_(-0.05, 0.05)

    step = drive(protect, lambda x, y: descend(optimizer, F.cross_entropy(model(x), y)), between)
    return step, [model]


@pattern("REWIND")
def a_step_that_draws_from_an_iterator(protect):
    model, optimizer = start()
    stream = itertools.cycle(list(batches(9)))

    def train_step(*unused):
        x, y = next(stream)
        return descend(optimizer, F.cross_entropy(model(x), y))

    return drive(protect, train_step), [model]


@pattern("REWIND")
def a_step_that_fills_a_large_array(protect):
    model, optimizer = start()
    memory, place = np.zeros((10**5, 8), np.float32), [0]

    def train_step(x, y):
        memory[place[0]] = x[0]
        place[0] += 1
        return descend(optimizer, F.cross_entropy(model(x + float(memory[:9].mean())), y))

    return drive(protect, train_step), [model, place]


@pattern("REWIND")
def a_graph_from_a_rollout(protect):
    model, optimizer = start()
    scores = []

    def finish():
        loss = descend(optimizer, torch.stack(scores).mean())
        scores.clear()
        return loss

    with protect(finish) as step:
        for x, y in batches():
            scores += F.cross_entropy(model(x), y, reduction="none")
            step()
    return step, [model]


@pattern()
def accelerate_with_accumulation(protect):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    model, optimizer = start()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = torch.utils.data.DataLoader(DATA, 16)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

    def train_step(x, y):
        with accelerator.accumulate(model):
            accelerator.backward(loss := F.cross_entropy(model(x), y))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        return loss

    with protect(train_step) as step:
        for batch in itertools.chain.from_iterable([loader] * 4):
            step(*batch)
    return step, [model, scheduler.get_last_lr(), accelerator.step]


@pattern()
def fabric_in_bf16(protect):
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu", precision="bf16-mixed")
    model, optimizer = fabric.setup(*start())

    def train_step(x, y):
        optimizer.zero_grad()
        fabric.backward(loss := F.cross_entropy(model(x), y))
        fabric.clip_gradients(model, optimizer, max_norm=1.0, error_if_nonfinite=False)
        optimizer.step()
        return loss

    return drive(protect, train_step), [model]


def outcome(values):
    return [each.state_dict() if isinstance(each, nn.Module) else each for each in values]


@pattern()
def an_average_whose_dict_is_made_anew(protect):
    model, optimizer = start()
    average = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    with protect(lambda x, y: descend(optimizer, F.cross_entropy(model(x), y))) as step:
        for batch in batches():
            step(*batch)
            average = {n: average[n].lerp(w.detach(), 0.1) for n, w in model.named_parameters()}
    return step, [model, average]


def a_loss_scaler(protect):
    model, optimizer = start()
    scaler = torch.amp.GradScaler("cpu", growth_interval=9)

    def train_step(x, y):
        optimizer.zero_grad()
        scaler.scale(loss := F.cross_entropy(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    return drive(protect, train_step), [model, scaler.state_dict()]


@pattern()
def logs_before_its_backward_pass(protect):
    model, optimizer = start()
    with open("early.txt", "w") as file:

        def train_step(x, y):
            loss = F.cross_entropy(model(x), y)
            print(loss.item(), file=file)
            return descend(optimizer, loss)

        step = drive(protect, train_step)
    return step, [model, Path("early.txt").read_text()]


@pattern()
def a_delayed_optimizer_over_a_bare_tensor(protect):
    """As the temperature of a soft actor-critic is learned."""
    model, optimizer = start()
    log_alpha = torch.zeros(1, requires_grad=True)
    tuner, alpha, calls = torch.optim.Adam([log_alpha], 0.01), 1.0, 0

    def train_step(x, y):
        nonlocal alpha, calls
        calls += 1
        loss = descend(optimizer, alpha * F.cross_entropy(model(x), y))
        if calls % 2 == 0:
            descend(tuner, (log_alpha.exp() * (loss - 1)).sum())
            alpha = log_alpha.exp().item()
        return {"loss": loss}

    return drive(protect, train_step), [model, log_alpha, alpha]


@pattern()
def micro_batches_with_a_prefetched_one(protect):
    model, optimizer = start()
    ahead = next(batches(1))

    def train_step():
        nonlocal ahead
        for _ in range(3):
            (loss := F.cross_entropy(model(ahead[0]), ahead[1]) / 3).backward()
            ahead = next(batches(1))
        optimizer.step()
        optimizer.zero_grad()
        return loss

    with protect(train_step) as step:
        for _ in range(STEPS):
            step()
    return step, [model, ahead]


@pattern()
def a_teacher_whose_data_is_rebound(protect):
    model, optimizer = start()
    teacher = copy.deepcopy(model).requires_grad_(False)

    def train_step(x, y):
        for old, new in zip(teacher.parameters(), model.parameters(), strict=True):
            old.data = old.data * 0.9 + new.data * 0.1
        return descend(optimizer, F.cross_entropy(model(x) + 0.1 * teacher(x), y))

    return drive(protect, train_step), [model, teacher]


@pattern("REDO")
def a_large_buffer_that_the_loop_fills_far_from_its_start(protect):
    model, optimizer = start()
    buffer = np.zeros((200_000, 8), np.float32)

    def train_step(x, y):
        noise = torch.from_numpy(buffer[np.random.randint(150_001, 150_100, len(x))])
        return descend(optimizer, F.cross_entropy(model(x + noise), y))

    def between(number):
        buffer[150_001 + number] = np.random.rand(8)

    return drive(protect, train_step, between), [model]


@pattern()
def a_data_set_that_the_step_changes(protect):
    class Curriculum(torch.utils.data.Dataset):
        def __init__(self):
            self.noise, self.hardness, self.losses = 0.0, torch.zeros(4), {}

    model, optimizer = start()
    loader = torch.utils.data.DataLoader(Curriculum())

    def train_step(x, y):
        data = loader.dataset
        data.noise += 0.001
        loss = descend(optimizer, F.cross_entropy(model(x + data.noise), y))
        data.hardness[y] += loss
        data.losses.setdefault(int(y[0]), []).append(loss.item())
        return loss

    return drive(protect, train_step), [model, vars(loader.dataset)]


class CentredLoss(nn.Module):
    """As in DINO, it gives its buffer another tensor in every step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(1, 4))

    def forward(self, logits, labels):
        self.centre = 0.9 * self.centre + 0.1 * logits.detach().mean(0, keepdim=True)
        return F.cross_entropy(logits - self.centre, labels)


@pattern()
def a_loss_module_that_rebinds_its_buffer(protect):
    (model, optimizer), criterion = start(), CentredLoss()
    step = drive(protect, lambda x, y: descend(optimizer, criterion(model(x), y)))
    return step, [model, criterion]


@pattern()
def files_that_other_functions_write(protect):
    (model, optimizer), calls = start(), 0
    root = Path(tempfile.mkdtemp(dir="."))

    def train_step(x, y):
        nonlocal calls
        calls += 1
        loss = descend(optimizer, F.cross_entropy(model(x), y))
        with (root / "plain").open("a") as plain, gzip.open(root / "packed", "at") as packed:
            print(calls, file=plain)
            print(calls, file=packed)
        os.makedirs(root / str(calls))
        save_file({"bias": model[4].bias.detach()}, root / str(calls) / "weights")
        return loss

    step = drive(protect, train_step)
    texts = (root / "plain").read_text(), gzip.decompress((root / "packed").read_bytes())
    return step, [model, texts, [load_file(root / str(n) / "weights") for n in range(1, calls + 1)]]
