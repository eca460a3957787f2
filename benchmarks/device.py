"""A short measure of what healing and deterministic kernels cost on this machine's best device.

It needs no data and no peers. The trainers run one after the other, in several rounds.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from benchmarks.jobs import print_table
from benchmarks.subjects import Subject, perceptron
from benchmarks.trainers import silence
from harness.cli.build import build_for_training
from harness.cli.hydra_app import config_of
from harness.devices.choice import choose_device
from harness.healing.events import Committed
from harness.numerics.precision import autocast, choose_precision

ROUNDS = 3
WARM_UP_STEPS, TIMED_STEPS = 75, 50  # The timed ones hold one snapshot.
PROBLEMS = {
    "ctc_speech": ["optim.lr=1e-3"],
    "vision": ["recipe=vision", "optim.lr=3e-3"],
    "50M parameters": ["data.batch_size=64", "optim.name=adamw", "optim.lr=1e-5"],
}

OnStep = Callable[[], object]


def harness_run(subject: Subject, on_step: OnStep, deterministic: bool = False) -> None:
    trainer = replace(subject.config.trainer, deterministic=deterministic)
    subject.config = replace(subject.config, trainer=trainer)
    with subject.run() as run:
        run.loop.observers.append(lambda event: isinstance(event, Committed) and on_step())
        run.train(resume=False)


def plain_loop(subject: Subject, on_step: OnStep) -> None:
    device = choose_device(subject.config.trainer.device)
    precision, model = choose_precision("auto", device), subject.model.to(device)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
    for batch in subject.loader(device):
        subject.optimizer.zero_grad()
        with autocast(device, precision):
            loss = subject.loss(model, subject.task.to_device(batch, device))
        scaler.scale(loss).backward()
        scaler.unscale_(subject.optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), subject.clip)
        scaler.step(subject.optimizer)
        scaler.update()
        on_step()


def step_ms(trainer: Callable[[Subject, OnStep], None], subject: Subject) -> float:
    device, steps, times = choose_device(subject.config.trainer.device), itertools.count(1), []

    def on_step() -> None:
        if next(steps) in (WARM_UP_STEPS, WARM_UP_STEPS + TIMED_STEPS):
            torch.get_device_module(device).synchronize()
            times.append(time.perf_counter())

    with silence():
        trainer(subject, on_step)
    return 1000 * (times[1] - times[0]) / TIMED_STEPS


def measure(name: str, device: str) -> list[str]:
    constant = "schedule=constant", "schedule.warmup_share=0", f"trainer.device={device}"
    length = f"trainer.max_steps={WARM_UP_STEPS + TIMED_STEPS + 1}"
    config = config_of([*PROBLEMS[name], *constant, length])
    assert config is not None
    if name == "50M parameters":
        task, samples = perceptron(width=2048, layers=12)
    else:
        corpus, task = build_for_training(config)
        samples = corpus.train
    trainers = plain_loop, harness_run, partial(harness_run, deterministic=True)
    rounds = [[step_ms(t, Subject(task, samples, config)) for t in trainers] for _ in range(ROUNDS)]

    def ratio(ours: int, theirs: int) -> str:
        ratios = [times[ours] / times[theirs] for times in rounds]
        return f"{statistics.fmean(ratios):.2f} ± {statistics.stdev(ratios):.2f}"

    return [name, f"{statistics.fmean(t[1] for t in rounds):.1f}", ratio(1, 0), ratio(2, 1)]


def main() -> None:
    device = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    print(f"On {choose_device(device)}, with torch {torch.__version__}:\n")
    header = "", "Step, in ms", "Against a plain loop", "With trainer.deterministic"
    print_table(header, (measure(name, device) for name in PROBLEMS))


if __name__ == "__main__":
    main()
