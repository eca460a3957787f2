"""Read a user's stream step by step, pass after pass, and return to a saved position in it.

A stream with `state_dict` returns through that, and is as exact as its own state: `datasets`, for
one, loses its shuffle buffer. Any other stream is reopened and its items are skipped, which is
exact only if they come in the same order again.
"""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from harness.data.storage import is_storage_error
from harness.devices.seeding import seed_host
from harness.errors import InputError, describe, is_certain_bug
from harness.state.schemas import StreamMark

_END = object()


class StreamReader:
    def __init__(self, stream: Iterable[Any], seed: int, items_per_step: int) -> None:
        self.stream: Any = stream
        self.seed, self.items_per_step = seed, items_per_step
        self._has_state = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
        self._can_reopen = self._has_state or not isinstance(stream, Iterator)
        self._iterator: Iterator[Any] | None = None
        self._epoch = self._offset = self._count = 0  # The pass, its items so far, and all items.
        self._state: Any = None  # To load, when the iterator is next made.
        self._error: Exception | None = None  # If the last item raised it.

    def mark(self) -> StreamMark:
        """Between steps."""
        state = self._state if self._iterator is None else self._state_dict()
        return {"epoch": self._epoch, "offset": self._offset, "count": self._count, "state": state}

    def go_to(self, mark: StreamMark) -> None:
        self._epoch, self._offset, self._count = mark["epoch"], mark["offset"], mark["count"]
        self._state = mark["state"] if self._has_state else None
        self._iterator = self._error = None

    def how_it_resumes(self) -> str:
        """After `go_to`."""
        if self._state is not None:
            return f"The stream goes on at item {self._count:,}, through its state_dict."
        return (
            f"The stream has no state_dict to go on from, so {self._offset:,} items are read and "
            "skipped. That is exact if it gives them in the same order again."
        )

    def read_step(self) -> Iterator[Any]:
        """Each item, or the exception that the stream raised in its place."""
        if self._iterator is None:
            self._open()
        for _ in range(self.items_per_step):
            if (item := self._next()) is _END:
                item = self._begin_a_pass()
            yield item

    def _open(self) -> None:
        inner = self.stream.dataset if isinstance(self.stream, DataLoader) else self.stream
        if hasattr(inner, "set_epoch"):
            inner.set_epoch(self._epoch)
        if self._state is not None:
            self.stream.load_state_dict(copy.deepcopy(self._state))
        seed_host(self.seed, "stream pass", self._epoch)
        self._iterator, skipped = iter(self.stream), self._offset * (self._state is None)
        self._state, self._offset, self._count = None, self._offset - skipped, self._count - skipped
        for _ in range(skipped):
            if self._next() is _END:
                raise InputError(
                    f"The stream ends after {self._offset:,} items, and had more before. "
                    "Give the same stream as at the start of the run."
                )

    def _begin_a_pass(self) -> Any:
        was_empty, self._epoch, self._offset = not self._offset, self._epoch + 1, 0
        if not self._count:
            raise InputError("The stream gives no items. Check its files and filters.")
        self._open()
        if was_empty or (item := self._next()) is _END:
            raise InputError(
                f"The stream has ended after {self._count:,} items, and does not begin again. "
                "Lower max_steps, or give one that can be iterated more than once."
            )
        return item

    def _next(self) -> Any:
        """A stream may draw from the global generators, so they are seeded by the place in it."""
        assert self._iterator is not None
        if self._count % self.items_per_step == 0:
            seed_host(self.seed, "stream", self._epoch, self._count)
        earlier, self._error = self._error, None
        try:
            item = next(self._iterator, _END)
        except Exception as error:
            if (is_storage_error(error) and self._can_reopen) or is_certain_bug(error):
                raise
            item = self._error = error
        if item is not _END:
            self._offset, self._count = self._offset + 1, self._count + 1
        elif earlier:  # A generator is finished once it has raised.
            raise InputError(
                f"The stream raised at item {self._count - 1:,} ({describe(earlier)}), and cannot "
                "go on past it. Catch the error inside the stream, as with webdataset's handler=, "
                "or decode in collate_fn."
            ) from earlier
        return item

    def _state_dict(self) -> Any:
        return copy.deepcopy(self.stream.state_dict()) if self._has_state else None
