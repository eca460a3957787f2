"""`harness.protect`: healing for a step function that stays as its author wrote it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from harness.api import make_settings
from harness.data.recorded_source import RecordedSource
from harness.distributed import DistContext
from harness.errors import InputError
from harness.healing import events
from harness.integrations.not_given import NotGiven
from harness.integrations.reachable import is_stateful, reachable
from harness.integrations.user_loop import UserLoop, require_supported
from harness.state import schemas
from harness.state.generators import GENERATOR_TYPES, RandomState
from harness.state.objects import ExtraState
from harness.state.packing import pack, unpack
from harness.state.parts import device_of, optimized_parameters
from harness.state.tensors import is_storable
from harness.step.ddp_function_module import DdpFunctionModule
from harness.step.function_io import Arguments, with_refs
from harness.step.function_module import FunctionModule
from harness.step.parallel.users_ddp import timeout_of
from harness.step.recorded_settings import RecordedSettings

HARMLESS_NAN = (
    "The step returns a loss that is not finite although its gradients are, as a mean over no "
    "elements can be. Such steps are trained on, and left out of the logged loss."
)


def protect(
    function: Callable[..., Any],
    *objects: Any,
    run_dir: str | Path | None = None,
    heal: bool | str | Mapping[str, Any] = True,
    resume: bool | str | Path | None = False,
    quiet: bool = False,
) -> "ProtectedStep":
    """Heal the calls of your own step function. docs/own-loop.md has the details.

        with harness.protect(train_step, model, optimizer, scheduler) as step:
            for batch in loader:
                loss = step(batch)

    Args:
        function: Does a whole step: zero_grad, backward, clip and step, any number of each.
        objects: What it changes: anything with `state_dict` and `load_state_dict`, tensors, and
            random generators other than the global ones.

    The keywords mean what they do in `harness.fit`.
    """
    if not callable(function):
        raise InputError("protect needs the step function first, and then what that changes.")
    return ProtectedStep(function, objects, run_dir, heal, resume, quiet)


class ProtectedStep(UserLoop):
    """Call it as you would the function."""

    def __init__(
        self,
        function: Callable[..., Any],
        objects: Sequence[Any],
        run_dir: str | Path | None,
        heal: Any,
        resume: bool | str | Path | None,
        quiet: bool,
    ) -> None:
        given = list({id(o): o for o in objects}.values())
        found = reachable({"the step": function})
        wrappers = _wrappers([*given, *found.values()])
        model, optimizers, generators, others = _sort(given, found)
        require_supported(model, is_wrapped=bool(wrappers))
        device = device_of(optimized_parameters(*optimizers))
        random = RandomState(device, generators)
        recorded = RecordedSettings(model, optimizers, random, ExtraState(others))
        scalers = {o for o in (*others, *found.values()) if isinstance(o, torch.amp.GradScaler)}
        enabled = [scaler for scaler in scalers if scaler.is_enabled()]
        settings = make_settings(0, {}, None, None, {"device": device}, heal)
        kind, rank = DdpFunctionModule if wrappers else FunctionModule, None
        self._module = kind(function, model, optimizers, recorded, enabled)
        if isinstance(self._module, DdpFunctionModule):
            dist = DistContext.join(device, timeout_of(wrappers[0], device))
            self._module.join(dist, wrappers)
            rank = dist.rank
        source, options = RecordedSource("call", rank), (run_dir, heal, resume, quiet)
        super().__init__("protect", self._module, source, recorded, settings, *options)
        self._not_given = NotGiven(self._module, given, self._warn)
        self._output: Any = None  # Of the last call that trained.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._require_open()
        refs = self._module.refs
        arguments: Arguments = dict([*enumerate(args), *kwargs.items()])
        if self._resumed:
            arguments = self._rejoin(arguments | unpack(self._resumed["user_loop"]["refs"]))
        recorded = refs.replace_tensors(arguments)
        self._source.add(recorded, arguments, divisible=not with_refs(recorded))
        with self._not_given.watching(arguments):
            self._take_step()
        if self._module.returns_nan:
            self._warn("returns NaN", HARMLESS_NAN)
        refs.returned(self._output)
        return self._output

    def _warn(self, kind: str, text: str) -> None:
        self._run.healer.warn(kind, text)
        self._run.loop.dispatch(self._run.healer.take_events())

    def _observe(self, event: events.Event) -> None:
        super()._observe(event)
        if isinstance(event, events.Committed) and event.result.samples:
            # Take it out of the result, which the reporter keeps for hundreds of steps.
            self._output, event.result.output = event.result.output, None

    def _after_restore(self, own: dict[str, Any]) -> None:
        assert self._resumed is not None
        if self._resumed["user_loop"]["arrays"] is None:  # The run was saved after its last call.
            self._resumed = None
        else:  # Keep the program's own generators until the first call, so it shuffles as before.
            self._recorded.random.load_state_dict(own["random"])

    def _progress(self, step: int) -> schemas.UserLoop:
        record = self._source.records.get(step)
        arguments = record.batch["values"] if record and record.batch else {}
        return {**super()._progress(step), "refs": pack(with_refs(arguments))}


def _wrappers(objects: Sequence[Any]) -> list[DistributedDataParallel]:
    """The step may use a wrapper although `protect` was given the model inside it."""
    modules = (m for each in objects if isinstance(each, nn.Module) for m in each.modules())
    return list(dict.fromkeys(m for m in modules if isinstance(m, DistributedDataParallel)))


def _sort(
    objects: Sequence[Any], found: dict[str, Any]
) -> tuple[nn.Module, list[Optimizer], list[Any], list[Any]]:
    """The modules as one model, the optimizers, the generators, and all others."""
    names = {id(value): name for name, value in found.items()}
    modules, optimizers, generators, others = nn.ModuleDict(), [], [], []
    for number, each in enumerate(objects, 1):
        about = f"Object {number} of protect ({type(each).__name__})"
        if not is_stateful(each):
            raise InputError(f"{about} has no state_dict and load_state_dict. Give it both.")
        if isinstance(each, nn.Module):
            name = names.get(id(each), "").rpartition(".")[2]
            own = each.module if isinstance(each, DistributedDataParallel) else each
            usable = name.isidentifier() and not hasattr(modules, name)
            modules[name if usable else f"module_{number}"] = own
        elif isinstance(each, Optimizer):
            optimizers.append(each)
        elif isinstance(each, GENERATOR_TYPES):
            generators.append(each)
        elif isinstance(each, Tensor) or is_storable(each.state_dict()):
            others.append(each)
        else:
            raise InputError(
                f"{about} has a state_dict that no checkpoint could load without running code. "
                "Put only tensors, arrays, numbers, texts, lists and dicts in it."
            )
    if not optimizers:
        raise InputError("protect needs the optimizers that the step uses. Pass them after it.")
    model = next(iter(modules.values())) if len(modules) == 1 else modules
    return model, optimizers, generators, others
