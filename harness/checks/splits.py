"""What the model receives in validation, against what it received in training."""

import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from harness.checks.examples import Example, Input, can_summarise, padding_of
from harness.checks.finding import Finding
from harness.checks.held_out import users_lines, validation_set

JUDGED_VALIDATIONS = 2
MAX_VALUES = 2**22  # That are looked at in one validation.
ROW_VALUES = 64  # A sample's digest and moments cost as much as this many values.
MIN_ROWS, MIN_STEPS = 32, 16
OTHER_SPREAD, OTHER_MEAN = 1.8, 1.0  # A factor, and a number of deviations.
MAD_TO_DEVIATION = 1.48
CLEAR = 5.0  # Standard errors.
MIN_SHARED, SHARED = 5, 0.02  # Samples, and their share of either split.
MANY_VALUES = 100  # Samples that are made of fewer different ones may recur by chance.
MIN_TOKENS, MIN_COUNT = 500, 10  # Of all in a split, and of one that is called usual.
USUAL_SHARE, COMMON = 0.25, 0.4  # Of the training's tokens, and of the usual ones' frequency.
# A single sample with fewer values is probably an agent's observation, and not validation data.
MIN_ALONE = 64


class Stream:
    """The samples that one layer has received, in training or in one validation."""

    def __init__(self) -> None:
        self.digests: Counter[int] = Counter()
        self.tokens: Counter[int] = Counter()
        self.size = 0
        self.batch_sizes: Counter[int] = Counter()
        self.is_varied = False
        self._moments: list[Tensor] = []  # Of each sample: its mean and its variance.
        self._tints: list[Tensor] = []  # Of each image: its first channel's mean less its third's.

    def add(self, each: Input) -> None:
        rows = each.rows
        self.digests.update(each.digests)
        self.size += len(rows) * max(rows.shape[1], ROW_VALUES)
        self.batch_sizes[len(rows)] += 1
        self.is_varied = self.is_varied or len(rows.flatten()[:4096].unique()) > MANY_VALUES
        if each.holds_texts:
            self.tokens.update(rows[~padding_of(rows)].tolist())
        elif not each.holds_ids:
            values = rows.where(rows != 0, torch.nan)  # Zeros may be padding, or have been dropped.
            means = values.nanmean(1, keepdim=True)
            moments = torch.stack([means[:, 0], (values - means).square().nanmean(1)], 1)
            self._moments.append(moments[moments.isfinite().all(1)])
            if len(each.shape) == 4 and each.shape[1] == 3:
                first, _, third = rows.tensor_split(3, 1)
                self._tints.append(first.mean(1) - third.mean(1))

    def scale(self) -> "Scale | None":
        if sum(map(len, self._moments)) < MIN_ROWS:
            return None
        means, variances = torch.cat(self._moments).double().T
        # Medians, since a validation set may hold anomalies on purpose.
        mean, within = means.median().item(), variances.median().item()
        between = (MAD_TO_DEVIATION * (means - mean).abs().median().item()) ** 2
        return Scale(mean, (within + between) ** 0.5, within > between / 4)

    def tint(self) -> tuple[float, float] | None:
        """The mean, and its standard error."""
        if sum(map(len, self._tints)) < MIN_ROWS:
            return None
        tints = torch.cat(self._tints)
        return tints.mean().item(), tints.std().item() / len(tints) ** 0.5


class Scale(NamedTuple):
    mean: float
    spread: float
    is_within_samples: bool  # Otherwise it lies between them, as in a series with a trend.

    def __str__(self) -> str:
        return f"a mean of {self.mean:.3g} and a deviation of {self.spread:.3g}"


