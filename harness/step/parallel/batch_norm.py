"""BatchNorm over the samples of all ranks, on any device, and safe from a rank that drops out.

torch's SyncBatchNorm calls collectives that every rank has to reach. Here a layer asks for the
sums, and a rank that has raised, or has fewer micro-batches, adds nothing to them.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from harness.distributed import DistContext
from harness.process.shadowing import shadowed

SERVICE = "sum"
PLAIN_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d

AddUp = Callable[[bool, Tensor], Tensor]  # Over the ranks. The flag is set in a backward pass.


class SyncNorms:
    """For the model's SyncBatchNorm layers and, with `everywhere`, its plain ones too."""

    def __init__(
        self, model: nn.Module, everywhere: bool, dist: DistContext, weight: Callable[[], float]
    ) -> None:
        """`weight` gives what this rank's gradients will count for, and 0 in a probe."""
        self.dist = dist
        self.weight = weight
        kinds = (nn.SyncBatchNorm, *PLAIN_NORMS) if everywhere else nn.SyncBatchNorm
        modules = model.modules() if dist.world_size > 1 else ()
        self.layers: list[Any] = [module for module in modules if isinstance(module, kinds)]

    @contextmanager
    def running(self) -> Iterator[None]:
        self.dist.services[SERVICE] = self._add_up
        with ExitStack() as undo:
            for index, layer in enumerate(self.layers):
                undo.enter_context(shadowed(layer, forward=partial(self._forward, index)))
            yield

    @torch.compiler.disable
    def _forward(self, index: int, inputs: Tensor) -> Tensor:
        layer = self.layers[index]
        forward = type(layer).forward  # A subclass may add an activation, as timm's do.
        if forward is nn.SyncBatchNorm.forward:
            forward = nn.BatchNorm1d.forward
        with _InPlaceOfBatchNorm(partial(self._ask, index)):
            return forward(layer, inputs)

    def _ask(self, index: int, is_backward: bool, values: Tensor) -> Tensor:
        if not self.weight():  # A probe uses this rank's statistics.
            return values.clone()
        # A gradient that crosses to another rank has to keep the weight of the one it came from.
        weight = self.weight() if is_backward else 1.0
        # Copy to the host here, where autograd does not record it. Autograd would run a recorded
        # copy's backward on another thread, and the ranks could then ask for their layers' sums in
        # different orders.
        total = self.dist.ask(SERVICE, index, is_backward, values.shape, own=values.cpu() * weight)
        return total.to(values.device) / weight

    def _add_up(self, index: int, is_backward: bool, shape: torch.Size, own: Any) -> Tensor:
        values = torch.zeros(shape, dtype=torch.float64) if own is None else own.contiguous()
        self.dist.collective(dist.all_reduce, values, group=self.dist.votes)
        return values


class _InPlaceOfBatchNorm(TorchFunctionMode):
    def __init__(self, add_up: AddUp) -> None:
        super().__init__()
        self.add_up = add_up

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is nn.functional.batch_norm and kwargs["training"]:
            del kwargs["training"]
            return _batch_norm(self.add_up, *args, **kwargs)
        return func(*args, **kwargs)


def _batch_norm(
    add_up: AddUp,
    inputs: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    shape, others = [-1] + [1] * (inputs.ndim - 2), [0, *range(2, inputs.ndim)]
    values = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    # In float64, because the variance is a small difference of large sums.
    variance, mean = torch.stack(torch.var_mean(values, others, correction=0)).double()
    own = torch.stack([variance + mean.square(), mean, torch.ones_like(mean)])
    squares, total, count = _Sum.apply(own * (inputs.numel() // len(mean)), add_up)
    variance = (squares / count - (total / count).square()).clamp(min=0)
    unbiased = variance * count / (count - 1).clamp(min=1)
    mean, variance, unbiased = torch.stack([total / count, variance, unbiased]).to(values.dtype)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
        running_var.lerp_(unbiased.detach().to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    outputs = (values - mean.view(shape)) * scale.view(shape)
    return (outputs if bias is None else outputs + bias.view(shape)).to(inputs.dtype)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, add_up: AddUp) -> Tensor:
        context.add_up = add_up
        return add_up(False, values)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return context.add_up(True, grads[0]), None
