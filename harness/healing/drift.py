"""Compare the weights of two states, to tell what changed them outside the optimizer."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from harness.healing.detectors import BLOWN_UP, natural_norm
from harness.healing.runner import StepRunner
from harness.sharding import local
from harness.state.registry import Snapshot

REPEATS = 20  # Of one batch, at an LR of zero.
WORSE = 0.5  # The share by which its loss then has to rise.


def drifting_layers(names: Iterable[str], before: Snapshot, after: Snapshot) -> dict[str, float]:
    """Each weight that changed between two states, with its norm's ratio, the largest first."""
    old, new = ({n: local(w) for n, w in s["model"]["weights"].items()} for s in (before, after))
    ratios = {
        name: float(new[name].double().norm() / old[name].double().norm())
        for name in names
        if name in old and not torch.equal(old[name], new[name])
    }
    return dict(sorted(ratios.items(), key=lambda item: -item[1]))


def harmful_writes(runner: StepRunner) -> dict[str, float]:
    """The weights that the step itself writes to, if that alone makes its loss worse.

    A lower LR slows some such writes, and so looks like a cure. A momentum teacher's do no harm.
    """
    module, state, losses = runner.module, runner.state, []
    with state.preserved() as before:
        state.step = min(state.step, runner.source.num_steps - 1)
        layout, frozen = runner.layout(state.step), replace(runner.conditions(), lr_scale=0.0)
        losses.append(runner.compute(layout, frozen).loss)
        if drifting_layers(module.stats.weights, before, state.snapshot()):
            losses += [runner.compute(layout, frozen).loss for _ in range(REPEATS)]
        written = drifting_layers(module.stats.weights, before, state.snapshot())
        module.reject()
    return written if losses[-1] - losses[0] > WORSE * abs(losses[0]) else {}


def is_blown_up(weights: Mapping[str, torch.Tensor], replayed: Snapshot) -> bool:
    """Whether any weight is far larger than it is in a replay of the same steps."""
    clean = replayed["model"]["weights"]
    return any(
        weight.detach().norm() > BLOWN_UP * max(float(clean[name].norm()), natural_norm(weight))
        for name, weight in weights.items()
        if name in clean
    )


def describe_drift(ratios: dict[str, float]) -> str:
    growth = ", ".join(f"{name} x{ratio:.3g}" for name, ratio in list(ratios.items())[:4])
    return (
        "Weights change outside the optimizer step: with the LR at zero their norms still moved "
        f"({growth}). No LR can cure that. Look for in-place writes to .data, or under no_grad."
    )
