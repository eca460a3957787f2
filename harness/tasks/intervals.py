"""How far a score would move on other data of the same kind, and whether two scores differ.

A task's metrics are any function of its rows, so each unit's part in a metric is found by leaving
that unit out (the jackknife). Those parts are then resampled (the bootstrap-t). A percentile
bootstrap would be far too narrow for the ten speakers of a usual test set.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from harness.process.output import plural
from harness.tasks.metric_names import headline_metrics

if TYPE_CHECKING:  # A sweep's table is made without torch.
    from harness.data.samples import Samples

LEVEL = 0.95
RESAMPLES = 3999
AT_THE_LEVEL = round(LEVEL * (RESAMPLES + 1)) - 1
LEAST_P = 1 / (RESAMPLES + 1)
# More units than this are dealt into blocks, since each costs one pass over the rows.
MIN_BLOCKS, MAX_BLOCKS, ROWS_IN_ALL = 40, 200, 2_000_000
OF_A_BATCH = "of_a_batch"  # In a row: the keys whose values are its whole batch's mean.
SHARES, RATES = ("accuracy", "macro_f1", "map"), ("wer", "cer")  # A rate can exceed 1.
TINY = 1e-9
MAX_EXPONENT = 100

Rows = list[dict[str, Any]]


class Difference(NamedTuple):
    value: float
    low: float
    high: float
    p: float  # Two-sided.


@dataclass
class Spread:
    """The headline metrics of one model on one data set."""

    units: str  # What is resampled, such as "10 speakers".
    pairing: str  # Two with the same one have the same samples in the same blocks.
    values: dict[str, float]
    parts: dict[str, list[float]]  # Each block's, about their mean.
    bounds: dict[str, list[float]]

    @classmethod
    def of(
        cls,
        rows: Rows,
        metrics: Callable[[Rows], dict[str, float]],
        samples: "Samples",
    ) -> "Spread":
        """`rows` has one for each of the samples."""
        units, keys = _units(samples)
        blocks = _blocks(keys)
        count = int(blocks.max()) + 1
        shared = {key for row in rows for key in row.get(OF_A_BATCH, ())}
        values = {
            name: value
            for name, value in headline_metrics(metrics(rows)).items()
            if name not in shared and isinstance(value, float) and count > 1  # Not for counts.
        }
        without = [
            metrics([rows[index] for index in np.flatnonzero(blocks != block).tolist()])
            for block in range(count if values else 0)
        ]
        left = {name: np.array([own.get(name, math.nan) for own in without]) for name in values}
        parts = {
            name: ((count - 1) * (own.mean() - own)).tolist()
            for name, own in left.items()
            if np.isfinite(own).all() and math.isfinite(values[name])
        }
        pairing = _digest(str([samples.digests()[0], blocks.tolist()])).hex()
        bounds = {name: _bounds(name, rows, values[name]) for name in parts}
        return cls(units, pairing, {name: values[name] for name in parts}, parts, bounds)

    def intervals(self) -> dict[str, list[float]]:
        """Each metric's confidence interval. A metric that is the same for all units gets none."""
        found = {}
        for name, value in self.values.items():
            parts, bounds = np.array(self.parts[name]), self.bounds[name]
            if not _agree(value, parts):
                middle, slope = _scaled(value, bounds)
                reach = _resample(value, parts, bounds)[AT_THE_LEVEL] * slope * parts.std(ddof=1)
                ends = middle + np.array([-reach, reach])
                ends = np.exp(ends.clip(max=MAX_EXPONENT)) if bounds else ends
                found[name] = (ends / (1 + ends) if bounds[1:] else ends).tolist()
        return found

    def minus(self, other: "Spread", name: str) -> Difference | None:
        """The paired test. None unless both have this metric, on the same data."""
        if self.pairing != other.pairing or name not in self.parts.keys() & other.parts.keys():
            return None
        value = self.values[name] - other.values[name]
        parts = np.subtract(self.parts[name], other.parts[name])
        if _agree(value, parts):  # What is left is a sign test.
            p = 0.5 ** (len(parts) - 1) if abs(value) > TINY else 1.0
            return Difference(value, value, value, p)
        errors = _resample(value, parts, []) * parts.std(ddof=1)
        reach, beyond = float(errors[AT_THE_LEVEL]), int((errors >= abs(value)).sum())
        return Difference(value, value - reach, value + reach, (beyond + 1) * LEAST_P)


def _units(samples: "Samples") -> tuple[str, list[str]]:
    """The unit to resample, in words, and each sample's key for it.

    The unit is the coarsest of group, recording and sample that divides the data in several parts.
    A sample without a group or recording is a unit by itself.
    """
    indices = range(len(samples))
    for name, unit in (samples.group_name, samples.group), ("recording", samples.recording):
        known = list(map(unit, indices))
        keys = [key or f"\0{index}" for index, key in enumerate(known)]
        if 1 < (count := len(set(keys))) < len(keys):
            return plural(count, name), keys
    return plural(len(samples), "sample"), list(map(str, indices))


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()


def _blocks(keys: Sequence[str]) -> np.ndarray:
    most = min(MAX_BLOCKS, max(MIN_BLOCKS, ROWS_IN_ALL // len(keys)))
    numbers = {key: n % most for n, key in enumerate(sorted(set(keys), key=_digest))}
    return np.array([numbers[key] for key in keys])


def _bounds(name: str, rows: Rows, value: float) -> list[float]:
    """The ends of the metric's range, as far as it has any: [], [0] or [0, 1]."""
    own = {row[name] for row in rows if isinstance(row.get(name), int | float)}
    if name in SHARES or own == {0, 1}:
        return [0, 1] if 0 < value < 1 else []
    return [0] if value > 0 and (name in RATES or (own and min(own) >= 0)) else []


def _scaled(value: Any, bounds: list[float]) -> tuple[Any, Any]:
    """On the scale that has no ends (plain, log or logit), and that scale's slope there."""
    if not bounds:
        return value, 1.0
    value = np.clip(value, TINY, 1 - TINY if bounds[1:] else None)
    rest = 1 - value if bounds[1:] else 1.0
    return np.log(value / rest), 1 / (value * rest)


def _resample(value: float, parts: np.ndarray, bounds: list[float]) -> np.ndarray:
    """The sorted errors of the resamples, each in standard deviations of its own parts."""
    count, random = len(parts), np.random.default_rng(0)
    noise = random.standard_normal((RESAMPLES, count))
    # The noise keeps a resample that misses all of a few errors from having no variance.
    drawn = random.choice(parts, noise.shape) + noise * parts.std(ddof=1) / math.sqrt(count)
    scaled, slope = _scaled(value + drawn.mean(1), bounds)
    own = abs(scaled - _scaled(value, bounds)[0]) / (slope * drawn.std(1, ddof=1))
    # A few units may miss the distribution's tails, so never go below Student's t quantiles.
    return np.maximum(np.sort(own), np.sort(abs(noise.mean(1)) / noise.std(1, ddof=1)))


def _agree(value: float, parts: np.ndarray) -> bool:
    return parts.std() <= TINY * max(abs(value), 1)
