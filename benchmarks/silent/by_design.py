"""Healthy programs, each of which does on purpose something that looks like a mistake."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import harness
from benchmarks.silent import healthy
from benchmarks.silent.common import (
    SAMPLES,
    STEPS,
    Batch,
    adam,
    batches,
    blobs,
    classify,
    guarded,
    images,
    mlp,
    plane,
    protected,
    tokens,
    update,
)
from harness import Summary


def pretrain(model: nn.Module, data: TensorDataset) -> None:
    """Stands in for loading a checkpoint."""
    optimizer = adam(model, 1e-2)
    for _ in range(15):
        update(optimizer, classify(model, data[:128]))
    model.zero_grad()


@healthy
def frozen_backbone(**options: Any) -> Summary:
    """A pretrained backbone is frozen by `requires_grad`, and stays in the optimizer."""
    torch.manual_seed(0)
    data = blobs()
    backbone = mlp(16, 16)
    pretrain(nn.Sequential(backbone, nn.Linear(16, 4)), data)
    model = nn.Sequential(backbone.requires_grad_(False), nn.Linear(16, 4))
    return harness.fit(model, adam(model), classify, data, max_steps=STEPS, **options)


@healthy
def linear_probe(**options: Any) -> Summary:
    """A pretrained backbone is frozen by giving the optimizer the head alone."""
    torch.manual_seed(1)
    data = blobs()
    backbone, head = mlp(16, 16), nn.Linear(16, 4)
    pretrain(nn.Sequential(backbone, nn.Linear(16, 4)), data)
    return guarded(nn.Sequential(backbone, head), adam(head), classify, data, **options)


@healthy
def unused_head(**options: Any) -> Summary:
    """A model with heads for two tasks is trained on one of them."""
    torch.manual_seed(2)

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.trunk = mlp(16, 16)
            self.heads = nn.ModuleDict({"topic": nn.Linear(16, 4), "rating": nn.Linear(16, 1)})

        def forward(self, x: Tensor, task: str = "topic") -> Tensor:
            return self.heads[task](self.trunk(x).relu())

    model = Net()
    return harness.fit(model, adam(model), classify, blobs(), max_steps=STEPS, **options)


@healthy
def simsiam(**options: Any) -> Summary:
    """Two noisy views predict each other's detached projection, with a negative loss."""
    torch.manual_seed(3)
    encoder = nn.Sequential(mlp(16, 16), nn.BatchNorm1d(16, affine=False))
    model = nn.ModuleDict({"encoder": encoder, "predictor": mlp(16, 16)})

    def loss_fn(model: nn.ModuleDict, batch: Batch) -> Tensor:
        a, b = (model["encoder"](batch[0] + 0.2 * torch.randn_like(batch[0])) for _ in range(2))
        there = F.cosine_similarity(model["predictor"](a), b.detach())
        back = F.cosine_similarity(model["predictor"](b), a.detach())
        return -(there + back).mean() / 2

    return guarded(model, adam(model), loss_fn, blobs(), **options)


@healthy
def target_network(**options: Any) -> Summary:
    """Double Q-learning, with an argmax and a target network that follows by averaging."""
    torch.manual_seed(4)
    states, best = blobs().tensors
    actions = torch.randint(4, (SAMPLES,))
    data = TensorDataset(states, actions, (actions == best).float(), states.roll(1, 0))
    online = mlp()
    target = copy.deepcopy(online).eval()
    optimizer = adam(online)

    def train_step(state: Tensor, action: Tensor, reward: Tensor, after: Tensor) -> Tensor:
        with torch.no_grad():
            choice = online(after).argmax(1, keepdim=True)
            goal = reward[:, None] + 0.5 * target(after).gather(1, choice)
        loss = update(optimizer, F.smooth_l1_loss(online(state).gather(1, action[:, None]), goal))
        with torch.no_grad():
            for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
                slow.lerp_(fast, 0.02)
        return loss

    return protected(train_step, [online, target, optimizer], data, **options)


