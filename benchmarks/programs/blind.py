"""Programs written by a model that had not seen the healing code, many after public reports."""

import errno
import math
import os
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Dataset, TensorDataset

from . import Program, truth


def _mlp(inputs: int, outputs: int, width: int = 32) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


def _adam(model: nn.Module, lr: float = 3e-3) -> torch.optim.Optimizer:
    return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr)


def _classes(count: int, features: int = 8, classes: int = 4) -> tuple[Tensor, Tensor]:
    x = torch.randn(count, features)
    return x, (x @ torch.randn(features, classes)).argmax(1)


def _cross_entropy(model: Any, batch: Any) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def _squared_error(model: Any, batch: Any) -> Tensor:
    return F.mse_loss(model(batch[0]), batch[1])


@truth("bad_sample", names=r"\blog\b")
def boxes_without_width() -> Program:
    """Five boxes have equal left and right edges, so their encoded width is the log of zero
    (amdegroot/ssd.pytorch 116)."""
    corner, size = torch.rand(480, 2) * 0.5, torch.rand(480, 2) * 0.4 + 0.1
    boxes = torch.cat([corner, corner + size], 1)
    features = (boxes - 0.4) @ torch.randn(4, 12)
    bad = [37, 121, 122, 305, 466]
    boxes[bad, 2] = boxes[bad, 0]

    def loss(model: Any, batch: Any) -> Tensor:
        x, box = batch
        centre, extent = (box[:, :2] + box[:, 2:]) / 2, box[:, 2:] - box[:, :2]
        offsets = torch.cat([(centre - 0.5) / 0.3, torch.log(extent / 0.3)], 1)
        return F.smooth_l1_loss(model(x), offsets)

    model = _mlp(12, 4)
    return Program(model, _adam(model), loss, TensorDataset(features, boxes), bad=bad)


@truth("bad_sample", names="support|log_prob|poisson")
def counts_with_a_sentinel() -> Program:
    """A few sales counts hold -1 for "unknown", which the Poisson distribution refuses."""
    x = torch.randn(400, 6)
    counts = torch.poisson(F.softplus(x @ torch.randn(6, 3)) + 0.5)
    bad = [58, 190, 191, 333]
    counts[bad, 1] = -1

    def loss(model: Any, batch: Any) -> Tensor:
        sales: Any = torch.distributions.Poisson(F.softplus(model(batch[0])) + 1e-3)
        likelihood: Tensor = sales.log_prob(batch[1])
        return -likelihood.mean()

    model = _mlp(6, 3)
    return Program(model, _adam(model), loss, TensorDataset(x, counts), bad=bad, own_loop=True)


@truth("bad_batch", names=r"\bmax\b")
def survival_batch_all_censored() -> Program:
    """A Cox loss sizes its table of tied events by their latest day, and a batch in which every
    patient is censored has none (lasso-net/lassonet 52)."""
    x = torch.randn(640, 6)
    onset = torch.empty(640).exponential_() * torch.exp(-x[:, 0] + 0.5 * x[:, 1])
    follow_up = torch.rand(640) * 0.3
    day = (torch.minimum(onset, follow_up) * 100).long()

    def loss(model: Any, batch: Any) -> Tensor:
        features, days, observed = batch
        risk: Tensor = model(features).squeeze(1)
        event_days = days[observed]
        ties = torch.bincount(event_days, minlength=int(event_days.max()) + 1)
        at_risk = days >= torch.arange(len(ties))[:, None]
        pooled = torch.where(at_risk, risk, -1e4).logsumexp(1)
        return ((ties * pooled).sum() - risk[observed].sum()) / len(risk)

    model = _mlp(6, 1, 16)
    return Program(model, _adam(model), loss, TensorDataset(x, day, onset < follow_up))


@truth("fragile_op", names="pow")
def multiscale_similarity_below_zero() -> Program:
    """MS-SSIM raises each scale's structure term to a fraction, and that term is negative while
    an output is anticorrelated with its target (jorge-pessoa/pytorch-msssim 2)."""
    clean = F.interpolate(torch.rand(256, 1, 4, 4), size=16, mode="bilinear")
    noisy = clean + 0.1 * torch.randn_like(clean)

    def structure(a: Tensor, b: Tensor) -> Tensor:
        def blur(image: Tensor) -> Tensor:
            return F.avg_pool2d(image, 3, 1)

        covariance = blur(a * b) - blur(a) * blur(b)
        variances = blur(a * a) - blur(a) ** 2 + blur(b * b) - blur(b) ** 2
        return ((2 * covariance + 9e-4) / (variances + 9e-4)).mean((1, 2, 3))

    def loss(model: Any, batch: Any) -> Tensor:
        output, target = model(batch[0]).view_as(batch[1]), batch[1]
        similarity = torch.ones(len(target))
        for weight in (0.2, 0.5, 0.3):
            similarity = similarity * structure(output, target) ** weight
            output, target = F.avg_pool2d(output, 2), F.avg_pool2d(target, 2)
        return 1 - similarity.mean()

    model = nn.Sequential(nn.Flatten(), _mlp(256, 256, 48), nn.Sigmoid())
    return Program(model, _adam(model), loss, TensorDataset(noisy - 0.5, clean), steps=200)


