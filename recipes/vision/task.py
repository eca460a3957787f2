"""What the two vision tasks share: the model's input, mixing, mirrored scoring and export."""

from abc import abstractmethod
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.devices.transfers import send
from harness.errors import require
from harness.tasks.recipe import Labels, Row, Task

from ..export import Deployable
from . import figures
from .augment import cutmix_mask
from .config import ImageConfig, InputSpec
from .images import ImageSamples


@dataclass
class ImageTask(Task):
    model: Any
    labels: Labels
    images: ImageConfig
    mixup: float
    cutmix: float
    exclusive: int  # This many outputs share a softmax. Each one after them is a sigmoid.

    def __post_init__(self) -> None:
        self.images = self.images.settled(self.labels)
        if hasattr(self.model, "resize_input"):
            own = self.model.input_spec.size
            size = self.images.size
            self.model.resize_input(size or min(own, self.labels.get("largest_size", own)))
            fits = size in (None, self.model.input_spec.size)
            require(fits, "recipe.images.size", size, f"{own}, the only one that this model takes")

    @abstractmethod
    def losses(self, logits: Tensor, targets: Tensor, training: bool) -> Tensor:
        """One for each sample. `targets` are on the host."""

    @abstractmethod
    def log_probs(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def decode(self, log_probs: Tensor) -> str:
        """The names of the classes that are predicted for one image."""

    @property
    def input_spec(self) -> InputSpec:
        own = getattr(self.model, "input_spec", InputSpec())
        return replace(own, size=self.images.size or own.size, fit=self.images.fit)

    @cached_property
    def class_weights(self) -> Tensor:
        """Softmax classes weigh the same in total, and a sigmoid's positives as its negatives."""
        counts, n = torch.tensor(self.labels["counts"], dtype=torch.float32), self.exclusive
        negatives = (self.labels["images"] - counts[n:]).clamp(min=1)
        return torch.cat([counts[:n].mean() / counts[:n], negatives / counts[n:]])

    def outputs(self) -> list[str]:
        return self.labels["classes"]

    def prepare(self, samples: ImageSamples) -> None:
        samples.set_input_spec(self.input_spec)

    def screen(self, samples: ImageSamples) -> dict[int, str]:
        return samples.screen()

    def to_device(self, batch: list[Tensor], device: torch.device) -> list[Tensor]:
        # Labels are checked on the host: on a GPU, a bad one is an assert that ends the process.
        return [super().to_device(batch[0], device), batch[1]]

    def loss(self, batch: list[Tensor]) -> Tensor:
        images, targets = batch
        if not ((self.mixup or self.cutmix) and self.model.training):
            return self.losses(self.model(images).float(), targets, True)
        # Each image keeps the larger share, so that a per-sample loss blames the right image.
        if self.cutmix and not (self.mixup and np.random.rand() < 0.5):
            mask = cutmix_mask(images, self.cutmix)
            share = float(mask.mean())
            mixed = images.where(send(mask.bool(), images.device), images.roll(1, 0))
        else:
            share = 0.5 + abs(float(np.random.beta(self.mixup, self.mixup)) - 0.5)
            mixed = images.roll(1, 0).lerp(images, share)
        logits = self.model(mixed).float()
        own, other = (self.losses(logits, t, True) for t in (targets, targets.roll(1, 0)))
        return other.lerp(own, share)

    def logits(self, images: Tensor) -> Tensor:
        """Test-time augmentation: with `flip`, the mean logits of an image and its mirror."""
        logits = self.model(images).float()
        if not self.images.flip:
            return logits
        if self.images.shift:  # A one-pixel shift gives the mirror another pooling alignment.
            images = F.pad(images, (1, 0, 1, 0), "reflect")[..., :-1, :-1]
        return (logits + self.model(images.flip(-1)).float()) / 2

    def predict(self, batch: list[Tensor], size: int) -> list[Row]:
        each = self.log_probs(self.logits(batch[0])).cpu()
        return [{"prediction": self.decode(row), "log_probs": row} for row in each]

    def show(self, board: Any, tick: int, samples: ImageSamples, rows: list[Row]) -> None:
        figures.show_mistakes(board, tick, samples, rows)

    def export(self, folder: Path) -> None:
        if hasattr(self.model, "export"):
            return self.model.export(folder, self.outputs(), self.input_spec)
        self._deployable().write_program(folder)

    def export_onnx(self, folder: Path) -> None:
        self._deployable().write_onnx(folder)

    def _deployable(self) -> Deployable:
        spec, size = self.input_spec, self.input_spec.size
        about = {"input": f"RGB between 0 and 1 [images, 3, {size}, {size}]", **asdict(spec)}
        about |= {"output": "log-probabilities [images, outputs]", "outputs": self.outputs()}
        del about["mean"], about["std"]  # The program applies them.
        examples = [torch.rand(count, 3, size, size) for count in (2, 1, 3)]
        return Deployable(_Classifier(self), "images", examples, about)


class _Classifier(nn.Module):
    def __init__(self, task: ImageTask) -> None:
        super().__init__()
        self.task = task
        self.model = task.model

    def forward(self, images: Tensor) -> Tensor:
        spec = self.task.input_spec
        mean, std = (torch.tensor(values)[:, None, None] for values in (spec.mean, spec.std))
        return self.task.log_probs(self.task.logits((images - mean) / std))
