"""Watch every operator, forward and backward, and follow non-finite values to their origin.

Healthy steps hold infinities (masks) and even NaNs (in a branch that `where` drops). So making
one is not enough for blame: each non-finite tensor inherits the origin of its inputs, and the
culprit is the origin that reaches the loss, a gradient, a weight or an exception.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from harness.devices.private_names import SCRIPT_MODULE, DispatchMode, has
from harness.numerics import CHECKED_LOSSES
from harness.numerics.compiling import uncompiled
from harness.tensors import nest
from harness.tensors.sharding import is_sharded, local
from harness.tracing.sites import Site, current_site, is_sharding_itself

# Their first argument is only a destination, and may hold uninitialised memory.
_OVERWRITES = {"copy", "fill", "zero", "bernoulli", "normal", "uniform", "random", "exponential"}
# Their other outputs are working memory, which is full of -inf.
_FIRST_OUTPUT_ONLY = {name for loss in CHECKED_LOSSES for name in loss.operators}
_TESTS_FOR_NAN = {"isnan", "eq", "ne"}  # `isfinite` is made of these.
_SELECTIONS = {"where", "masked_fill", "masked_select", "nan_to_num", "nansum", "index"}


@dataclass
class Call:
    name: str
    args: list[Any]
    site: Site
    number: int  # Its place among the calls of the trace.
    node: str = ""  # For an operator of the backward pass, its autograd node.
    forward: "Call | None" = None  # And the call that made that node.
    origin: "Origin | None" = None  # Set if this call made a non-finite value.
    is_evidence: bool = False  # Whether a finding may name it.

    @property
    def inputs(self) -> list[Tensor]:
        return [t for _, t in nest.tensors(self.args)]


@dataclass
class Origin:
    call: Call
    output: Tensor | None = None  # None if the call raised.
    error: str = ""
    samples: list[int | str] = field(default_factory=list)  # Of the micro-batch that was running.
    intended: bool = False  # An infinity written on purpose: a mask.
    arrived_in: str = ""  # It was there before the step, in this weight or input.
    mask: Site | None = None  # Where the infinities among its inputs were written.
    dropped_at: Site | None = None  # Where the forward pass selected it away.
    # When a non-finite input first meets the weights, that call gets a separate origin, and this
    # field points back to the input's.
    input: "Origin | None" = None
    meets_the_weights: Call | None = None
    is_looked_for: bool = False  # Of an input: the step has tested it for NaN.
    masked_late: "Origin | None" = None  # Of an input: dropped only after it had met the weights.

    def __post_init__(self) -> None:
        self.call.is_evidence = True
        if self.output is not None:
            self.output = _host_copy(self.output)


def _passed_on(origin: Origin, call: Call) -> Origin:
    """An input that is not finite can only reach a gradient once it has met the weights."""
    is_an_input = origin.arrived_in == "an input" and not origin.input
    if is_an_input and not call.node and any(tensor.requires_grad for tensor in call.inputs):
        origin = replace(origin, input=origin, meets_the_weights=call, dropped_at=None)
        call.is_evidence = True
    return origin


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _exceeds(limit: float, tensor: Tensor) -> bool:
    """A NaN exceeds every limit."""
    dense = tensor.is_floating_point() and tensor.layout == torch.strided and not tensor.is_nested
    if not dense or tensor.is_meta:
        return False
    # Its extremes, since a mask of the tensor's size might not fit on the device.
    return bool(tensor.numel()) and not all(abs(x.item()) < limit for x in tensor.aminmax())


def _debug(operation: str, inputs: list[Any], site: Site) -> None:
    print(f"Stopped before {operation} at {site}. `inputs` holds its arguments; `up` leads there.")
    breakpoint()
    del inputs  # The debugger stops on this line, with them in scope.


# Without these, an operator cannot be placed in the graph, and nothing is traced.
AUTOGRAD_NAMES = "torch._C:_current_autograd_node", "torch.autograd:_get_sequence_nr"


class Tracer(DispatchMode):
    def __init__(
        self,
        model: nn.Module,
        break_at: int | None = None,
        limit: float = math.inf,
        keeps: Callable[[int], bool] = lambda number: True,
    ) -> None:
        """With a `limit`, finite values of that size are followed as if they were infinite.

        A call that makes a bad value keeps its arguments, in host memory. `keeps` says which other
        forward calls do, in case their derivative turns out to be the culprit.
        """
        super().__init__()
        self.limit = limit
        self._is_bad = partial(_exceeds, limit)
        self.raised = False  # Whether the traced code did.
        self.model = model
        self.break_at = break_at  # The number of the call at which to open a debugger.
        self._keeps = keeps
        self._count = 0
        self.samples: list[int | str] = []  # The caller may name the running micro-batch.
        self.culprit: Origin | None = None
        self.weight_writes: dict[str, Call] = {}  # In-place writes that grow a weight.
        self._origins = WeakIdKeyDictionary()  # storage: Origin
        self._calls: dict[int, Call] = {}  # By the sequence number of their autograd node.
        self._modules: list[str] = []
        self._fallback: Origin | None = None
        self._raised: Origin | None = None
        self._ran_backward = False
        self._trains = torch.is_grad_enabled()
        self._paused = self._updating = False
        state = dict(model.named_parameters()) | dict(model.named_buffers())
        self._names = WeakIdKeyDictionary()  # storage: the name of a weight or buffer
        self._learn_names(state)
        self._weights = {k: local(p) for k, p in model.named_parameters() if not is_lazy(p)}
        self._is_sharded = any(map(is_sharded, state.values()))

    @property
    def stop_number(self) -> int | None:
        """Where a second, identical trace should break: at the forward call to blame."""
        call = self.culprit.call if self.culprit else next(iter(self.weight_writes.values()), None)
        return (call.forward or call).number if call else None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(uncompiled())
            for name, module in self.model.named_modules():
                if not isinstance(module, SCRIPT_MODULE):
                    enter = partial(self._enter_module, name)
                    stack.enter_context(module.register_forward_pre_hook(enter))
                    stack.enter_context(module.register_forward_hook(self._exit, always_call=True))
            # A user's own optimizer is not in torch's files, so its frames do not give it away.
            stack.enter_context(register_optimizer_step_pre_hook(partial(self._in_update, True)))
            stack.enter_context(register_optimizer_step_post_hook(partial(self._in_update, False)))
            for weight in self._weights.values():
                if weight.requires_grad:
                    stack.enter_context(weight.register_hook(self.reaches))
            try:
                with self if has(*AUTOGRAD_NAMES) else nullcontext():
                    yield
            except Exception:
                self.raised = True
                self.culprit = self.culprit or self._raised or self._fallback
                raise
        for weight in self._weights.values():
            self.reaches(weight)
        if not self._ran_backward:
            self.culprit = self.culprit or self._fallback

    def _in_update(self, inside: bool, *hook_arguments: Any) -> None:
        self._updating = inside

    def _learn_names(self, tensors: dict[str, Any]) -> None:
        for name, tensor in tensors.items():
            if not is_lazy(tensor) and tensor.layout == torch.strided:
                self._names[local(tensor).untyped_storage()] = name

    def _enter_module(self, name: str, module: nn.Module, inputs: Any) -> None:
        if self._is_sharded:  # FSDP2 has just swapped in whole copies of its weights.
            self._learn_names(dict(module.named_parameters(name, recurse=False)))
        if module is self.model and not self.samples:
            first = next((t for _, t in nest.tensors(inputs) if t.ndim), ())
            self.samples = list(range(len(first)))
        self._modules.append(name or type(module).__name__)
        self._updating = False  # A closure runs the model inside the optimizer's step.

    def _exit(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self._modules.pop()
        if module is self.model:
            for _, tensor in nest.tensors(output):
                self._fallback = self._accident_in(tensor) or self._fallback

    def _origin_of(self, tensor: Tensor) -> Origin | None:
        paused, self._paused = self._paused, True
        try:
            return self._origins.get(tensor.untyped_storage()) if self._is_bad(tensor) else None
        finally:
            self._paused = paused

    def _accident_in(self, tensor: Tensor) -> Origin | None:
        origin = self._origin_of(tensor)
        return origin if origin and not origin.intended else None

    def reaches(self, tensor: Tensor) -> None:
        """This tensor matters. If it is not finite, its origin is the culprit."""
        self.culprit = self.culprit or self._origin_of(local(tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.strip("_")
        if any(map(is_sharded, types)):
            # DTensor then dispatches the operator again, on this rank's local shard.
            return NotImplemented
        if self._paused or "empty" in name or (self._is_sharded and is_sharding_itself()):
            return func(*args, **kwargs)
        call = self._record(name, [*args, *(v for k, v in kwargs.items() if k != "out")])
        try:
            return self._watch(call, func, args, kwargs)
        finally:
            is_kept = call.is_evidence or (not call.node and self._keeps(call.number))
            # FSDP2 frees a whole weight's memory after use, so a view of it would dangle.
            keep = partial(Tensor.to, device="cpu", copy=self._is_sharded)
            call.args = nest.map_tensors(lambda t: keep(t.detach()), call.args) if is_kept else []

    def forward_call(self, number: int) -> Call | None:
        return next((call for call in self._calls.values() if call.number == number), None)

    def _watch(self, call: Call, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = call.name
        if "AccumulateGrad" in call.node and call.inputs:  # Also of parameters outside the model.
            self.reaches(call.inputs[-1])
        if name == "lift_fresh" and self._is_bad(args[0]) and not args[0].isnan().any():
            origin = Origin(call, args[0], "", self.samples, intended=True)  # torch.tensor([inf])
            self._origins[args[0].untyped_storage()] = origin
        if func.is_view:  # It shares its storage, and so its origin, with its input.
            return func(*args, **kwargs)
        if name == "ones_like" and args[0].numel() == 1:  # How backward() begins.
            self.reaches(args[0])
            # The value has reached the loss, so it was not masked, not even too late.
            if origin_of_loss := self._origin_of(args[0]):
                (origin_of_loss.input or origin_of_loss).masked_late = None
        written = [
            tensor
            for spec, value in zip(func._schema.arguments, args, strict=False)
            if spec.alias_info and spec.alias_info.is_write
            for _, tensor in nest.tensors(value)
        ]
        read = call.inputs[1:] if name in _OVERWRITES else call.inputs
        read = [] if name.endswith("_like") else read  # These take only its shape.
        sources = [self._source(t, call) for t in read if self._is_bad(t)]
        for source in sources if name in _TESTS_FOR_NAN else ():
            source.is_looked_for = True
        weights = self._weights_among(written, call)
        if written:
            call.args = nest.map_tensors(_host_copy, call.args)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            accidents = [source for source in sources if not source.intended]
            self._raised = accidents[0] if accidents else Origin(call, error=str(error))
            raise
        for weight, norm in weights.items():  # Clamping or renormalising is no fault.
            now = self._weights[weight].detach().norm()
            if now > 1.001 * norm or not now.isfinite():
                self.weight_writes.setdefault(weight, call).is_evidence = True
        outputs = [t for _, t in nest.tensors(result)][: 1 if name in _FIRST_OUTPUT_ONLY else None]
        bad = [t for t in outputs + written if self._is_bad(t)]
        for tensor in bad:
            origin = self._origins[tensor.untyped_storage()] = self._blame(call, tensor, sources)
            # A scalar is most likely the loss. Without gradients, the last value is the result.
            if (tensor.ndim == 0 or not self._trains) and not origin.intended:
                self._fallback = origin
        if not bad and not call.node and name in _SELECTIONS:
            for source in sources:
                source.dropped_at = source.dropped_at or call.site
                if source.input:
                    source.input.masked_late = source
        return result

    def _record(self, name: str, args: list[Any]) -> Call:
        node = torch._C._current_autograd_node()
        site = current_site(self._modules[-1] if self._modules else "")
        site = replace(site, in_optimizer=True) if self._updating else site
        self._count += 1
        if self._count == self.break_at:
            _debug(name, args, site)
        if node is None:
            # Autograd has just numbered this operator's node, if it has one.
            call = Call(name, args, site, self._count)
            self._calls.setdefault(torch.autograd._get_sequence_nr() - 1, call)
            return call
        self._ran_backward = True
        forward = self._calls.get(node._sequence_nr())
        site = forward.site if forward else site
        return Call(name, args, site, self._count, node.name(), forward)

    def _source(self, tensor: Tensor, call: Call) -> Origin:
        storage = tensor.untyped_storage()
        if storage not in self._origins:
            name = self._names.get(storage, "")
            negative_only = tensor.max().item() < math.inf
            constant = not tensor.ndim and not tensor.isnan()
            mask = name not in self._weights and (negative_only or constant)
            self._origins[storage] = Origin(
                call, tensor, "", self.samples, mask, arrived_in=name or "an input"
            )
        return self._origins[storage]

    def _blame(self, call: Call, output: Tensor, sources: list[Origin]) -> Origin:
        made_nan = math.isnan(output.max().item())
        accidents = [source for source in sources if not source.intended]
        # A softmax over a row of -inf is blamed itself, whatever made the row.
        masked_row = (
            "softmax" in call.name
            and not call.node
            and bool(call.inputs[0].amax(call.args[1]).isneginf().any())
        )
        if accidents and not masked_row:
            return _passed_on(accidents[0], call)
        if sources and not made_nan:
            return sources[0]
        constants = [a for a in call.args if isinstance(a, float) and math.isinf(a)]
        intended = bool(constants) and not made_nan and "norm" not in call.name
        call.origin = Origin(call, output, "", self.samples, intended)
        call.origin.mask = sources[0].call.site if sources else None
        return call.origin

    def _weights_among(self, written: list[Tensor], call: Call) -> dict[str, Tensor]:
        """The trainable weights that a call outside the optimizer writes to, with their norms."""
        dense = [t for t in written if t.layout == torch.strided and not call.site.in_optimizer]
        names = {self._names.get(tensor.untyped_storage(), "") for tensor in dense}
        weights = {name: self._weights[name] for name in names & self._weights.keys()}
        return {name: w.detach().norm() for name, w in weights.items() if w.requires_grad}
