"""Compare the weights of two states, to tell what changed them outside the optimizer."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from harness.healing.detectors import SPIKE_SHARE, natural_norm
from harness.healing.runner import StepRunner
from harness.healing.scales import FAR, LEVEL_STEPS, ROUNDING
from harness.state.found.program import Saved
from harness.state.registry import Snapshot
from harness.step.stats import ModelStats, read
from harness.tensors.sharding import local


def drifting_layers(names: Iterable[str], before: Snapshot, after: Snapshot) -> dict[str, float]:
    """Each weight that changed between two states, with its norm's ratio, the largest first."""
    old, new = _weights_in(before), _weights_in(after)
    ratios = {
        name: float(new[name].double().norm() / old[name].double().norm())
        for name in names
        if name in old and name in new and not torch.equal(old[name], new[name])
    }
    return dict(sorted(ratios.items(), key=lambda item: -item[1]))


def _weights_in(state: Snapshot) -> dict[str, torch.Tensor]:
    """With the frozen ones that have changed, which the model's own part lacks."""
    kept = state["found"].tensors if isinstance(state["found"], Saved) else {}
    frozen = {slot.found.path: value for slot, value in kept.items() if slot.is_own}
    return frozen | {name: local(weight) for name, weight in state["model"]["weights"].items()}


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
            losses += [runner.compute(layout, frozen).loss for _ in range(LEVEL_STEPS)]
        written = drifting_layers(module.stats.weights, before, state.snapshot())
        module.reject()
    return written if losses[-1] - losses[0] > SPIKE_SHARE * abs(losses[0]) else {}


def makes_its_own_targets(runner: StepRunner) -> bool:
    """Whether the loss depends on a copy of the weights, such as a target network or a teacher.

    Two branches then have different targets, so the lower loss need not be the better model.
    """
    state, tensors = runner.state, runner.module.program.tensors
    if not tensors.first_values_of_followers():
        return False
    with runner.experiment():
        state.step = min(state.step, runner.source.num_steps - 1)
        loss = runner.probe().loss
        tensors.write(tensors.first_values_of_followers())
        return not math.isclose(runner.probe().loss, loss, rel_tol=ROUNDING)


def is_blown_up(weights: Mapping[str, torch.Tensor], replayed: Snapshot) -> bool:
    """Whether any weight is far larger than it is in a replay of the same steps."""
    clean = replayed["model"]["weights"]
    return any(
        weight.detach().norm() > FAR * max(float(clean[name].norm()), natural_norm(weight))
        for name, weight in weights.items()
        if name in clean
    )


def describe_drift(ratios: dict[str, float], when: str = "with the LR at zero") -> str:
    growth = ", ".join(f"{name} x{ratio:.3g}" for name, ratio in list(ratios.items())[:4])
    return (
        f"Weights change outside the optimizer step: {when} their norms still moved "
        f"({growth}). No LR can cure that. Look for in-place writes to .data, or under no_grad."
    )


class GrowthBetweenSteps:
    """Where steps cannot be replayed, no trial at an LR of zero can show who moves the weights."""

    def __init__(self, stats: ModelStats) -> None:
        self.stats = stats
        self._growth = torch.ones(len(stats.weights))
        self.after_a_step()

    def after_a_step(self) -> None:
        self._left_at = self._norms()

    def before_a_step(self) -> None:
        now = self._norms()
        if len(now) == len(self._left_at) == len(self._growth):  # The loop may add weights.
            self._growth *= (now / self._left_at).nan_to_num(1, 1)

    def layers(self) -> dict[str, float]:
        """Those that have grown far while no step was running, the fastest first."""
        pairs = zip(self.stats.weights, self._growth.tolist(), strict=False)
        return dict(sorted((pair for pair in pairs if pair[1] > FAR), key=lambda pair: -pair[1]))

    def _norms(self) -> torch.Tensor:
        return torch.tensor(read({"norms": self.stats.weight_norms()})["norms"])
