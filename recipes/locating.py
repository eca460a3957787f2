"""From the names in a table to files: where relative paths start, and what an id leaves out."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.config import DataConfig

MEDIA_FOLDERS = ("clips", "images", "wavs", "audio")  # Beside a table that has bare file names.


@dataclass
class Locator:
    root: str
    suffixes: Sequence[str] = ()  # That the files have, if the table gives ids.

    def __post_init__(self) -> None:
        self._prefix = os.path.join(self.root, "")

    def file(self, name: str) -> str:
        plain = name[:1].isalnum() and "\\" not in name and ":" not in name  # The fast path.
        path = self._prefix + name if plain else os.path.join(self.root, _normalise(name))
        if not self.suffixes:
            return path
        files = [path + suffix for suffix in self.suffixes]
        return next(filter(os.path.isfile, files), files[0]) if len(files) > 1 else files[0]

    def finds(self, name: str) -> bool:
        return os.path.isfile(self.file(name))


def locate(
    table: Path, names: list[str], suffixes: Sequence[str], data: DataConfig
) -> Locator | None:
    """The first likely folder in which any of the names exists, as it is or with a suffix."""
    beside = (table.parent / name for name in MEDIA_FOLDERS)
    own = (table.parent / f"{table.stem}{ending}" for ending in ("", "_images", "_audio"))
    folders = [table.parent, *beside, Path.cwd(), *own]
    folders += (table.parent / name / table.stem for name in MEDIA_FOLDERS)
    if any("/" in name for name in names):  # Kaldi's start two folders up, above data/train.
        folders += table.absolute().parents[1:3]
    folders = [Path(data.root).expanduser()] if data.root else folders
    roots = [str(folder) for folder in folders if folder.is_dir()]
    for locator in map(Locator, roots):
        if any(map(locator.finds, names)):
            return locator
    for root in roots:
        spellings = (spelled for suffix in suffixes for spelled in (suffix, suffix.upper()))
        if used := [s for s in spellings if any(map(Locator(root, [s]).finds, names))]:
            return Locator(root, used)
    return None


def _normalise(name: str) -> str:
    name = name.strip().replace("\\", "/")
    return os.path.expanduser(name) if name.startswith("~") else name
