"""`harness.protect`: healing for a step function that stays as its author wrote it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Self

from harness.distributed import DistContext
from harness.errors import InputError, is_a_signal
from harness.loops.block import Block, require_supported
from harness.loops.cast import Cast
from harness.loops.driver import loop_settings
from harness.loops.function_io import Arguments, TensorRefs, lasting, stand_in, with_refs
from harness.loops.origins import origins
from harness.loops.recorded_settings import RecordedSettings
from harness.loops.recorded_source import RecordedSource
from harness.process.shadowing import shadowed
from harness.state import schemas
from harness.state.found.program import Program
from harness.state.found.search import Search
from harness.state.found.walk import ATOMS, Found, callers_variables
from harness.state.generators import RandomState
from harness.state.objects import ExtraState
from harness.state.packing import pack, unpack
from harness.state.parts import all_parameters, device_of, optimized_parameters
from harness.state.stash import arrays_in, is_array
from harness.step.function_module import FunctionModule, StepFunction
from harness.step.module import Conditions
from harness.step.parallel.users_ddp import UsersDdpSync, timeout_of
from harness.step.stats import ModelStats
from harness.tensors import nest
from harness.trainer.options import Heal, folder_for


def protect(
    function: Callable[..., Any],
    *objects: Any,
    run_dir: str | Path | None = None,
    heal: Heal = True,
    resume: bool | str | Path | None = False,
    quiet: bool = False,
) -> "ProtectedStep":
    """Heal the calls of your own step function. docs/own-loop.md has the details.

        with harness.protect(train_step) as step:
            for batch in loader:
                loss = step(batch)

    Args:
        function: Does a whole step: zero_grad, backward, clip and step, any number of each.
        objects: Optional, since what the function can reach is found. Anything with `state_dict`
            and `load_state_dict`, tensors, and random generators.

    The keywords mean what they do in `harness.fit`.
    """
    if not callable(function):
        raise InputError("protect needs the step function first.")
    return ProtectedStep(function, objects, run_dir, heal, resume, quiet)


class _Calls(StepFunction):
    """Calls the function with the arguments that were recorded."""

    needs_result = True

    def __init__(
        self, function: Callable[..., Any], cast: Cast, program: Program, dist: DistContext
    ) -> None:
        self.function = function
        self.program = program
        self.sync = UsersDdpSync(ModelStats(cast.model), dist, cast.wrappers)
        self.objects = ExtraState(cast.others)
        self.scalers = cast.scalers
        self.updates_by_hand = cast.updates_by_hand
        self.refs = TensorRefs(all_parameters(cast.model, cast.optimizers))

    def __call__(self, batch: Any, conditions: Conditions) -> Any:
        arguments = self.refs.resolve(batch) | self.program.state_arguments(conditions.step)
        positional = [value for key, value in arguments.items() if isinstance(key, int)]
        keywords = {key: value for key, value in arguments.items() if isinstance(key, str)}
        with self.sync.intercepting() if self.sync.wrappers else nullcontext():
            try:
                return self.function(*positional, **keywords)
            except Exception as error:
                if not is_a_signal(error):
                    raise
                return error  # It is this call's outcome, and the loop gets it as it would have.

    def committed(self, output: Any) -> Any:
        self.refs.computed(output)
        return output


class ProtectedStep(Block):
    """Call it as you would the function."""

    entry = "protect"

    def __init__(
        self,
        function: Callable[..., Any],
        objects: Sequence[Any],
        run_dir: str | Path | None,
        heal: Heal,
        resume: bool | str | Path | None,
        quiet: bool,
    ) -> None:
        cast = Cast(function, objects, _stored_identity(run_dir, resume))
        model, optimizers, wrappers = cast.model, cast.optimizers, cast.wrappers
        require_supported(model, is_wrapped=bool(wrappers))
        device = device_of(optimized_parameters(*optimizers))
        settings = loop_settings(heal, device=device)
        dist = DistContext()
        if wrappers:
            dist = DistContext.join(device, timeout_of(wrappers[0], device))
        program = Program(Search(model, optimizers, cast.roots, callers_variables))
        calls = _Calls(function, cast, program, dist)
        recorded = RecordedSettings(program, RandomState(device, cast.generators), calls.objects)
        self._module = FunctionModule(calls, program, recorded)
        self._module.checks_weights = dist.world_size == 1
        self._module.optimizer_types = cast.optimizer_types
        self._module.state.register(outputs=calls.refs)
        self._refs = calls.refs
        source = RecordedSource("call", dist)
        super().__init__(self.entry, self._module, source, settings, run_dir, resume, quiet)
        self._containers: dict[int | str, Any] = {}  # Among the latest call's arguments.

    def __enter__(self) -> Self:
        super().__enter__()
        origins.start()
        return self

    def __exit__(self, *exception: Any) -> None:
        try:
            super().__exit__(*exception)
        finally:
            origins.stop()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._require_open()
        refs = self._refs
        arguments: Arguments = dict([*enumerate(args), *kwargs.items()])
        if self._resumed:
            arguments = self._rejoin(arguments | unpack(self._resumed["user_loop"]["refs"]))
        may_be_state = self._lasting(arguments)
        recorded = refs.replace_tensors(arguments)
        self._source.add(recorded, arguments, divisible=not with_refs(recorded))
        graphs = (Found(*pair) for pair in nest.tensors(arguments, "argument") if pair[1].grad_fn)
        named = (Found(f"argument {key}", value, key=key) for key, value in may_be_state.items())
        self._take_step([*named, *graphs])
        output = self._driver.output if self._driver.has_trained else self._stand_in()
        if is_a_signal(output):
            self._driver.output = None
            raise output
        refs.returned(output)
        if self._driver.has_trained:  # It may have to stand in for a later call's.
            self._driver.output = lasting(output)
        return output

    def _lasting(self, arguments: Arguments) -> Arguments:
        """The arguments that may hold state, as opposed to a batch's data.

        Those are the objects without tensors or arrays, and those that were also passed to the call
        before. In the first call, every container counts.
        """
        before = self._containers
        self._containers = {
            k: v for k, v in arguments.items() if not is_array(v) and not isinstance(v, ATOMS)
        }
        is_first = not self._recorded.records
        return {
            key: value
            for key, value in self._containers.items()
            if is_first or value is before.get(key) or not arrays_in(value)
        }

    def _stand_in(self) -> Any:
        module, step = self._module, self._source.num_steps - 1
        own, module.only_output = module.only_output, None
        if own is None and module.can.redo and not module.can.shrink_batches:
            own = self._without_an_update(step)
        rows = self._driver.output_rows, len(self._source.records[step].samples)
        return stand_in(self._driver.output, own, self._refs.carried, rows)

    def _without_an_update(self, step: int) -> Any:
        """What this call returns, or None if it raises. It leaves no trace."""
        runner, output = self._run.healer.runner, None
        with runner.experiment(), shadowed(self._module, runs_to_the_end=True), suppress(Exception):
            runner.state.step = step
            output = runner.bare_passes(self._source.layout(step))(lambda part: None)
        self._module.finish_scaler_steps()
        return output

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


def _stored_identity(run_dir: str | Path | None, resume: Any) -> dict[str, Any]:
    """Empty for a new run. If the checkpoint is damaged, resuming will say so."""
    folder, resume = folder_for(run_dir, resume)
    description = folder.newest_description() if resume else None
    return (description or {}).get("identity", {})
