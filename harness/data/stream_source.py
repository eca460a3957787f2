"""A stream as a source. It keeps a window of samples, so that steps can be taken again."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from PIL import Image
from torch.utils.data import default_collate

from harness.config import Settings
from harness.data import storage
from harness.data.samples import Batch, Draw, Layout
from harness.data.set_aside import DATA
from harness.data.source import BatchSource
from harness.data.stream_reader import StreamReader
from harness.devices.seeding import seed_host
from harness.errors import release_frames
from harness.state import schemas
from harness.state.stash import is_array
from harness.state.tensor_files import is_storable
from harness.tensors import nest


class StreamSource(BatchSource):
    """A sample's number is its place in the stream, counted over all passes."""

    forgets = True
    knows_its_samples = True

    def __init__(
        self, stream: Iterable[Any], collate: Callable[[list[Any]], Any] | None, settings: Settings
    ) -> None:
        assert settings.trainer.max_steps is not None
        self.collate, self.seed = collate or default_collate, settings.seed
        self.batch_size, self.accumulate = settings.data.batch_size, settings.trainer.accumulate
        self.num_steps = self.steps_per_epoch = settings.trainer.max_steps
        self.samples_per_step = self._size = self.batch_size * self.accumulate
        self._reader = StreamReader(stream, self.seed, self._size)
        self._first = self._unread = 0  # The window holds the steps in range(_first, _unread).
        self._items: dict[int, Any] = {}  # Each sample, or what reading it raised.
        self._bytes: dict[int, int] = {}  # By step.
        self._marks = {0: self._reader.mark()}  # Where the stream stood before each step.
        self._keys: dict[int, str] = {}  # Of the samples that have been named.

    def layout(self, step: int) -> Layout:
        draws = [Draw(sample, 0) for sample in self.candidates(step)]
        return [draws[at : at + self.batch_size] for at in range(0, len(draws), self.batch_size)]

    def candidates(self, step: int) -> Sequence[int]:
        return range(step * self._size, (step + 1) * self._size) if step >= self._first else ()

    def load(self, step: int, layout: Layout, upcoming: Iterable[Layout] | None = None) -> Batch:
        parts = []
        for draws in layout:
            items = [self.sample(step, draw) for draw in draws]
            seed_host(self.seed, "collate", draws[-1].sample)
            parts.append(self.collate(items))
        return Batch(layout, parts)

    def sample(self, step: int, draw: Draw) -> Any:
        self._read_up_to(draw.sample // self._size + 1)
        if isinstance(item := self._items[draw.sample], Exception):
            raise item.with_traceback(None)
        return nest.host_copy(item)  # A collator or a step may change it in place.

    def id(self, sample: int) -> str:
        item = self._items.get(sample)
        if isinstance(item, Mapping) and isinstance(key := item.get("__key__"), str):
            self._keys[sample] = key  # WebDataset's name for it.
        return f"item {sample}" + (f" ({self._keys[sample]})" if sample in self._keys else "")

    def identity(self) -> dict[str, Any]:
        size = f"{self.batch_size} x {self.accumulate} x 1"
        return {DATA: "a stream", "the batch size": size, "the seed": self.seed}

    def bytes_since(self, step: int) -> int:
        return sum(size for own, size in self._bytes.items() if own >= step)

    def forget_before(self, step: int) -> None:
        # Healing may have skipped some steps without loading them, so read past their samples
        # first.
        self._read_up_to(step)
        for old in range(self._first, step):
            del self._bytes[old], self._marks[old]
            for sample in self.candidates(old):
                del self._items[sample]
        self._first = max(self._first, step)

    def position(self, step: int) -> schemas.Stream:
        self._read_up_to(step)
        mark = self._marks[step].copy()
        if not is_storable(mark):  # It would make the whole checkpoint unreadable.
            mark["state"] = None
        return {"mark": mark, "keys": dict(self._keys)}

    def seek(self, step: int, position: schemas.Stream) -> str:
        self._first = self._unread = step
        self._items, self._bytes = {}, {}
        self._marks, self._keys = {step: position["mark"]}, dict(position["keys"])
        self._reader.go_to(position["mark"])
        return self._reader.how_it_resumes()

    def _read_up_to(self, step: int) -> None:
        while self._unread < step:
            items = storage.read(self._read_step)
            self._items.update(zip(itertools.count(self._unread * self._size), items))
            self._bytes[self._unread] = _bytes_in(items)
            self._unread += 1
            self._marks[self._unread] = self._reader.mark()

    def _read_step(self) -> list[Any]:
        try:
            # Copy at once: a stream may fill the same buffer again.
            return [_kept(item) for item in self._reader.read_step()]
        except BaseException:
            self._reader.go_to(self._marks[self._unread])  # For the next try.
            raise


def _kept(item: Any) -> Any:
    if isinstance(item, Exception):
        release_frames(item)
        return item
    return nest.host_copy(item)


def _bytes_in(items: list[Any]) -> int:
    def size(leaf: Any) -> int:
        if is_array(leaf):
            return leaf.nbytes
        return len(leaf.getbands()) * leaf.width * leaf.height if _is_image(leaf) else len(leaf)

    def is_leaf(value: Any) -> bool:
        return isinstance(value, str | bytes) or is_array(value) or _is_image(value)

    return sum(map(size, nest.leaves(items, is_leaf)))


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image)