@healthy
def vector_quantizer(**options: Any) -> Summary:
    """An autoencoder picks codes by argmin, and passes the gradient straight through."""
    torch.manual_seed(5)
    codes = nn.Embedding(16, 4)
    nn.init.normal_(codes.weight, std=0.3)
    model = nn.ModuleDict({"encoder": mlp(16, 4), "codes": codes, "decoder": mlp(4, 16)})

    def loss_fn(model: nn.ModuleDict, batch: Batch) -> dict[str, Tensor]:
        z = model["encoder"](batch[0])
        code = codes((z[:, None] - codes.weight).square().sum(-1).argmin(1))
        return {
            "reconstruction": F.mse_loss(model["decoder"](z + (code - z).detach()), batch[0]),
            "codebook": F.mse_loss(code, z.detach()),
            "commitment": 0.25 * F.mse_loss(z, code.detach()),
        }

    return harness.fit(model, adam(model, 1e-2), loss_fn, blobs(), max_steps=STEPS, **options)


@healthy
def sparse_experts(**options: Any) -> Summary:
    """Each sample goes to one of twelve experts, so most steps leave some without a gradient."""
    torch.manual_seed(6)

    class Mixture(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.router = nn.Linear(16, 12)
            self.experts = nn.ModuleList(nn.Linear(16, 4) for _ in range(12))

        def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
            shares = self.router(x).softmax(-1)
            gate, chosen = shares.max(-1)
            out = x.new_zeros(len(x), 4)
            for index in chosen.unique().tolist():
                rows = chosen == index
                out[rows] = gate[rows, None] * self.experts[index](x[rows])
            load = F.one_hot(chosen, 12).float().mean(0)
            return out, 12 * (load * shares.mean(0)).sum()

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        logits, imbalance = model(batch[0])
        return F.cross_entropy(logits, batch[1]) + 0.01 * imbalance

    model = Mixture()
    return guarded(model, adam(model, 1e-2), loss_fn, blobs(), **options)


@healthy
def contrastive_towers(**options: Any) -> Summary:
    """Two towers are matched by an [N, N] table, with a softmax along each of its axes."""
    torch.manual_seed(7)

    class Towers(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.left, self.right = mlp(16, 8), mlp(12, 8)
            self.log_scale = nn.Parameter(torch.tensor(2.0))

        def forward(self, a: Tensor, b: Tensor) -> Tensor:
            return self.log_scale.exp() * F.normalize(self.left(a)) @ F.normalize(self.right(b)).T

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        table = model(*batch)
        return -(table.log_softmax(0) + table.log_softmax(1)).diagonal().mean() / 2

    x = torch.randn(SAMPLES, 16)
    data = TensorDataset(x, x @ torch.randn(16, 12) / 4)
    model = Towers()
    return harness.fit(model, adam(model), loss_fn, data, max_steps=STEPS, **options)


@healthy
def accumulation_over_calls(**options: Any) -> Summary:
    """Gradients add up over four calls, and only the fourth steps and clears them."""
    torch.manual_seed(8)
    model = mlp()
    optimizer = adam(model, 1e-2)

    def train_step(batch: Batch, last: bool) -> Tensor:
        loss = classify(model, batch)
        (loss / 4).backward()
        if last:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return loss

    with harness.protect(train_step, model, optimizer, **options) as step:
        for index, batch in enumerate(batches(blobs(), 16)):
            step(batch, index % 4 == 3)
    assert step.summary is not None
    return step.summary


@healthy
def gan(**options: Any) -> Summary:
    """A GAN: constant labels, detached fakes, and stray gradients left in the critic."""
    torch.manual_seed(9)
    generator, critic = mlp(4, 2), mlp(2, 1)
    generator_opt = torch.optim.Adam(generator.parameters(), lr=2e-3, betas=(0.5, 0.999))
    critic_opt = torch.optim.Adam(critic.parameters(), lr=4e-3, betas=(0.5, 0.999))

    def judged(x: Tensor, label: float) -> Tensor:
        logits = critic(x)
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

    def train_step(real: Tensor) -> dict[str, Tensor]:
        fake = generator(torch.randn(len(real), 4))
        return {
            "critic_loss": update(critic_opt, judged(real, 1.0) + judged(fake.detach(), 0.0)),
            "generator_loss": update(generator_opt, judged(fake, 1.0)),
        }

    data = TensorDataset(0.4 * torch.randn(SAMPLES, 2) + torch.tensor([1.5, -1.0]))
    return protected(train_step, [generator, critic, generator_opt, critic_opt], data, **options)


@healthy
def frozen_batchnorm(**options: Any) -> Summary:
    """Fine-tuning keeps a pretrained BatchNorm in eval mode while the rest trains."""
    torch.manual_seed(10)
    data = images()
    norm = nn.BatchNorm2d(8, momentum=0.3)
    body = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), norm, nn.ReLU(), nn.Flatten())
    pretrain(nn.Sequential(body, nn.Linear(72, 4)), data)
    model = nn.Sequential(body, nn.Dropout(0.1), nn.Linear(72, 4))
    norm.eval()
    return guarded(model, adam(model), classify, data, **options)


