"""Apply FSDP2 to a model that was built whole, and hand its optimizer the shards."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import Shard
from torch.optim import Optimizer

from harness.distributed import DistContext
from harness.errors import InputError
from harness.state.parts import all_parameters
from harness.tensors.sharding import is_sharded, split_like

CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.Sequential
# Shares of the model. A larger block is split further, and a smaller is not worth a collective.
LARGEST_BLOCK = 0.5
SMALLEST_BLOCK = 0.002


def shard(model: nn.Module, optimizer: Optimizer, dist: DistContext) -> None:
    if not hasattr(FSDPModule, "reset_iter_state"):
        raise InputError(f"Sharding needs a newer torch than {torch.__version__}. Install 2.16.")
    if not dist.reaches_the_device:
        raise InputError("Sharding needs several processes, on CPUs or on GPUs with NCCL.")
    params = all_parameters(model, [optimizer])
    if any(map(is_sharded, params)):
        _require_plain_sharding(model, dist)
    else:
        with dist.committed():  # Ranks may have seeded differently, so all shard rank 0's weights.
            dist.broadcast(0, params)
        _split(model, optimizer, dist)
    whole = [param for param in all_parameters(model, [optimizer]) if not is_sharded(param)]
    nn.ParameterList(whole).to(dist.device)
    dist.barrier()
    dist.broadcast(0, [*whole, *model.buffers()])


def blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost members of the model's lists and sequences: those are called as a whole.

    A block that shares a weight with another part stays with the root, which spans both.
    """
    uses = Counter(param for _, param in model.named_parameters(remove_duplicate=False))
    total = _size(model)

    def within(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            inner = list(within(child))
            own = Counter(param for _, param in child.named_parameters(remove_duplicate=False))
            fits = isinstance(parent, CONTAINERS) and not isinstance(child, CONTAINERS[:2])
            fits &= type(child).forward is not nn.Module.forward
            fits &= all(uses[param] == count for param, count in own.items())
            if not fits or (inner and _size(child) > LARGEST_BLOCK * total):
                yield from inner
            elif _size(child) > SMALLEST_BLOCK * total:
                yield child

    return list(within(model))


def _size(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


def _split(model: nn.Module, optimizer: Optimizer, dist: DistContext) -> None:
    mesh = DeviceMesh.from_group(dist.tensors, dist.device.type)
    before: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
    scalars: Any = {param for param in model.parameters() if not param.ndim}  # They have no rows.
    for param in model.parameters():
        param.data, param.grad = param.data.contiguous(), None
    for unit in (*blocks(model), model):
        fully_shard(unit, mesh=mesh, ignored_params=scalars)
    after = dict(model.named_parameters())
    for group in optimizer.param_groups:
        for place, old in enumerate(group["params"]):
            if old in before and (new := after[before[old]]) is not old:
                group["params"][place] = new
                if state := optimizer.state.pop(old, None):
                    optimizer.state[new] = {k: split_like(new, value) for k, value in state.items()}


def _require_plain_sharding(model: nn.Module, dist: DistContext) -> None:
    sharded: list[Any] = list(filter(is_sharded, model.parameters()))
    by_rows = all(p.placements == (Shard(0),) for p in sharded)
    everywhere = all(p.device_mesh.size() == dist.world_size for p in sharded)
    on_device = all(p.device.type == dist.device.type for p in sharded)
    if not (isinstance(model, FSDPModule) and by_rows and everywhere and on_device):
        raise InputError(
            "A sharded model needs fully_shard on its root too, over all processes in one "
            "dimension, and without offloading. Or pass it whole, with shard=True."
        )
