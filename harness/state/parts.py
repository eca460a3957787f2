"""Models and optimizers as parts of the registry, where their own `state_dict` falls short."""

import copy
import hashlib
from collections.abc import Collection, Iterable
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.errors import InputError
from harness.tensors import nest
from harness.tensors.sharding import is_sharded, split_like


def can_fill(own: Any, saved: Any) -> bool:
    """Whether a tensor can take these values in place, so that its address stays."""
    if not (type(own) is type(saved) is Tensor and own.layout == saved.layout == torch.strided):
        return False
    is_writable = not own.is_inference() and 0 not in own.stride()
    return is_writable and (own.shape, own.dtype) == (saved.shape, saved.dtype)


def optimized_parameters(*optimizers: Optimizer) -> list[Tensor]:
    groups = (group["params"] for each in optimizers for group in each.param_groups)
    return list(chain.from_iterable(groups))


def gradients_of(params: Iterable[Tensor]) -> list[Tensor | None]:
    """What runs in every step uses `map`, since a model has hundreds of parameters."""
    return list(map(attrgetter("grad"), params))


def all_parameters(model: nn.Module, optimizers: list[Optimizer]) -> list[Tensor]:
    """A loss may have parameters of its own, which only an optimizer knows."""
    return list(dict.fromkeys([*optimized_parameters(*optimizers), *model.parameters()]))


def device_of(params: list[Tensor]) -> torch.device:
    if len(devices := {param.device for param in params}) > 1:
        listed = ", ".join(sorted(map(str, devices)))
        raise InputError(f"Healing needs all parameters on one device, and they are on {listed}.")
    return devices.pop()


def move_to(device: torch.device, model: nn.Module, optimizer: Optimizer) -> None:
    """Move the model, the optimizer's state, and any parameters outside the model to `device`."""
    params = all_parameters(model, [optimizer])
    was_elsewhere = any(param.device != device for param in params)
    model.to(device)
    outside = (p for p in params if p.device != device and isinstance(p, nn.Parameter))
    nn.ParameterList(outside).to(device)
    if was_elsewhere and optimizer.state:  # Loading puts each tensor beside its parameter.
        OptimizerState("", optimizer, model).load_state_dict(optimizer.state_dict())


def adapted_weights(model: nn.Module, optimizers: list[Optimizer]) -> set[Tensor]:
    """The frozen weights under `peft` adapters. Other frozen ones may be a momentum teacher's."""
    found: set[Tensor] = set()
    for module in model.modules():
        if adapters := vars(module).get("peft_config"):
            named = module.named_parameters()
            found |= {p for name, p in named if adapters.keys().isdisjoint(name.split("."))}
    return {p for p in found if not p.requires_grad} - {*optimized_parameters(*optimizers)}