@healthy
def warmup_from_zero(**options: Any) -> Summary:
    """The LR starts at exactly zero, and is still rising when the run ends."""
    torch.manual_seed(11)
    model = mlp()
    optimizer = adam(model, 1e-2)
    warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, step / 100))
    return guarded(model, optimizer, classify, blobs(), after_step=warmup.step, **options)


@healthy
def log_softmax_and_nll(**options: Any) -> Summary:
    """The model ends in `log_softmax` for `nll_loss`, and its dropout is off in validation."""
    torch.manual_seed(12)

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.hidden = nn.Linear(16, 32)
            self.head = nn.Linear(32, 4)

        def forward(self, x: Tensor) -> Tensor:
            h = F.dropout(self.hidden(x).relu(), 0.3, training=self.training)
            return F.log_softmax(self.head(h), dim=1)

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        return F.nll_loss(model(batch[0]), batch[1], reduction="none")

    data = blobs(samples=SAMPLES + 64)
    train, valid = TensorDataset(*data[:SAMPLES]), TensorDataset(*data[SAMPLES:])
    model = Net()
    return harness.fit(model, adam(model), loss_fn, train, valid=valid, max_steps=STEPS, **options)


@healthy
def attention_pooling(**options: Any) -> Summary:
    """Logits are averaged with softmax weights and a sigmoid gate just before the loss."""
    torch.manual_seed(13)

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.position = nn.Parameter(0.5 * torch.randn(6, 16))
            self.embed = nn.Linear(4, 16)
            self.score = nn.Linear(16, 1)  # The softmax cancels its bias.
            self.gate = nn.Linear(16, 4)
            self.vote = mlp()

        def forward(self, x: Tensor) -> Tensor:
            h = self.embed(x.view(len(x), 6, 4)) + self.position
            return (self.score(h).softmax(1) * self.gate(h).sigmoid() * self.vote(h)).sum(1)

    model = Net()
    return harness.fit(model, adam(model, 1e-2), classify, blobs(24), max_steps=STEPS, **options)


@healthy
def pairwise_ranking(**options: Any) -> Summary:
    """Scores of shape [N, 1] meet scores of shape [N], to compare every pair."""
    torch.manual_seed(14)
    model = mlp(16, 1)
    optimizer = adam(model)

    def train_step(x: Tensor, y: Tensor) -> Tensor:
        scores = model(x)
        margins = scores - scores.squeeze(1)
        return update(optimizer, F.softplus(-margins)[y[:, None] > y].mean())

    return protected(train_step, [model, optimizer], plane(), **options)


@healthy
def zero_initialised(**options: Any) -> Summary:
    """A head, a gate and a projection start at zero, so the gradient takes steps to get through."""
    torch.manual_seed(15)

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.stem = nn.Linear(16, 16)
            self.gated, self.gate = mlp(16, 16), nn.Parameter(torch.zeros(()))
            self.down, self.up = nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)
            self.head = nn.Linear(16, 4)
            for weight in (self.up.weight, *self.head.parameters()):
                nn.init.zeros_(weight)

        def forward(self, x: Tensor) -> Tensor:
            h = self.stem(x) + self.up(self.down(x))
            return self.head(h + self.gate * self.gated(h))

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    return harness.fit(model, optimizer, classify, blobs(), max_steps=STEPS, **options)


