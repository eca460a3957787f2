"""Find the transcripts of a folder of recordings: in lists, in small files, or with their times."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness.data.lines import read_lines
from harness.data.tables import Header, Record
from harness.errors import InputError

from .. import listing
from ..unpacked.lists import lists
from ..unpacked.names import split_in
from ..unpacked.sheets import (
    FROM_THE_FOLDER,
    KEY,
    Rows,
    Sheet,
    made_of,
    small_files,
    without_rivals,
)
from ..unpacked.splits import Listed, Splits, by_split, split_column
from ..unpacked.tree import Tree
from .clip import AUDIO_COLUMNS, CHANNEL, TEXT_COLUMNS
from .text import TAG, is_unspaced

SMALL_SUFFIXES = (".txt", ".text", ".lab", ".trn")
HINTS = ("normali[sz]ed", "trans(?!lat)")
TIMES = r"(?P<start>\d+\.?\d*)\s+(?P<end>\d+\.?\d*)"
STM = re.compile(
    rf"\S+\s+(?P<side>\S+)\s+(?P<who>\S+)\s+{TIMES}\s*(<[^>\s]*(,[^>]*|NA)>)?(?P<text>.*)"
)
TIMED = re.compile(rf"(\S+\s+)??(?=\d+\.\d){TIMES}\s+((?P<side>[AB]):\s)?(?P<text>.*)")
PRONUNCIATION = re.compile(r"(?<=\w)\(\d\)")  # As in `the(2)`.
NOT_SPEECH = "ignore_time_segment_in_scoring"
SIDES = {"A": 0, "B": 1, "1": 0, "2": 1}


def find_transcripts(tree: Tree) -> tuple[list[Listed], list[Listed]]:
    column = tree.data.columns.text or "text"
    listed = list(lists(tree, tree.others, AUDIO_COLUMNS))
    if column == FROM_THE_FOLDER:
        return by_split([_folder_names(tree)], Splits(tree, listed))
    timed, worded = list(_timed(tree, column)), filter(_has_words, listed)
    sheets = without_rivals([*(timed or _small(tree, column)), *worded], HINTS)
    if not sheets:
        raise InputError(_why_none(tree))
    return by_split(sheets, Splits(tree, listed), lambda file: _speaker(tree, file))


def _has_words(sheet: Sheet) -> bool:
    def is_text(cells: list[str]) -> bool:
        words = [cell for cell in cells if re.search(r"[^\W\d]", cell) and "://" not in cell]
        is_varied = len(set(words)) > len(words) / 2 or any(" " in cell for cell in words)
        return len(words) > len(cells) / 2 and (is_varied or is_unspaced("".join(words)))

    if sheet.top[0].header.is_numbered and sheet.count > 1.5 * len(sheet.files):
        return False  # Several rows for a recording are segments, and nothing names their times.
    others = (cells for name, cells in sheet.columns.items() if name != split_column(sheet))
    return bool(sheet.top[0].column(TEXT_COLUMNS)) or any(map(is_text, others))


def _small(tree: Tree, column: str) -> Iterator[Sheet]:
    for ending, own in small_files(tree).items():
        if not (tree.data.label_files or ending.lower().endswith(SMALL_SUFFIXES)):
            continue
        top = [_lines(tree, file) for file in itertools.islice(own.values(), 50)]
        lines = [line for each in top for line in each]
        # A line may begin with its first and last audio sample's number, as in TIMIT. Files with
        # several such lines are word or phone alignments, and not transcripts.
        has_span = all(re.match(r"\d+\s+\d+\s", line) for line in lines)
        if has_span and len(lines) > len(top):
            continue
        widths = set(map(len, top))
        is_columns = len(top) > 1 and len(widths) == 1 and widths != {1}
        if is_columns and not (column.isdecimal() or column == "all"):
            raise InputError(
                f"Each *{ending} has {widths.pop()} lines, such as {top[0]}. Give the number of "
                "the transcript's line, as in data.columns.text=1, or set data.columns.text=all."
            )
        yield made_of(f"*{ending}", column, partial(_texts, tree, own, column, has_span))


def _texts(
    tree: Tree, files: dict[str, str], column: str, has_span: bool
) -> Iterator[tuple[str, str, str]]:
    for file, small in files.items():
        lines = _lines(tree, small)
        text = " ".join(lines[int(column) - 1 :][:1] if column.isdecimal() else lines)
        name = os.path.basename(small).partition(".")[0]
        if re.search(r"\d", name):  # Otherwise it may be a word that is said.
            text = text.removeprefix(f"{name} ").removesuffix(f" ({name})")
        yield file, small, re.sub(r"^\d+\s+\d+\s+", "", text) if has_span else text


def _lines(tree: Tree, file: str) -> list[str]:
    return list(filter(None, map(str.strip, read_lines(Path(file), tree.data.encoding))))


def _timed(tree: Tree, column: str) -> Iterator[Sheet]:
    """Segments of long recordings. Such a file has its recording's name, or at least its number."""
    numbered, kinds = defaultdict(list), defaultdict(list)
    for file in tree.media:
        numbered[_number(tree.stem(file))].append(file)
    for file in tree.others:
        name = os.path.basename(file)
        if name.lower().endswith((".stm", *SMALL_SUFFIXES)):
            same = numbered.get(_number(name) or -1, [])
            by_number = same[0] if len(same) == 1 else None
            if recording := tree.find(os.path.splitext(name)[0], file) or by_number:
                kind = re.sub(r"^.*?\d{3,}[AB]?|^.*(?=\.)", "*", name, count=1)
                kinds[kind].append((recording, file))
    header = Header((KEY, column, "start", "end", "speaker", CHANNEL))
    for kind, pairs in kinds.items():
        form = STM if kind.lower().endswith(".stm") else TIMED
        lines = [line for line in _lines(tree, pairs[0][1]) if line[0] not in "#;"]
        if sum(bool(form.match(line)) for line in lines) > len(lines) / 2:
            yield Sheet(kind, KEY, partial(_segments, tree, pairs, form, header))


