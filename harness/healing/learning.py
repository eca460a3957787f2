"""A run that learns little, or at too high a rate, must not pass in silence.

At its end this gathers the evidence for a warning or a failure. A healthy run takes no extra pass.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor, nn

from harness.healing import curves
from harness.healing.detectors import LossDetector
from harness.healing.drift import makes_its_own_targets
from harness.healing.first_weights import first_weights
from harness.healing.incidents import Cause, Unhealable
from harness.healing.mechanisms import of_the_optimizer
from harness.healing.monitor import Monitor
from harness.healing.runner import StepRunner
from harness.healing.scales import LEVEL_STEPS, RECENT_STEPS, TREND_STEPS
from harness.numerics.precision import autocast
from harness.state.registry import Snapshot
from harness.state.snapshots import Snapshots
from harness.step.module import TrainModule
from harness.step.result import StepResult
from harness.step.scoring import evaluating
from harness.step.symptoms import Kind, Symptom
from harness.tasks.recipe import Task
from harness.tensors.sharding import is_sharded, local

# A weight that gains this many initial norms in 50 steps hints at too high an LR. No well-tuned run
# in benchmarks/lr_sweep gains that much.
BRISK_GAIN = 1.5
BRISK_OUTPUT_GAIN = 1.9  # The last layer has to grow more, to become sure of its answers.
# Weights also grow that fast towards an easy optimum, but then stop. They count as settled if they
# end at most this many times larger than they were after their fastest gain.
SETTLED_GROWTH = 1.7
# A gain of this many initial norms in the last 50 steps, while the loss has stalled, also hints at
# too high an LR. No well-tuned run in the sweep gains that much at its end.
WANDERING_GAIN = 0.2
DEAD_SHARE = 0.5  # Of a layer's units. Tuned rates leave a third without a gradient.
DEAD_SAMPLES = 64  # A unit is dead if it is off for this many samples.


def learning_warning(
    runner: StepRunner,
    monitor: Monitor,
    snapshots: Snapshots,
    logged_loss: float | None,
    latest: Sequence[StepResult],
) -> str | None:
    """`logged_loss` is the last that the log has, and `latest` are the last steps."""
    losses = monitor.loss
    if len(losses.losses) < LEVEL_STEPS or not runner.module.can.compare_losses:
        return None
    # A loss that goes negative may be a policy gradient's, which does not measure learning. Without
    # a redo no experiment can check that, so give no warning.
    if not runner.module.can.redo and min(losses.losses) < 0:
        return None
    last = fmean(losses.losses[-LEVEL_STEPS:]) if logged_loss is None else logged_loss
    course = f"the loss went from {losses.start:.3g} in the first step to {last:.3g} at the end"
    warning = _held_back_by_clipping(runner.module, losses, latest, course)
    warning = warning or _never_learned(runner, losses, snapshots, course + _clipping(latest))
    warning = warning or _rate_looks_high(runner, monitor, course)
    return None if warning and runner.module.can.redo and makes_its_own_targets(runner) else warning


def failed_backoff(runner: StepRunner, monitor: Monitor, snapshots: Snapshots) -> Unhealable | None:
    """The failure for a run whose LR was cut, but whose model still ends with a constant output.

    None if its loss was ever far below that of random weights. The harm may be older than any state
    that a rollback could reach, or have a cause that no LR cures, such as too much weight decay.
    """
    can, step = runner.module.can, runner.state.step
    is_suspect = runner.log.count(Cause.DIVERGENCE) and monitor.sizes.has_collapsed()
    if not (is_suspect and can.replay and can.compare_losses):
        return None
    best = min(monitor.loss.best, monitor.level)
    at_random = _untrained_loss(runner, snapshots, shuffled=True)
    if not math.isfinite(at_random) or _is_far_below(best, at_random):
        return None
    lr = runner.module.settings.peak_lr * runner.overrides.lr_scale(step - 1)
    reason = (
        f"The run diverged, and a lower LR has not brought it back: its best loss is {best:.3g}, "
        f"and random weights give {at_random:.3g}."
    )
    known = (
        text for each in runner.log.incidents for text in each["evidence"].get("mechanisms", ())
    )
    advice = next(known, f"The harm may be older than the rollback. Start again below lr={lr:.3g}.")
    symptom = Symptom(Kind.COLLAPSE, step, "the model ends with a constant output")
    return Unhealable(symptom, reason, in_step=False, cause=Cause.DIVERGENCE, advice=advice)


def _clipping(latest: Sequence[StepResult]) -> str:
    if len(latest) < LEVEL_STEPS or not all(result.clipped for result in latest):
        return ""
    norm = median(result.grad_norm for result in latest)
    return (
        f"; each of the last {len(latest)} steps was clipped, from a gradient norm near {norm:.3g}"
    )


def _held_back_by_clipping(
    module: TrainModule, losses: LossDetector, latest: Sequence[StepResult], course: str
) -> str | None:
    """Only SGD's updates shrink with its gradients. Adam and Muon normalise theirs."""
    lowest = module.task.lowest_loss() if module.task else 0.0
    left = median(losses.losses[-LEVEL_STEPS:]) - lowest
    is_sgd = all(isinstance(each, torch.optim.SGD) for each in module.optimizers)
    if not (is_sgd and _clipping(latest) and left > (losses.start - lowest) / 2):
        return None
    return (
        f"The model has learned little: {course}{_clipping(latest)}. That shrinks every update of "
        "SGD. Compare a run with a higher limit, or without clipping."
    )


