"""The losses in what a user's step function returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from harness.state.found.places import as_number


def losses_in(output: Any) -> dict[str, Tensor | float]:
    """The named losses in what a step returned. A single one is named "loss"."""
    if isinstance(output, tuple | list):
        return losses_in(output[0]) if output else {}
    named = output if isinstance(output, Mapping) else {"loss": output}
    losses: dict[str, Tensor | float] = {}
    for name, value in named.items():
        if isinstance(value, (float, np.floating)):
            losses[str(name)] = float(value)
        elif not (isinstance(value, Tensor) and value.is_floating_point()):
            continue
        elif name == "loss" or value.numel() == 1:
            loss = value.detach()
            losses[str(name)] = loss.float().mean() if loss.ndim else loss
    return losses


def numbers_besides_losses(output: Any) -> dict[str, float]:
    """Those in a tuple after its first entry, or in a dict under other names than losses have."""
    named: dict[Any, Any] = {}
    if isinstance(output, tuple | list):
        for place, value in enumerate(output[1:], 1):
            named |= value if isinstance(value, Mapping) else {f"returned value {place}": value}
    elif isinstance(output, Mapping):
        named = {name: value for name, value in output.items() if "loss" not in str(name).lower()}
    return {str(name): as_number(value) for name, value in named.items()}


def total_of(losses: Mapping[str, float]) -> float:
    """The one named "loss"; else the sum of those with "loss" in their name; else of all."""
    named = [value for name, value in losses.items() if "loss" in name.lower()]
    return losses.get("loss", sum(named or losses.values()))


def is_single_loss(output: Any) -> bool:
    if isinstance(output, tuple | list):
        return sum(bool(losses_in({"term": value})) for value in output) == 1
    return "loss" in losses_in(output)
