"""Add up the gradients of a split batch for a step function, which knows nothing of the split."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor


class PartGradients:
    def __init__(self, params: list[Tensor]) -> None:
        self.params = params
        self._summed: dict[Tensor, Tensor] = {}

    @contextmanager
    def of_a_part(self, weight: float, is_last: bool) -> Iterator[None]:
        """Around one call. The last one's backward pass leaves the whole batch's gradients."""

        def weigh(param: Tensor, gradient: Tensor) -> Tensor:
            weighted = gradient * weight
            if is_last:
                self._hand_over()  # Only now has the call surely made its `zero_grad`.
            else:
                earlier, own = self._summed.get(param), weighted.detach()
                self._summed[param] = own if earlier is None else earlier + own
            return weighted if is_last else gradient

        with ExitStack() as hooks:
            for param in (param for param in self.params if param.requires_grad):
                hooks.enter_context(param.register_hook(partial(weigh, param)))
            yield
        for param in () if is_last else self.params:
            param.grad = None

    def _hand_over(self) -> None:
        while self._summed:
            param, summed = self._summed.popitem()
            param.grad = summed if param.grad is None else param.grad + summed
