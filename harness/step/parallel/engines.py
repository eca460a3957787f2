"""Choose how a run's ranks share its model, and prepare the model for that."""

import torch
from torch import nn
from torch.optim import Optimizer

from harness.config import Settings, TrainerConfig
from harness.distributed import DistContext
from harness.state.parts import move_to, optimized_parameters
from harness.step.parallel.ddp import DdpSync
from harness.step.parallel.gradients import GradientSync
from harness.step.stats import ModelStats
from harness.tensors.sharding import is_sharded


def distribute(
    model: nn.Module,
    optimizer: Optimizer,
    device: torch.device,
    config: TrainerConfig,
    dist: DistContext,
) -> None:
    """Put the model on its device: whole, or this rank's shard of it."""
    if any(map(is_sharded, model.parameters())) or (config.shard and dist.world_size > 1):
        from harness.step.parallel.splitting import shard  # FSDP2 is slow to import.

        shard(model, optimizer, dist)
    else:
        move_to(device, model, optimizer)


def choose_engine(
    model: ModelStats, optimizer: Optimizer, config: Settings, dist: DistContext
) -> GradientSync:
    params = optimized_parameters(optimizer)
    if any(map(is_sharded, model.weights.values())):
        from harness.step.parallel.fsdp import FsdpSync

        return FsdpSync(model, dist, params, config, optimizer)
    return (DdpSync if dist.reaches_the_device else GradientSync)(model, dist, params, config)
