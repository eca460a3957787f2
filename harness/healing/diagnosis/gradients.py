"""Whether two ways of computing a step give the same gradient, as far as its noise allows."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from harness.data.samples import Batch, Layout
from harness.devices.seeding import seed_all
from harness.healing.runner import StepRunner
from harness.process.shadowing import shadowed
from harness.state.parts import optimized_parameters
from harness.state.schemas import Weighing
from harness.step.module import Observer, TrainModule
from harness.step.returned_losses import numbers_besides_losses
from harness.tensors.sharding import is_sharded, local

SAME_GRADIENT = 0.05  # Half precision differs by less, and no training could tell.
ELEMENTS = 4096  # That are compared, of each weight and its gradient.
DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout
DRAWS = frozenset(
    {"rand", "randn", "randint", "normal", "bernoulli", "uniform", "exponential", "multinomial"}
)


class Outcome(NamedTuple):
    """Of one way of computing a step."""

    raw: list[Tensor]  # Each weight's gradient, as the backward passes left it.
    final: list[Tensor]  # As the optimizers got it, perhaps clipped by then.
    settings: Tensor  # The rates and the weights, as the first update found them.
    counters: dict[str, int]  # The program's whole numbers that the step has changed.
    amounts: dict[str, float]  # What it has added to other numbers and to lists, or has returned.


class Reference:
    """The gradient of one layout, with as little noise and mixing of samples as can be."""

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
        self.side_effect = ""  # What else has differed in another layout, in words.
        self._same_noise = _SameNoise(runner.source.axis)
        self.outcome = self._compute(layout, observer=observer)

    def distance_to(self, layout: Layout, weighing: Weighing | None = None) -> float:
        own, other = self.outcome, self._compute(layout, weighing)
        if own and other:
            names = own.counters.keys() | other.counters.keys()
            differing = [n for n in sorted(names) if own.counters.get(n) != other.counters.get(n)]
            self.side_effect = f"`{differing[0]}`" if differing else ""
            if not torch.equal(own.settings, other.settings):
                self.side_effect = "the LR or the weights that it sets before its update"
        return self._distance(other)

    def matches(self, distance: float) -> bool:
        return distance <= SAME_GRADIENT or distance <= 2 * self._noise < math.inf

    @cached_property
    def _noise(self) -> float:
        """A model may draw from NumPy's or Python's generator, as wav2vec2 does for its masks."""
        return max(self._distance(self._compute(self.layout, draw=draw)) for draw in (1, 2))

    def _distance(self, other: Outcome | None) -> float:
        if not (self.outcome and other):
            return math.inf
        own = self.outcome
        return max(_largest_distance(own.raw, other.raw), _largest_distance(own.final, other.final))

    def _compute(
        self,
        layout: Layout,
        weighing: Weighing | None = None,
        draw: int = 0,
        observer: Observer = nullcontext,
    ) -> Outcome | None:
        """None if the step fails, or has no gradient. Each `draw` has other random numbers."""
        runner, module = self.runner, self.runner.module
        runner = replace(runner, overrides=runner.overrides.trying(weighing))
        outcomes: list[Outcome] = []

        @contextmanager
        def observing(batch: Batch) -> Iterator[None]:
            if draw:
                seed_all(module.device, "noise", draw)
            recording, calm = _recording(module, outcomes), steady(module.model)
            with recording, calm, observer(batch), self._same_noise:
                yield

        seed = None if module.seed is None else module.seed + draw
        result = runner.probe(layout, self.batch_of, observing, seed=seed)
        if not outcomes or (result.symptom and result.symptom.is_fault):
            return None
        outcomes[0].amounts.update(numbers_besides_losses(result.output))
        return outcomes[0] if any(each.any() for each in outcomes[0].raw) else None


class _SameNoise(TorchFunctionMode):
    """Removes noise from a comparison: dropout is off, and all samples get the same random numbers.

    Each random tensor is filled with the first row that was ever drawn with that function and
    shape.
    """

    def __init__(self, axis: int) -> None:
        """`axis` holds the samples. Any before it gets the same numbers too."""
        super().__init__()
        self._leading = axis + 1
        self._rows: dict[Any, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").removesuffix("_like").strip("_")
        if name == "dropout":
            return args[0]
        if kwargs and "dropout_p" in kwargs:
            kwargs = kwargs | {"dropout_p": 0.0}
        result = func(*args, **kwargs or {})
        if name in DRAWS and result.numel():
            key = name, result.shape[self._leading :], result.ndim, result.dtype, result.device
            row = result.detach()[(slice(1),) * min(self._leading, result.ndim)]
            result.data.copy_(self._rows.setdefault(key, row.clone()))
        return result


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
def _recording(module: TrainModule, outcomes: list[Outcome]) -> Iterator[None]:
    params = [param for param in optimized_parameters(*module.optimizers) if param.requires_grad]
    raw: dict[Tensor, Tensor] = {}
    final: dict[Tensor, Tensor] = {}
    by_optimizer: dict[Optimizer, Tensor] = {}
    earlier_changes = module.program.count_changes()

    def settings() -> Tensor:
        groups = (group for each in module.optimizers for group in each.param_groups)
        rates = torch.tensor([float(group.get("lr") or 0) for group in groups])
        return torch.cat([rates, *(_elements(param, param) for param in params)])

    def after_backward(param: Tensor) -> None:
        raw[param] = _elements(param, param.grad)

    def before_update(optimizer: Optimizer, *_: Any) -> None:
        # For a split batch this hook runs once per part, and every part but the last is then
        # abandoned. Each call overwrites the record, which leaves the last part's values.
        by_optimizer[optimizer] = settings()
        final.update({p: _elements(p, p.grad) for p in optimized_parameters(optimizer)})

    with ExitStack() as hooks:
        hooks.enter_context(register_optimizer_step_pre_hook(before_update))
        for param in (param for param in params if not is_sharded(param)):
            hooks.enter_context(param.register_post_accumulate_grad_hook(after_backward))
        yield
    at_first = next(iter(by_optimizer.values())) if by_optimizer else settings()
    left = {param: _elements(param, param.grad) for param in params}
    first, last = ([seen.get(param, left[param]) for param in params] for seen in (raw, final))
    program, since = module.program, earlier_changes
    outcomes.append(Outcome(first, last, at_first, program.counters(since), program.amounts(since)))


def _elements(param: Tensor, values: Tensor | None) -> Tensor:
    """An evenly spaced sample of a weight or its gradient, scaled to estimate the whole's norm."""
    size = local(param).numel()
    stride = size // ELEMENTS + 1
    if values is None:
        return torch.zeros(-(-size // stride), dtype=torch.cdouble)
    chosen = local(values).detach().to_dense().flatten()[::stride]
    return chosen.cpu().to(torch.cdouble) * math.sqrt(stride)


def _largest_distance(these: list[Tensor], those: list[Tensor]) -> float:
    """The largest relative distance between two gradients of the same weight.

    Weights are compared one by one, so that a large term of the loss cannot hide a small one.
    """
    floor = SAME_GRADIENT * float(torch.cat(these).norm())
    # Against the norms' geometric mean. Otherwise a gradient that is mostly noise favours zero.
    return max(
        float((one - other).norm()) / max(math.sqrt(one.norm() * other.norm()), floor, 1e-300)
        for one, other in zip(these, those, strict=True)
    )
