"""Kaldi's data folders: wav.scp and text, and perhaps segments, utt2spk and utt2dur."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from harness.config import DataConfig
from harness.data.lines import read_lines
from harness.errors import InputError

from .. import listing
from .clip import BAD_BOUNDS, Clip, command_part, seconds

Table = dict[str, tuple[int, str]]  # By its first word: a line's number, and the rest of it.


def is_kaldi(folder: Path) -> bool:
    return os.path.isfile(folder / "wav.scp")


def read_kaldi(folder: Path, data: DataConfig, with_text: bool) -> Iterator[Clip]:
    if with_text and not (folder / "text").is_file():
        raise InputError(f"{folder} has a wav.scp and no file named text. Add the transcripts.")
    scp, texts, segments, speakers, durations = (
        _table(folder / name, data)
        for name in ("wav.scp", "text", "segments", "utt2spk", "utt2dur")
    )
    files = (rest for _, rest in scp.values() if not rest.endswith("|"))
    top = [_without_ark_offset(name) for name in itertools.islice(files, listing.PROBED_ROWS)]
    locator = listing.require_files(folder / "wav.scp", top, (), data) if top else None
    listed, source = (segments, "segments") if segments else (scp, "wav.scp")
    for name in texts | listed if with_text else listed:
        line, text = texts.get(name, (0, ""))
        where = f"text, line {line}" if line else f"{source}, line {listed[name][0]}"
        speaker = listing.group_of(name, speakers.get(name, (0, ""))[1], data)
        text = text if with_text else ""
        clip = Clip(name, "", text, speaker=speaker, where=f"{folder.name}/{where}")
        if name in segments:
            clip = _cut(clip, segments[name][1])
        elif name in durations:
            clip = clip._replace(duration_s=seconds(durations[name][1]) or 0.0)
        scp_line, audio = scp.get(recording := clip.recording or name, (0, ""))
        if with_text and not line:
            yield clip._replace(problem="it has no line in text")
        elif not audio:
            missing = "wav.scp" if name in listed else source
            yield clip._replace(problem=f"{recording} has no line in {missing}")
        elif audio.endswith("|"):
            part = command_part(f"{folder / 'wav.scp'}, line {scp_line}", audio, data)
            yield clip._replace(file=audio.removesuffix("|").strip(), part=part)
        elif _without_ark_offset(audio) != audio:
            yield clip._replace(problem="its audio is in an ark file. Give files, or commands")
        elif locator:
            yield clip._replace(file=locator.file(audio))


def _table(path: Path, data: DataConfig) -> Table:
    table: Table = {}
    for number, line in enumerate(read_lines(path, data.encoding) if path.is_file() else (), 1):
        if words := line.split(None, 1):
            if words[0] in table:
                raise InputError(
                    f"{path}, line {number}: {words[0]} is also on line {table[words[0]][0]}. "
                    "Keep one of them."
                )
            table[words[0]] = number, "".join(words[1:]).strip()
    return table


def _cut(clip: Clip, segment: str) -> Clip:
    """A segment is a recording, a start, an end or -1, and perhaps a channel."""
    recording, start, end, channel, *_ = *segment.split(), "", "", "", ""
    start_s, end_s = seconds(start), seconds(end)
    if start_s is not None and re.fullmatch(r"-1(\.0*)?", end):
        clip = clip._replace(offset_s=start_s)
    elif start_s is not None and end_s is not None and end_s > start_s:
        clip = clip._replace(offset_s=start_s, duration_s=round(end_s - start_s, 6))
    else:
        clip = clip._replace(problem=BAD_BOUNDS)
    return clip._replace(recording=recording, channel=int(channel) if channel.isdecimal() else None)


def _without_ark_offset(name: str) -> str:
    return re.sub(r"(?<=\.ark):\d+$", "", name)
