"""Which samples belong to which step: a function of the seed and the step alone."""

from collections.abc import Sequence

import numpy as np

from harness.data import order
from harness.data.samples import Draw, Draws, Layout, Samples
from harness.devices.seeding import derive_seed

# Samples within this factor of each other's size are shuffled together. That keeps padding low,
# and still changes a sample's batch-mates from one epoch to the next.
BUCKET_WIDTH = 1.15


class BatchSampler:
    """The batches of all processes together. `shard` gives each its part."""

    def __init__(
        self,
        samples: Samples,
        batch_size: int,
        accumulate: int,
        seed: int,
        processes: int = 1,
        shuffle: bool = True,
    ) -> None:
        self.batch_size = batch_size
        self.accumulate = accumulate
        self.seed = seed
        self.shuffle = shuffle
        # The number of processes when the run began. A resume on another number keeps the same
        # batches.
        self.processes = processes
        self.num_samples = count = len(samples)
        self._sizes, self._limit = samples.sizes, samples.size_limit
        self._blocks, self._window = samples.blocks, samples.window
        self._buckets: np.ndarray | None = None
        self._expected: np.ndarray | None = None  # Each sample's draws in an epoch.
        self._epochs: dict[int, tuple[np.ndarray, ...]] = {}
        if samples.weights is not None:
            self._expected = samples.weights * (count / samples.weights.sum())
        self._draws, whole = count, batch_size * processes
        if samples.sizes is not None:
            buckets = bucket_of(samples.sizes)
            largest = np.zeros(buckets.max() + 1, np.int64)
            np.maximum.at(largest, buckets, samples.sizes)
            if self._expected is not None:
                self._expected = order.with_whole_counts(self._expected, buckets)
            counts = np.bincount(buckets, self._expected).round().astype(int)
            # Size batches for each bucket's largest sample, so the boundaries hold in every epoch.
            self._cuts = cut(largest.repeat(counts), batch_size, samples.size_limit, processes)
            self._buckets = buckets
            self._draws = count = self._cuts[-1]
        else:
            # A last batch of one would break BatchNorm, so each shuffled epoch omits one sample.
            count -= shuffle and count > whole > 1 and count % whole == 1
            self._cuts = [*range(0, count, whole), count]
        self.steps_per_epoch = -(-(len(self._cuts) - 1) // accumulate)
        self.samples_per_step = count / self.steps_per_epoch

    def layout(self, step: int) -> Layout:
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch not in self._epochs:
            # A loader runs ahead of the trainer, so two epochs can be in use.
            self._epochs = {e: b for e, b in self._epochs.items() if abs(e - epoch) == 1}
            self._epochs[epoch] = self._shuffle(epoch)
        indices, variants, batches = self._epochs[epoch]
        first = position * self.accumulate
        spans = (slice(*self._cuts[b : b + 2]) for b in batches[first : first + self.accumulate])
        if self._expected is None:  # No sample comes twice, so each has the epoch's augmentation.
            return [Draws(indices[span].tolist(), epoch) for span in spans]
        return [list(map(Draw, indices[s].tolist(), variants[s].tolist())) for s in spans]

    def shard(self, layout: Layout, rank: int, ranks: int) -> Layout:
        """One process's part. With fewer processes than at the start, each takes several."""
        shards = ranks * -(-self.processes // ranks)
        if shards == 1:
            return layout
        mine = []
        for part in layout:
            # Avoid shards of one sample, which BatchNorm refuses, unless pairs would be too large.
            count = min(shards, max(1, len(part) // min(2, self.batch_size)))
            limit = self._limit if count < shards else None
            if limit and len(split_to_fit(self._sizes, part, limit)) > count:
                count = min(shards, len(part))
            mine += [part[shard::count] for shard in range(rank, count, ranks)]
        return mine

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, ...]:
        """The samples in order, the augmentation of each, and the order of the batches."""
        rng = np.random.default_rng(derive_seed(self.seed, "order", epoch))
        indices = rng.permutation(self.num_samples) if self.shuffle else np.arange(self.num_samples)
        variants, batches = np.broadcast_to(epoch, self._draws), np.arange(len(self._cuts) - 1)
        places: np.ndarray | slice
        blocks, repeats = self._blocks, None
        if self._expected is not None:
            indices = indices[self._by_bucket(indices)]
            indices, repeats = order.draw_by_weight(indices, self._expected, self._draws, rng)
        if blocks is None:
            places = self._by_bucket(indices)
            batches = batches if self._buckets is None else rng.permutation(batches)
        else:
            # A block that is drawn several times comes in several windows.
            blocks = blocks[indices]
            if repeats is not None:
                blocks = np.unique(blocks + repeats * (blocks.max() + 1), return_inverse=True)[1]
            places, batches = self._by_block(indices, blocks, rng)
        if repeats is not None:  # A sample that comes again within the epoch is augmented anew.
            variants = epoch + (repeats[places] << 32)
        return indices[places], variants, batches

    def _by_bucket(self, indices: np.ndarray) -> np.ndarray | slice:
        if self._buckets is None:
            return slice(None)
        return np.argsort(self._buckets[indices], kind="stable")

    def _by_block(
        self, indices: np.ndarray, blocks: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The draws' order, and that of the batches: as their first samples are read."""
        windowed = order.by_windows(blocks, self._window, rng)
        if self._buckets is None:
            dealt = order.dealt_to_processes(windowed, self.processes)
            return dealt, np.arange(len(self._cuts) - 1)
        # Batches of similar size are not dealt out, so every process reads every block. Separate
        # stretches would drift apart, since each holds a different number of samples of each
        # bucket.
        times = np.argsort(self._buckets[indices[windowed]], kind="stable")
        return windowed[times], np.argsort(times[self._cuts[:-1]])


def bucket_of(sizes: np.ndarray) -> np.ndarray:
    return (np.log(sizes.clip(min=1)) / np.log(BUCKET_WIDTH)).astype(np.int16)


def cut(sizes: np.ndarray, batch_size: int, limit: int | None, processes: int = 1) -> list[int]:
    """Where batches begin and end in ascending `sizes`, so that none pads to more than `limit`."""
    cuts, total = [0], len(sizes)
    while (start := cuts[-1]) < total:
        each = batch_size
        while limit and each > 1 and each * sizes[min(start + each * processes, total) - 1] > limit:
            each -= 1
        cuts.append(min(start + each * processes, total))
    pair_fits = not limit or 2 * int(sizes.max(initial=0)) <= limit
    if pair_fits and len(cuts) > 2 and total - cuts[-2] == 1 and cuts[-2] - cuts[-3] > 2:
        cuts[-2] -= 1  # No last batch of one.
    return cuts


def padded_size(sizes: np.ndarray | None, draws: Sequence[Draw]) -> int:
    """What a micro-batch costs in memory: its samples, times the largest one's size."""
    return len(draws) * (1 if sizes is None else int(max(sizes[d.sample] for d in draws)))


def split_to_fit(sizes: np.ndarray | None, draws: Sequence[Draw], limit: int) -> Layout:
    """The fewest even parts whose padded size stays within `limit`, down to single samples."""
    per_part = max(1, limit * len(draws) // max(1, padded_size(sizes, draws)))
    count = -(-len(draws) // per_part)
    return [draws[len(draws) * i // count : len(draws) * (i + 1) // count] for i in range(count)]
