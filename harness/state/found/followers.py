"""Tensors that follow the weights between steps: `e += rate * (w - e)`.

A weight average, a momentum teacher and a target network all do that. A few elements of each
tensor show the rate and test the form, so that a replay can repeat it on other weights.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

ROUNDINGS = 8  # How many times a value's last digit the program's arithmetic may be off.
Form = Callable[[Tensor, Tensor, float], Tensor]
# The ways in which programs write it. They round differently.
FORMS: tuple[Form, ...] = (
    lambda e, w, rate: torch.lerp(e, w, rate),
    lambda e, w, rate: e * (1 - rate) + w * rate,
    lambda e, w, rate: e.mul(1 - rate).add(w, alpha=rate),
    lambda e, w, rate: e + (w - e) * rate,
    lambda e, w, rate: e + (w - e) / (1 / rate),
)


@dataclass
class Samples:
    """A row for each tensor: its elements before and after, and those of the weight it follows."""

    before: np.ndarray
    after: np.ndarray
    weights: np.ndarray
    epsilon: np.ndarray  # Of each tensor's type.

    def __getitem__(self, rows: np.ndarray) -> "Samples":
        return Samples(self.before[rows], self.after[rows], self.weights[rows], self.epsilon[rows])

    @cached_property
    def distances(self) -> np.ndarray:
        return np.where(self._usable, self.weights - self.before, 0.0)

    @cached_property
    def moves(self) -> np.ndarray:
        return np.where(self._usable, self.after - self.before, 0.0)

    @cached_property
    def rounding(self) -> np.ndarray:
        sizes = np.where(self._usable, np.abs(self.before) + np.abs(self.weights), 0.0)
        return ROUNDINGS * self.epsilon[:, None] * sizes

    @cached_property
    def _usable(self) -> np.ndarray:
        return np.isfinite(self.before) & np.isfinite(self.weights)

    def rates(self) -> np.ndarray:
        """For each row, the one that fits it best. NaN if it says nothing."""
        return (self.distances * self.moves).sum(1) / np.square(self.distances).sum(1)

    def common_rate(self) -> float:
        precision = 1 / np.square(self.rounding + 1e-30)
        total = (precision * np.square(self.distances)).sum()
        return float((precision * self.distances * self.moves).sum() / total)

    def fit(self, rate: float | np.ndarray) -> np.ndarray:
        """Which rows have moved at this rate."""
        errors = np.abs(self.moves - np.asarray(rate)[..., None] * self.distances)
        return (errors <= self.rounding + self.rounding.mean(1, keepdims=True)).all(1)


@dataclass
class Pull:
    """One update of some followers, all at one rate."""

    rate: float
    evidence: Samples
    # The forms that `test_on` has shown not to fit a whole tensor, in this update or earlier.
    ruled_out: set[Form] = field(default_factory=set)

    @cached_property
    def is_a_copy(self) -> bool:
        return abs(self.rate - 1) < 1e-6

    @cached_property
    def is_only_rounding(self) -> bool:
        """Whether the rate is so small that the move may be rounding error alone.

        A follower that equals its weight moves only in its last digit. Such a move fits any weight,
        so it does not show which one is being followed.
        """
        return self.rate < 1e-6

    def apply(self, follower: Tensor, weight: Tensor) -> Tensor:
        weight = weight.detach().to(follower.device, follower.dtype)
        if self.is_a_copy:
            return weight
        form, rate = self._as_written
        return form(follower.detach(), weight, rate)

    def reverse(self, follower: Tensor, weight: Tensor) -> Tensor:
        """What the follower held before, up to rounding. Where that is lost, its present value."""
        follower = follower.detach()
        earlier = (follower - self.rate * weight.detach().to(follower)) / (1 - self.rate)
        return follower.clone() if self.is_a_copy else earlier

    def test_on(self, before: Tensor, weight: Tensor, after: Tensor) -> None:
        """Rule out the forms that do not reproduce this whole tensor bit for bit.

        The forms round differently in only a few elements, so a sample often fits several.
        """
        before, weight = before.to(after), weight.detach().to(after)
        ways = list(self._ways())
        fitting = {form for form, rate in ways if torch.equal(form(before, weight, rate), after)}
        if fitting:
            self.ruled_out |= set(FORMS) - fitting

    @cached_property
    def _as_written(self) -> tuple[Form, float]:
        return next(self._ways(), (FORMS[0], self.rate))

    def _ways(self) -> Iterator[tuple[Form, float]]:
        """The forms and the rates that give the very bits of the evidence."""
        own = self.evidence
        usable = np.isfinite(own.before) & np.isfinite(own.weights) & np.isfinite(own.after)
        kind = torch.float64 if own.epsilon.max() < 1e-10 else torch.float32
        before, after, weights = (
            torch.tensor(each[usable], dtype=kind) for each in (own.before, own.after, own.weights)
        )
        for rate, form in itertools.product(dict.fromkeys(_round_rates(self.rate)), FORMS):
            if form not in self.ruled_out and torch.equal(form(before, weights, rate), after):
                yield form, rate


def _round_rates(rate: float) -> Iterator[float]:
    for digits in range(1, 5):
        rounded = float(f"{rate:.{digits}g}")
        yield from (rounded, 1 - (1 - rounded), 1 - round(1 - rounded, 12))
    yield 1 / round(1 / rate)
    yield from (numerator / round(numerator / rate) for numerator in (2, 9))  # Usual warm-ups.


def source_among(candidates: Samples) -> int | None:
    """The rows are one tensor beside several weights. Returns the one that it follows, if any."""
    rates = candidates.rates()
    fits = candidates.fit(rates) & (rates > 0) & (rates < 1 + 1e-6)
    if not fits.any():  # A weight that is broken all over shows no rate, and breaks its follower.
        fits = ~np.isfinite(candidates.weights).any(1) & ~np.isfinite(candidates.after).any(1)
    distances = np.where(fits, np.abs(candidates.distances).sum(1), np.inf)
    return int(distances.argmin()) if fits.any() else None


def pulls(
    samples: Samples, may_found: np.ndarray, families: np.ndarray
) -> Iterator[tuple[np.ndarray, Pull]]:
    """Group the rows by their rates. Any row may join a group, but only some `may_found` one.

    Any row may join a group, but only a row that `may_found` marks can start one. Rows of different
    `families` (variables of the program) never share a group, because two averages may have the
    same rate and yet round differently.
    """
    clarity = np.abs(samples.distances).sum(1) / (samples.rounding.sum(1) + 1e-30)
    rates = samples.rates()
    left = np.ones(len(rates), bool)
    founders = may_found & (rates > 0) & (rates < 1 + 1e-6) & samples.fit(rates)
    while (founders & left).any():
        founder = int(np.where(founders & left, clarity, -1).argmax())
        is_kin = families == families[founder]
        rows = left & is_kin & samples.fit(rates[founder])
        left &= ~rows
        evidence = samples[rows]
        clearest = np.argsort(-clarity[rows])[:8]
        yield np.flatnonzero(rows), Pull(min(evidence.common_rate(), 1.0), evidence[clearest])
