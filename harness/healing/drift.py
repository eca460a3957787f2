"""Weights that move while the LR is zero are being changed outside the optimizer."""

from collections.abc import Iterable

import torch

from harness.state.registry import Snapshot


def drifting_layers(names: Iterable[str], before: Snapshot, after: Snapshot) -> dict[str, float]:
    """Each weight that changed between two states, with its norm's ratio, the largest first."""
    old, new = before["model"]["weights"], after["model"]["weights"]
    ratios = {
        name: float(new[name].double().norm() / old[name].double().norm())
        for name in names
        if name in old and not torch.equal(old[name], new[name])
    }
    return dict(sorted(ratios.items(), key=lambda item: -item[1]))


def describe_drift(ratios: dict[str, float]) -> str:
    growth = ", ".join(f"{name} x{ratio:.3g}" for name, ratio in list(ratios.items())[:4])
    return (
        "Weights change outside the optimizer step: with the LR at zero their norms still moved "
        f"({growth}). No LR can cure that. Look for in-place writes to .data, or under no_grad."
    )