def _never_learned(
    runner: StepRunner, losses: LossDetector, snapshots: Snapshots, course: str
) -> str | None:
    module, step = runner.module, runner.state.step
    learned = curves.has_fallen(losses.start, median(losses.losses[-LEVEL_STEPS:]))
    signs, dead = [], None
    if task := module.task:
        # A finished run must not fail over its evidence.
        with suppress(Exception), evaluating(task.model), autocast(module.device, module.precision):
            parts = runner.source.load(step - 1, runner.layout(step - 1)).parts
            batch = task.to_device(parts[0], module.device)
            signs = task.signs_of_collapse(batch)
            dead = None if learned and not signs else _dead_share(module, task, batch)
    learned = learned or _beats_untrained_weights(runner, losses, snapshots)
    if learned and not signs:
        return None
    facts = [course, *signs]
    if dead is not None:
        facts.append(f"{dead:.0%} of ReLU units are dead")
    earlier = snapshots.at_or_before(step - 1)
    if earlier and (size := _update_size(module, earlier)) is not None:
        facts.append(f"an update moves the weights by {size:.1e} of their size")
    causes = " ".join(of_the_optimizer(module, runner.overrides.lr_scale(step - 1)))
    advice = causes or "Check the LR, the labels and the length of the run."
    return f"The model has learned little or nothing: {'; '.join(facts)}. {advice}"


def _beats_untrained_weights(
    runner: StepRunner, losses: LossDetector, snapshots: Snapshots
) -> bool:
    """Whether the trained weights clearly beat untrained ones on the last step's batch.

    The loss curve alone can mislead: a model may start out good, and KL annealing raises the loss
    over time.
    """
    if not runner.module.can.replay:
        return False
    untrained = partial(_untrained_loss, runner, snapshots)
    trained = max(losses.losses[-1], median(losses.losses[-LEVEL_STEPS:]))
    if not runner.module.task and curves.has_fallen(untrained(shuffled=False), trained):
        return True
    return _is_far_below(trained, untrained(shuffled=True))


def _is_far_below(loss: float, other: float) -> bool:
    return loss < other - curves.FAR_BETTER * abs(other)


def _untrained_loss(runner: StepRunner, snapshots: Snapshots, shuffled: bool) -> float:
    with runner.state.preserved(), first_weights(runner.module, snapshots, shuffled):
        runner.state.step -= 1
        return runner.probe().loss


def _rate_looks_high(runner: StepRunner, monitor: Monitor, course: str) -> str | None:
    """A rate that is a few times too high does no damage that a short trial could show."""
    module, losses, sizes = runner.module, monitor.loss, monitor.sizes
    # A single layer has nothing that a high rate could break.
    if len(module.stats.layers) < 2 or not module.can.lower_lr:
        return None
    level, facts = median(losses.losses[-LEVEL_STEPS:]), []
    lowest = module.task.lowest_loss() if module.task else 0.0
    unsolved = abs(level - lowest) > curves.MARGIN * abs(losses.start - lowest)
    gain, step, index, norm = sizes.fastest
    matrices = [name for name, weight in module.stats.weights.items() if weight.ndim > 1]
    cleared = any(alarm.get("rate_is_cleared") for alarm in runner.log.false_alarms)
    is_output = sizes.names[index] == matrices[-1]
    is_edited = any("edit" in alarm for alarm in runner.log.false_alarms)
    is_explained = is_edited or (is_output and cleared)
    if gain > (BRISK_OUTPUT_GAIN if is_output else BRISK_GAIN) and not is_explained:
        final = sizes.history[max(sizes.history)][index]
        near_misses = [alarm["note"] for alarm in runner.log.false_alarms if alarm.get("note")]
        if unsolved or final > SETTLED_GROWTH * norm or near_misses:
            facts.append(
                f"{sizes.names[index]} gained {gain:.2g} times its initial norm in the steps "
                f"before {step}, and grew {final / sizes.initial[index]:.2g}-fold in all"
            )
            facts += near_misses[-1:]
    # Updates that no longer lower the loss are noise, which makes the weights wander outwards.
    gain, index = sizes.latest_gain()
    is_stuck = unsolved and curves.is_stalled(dict(enumerate(losses.losses)))
    has_settled = runner.state.step >= 2 * RECENT_STEPS  # Until then, all weights grow.
    if not facts and is_stuck and has_settled and gain > WANDERING_GAIN:
        facts.append(
            f"the loss has stopped falling, while {sizes.names[index]} gained {gain:.2g} times its "
            f"initial norm in the last {TREND_STEPS} steps"
        )
    if unsolved and (dead := _dead_layer(runner)):
        facts.append(dead)
    if not facts:
        return None
    lr = module.settings.peak_lr * runner.overrides.lr_scale(runner.state.step - 1)
    return (
        f"The LR of {lr:.3g} may be too high: {'; '.join([*facts, course])}. "
        f"Compare a run at lr={lr / 3:.3g}."
    )


