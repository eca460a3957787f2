"""Layers that do not learn: they get no gradient, or they get one and no update."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.checks.cuts import cuts_before
from harness.checks.finding import Finding, at, listed
from harness.checks.graph import Graph, Op, Value, upstream
from harness.checks.weights import is_untrained
from harness.state.parts import optimized_parameters
from harness.step import stats
from harness.tensors.checksums import checksum

MIN_UPDATES = 4  # Fewer show too little.
MIN_STEPS = 32  # Without an update.


@dataclass
class Weight:
    layer: str
    is_untrained: bool | None  # When the run began.
    was_frozen: bool
    checksum: Tensor | None = None  # When the window opened.
    had_gradient: bool = False  # At any update, if only of zeros.
    is_fed: bool = False  # Whether it has had a gradient that is not zero.


class LayerWatch:
    def __init__(self, model: nn.Module, optimizers: list[Optimizer]) -> None:
        self.weights: dict[Tensor, Weight] = {}
        self.optimized = set(optimized_parameters(*optimizers))
        self._unregistered: set[Tensor] = set()
        self._updates = 0  # In this window.
        for name, layer in model.named_modules():
            self._add(layer, name)
        self.is_pretrained = any(w.is_untrained is False for w in self.weights.values())
        self._in_model = set(self.weights)

    def open_window(self) -> None:
        self._updates = 0
        for param, weight in self.weights.items():
            weight.checksum = checksum(param) if param.requires_grad else None

    def add_unregistered(self, graph: Graph) -> None:
        """The layers that the model calls without owning them, as from a plain list."""
        for call in graph.calls:
            if call.outermost() and call.caller:
                known = set(self.weights)
                self._add(call.module, f"{type(call.module).__name__} at {at(call.site)}")
                self._unregistered |= self.weights.keys() - known

    def after_update(self, optimizer: Optimizer) -> None:
        self._updates += 1
        self.optimized.update(optimized_parameters(optimizer))
        unfed = (p for p, weight in self.weights.items() if not weight.is_fed)
        # A layer that was frozen after an earlier stage still has that stage's gradients.
        new = [p for p in unfed if p.grad is not None and (p.requires_grad or p in self.optimized)]
        norms = stats.read({"norms": stats.norms(stats.gradient_values(new))})["norms"]
        for param, norm in zip(new, norms, strict=True):
            weight = self.weights[param]
            weight.had_gradient, weight.is_fed = True, norm != 0
            weight.checksum = checksum(param) if weight.checksum is None else weight.checksum

    def findings(self, graph: Graph | None, steps: int) -> Iterator[Finding]:
        weights = self.weights
        if not self._updates and steps >= MIN_STEPS:
            yield from self._never_updated(steps)
        if self._updates < MIN_UPDATES:
            return
        if text := self.all_frozen():
            yield Finding("not_optimized", text, True, lambda: not self.all_frozen())
            return
        yield from self._frozen_at_random(graph) if graph else ()
        left_out = [p for p, w in weights.items() if w.is_fed and p not in self.optimized]
        yield from self._not_optimized([p for p in left_out if self._stands_still(p)])
        unfed = [p for p, w in weights.items() if p in self.optimized and not w.is_fed]
        # A weight that changes without a gradient is a moving average or is updated by hand, so it
        # is not reported.
        starved = [p for p in unfed if weights[p].had_gradient or self._stands_still(p)]
        yield from self._starved([p for p in starved if p.requires_grad], graph)

    def all_frozen(self) -> str | None:
        """The warning to give if all the optimizer's weights are frozen, or else None.

        A weight that has had a gradient does not count as frozen, because a step may unfreeze what
        it trains and freeze it again afterwards.
        """
        held = [self.weights.get(param) for param in self.optimized]
        if any(p.requires_grad for p in self.optimized) or any(w and w.had_gradient for w in held):
            return None
        names = self._names(param for param in self.weights if param in self.optimized)
        return (
            f"All that the optimizer holds is frozen ({names or 'none of it is in the model'}), so "
            "nothing can learn. Call requires_grad_(True) on what is to be trained, and build the "
            "optimizer after adding new layers."
        )

    def _never_updated(self, steps: int) -> Iterator[Finding]:
        params = [p for p in self.weights if p in self.optimized and p.requires_grad]
        if params and all(map(self._stands_still, params)):
            yield Finding(
                "not_optimized",
                f"The weights did not change in {steps} steps: optimizer.step() was never called. "
                "Call it after the backward pass.",
                is_refuted=self._have_moved(params),
            )

    def _frozen_at_random(self, graph: Graph) -> Iterator[Finding]:
        """Find frozen layers that feed a trained one and still hold their initial weights.

        It takes two in a row, because a single random layer may be a deliberate projection. A
        random network that only produces targets feeds no trained layer, so it is not reported.
        """
        ops, fed = graph.training_ops(), {p for p, w in self.weights.items() if w.is_fed}
        taken = (v for op in ops if any(v.parameter in fed for v in op.inputs) for v in op.inputs)
        behind = {value.parameter for value in upstream(taken)} - fed
        frozen = [param for param, w in self.weights.items() if param in behind and w.was_frozen]
        verdicts = {self.weights[param].is_untrained for param in frozen}
        if True in verdicts and False not in verdicts and _depth(ops, set(frozen)) > 1:
            yield Finding(
                "not_loaded",
                f"{self._names(frozen)} are frozen, and still hold random weights, as they were "
                "initialised. If they should be pretrained, they were not loaded: load_state_dict "
                "with strict=False passes over keys that do not match, so look at what it returns.",
                is_refuted=self._have_moved(frozen),
            )

    def _not_optimized(self, params: list[Tensor]) -> Iterator[Finding]:
        seen = f"had gradients, and did not change in {self._updates} updates, since no optimizer"
        forgotten = [p for p in params if self._is_new(p) or self.weights[p].was_frozen]
        strangers = [p for p in self.optimized - self._in_model if p.grad is None]
        if strangers and params:
            shapes = {each.shape for each in strangers}
            forgotten = [p for p in params if p.shape in shapes or self._is_new(p)]
            cure = (
                f"The optimizer holds {len(strangers)} tensors that are not in the model, as of an "
                "earlier copy or a replaced layer. Build the optimizer last."
            )
        elif self._unregistered.intersection(forgotten):
            cure = "The model does not own it. Keep layers in attributes or an nn.ModuleList."
        else:
            cure = "Give these parameters to the optimizer, or freeze them with requires_grad_."
        if forgotten:
            text = f"{self._names(forgotten)} {seen} holds the weights. {cure}"
            yield Finding("not_optimized", text, True, self._have_moved(forgotten))
        elif params:
            saving = "Freezing them with requires_grad_(False) would save computing the gradients."
            text = f"{self._names(params)} {seen} holds the weights. {saving}"
            yield Finding("not_optimized", text, False, self._have_moved(params))

    def _starved(self, params: list[Tensor], graph: Graph | None) -> Iterator[Finding]:
        fed = {param for param, weight in self.weights.items() if weight.is_fed}
        seen = f"got no gradient in {self._updates} updates"
        for cut, behind in cuts_before(graph, set(params), fed) if graph and params else ():
            if new := [p for p in params if p in behind and (self._is_new(p) or not fed)]:
                yield Finding(
                    "cut_graph",
                    f"{self._names(new)} {seen}, although the loss depends on the output: "
                    f"{cut.name} at {at(cut.site)} cuts the graph. Remove it, or use a "
                    "differentiable operation there.",
                    is_refuted=self._have_moved(new),
                )
                return
        if params and not fed and not self._any_optimized_gradient():
            yield Finding(
                "zero_grad",
                f"The model {seen}: all were empty or zero when optimizer.step ran. In a step of "
                "your own, call zero_grad, backward and step in this order. Check too that the "
                "loss keeps its graph, and that the weights do not all start at zero.",
                is_refuted=self._have_moved(params),
            )
        elif params:
            text = f"{self._names(params)} {seen}, and so did not learn."
            yield Finding("cut_graph", text, False, self._have_moved(params))

    def _any_optimized_gradient(self) -> bool:
        """What is trained may lie outside the model: an input, or a copy in higher precision."""
        return any(p.grad is not None for p in self.optimized - self._in_model)

    def _add(self, layer: nn.Module, name: str) -> None:
        own = layer.named_parameters(recurse=False)
        new = {key: p for key, p in own if p.is_floating_point() and p not in self.weights}
        untrained = is_untrained(layer) if new else None
        has_parts = next(layer.children(), None) is not None
        for key, param in new.items():
            label = ".".join(filter(None, [name, key])) if has_parts or not name else name
            self.weights[param] = Weight(label, untrained, not param.requires_grad)

    def _is_new(self, param: Tensor) -> bool:
        untrained = self.weights[param].is_untrained
        return not self.is_pretrained if untrained is None else untrained

    def _stands_still(self, param: Tensor) -> bool:
        before = self.weights[param].checksum
        return before is not None and torch.equal(before, checksum(param))

    def _have_moved(self, params: list[Tensor]) -> Callable[[], bool]:
        """A function that tells later whether these weights have begun to train after all.

        A later stage of training may reach them, which refutes the finding. Weight decay moves a
        weight even if its gradient is zero, so in that case the test is for a nonzero gradient.
        """
        before = {param: checksum(param) for param in params}
        decaying = any(self.weights[p].had_gradient and p in self.optimized for p in params)
        return lambda: (
            all(self.weights[param].is_fed for param in params)
            if decaying
            else not any(torch.equal(old, checksum(param)) for param, old in before.items())
        )

    def _names(self, params: Iterable[Tensor]) -> str:
        return listed(self.weights[param].layer for param in params)


def _depth(ops: list[Op], weights: set[Tensor]) -> int:
    """The most layers with these weights that lie one behind the other."""
    depths: dict[Value, int] = {}
    for op in ops:
        is_a_layer = any(v.parameter in weights and len(v.shape) > 1 for v in op.inputs)
        depth = max((depths.get(value, 0) for value in op.inputs), default=0) + is_a_layer
        depths |= dict.fromkeys(op.outputs, depth)
    return max(depths.values(), default=0)
