"""The rows of a table or of shards, read once and then kept in the index."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from harness.config import DataConfig
from harness.data.cache import fingerprint
from harness.data.index import IndexCache
from harness.data.packed import Packed
from harness.errors import InputError

from .. import listing
from ..unpacked.splits import Listed
from . import nemo, parquet, parts, webdataset
from .finding import Shards, find_shards

T = TypeVar("T", bound=tuple)
Source = Path | Shards | Listed

INDEXED_FROM_BYTES = 2**22  # A smaller table is read in a moment.


def read_entries(
    source: Source, columns: tuple[str, ...], suffixes: Sequence[str], data: DataConfig
) -> Iterator[listing.Entry]:
    """`columns` are the usual names of the files' column, and `suffixes` the files' own."""
    if isinstance(source, Path):
        yield from listing.read_entries(source, columns, suffixes, data)
        return
    if isinstance(source, Listed):
        yield from source.entries()
        return
    is_empty, named = True, zip(source.files, source.names(), strict=True)
    for _, group in itertools.groupby(named, lambda pair: pair[0].parent):
        shards = dict(group)
        if source.files[0].suffix == ".parquet":
            entries = parquet.entries(shards, columns, data)
        elif manifest := source.manifest or nemo.manifest_beside(next(iter(shards))):
            entries = nemo.entries(shards, manifest, source.is_selection, data)
        else:
            entries = webdataset.entries(shards, suffixes, data)
        for entry in entries:
            is_empty = False
            yield entry
    if is_empty:
        raise InputError(f"{source} holds no samples. Check the path.")


def listed_inputs(path: Path, suffixes: Sequence[str]) -> Source | None:
    """The table or the shards at a path that was given to `predict`. None: media, or a folder."""
    is_folder = path.is_dir()
    if is_folder and any(name.lower().endswith(tuple(suffixes)) for name in os.listdir(path)):
        return None
    if not path.name.lower().endswith(tuple(suffixes)) and (shards := find_shards(path, suffixes)):
        return Shards(
            tuple(f for split in shards if split for f in split.files),
            shards[0].manifest,
            shards[0].is_selection,
        )
    return path if path.name.lower().endswith(listing.TABLE_SUFFIXES) and not is_folder else None


def indexed(
    kind: type[T],
    sources: Sequence[Source],
    read: Callable[[], Iterable[T]],
    data: DataConfig,
    settings: object,
) -> Packed[T]:
    """The rows that `read` gives. They depend only on the `sources`, `data` and `settings`."""
    parts.forget()
    if any(isinstance(source, Listed) for source in sources):  # It may be in thousands of files.
        return Packed(kind, read())
    files = [file for source in sources for file in _files(source)]
    named = [(file, fingerprint(str(file))) for file in files]
    key: list[object] = [list(kind.__annotations__), settings, _without_the_run(data), named]
    key += [source.is_selection for source in sources if isinstance(source, Shards)]
    if not any(isinstance(source, Shards) for source in sources):
        if sum(file.stat().st_size for file in files if file.is_file()) < INDEXED_FROM_BYTES:
            return Packed(kind, read())
        # The first row goes into the key, so the index lapses if the table's paths resolve
        # elsewhere.
        key.append(next(iter(read()), None))
    return Packed.cached(kind, read, IndexCache(data), key)


def _files(source: Source) -> list[Path]:
    if isinstance(source, Path):
        return sorted(filter(Path.is_file, source.iterdir())) if source.is_dir() else [source]
    assert isinstance(source, Shards)
    folders = {file.parent: file for file in source.files}
    manifests = (source.manifest or nemo.manifest_beside(file) for file in folders.values())
    return [*source.files, *filter(None, manifests)]


def _without_the_run(data: DataConfig) -> DataConfig:
    """A sweep over these settings shares one index."""
    paths = "train", "valid", "weights", "exclude", "cache_dir"
    sizes = "valid_share", "batch_size", "batch_seconds", "workers", "worker_timeout_s", "cache_gb"
    return replace(data, **{name: getattr(DataConfig, name) for name in (*paths, *sizes)})
