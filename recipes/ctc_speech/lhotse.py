"""Lhotse's cuts. They are plain JSONL, and the package would run any command that they name."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.config import DataConfig
from harness.data.lines import MAX_LINE_CHARACTERS, opener
from harness.data.tables import read_table
from harness.errors import BadSample

from .. import listing
from .clip import BAD_BOUNDS, Clip, command_part, seconds

SLACK_S = 0.01  # By which a supervision may reach past its cut.
MALFORMED = LookupError, TypeError, AttributeError, ValueError


def is_lhotse(path: Path) -> bool:
    with suppress(Exception), opener(path)(path, "rb") as file:  # Reading it will name the error.
        top = file.read(MAX_LINE_CHARACTERS).replace(b"\0", b"")  # Those of UTF-16.
        return b'"supervisions"' in top and b'"type"' in top and b'Cut"' in top
    return False


def read_cuts(path: Path, data: DataConfig, with_text: bool) -> Iterator[Clip]:
    def clips() -> Iterator[Clip]:
        for record in read_table(path, ("id",), data.encoding):
            name = record.text(("id",)) or f"{path.name}:{record.line}"
            clip = Clip(name, "", where=f"{path.name}, line {record.line}", problem=record.problem)
            try:
                if not clip.problem:
                    whole = _with_audio(clip, record.values)
                    clip = _with_text(whole, record.values) if with_text else whole
            except BadSample as error:
                clip = clip._replace(problem=str(error))
            except MALFORMED:
                clip = clip._replace(problem="the line is not a cut with a recording")
            if clip.part:
                clip = clip._replace(
                    part=command_part(f"{path}, line {record.line}", clip.file, data)
                )
            speaker = clip.speaker if clip.problem else listing.group_of(name, clip.speaker, data)
            yield clip._replace(speaker=speaker)

    rest = clips()
    top = list(itertools.islice(rest, listing.PROBED_ROWS))
    files = [clip.file for clip in top if clip.file and not clip.part]
    locator = listing.require_files(path, files, (), data) if files else None
    for clip in itertools.chain(top, rest):
        yield clip._replace(file=locator.file(clip.file)) if locator and not clip.part else clip


def _with_audio(clip: Clip, cut: dict[str, Any]) -> Clip:
    if cut["type"] not in ("MonoCut", "MultiCut", "Cut"):
        raise BadSample(f"it is a {cut['type']}. Write such cuts out with save_audios")
    recording, channels = cut["recording"], cut["channel"]
    if changes := {each["name"] for each in recording.get("transforms") or ()} - {"Resample"}:
        raise BadSample(f"its recording has a {min(changes)} transform. Leave those cuts out")
    channels = channels if isinstance(channels, list) else [channels]
    (source,) = (each for each in recording["sources"] if channels[0] in each["channels"])
    if source["type"] not in ("file", "command"):
        raise BadSample(f"its audio is of the type {source['type']}. Write it out with save_audios")
    start_s, duration_s = seconds(cut["start"]), seconds(cut["duration"])
    if start_s is None or not duration_s:
        raise BadSample(BAD_BOUNDS)
    is_whole = not start_s and duration_s == seconds(recording["duration"])
    is_one_of_several = len(channels) == 1 < len(source["channels"])
    return clip._replace(
        file=str(source["source"]),
        part=("command",) * (source["type"] == "command"),
        recording=str(recording.get("id") or Path(source["source"]).name),
        offset_s=None if is_whole else start_s,
        duration_s=duration_s,
        channel=source["channels"].index(channels[0]) if is_one_of_several else None,
    )


def _with_text(clip: Clip, cut: dict[str, Any]) -> Clip:
    said = sorted(cut["supervisions"], key=lambda each: float(each["start"]))
    if not said or any(each.get("text") is None for each in said):
        raise BadSample("the cut has no transcript")
    for each in said:
        start_s, duration_s = float(each["start"]), float(each["duration"])
        if start_s < -SLACK_S or start_s + duration_s > clip.duration_s + SLACK_S:
            raise BadSample("a transcript reaches past the cut. Use trim_to_supervisions")
    text = " ".join(each["text"] for each in said)
    return clip._replace(text=text, speaker=str(said[0].get("speaker") or ""))
