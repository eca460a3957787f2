"""Faults of single samples, of a batch's make-up, of the data's order, and of the storage."""

import errno
import math
import time
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.programs import Program, truth
from benchmarks.programs.common import Pairs, clusters, entropy, mlp, sums, with_adam

BAD = (7, 130, 301)


def _spoilt(data: Pairs, spoil: Any) -> Pairs:
    return [spoil(*pair) if index in BAD else pair for index, pair in enumerate(data)]


def _contrastive(model: nn.Module, batch: Any) -> Tensor:
    """Supervised: each anchor's loss is a mean over the others of its class."""
    points, labels = F.normalize(model(batch[0])), batch[1]
    others = ~torch.eye(len(labels), dtype=torch.bool)
    log_p = (points @ points.T / 0.3).masked_fill(~others, -1e4).log_softmax(1)
    positives = (labels[:, None] == labels) & others
    return -((log_p * positives).sum(1) / positives.sum(1)).mean()


@truth("bad_sample")
def missing_values() -> Program:
    """A table has empty cells, which were read as NaN."""
    data = _spoilt(clusters(), lambda x, y: (x.where(x < x.max(), math.nan), y))
    return with_adam(mlp(norm=True), entropy, data, bad=BAD)


@truth("bad_sample")
def labels_from_one() -> Program:
    """A few rows come from a source that counts its classes from 1."""
    data = _spoilt(clusters(), lambda x, y: (x, torch.tensor(4)))
    return with_adam(mlp(), entropy, data, bad=BAD, own_loop=True)


@truth("bad_sample", names="div")
def blank_recordings() -> Program:
    """The model standardises each sample, and three are all zeros."""

    def loss(model: nn.Module, batch: Any) -> Tensor:
        return F.cross_entropy(model(batch[0] / batch[0].std(1, keepdim=True)), batch[1])

    return with_adam(mlp(), loss, _spoilt(clusters(), lambda x, y: (0 * x, y)), bad=BAD)


@truth("bad_sample")
def nan_under_a_coupled_loss() -> Program:
    """One NaN spoils the loss of every other sample in its batch."""
    data = _spoilt(clusters(classes=2), lambda x, y: (x * math.nan, y))
    return with_adam(mlp(8), _contrastive, data, batch_size=32, bad=BAD)


@truth("bad_batch", names="div")
def no_positive_pair() -> Program:
    """A rare class is often alone in its batch, so its anchor has no positives."""
    data = _spoilt(clusters(classes=2), lambda x, y: (x + 2, torch.tensor(2)))
    return with_adam(mlp(8), _contrastive, data, batch_size=32, steps=150)


@truth("bad_batch", names="nll_loss")
def no_token_masked() -> Program:
    """Masked-token training on short sequences, where a small batch may mask none."""
    tokens = torch.randint(20, (512, 1)).expand(-1, 5)
    masked = torch.rand(512, 5) < 0.15
    data = list(zip(tokens.masked_fill(masked, 20), tokens.masked_fill(~masked, -100), strict=True))

    def loss(model: nn.Module, batch: Any) -> Tensor:
        return F.cross_entropy(model(batch[0]).view(-1, 20), batch[1].flatten())

    model = nn.Sequential(nn.Embedding(21, 8), nn.Flatten(), nn.Linear(40, 100))
    return with_adam(model, loss, data, batch_size=4, steps=200)


@truth("bad_batch", names="more than 1 value")
def last_batch_of_one() -> Program:
    """129 samples in batches of 16, and BatchNorm."""
    return with_adam(mlp(norm=True), entropy, clusters(129), steps=90, own_loop=True)


@truth("bad_batch", names="div")
def advantage_without_variance() -> Program:
    """Rewards are rare, and each batch's are standardised."""
    data = [(x, (y == 0).float()) for x, y in clusters(classes=8)]

    def loss(model: nn.Module, batch: Any) -> Tensor:
        advantage = (batch[1] - batch[1].mean()) / batch[1].std()
        return F.mse_loss(model(batch[0])[:, 0], advantage)

    return with_adam(mlp(1), loss, data, steps=150)


@truth("bad_batch", names="mean")
def ranking_without_a_pair() -> Program:
    """A pairwise ranking loss, for batches that may hold no relevant item."""
    data = [(x, y == 0) for x, y in clusters(classes=8)]

    def loss(model: nn.Module, batch: Any) -> Tensor:
        scores = model(batch[0])[:, 0]
        return F.softplus(scores[~batch[1]] - scores[batch[1]][:, None]).mean()

    return with_adam(mlp(1), loss, data, steps=150, own_loop=True)


@truth("bad_batch", names="div")
def dice_of_empty_masks() -> Program:
    """Most masks are empty, and the batch's overlap is divided by their area."""
    data = [(x, (x > 0.5).float() * (y == 0)) for x, y in clusters()]

    def loss(model: nn.Module, batch: Any) -> Tensor:
        guess = model(batch[0]).sigmoid()
        return guess.mean() - (guess * batch[1]).sum() / batch[1].sum()

    return with_adam(mlp(16), loss, data, batch_size=8, steps=150)


@truth("bad_stretch")
def shard_with_shifted_labels() -> Program:
    """In one shard of an unshuffled corpus, the labels belong to other rows."""
    data = clusters(6400)
    data[2400:2800] = [(data[i][0], data[i + 1][1]) for i in range(2400, 2800)]
    return with_adam(mlp(), entropy, data, 1e-2, steps=400, shuffle=False)


@truth("bad_stretch")
def stretch_of_static() -> Program:
    """A sensor gave loud noise for a while."""
    data = clusters(6400)
    data[3200:3500] = [(10 * torch.randn(16), y) for _, y in data[3200:3500]]
    return with_adam(mlp(), entropy, data, 1e-2, steps=400, shuffle=False, own_loop=True)


@truth("none")
def a_new_class_comes_late() -> Program:
    """One class lies together in the corpus. It is hard when it comes, and must not be dropped."""
    data = sorted(clusters(6400, classes=8), key=lambda pair: bool(pair[1] == 7))
    data = data[:2400] + data[5600:] + data[2400:5600]
    return with_adam(mlp(8), entropy, data, 1e-2, steps=400, shuffle=False)


@truth("none")
def late_shift_of_scale() -> Program:
    """The second half of the corpus has its targets in other units."""
    data = [(x, y * (1 if index < 3200 else 4)) for index, (x, y) in enumerate(sums(6400))]

    def loss(model: nn.Module, batch: Any) -> Tensor:
        return F.l1_loss(model(batch[0])[:, 0], batch[1])

    return with_adam(mlp(1), loss, data, steps=400, shuffle=False)


@truth("storage")
def network_disk_drops_out() -> Program:
    """From the first read of one sample, every read fails for a second."""

    class Remote(list[Any]):
        back_at: float | None = None

        def __getitem__(self, index: Any) -> Any:
            if index == 200:
                self.back_at = self.back_at or time.monotonic() + 1
            if self.back_at and time.monotonic() < self.back_at:
                raise OSError(errno.EIO, "Input/output error")
            return super().__getitem__(index)

    return with_adam(mlp(), entropy, Remote(clusters()))