def _segments(
    tree: Tree, pairs: list[tuple[str, str]], form: re.Pattern[str], header: Header
) -> Rows:
    for recording, file in pairs:
        lines = enumerate(read_lines(path := Path(file), tree.data.encoding), 1)
        found = {
            n: m.groupdict() for n, line in lines if line[:1] != ";" and (m := form.match(line))
        }
        in_the_name = re.search(r"\d{3}([AB])(?![A-Za-z])", path.name)
        has_two_sides = len({each["side"] for each in found.values()}) > 1
        for number, each in found.items():
            side = in_the_name[1] if in_the_name else each["side"] if has_two_sides else ""
            text = PRONUNCIATION.sub("", each["text"]).strip()
            if text.lower() != NOT_SPEECH and TAG.sub("", text).strip():
                who = each.get("who") or (side and f"{path.stem}-{side}")
                cells = text, each["start"], each["end"], who, SIDES.get(side)
                values = dict(zip(header.names[1:], cells, strict=True))
                yield recording, Record(path, number, header, values)


def _number(name: str) -> int | None:
    return int(max(found, key=len)) if (found := re.findall(r"\d{3,20}", name)) else None


def _folder_names(tree: Tree) -> Sheet:
    """A folder whose name begins with an underscore holds something else, such as noise."""
    names = {folder: os.path.basename(folder) for folder in tree.folders}
    cells = [(f, d, name) for d, name in names.items() if name[0] != "_" for f in tree.folders[d]]
    return made_of("the folders' names", FROM_THE_FOLDER, lambda: cells)


def _speaker(tree: Tree, file: str) -> str:
    """The top folder whose name is in the clip's own, or else the clip's folder."""
    *folders, name = tree.name(file).split("/")
    if len(tree.folders) == 1 or not folders or split_in(folders[-1]):
        return ""
    words = re.split(r"[\W_]+", stem := tree.stem(name))
    numbered = (folder for folder in folders if re.search(r"\d", folder))
    own = (f for f in numbered if f in words or (f in stem and not f.isdecimal()))
    return next(own, "/".join(folders))


def _why_none(tree: Tree) -> str:
    if not tree.media:
        return f"{tree.root} holds no audio. Check the path, or use recipe=vision for images."
    start = (
        f"Nothing in {tree.root} gives the transcripts of its recordings in a form that we read."
    )
    if tree.doubt:
        return f"{start} {tree.doubt}"
    above = (
        file for folder in tree.root.parents[:2] for p in ("*", "*/*") for file in folder.glob(p)
    )
    outside = (
        str(f)
        for f in itertools.islice(above, listing.PROBED_ROWS)
        if f.suffix in (".txt", ".tsv", ".csv")
    )
    if sheet := next(
        filter(_has_words, lists(tree, () if tree.others else outside, AUDIO_COLUMNS)), None
    ):
        path = os.path.normpath(tree.root / sheet.name)
        return f"{start} If they are those in {path}, set 'data.label_files={path}'."
    stems = {tree.stem(file).partition(".")[0] for file in tree.media}
    named = (file for file in tree.others if os.path.basename(file).partition(".")[0] in stems)
    if file := max(itertools.islice(named, listing.PROBED_ROWS), key=os.path.getsize, default=None):
        return (
            f"{start} They seem to be in files such as {tree.name(file)}. If those are plain text, "
            f"set 'data.label_files=*{Path(file).suffix}'. If not, prepare the corpus with Lhotse "
            "or Kaldi, and give that folder."
        )
    return (
        f"{start} Give a manifest. If each folder is named after what is said in it, set "
        f"data.columns.text={FROM_THE_FOLDER}."
    )