def _dead_layer(runner: StepRunner) -> str | None:
    """Describe the layer with the most dead units, if at least `DEAD_SHARE` of them are dead.

    The last step's gradients give the candidates for free. Only if there are any do extra forward
    passes over recent batches confirm them.
    """
    module, step, kinds = runner.module, runner.state.step, (nn.Linear, nn.Conv1d, nn.Conv2d)
    layers = {name: m for name, m in module.model.named_modules() if isinstance(m, kinds)}
    whole = {name: m.weight for name, m in layers.items() if not is_sharded(m.weight)}
    grads = {name: weight.grad for name, weight in whole.items() if weight.is_leaf}
    idle = {name: ~grad.flatten(1).any(1) for name, grad in grads.items() if grad is not None}
    # If all units of a layer are idle, the loss has just not used that layer.
    idle = {name: units for name, units in idle.items() if DEAD_SHARE <= units.float().mean() < 1}
    if not (idle and (task := module.task)):
        return None

    def keep_negative(name: str, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        units = output.movedim(-1 if isinstance(layer, nn.Linear) else 1, 0)
        idle[name] &= units.reshape(len(units), -1).amax(1) <= 0  # So a ReLU turns them off.

    count = min(LEVEL_STEPS, step, math.ceil(DEAD_SAMPLES / runner.source.samples_per_step))
    try:
        with module.state.preserved(), ExitStack() as hooks, torch.no_grad():
            for name in idle:
                hooks.enter_context(
                    layers[name].register_forward_hook(partial(keep_negative, name))
                )
            for earlier in range(step - count, step):
                runner.log.steps_computed += 1
                for part in runner.source.load(earlier, runner.layout(earlier)).parts:
                    with autocast(module.device, module.precision):
                        task.loss(task.to_device(part, module.device))
    except Exception:  # A finished run must not fail over its evidence.
        return None
    share, name = max((float(units.float().mean()), name) for name, units in idle.items())
    return f"{share:.0%} of the units of layer {name} are dead" if share >= DEAD_SHARE else None


def _dead_share(module: TrainModule, task: Task, batch: Any) -> float | None:
    """The share of ReLU units that are zero for every sample of the batch."""
    dead: list[Tensor] = []

    def count(relu: nn.Module, inputs: Any, output: Tensor) -> None:
        if output.ndim > 1 and output.numel():
            units = output.movedim(-1 if output.ndim == 3 else 1, 0)
            dead.append(units.flatten(1).amax(1).cpu() <= 0)

    relus = [layer for layer in task.model.modules() if isinstance(layer, nn.ReLU)]
    with module.state.preserved(), ExitStack() as hooks:  # A loss may have side effects.
        for relu in relus:
            hooks.enter_context(relu.register_forward_hook(count))
        task.loss(batch)
    return float(torch.cat(dead).float().mean()) if dead else None


def _update_size(module: TrainModule, earlier: Snapshot) -> float | None:
    old = {name: local(weight) for name, weight in earlier["model"]["weights"].items()}
    weights = module.stats.weights.items()
    now = {name: local(w).detach().cpu().float() for name, w in weights if name in old}
    if not now:
        return None
    moved = torch.stack([(w - old[name]).norm() for name, w in now.items()]).norm()
    size = torch.stack([w.norm() for w in now.values()]).norm()
    return float(moved / size) / (module.state.step - earlier["step"])
