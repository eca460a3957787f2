"""Muon (Jordan and others, 2024): momentum, made orthogonal, for the matrices of hidden layers."""

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from harness.devices.private_names import foreach
from harness.numerics.precision import choose_precision
from harness.tensors.sharding import is_sharded, split_like

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
ITERATIONS = 5
# A matrix counts as wide if it has at least 64 rows, and 4 times as many columns as rows.
WIDE_ROWS, WIDE_RATIO = 64, 4
ADAM_RMS = 0.2  # Updates are scaled to the size of AdamW's, so that one LR serves both.
# On an accelerator, matrices are padded with zeros and stacked, to be orthogonalised together.
STACK_ELEMENTS = 2**24  # The most elements in one stack.
# A stack's product may cost this many multiplications, or twice what it would without padding.
FREE_PRODUCTS = 2**32


def orthogonalise(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    a, b, c = NEWTON_SCHULZ
    x = matrix / (matrix.norm() + 1e-7)
    # The shortcut needs all of float32's digits, and a GPU may multiply with fewer.
    if x.is_cpu and x.dtype == torch.float32 and WIDE_ROWS <= len(x) <= x.shape[1] / WIDE_RATIO:
        return _all_iterations(x @ x.T) @ x
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _all_iterations(gram: Tensor) -> Tensor:
    """Each iteration multiplies by a polynomial of the Gram matrix. This is their product.

    It comes from the small Gram matrix alone, which saves over half of a wide matrix's work.
    """
    a, b, c = NEWTON_SCHULZ

    def polynomial(gram: Tensor) -> Tensor:
        result = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        result.diagonal().add_(a)
        return result

    product = factor = polynomial(gram)
    for _ in range(ITERATIONS - 1):
        gram = factor @ gram @ factor
        factor = polynomial(gram)
        product = factor @ product
    return product


class _Stack:
    """Matrices that a device makes orthogonal together. Padding with zeros changes none of them."""

    def __init__(self, params: list[Tensor], workspace: Tensor) -> None:
        sides, shape = list(map(_sides, params)), _padded_shape(params)
        self.params = params
        self._matrices = workspace[: math.prod(shape)].view(shape)
        self._sizes = workspace.new_tensor([[[ADAM_RMS * long**0.5]] for _, long in sides])
        self._views = []  # Each has its parameter's shape.
        for param, padded, (short, long) in zip(params, self._matrices, sides, strict=True):
            matrix = padded[:short, :long] if len(param) == short else padded[:short, :long].T
            self._views.append(matrix.unflatten(1, param.shape[1:]))

    def orthogonalise(self, directions: list[Tensor]) -> list[Tensor]:
        """The updates, at the size of AdamW's. The next call of any stack overwrites them."""
        a, b, c = NEWTON_SCHULZ
        self._matrices.zero_()  # A NaN would stay in the padding.
        foreach("copy_", self._views, directions)
        norms = torch.linalg.vector_norm(self._matrices, dim=(1, 2), keepdim=True)
        x = self._matrices / norms.add_(1e-7)
        for _ in range(ITERATIONS):
            gram = torch.bmm(x, x.mT)
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        torch.mul(x, self._sizes, out=self._matrices)
        return self._views


def _sides(param: Tensor) -> tuple[int, int]:
    """The short and the long side of its matrix."""
    short, long = sorted((len(param), param.shape[1:].numel()))
    return short, long


def _padded_shape(params: list[Tensor]) -> tuple[int, int, int]:
    short, long = map(max, zip(*map(_sides, params), strict=True))
    return len(params), short, long


def _in_stacks(params: list[Tensor]) -> list[_Stack]:
    """They take turns in one workspace, so a large model pays only for its largest stack."""

    def fit_together(members: list[Tensor]) -> bool:
        count, short, long = _padded_shape(members)
        elements, needed = count * short * long, sum(m * m * n for m, n in map(_sides, members))
        return elements <= STACK_ELEMENTS and elements * short <= max(FREE_PRODUCTS, 2 * needed)

    groups: list[list[Tensor]] = []
    for param in sorted(params, key=_sides):
        if not (groups and fit_together([*groups[-1], param])):
            groups.append([])
        groups[-1].append(param)
    device, size = params[0].device, max(math.prod(_padded_shape(each)) for each in groups)
    dtype = torch.bfloat16 if choose_precision("auto", device) == "bf16" else torch.float32
    workspace = torch.empty(size, dtype=dtype, device=device)
    return [_Stack(each, workspace) for each in groups]


# By optimizer and group. As an attribute they would count as state, which a rollback keeps alive.
_stacks: WeakKeyDictionary["Muon", dict[int, tuple[Any, list[_Stack]]]] = WeakKeyDictionary()


class Muon(torch.optim.Optimizer):
    """Groups with `orthogonal` set get Muon, and the others AdamW.

    torch's own Muon takes neither convolutions nor the remaining parameters.
    """

    def __init__(
        self, groups: list[dict[str, Any]], lr: float, momentum: float, betas: tuple[float, float]
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "betas": betas}
        super().__init__(groups, defaults | {"weight_decay": 0.0, "orthogonal": False})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if params := [param for param in group["params"] if param.grad is not None]:
                (self._muon if group["orthogonal"] else self._adamw)(group, params)
        return loss

    def _muon(self, group: dict[str, Any], params: list[Any]) -> None:
        lr, momentum = group["lr"], group["momentum"]
        for param in params:
            if not (state := self.state[param]):
                state["momentum"] = torch.zeros_like(param)
        if not (params[0].is_cpu or is_sharded(params[0])):
            self._in_few_calls(group, params)
            return
        for param in params:
            average = self.state[param]["momentum"].lerp_(param.grad, 1 - momentum)
            ahead = param.grad.lerp(average, momentum)
            whole = ahead.full_tensor() if is_sharded(ahead) else ahead  # It mixes all rows.
            update = orthogonalise(whole.flatten(1))
            size = -lr * ADAM_RMS * max(update.shape) ** 0.5
            param.mul_(1 - lr * group["weight_decay"])
            param.add_(split_like(param, update.reshape(param.shape)), alpha=size)

    def _in_few_calls(self, group: dict[str, Any], params: list[Any]) -> None:
        """A device takes longer to start these small operations than to compute them."""
        lr, momentum = float(group["lr"]), group["momentum"]
        known = _stacks.setdefault(self, {})
        place = id(group["params"][0])  # Loading a state replaces the groups themselves.
        key = params[0].device, *map(id, params)
        if known.get(place, [None])[0] != key:
            known[place] = key, _in_stacks(params)
        foreach("mul_", params, 1 - lr * group["weight_decay"])
        for stack in known[place][1]:
            grads: list[Any] = [param.grad for param in stack.params]
            averages = [self.state[param]["momentum"] for param in stack.params]
            foreach("lerp_", averages, grads, 1 - momentum)
            updates = stack.orthogonalise([*foreach("lerp", grads, averages, momentum)])
            foreach("add_", stack.params, updates, alpha=-lr)

    def _adamw(self, group: dict[str, Any], params: list[Any]) -> None:
        for param in params:
            if not (state := self.state[param]):
                state.update(mean=torch.zeros_like(param), square=torch.zeros_like(param))
                state["step"] = torch.zeros(())
        steps = [self.state[param]["step"] for param in params]
        foreach("add_", steps, 1)
        by_step: dict[float, list[Any]] = {}
        for param, step in zip(params, torch.stack(steps).tolist(), strict=True):
            by_step.setdefault(step, []).append(param)
        for step, own in by_step.items():
            self._adamw_at(step, group, own)

    def _adamw_at(self, step: float, group: dict[str, Any], params: list[Any]) -> None:
        """AdamW for parameters with the same step count. torch's would read each count twice."""
        lr, (beta1, beta2) = float(group["lr"]), group["betas"]
        grads = [param.grad for param in params]
        means, squares = ([self.state[p][key] for p in params] for key in ("mean", "square"))
        if group["weight_decay"]:
            foreach("mul_", params, 1 - lr * group["weight_decay"])
        foreach("lerp_", means, grads, 1 - beta1)
        foreach("mul_", squares, beta2)
        foreach("addcmul_", squares, grads, grads, value=1 - beta2)
        roots = [*foreach("sqrt", squares)]
        foreach("div_", roots, (1 - beta2**step) ** 0.5)
        foreach("add_", roots, 1e-8)
        foreach("addcdiv_", params, means, roots, value=-lr / (1 - beta1**step))
