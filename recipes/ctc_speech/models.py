"""Acoustic models: (features [B, T, F], lengths [B]) -> logits [B, T', classes].

Each also has `output_lengths`, so that a clip too short for its transcript is known
before it is ever batched. Lengths stay on the host.
"""

from contextlib import nullcontext

import torch
import torchaudio
from torch import Tensor, nn

from harness.devices.transfers import send
from harness.errors import require


def valid_frames(lengths: Tensor, num_frames: int, device: torch.device) -> Tensor:
    """[B, T] mask that is true on real frames and false on padding."""
    return send(torch.arange(num_frames) < lengths[:, None], device)


class Subsampler(nn.Module):
    """Two convolutions over time and frequency that keep one frame in `stride`."""

    def __init__(self, num_features: int, channels: int, width: int, stride: int) -> None:
        super().__init__()
        require(stride in (1, 2, 3, 4, 6), "model.stride", stride, "1, 2, 3, 4 or 6")
        self.strides = (2, stride // 2) if stride % 2 == 0 else (stride, 1)
        self.convs = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(inputs, channels, 3, (step, 2), padding=1, bias=False),
                nn.BatchNorm2d(channels),
                nn.ReLU(),
            )
            for inputs, step in zip((1, channels), self.strides, strict=True)
        )
        self.project = nn.Linear(channels * -(-num_features // 4), width)
        self.norm = nn.LayerNorm(width)

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return (lengths - 1) // (self.strides[0] * self.strides[1]) + 1

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        x = features[:, None]
        for conv, step in zip(self.convs, self.strides, strict=True):
            # Zeroed padding makes a clip's output independent of its batch.
            x = x * valid_frames(lengths, x.shape[2], x.device)[:, None, :, None]
            x = conv(x.to(memory_format=torch.channels_last))
            lengths = (lengths - 1) // step + 1
        return self.norm(self.project(x.permute(0, 2, 3, 1).flatten(2)))


class BiLSTM(nn.Module):
    """One bidirectional layer that ignores padding.

    Reversing each clip within its own length gives the result of a packed sequence, on the
    fused kernel that packing would rule out on CPU.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.ahead = nn.LSTM(width, width // 2, batch_first=True)
        self.back = nn.LSTM(width, width // 2, batch_first=True)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        mirror = lengths[:, None] - 1 - torch.arange(x.shape[1])
        mirror = mirror.where(mirror >= 0, mirror + x.shape[1])  # ONNX's exporter fails at a %.
        index = send(mirror, x.device)[:, :, None]
        # The CPU's kernel has no half precision. cuDNN's would take fp16 in place of bf16, where
        # no loss scale keeps its gradients from vanishing.
        device = x.device.type
        in_fp16 = device != "cpu" and torch.get_autocast_dtype(device) == torch.float16
        with nullcontext() if in_fp16 else torch.autocast(device, enabled=False):
            x = x.float()
            ahead, _ = self.ahead(x)
            back, _ = self.back(x.gather(1, index.expand_as(x)))
        return torch.cat([ahead, back.gather(1, index.expand_as(back))], dim=-1)


class ConvBlock(nn.Module):
    """ConvNeXt's block, over time: each channel sees its neighbours, and then the channels mix."""

    FRAMES = 7

    def __init__(self, width: int) -> None:
        super().__init__()
        # In two dimensions, because only that kernel takes the channels last, as they are here.
        self.conv = nn.Conv2d(width, width, (1, self.FRAMES), padding="same", groups=width)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        x = x * valid_frames(lengths, x.shape[1], x.device)[:, :, None]
        return self.mix(self.conv(x[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1)[:, 0])


class ConvBiLSTM(nn.Module):
    """A convolutional front end, and residual layers: `conv_layers` blocks, then BiLSTMs."""

    def __init__(
        self,
        num_features: int,
        num_classes: int,
        *,
        channels: int,
        width: int,
        layers: int,
        stride: int,
        dropout: float,
        conv_layers: int,
    ) -> None:
        super().__init__()
        require(width > 0 and width % 2 == 0, "model.width", width, "a positive even number")
        self.subsample = Subsampler(num_features, channels, width, stride)
        kinds = [ConvBlock] * conv_layers + [BiLSTM] * layers
        self.layers = nn.ModuleList(kind(width) for kind in kinds)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in kinds)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, num_classes)

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return self.subsample.output_lengths(lengths)

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        x = self.dropout(self.subsample(features, lengths))
        lengths = self.output_lengths(lengths)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = norm(x + self.dropout(layer(x, lengths)))
        return self.head(x)


class Conformer(nn.Module):
    """torchaudio's Conformer. Its convolutions make a positional encoding unnecessary."""

    def __init__(
        self,
        num_features: int,
        num_classes: int,
        *,
        channels: int,
        width: int,
        layers: int,
        heads: int,
        kernel_size: int,
        stride: int,
        dropout: float,
    ) -> None:
        super().__init__()
        require(heads > 0 and width % heads == 0, "model.width", width, "a multiple of model.heads")
        self.subsample = Subsampler(num_features, channels, width, stride)
        self.encoder = torchaudio.models.Conformer(
            width, heads, 4 * width, layers, kernel_size, dropout
        )
        self.head = nn.Linear(width, num_classes)

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return self.subsample.output_lengths(lengths)

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        x, lengths = self.subsample(features, lengths), self.output_lengths(lengths)
        # The encoder's own forward would read the lengths back from the device.
        padding, x = ~valid_frames(lengths, x.shape[1], x.device), x.transpose(0, 1)
        for layer in self.encoder.conformer_layers:
            x = layer(x.masked_fill(padding.T[:, :, None], 0), padding)
        return self.head(x.transpose(0, 1))
