"""Models that DDP or FSDP2 find hard. Each function also runs alone, with a doubled batch."""

import sys
from dataclasses import asdict
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from harness.numerics.muon import Muon
from tests import helpers
from tests.distributed.launching import RANK, on_rank, report, values_of
from tests.distributed.scenarios import in_a_layer, plain_model
from tests.helpers import Blobs, fit, loss_fn


def trained(model, batch_size, loss=loss_fn, more=(), optimizer=None, data=None, **options):
    params = [*model.parameters(), *more]
    optimizer = optimizer or torch.optim.SGD(params, 0.1, momentum=0.9)
    data = data or Blobs(75, spoil={40: helpers.unreadable})
    options = {"run_dir": None, "max_steps": 15, "batch_size": batch_size} | options
    run = fit(loss, data, model, optimizer, **options)
    return asdict(run) | {"weights": values_of([*model.state_dict().values(), *more])}


class Routed(nn.Module):
    """A sample's first value picks its expert, so a rank may use none of one. One is never used."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.head, self.idle = nn.Linear(8, 4), nn.Linear(8, 4)
        self.temperature = nn.Parameter(torch.tensor(1.0))

    def forward(self, inputs):
        hidden = inputs.clone()
        for expert, rows in zip(self.experts, [inputs[:, 0] > 3, inputs[:, 0] < -1], strict=False):
            if rows.any():
                hidden[rows] = expert(inputs[rows])
        return self.head(hidden) * self.temperature


def unused_parameters(size, **options):
    model, offset = Routed(), nn.Parameter(torch.zeros(4))
    optimizer = torch.optim.AdamW([*model.parameters(), offset], 1e-2, weight_decay=1, foreach=True)

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]) + offset, batch[1])

    return trained(model, size, loss, [offset], optimizer, **options)


def accumulation(size, **options):
    return trained(plain_model(), size // 2, accumulate=2, clip="adaptive", **options)


def clipping_by_value_and_an_average(size, **options):
    clip = {"mode": "value", "limit": 0.05}
    return trained(plain_model(), size, clip=clip, average_decay=0.5, **options)


def muon(size, **options):
    model = plain_model()
    kinds = [[p for p in model.parameters() if p.ndim == rank] for rank in (2, 1)]
    groups = [{"params": params, "orthogonal": params[0].ndim == 2} for params in kinds]
    return trained(model, size, optimizer=Muon(groups, 0.01, 0.9, (0.9, 0.98)), **options)


def normed(kind=nn.BatchNorm1d):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), kind(16), nn.Tanh(), nn.Linear(16, 4))


def sync_batchnorm(size, **options):
    data = Blobs(75, spoil={3: helpers.nan_input, 40: helpers.unreadable, 50: helpers.outlier})
    return trained(normed(), size, data=data, sync_batchnorm=True, **options)


def a_sync_batchnorm_layer(size, **options):
    kind = nn.SyncBatchNorm if dist.is_initialized() else nn.BatchNorm1d
    loss = on_rank(1, in_a_layer("backward"), {7})
    return trained(normed(kind), size, loss, **options)


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.declared = nn.Embedding(40, 4, sparse=True)
        self.table, self.linear = nn.Parameter(torch.randn(40, 4)), nn.Linear(8, 4)

    def forward(self, inputs):
        words = (4 * inputs + 10).long().clamp(0, 39)
        bags = self.declared(words) + F.embedding(words, self.table, sparse=True)
        return bags.mean(1) + self.linear(inputs)


def sparse_gradients(size, **options):
    return trained(Bags(), size, **options)


def a_layer_in_two_reentrant_checkpoints(size, **options):
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)])

    def loss(model, batch):
        hidden = model[0](batch[0])
        for _ in range(2):
            hidden = checkpoint(model[1], hidden, use_reentrant=True).tanh()
        return F.cross_entropy(model[2](hidden), batch[1])

    return trained(model, size, loss, **options)


def freezing_and_unfreezing(size, **options):
    model = plain_model()
    model.register_buffer("steps", torch.tensor(0))
    model[0].requires_grad_(False)

    def loss(model, batch):
        model.steps += 1
        model[0].requires_grad_(bool(model.steps > 5))
        model[2].bias.requires_grad_(bool(model.steps < 10))
        return loss_fn(model, batch)

    return trained(model, size, loss, **options)


def a_wrapped_model(size, shard=False):
    model, loss = plain_model(), loss_fn
    if shard:
        for unit in model[0], model:
            fully_shard(unit)
    elif dist.is_initialized():
        model = DistributedDataParallel(model)
        loss = lambda model, batch: loss_fn(model, batch) + 0 * model.module[0].bias.sum()  # noqa: E731
    result = trained(model, size, loss)
    model.zero_grad()
    model(torch.full((1, 8), float(RANK))).sum().backward()  # Its own engine works again.
    return result | {"later": values_of(param.grad for param in model.parameters())}


FOR_BOTH = (
    *(unused_parameters, accumulation, clipping_by_value_and_an_average, muon),
    *(sync_batchnorm, a_sync_batchnorm_layer, a_wrapped_model),
)
MODELS = {
    "ddp": (
        *(*FOR_BOTH, sparse_gradients, a_layer_in_two_reentrant_checkpoints),
        freezing_and_unfreezing,
    ),
    "fsdp": FOR_BOTH,
}


def collectives_of_a_step():
    """In order, with the moments at which the first layer's backward pass begins."""
    names, log, starts = ["all_reduce", "all_to_all_single", "all_gather", "broadcast"], [], []
    originals = {name: getattr(dist, name) for name in names}
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 140000, bias=False), nn.Linear(140000, 8), nn.Linear(8, 4))

    def logged(name, *arguments, **options):
        log.append(name)
        return originals[name](*arguments, **options)

    def loss(model, batch):
        starts.append(len(log))
        hidden = model[0](batch[0])
        hidden.register_hook(lambda grad: log.append("first layer"))
        return F.cross_entropy(model[1:](hidden), batch[1])

    vars(dist).update({name: partial(logged, name) for name in names})
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    trained(model, 8, loss, optimizer=optimizer, data=Blobs(), max_steps=25)
    vars(dist).update(originals)
    return {"steps": [log[starts[step] : starts[step + 1]] for step in range(15, 22)]}


def scenarios(engine):
    for function in MODELS[engine]:
        yield function.__name__, function(8, shard=engine == "fsdp")
    if engine == "ddp":
        yield "collectives", collectives_of_a_step()


if __name__ == "__main__":
    report(scenarios(sys.argv[1]))
