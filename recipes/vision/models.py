"""Image classifiers: images [B, 3, H, W] -> logits [B, classes]."""

import difflib
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from harness.errors import InputError, require


def _conv(inputs: int, outputs: int, *, pool: bool = False) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    if inputs > 3:  # Starting as the identity speeds up the first epochs.
        nn.init.dirac_(conv.weight.data[:inputs])
    return nn.Sequential(
        conv,
        # Pooling before the norm quarters the work of the two layers after it.
        nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


class Stage(nn.Module):
    """Halve the resolution, then one residual block."""

    def __init__(self, inputs: int, outputs: int, depth: int) -> None:
        super().__init__()
        self.down = _conv(inputs, outputs, pool=True)
        self.block = nn.Sequential(*(_conv(outputs, outputs) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return x + self.block(x) if self.block else x


class SmallResNet(nn.Module):
    """A ResNet for images of about 32 pixels, sized for a CPU."""

    def __init__(self, num_classes: int, *, widths: Sequence[int], depths: Sequence[int]) -> None:
        super().__init__()
        require(min(widths, default=0) > 0, "model.widths", widths, "a list of positive numbers")
        require(len(depths) == len(widths), "model.depths", depths, "as long as model.widths")
        self.stages = nn.Sequential(
            *(Stage(*shape) for shape in zip([3, *widths], widths, depths, strict=False))
        )
        self.head = nn.Linear(widths[-1], num_classes)

    def forward(self, images: Tensor) -> Tensor:
        x = self.stages(images.contiguous(memory_format=torch.channels_last))
        return self.head(x.amax((2, 3)) / 4)


def torchvision_model(num_classes: int, *, name: str) -> nn.Module:
    """Any of torchvision's classifiers, with random weights."""
    from torchvision import models  # Slow to import, and only needed here.

    known = models.list_models(models)
    if name not in known:
        closest = ", ".join(difflib.get_close_matches(name, known, cutoff=0))
        raise InputError(f"model.name={name} is not a torchvision classifier. Closest: {closest}.")
    # These two return extra outputs in training unless told not to.
    single = {"aux_logits": False, "init_weights": True}
    options = single if name in ("googlenet", "inception_v3") else {}
    return models.get_model(name, weights=None, num_classes=num_classes, **options)
