"""Record a step's graph while it runs. The step computes exactly what it would have."""

import inspect
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from harness.checks.graph import LOSSES, SUPERVISED, WEIGHTED, Call, Entry, Graph, Op, Value
from harness.devices.private_names import SCRIPT_MODULE, has
from harness.tensors import nest
from harness.tracing.sites import current_site

MAX_OPS = 100_000  # A longer step is not checked. Recording this many takes a few seconds.
KEEPS_DATA = LOSSES | WEIGHTED | {"sub", "gather"}
BRIEF = SUPERVISED | {"backward"}
LOSS_ARGUMENTS = "input", "target", "input_lengths", "target_lengths"
EXPORTS = frozenset({"numpy", "tolist"})  # The values leave torch, and may come back.
ALIASES = {"isub": "sub", "rsub": "sub", "iadd": "add", "radd": "add", "rmul": "mul"}
# In eval mode these have a fused kernel that rounds differently. Any function mode turns it off.
FUSED = nn.MultiheadAttention | nn.TransformerEncoderLayer | nn.TransformerEncoder


def can_record() -> bool:
    return has(
        "torch._dynamo.utils:counters",
        "torch.overrides:_get_current_function_mode",
        "torch.nn.modules.module:_global_forward_hooks_with_kwargs",
    )


def compilations() -> int:
    """How many frames torch.compile has worked on in this process."""
    return torch._dynamo.utils.counters["frames"]["total"]


def _never_raising(method: Callable[..., None]) -> Callable[..., None]:
    """An unusual tensor may refuse to be looked at. That spoils the record, and not the step."""

    @wraps(method)
    def guarded(self: "Recorder", *arguments: Any) -> None:
        if torch.compiler.is_compiling() or self._is_busy or self._thread != threading.get_ident():
            return
        self._is_busy = True
        try:
            method(self, *arguments)
        except Exception:
            self.is_whole = False
        finally:
            self._is_busy = False

    return guarded


