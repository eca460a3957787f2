"""Take a bundle's step in a user's loop, as its code is now, and say whether the fault is there."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from harness.data.samples import Layout
from harness.errors import InputError
from harness.loops.recorded_settings import LR_KEYS
from harness.loops.recorded_source import Window
from harness.postmortem.bundle import Bundle
from harness.process.shadowing import shadowed
from harness.state.registry import Snapshot
from harness.state.stash import arrays_in
from harness.step.symptoms import FAULTS, Kind
from harness.tensors import nest
from harness.tracing.explain import trace_passes
from harness.tracing.finding import conclude

if TYPE_CHECKING:
    from harness.loops.driver import Driver

BUILT_UP = (
    "The fault built up over earlier steps, and the stored weights have it already. So only a new "
    "run can show whether an edit prevents it."
)


class Outcome(NamedTuple):
    has_the_fault: bool
    text: str


def replay_in(driver: "Driver", folder: Path, debug: bool) -> Outcome:
    """The loop has just come with a step of its own, which is not taken."""
    bundle = Bundle.open(folder)
    manifest, runner, module = bundle.manifest, driver.run.healer.runner, driver.module
    if Kind(manifest["kind"]) not in FAULTS:
        raise InputError(f"The run stopped on {manifest['symptom']}. {BUILT_UP}")
    module.reject()
    step, stored = module.state.step, bundle.state()
    live = driver.source.load(step, runner.layout(step))
    _batch(bundle, live)  # If it cannot be used, that is said before anything has run.

    def prepare() -> Any:
        _restore(driver, stored, folder)
        return runner.bare_passes([])

    def load(step: int, layout: Layout, upcoming: Any = None) -> Window:
        return _batch(bundle, live)

    with shadowed(driver.source, load=load):
        _restore(driver, stored, folder)
        was_broken = bool(module.state.non_finite())
        result = runner.compute([])
        found = result.symptom.text if result.symptom and result.symptom.is_fault else None
        if not found:
            module.commit(result, runner.conditions())
            found = next((f"non-finite values in {n}" for n in module.state.non_finite()), None)
            module.state.step = step
        module.reject()
        if not found:
            loss = f", with a loss of {result.loss:.4g}" * result.has_loss
            text = f"The fault is gone: step {manifest['step']} is clean{loss}."
            return Outcome(False, f"{text} The run had: {manifest['symptom']}")
        with module.program.hidden():
            tracer = trace_passes(module.model, prepare, manifest["batch"])
        if debug and tracer.culprit:
            trace_passes(module.model, prepare, manifest["batch"], tracer.stop_number)
    lines = [f"The fault is still there: {found}", conclude(tracer)]
    lines += [BUILT_UP] * (was_broken or bool(manifest["advice"]))
    return Outcome(True, "\n".join(map(str, filter(None, lines))))


def _restore(driver: "Driver", stored: Snapshot, folder: Path) -> None:
    """Load the bundle's state, with its LR.

    The optimizer's other hyperparameters stay the script's, since the user's fix may be to them.
    """
    module, recorded = driver.module, driver.recorded
    own = [{k: v for k, v in g.items() if k not in (*LR_KEYS, "params")} for g in recorded.groups]
    for name, part in module.state.parts.items():
        try:
            part.load_state_dict(stored[name])
        except (KeyError, ValueError, RuntimeError) as error:
            if name == "model":  # An edit may have changed the optimizer, or added a layer.
                detail = " ".join(str(error).split())[:300]
                raise InputError(f"The model is not the one in {folder}. {detail}") from None
    with suppress(KeyError):  # The generators come back even if the layers no longer match.
        recorded.random.load_state_dict(stored["loop"]["random"])
    for group, settings in zip(recorded.groups, own, strict=True):
        group.update(settings)
    for weight in module.model.parameters():
        weight.grad = None
    module.program.gaps.keep_only(range(0))
    recorded.records[module.state.step] |= recorded.capture()


def _batch(bundle: Bundle, live: Window) -> Window:
    """A fresh copy of the stored one, on the devices of the batch that the loop has come with."""
    stored, (like, *_) = bundle.batch(), live.parts
    devices = [tensor.device for _, tensor in nest.tensors(like)] or [torch.device("cpu")]
    by_path = {path: tensor.device for path, tensor in nest.tensors(like)}
    parts = []
    for part in stored.parts:
        if bundle.manifest["entry"] in ("run", "protect"):
            part = _arguments(part, like)
        places = iter([by_path.get(path, devices[0]) for path, _ in nest.tensors(part)])
        parts.append(nest.map_tensors(lambda tensor: tensor.to(next(places)), part))  # noqa: B023
    at = [min(index, max(live.places)) for index in range(len(parts))]
    return Window(stored.layout, parts, live.origin, places=at)


def _arguments(stored: dict[Any, Any], live: dict[Any, Any]) -> dict[Any, Any]:
    """Objects such as a model are the script's own. Data and numbers are the stored ones."""
    if new := [key for key in live.keys() - stored.keys() if arrays_in(live[key])]:
        raise InputError(
            f"The step now takes `{new[0]}`, which the stored batch lacks. Keep the names of its "
            "inputs, and make the edit inside the step."
        )
    is_data = {
        key for key, v in stored.items() if arrays_in(v) or isinstance(v, int | float | tuple)
    }
    return {key: stored[key] if key in is_data else value for key, value in live.items()}
