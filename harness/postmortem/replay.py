"""Run a bundle's failing step again, without the data set."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.devices.choice import choose_device
from harness.errors import InputError, describe
from harness.healing.incidents import Cause
from harness.numerics.kernels import KernelLog
from harness.postmortem.bundle import HAS_LOSS_FN, Bundle, source_hashes
from harness.state.generators import RandomState
from harness.state.parts import ModelState
from harness.state.registry import Snapshot
from harness.step.module import Conditions, OnPart
from harness.step.passes import Pass, run_passes
from harness.step.scoring import evaluating
from harness.step.symptoms import Kind, overflowing_gradient
from harness.tasks.recipe import FunctionTask, Task
from harness.tensors import nest
from harness.tracing.explain import trace_passes
from harness.tracing.finding import Finding, conclude

LOSS_TOLERANCE = 0.02  # Another device rounds differently.


@dataclass
class Replay:
    reproduced: bool
    expected: str  # The symptom that the run had.
    observed: str
    finding: Finding | None
    changed_code: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [
            f"Note: the code of {name} has changed since the run." for name in self.changed_code
        ]
        if self.reproduced:
            lines.append(f"Reproduced: {self.observed}")
        else:
            lines.append(f"Not reproduced: the run had {self.expected}; this gave {self.observed}.")
        return "\n".join([*lines, str(self.finding)] if self.finding else lines)


def replay(
    folder: str | Path,
    model: nn.Module,
    loss_fn: Callable[[nn.Module, Any], Tensor],
    *,
    device: str = "cpu",
    debug: bool = False,
) -> Replay:
    """Replay the post-mortem of `fit` or `Guard`. `model` receives the bundle's weights.

    With `debug`, a debugger opens at the first bad operation.
    """
    return replay_task(Bundle.open(Path(folder)), FunctionTask(model, loss_fn), device, debug)


def replay_task(bundle: Bundle, task: Task, device_name: str, debug: bool) -> Replay:
    if (entry := bundle.manifest["entry"]) not in ("train", *HAS_LOSS_FN):
        raise InputError(
            f"{bundle.folder} comes from harness.{entry}, whose steps only their own program can "
            f"take. Use: harness run --replay {bundle.folder} SCRIPT"
        )
    device = choose_device(device_name)
    # A run that insisted on a GPU's own kernels can still be replayed without a GPU.
    with KernelLog(reference_only=device.type != "cuda").active():
        return _replay(bundle, task, device, debug)


def _replay(bundle: Bundle, task: Task, device: torch.device, debug: bool) -> Replay:
    manifest, state = bundle.manifest, bundle.state()
    conditions = Conditions(**manifest["conditions"])
    model, trains = task.model.to(device), manifest["kind"] != Kind.EVALUATION
    for name, module in model.named_modules():
        module.training = name not in manifest["eval_modules"]
    for name, param in model.named_parameters():
        param.requires_grad_(name not in manifest["frozen"])

    def reset() -> None:
        model.zero_grad()
        try:
            ModelState(model).load_state_dict(state["model"])
        except RuntimeError as error:
            detail = " ".join(str(error).split())[:300]
            raise InputError(f"The model is not the one in {bundle.folder}. {detail}") from None
        if "loop" in state:  # A guard does not seed the generators, so it stores their states.
            RandomState(device).load_state_dict(state["loop"]["random"])

    def prepare() -> Callable[[OnPart], list[Pass]]:
        batch = bundle.batch()
        reset()
        return partial(run_passes, task, batch, device, conditions, trains=trains)

    run = prepare()
    with nullcontext() if trains else evaluating(model):
        try:
            loss = float(sum(one.loss for one in run(lambda part: None)))
            observed, same = _observe(model, state, loss, manifest)
        except Exception as error:
            observed, same = describe(error), type(error).__name__ == manifest["error_type"]
        tracer = trace_passes(model, prepare, manifest["batch"])
        finding = conclude(tracer)
        if tracer.culprit and not same and manifest["kind"] == Kind.GRADIENT:
            same = not observed.startswith("loss")
            observed = "a non-finite gradient outside the model" if same else observed
        if debug and finding:
            trace_passes(model, prepare, manifest["batch"], tracer.stop_number)
    if manifest["finding"] and (manifest["advice"] or manifest["cause"] == Cause.BAD_UPDATE):
        # Keep the run's own finding, which depends on earlier steps that the bundle does not hold.
        finding = Finding(**manifest["finding"])
    now, then = source_hashes(model, task), manifest["sources"] or {}
    # A script is `__main__` when it runs and has its own name when it is imported.
    changed = [name for name, checksum in then.items() if checksum not in now.values()]
    return Replay(same, manifest["symptom"], observed, finding, changed)


def _observe(
    model: nn.Module, state: Snapshot, loss: float, manifest: dict[str, Any]
) -> tuple[str, bool]:
    """What a replay that did not raise showed, and whether that is the run's symptom."""
    kind = Kind(manifest["kind"])
    if not math.isfinite(loss):
        return f"loss {loss}", kind in (Kind.LOSS, Kind.STATE, Kind.EVALUATION)
    if broken := nest.non_finite({name: p.grad for name, p in model.named_parameters()}):
        return f"a non-finite gradient in {broken[0]}", kind in (Kind.GRADIENT, Kind.STATE)
    if largest := overflowing_gradient(model.parameters()):
        return f"gradients of {largest:.2g}, whose norm overflows", kind == Kind.GRADIENT
    # By their norms, as in training, where values too large to square count as well.
    weights = nest.tensors(model.state_dict())
    norms = {name: t.norm() for name, t in weights if t.is_floating_point()}
    others = {name: state.get(name) for name in ("optimizer", "outside_parameters")}
    if kind == Kind.STATE and (broken := nest.non_finite(norms | others)):
        return f"non-finite values in {broken[0]}", True
    # An alarm builds up over many steps, and the bundle holds only the last. So a replay can only
    # show that the stored state gives the same loss.
    if manifest["loss"] is not None:
        same = math.isclose(loss, manifest["loss"], rel_tol=LOSS_TOLERANCE)
        return f"the state that raised the alarm, with a loss of {loss:.4g}", same
    return f"a clean step with loss {loss:.4g}", False
