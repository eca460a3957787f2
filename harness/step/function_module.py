"""A user's whole step, as they wrote it: any number of backward passes and optimizers.

The function updates the weights itself, so `compute` does the update and `commit` only counts it.
"""

import math
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness import nest
from harness.data.samples import Batch
from harness.state.objects import Gradients, finish_scaler_step
from harness.state.parts import all_parameters, optimized_parameters
from harness.state.registry import Snapshot
from harness.step import stats
from harness.step.function_io import TensorRefs, is_single_loss, losses_in, total_of
from harness.step.module import Conditions, OnPart, TrainModule
from harness.step.recorded_settings import RecordedSettings
from harness.step.result import StepResult
from harness.step.symptoms import check_gradients, check_loss
from harness.step.update_hooks import AbandonCall, UpdateHooks


class FunctionModule(TrainModule):
    needs_result = True
    settings: RecordedSettings

    def __init__(
        self,
        function: Callable[..., Any],
        model: nn.Module,
        optimizers: list[Optimizer],
        settings: RecordedSettings,
        scalers: list[torch.amp.GradScaler],
        fixed: Collection[Tensor] = (),
    ) -> None:
        super().__init__(model, optimizers, settings, fixed=fixed)
        self.function = function
        self.scalers = scalers
        self.device = settings.random.device
        self.other_optimizers: set[str] = set()  # The types of those that the run was not given.
        self.returns_nan = False  # Whether it has returned a non-finite loss that did no harm.
        params = all_parameters(model, optimizers)
        self.refs = TensorRefs(params)
        self._gradients = Gradients(params)
        self.state.register(objects=settings.objects, gradients=self._gradients, outputs=self.refs)
        self._calls: list[UpdateHooks] = []  # Of the running attempt: one for each micro-batch.
        self._before: Snapshot | None = None
        self._has_loss = self._adversarial = False

    def split_notes(self) -> list[str]:
        own = "the step runs once for each, and its first update gets their mean gradient"
        return [own, *super().split_notes()]

    def identity(self) -> dict[str, Any]:
        kinds = [type(each).__name__ for each in self.settings.objects.objects]
        return super().identity() | {"the other objects": ", ".join(kinds) or "none"}

    def run_passes(self, batch: Batch, conditions: Conditions, on_part: OnPart) -> Any:
        """Call the function, and return what it returns, or None if it had to be abandoned.

        For a split batch, every call but the last is abandoned at its first update. Their
        gradients join those of the last call.
        """
        step, total = conditions.step, sum(map(len, batch.layout))
        updating = partial(self.settings.updating, step=step, scale=conditions.lr_scale)
        summed: dict[Tensor, Tensor] = {}
        self._calls, output = [], None

        def before_first_update(index: int, optimizer: Optimizer) -> None:
            self._check_savepoint()
            is_last = index == len(batch.parts) - 1
            if len(batch.parts) > 1:
                _accumulate(summed, optimizer, len(batch.layout[index]) / total, is_last)
            if not is_last:
                raise AbandonCall
            charted.enter_context(self.stats.watching_update(step))

        with ExitStack() as charted:
            for index, part in enumerate(batch.parts):
                on_part(index)
                if index:
                    self._finish_scaler_steps()
                hooks = UpdateHooks(self.optimizers, updating, partial(before_first_update, index))
                self._calls.append(hooks)
                with suppress(AbandonCall), hooks.active():
                    output = self._call(part)
        return output

    def _call(self, part: Any) -> Any:
        arguments = self.refs.resolve(part)
        positional = [value for key, value in arguments.items() if isinstance(key, int)]
        keywords = {key: value for key, value in arguments.items() if isinstance(key, str)}
        return self.function(*positional, **keywords)

    def _measure(self, batch: Batch, conditions: Conditions, on_part: OnPart) -> StepResult:
        step = conditions.step
        if not batch.parts:
            return StepResult(step)
        # A step that has failed before is likely to be experimented on, so it pays for a copy.
        self._before = self.state.snapshot() if self._rejections[step] else None
        self._gradients.mark()
        with self.stats.observing(step) as measured:
            measured["weights"] = self.stats.weight_norms() if stats.is_due(step) else []
            output = self.run_passes(batch, conditions, on_part)
        hooks, losses = self._calls[-1], losses_in(output)
        # A call without an update may be accumulating gradients for a later one. With a scaler
        # it may also have overflowed, which is routine.
        accumulates = not (hooks.norms or self.scalers)
        grads = stats.gradient_values(self._gradients.params) if accumulates else []
        on_device = {name: v.to(self.device) for name, v in losses.items() if torch.is_tensor(v)}
        readings = stats.read(
            measured | {"losses": list(on_device.values()), "gradients": stats.norms(grads)}
        )
        values = dict(zip(on_device, readings.pop("losses"), strict=True))
        terms = {name: values[name] if name in values else float(v) for name, v in losses.items()}
        norm, loss = math.hypot(hooks.grad_norm, *readings["gradients"]), total_of(terms)
        symptom = check_loss(step, loss) or check_gradients(step, norm, self._gradients.params)
        if math.isfinite(norm):
            self._learn_from(output, list(losses), hooks, accumulates)
            # If a redo also updates with finite gradients, the NaN is only in what gets logged.
            if symptom and hooks.norms and (self._before or self.returns_nan):
                self.returns_nan, symptom = True, None
        return StepResult(
            step,
            symptom,
            loss=loss if terms and math.isfinite(loss) else math.nan,
            terms={name: value for name, value in terms.items() if name != "loss"},
            grad_norm=norm,
            readings=readings,
            output=output,
        )

    def _learn_from(
        self, output: Any, names: list[str], hooks: UpdateHooks, accumulates: bool
    ) -> None:
        """What a call that ran to its end shows about the function."""
        updated = set(hooks.updated)
        # Several numbers without "loss" in a name may be metrics.
        self._has_loss |= len(names) == 1 or any("loss" in name.lower() for name in names)
        self.other_optimizers |= {type(each).__name__ for each in updated - {*self.optimizers}}
        # The loop may hold a returned tensor against its own batch, row by row.
        self.needs_full_batches |= any(tensor.numel() > 1 for _, tensor in nest.tensors(output))
        self.can_split &= not (self.needs_full_batches or accumulates)
        if len(self.optimizers) + len(self.other_optimizers) > 1 and updated:
            # Optimizers that follow different gradients may be adversaries.
            together = hooks.one_backward and (len(updated) > 1 or bool(self.scalers))
            self._adversarial |= not (together and is_single_loss(output))
        self.has_objective = self._has_loss and not self._adversarial

    def _undo(self) -> None:
        intact = self.state.intact
        if self._before:
            self.state.restore(self._before)
        else:
            self.savepoint.restore()
            updated = any(hooks.updated for hooks in self._calls)
            intact &= self._gradients.undo() and not (
                updated or any(self.settings.objects.changes())
            )
        self.state.intact, self._before = intact, None
        self._finish_scaler_steps()

    def _update(self, result: StepResult, conditions: Conditions) -> None:
        self._before = None
        result.lr = self.settings.lrs[result.step] * conditions.lr_scale
        if result.samples:
            self.refs.computed(result.output)

    def _finish_scaler_steps(self) -> None:
        for scaler in self.scalers:
            finish_scaler_step(scaler)
        for optimizer in self.optimizers if self.scalers else ():
            for name in ("grad_scale", "found_inf"):  # `scaler.step` removes them only on success.
                vars(optimizer).pop(name, None)


def _accumulate(
    summed: dict[Tensor, Tensor], optimizer: Optimizer, share: float, last: bool
) -> None:
    """Move a micro-batch's gradients into `summed`. After the last one, move the sums back."""
    for param in optimized_parameters(optimizer):
        if param.grad is not None:
            summed[param] = param.grad * share + summed.get(param, 0)
        param.grad = summed.get(param) if last else None