class Splits:
    """Between two steps, watches the layers that took in the training data."""

    def __init__(self) -> None:
        self.has_validated = False  # Since `open`.
        self._names: dict[nn.Module, str] = {}
        self._training: dict[nn.Module, Stream] = {}
        self._are_samples = True  # False if the rows may be shared by design, as a graph's nodes.
        self._latest: list[int] = []  # The digests of the latest batch.
        self._sets: dict[Hashable, dict[nn.Module, Stream]] = {}  # Of this validation.
        self._judged = 0
        self._lines: list[tuple[str, int]] = []  # The user's, around a training step.
        self._hook: RemovableHandle | None = None
        self._thread = threading.get_ident()

    def add(self, example: Example) -> None:
        self._lines = self._lines or users_lines()
        for each in example.inputs:
            self._names[each.layer] = each.name
            self._training.setdefault(each.layer, Stream()).add(each)
        for each in example.inputs[:1]:
            counts = [target.values.numel() for target in example.targets]
            is_repeated, self._latest = each.digests == self._latest, each.digests
            self._are_samples &= min(counts, default=len(each.rows)) >= len(each.rows)
            self._are_samples &= not (is_repeated and each.digests) or len(each.rows) in counts

    def open(self) -> None:
        # A global hook: one on a layer would be pickled and copied with it.
        self.has_validated = False
        if self._training and not self._hook:
            self._hook = register_module_forward_pre_hook(self._on_call)

    def close(self) -> list[Finding]:
        sets = list(self._sets.values())
        self.stop()
        self._judged += bool(sets)
        # Report a problem only if every validation set has it. If one set matches the training
        # data, the others probably differ on purpose.
        checks = self._differences, self._overlap, self._one_batch
        found = [[next(check(streams), None) for streams in sets] for check in checks]
        return [each[0] for each in found if each and each[0] and all(each)]

    def stop(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = None
        self._sets = {}

    def _on_call(self, layer: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or layer not in self._training or torch.jit.is_tracing():
            return
        is_wanted = self._judged < JUDGED_VALIDATIONS
        if threading.get_ident() != self._thread or (self.has_validated and not is_wanted):
            return
        if (layer.training and torch.is_grad_enabled()) or (
            key := validation_set(self._lines)
        ) is None:
            return
        self.has_validated = True
        data: Any = args[0] if args else None
        if (
            is_wanted
            and can_summarise(data)
            and data.ndim > 1
            and (len(data) > 1 or data.numel() >= MIN_ALONE)
        ):
            stream = self._sets.setdefault(key, {}).setdefault(layer, Stream())
            if stream.size < MAX_VALUES:
                with suppress(Exception):  # An unusual tensor must not stop the validation.
                    stream.add(Input.of(layer, self._names[layer], data))

    def _differences(self, streams: dict[nn.Module, Stream]) -> Iterator[Finding]:
        for layer, valid in streams.items():
            train, name = self._training[layer], self._names[layer]
            usual, now = train.scale(), valid.scale()
            if usual and now and usual.spread and now.spread:
                low, high = sorted([usual.spread, now.spread])
                if high > OTHER_SPREAD * low or abs(usual.mean - now.mean) > OTHER_MEAN * high:
                    yield Finding(
                        "validation_inputs",
                        f"In validation, {name} receives inputs with {now}. In training they have "
                        f"{usual}. Scale and normalise both splits alike.",
                        is_mistake=usual.is_within_samples or high > OTHER_SPREAD**3 * low,
                    )
            if (own := train.tint()) and (other := valid.tint()):
                error = (own[1] ** 2 + other[1] ** 2) ** 0.5
                if abs(own[0] - other[0]) > max(CLEAR * error, 3 * abs(own[0] + other[0])):
                    yield Finding(
                        "validation_inputs",
                        f"In validation, {name} receives images whose first channel less the third "
                        f"is {other[0]:.2g} on average. In training that is {own[0]:.2g}, so the "
                        "channels seem reversed. Read both splits as RGB, or both as BGR.",
                    )
            if (common := _common_tokens(train.tokens, valid.tokens)) is not None:
                yield Finding(
                    "validation_inputs",
                    f"In validation, {name} receives other tokens than in training: their "
                    f"frequencies have only {common:.0%} in common. Use one vocabulary for both.",
                )

    def _overlap(self, streams: dict[nn.Module, Stream]) -> Iterator[Finding]:
        """Only if all inputs are shared: two questions may be about one image."""
        pairs = [(self._training[layer], valid) for layer, valid in streams.items()]
        pairs = [(train, valid) for train, valid in pairs if train.digests and valid.digests]
        if pairs and self._are_samples and all(_are_shared(*pair) for pair in pairs):
            train, valid = (stream.digests for stream in pairs[0])
            yield Finding(
                "validation_overlap",
                f"{len(train.keys() & valid.keys()):,} of the {len(valid):,} validation samples "
                f"are among the first {len(train):,} that the model was trained on, so validation "
                "flatters it. Split the data before sampling or copying any, and check which data "
                "the validation's loader gets.",
            )

    def _one_batch(self, streams: dict[nn.Module, Stream]) -> Iterator[Finding]:
        """Find a run in which every step trains on the same batch.

        That may be deliberate full-batch training, so it is reported only if validation has several
        batches of the same size.
        """
        for layer, valid in list(streams.items())[:1]:
            train = self._training[layer]
            ((size, steps),) = train.batch_sizes.most_common(1)
            is_one = len(train.digests) == size > 1 and steps >= MIN_STEPS and self._are_samples
            if is_one and valid.batch_sizes[size] > 2 and len(valid.digests) > 2 * size:
                yield Finding(
                    "data_order",
                    f"Each of the first {steps} steps trained on the same {size} samples. Check "
                    "that the step gets the loop's batch, and the length of the data set.",
                )


def _are_shared(train: Stream, valid: Stream) -> bool:
    own, other = train.digests, valid.digests
    # Where samples recur by nature, they do so within the validation set too.
    by_chance = 0 if train.is_varied else 2 * (1 - len(other) / other.total()) * len(own)
    enough = max(MIN_SHARED + 3 * by_chance, SHARED * min(len(own), len(other)))
    return len(own.keys() & other.keys()) >= enough


def _common_tokens(train: Counter[int], valid: Counter[int]) -> float | None:
    """How much their frequencies share, if the validation's are far from the training's."""
    if min(train.total(), valid.total()) < MIN_TOKENS:
        return None
    # A token that is rare in either split says nothing, so this looks at the common ones.
    own, other = train.total(), valid.total()
    usual = {token: n / own for token, n in train.items() if n * min(1, other / own) >= MIN_COUNT}
    common = sum(min(share, valid[token] / other) for token, share in usual.items())
    total = sum(usual.values())
    return common / total if total > USUAL_SHARE and common < COMMON * total else None