class _DeepKernel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))
        self.log_noise = nn.Parameter(torch.tensor(-7.2))

    def forward(self, x: Tensor) -> Tensor:
        z = self.features(x)
        kernel = torch.exp(-0.5 * (z[:, None] - z).square().sum(2))
        return kernel + torch.exp(2 * self.log_noise) * torch.eye(len(x))


@truth("fragile_op", names="cholesky")
def kernel_loses_its_noise() -> Program:
    """A deep-kernel Gaussian process on exact targets learns its noise away, and with no jitter
    the kernel matrix stops being positive definite (IceLab-X/MiniGP 5)."""
    x = torch.randn(512, 2)
    y = 0.2 * torch.sin(0.3 * x[:, :1] + 0.2 * x[:, 1:])

    def loss(model: Any, batch: Any) -> Tensor:
        factor: Tensor = torch.linalg.cholesky(model(batch[0]))
        white: Tensor = torch.linalg.solve_triangular(factor, batch[1], upper=False)
        return 0.5 * white.square().mean() + factor.diagonal().log().mean()

    model = _DeepKernel()
    return Program(model, _adam(model), loss, TensorDataset(x, y), batch_size=64, steps=500)


class _Reader(nn.Module):
    """Classifies a row of tokens by attention pooling. Token 0 is padding."""

    def __init__(self, positions: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(20, 16)
        self.positions = nn.Parameter(0.02 * torch.randn(positions, 16))
        self.score = nn.Linear(16, 1)
        self.head = nn.Linear(16, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens) + self.positions[: tokens.shape[1]]
        scores = self.score(hidden).squeeze(2).masked_fill(tokens == 0, -1e9)
        logits: Tensor = self.head((scores.softmax(1)[..., None] * hidden).sum(1))
        return logits


def _sentences(count: int, length: int) -> TensorDataset:
    tokens = torch.randint(1, 20, (count, length))
    tokens[torch.arange(length) >= torch.randint(4, length + 1, (count, 1))] = 0
    return TensorDataset(tokens, (tokens == 7).any(1).long())


@truth("precision", names="masked_fill")
def mask_value_beyond_half() -> Program:
    """Padding is masked with -1e9, which fp16 scores cannot hold (NVIDIA/apex 1052)."""
    model = _Reader(12)
    return Program(model, _adam(model, 1e-2), _cross_entropy, _sentences(384, 12), precision="fp16")


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = _mlp(width, width, width)

    def forward(self, x: Tensor) -> Tensor:
        update: Tensor = self.branch(x)
        return x + update


@truth("divergence")
def rate_borrowed_from_a_normalised_net() -> Program:
    """SGD keeps a ResNet recipe's rate and momentum for a residual regressor with no norms."""
    x = torch.randn(512, 8)
    y = 2 * torch.tanh(x @ torch.randn(8, 2) / 2) + x[:, :2] * x[:, 2:4]
    model = nn.Sequential(nn.Linear(8, 32), *(_Residual(32) for _ in range(4)), nn.Linear(32, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    data = TensorDataset(x, y)
    return Program(model, optimizer, _squared_error, data, clip=None, own_loop=True)


@truth("bad_update", names="centered|sqrt|rmsprop")
def centred_variance_below_zero() -> Program:
    """Far targets under an L1 loss give the bias a constant gradient, so centered RMSprop's
    variance rounds below zero before its square root (apache/mxnet 6235)."""
    x = torch.randn(512, 8)
    y = 1000 + 20 * x @ torch.randn(8, 3)

    def loss(model: Any, batch: Any) -> Tensor:
        return F.l1_loss(model(batch[0]), batch[1])

    model = _mlp(8, 3, 64)
    optimizer = torch.optim.RMSprop(model.parameters(), 3e-3, alpha=0.9, centered=True)
    return Program(model, optimizer, loss, TensorDataset(x, y), steps=1200, clip=None)


@truth("bad_stretch")
def sensor_log_with_a_loose_cable() -> Program:
    """For twelve batches of a time-ordered log, the target channel sits at its upper rail and the
    inputs are only hum."""
    x = torch.randn(4800, 8)
    y = torch.tanh(x @ torch.randn(8, 1) / 2) + 0.05 * torch.randn(4800, 1)
    loose = slice(4240, 4432)
    x[loose] = 3 * torch.sin(0.9 * torch.arange(192.0)[:, None] + torch.arange(8.0))
    y[loose] = 10 + 0.05 * torch.randn(192, 1)
    model = _mlp(8, 1)
    return Program(model, _adam(model, 1e-2), _squared_error, TensorDataset(x, y), shuffle=False)


class _Share(Dataset[tuple[Tensor, Tensor]]):
    """A network share whose last shard was replaced on the server. The client learns of it from
    the first failed read, and takes 0.8 s to look the file up again."""

    def __init__(self) -> None:
        self.x, self.y = _classes(960)
        self.refreshed_at: float | None = None

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if index >= 720:
            self.refreshed_at = self.refreshed_at or time.monotonic() + 0.8
            if time.monotonic() < self.refreshed_at:
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), "shard-3.bin")
        return self.x[index], self.y[index]


@truth("storage", names="stale")
def stale_handle_on_one_shard() -> Program:
    """Reads of one shard fail with a stale NFS handle for under a second
    (after hiyouga/LlamaFactory 3388)."""
    model = _mlp(8, 4)
    return Program(model, _adam(model), _cross_entropy, _Share(), shuffle=False)


@truth("evaluation", names=r"\badd\b|size of tensor")
def validation_outgrows_the_positions() -> Program:
    """Training text is cut to the position table's length and validation text is not
    (facebookresearch/fairseq 2998)."""

    def metrics(model: Any, batch: Any) -> dict[str, Tensor]:
        return {"accuracy": (model(batch[0]).argmax(1) == batch[1]).float()}

    model = _Reader(12)
    train, valid = _sentences(384, 12), _sentences(64, 15)
    return Program(model, _adam(model, 1e-2), _cross_entropy, train, valid=valid, metrics=metrics)


@truth("outside_state")
def multiplier_chases_an_impossible_goal() -> Program:
    """A constrained autoencoder keeps its Lagrange multiplier in a Python float. The error's goal
    lies below the noise floor, so the multiplier compounds until the loss overflows."""
    x = torch.randn(512, 2) @ torch.randn(2, 10) / 2 + torch.randn(512, 10)
    multiplier = 1.0

    def loss(model: Any, batch: Any) -> Tensor:
        nonlocal multiplier
        code: Tensor = model[0](batch[0])
        excess = F.mse_loss(model[1](code), batch[0]) - 0.1
        multiplier *= math.exp(0.5 * excess.item())
        return 0.5 * code.square().mean() + multiplier * excess

    model = nn.Sequential(_mlp(10, 2), _mlp(2, 10))
    return Program(model, _adam(model), loss, TensorDataset(x), steps=400, own_loop=True)


class _Adapted(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down = nn.Parameter(torch.randn(4, inputs) / math.sqrt(inputs))
        self.up = nn.Parameter(torch.zeros(outputs, 4))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.base.weight.data
        weight += self.up @ self.down
        return F.linear(x, weight.clone(), self.base.bias)


@truth("weight_writes", names=r"\bbase\b")
def adapter_merged_on_every_pass() -> Program:
    """A low-rank adapter adds itself to the frozen weight with `+=`, so every forward pass merges
    it once more."""
    x = torch.randn(512, 8)
    y = torch.tanh(x @ torch.randn(8, 3) / 3)
    model = nn.Sequential(_Adapted(8, 32), nn.ReLU(), _Adapted(32, 3))
    return Program(model, _adam(model), _squared_error, TensorDataset(x, y), own_loop=True)


class _Flow(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.couplings = nn.ModuleList(_mlp(2, 4, 16) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        """Return each row's log-density."""
        volume = torch.zeros(len(x))
        for coupling in self.couplings:
            kept, moved = x.chunk(2, 1)
            scale, shift = coupling(kept).chunk(2, 1)
            scale = 2 * torch.tanh(scale / 2)
            x = torch.cat([(moved + shift) * scale.exp(), kept], 1)
            volume = volume + scale.sum(1)
        return volume - 0.5 * (x.square() + math.log(2 * math.pi)).sum(1)


@truth("none")
def density_above_one() -> Program:
    """A normalizing flow on narrow data: the loss crosses zero and keeps falling, with large
    gradients, as it should (bayesiains/nflows 76)."""

    def loss(model: Any, batch: Any) -> Tensor:
        density: Tensor = model(batch[0])
        return -density.mean()

    model = _Flow()
    data = TensorDataset(0.1 * torch.randn(1024, 4) @ (torch.eye(4) + 0.3))
    return Program(model, _adam(model, 1e-3), loss, data, batch_size=32)


@truth("none")
def assays_mostly_unmeasured() -> Program:
    """Most labels are NaN for "not measured", and are masked before the loss. Some batches have
    none, and rightly give a loss and a gradient of exactly zero."""
    x = torch.randn(1024, 8)
    labels = (x @ torch.randn(8, 3) > 0).float()
    labels[torch.rand(1024, 3) < 0.9] = math.nan

    def loss(model: Any, batch: Any) -> Tensor:
        known = ~batch[1].isnan()
        logits, target = model(batch[0])[known], batch[1][known]
        total = F.binary_cross_entropy_with_logits(logits, target, reduction="sum")
        return total / max(len(target), 1)

    model = _mlp(8, 3)
    data = TensorDataset(x, labels)
    return Program(model, _adam(model), loss, data, batch_size=8, steps=400, own_loop=True)
