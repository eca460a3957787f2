"""Faults of the model, the loss and the optimizer. In none of them is a sample to blame."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.programs import Program, truth
from benchmarks.programs.common import (
    clusters,
    entropy,
    mlp,
    squared_error,
    sums,
    with_adam,
    with_sgd,
)


class Attender(nn.Module):
    """Reads a point as four tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(4, 32), nn.Linear(128, 4)
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.embed(x.view(-1, 4, 4))
        return self.head(F.layer_norm(self.attention(tokens, tokens, tokens)[0], [32]).flatten(1))


@truth("fragile_op", names="log")
def log_of_one_minus_p() -> Program:
    """Binary cross-entropy by hand: once p rounds to 1, the unused term is 0 x -inf."""

    def loss(model: nn.Module, batch: Any) -> Tensor:
        p = model(batch[0])[:, 0].sigmoid()
        return -(batch[1] * p.log() + (1 - batch[1]) * (1 - p).log()).mean()

    return with_adam(mlp(1), loss, clusters(classes=2, noise=0.7), 2e-2)


@truth("fragile_op", names="log")
def entropy_bonus_of_a_sure_policy() -> Program:
    """p log p, where a probability has underflowed to 0."""

    def loss(model: nn.Module, batch: Any) -> Tensor:
        logits = 100 * model(batch[0])
        p = logits.softmax(1)
        return F.cross_entropy(logits, batch[1]) + 1e-3 * (p * p.log()).sum(1).mean()

    return with_adam(mlp(), loss, clusters(noise=0.7), own_loop=True)


@truth("fragile_op", names="sqrt")
def distance_to_itself() -> Program:
    """A matrix of distances has zeros on its diagonal, where the root has no derivative."""

    def loss(model: nn.Module, batch: Any) -> Tensor:
        points = model(batch[0])
        distances = (points[:, None] - points).square().sum(2).sqrt()
        return torch.where(batch[1][:, None] == batch[1], distances, F.relu(1 - distances)).mean()

    return with_adam(mlp(), loss, clusters())


@truth("fragile_op", names="sqrt")
def root_of_a_hinge() -> Program:
    """The root of a batch's hinge loss, which is 0 once all its samples are right."""

    def loss(model: nn.Module, batch: Any) -> Tensor:
        margins = (2 * batch[1] - 1) * model(batch[0])[:, 0]
        return ((1 - margins).abs() + 1 - margins).mean().sqrt()

    return with_adam(mlp(1), loss, clusters(classes=2, noise=0.5))


@truth("fragile_op", names="acos")
def angle_of_aligned_vectors() -> Program:
    """The model learns a direction so well that the cosine rounds to 1."""
    data = [(x, F.normalize(x[:2], dim=0)) for x in torch.randn(512, 16)]

    def loss(model: nn.Module, batch: Any) -> Tensor:
        return F.cosine_similarity(model(batch[0]), batch[1]).acos()

    return with_adam(nn.Linear(16, 2, bias=False), loss, data, 1e-2)


@truth("bad_batch", "fragile_op", names="mean")
def no_triplet_left() -> Program:
    """The loss is a mean over the triplets that violate the margin, and in time none does."""

    def loss(model: nn.Module, batch: Any) -> Tensor:
        points, same = model(batch[0]), batch[1][:, None] == batch[1]
        distances = (points[:, None] - points).square().sum(2)
        excess = (distances[:, :, None] - distances[:, None] + 1)[same[:, :, None] & ~same[:, None]]
        return excess[excess > 0].mean()

    return with_adam(mlp(), loss, clusters(noise=0.5))


@truth("divergence")
def variance_head_explodes() -> Program:
    """A Gaussian likelihood takes exp of a log-variance, under SGD without clipping."""

    def loss(model: nn.Module, batch: Any) -> Tensor:
        mean, log_variance = model(batch[0]).unbind(1)
        return (log_variance + (batch[1] - mean) ** 2 / log_variance.exp()).mean()

    return with_sgd(mlp(2), loss, sums(), 0.3, clip=None)


@truth("divergence")
def unscaled_inputs_with_sgd() -> Program:
    """A rate that suits standardised inputs meets raw ones."""
    data = [(30 * x, y) for x, y in sums()]
    return with_sgd(mlp(1), squared_error, data, 0.01, clip=None, own_loop=True)


