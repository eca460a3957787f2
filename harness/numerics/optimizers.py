"""The optimizers that `optim.name` chooses between, and which layers they train at what rate."""

from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from harness.config import OptimConfig
from harness.errors import InputError
from harness.numerics.muon import Muon


def find_heads(model: nn.Module, num_outputs: int) -> list[str]:
    """The name of the last layer that has this many outputs, or else of the very last layer.

    A model with several such layers side by side gives their number as `parallel_heads`.
    """
    layers = {
        name: len(weight)
        for name, module in model.named_modules()
        if isinstance(weight := getattr(module, "weight", None), nn.Parameter) and weight.ndim > 1
    }
    fitting = [name for name, outputs in layers.items() if outputs == num_outputs]
    return [*(fitting or layers or [""])][-getattr(model, "parallel_heads", 1) :]


def make_optimizer(
    config: OptimConfig, model: nn.Module, num_outputs: int = 0
) -> torch.optim.Optimizer:
    """The head's group comes first, so the LR that a run reports is `config.lr`."""
    heads = map(model.get_submodule, find_heads(model, num_outputs))
    head = {param for layer in heads for param in layer.parameters()}
    _freeze(model, config.freeze, head)
    embeddings = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    groups: dict[tuple[bool, bool, bool], dict[str, Any]] = {}
    for param in sorted(model.parameters(), key=lambda param: param not in head):
        in_head, matrix = param in head, param.ndim > 1
        hidden = matrix and not in_head and param not in embeddings
        options = {
            "params": [],
            "lr": config.lr * (1 if in_head else config.backbone_lr_factor),
            "weight_decay": config.weight_decay * matrix,
        } | ({"orthogonal": hidden} if config.name == "muon" else {})
        groups.setdefault((in_head, matrix, hidden), options)["params"].append(param)
    listed = list(groups.values())
    if config.name == "muon":
        return Muon(listed, config.lr, config.momentum, config.betas)
    if config.name == "adamw":
        return torch.optim.AdamW(listed, config.lr, config.betas, fused=True)
    nesterov = config.momentum > 0
    return torch.optim.SGD(listed, config.lr, config.momentum, nesterov=nesterov, foreach=True)


def _freeze(model: nn.Module, patterns: list[str], head: set[nn.Parameter]) -> None:
    for pattern in patterns:
        chosen = [
            param
            for name, param in model.named_parameters()
            if fnmatchcase(f".{name}.", f"*.{pattern}.*")
            or (pattern == "backbone" and param not in head)
        ]
        if not chosen:
            layers = [name for name, _ in model.named_modules() if name and name.count(".") < 2]
            raise InputError(
                f"optim.freeze: no layer is named {pattern}. Try {', '.join(layers[:12])}."
            )
        for param in chosen:
            param.requires_grad_(False)
    if not any(param.requires_grad for param in model.parameters()):
        raise InputError("No parameter is left to train. Check optim.freeze.")
    for module in model.modules() if patterns else ():
        own = list(module.parameters(recurse=False))
        frozen = not any(p.requires_grad for p in own) if own else "backbone" in patterns
        if frozen and hasattr(module, "running_mean"):
            module.eval()  # A frozen norm keeps its statistics too.
