"""Muon (Jordan and others, 2024): momentum, made orthogonal, for the matrices of hidden layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from harness.tensors.sharding import is_sharded, split_like

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
ITERATIONS = 5
WIDE_ROWS, WIDE_RATIO = 64, 4  # From this many rows, and columns for each, a matrix is wide.
ADAM_RMS = 0.2  # Updates are scaled to the size of AdamW's, so that one LR serves both.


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
            ahead = param.grad.lerp(state["momentum"].lerp_(param.grad, 1 - momentum), momentum)
            whole = ahead.full_tensor() if is_sharded(ahead) else ahead  # It mixes all rows.
            update = orthogonalise(whole.flatten(1))
            size = -lr * ADAM_RMS * max(update.shape) ** 0.5
            param.mul_(1 - lr * group["weight_decay"])
            param.add_(split_like(param, update.reshape(param.shape)), alpha=size)

    def _adamw(self, group: dict[str, Any], params: list[Any]) -> None:
        for param in params:
            if not (state := self.state[param]):
                state.update(mean=torch.zeros_like(param), square=torch.zeros_like(param))
                state["step"] = torch.zeros(())
        means, squares, steps = (
            [self.state[param][key] for param in params] for key in ("mean", "square", "step")
        )
        adamw(
            params,
            [param.grad for param in params],
            means,
            squares,
            [],
            steps,
            foreach=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )
