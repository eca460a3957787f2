"""Synthetic sequences. Each has one class, which shows mostly in its first time steps."""

import math
from concurrent.futures import Future

import torch
from torch import Tensor
from torch.utils.data import Dataset

from benchmarks.generated.programs import Program

BATCH_SIZE = 16
TIME_STEPS = 4
FEATURES = 8
CLASSES = 4
IGNORED = -100
STEPS_PER_EPOCH = 20
RARE_SHARE = 0.04
HELD_OUT_SAMPLES = 1024

Pair = tuple[Tensor, Tensor]


class Outside:
    """Counts events as the world outside a program does, where no rollback reaches.

    The harness restores all the state that it finds, but it does not look into a `Future`.
    """

    def __init__(self) -> None:
        self._count: Future[list[int]] = Future()
        self._count.set_result([0])

    def tick(self) -> int:
        """Returns the number of earlier ticks."""
        count = self._count.result()
        count[0] += 1
        return count[0] - 1


def sequences(program: Program, classes: Tensor, rng: torch.Generator) -> Pair:
    """Returns inputs of shape [samples, time, features] and labels of shape [samples, time]."""
    task_rng = torch.Generator().manual_seed(program.seed)
    basis = torch.linalg.qr(torch.randn(2, CLASSES, CLASSES, generator=task_rng)).Q
    points = 3 * torch.eye(CLASSES)[classes] + torch.randn(len(classes), CLASSES, generator=rng)
    # Both halves of the features show the same point, which gives a contrastive loss its views.
    signal = torch.cat([points @ basis[0], points @ basis[1]], 1)
    fading = torch.tensor([1.0, 0.5, 0.0, 0.0])
    noise = torch.randn(len(classes), TIME_STEPS, FEATURES, generator=rng)
    inputs = signal[:, None] * fading[:, None] + 0.3 * noise
    labels = classes[:, None].repeat(1, TIME_STEPS)
    if program.reduction == "tokens":
        # The length depends on the class, so a mean over tokens is not a mean over samples.
        labels[torch.arange(TIME_STEPS) > classes[:, None]] = IGNORED
    return inputs, labels


def held_out(program: Program) -> Pair:
    """All classes are equally frequent here, so a model that has lost the rare one scores low."""
    classes = torch.arange(HELD_OUT_SAMPLES) % CLASSES
    return sequences(program, classes, torch.Generator().manual_seed(2**40 + program.seed))


class TrainingData(Dataset[Pair]):
    """Is read in its own order. Each `variant` is another draw from the same distribution."""

    def __init__(self, program: Program, variant: int) -> None:
        self.program = program
        steps = program.steps if program.curriculum else STEPS_PER_EPOCH
        self.epochs = program.steps // steps
        size = steps * program.batches_per_step * BATCH_SIZE
        rng = torch.Generator().manual_seed(((variant + 1) << 24) + program.seed)
        classes = torch.randint(CLASSES, (size,), generator=rng)
        if program.rare_class:
            classes = torch.randint(CLASSES - 1, (size,), generator=rng)
            classes[torch.randperm(size, generator=rng)[: int(RARE_SHARE * size)]] = CLASSES - 1
        if program.curriculum:
            classes[: size // 3] %= CLASSES // 2
        self.inputs, self.labels = sequences(program, classes, rng)
        spoilt = int(program.fault_at * size) + 3
        if program.fault == "nan_sample":
            self.inputs[spoilt, program.seed % TIME_STEPS, 0] = math.nan
        if program.fault == "bad_label":
            self.labels[spoilt, 0] = CLASSES + 3
        self.reads = Outside()
        self.first_failed_read = int(program.fault_at * size * self.epochs)

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> Pair:
        if self.program.fault == "outage" and self.reads.tick() - self.first_failed_read in (0, 1):
            raise ConnectionError("the file server does not answer")
        return self.inputs[index], self.labels[index]

    def collate(self, samples: list[Pair]) -> Pair:
        axis = 1 if self.program.time_first else 0
        inputs, labels = zip(*samples, strict=True)
        return torch.stack(inputs, axis), torch.stack(labels, axis)
