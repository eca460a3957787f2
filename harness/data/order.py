"""Which samples belong to which step: a function of the seed and the step alone."""

import numpy as np

from harness.data.samples import Draw, Layout, Samples
from harness.seeding import derive_seed

# Sorting by size with this much noise keeps padding low and still changes a sample's
# batch-mates from one epoch to the next.
SIZE_JITTER = 0.1


class Order:
    def __init__(self, samples: Samples, batch_size: int, accumulate: int, seed: int) -> None:
        self.sizes = samples.sizes
        self.num_samples = len(samples)
        self.batch_size = batch_size
        self.accumulate = accumulate
        self.seed = seed
        # A last batch of one would break BatchNorm, so one random sample sits each epoch out.
        lone = self.num_samples > batch_size > 1 and self.num_samples % batch_size == 1
        self._per_epoch = self.num_samples - lone
        self.steps_per_epoch = -(-self._per_epoch // (batch_size * accumulate))
        self._epochs: dict[int, list[np.ndarray]] = {}

    def layout(self, step: int) -> Layout:
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch not in self._epochs:
            # A loader runs ahead of the trainer, so two epochs can be in use.
            self._epochs = {e: b for e, b in self._epochs.items() if abs(e - epoch) == 1}
            self._epochs[epoch] = self._shuffle(epoch)
        first = position * self.accumulate
        batches = self._epochs[epoch][first : first + self.accumulate]
        return [[Draw(index, epoch) for index in batch.tolist()] for batch in batches]

    def _shuffle(self, epoch: int) -> list[np.ndarray]:
        rng = np.random.default_rng(derive_seed(self.seed, "order", epoch))
        indices = rng.permutation(self.num_samples)[: self._per_epoch]
        cuts = range(self.batch_size, len(indices), self.batch_size)
        if self.sizes is None:
            return np.split(indices, cuts)
        jitter = rng.uniform(1 - SIZE_JITTER, 1 + SIZE_JITTER, len(indices))
        batches = np.split(indices[np.argsort(self.sizes[indices] * jitter, kind="stable")], cuts)
        return [batches[i] for i in rng.permutation(len(batches))]


def padded_size(sizes: np.ndarray | None, draws: list[Draw]) -> int:
    """What a micro-batch costs in memory: its samples, times the largest one's size."""
    return len(draws) * (1 if sizes is None else int(max(sizes[d.sample] for d in draws)))


def split_to_fit(sizes: np.ndarray | None, draws: list[Draw], limit: int) -> Layout:
    """The fewest even parts whose padded size stays within `limit`, down to single samples."""
    per_part = max(1, limit * len(draws) // max(1, padded_size(sizes, draws)))
    count = -(-len(draws) // per_part)
    return [draws[len(draws) * i // count : len(draws) * (i + 1) // count] for i in range(count)]
