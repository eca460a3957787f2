"""Read a sample that is a part of a file. Shards live on slow disks, so they are read in blocks."""

import os
import subprocess
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import IO, Any

import numpy as np

from harness.data.cache import fingerprint
from harness.errors import BadSample, describe, import_extra

Part = tuple[Any, ...]  # Empty for a whole file. Otherwise from one of the next three functions.

# Large enough that reading a block takes several times as long as seeking to it.
TAR_BLOCK_BYTES = 2**22
# Samples are shuffled within a window of this many bytes, made of blocks from all over the corpus.
# A batch thus comes from at most about 64 tar blocks, so shards sorted by class mix poorly.
WINDOW_BYTES = 2**28
MIN_WINDOW_BLOCKS = 4  # A window holds at least this many blocks, however large they are.
MAX_OPEN_FILES = 100
REMEMBERED_BLOCKS = 1024
TORN = "the shard is damaged or cut off"


def in_tar(offset: int, size: int) -> Part:
    return "tar", offset, size


def in_parquet(column: str, group: int, row: int, group_bytes: int) -> Part:
    return "parquet", column, group, row, group_bytes


def from_command(folder: str) -> Part:
    """The "file" is then a shell command, to run in this folder."""
    return "command", folder


def is_in_a_shard(part: Part) -> bool:
    return bool(part) and part[0] != "command"


def read(file: str, part: Part, ahead: bool = True) -> bytes:
    """With `ahead`, the samples around it are about to be read too."""
    reader = _readers.get(os.getpid()) or _readers.setdefault(os.getpid(), _Reader())
    with reader.lock:
        match part:
            case "tar", offset, size:
                return reader.from_tar(file, offset, size, ahead)
            case "parquet", column, group, row, _:
                cells = reader.held((file, column, group), lambda: _row_group(file, column, group))
                return cells[row].as_py() or b""
            case _:
                return reader.held((file, part), lambda: _output(file, part[1]))


def identity(file: str, part: Part) -> object:
    """A cache key for the content."""
    if part[:1] == ("command",):
        named = (os.path.join(part[1], word.strip("'\"")) for word in file.split())
        return file, [fingerprint(name) for name in named]
    return (*fingerprint(file), *part)


def blocks_of(rows: Iterable[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The number of each row's block, and over how many rows they may be shuffled."""
    numbers: dict[Hashable, int] = {}
    sizes, stored = [], 0

    def number(row: Any) -> int:
        nonlocal stored
        match row.part:
            case "tar", offset, _:
                key, size = (row.file, offset // TAR_BLOCK_BYTES), TAR_BLOCK_BYTES
            case "parquet", _, group, _, size:
                key = row.file, group
            case _:  # A loose file is a block of its own.
                sizes.append(0)
                return len(sizes) - 1
        stored += 1
        if key not in numbers:
            numbers[key] = len(sizes)
            sizes.append(size)
        return numbers[key]

    blocks = np.fromiter(map(number, rows), np.int32)
    share = max(WINDOW_BYTES / max(1, sum(sizes)), MIN_WINDOW_BLOCKS / max(1, len(numbers)))
    return blocks, np.array(max(1, min(len(blocks), round(share * stored) or len(blocks))))


def forget() -> None:
    """Shards are being listed anew, so they may have been replaced."""
    if reader := _readers.pop(os.getpid(), None):
        reader.close()


class _Reader:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._files: OrderedDict[str, IO[bytes]] = OrderedDict()
        self._warm: OrderedDict[tuple[str, int], None] = OrderedDict()
        self._held: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._held_bytes = 0

    def from_tar(self, name: str, offset: int, size: int, ahead: bool) -> bytes:
        """A block is read in one go into the system's page cache, which all workers share."""
        if name not in self._files:
            self._files[name] = open(name, "rb", buffering=0)  # noqa: SIM115
            if len(self._files) > MAX_OPEN_FILES:
                self._files.popitem(last=False)[1].close()
        self._files.move_to_end(name)
        file, block = self._files[name], offset // TAR_BLOCK_BYTES
        try:
            if ahead and (name, block) not in self._warm:
                file.seek(block * TAR_BLOCK_BYTES)
                file.read(TAR_BLOCK_BYTES)
                self._warm[name, block] = None
                if len(self._warm) > REMEMBERED_BLOCKS:
                    self._warm.popitem(last=False)
            file.seek(offset)
            content = file.read(size)
        except OSError:
            self._files.pop(name).close()  # A stale handle stays stale.
            raise
        if len(content) < size:
            raise BadSample("the shard ends in the middle of it")
        return content

    def held(self, key: Hashable, load: Callable[[], Any]) -> Any:
        """An LRU cache for what must be read whole: a Parquet row group, or a command's output.

        It has room for two shuffle windows, since consecutive windows are in use at the same time.
        """
        if key not in self._held:
            value = load()
            self._held[key] = value, len(value) if isinstance(value, bytes) else value.nbytes
            self._held_bytes += self._held[key][1]
            while self._held_bytes > 2 * WINDOW_BYTES and len(self._held) > 2 * MIN_WINDOW_BLOCKS:
                self._held_bytes -= self._held.popitem(last=False)[1][1]
        self._held.move_to_end(key)
        return self._held[key][0]

    def close(self) -> None:
        for file in self._files.values():
            file.close()


_readers: dict[int, _Reader] = {}  # By process: forked ones would share each file's position.


def _row_group(file: str, column: str, group: int) -> Any:
    arrow, parquet = (import_extra(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        # Arrow's threads do not survive a fork.
        with parquet.ParquetFile(file, pre_buffer=False) as opened:
            cells = opened.read_row_group(group, [column], use_threads=False).column(0)
    except arrow.ArrowException as error:
        raise BadSample(f"its part of the shard is damaged ({describe(error)})") from None
    if arrow.types.is_struct(cells.type):
        return cells.flatten()[cells.type.get_field_index("bytes")]
    return cells


def _output(command: str, folder: str) -> bytes:
    done = subprocess.run(
        command, shell=True, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True
    )
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise BadSample(f"its command ended with code {done.returncode}: {said[:200]}")
    return done.stdout
