"""Whether two ways of computing a step give the same gradient, as far as its noise allows."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from harness.data.samples import Batch, Layout
from harness.devices.seeding import seed_all
from harness.healing.runner import StepRunner
from harness.process.shadowing import shadowed
from harness.state.parts import optimized_parameters
from harness.state.schemas import Weighing
from harness.step.module import Observer
from harness.tensors.sharding import is_sharded, local

SAME_GRADIENT = 0.05  # Half precision differs by less, and no training could tell.
ELEMENTS = 4096  # That are compared, of each weight's gradient.
DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout

# As the backward passes left it, and as the optimizers got it, perhaps clipped by then.
Gradient = tuple[Tensor, Tensor]


class Reference:
    """The gradient of one layout, without dropout and with BatchNorm's running statistics."""

    def __init__(
        self,
        runner: StepRunner,
        layout: Layout,
        batch_of: int | None = None,
        observer: Observer = nullcontext,
    ) -> None:
        self.runner = runner
        self.layout = layout
        self.batch_of = batch_of
        self.gradient = self._compute(layout, observer=observer)

    def distance_to(self, layout: Layout, weighing: Weighing | None = None) -> float:
        return self._distance(self._compute(layout, weighing))

    def matches(self, distance: float) -> bool:
        return distance <= SAME_GRADIENT or distance <= 2 * self._noise < math.inf

    @cached_property
    def _noise(self) -> float:
        """A step may draw random numbers of its own, as a VAE's does."""
        return max(self._distance(self._compute(self.layout, draw=draw)) for draw in (1, 2))

    def _distance(self, other: Gradient | None) -> float:
        if not (self.gradient and other):
            return math.inf
        return max(map(_relative_distance, self.gradient, other))

    def _compute(
        self,
        layout: Layout,
        weighing: Weighing | None = None,
        draw: int = 0,
        observer: Observer = nullcontext,
    ) -> Gradient | None:
        """None if the step fails, or has no gradient. Each `draw` has other random numbers."""
        runner, module = self.runner, self.runner.module
        runner = replace(runner, overrides=replace(runner.overrides, weighing=weighing))
        params = [p for p in optimized_parameters(*module.optimizers) if p.requires_grad]
        gradients: list[Gradient] = []

        @contextmanager
        def observing(batch: Batch) -> Iterator[None]:
            if draw:
                seed_all(module.device, "noise", draw)
                module.program.heap.stir_the_generators(draw)
            with steady(module.model), observer(batch), _recording(params, gradients):
                yield

        result = runner.probe(layout, self.batch_of, observing, seed=_other_seed(module.seed, draw))
        fails = result.symptom is not None and result.symptom.is_fault
        return gradients[0] if gradients and gradients[0][0].any() and not fails else None


@contextmanager
def steady(model: nn.Module) -> Iterator[None]:
    """The model stays in training mode, but no stock layer draws at random or mixes samples."""
    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, DROPOUTS):
                stack.enter_context(shadowed(layer, p=0.0))
            elif isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
                stack.enter_context(shadowed(layer, dropout=0.0))
            elif has_running_statistics(layer):  # The step may call `train` by itself.
                stack.enter_context(shadowed(layer, training=layer.training))
                stack.enter_context(layer.register_forward_pre_hook(_use_running_statistics))
        yield


def has_running_statistics(layer: nn.Module) -> bool:
    is_scripted = isinstance(layer, torch.jit.ScriptModule)  # It takes no hooks.
    return isinstance(getattr(layer, "running_var", None), Tensor) and not is_scripted


def _use_running_statistics(layer: nn.Module, inputs: Any) -> None:
    layer.training = False


@contextmanager
def _recording(params: list[Tensor], gradients: list[Gradient]) -> Iterator[None]:
    raw: dict[Tensor, Tensor] = {}
    final: dict[Tensor, Tensor] = {}

    def after_backward(param: Tensor) -> None:
        raw[param] = _elements(param)

    def before_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        final.update({param: _elements(param) for param in optimized_parameters(optimizer)})

    with ExitStack() as hooks:
        hooks.enter_context(register_optimizer_step_pre_hook(before_update))
        for param in (param for param in params if not is_sharded(param)):
            hooks.enter_context(param.register_post_accumulate_grad_hook(after_backward))
        yield
    left = {param: _elements(param) for param in params}
    first, last = (torch.cat([seen.get(p, left[p]) for p in params]) for seen in (raw, final))
    gradients.append((first, last))


def _elements(param: Tensor) -> Tensor:
    """Evenly spread, and scaled so that their norm stands for that of all."""
    size = local(param).numel()
    stride = size // ELEMENTS + 1
    if param.grad is None:
        return torch.zeros(-(-size // stride), dtype=torch.cdouble)
    values = local(param.grad).detach().to_dense().flatten()[::stride]
    return values.cpu().to(torch.cdouble) * math.sqrt(stride)


def _relative_distance(one: Tensor, other: Tensor) -> float:
    """To the geometric mean of their norms. Else a gradient that is mostly noise favours zero."""
    gap, scale = float((one - other).norm()), math.sqrt(one.norm() * other.norm())
    return gap / scale if scale > 0 else math.inf if gap else 0.0


def _other_seed(seed: int | None, draw: int) -> int | None:
    return None if seed is None else seed + draw
