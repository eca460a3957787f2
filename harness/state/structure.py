"""Notice when a model gains, loses or renames weights, as pruning makes it do."""

from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any

from torch import nn


class Structure:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._read()

    def has_changed(self) -> bool:
        """Since the last call. It runs in every step, so it first looks for any change at all."""
        if self._members() == self._last_members:
            return False
        before = self._shapes
        self._read()
        return self._shapes != before

    def _read(self) -> None:
        self._modules = list(self.model.modules())
        self._last_members = self._members()
        self._shapes = {name: weight.shape for name, weight in self.model.named_parameters()}

    def _members(self) -> list[tuple[Any, ...]]:
        weights = map(methodcaller("keys"), map(attrgetter("_parameters"), self._modules))
        modules = map(methodcaller("values"), map(attrgetter("_modules"), self._modules))
        return list(map(tuple, chain(weights, modules)))
