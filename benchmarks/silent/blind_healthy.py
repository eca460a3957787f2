"""Correct programs that resemble mistakes, written without sight of the checks."""

import copy
from collections.abc import Callable
from itertools import islice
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


def stand_in_for_pretraining(
    model: nn.Module, loss_fn: Callable[..., Tensor], data: TensorDataset, steps: int = 40
) -> None:
    optimizer = adam(model)
    for batch in islice(batches(data), steps):
        update(optimizer, loss_fn(model, batch))
    optimizer.zero_grad()


@healthy
def regnet_tuned_with_fixed_statistics(**options: Any) -> Summary:
    """torchvision's RegNet is fine-tuned with a frozen stem, and its batch norms in eval mode."""
    from torchvision.models.regnet import BlockParams, RegNet

    torch.manual_seed(201)
    shape = BlockParams([1, 1], [8, 16], [4, 4], [1.0, 1.0], [2, 2], se_ratio=0.25)
    model = RegNet(shape, num_classes=8, stem_width=8)
    stand_in_for_pretraining(model, classify, images(16, classes=8))
    model.fc = nn.Linear(16, 4)
    model.stem.requires_grad_(False)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval().requires_grad_(False)
    trunk = [p for p in model.trunk_output.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(
        [{"params": trunk, "lr": 1e-3}, {"params": model.fc.parameters(), "lr": 1e-2}]
    )

    def train_step(x: Tensor, y: Tensor) -> Tensor:
        return update(optimizer, F.cross_entropy(model(x), y))

    return protected(train_step, [model, optimizer], images(16), **options)


@healthy
def cait_with_mixup(**options: Any) -> Summary:
    """timm's CaiT, with a layer scale of 1e-5, is trained on mixed samples and soft labels."""
    from timm.models.cait import Cait

    torch.manual_seed(202)
    model = Cait(
        img_size=8,
        patch_size=4,
        num_classes=4,
        embed_dim=16,
        depth=2,
        num_heads=2,
        depth_token_only=1,
        init_values=1e-5,
        drop_path_rate=0.1,
    )

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        x, y = 2 * batch[0] - 1, F.one_hot(batch[1], 4).float()
        if model.training:
            share = torch.distributions.Beta(0.4, 0.4).sample()
            x, y = x.lerp(x.flip(0), share), y.lerp(y.flip(0), share)
        return F.cross_entropy(model(x), y, label_smoothing=0.1)

    x, y = images().tensors
    return harness.fit(
        model,
        torch.optim.AdamW(model.parameters(), lr=5e-3),
        loss_fn,
        TensorDataset(x[:512], y[:512]),
        valid=TensorDataset(x[512:], y[512:]),
        schedule="cosine",
        max_steps=STEPS,
        **options,
    )


@healthy
def llama_with_low_rank_adapters(**options: Any) -> Summary:
    """Transformers' Llama is frozen, and adapters that start at zero learn from the answers."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(203)

    class Adapted(nn.Module):
        def __init__(self, base: nn.Linear) -> None:
            super().__init__()
            self.base = base
            self.down = nn.Linear(base.in_features, 4, bias=False)
            self.up = nn.Linear(4, base.out_features, bias=False)
            nn.init.zeros_(self.up.weight)

        def forward(self, x: Tensor) -> Tensor:
            return self.base(x) + 2 * self.up(self.down(x))

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        return model(input_ids=batch[0], labels=batch[1]).loss

    config = AutoConfig.for_model(
        "llama",
        vocab_size=32,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    model = AutoModelForCausalLM.from_config(config)
    ids = tokens(length=8).tensors[0]
    stand_in_for_pretraining(model, loss_fn, TensorDataset(ids, ids))
    model.requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.q_proj = Adapted(layer.self_attn.q_proj)
        layer.self_attn.v_proj = Adapted(layer.self_attn.v_proj)
        layer.mlp.down_proj = Adapted(layer.mlp.down_proj)
    downwards = ids.flip(1)
    answers = downwards.masked_fill(torch.arange(8) < 3, -100)
    return guarded(model, adam(model), loss_fn, TensorDataset(downwards, answers), **options)


@healthy
def switch_layer_with_capacity(**options: Any) -> Summary:
    """Each sample goes to one of 12 experts, which drop what exceeds their training capacity."""
    torch.manual_seed(204)

    class Switch(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.router = nn.Linear(16, 12, bias=False)
            self.experts = nn.ModuleList(mlp(16, 16) for _ in range(12))
            self.out = nn.Linear(16, 4)

        def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
            shares = self.router(x).softmax(1)
            gate, choice = shares.max(1)
            mixed = x
            for number, expert in enumerate(self.experts):
                rows = (choice == number).nonzero()[: 6 if self.training else None, 0]
                if len(rows):
                    mixed = mixed.index_add(0, rows, gate[rows, None] * expert(x[rows]))
            load = F.one_hot(choice, 12).float().mean(0)
            return self.out(mixed), 12 * (load * shares.mean(0)).sum()

    def loss_fn(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        logits, balance = model(batch[0])
        return {"task": F.cross_entropy(logits, batch[1]), "balance": 0.01 * balance}

    model = Switch()
    return harness.fit(model, adam(model), loss_fn, blobs(), max_steps=STEPS, **options)


@healthy
def momentum_contrast_with_a_key_queue(**options: Any) -> Summary:
    """MoCo: the key encoder follows by averaging, and the positive is always class 0."""
    torch.manual_seed(205)
    encoder = mlp(16, 12)
    key_encoder = copy.deepcopy(encoder).requires_grad_(False)
    queue = F.normalize(torch.randn(96, 12))
    optimizer = adam(encoder)

    def train_step(first: Tensor, second: Tensor) -> Tensor:
        query = F.normalize(encoder(first))
        with torch.no_grad():
            for slow, fast in zip(key_encoder.parameters(), encoder.parameters(), strict=True):
                slow.lerp_(fast, 0.05)
            key = F.normalize(key_encoder(second))
        logits = torch.cat([(query * key).sum(1, keepdim=True), query @ queue.T], dim=1)
        labels = torch.zeros(len(logits), dtype=torch.long)
        loss = update(optimizer, F.cross_entropy(logits / 0.2, labels))
        queue.copy_(torch.cat([key, queue[: -len(key)]]))
        return loss

    x = blobs().tensors[0]
    views = TensorDataset(x + 0.2 * torch.randn_like(x), x + 0.2 * torch.randn_like(x))
    return protected(train_step, [encoder, key_encoder, queue, optimizer], views, **options)


@healthy
def two_towers_scored_against_the_batch(**options: Any) -> Summary:
    """CLIP: the model returns all pairs' scores, which are normalised along both axes."""
    torch.manual_seed(206)

    class Towers(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.picture, self.caption = mlp(16, 12), mlp(10, 12)
            self.log_scale = nn.Parameter(torch.tensor(2.66))

        def forward(self, pictures: Tensor, captions: Tensor) -> Tensor:
            left, right = F.normalize(self.picture(pictures)), F.normalize(self.caption(captions))
            return self.log_scale.exp().clamp(max=100) * left @ right.T

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        scores = model(*batch)
        return -(scores.log_softmax(0) + scores.log_softmax(1)).diagonal().mean() / 2

    x = torch.randn(SAMPLES, 16)
    data = TensorDataset(x, x @ torch.randn(16, 10) / 4 + 0.1 * torch.randn(SAMPLES, 10))
    model = Towers()
    return guarded(model, adam(model), loss_fn, data, **options)


@healthy
def bfloat16_summed_into_master_weights(**options: Any) -> Summary:
    """Gradients of a bf16 model are summed over four calls, and step an fp32 copy of it."""
    torch.manual_seed(207)
    master = mlp()
    model = copy.deepcopy(master).to(torch.bfloat16)
    optimizer = adam(master, lr=1e-2)

    def train_step(x: Tensor, y: Tensor, last: bool) -> Tensor:
        loss = F.cross_entropy(model(x.bfloat16()).float(), y)
        (loss / 4).backward()
        if last:
            for exact, rounded in zip(master.parameters(), model.parameters(), strict=True):
                assert rounded.grad is not None
                exact.grad = rounded.grad.float()
            optimizer.step()
            optimizer.zero_grad()
            model.zero_grad()
            model.load_state_dict(master.state_dict())
        return loss.detach()

    with harness.protect(train_step, model, master, optimizer, **options) as step:
        for number, (x, y) in enumerate(batches(blobs(), 16), start=1):
            step(x, y, number % 4 == 0)
    assert step.summary is not None
    return step.summary


@healthy
def quantised_codes_passed_straight_through(**options: Any) -> Summary:
    """A VQ-VAE picks codes by `argmin`, detaches three times, and ends in a sigmoid."""
    torch.manual_seed(208)

    class Quantiser(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = nn.Sequential(nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 4, 1))
            self.codes = nn.Embedding(24, 4)
            nn.init.normal_(self.codes.weight, std=0.1)
            self.decoder = nn.Sequential(
                nn.Conv2d(4, 16, 1), nn.ReLU(), nn.ConvTranspose2d(16, 3, 4, 2, 1), nn.Sigmoid()
            )

        def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            z = self.encoder(x).permute(0, 2, 3, 1)
            distances = (z.reshape(-1, 1, 4) - self.codes.weight).square().sum(2)
            nearest = self.codes(distances.argmin(1)).view(z.shape)
            return self.decoder((z + (nearest - z).detach()).permute(0, 3, 1, 2)), z, nearest

    def loss_fn(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        restored, z, nearest = model(batch[0])
        return {
            "reconstruction": F.binary_cross_entropy(restored, batch[0]),
            "codebook": F.mse_loss(nearest, z.detach()),
            "commitment": 0.25 * F.mse_loss(z, nearest.detach()),
        }

    model = Quantiser()
    return harness.fit(model, adam(model), loss_fn, images(), max_steps=STEPS, **options)


@healthy
def critic_steps_five_times_as_often(**options: Any) -> Summary:
    """WGAN-GP: the generator learns on every fifth call, and the critic sees a batch statistic."""
    torch.manual_seed(209)

    class Critic(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body = nn.Sequential(nn.Linear(6, 32), nn.LeakyReLU(0.2))
            self.score = nn.Linear(33, 1)

        def forward(self, x: Tensor) -> Tensor:
            features = self.body(x)
            spread = (features.var(0) + 1e-8).sqrt().mean().expand(len(x), 1)
            return self.score(torch.cat([features, spread], dim=1))

    generator, critic = mlp(4, 6), Critic()
    generator_optimizer, critic_optimizer = (
        torch.optim.Adam(part.parameters(), lr=2e-3, betas=(0.5, 0.9))
        for part in (generator, critic)
    )

    def train_step(real: Tensor, both: bool) -> Tensor:
        fake = generator(torch.randn(len(real), 4)).detach()
        between = real.lerp(fake, torch.rand(len(real), 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        loss = update(critic_optimizer, critic(fake).mean() - critic(real).mean() + 10 * penalty)
        if both:
            update(generator_optimizer, -critic(generator(torch.randn(len(real), 4))).mean())
        return loss

    objects = [generator, critic, generator_optimizer, critic_optimizer]
    with harness.protect(train_step, *objects, **options) as step:
        for number, (real, _) in enumerate(batches(blobs(6)), start=1):
            step(real, number % 5 == 0)
    assert step.summary is not None
    return step.summary


@healthy
def survival_ranked_over_all_pairs(**options: Any) -> Summary:
    """Risks of shape [N, 1] meet risks of shape [N] on purpose, ordered by times in days."""
    torch.manual_seed(210)

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        x, days, observed = batch
        risk = model(x)
        margins = risk - risk.squeeze(1)
        comparable = (days[:, None] < days) & observed[:, None]
        return (F.softplus(-margins) * comparable).sum() / comparable.sum().clamp(min=1)

    x, hazard = plane().tensors
    days = (90 * (0.2 * torch.randn(SAMPLES) - 0.5 * hazard).exp()).ceil()
    follow_up = torch.randint(60, 256, (SAMPLES,)).float()
    data = TensorDataset(x, days.minimum(follow_up), days <= follow_up)
    model = nn.Sequential(nn.Linear(16, 32), nn.SELU(), nn.Linear(32, 1, bias=False))
    return guarded(model, adam(model), loss_fn, data, **options)


@healthy
def mixture_of_softmaxes_with_time_first(**options: Any) -> Summary:
    """A time-first LSTM carries a detached state, and takes the log of mixed softmaxes."""
    torch.manual_seed(211)

    class Mixture(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embed = nn.Embedding(32, 16)
            self.lstm = nn.LSTM(16, 24)
            self.prior, self.facets = nn.Linear(24, 3), nn.Linear(24, 48)
            self.out = nn.Linear(16, 32)
            self.out.weight = self.embed.weight

        def forward(self, ids: Tensor, state: Batch) -> tuple[Tensor, Batch]:
            x, state = self.lstm(self.embed(ids), state)
            x = x.flatten(0, 1)
            each = self.out(self.facets(x).tanh().view(-1, 3, 16)).softmax(2)
            return ((self.prior(x).softmax(1)[..., None] * each).sum(1) + 1e-8).log(), state

    model = Mixture()
    optimizer = adam(model)

    def train_step(ids: Tensor, following: Tensor, state: Batch) -> tuple[Tensor, Batch]:
        log_probabilities, state = model(ids, state)
        loss = update(optimizer, F.nll_loss(log_probabilities, following.flatten()))
        return loss, tuple(part.detach() for part in state)

    text = torch.randint(1, 3, (10 * STEPS + 1, 10)).cumsum(0) % 32
    state: Batch = (torch.zeros(1, 10, 24), torch.zeros(1, 10, 24))
    with harness.protect(train_step, model, optimizer, **options) as step:
        for start in range(0, 10 * STEPS, 10):
            _, state = step(text[start : start + 10], text[start + 1 : start + 11], state)
    assert step.summary is not None
    return step.summary


@healthy
def student_of_one_of_two_heads(**options: Any) -> Summary:
    """A frozen teacher's softmax is the target, and the student's head for another task rests."""
    torch.manual_seed(212)
    data = blobs()
    teacher = nn.Sequential(
        nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 4)
    )
    stand_in_for_pretraining(teacher, classify, data)
    teacher.eval().requires_grad_(False)

    class Student(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.trunk = nn.Sequential(nn.Linear(16, 24), nn.GELU())
            self.heads = nn.ModuleDict({"topic": nn.Linear(24, 4), "tone": nn.Linear(24, 3)})

        def forward(self, x: Tensor, task: str) -> Tensor:
            return self.heads[task](self.trunk(x))

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        with torch.no_grad():
            soft = (teacher(batch[0]) / 2).softmax(1)
        logits = model(batch[0], "topic")
        return 4 * F.cross_entropy(logits / 2, soft) + F.cross_entropy(logits, batch[1])

    model = Student()
    return guarded(model, adam(model), loss_fn, data, **options)


@healthy
def ppo_on_raw_frames(**options: Any) -> Summary:
    """PPO takes frames of 0 to 255, scales them in the model, and anneals its LR to zero."""
    torch.manual_seed(213)

    class Agent(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.trunk = nn.Sequential(nn.Conv2d(3, 8, 4, 2), nn.ReLU(), nn.Flatten())
            self.actor, self.critic = nn.Linear(72, 4), nn.Linear(72, 1)

        def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
            features = self.trunk(frames / 255)
            return self.actor(features).softmax(1), self.critic(features).squeeze(1)

    agent = Agent()
    optimizer = adam(agent)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=10)

    def train_step(
        frames: Tensor, action: Tensor, before: Tensor, reward: Tensor, advantage: Tensor
    ) -> Tensor:
        probabilities, value = agent(frames)
        policy = torch.distributions.Categorical(probabilities)
        ratio = (policy.log_prob(action) - before).exp()
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        return update(
            optimizer, 0.5 * F.mse_loss(value, reward) - gain - policy.entropy().mean() / 100
        )

    x, best = images().tensors
    with harness.protect(train_step, agent, optimizer, scheduler, **options) as step:
        for _ in range(10):
            seen = torch.randint(SAMPLES, (128,))
            frames = (255 * x[seen]).round()
            with torch.no_grad():
                probabilities, value = agent(frames)
            policy = torch.distributions.Categorical(probabilities)
            action = policy.sample()
            reward = (action == best[seen]).float()
            rollout = (frames, action, policy.log_prob(action), reward, reward - value)
            for _ in range(2):
                for rows in torch.randperm(128).split(32):
                    step(*(column[rows] for column in rollout))
            scheduler.step()
    assert step.summary is not None
    return step.summary


@healthy
def one_bag_of_instances_per_step(**options: Any) -> Summary:
    """Multiple-instance learning: the first axis holds one bag, and attention runs along it."""
    torch.manual_seed(214)

    class BagClassifier(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.instance = nn.Sequential(nn.Linear(8, 24), nn.ReLU())
            self.attention = nn.Sequential(nn.Linear(24, 12), nn.Tanh(), nn.Linear(12, 1))
            self.out = nn.Linear(24, 1)

        def forward(self, bag: Tensor) -> Tensor:
            features = self.instance(bag)
            return self.out((self.attention(features).softmax(0) * features).sum(0))

    model = BagClassifier()
    optimizer = adam(model, lr=1e-2)

    def train_step(bag: Tensor, label: Tensor) -> Tensor:
        return update(optimizer, F.binary_cross_entropy_with_logits(model(bag), label))

    with harness.protect(train_step, model, optimizer, **options) as step:
        for label in torch.randint(2, (100, 1)).float():
            bag = torch.randn(int(torch.randint(10, 24, ())), 8)
            bag[:3] += 2 * label
            step(bag, label)
    assert step.summary is not None
    return step.summary


@healthy
def variational_bound_sampled_in_validation(**options: Any) -> Summary:
    """A VAE draws its latent in validation too, as its bound requires, while dropout is off."""
    torch.manual_seed(215)

    class VAE(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = nn.Sequential(nn.Dropout(0.1), mlp(16, 8))
            self.decoder = mlp(4, 16)

        def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            mean, log_variance = self.encoder(x).chunk(2, dim=1)
            z = mean + (log_variance / 2).exp() * torch.randn_like(mean)
            return self.decoder(z), mean, log_variance

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        restored, mean, log_variance = model(batch[0])
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
        return (restored - batch[0]).square().sum(1) + divergence

    x = blobs().tensors[0]
    train, valid = TensorDataset(x[:512]), TensorDataset(x[512:])
    model = VAE()
    return harness.fit(model, adam(model), loss_fn, train, valid=valid, max_steps=STEPS, **options)


@healthy
def probe_first_and_then_tune(**options: Any) -> Summary:
    """A backbone's LR is zero for one epoch, while the new head finds its place."""
    torch.manual_seed(216)
    x, fine = blobs(classes=8).tensors
    backbone = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU())
    stand_in_for_pretraining(
        nn.Sequential(backbone, nn.Linear(32, 8)), classify, TensorDataset(x, fine)
    )
    head = nn.Linear(32, 3)
    nn.init.zeros_(head.weight)
    optimizer = torch.optim.AdamW(
        [{"params": backbone.parameters(), "lr": 3e-4}, {"params": head.parameters(), "lr": 1e-2}]
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, [lambda epoch: float(epoch >= 1), lambda epoch: 0.7**epoch]
    )
    model, data = nn.Sequential(backbone, head), TensorDataset(x, fine % 3)
    return guarded(model, optimizer, classify, data, after_epoch=scheduler.step, **options)