class Recorder(TorchFunctionMode):
    def __init__(
        self, model: nn.Module, batch: Any, prefix: str = "", only: Collection[nn.Module] = ()
    ) -> None:
        """With `only`, it records the inputs of those layers and the losses, which is quick."""
        super().__init__()
        self._only = only
        self.graph = Graph(batch=[tensor for _, tensor in nest.tensors(batch)])
        self.is_whole = True
        self._names = {module: name for name, module in model.named_modules(prefix=prefix)}
        self._buffers = set() if self.graph.batch else set(map(id, model.buffers()))
        self._values = WeakIdKeyDictionary()
        self._calls: list[Call] = []
        self._exported: dict[tuple[int, ...], Op] = {}  # By shape.
        self._unwatched: nn.Module | None = None  # The fused module that is running.
        self._is_busy = False
        self._thread = threading.get_ident()
        for tensor in self.graph.batch:
            self._values[tensor] = Value((*tensor.shape,), tensor.requires_grad, from_batch=True)

    @contextmanager
    def recording(self) -> Iterator[None]:
        # Global hooks: one on a module itself would turn its fused kernel off.
        before = hooks.register_module_forward_pre_hook(self._enter_module)
        after = hooks.register_module_forward_hook(
            self._leave_module, with_kwargs=True, always_call=True
        )
        with before, after, self:
            try:
                yield
            except BaseException:
                self.graph.drop_tensors()  # Healing may need the memory.
                raise
            finally:
                # Forward hooks are skipped after a BaseException such as KeyboardInterrupt.
                self._watch_again()
                # The handle leaves this entry behind, and torch.compile would warn of it.
                hooks._global_forward_hooks_with_kwargs.pop(after.id, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if inspect.isfunction(func) and func.__module__ == "torch.nn.functional":
            kwargs = _with_dropped_arguments(func, args, kwargs)
        was_busy, self._is_busy = self._is_busy, True  # A backward pass may call modules again.
        try:
            result = func(*args, **kwargs)
        finally:
            self._is_busy = was_busy
        if not self._only or getattr(func, "__name__", "") in BRIEF:
            self._on_function(func, args, kwargs, result)
        return result

    @_never_raising
    def _on_function(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")
        if name == "backward" or func is torch.autograd.grad:
            self.graph.losses += [self._value(t) for t in nest.leaves(args[0], torch.is_tensor)]
        elif name in EXPORTS:
            self._exported[(*args[0].shape,)] = self._add(name, args, kwargs, [])
        elif outputs := nest.leaves(args[0] if name == "setitem" else result, torch.is_tensor):
            op = self._add(ALIASES.get(name, name), args, kwargs, outputs)
            if name in SUPERVISED and inspect.isfunction(func) and not self.graph.losses:
                given = dict(zip(LOSS_ARGUMENTS, args, strict=False), **kwargs, result=result)
                # Logits can be huge, and a graph would keep all activations after a failed attempt.
                op.given = nest.map_tensors(Tensor.detach, given)
                op.given["input"] = torch.atleast_1d(op.given["input"])[:1].clone()
                self.graph.supervised.append(op)

    def _add(self, name: str, args: Any, kwargs: dict[str, Any], outputs: list[Tensor]) -> Op:
        if len(self.graph.ops) >= MAX_OPS:
            raise OverflowError
        tensors = nest.leaves((args, kwargs), torch.is_tensor)
        if name.endswith("_like") or name.startswith("new_") or name == "grad":
            tensors = []  # They take no value from their argument.
        elif name in ("to", "type_as", "view_as", "reshape_as", "expand_as"):
            tensors = tensors[:1]
        inputs = list(map(self._value, tensors))
        named: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        plain = {key: value for key, value in named if isinstance(value, int | float | str)}
        call = self._calls[-1] if self._calls else None
        site = current_site(self._names.get(call.module, "") if call else "")
        op = Op(name, inputs, plain, site, torch.is_grad_enabled(), call)
        for tensor, value in zip(tensors, inputs, strict=True):
            value.users.append(op)
            if name in KEEPS_DATA and value.from_batch and not value.from_weights:
                value.data = tensor
        for tensor in outputs:
            if inputs or name not in ("tensor", "as_tensor"):
                self._values[tensor] = self._new_value(tensor, op)
        self.graph.ops.append(op)
        return op

    def _value(self, tensor: Tensor) -> Value:
        if (value := self._values.get(tensor)) is None:
            # No recorded operation made this tensor. If a tensor of the same shape has left torch
            # through `numpy` or `tolist`, assume that its values have come back.
            returns = tensor.ndim and not isinstance(tensor, nn.Parameter)
            export = self._exported.pop((*tensor.shape,), None) if returns else None
            value = self._values[tensor] = self._new_value(tensor, export)
            # A step that is given no batch finds one in a variable, or draws it.
            if returns and not (export or self.graph.batch or tensor.requires_grad):
                value.from_batch = id(tensor) not in self._buffers
        value.requires_grad |= tensor.requires_grad  # An autograd.Function sets it afterwards.
        return value

    def _new_value(self, tensor: Tensor, op: Op | None) -> Value:
        inputs = op.inputs if op else []
        parameter = tensor if isinstance(tensor, nn.Parameter) else None
        value = Value((*tensor.shape,), tensor.requires_grad, op, parameter)
        value.from_batch = any(each.from_batch for each in inputs)
        value.from_weights = parameter is not None or any(each.from_weights for each in inputs)
        if op:
            op.outputs.append(value)
        return value

    @_never_raising
    def _enter_module(self, module: nn.Module, args: Any) -> None:
        if isinstance(module, FUSED) and not module.training and self._is_innermost_mode():
            self._unwatched = module
            self.__exit__(None, None, None)
        if self._only and module not in self._only:
            return
        caller = self._calls[-1] if self._calls else None
        first = next(iter(nest.leaves(args, torch.is_tensor)), None)
        shape = () if first is None or first.is_nested else (*first.shape,)
        is_outermost = module in self._names and not (caller and caller.outermost())
        site = current_site(self._names.get(module, ""))
        grad_enabled = torch.is_grad_enabled()
        call = Call(module, caller, site, module.training, grad_enabled, shape, is_outermost)
        self._calls.append(call)
        self.graph.calls.append(call)
        if shape and first is args[0] and _is_a_layer(module) and not self.graph.losses:
            value = self._value(first)
            if self._only or (value.from_batch and not value.from_weights):
                self.graph.entries.append(Entry(call, value, first))

    @_never_raising
    def _leave_module(self, module: nn.Module, args: Any, *rest: Any) -> None:
        # If the module has raised, torch calls this hook without the keyword arguments.
        kwargs, output = rest if len(rest) == 2 else ({}, None)
        if torch.is_tensor(mask := kwargs.get("attention_mask")) and not self.graph.losses:
            self.graph.attention_mask = mask
        if not self._only and (module is self._unwatched or isinstance(module, SCRIPT_MODULE)):
            inputs = args, kwargs, list(module.parameters())
            self._add(type(module).__name__, inputs, {}, nest.leaves(output, torch.is_tensor))
        if module is self._unwatched:
            self._watch_again()
        if self._only and module not in self._only:
            return
        if (call := self._calls.pop()).is_outermost:
            call.arguments = args, kwargs

    def _is_innermost_mode(self) -> bool:
        return torch.overrides._get_current_function_mode() is self

    def _watch_again(self) -> None:
        if self._unwatched is not None:
            self._unwatched = None
            self.__enter__()


def _is_a_layer(module: nn.Module) -> bool:
    return next(module.children(), None) is None and next(module.parameters(), None) is not None


def _with_dropped_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Restore the arguments that a torch function does not pass on to a function mode.

    `F.l1_loss` drops its `weight`, for example. The values are read from the function's own frame.
    """
    frame, code = sys._getframe(3), func.__code__
    if frame.f_code is not code:
        return kwargs
    names = code.co_varnames[len(args) : code.co_argcount + code.co_kwonlyargcount]
    return {name: frame.f_locals[name] for name in names} | kwargs
