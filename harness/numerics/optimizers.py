"""The optimizers that `optim.name` chooses between, and which layers they train at what rate."""

import re
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from harness.config import OptimConfig
from harness.errors import InputError
from harness.numerics.muon import Muon

# Before a BatchNorm, the weights' scale has no effect, and pretrained ones have grown large. Those
# of a transformer or a ConvNeXt are small, and the same LR would erase them.
BACKBONE_LR_FACTORS = {"with BatchNorm": 0.5, "without": 0.1}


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
    factors = _backbone_lr_factors(config, model)
    groups: dict[tuple[bool, bool, bool, float], dict[str, Any]] = {}
    for param in sorted(model.parameters(), key=lambda param: param not in head):
        in_head, matrix = param in head, param.ndim > 1
        hidden = matrix and not in_head and param not in embeddings
        lr = config.lr * (1 if in_head else factors[param])
        options = {
            "params": [],
            "lr": lr,
            "weight_decay": config.weight_decay * matrix,
        } | ({"orthogonal": hidden} if config.name == "muon" else {})
        groups.setdefault((in_head, matrix, hidden, lr), options)["params"].append(param)
    listed = list(groups.values())
    if config.name == "muon":
        return Muon(listed, config.lr, config.momentum, config.betas)
    if config.name == "adamw":
        return torch.optim.AdamW(listed, config.lr, config.betas, fused=True)
    nesterov = config.momentum > 0
    return torch.optim.SGD(listed, config.lr, config.momentum, nesterov=nesterov, foreach=True)


def _backbone_lr_factors(config: OptimConfig, model: nn.Module) -> dict[nn.Parameter, float]:
    """A block is a numbered module, such as `layer2.1` or `blocks.7`.

    What comes before the first block counts as one more. Other layers join the block before them.
    """
    top = config.backbone_lr_factor
    if top is None:
        has_batch_norm = any(hasattr(module, "running_mean") for module in model.modules())
        top = BACKBONE_LR_FACTORS["with BatchNorm" if has_batch_norm else "without"]
    blocks: set[str] = set()
    depths = {}
    for name, param in model.named_parameters():
        if block := re.match(r"(.*?\.)??\d+\.", name):
            blocks.add(block[0])
        depths[param] = len(blocks)
    return {param: top * config.layer_decay ** (len(blocks) - n) for param, n in depths.items()}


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
