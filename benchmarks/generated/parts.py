"""The model, loss, optimizers and Python state of a program, which all ways in share."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.generated.data import BATCH_SIZE, CLASSES, FEATURES, TIME_STEPS, Outside, Pair
from benchmarks.generated.programs import Program

WIDTH = 16
HIGH_LR_FACTOR = 300
AVERAGE_DECAY = 0.9


class Model(nn.Module):
    """Classifies each time step from the sum of the inputs so far, so the time axis matters."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.body = nn.Linear(FEATURES, WIDTH)
        self.head = nn.Linear(WIDTH, outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.body(inputs.cumsum(1)).relu())


def similarities(model: nn.Module, inputs: Tensor) -> Tensor:
    """Compares the first half of each sample's features with the second half of all others."""
    is_first = torch.arange(FEATURES) < FEATURES // 2
    first, second = (F.normalize(model(inputs * half)[:, -1]) for half in (is_first, ~is_first))
    return 5 * first @ second.T


class Parts:
    def __init__(self, program: Program) -> None:
        self.program = program
        torch.manual_seed(program.seed)
        self.model = Model(CLASSES - 1 if program.fault == "small_layer" else CLASSES)
        self.average = None
        if program.average != "none":
            self.average = copy.deepcopy(self.model).requires_grad_(False)
        layers = [self.model.body, self.model.head] if program.two_optimizers else [self.model]
        self.optimizers = [self._optimizer(layer) for layer in layers]
        self.max_norm = 1.0 if program.clip else None
        self.counters = {"batches": 0, "tokens": 0}
        self.baseline = 1.0
        self.passes = Outside()

    def _optimizer(self, layer: nn.Module) -> torch.optim.Optimizer:
        program = self.program
        factor = HIGH_LR_FACTOR if program.fault == "high_lr" else 1.0
        if program.adam:
            return torch.optim.AdamW(layer.parameters(), 0.01 * factor)
        if program.reduction == "sum" and not program.clip:
            factor /= BATCH_SIZE * TIME_STEPS
        return torch.optim.SGD(layer.parameters(), 0.05 * factor, momentum=0.8)

    def lr_factor(self, step: int) -> float:
        return min((step + 1) / 5, 1 - 0.9 * step / self.program.steps)

    def schedulers(self) -> list[torch.optim.lr_scheduler.LambdaLR]:
        scheduled = self.optimizers if self.program.scheduler else []
        return [torch.optim.lr_scheduler.LambdaLR(each, self.lr_factor) for each in scheduled]

    @torch.no_grad()
    def update_average(self, place: str) -> None:
        if self.average is not None and self.program.average == place:
            for mean, weight in zip(
                self.average.parameters(), self.model.parameters(), strict=True
            ):
                mean.lerp_(weight, 1 - AVERAGE_DECAY)

    def loss(self, model: nn.Module, batch: Pair) -> Tensor:
        """Changes the Python state both before and after the place where a fault can strike."""
        inputs, labels = batch
        if self.program.time_first:
            inputs, labels = inputs.transpose(0, 1), labels.transpose(0, 1)
        self.update_average("in_step")
        if self.program.counter:
            self.counters["batches"] += 1
            self.counters["tokens"] += labels.numel()
        loss = self._faulty_loss(model, inputs, labels)
        if self.program.baseline:
            self.baseline = 0.9 * self.baseline + 0.1 * loss.item()
            loss = loss * (0.5 + 0.5 / (1 + self.baseline))
        if self.program.counter:
            loss = loss * min(1.0, 0.5 + self.counters["batches"] / 40)
        return loss

    def _faulty_loss(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        program = self.program
        onset = int(program.fault_at * program.steps * program.batches_per_step)
        since_onset = self.passes.tick() - onset
        is_large = labels.numel() > BATCH_SIZE * TIME_STEPS // 2
        if program.fault == "memory_limit" and since_onset >= 0 and is_large:
            raise torch.OutOfMemoryError("out of memory")
        if program.fault == "nan_weight" and since_onset == 0:
            self.model.body.weight.data[0, 0] = math.nan
        loss = self._reduced_loss(model, inputs, labels)
        if program.fault == "nan_gradient" and since_onset == 0 and loss.requires_grad:
            loss.register_hook(lambda gradient: gradient * math.nan)
        return loss

    def _reduced_loss(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        reduction = self.program.reduction
        if reduction == "contrastive":
            return F.cross_entropy(similarities(model, inputs), torch.arange(len(inputs)))
        logits = model(inputs).flatten(0, 1)
        weights = 2.0 ** torch.arange(logits.shape[1]) if reduction == "weighted" else None
        kind = "sum" if reduction == "sum" else "mean"
        return F.cross_entropy(logits, labels.flatten(), weights, reduction=kind)
