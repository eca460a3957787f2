"""The batches of `load_batch`, bit for bit, by the shortcuts that a set of samples offers."""

from functools import partial
from typing import Any

from harness.data import storage
from harness.data.samples import Batch, Draw, Layout, Samples, position_of
from harness.devices.seeding import seed_host


def fetch_batch(samples: Samples, seed: int, layout: Layout) -> Batch:
    return Batch(layout, [_fetch_part(samples, seed, draws) for draws in layout])


def _fetch_part(samples: Samples, seed: int, draws: list[Draw]) -> Any:
    """Collating and the loss go on with the generators as the last sample left them."""

    def load(draw: Draw, numpy: bool) -> Any:
        seed_host(*position_of(seed, draw), numpy=numpy)
        return samples.load_deferred(draw.sample, draw.epoch)

    *others, last = draws
    if (whole := samples.load_at_once([draw.sample for draw in draws])) is not None:
        seed_host(*position_of(seed, last))
        return whole
    items = [storage.read(partial(load, draw, samples.draws_from_numpy)) for draw in others]
    return samples.collate_deferred([*items, storage.read(partial(load, last, True))])