@truth("divergence", names="queries and keys")
def attention_logits_grow() -> Program:
    """Attention without normalised queries and keys, at a high rate."""
    return with_adam(Attender(), entropy, clusters(), 0.3)


@truth("divergence", "bad_update", names="weight.decay")
def weight_decay_overshoots() -> Program:
    """Weight decay times LR is 2.5."""
    model = mlp()
    return Program(
        model, torch.optim.AdamW(model.parameters(), 0.05, weight_decay=50), entropy, clusters()
    )


@truth("precision")
def energy_overflows_in_fp16() -> Program:
    """A product of large activations, which fp32 holds with ease."""

    def loss(model: nn.Module, batch: Any) -> Tensor:
        energy = (batch[0] @ batch[0].T).diagonal().sqrt()[:, None]
        return F.cross_entropy(model(batch[0] / 70) * (energy / 300), batch[1])

    data = [(70 * x, y) for x, y in clusters()]
    return with_adam(mlp(), loss, data, precision="fp16", steps=100)


@truth("bad_update", names="eps")
def half_weights_with_rmsprop() -> Program:
    """In fp16 the default eps is 0."""
    model = mlp().half()

    def loss(model: nn.Module, batch: Any) -> Tensor:
        return F.cross_entropy(model(batch[0].half()).float(), batch[1])

    return Program(model, torch.optim.RMSprop(model.parameters(), 1e-3), loss, clusters())


@truth("bad_update", names="eps")
def no_eps_and_an_unused_row() -> Program:
    """With eps=0, an embedding that no sample has used gets 0/0."""
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 4))
    data = [(token, token % 4) for token in torch.randint(50, (512,))]
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, eps=0)
    return Program(model, optimizer, entropy, data, own_loop=True)


@truth("evaluation", names="div")
def statistics_never_updated() -> Program:
    """A norm layer of one's own, whose running variance stays at its initial 0."""

    class Norm(nn.Module):
        variance: Tensor

        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("variance", torch.zeros(16))

        def forward(self, x: Tensor) -> Tensor:
            return x / (x.var(0) if self.training else self.variance).sqrt()

    return with_adam(nn.Sequential(Norm(), mlp()), entropy, clusters(), valid=clusters(64))


@truth("evaluation", names="div")
def recall_of_an_empty_class() -> Program:
    """The metric divides by the size of a class that the validation data lacks."""

    def metrics(model: nn.Module, batch: Any) -> dict[str, Tensor]:
        wanted = F.one_hot(batch[1], 4)
        hits = wanted * F.one_hot(model(batch[0]).argmax(1), 4)
        return {"recall": (hits.sum(0) / wanted.sum(0)).mean()}

    valid = clusters(64, classes=3)
    return with_adam(mlp(), entropy, clusters(), valid=valid, metrics=metrics, steps=100)


@truth("outside_state")
def running_baseline_in_a_variable() -> Program:
    """A moving average in a Python variable has a sign wrong, so it grows until it overflows."""
    baseline = [torch.zeros(())]

    def loss(model: nn.Module, batch: Any) -> Tensor:
        value = entropy(model, batch)
        baseline[0] = 1.9 * baseline[0] + 0.1 * value.detach()
        return value + 0 * baseline[0]

    return with_adam(mlp(), loss, clusters())


@truth("weight_writes", names="mul")
def weights_scaled_in_the_forward_pass() -> Program:
    """An equalised learning rate, applied in place instead of to the output."""

    def loss(model: Any, batch: Any) -> Tensor:
        model[0].weight.data *= 2**0.5
        return entropy(model, batch)

    return with_adam(mlp(), loss, clusters())


@truth("none")
def masked_missing_values() -> Program:
    """NaN marks a missing value, and the model fills it in."""
    data = [(x.where(torch.rand(16) > 0.05, torch.nan), y) for x, y in clusters()]

    def loss(model: nn.Module, batch: Any) -> Tensor:
        return F.cross_entropy(model(batch[0].nan_to_num()), batch[1])

    return with_adam(mlp(), loss, data)
