"""How a run went wrong, where its numbers show that, and the usual cure."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from statistics import median
from typing import Any

import torch
from torch import Tensor

from harness.healing.detectors import FAR_GROWTH
from harness.healing.runner import StepRunner
from harness.numerics.compiling import uncompiled
from harness.state.registry import Snapshot
from harness.step.module import TrainModule
from harness.step.result import StepResult
from harness.tensors.sharding import local
from harness.tracing.finding import Finding, conclude
from harness.tracing.logits import LogitMeter
from harness.tracing.tracer import Tracer

LARGE_ATTENTION_LOGIT = 50.0  # Its softmax is one-hot, and passes no gradient.
LARGE_OUTPUT_MEAN = 10.0
# Steady gradients give Adam's update an RMS of at most 1, in units of the LR.
LARGE_UPDATE = 1.5


def mechanisms(runner: StepRunner, sick: Snapshot, healthy: Snapshot | None) -> list[str]:
    """Sentences about what is wrong in the state `sick`. The run's own state stays as it is.

    With a `healthy` one to compare with, all ranks call this together.
    """
    state, before = runner.state, LogitMeter()
    with state.preserved():
        if healthy:
            state.restore(healthy)
            before = _logits(runner)
            runner.dist.barrier()  # Another rank may still need this one's shards of that state.
        state.restore(sick)
        found = list(of_the_optimizer(runner.module, runner.conditions().lr_scale))
        conditions = runner.conditions()
        is_at_the_floor = conditions.loss_scale <= runner.module.loss_scale.floor
        if conditions.precision == "fp16" and is_at_the_floor:
            found.append(
                "The loss scale is at its floor, so small gradients round to zero. Train in bf16."
            )
        now = _logits(runner)
        if healthy:
            runner.dist.barrier()
    if now.attention > max(LARGE_ATTENTION_LOGIT, FAR_GROWTH * before.attention):
        found.append(
            f"Attention logits have grown to {now.attention:.3g}. Normalise queries and keys."
        )
    if now.output_mean > max(LARGE_OUTPUT_MEAN, FAR_GROWTH * before.output_mean, now.output_spread):
        found.append(
            f"The output logits have drifted together, by {now.output_mean:.3g}. Add a z-loss."
        )
    return found


def of_the_optimizer(module: TrainModule, lr_scale: float) -> Iterator[str]:
    names = {weight: name for name, weight in module.stats.weights.items()}
    updates, swamped, decay = {}, [], 0.0
    lrs = module.settings.base_lrs
    groups = [(each, group) for each in module.optimizers for group in each.param_groups]
    for (optimizer, group), lr in zip(groups, lrs, strict=False):
        coupled = isinstance(optimizer, torch.optim.SGD)
        if coupled or group.get("decoupled_weight_decay"):
            decay = max(decay, lr * lr_scale * group.get("weight_decay", 0))
        for weight in group["params"]:
            if moments := _adam_moments(optimizer.state.get(weight, {}), group):
                mean, root = moments
                rms = (mean / (root + group["eps"])).square().mean().sqrt()
                updates[float(rms.nan_to_num(0)), names.get(weight, "a weight")] = group["betas"][1]
                if (typical := float(root.mean())) > 0:
                    swamped.append((typical / max(group["eps"], 1e-300), group["eps"]))
    if decay >= 2:
        yield (
            f"Weight decay times the LR is {decay:.3g}. Above 2, each update flips the weights "
            "and makes them larger. Lower weight_decay."
        )
    if updates and (largest := max(updates))[0] > LARGE_UPDATE:
        yield (
            f"The gradients of {largest[1]} are far above Adam's second moment, so its update is "
            f"{largest[0]:.2g} times the LR. Lower beta2 from {updates[largest]:g}."
        )
    if swamped and (ratio := median(ratio for ratio, _ in swamped)) < 1:
        yield (
            f"Adam's eps of {swamped[0][1]:g} swamps the gradients, which are {ratio:.2g} of it. "
            "Lower eps."
        )


def trace_update(runner: StepRunner, before: Snapshot) -> Finding | None:
    """The operation of the optimizer that turns this state non-finite, if one does."""
    module, state, tracer = runner.module, runner.state, Tracer(runner.module.model)
    with state.preserved(), suppress(Exception):
        state.restore(before)
        # A shard's gradient needs the passes of all ranks.
        result = _joint_gradients(runner) if module.sync.is_sharded else None
        with tracer.watching():
            if (result := result or runner.compute()).symptom:
                module.reject()
            else:
                module.commit(result, runner.conditions())
                for tensor in state.checked_tensors():
                    tracer.reaches(tensor)
    finding = conclude(tracer)
    if not (finding and finding.phase == "update"):
        return None
    groups = [group for optimizer in module.optimizers for group in optimizer.param_groups]
    for eps, weight in ((g.get("eps"), weight) for g in groups for weight in g["params"]):
        dtype = str(weight.dtype).removeprefix("torch.")
        if isinstance(eps, int | float) and torch.tensor(eps, dtype=weight.dtype) == 0:
            zero = f"eps={eps:g} is 0 in {dtype}" if eps else "eps is 0"
            cause = f"The optimizer's {zero}, so its update divides by zero."
            fix = "Raise eps to 1e-4, or keep fp32 weights and get the speed from precision=fp16."
            fix = fix if eps else "Give eps a small positive value, such as 1e-8."
            return replace(finding, pattern="eps_is_zero", cause=cause, fix=fix)
    cause = "The loss and the gradients are finite, and this arithmetic of the optimizer is not."
    fix = "Keep fp32 weights, clip the gradients, and check eps, betas and weight_decay."
    return replace(finding, pattern="bad_update", cause=cause, fix=fix)


def _joint_gradients(runner: StepRunner) -> StepResult:
    results = runner.dist.all_gather(runner.compute(conditions=runner.conditions(together=True)))
    symptom = next((each.symptom for each in results if each.symptom), None)
    merged = symptom or runner.module.sync.merge(results)
    return merged if isinstance(merged, StepResult) else StepResult(runner.state.step, merged)


def _logits(runner: StepRunner) -> LogitMeter:
    """Measure them on the next batch, or on the last if a user's loop has given no next one."""
    meter = LogitMeter()
    with runner.experiment(), suppress(Exception):  # It may raise, after the meter has seen enough.
        runner.state.step = min(runner.state.step, runner.source.num_steps - 1)
        run = runner.bare_passes(runner.layout(runner.state.step))
        with uncompiled(), meter:
            run(lambda part: None)
    return meter


def _adam_moments(state: dict[str, Any], group: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """The first moment and the root of the second, corrected for their bias."""
    if not ({"exp_avg", "exp_avg_sq", "step"} <= state.keys() and {"betas", "eps"} <= group.keys()):
        return None
    first, second = (1 - float(beta) ** max(float(state["step"]), 1) for beta in group["betas"][:2])
    mean, square = local(state["exp_avg"]).float(), local(state["exp_avg_sq"]).float()
    return (mean / first, (square / second).sqrt()) if mean.shape == square.shape else None