@healthy
def truncated_backpropagation(**options: Any) -> Summary:
    """A GRU's state is carried from one chunk of a long text to the next, detached."""
    torch.manual_seed(16)
    embed, rnn, head = nn.Embedding(32, 16), nn.GRU(16, 24, batch_first=True), nn.Linear(24, 32)
    model = nn.ModuleDict({"embed": embed, "rnn": rnn, "head": head})
    optimizer = adam(model, 1e-2)

    def train_step(x: Tensor, y: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        out, state = rnn(embed(x), state)
        return update(optimizer, F.cross_entropy(head(out).transpose(1, 2), y)), state.detach()

    text, following = tokens(length=6 * STEPS)[:16]
    state = torch.zeros(1, 16, 24)
    with harness.protect(train_step, model, optimizer, **options) as step:
        for x, y in zip(text.split(6, 1), following.split(6, 1), strict=True):
            _, state = step(x, y, state)
    assert step.summary is not None
    return step.summary


@healthy
def time_first(**options: Any) -> Summary:
    """Batches are [time, batch], as long as they are wide, so each row depends on those before."""
    torch.manual_seed(17)

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embed = nn.Embedding(32, 16)
            self.rnn = nn.LSTM(16, 24)
            self.head = nn.Linear(24, 32)

        def forward(self, ids: Tensor) -> Tensor:
            return self.head(self.rnn(self.embed(ids))[0])

    def collate(samples: list[Batch]) -> Batch:
        return [torch.stack(column, dim=1) for column in zip(*samples, strict=True)]

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())

    model = Net()
    return harness.fit(
        model,
        adam(model, 1e-2),
        loss_fn,
        tokens(length=16),
        batch_size=16,
        collate_fn=collate,
        max_steps=STEPS,
        **options,
    )


@healthy
def rare_positives(**options: Any) -> Summary:
    """Under 2% of the labels are positive, so most batches hold none."""
    torch.manual_seed(18)
    x, score = plane().tensors
    y = (score > score.quantile(0.985)).float()
    model = mlp(16, 1)
    criterion = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(20.0))

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        return criterion(model(batch[0]).squeeze(1), batch[1])

    data = TensorDataset(x, y)
    return guarded(model, adam(model, 1e-2), loss_fn, data, batch_size=16, **options)


@healthy
def autoencoder(**options: Any) -> Summary:
    """Pixels of 0 to 255 are scaled in the loss, a sigmoid feeds BCE, and labels are dummies."""
    torch.manual_seed(19)
    pixels = (255 * images().tensors[0]).round()
    data = TensorDataset(pixels, torch.zeros(SAMPLES, dtype=torch.long))
    model = nn.Sequential(mlp(192, 8), mlp(8, 192), nn.Sigmoid())

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        x = batch[0].flatten(1) / 255
        return F.binary_cross_entropy(model(x), x)

    return harness.fit(model, adam(model), loss_fn, data, max_steps=STEPS, **options)


@healthy
def distillation(**options: Any) -> Summary:
    """A teacher in eval mode and outside the optimizer gives softmax targets to cross-entropy."""
    torch.manual_seed(20)
    data = blobs()
    teacher = nn.Sequential(mlp(16, 32), nn.BatchNorm1d(32), nn.Dropout(0.2), nn.Linear(32, 4))
    pretrain(teacher, data)
    teacher.eval()
    student = nn.Linear(16, 4)
    optimizer = adam(student, 1e-2)

    def train_step(x: Tensor, y: Tensor) -> Tensor:
        with torch.no_grad():
            soft = (teacher(x) / 2).softmax(1)
        logits = student(x)
        return update(optimizer, 4 * F.cross_entropy(logits / 2, soft) + F.cross_entropy(logits, y))

    return protected(train_step, [student, teacher, optimizer], data, **options)


@healthy
def byte_ids(**options: Any) -> Summary:
    """Inputs are ids of 0 to 255, few embedding rows move in a step, and most labels are masked."""
    torch.manual_seed(21)
    x, y = tokens(vocabulary=256, length=16).tensors
    y[:, :10] = -100
    model = nn.Sequential(nn.Embedding(1024, 24), nn.LayerNorm(24), nn.Linear(24, 256))

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())

    return guarded(model, adam(model, 1e-2), loss_fn, TensorDataset(x, y), **options)
