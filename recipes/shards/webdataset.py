"""Tar shards in the WebDataset layout: a sample's files share their name up to its first dot.

Not the webdataset package, which can only stream. A rewind needs each sample's place.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness.config import DataConfig
from harness.data.lines import NAME_THE_ENCODING
from harness.errors import InputError

from ..listing import Entry
from . import parts, tar
from .records import entry_of, lost_samples

LABELS = (".txt", ".cls", ".json")

_decode = json.JSONDecoder(parse_float=str, strict=False).decode  # As in a table.


def entries(shards: dict[Path, str], suffixes: Sequence[str], data: DataConfig) -> Iterator[Entry]:
    """`shards` has each one's name."""
    for shard, name in shards.items():
        members, damage = tar.contents(shard, data)
        has_labels = any(m.text is not None or m.name.lower().endswith(LABELS) for m in members)
        if len(members) > 2 and not (damage or has_labels):
            raise InputError(
                f"{shard} has no .cls, .txt or .json beside its files, as a WebDataset shard has. "
                "Unpack it, and give the folder."
            )
        for number, (key, files) in enumerate(_samples(members), 1):
            media, (values, problem) = _media(shard, key, files, suffixes, data), _values(files)
            if media is None:
                problem = f"it has no .{data.columns.path or suffixes[0][1:]} or similar file"
            if any(member.is_cut for member in files.values()):
                problem = "the shard ends in the middle of it"
            part = parts.in_tar(media.offset, media.size) if media else parts.in_tar(0, 0)
            yield entry_of(shard, name, number, key, values, part, problem, data)
        if damage:
            yield lost_samples(shard, name, damage)


def _samples(members: list[tar.Member]) -> list[tuple[str, dict[str, tar.Member]]]:
    """Each key, with its files by their endings. They need not be next to each other."""
    samples: list[tuple[str, dict[str, tar.Member]]] = []
    latest: dict[str, dict[str, tar.Member]] = {}
    for member in members:
        folder, slash, base = member.name.rpartition("/")
        stem, _, ending = base.partition(".")
        key, ending = folder + slash + stem, ending.lower()
        if ending and not (key.startswith("__") and member.name.endswith("__")):
            if key not in latest or ending in latest[key]:
                latest[key] = {}
                samples.append((key, latest[key]))
            latest[key][ending] = member
    return samples


def _media(
    shard: Path, key: str, files: dict[str, tar.Member], suffixes: Sequence[str], data: DataConfig
) -> tar.Member | None:
    if data.columns.path:
        return files.get(data.columns.path.lower().lstrip("."))
    found = [ending for ending in files if f".{ending}".endswith(tuple(suffixes))]
    if len(found) > 1:
        raise InputError(
            f"{shard}: sample {key} has {' and '.join(found)}. Choose one with data.columns.path."
        )
    return files[found[0]] if found else None


def _values(files: dict[str, tar.Member]) -> tuple[dict[str, Any], str]:
    """A column for each text file's ending, and for each field of a JSON file."""
    values: dict[str, Any] = {e: file.text for e, file in files.items() if file.text is not None}
    for ending, file in files.items():
        if f".{ending}" in LABELS and file.text is None and file.size <= tar.MAX_TEXT_BYTES:
            return values, f"its .{ending} file is not text in this encoding. {NAME_THE_ENCODING}"
    for ending in [ending for ending in values if ending.endswith("json")]:
        try:
            content = _decode(values.pop(ending))
        except (ValueError, RecursionError):
            return values, f"its .{ending} file is not JSON"
        values = (content if isinstance(content, dict) else {ending: content}) | values
    return values, ""
