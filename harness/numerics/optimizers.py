"""The optimizers that `optim.name` chooses between."""

import torch
from torch import nn

from harness.config import OptimConfig


def make_optimizer(config: OptimConfig, model: nn.Module) -> torch.optim.Optimizer:
    params = list(model.parameters())
    groups = [
        {"params": [p for p in params if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in params if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if config.name == "adamw":
        return torch.optim.AdamW(groups, config.lr, config.betas, fused=True)
    return torch.optim.SGD(groups, config.lr, config.momentum, nesterov=config.momentum > 0)
