"""Image classifiers: images [B, 3, H, W] -> logits [B, classes]."""

import difflib
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.errors import InputError, require, require_choice

ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU}


def _conv(inputs: int, outputs: int, activation: str, *, pool: bool = False) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(conv.weight.data[:inputs])  # Starting as the identity speeds up learning.
    return nn.Sequential(
        conv,
        # Pooling before the norm quarters the work of the two layers after it.
        nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        ACTIVATIONS[activation](),
    )


class Whitening(nn.Module):
    """Decorrelate each 2 x 2 patch, so that fine detail and colour count as much as brightness.

    For natural images, sums and differences of neighbours and of colours are close to the
    principal components. So fixed kernels and a norm suffice, with no pass over the data.
    """

    CHANNELS = 12
    kernels: Tensor

    def __init__(self) -> None:
        super().__init__()
        pair = torch.tensor([[1.0, 1], [1, -1]]) / 2**0.5
        colours = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))
        kernels = torch.einsum("ac,by,dx->abdcyx", colours, pair, pair)
        self.register_buffer("kernels", kernels.reshape(self.CHANNELS, 3, 2, 2).contiguous())
        self.norm = nn.BatchNorm2d(self.CHANNELS, eps=2e-3, affine=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(F.conv2d(images, self.kernels))


class Stage(nn.Module):
    """Halve the resolution, then one residual block."""

    def __init__(self, inputs: int, outputs: int, depth: int, activation: str) -> None:
        super().__init__()
        self.down = _conv(inputs, outputs, activation, pool=True)
        self.block = nn.Sequential(*(_conv(outputs, outputs, activation) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return x + self.block(x) if self.block else x


class SmallResNet(nn.Module):
    """A ResNet for images of about 32 pixels, sized for a CPU."""

    def __init__(
        self,
        num_classes: int,
        *,
        widths: Sequence[int],
        depths: Sequence[int],
        activation: str,
    ) -> None:
        super().__init__()
        require(min(widths, default=0) > 0, "model.widths", widths, "a list of positive numbers")
        require(len(depths) == len(widths), "model.depths", depths, "as long as model.widths")
        require_choice("model.activation", activation, ACTIVATIONS)
        self.whitening = Whitening()
        shapes = zip([Whitening.CHANNELS, *widths], widths, depths, strict=False)
        self.stages = nn.Sequential(*(Stage(*shape, activation) for shape in shapes))
        self.head = nn.Linear(widths[-1], num_classes)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        x = self.stages(self.whitening(images.contiguous(memory_format=torch.channels_last)))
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
