"""Keep recurrent layers out of fp16 in a bf16 run.

Autocast gives cuDNN's LSTM and GRU fp16 whatever type was asked for. A bf16 run has no loss scale,
so their small gradients would vanish without a sign.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from harness.tensors import nest

_suspended: list[bool] = []  # For each running layer: whether autocast was turned off for it.


@contextmanager
def recurrent_layers_in_fp32(model: nn.Module) -> Iterator[None]:
    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.RNNBase):
                hooks.enter_context(layer.register_forward_pre_hook(_enter, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(_leave, always_call=True))
        yield


def _enter(layer: nn.Module, args: Any, kwargs: Any) -> Any:
    weight = next(layer.parameters())
    device = weight.device.type
    _suspended.append(torch.is_autocast_enabled(device))
    if not _suspended[-1]:
        return None
    torch.set_autocast_enabled(device, False)

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(weight.dtype) if tensor.is_floating_point() else tensor

    return nest.map_tensors(cast, (args, kwargs))


def _leave(layer: nn.Module, args: Any, output: Any) -> None:
    if _suspended and _suspended.pop():
        torch.set_autocast_enabled(next(layer.parameters()).device.type, True)
