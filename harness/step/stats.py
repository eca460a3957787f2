"""Measurements of the model. They stay on the device until `read`, to save syncs."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from harness.devices.private_names import SCRIPT_MODULE, foreach
from harness.state.parts import gradients_of
from harness.tensors import nest
from harness.tensors.sharding import local

READ_EVERY_STEPS = 5
READ_EVERY_STEP_UNTIL = 10  # A rate that is far too high shows within the first updates.
LAYERS_EVERY_STEPS = 50
MAX_LAYERS = 24  # The most layers whose gradients and updates are charted.
MAX_COPIED = 2**18  # A larger layer's update is measured on evenly spaced rows of it.
MAX_OUTPUTS = 2**24  # The same for the spread of an output, such as a language model's logits.
VARIANCE_FLOOR = 1e-3  # A running variance below this counts as this, so ratios stay meaningful.
PLAIN = frozenset({Tensor, nn.Parameter})


def is_due(step: int) -> bool:
    return step < READ_EVERY_STEP_UNTIL or step % READ_EVERY_STEPS == 0


def norms(tensors: list[Tensor]) -> list[Tensor]:
    if not tensors:
        return []
    with torch.no_grad():
        is_plain = PLAIN.issuperset(map(type, tensors))
        return list(foreach("norm", tensors if is_plain else list(map(local, tensors))))


def gradient_values(params: Iterable[Tensor]) -> list[Tensor]:
    grads: list[Any] = list(filter(partial(is_not, None), gradients_of(params)))
    if PLAIN.issuperset(map(type, grads)) and not any(map(attrgetter("is_sparse"), grads)):
        return grads
    return [grad.coalesce().values() if grad.is_sparse else local(grad) for grad in grads]


def read(groups: dict[str, list[Tensor]]) -> dict[str, list[float]]:
    """Bring groups of scalars, or of vectors, to the host together: on a GPU, in a single sync."""
    of_scalars = {name: g for name, g in groups.items() if g and not g[0].ndim}
    of_vectors = {name: g for name, g in groups.items() if g and g[0].ndim}
    parts = [*chain(*of_vectors.values())]
    if of_scalars:
        parts.append(torch.stack([*chain(*of_scalars.values())]))
    values = iter((torch.cat(parts) if parts[1:] else parts[0]).tolist() if parts else ())
    counts = {name: sum(map(len, g)) for name, g in of_vectors.items()}
    counts |= {name: len(g) for name, g in of_scalars.items()}
    found = {name: list(islice(values, count)) for name, count in counts.items()}
    return {name: found.get(name, []) for name in groups}


class _SpreadHook:
    def __init__(self, spreads: list[Tensor]) -> None:
        self.spreads = spreads

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> None:
        floats = (t for _, t in nest.tensors(output) if t.is_floating_point() and t.ndim)
        first = next(floats, None)
        if first is not None and not self.spreads and first.numel():
            rows = first.detach().reshape(-1, first.shape[-1] if first.ndim > 1 else 1)
            rows = rows[:: first.numel() // MAX_OUTPUTS + 1]
            if len(rows) > 1:
                self.spreads.append(rows.float().std(0).mean())

    def __reduce__(self) -> tuple[Any, ...]:
        """If a step copies or pickles its model, the copied hook idles on a dummy reading."""
        return _SpreadHook, ([torch.zeros(())],)


class ModelStats:
    def __init__(self, model: nn.Module, fixed: Collection[Tensor] = ()) -> None:
        self.network = model  # Whose output is watched.
        floats = ((n, p) for n, p in model.named_parameters() if p.is_floating_point())
        self.weights: dict[str, Tensor] = {
            name: weight for name, weight in floats if weight not in fixed
        }
        self._norm_layers: dict[str, Any] = {
            name: module
            for name, module in model.named_modules()
            if isinstance(getattr(module, "running_var", None), Tensor)
        }
        self.norm_layer_names = list(self._norm_layers)
        layers = [name for name, w in self.weights.items() if w.ndim > 1 and w.requires_grad]
        self.layers = layers[:: -(-len(layers) // MAX_LAYERS) or 1]
        # Of a sharded model, whose `weight_norms` are those of this rank's rows.
        self.whole_norms: Callable[[], list[float]] | None = None
        self._layer_sizes: tuple[int, list[Tensor]] = (-1, [])

    @contextmanager
    def watching_update(self, step: int) -> Iterator[None]:
        """Now and then, measure the update inside the block. The next step reads the result."""
        if (step + 1) % LAYERS_EVERY_STEPS or not self.layers:
            yield
            return
        weights = [self.weights[name] for name in self.layers]
        rows = [local(weight).detach()[:: weight.numel() // MAX_COPIED + 1] for weight in weights]
        before = [each.clone() for each in rows]
        grads = [w.grad if w.grad is not None and not w.grad.is_sparse else None for w in weights]
        dense = [own[:0] if grad is None else grad for grad, own in zip(grads, rows, strict=True)]
        sizes = norms(dense) + norms(before)
        yield
        foreach("sub_", before, rows)
        self._layer_sizes = step + 1, sizes + norms(before)

    def layer_sizes(self, step: int) -> list[Tensor]:
        """The norms of the layers' gradients, then of their rows, then of the rows' updates."""
        return self._layer_sizes[1] if self._layer_sizes[0] == step else []

    def weight_norms(self) -> list[Tensor]:
        return norms(list(self.weights.values()))

    def trained(self) -> list[Tensor]:
        return list(filter(attrgetter("requires_grad"), self.weights.values()))

    def is_broken(self) -> bool:
        """Whether a weight that trains holds a NaN or an infinity."""
        trained = self.trained()
        if math.isfinite(sum(read({"norms": norms(trained)})["norms"])):
            return False
        return bool(nest.non_finite(trained))  # A norm may overflow, too.

    def variance_norms(self) -> list[Tensor]:
        return norms([layer.running_var for layer in self._norm_layers.values()])

    def variance_growth(self, readings: dict[str, list[float]]) -> tuple[float, str]:
        """The most that a running variance grew in a step, and in which layer."""
        pairs = zip(readings["variances_before"], readings["variances"], strict=True)
        growths = (b / max(a, VARIANCE_FLOOR) if math.isfinite(b) else math.inf for a, b in pairs)
        named = zip(growths, self.norm_layer_names, strict=True)
        return max(named, key=lambda pair: pair[0], default=(1.0, ""))

    @contextmanager
    def observing(
        self, step: int, known: dict[str, list[Tensor]]
    ) -> Iterator[dict[str, list[Tensor]]]:
        """Measure around a step's passes. Afterwards the dict is ready for `read`."""
        measured = known | {"layers": self.layer_sizes(step), "spread": []}
        hook = self._hook_the_output(measured["spread"]) if is_due(step) else None
        try:
            yield measured
        finally:
            if hook:
                hook.remove()
        measured["variances"] = self.variance_norms()
        if "weights" not in measured:  # A step that updates inside the block measures them first.
            measured["weights"] = self.weight_norms() if is_due(step) else []

    def _hook_the_output(self, spreads: list[Tensor]) -> RemovableHandle | None:
        """Collects how much the model's output differs between samples and positions."""
        if isinstance(self.network, SCRIPT_MODULE):  # It takes no hooks.
            return None
        return self.network.register_forward_hook(_SpreadHook(spreads))
