"""A host's batches, grouped into steps: each step is one window of gradient accumulation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.data.recorded_source import RecordedSource
from harness.data.samples import Batch, Draw, Layout
from harness.data.source import BatchSource


@dataclass
class Window(Batch):
    """A part may be one of the host's batches, or a piece of one."""

    places: list[int] = field(default_factory=list)  # Of each part's batch, in the window.
    is_whole: bool = True  # Whether the parts are the very batches that the host gave.

    def share(self, index: int) -> float:
        """Of its batch's loss, for one part."""
        pairs = zip(self.layout, self.places, strict=True)
        own = sum(len(part) for part, place in pairs if place == self.places[index])
        return len(self.layout[index]) / own


class WindowSource(BatchSource):
    is_open = True

    def __init__(self, batches: RecordedSource, ranks: int) -> None:
        """`batches` records each batch as a step of its own."""
        self.batches, self.samples, self.ranks = batches, batches.samples, ranks
        self.num_steps, self.samples_per_step = 0, 1
        self._starts: dict[int, int] = {}  # By step: the number of its first batch.
        self._loaded: dict[int, tuple[Layout, list[Any]]] = {}  # By `load_latest`.

    def open(self) -> None:
        """The batches that are added from now on belong to the next step."""
        self._starts[self.num_steps] = self.batches.num_steps
        self._loaded.clear()

    def seal(self) -> None:
        """The next step has all its batches."""
        self._starts[self.num_steps + 1] = self.batches.num_steps
        size = sum(len(self.batches.records[n].samples) for n in self._numbers(self.num_steps))
        self.samples_per_step = max(self.samples_per_step, size * self.ranks)
        self.num_steps += 1

    def latest_layout(self) -> Layout:
        return self.batches.layout(self.batches.num_steps - 1)

    def load_latest(self, layout: Layout) -> Window:
        """The batch that was added last, for a host that computes it before the window is full."""
        number = self.batches.num_steps - 1
        parts = self.batches.load(number, layout).parts if layout else []
        self._loaded[number] = layout, parts
        place = number - self._starts[self.num_steps]
        return Window(layout, parts, self.num_steps, [place] * len(parts))

    def layout(self, step: int) -> Layout:
        return [part for number in self._numbers(step) for part in self.batches.layout(number)]

    def load(self, step: int, layout: Layout, upcoming: Iterable[Layout] | None = None) -> Window:
        numbers, (loaded, self._loaded) = self._numbers(step), (self._loaded, {})
        window = Window([], [], step, is_whole=len(layout) == len(numbers))
        places = [self._place(numbers, layout, index) for index in range(len(layout))]
        for place in sorted(set(places)):
            own = [part for part, its in zip(layout, places, strict=True) if its == place]
            was, parts = loaded.get(number := numbers[place], (None, []))
            window.layout += own
            window.parts += parts if was == own else self.batches.load(number, own).parts
            window.places += [place] * len(own)
            samples = [draw.sample for part in own for draw in part]
            window.is_whole &= samples == [*self.batches.records[number].samples]
        return window

    def sample(self, step: int, draw: Draw) -> Any:
        numbers = self._numbers(step)
        return self.batches.sample(numbers[self._place(numbers, [[draw]], 0)], draw)

    def can_replace(self, step: int, draw: Draw) -> bool:
        return all(self.batches.can_replace(number, draw) for number in self._numbers(step))

    def candidates(self, step: int) -> Sequence[int]:
        return self.batches.candidates(self._starts[step])

    def id(self, sample: int) -> str | int:
        return self.batches.id(sample)

    def identity(self) -> dict[str, Any]:
        return self.batches.identity()

    def bytes_since(self, step: int) -> int:
        return self.batches.bytes_since(self._starts[step]) if step in self._starts else 0

    def forget_before(self, step: int) -> None:
        self.batches.forget_before(self._starts.get(step, 0))
        self._starts = {s: start for s, start in self._starts.items() if s >= step}

    def close(self) -> None:
        self.batches.close()

    def _numbers(self, step: int) -> range:
        known = step in self._starts and step + 1 in self._starts
        return range(self._starts[step], self._starts[step + 1]) if known else range(0)

    def _place(self, numbers: range, layout: Layout, index: int) -> int:
        """Which of the step's batches a part stands for. A draw's epoch is its batch's number."""
        own = (draw.epoch for draw in layout[index] if draw.epoch is not None)
        number = next((number for number in own if number in numbers), None)
        return min(index, len(numbers) - 1) if number is None else number - numbers.start
