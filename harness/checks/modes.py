"""Find models that are trained in eval mode, or validated in training mode."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from harness.checks.finding import Finding, at, listed
from harness.checks.graph import Graph, Op
from harness.checks.probe import Probe, ProbeFailed
from harness.tensors import nest
from harness.tracing.sites import Site, current_site

DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout


def mode_dependent(model: nn.Module, prefix: str = "") -> list[str]:
    """The layers that act differently in eval mode."""

    def depends(layer: nn.Module) -> bool:
        if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
            return layer.dropout > 0
        if isinstance(layer, DROPOUTS):
            return layer.p > 0
        # Without a momentum, its statistics are being estimated anew, as after weight averaging.
        return bool(getattr(layer, "track_running_stats", 0) and getattr(layer, "momentum", 0))

    named = model.named_modules(prefix=prefix)
    return [f"{name} ({type(layer).__name__})" for name, layer in named if depends(layer)]


def left_in_eval(
    graph: Graph, roots: list[nn.Module], optimized: set[Any], may_be_meant: bool
) -> Iterator[Finding]:
    """Single layers in eval mode are frozen on purpose, so this asks about whole models."""
    used = {value.parameter for op in graph.training_ops() for value in op.inputs}
    for root in roots:
        own = set(root.modules())
        calls = [call for call in graph.calls if call.module in own and call.grad_enabled]
        trains = any(p.requires_grad and p in used and p in optimized for p in root.parameters())
        if trains and calls and not any(call.training for call in calls):
            name = calls[0].site.module if calls[0].module is root else ""
            if layers := mode_dependent(root, name):
                yield Finding(
                    "eval_mode",
                    f"{name or 'The model'} is being trained in eval mode, which turns dropout "
                    f"off and stops running statistics: {listed(layers)}. "
                    + ("If that is not meant, call" if may_be_meant else "After validating, call")
                    + " model.train().",
                    is_mistake=not may_be_meant,
                )


def dropout_in_eval(graph: Graph, model: nn.Module, device: torch.device) -> Iterator[Finding]:
    """The model's own dropout layers follow its mode. For any other dropout, try it out."""
    layers = {layer for layer in model.modules() if isinstance(layer, DROPOUTS)}
    calls = (op.call for op in graph.ops if op.call and _drops(op))
    suspects = (call.outermost() for call in calls if call.module not in layers)
    for call in {call.module: call for call in suspects if call}.values():
        with suppress(ProbeFailed):
            for op in filter(_drops, Probe(call, device).graph().ops):
                # Monte Carlo dropout is deliberate, and shows as a literal `True` in the source
                # line.
                is_meant = bool(re.search(r"(training=|, *)True\b", op.site.source))
                is_meant |= bool(op.call and op.call.module.training and op.site.module)
                yield Finding(
                    "validation_mode",
                    f"{op.name} at {at(op.site)} drops values in eval mode too, so validation and "
                    "predictions are random. To turn it off there, use an nn.Dropout made in "
                    "__init__, or make it depend on self.training.",
                    is_mistake=not is_meant,
                )


def _drops(op: Op) -> bool:
    if op.name == "scaled_dot_product_attention":
        return op.argument(4, "dropout_p", 0) > 0
    active = op.argument(2, "training", op.argument(2, "train", False))
    return "dropout" in op.name and bool(active) and op.argument(1, "p", 0) > 0


class ValidationWatch:
    """Between two steps, notices a model that is run without gradients, and in training mode."""

    def __init__(self, roots: list[nn.Module]) -> None:
        self._roots = {root for root in roots if mode_dependent(root)}
        self._hook: RemovableHandle | None = None
        self._seen: tuple[nn.Module, Site] | None = None
        self._last_input: Any = None
        self._quiet_gaps = 0

    def open(self) -> None:
        # A global hook: one on the model would be pickled and copied with it.
        if self._roots and not self._hook:
            self._hook = register_module_forward_pre_hook(self._on_call)

    def close(self) -> list[Finding]:
        if not self._hook:
            return []
        self._hook.remove()
        seen, self._seen, self._hook, self._last_input = self._seen, None, None, None
        if not seen:
            self._quiet_gaps += 1
            return []
        model, site = seen
        # A pass that comes before every step is part of training, as when an agent chooses its
        # actions. It counts as validation only after some gap between steps has had no such pass.
        is_validation = model in self._roots and self._quiet_gaps > 0
        layers = mode_dependent(model) if is_validation else []
        self._roots.discard(model)
        text = (
            f"Between steps, the model runs without gradients at {at(site)}, but in training mode. "
            f"So dropout is active, and running statistics take in those data: {listed(layers)}. "
            "Call model.eval() before validating, and model.train() afterwards."
        )
        return [Finding("validation_mode", text)] if layers else []

    def _on_call(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or module not in self._roots:
            return
        first = next(iter(nest.leaves(args, torch.is_tensor)), None)
        # Training mode is deliberate if the loop also runs this model in eval mode, or draws
        # several outputs for one input, as Monte Carlo dropout does.
        if not module.training or (first is not None and first is self._last_input):
            self._roots.discard(module)
        self._seen, self._last_input = self._seen or (module, current_site("")), first