def has_lazy_layers(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


class ModelState:
    """A model's state_dict, with the non-persistent buffers that it leaves out."""

    def __init__(self, model: nn.Module, fixed: Collection[Tensor] = ()) -> None:
        """The `fixed` weights are checked, but not saved."""
        self.model = model
        named = list(model.named_parameters(remove_duplicate=False))
        self._fixed = {name for name, weight in named if weight in fixed}
        self._sharded = {name: weight for name, weight in named if is_sharded(weight)}
        # Attention masks and the bounds of quantisation observers are infinite from the start.
        self._masks = set(nest.non_finite(dict(model.named_buffers())))

    def checked_tensors(self) -> dict[str, Tensor]:
        buffers = {name: b for name, b in self.model.named_buffers() if name not in self._masks}
        weights = self.model.named_parameters()  # In a forward pass, FSDP2 swaps in whole copies.
        return {name: self._sharded.get(name, weight) for name, weight in weights} | buffers

    def state_dict(self) -> dict[str, Any]:
        weights = self.model.state_dict()
        buffers = self.model.named_buffers(remove_duplicate=False)
        others = {name: buffer for name, buffer in buffers if name not in weights}
        if self._fixed:  # A quantised weight has further entries under its name.
            for name in list(weights):
                if name in self._fixed or name.rpartition(".weight.")[0] + ".weight" in self._fixed:
                    del weights[name]
        return {"weights": weights, "other_buffers": others}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device = next(self.model.parameters(), torch.empty(0)).device
        for prefix, module in self.model.named_modules():
            for key, buffer in module._buffers.items():
                name = f"{prefix}.{key}" if prefix else key
                saved = state["weights"].get(name, state["other_buffers"].get(name))
                if buffer is None or saved is None or saved.shape != buffer.shape:
                    # A forward pass has filled or grown it.
                    module._buffers[key] = None if saved is None else saved.to(device, copy=True)
                elif name in state["other_buffers"]:
                    buffer.detach().copy_(saved)
        weights = copy.copy(state["weights"])  # It may come from a run that was not sharded.
        weights.update({name: split_like(w, weights[name]) for name, w in self._sharded.items()})
        scales = self._scales_among(weights)
        for name in scales:
            del weights[name]
        self.model.load_state_dict(weights, strict=not (self._fixed or scales))

    def _scales_among(self, names: Collection[str]) -> list[str]:
        """What a quantised layer saves beside its weight. It never changes, and may not load."""
        named = [*self.model.named_parameters(remove_duplicate=False)]
        layers = {
            name.rpartition(".")[0] for name, weight in named if not nest.is_fractional(weight)
        }
        own = {name for name, _ in (*named, *self.model.named_buffers(remove_duplicate=False))}
        return [name for name in names if name.rpartition(".")[0] in layers and name not in own]


class OutsideParameters:
    """What the optimizers train besides the model, such as a loss's own temperature."""

    def __init__(self, model: nn.Module, optimizers: list[Optimizer]) -> None:
        inside = set(model.parameters())
        self.params = [p for p in optimized_parameters(*optimizers) if p not in inside]

    def checked_tensors(self) -> dict[str, Any]:
        return {"outside_parameters": self.params}

    def state_dict(self) -> list[Tensor]:
        return self.params

    def load_state_dict(self, state: list[Tensor]) -> None:
        for param, saved in zip(self.params, state, strict=True):
            param.detach().copy_(saved)


class OptimizerState:
    def __init__(self, name: str, optimizer: Optimizer, model: nn.Module) -> None:
        self.name = name
        self.optimizer = optimizer
        self._names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}

    def checked_tensors(self) -> dict[str, Any]:
        moments = enumerate(self.optimizer.state.items())
        return {self.name: {self._names.get(p, i): state for i, (p, state) in moments}}

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        optimizer = self.optimizer
        groups, held, params = (
            optimizer.param_groups,
            optimizer.state,
            optimized_parameters(optimizer),
        )
        if any(hasattr(each, "is_paged") for own in held.values() for each in _values_in(own)):
            self._fill_paged(state, params)
            return
        if any(map(is_sharded, params)):
            state = copy.deepcopy(state)
            for index, moments in state["state"].items():
                moments.update({key: split_like(params[index], t) for key, t in moments.items()})
        else:
            state = copy.deepcopy(state, self._filled_in_place(state, params))
        held.clear()  # Or the device would hold the old moments and the new.
        optimizer.load_state_dict(state)
        # Loading makes new dicts, but the user's code may hold on to the old ones.
        for group, loaded in zip(groups, optimizer.param_groups, strict=True):
            group.update(loaded)
        optimizer.param_groups = groups
        if optimizer.state is not held:
            held.update(optimizer.state)
            optimizer.state = held

    def _fill_paged(self, state: dict[str, Any], params: list[Tensor]) -> None:
        """bitsandbytes would load its paged moments into the device's ordinary memory."""
        for group, saved in zip(self.optimizer.param_groups, state["param_groups"], strict=True):
            group.update(copy.deepcopy(saved) | {"params": group["params"]})
        for index, param in enumerate(params):
            own, saved = self.optimizer.state.pop(param, {}), {}
            for key, value in state["state"].get(index, {}).items():
                saved |= value if isinstance(value, dict) else {key: value}  # It nests some.
            for key, value in saved.items():
                if can_fill(own.get(key), value):
                    value = own[key].copy_(value)
                elif isinstance(value, Tensor):
                    value = value.to(param.device, copy=True)
                self.optimizer.state[param][key] = value

    def _filled_in_place(self, state: dict[str, Any], params: list[Tensor]) -> dict[int, Any]:
        """Copy the saved state into the optimizer's own tensors, and return a memo for `deepcopy`.

        The memo maps the id of each saved tensor to the optimizer's own. Loading then keeps those
        tensors at their addresses, which a captured CUDA graph needs.
        """
        filled = {}
        for index, param in enumerate(params):
            own = self.optimizer.state.get(param, {})
            for key, saved in state.get("state", {}).get(index, {}).items():
                if can_fill(own.get(key), saved):
                    filled[id(saved)] = own[key].detach().copy_(saved)
        return filled


def _values_in(moments: Any) -> Iterable[Any]:
    return moments.values() if isinstance(moments, dict) else ()


def weights_sha256(model: nn.Module) -> str:
    """For a sharded model, all ranks call this together."""
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
        if isinstance(tensor, Tensor):
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            digest.update(
                tensor.cpu().to_dense().contiguous().flatten().view(torch.uint8).numpy().data
            )
    return digest.hexdigest()
