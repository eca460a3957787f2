"""The files in a corpus's folder, and which recording or image a name in one of them means."""

import fnmatch
import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from harness.config import DataConfig
from harness.errors import InputError

from .. import listing
from .names import words_of

# Folders of images that are about the samples, and share their names.
NOT_SAMPLES = re.compile(r"(?i)segm|trimap|annotation")
BESIDE_IMAGES = re.compile(r"(?i)(masks?|thumbnails)$")  # Elsewhere, such a folder may be a class.
ANSWERS = re.compile(r"(?i)submission|prediction|preds\b")  # Of a model, or mere placeholders.
TAKE = re.compile(r"[_.-](?=[^_.-]*$)")
FEW_TAKES = 4
MANY = 4  # Files with one stem.
LISTS_FOLDER = re.compile(r"(?i)(meta(data)?|annotation|label|list|split|transcript|etc)s?")


class Tree:
    def __init__(
        self, root: Path, suffixes: Sequence[str], data: DataConfig, within: Path | None = None
    ) -> None:
        """Only the media `within` one folder count, or else those in `data.root`."""
        self.root, self.data, self._suffixes = root.absolute(), data, tuple(suffixes)
        self.doubt = ""  # What may have kept some labels from being found.
        files = list(listing.visible_files(self.root))
        self.others = [file for file in files if not file.lower().endswith(self._suffixes)]
        if data.label_files:
            self.others = self._named(data.label_files)
        else:
            self.others = [f for f in self.others if not ANSWERS.search(os.path.basename(f))]
        within = within or (Path(data.root).expanduser() if data.root else None)
        if within and not within.is_dir():
            raise InputError(f"data.root={within} is no folder. Check the path.")
        files = list(listing.visible_files(within.absolute())) if within else files
        self.folders: dict[str, list[str]] = defaultdict(list)  # The media in each.
        for file in files:
            if file.lower().endswith(self._suffixes):
                self.folders[os.path.dirname(file)].append(file)
        below = {f: os.path.relpath(f, within or self.root).split(os.sep) for f in self.folders}
        parts = {part for own in below.values() for part in own}
        self.passed_over = set(filter(NOT_SAMPLES.match, parts))
        if "images" in map(str.lower, parts):
            self.passed_over.update(filter(BESIDE_IMAGES.match, parts))
        for folder, own in below.items():
            if not self.passed_over.isdisjoint(own):
                del self.folders[folder]
        self.media = [file for own in self.folders.values() for file in own]
        # Several takes may share a name, as `a_mic1.flac` and `a_mic2.flac` share `a`.
        takes = {TAKE.split(self.stem(file))[-1] for file in self.media}
        self._has_takes = len(takes) <= FEW_TAKES and all(take[:1].isalpha() for take in takes)
        self._by_name = by_name((stem, file) for file in self.media for stem in self.stems(file))

    def _named(self, pattern: str) -> list[str]:
        found = [f for f in self.others if fnmatch.fnmatch(f"/{self.name(f)}", f"*/{pattern}")]
        found = found or sorted(map(os.path.abspath, glob.glob(os.path.expanduser(pattern))))
        if not found:
            raise InputError(f"data.label_files={pattern} fits no file in {self.root}. Check it.")
        return found

    def name(self, file: str | Path) -> str:
        """For people and for ids: its path from the corpus's folder."""
        text, start = str(file), os.path.join(self.root, "")
        own = text[len(start) :] if text.startswith(start) else os.path.relpath(text, self.root)
        return own.replace(os.sep, "/")

    def stem(self, name: str) -> str:
        name = os.path.basename(name)
        return name.rpartition(".")[0] if name.lower().endswith(self._suffixes) else name

    def stems(self, file: str) -> list[str]:
        """The names that a recording or an image may go by."""
        stem = self.stem(file)
        return [stem, *TAKE.split(stem)[:-1]] if self._has_takes else [stem]

    def has(self, stem: str) -> bool:
        return stem in self._by_name

    def find(self, name: str, source: str) -> str | None:
        """The file that `source` means by a name, which may lack its ending and its top folders."""
        *folders, last = name.strip().replace("\\", "/").split("/")
        parent = folders[-1].strip(".") if folders else ""
        stem = self.stem(last)
        if parent:
            found = self._by_name.get(f"{parent}/{stem}") or self._by_name.get(stem, [])[:1]
            found = [file for file in found if os.path.basename(os.path.dirname(file)) == parent]
        else:
            found = near(self._by_name, stem, source)
        if not found or len(found) == 1:
            return found[0] if found else None
        file = nearest(found, f"{source}/{name}", last)
        if not file:
            first, second = map(self.name, found[:2])
            self.doubt = (
                f"In {self.name(source)}, {name} may mean {first} or {second}. "
                f"For the first, set 'data.root={os.path.dirname(found[0])}'."
            )
        return file


def by_name(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Index files by their stem.

    Thousands of files may share a stem, so such files are also indexed under their parent folder
    and under their grandparent folder.
    """
    index = defaultdict(list)
    for stem, file in pairs:
        index[stem].append(file)
    for stem, files in list(index.items()):
        for file in files if len(files) > 1 else ():
            for key in _by_folders(stem, file):
                index[key].append(file)
    return dict(index)


def _by_folders(stem: str, path: str) -> tuple[str, str]:
    *_, above, folder, _ = ("", "", *path.split(os.sep))
    return f"{folder}/{stem}", f"{above}//{stem}"


def near(index: dict[str, list[str]], stem: str, path: str) -> list[str]:
    """The files with that stem, and if there are many, those that share a folder with `path`."""
    found = index.get(stem, [])
    narrower = filter(None, map(index.get, _by_folders(stem, path)))
    return min(narrower, key=len, default=found) if len(found) > MANY else found


def nearest(files: list[str], path: str, name: str = "") -> str | None:
    """The one whose folders have most words in common with `path`. None if two folders tie."""
    start = len(os.path.commonpath([path, *files]))
    words = _parts(path[start:])

    def likeness(file: str) -> tuple[bool, int]:
        own = _parts(os.path.dirname(file)[start:])
        return os.path.basename(file) == name, len(words & own)

    first, *rest = sorted(files, key=likeness, reverse=True)
    rivals = (file for file in rest if os.path.dirname(file) != os.path.dirname(first))
    rival = next(rivals, None)
    return None if rival and likeness(rival) == likeness(first) else first


def _parts(path: str) -> set[str]:
    return words_of(path) | set(re.findall(r"[^\W_]+", path.lower()))


def around(table: Path, suffixes: Sequence[str], data: DataConfig) -> Tree:
    """For a list that is given alone. Its media are below it, or else beside its folder."""
    data, folder = (
        replace(data, label_files=glob.escape(str(table.absolute()))),
        table.absolute().parent,
    )
    if not data.root and LISTS_FOLDER.fullmatch(folder.name):
        folder = folder.parent
    return Tree(folder, suffixes, data)
