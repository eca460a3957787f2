"""From a folder, a glob or a brace pattern to the shards of each split."""

import glob
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.errors import InputError

from .. import listing

SHARD_SUFFIXES = (".tar", ".parquet")
COMPRESSED = (".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst")
NEMO_MANIFEST = "tarred_audio_manifest"
MAX_SHARDS = 1_000_000  # In a brace pattern.


@dataclass(frozen=True)
class Shards:
    files: tuple[Path, ...]
    manifest: Path | None = None  # NeMo's, if the user has named one.
    is_selection: bool = False  # Whether the user may have left some out on purpose.

    def __str__(self) -> str:
        return str(self.files[0]) + f" and {len(self.files) - 1} more" * (len(self.files) > 1)

    def names(self) -> list[str]:
        """For the samples' ids. They stay the same when the corpus moves."""
        if max(Counter(file.name for file in self.files).values()) == 1:
            return [file.name for file in self.files]
        root = os.path.commonpath([file.absolute() for file in self.files])
        return [file.absolute().relative_to(root).as_posix() for file in self.files]


def refuse_archive(path: Path) -> None:
    if path.name.endswith((*COMPRESSED, ".zip")) and not path.is_dir():
        raise InputError(
            f"{path} is a compressed archive. Unpack it, or decompress shards to .tar."
        )


def find_shards(path: Path, media: Sequence[str]) -> tuple[Shards, Shards | None] | None:
    """Those to train and to validate on. None if `path` is not of shards.

    A folder that has loose files with a `media` suffix in its subfolders is not.
    """
    if path.is_dir():
        files = []
        for name in listing.visible_files(path):
            if name.endswith(SHARD_SUFFIXES) or _is_only_compressed(name):
                files.append(Path(name))
            elif name.lower().endswith(tuple(media)) and Path(name).parent != path:
                return None
        if not files:
            return None
        train, valid = listing.by_split(files, path)
        _require_whole(train + valid)
        return _shards(train), _shards(valid) if valid else None
    if path.name.startswith(NEMO_MANIFEST) and path.is_file():
        if not (files := sorted(path.parent.glob("audio_*.tar"))):
            raise InputError(f"{path} has no audio_*.tar beside it. Put it with its shards.")
        return Shards(tuple(files), path), None
    if not path.exists() and re.search(r"[*?[{]|_OP_", str(path)):
        return _shards(_expand(path), True), None
    return (_shards([path], True), None) if path.name.endswith(SHARD_SUFFIXES) else None


def _is_only_compressed(name: str) -> bool:
    """And not left over beside the .tar that it was decompressed to."""
    return name.endswith(COMPRESSED) and not os.path.exists(re.sub(r"(\.tar)?\.\w+$", ".tar", name))


def _require_whole(files: list[Path]) -> None:
    """A name such as train-00000-of-00002.parquet says how many there are."""
    matches = (re.fullmatch(r"(.*-)\d+-of-(\d+)[\w-]*\.\w+", str(file)) for file in files)
    for (start, total), count in Counter(m.groups() for m in matches if m).items():
        if count < int(total):
            raise InputError(
                f"Only {count:,} of the {int(total):,} shards {start}* are there. "
                "Fetch the others, or give that pattern to use these alone."
            )


def _expand(pattern: Path) -> list[Path]:
    text = str(pattern).replace("_OP_", "{").replace("_CL_", "}")  # As NeMo's configs have it.
    names = [text]
    if "{" in text:
        import bracex

        try:
            names = bracex.expand(text, keep_escapes=True, limit=MAX_SHARDS)
        except bracex.ExpansionLimitException:
            raise InputError(f"{pattern} names over {MAX_SHARDS:,} shards. Check it.") from None
    found = (
        [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True)) or [name]
        for name in names
    )
    return list(dict.fromkeys(Path(name) for each in found for name in each))


def _shards(files: list[Path], is_selection: bool = False) -> Shards:
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} does not exist. Check the path.")
        if file.name.endswith(COMPRESSED):
            raise InputError(
                f"{file} cannot be read in parts. Decompress shards to .tar, or unpack an archive."
            )
        if file.suffix not in SHARD_SUFFIXES or file.suffix != files[0].suffix:
            raise InputError(f"{file} does not fit: give either .tar or .parquet shards.")
    return Shards(tuple(files), None, is_selection)
