"""The notes in a run's `memory` folder: how an attempt's memory grew, and how that ended.

The system kills without a word, so the run writes its note beforehand. The watchdog's process
outlives the kill, and completes it.
"""

import time
from pathlib import Path
from typing import Literal, TypedDict, cast

from harness.devices import cgroup
from harness.process.output import printable
from harness.state import files

FORMAT = 1
KILLED = "the system killed the process for its memory"
ROWS = 12  # Of the curve in a report.
BAR = 40


class Note(TypedDict):
    format: int
    file: str  # Its own name.
    step: int
    rank: int | None
    text: str  # How far the memory had grown, and what was left.
    leak: str  # What holds it, if a look has found that.
    line: str | None
    curve: list[tuple[int, int]]  # Steps, and the megabytes grown by then.
    share: float  # Of the room, that it had used.
    is_on_the_host: bool
    counter: str  # The file in which the system counts its kills,
    kills: int  # and that count.
    ending: Literal["restart", "killed"] | None


def new_name(rank: int | None) -> str:
    """The names of a run's notes sort by their time."""
    return f"{time.time_ns()}{'' if rank is None else f'-rank-{rank}'}.json"


def blank(name: str, step: int, rank: int | None) -> Note:
    counter = cgroup.kill_counter()
    return Note(
        format=FORMAT,
        file=name,
        step=step,
        rank=rank,
        text="",
        leak="",
        line=None,
        curve=[],
        share=0,
        is_on_the_host=True,
        counter=str(counter),
        kills=cgroup.kills(counter),
        ending=None,
    )


def write(folder: Path, note: Note) -> None:
    folder.mkdir(exist_ok=True)
    files.write_text(folder / note["file"], files.to_json(note))


def read(folder: Path) -> list[Note]:
    """The oldest first. A damaged one is passed over."""
    return cast(list[Note], files.read_notes(folder, Note.__annotations__))


def settle(folder: Path, has_died: bool) -> list[Note]:
    """Return the notes of the attempts that ended for lack of memory, and delete the others.

    This runs when an attempt starts. The OOM killer may have killed the watchdog too, before it
    could complete the note. So if the last attempt `has_died`, the system's kill counter is
    checked.
    """
    notes, counter = read(folder), cgroup.kill_counter()
    for note in (each for each in notes if each["ending"] is None):
        has_killed = note["counter"] == str(counter) and cgroup.kills(counter) > note["kills"]
        if has_died and has_killed and note["is_on_the_host"] and note["share"] > 1 / 2:
            note["ending"] = "killed"
            write(folder, note)
        else:
            (folder / Path(note["file"]).name).unlink(missing_ok=True)
    return [note for note in notes if note["ending"]]


def record_a_kill(path: Path, step: int, rank: int | None) -> str:
    """For the watchdog: complete the note at `path`, and write a post-mortem. Returns its gist."""
    earlier = (note for note in read(path.parent) if note["file"] == path.name)
    note = next(earlier, None) or blank(path.name, step, rank)
    note["step"], note["ending"] = step, "killed"
    write(path.parent, note)
    folder = files.make_anew(path.parent.with_name("postmortem"))
    title = f"# Stopped at step {step}: {KILLED}\n- Cause: `host_memory`"
    body = "\n".join(f"    {printable(line)}" for line in account(note).splitlines())
    files.write_text(folder / "report.md", f"{title}\n\n## Memory\n\n{body}\n")
    return f"step {step}: {KILLED}. {explanation(note)}\n  Report: {folder / 'report.md'}"


def explanation(note: Note) -> str:
    if not note["text"]:
        return "Its memory had not been growing, so look for what needs much at once."
    return f"The last sample: {note['text']}. {note['leak']}".strip()


def account(note: Note) -> str:
    """With the curve, as text."""
    curve = note["curve"]
    rows = curve[:: -(-len(curve) // ROWS) or 1][: ROWS - 1] + curve[-1:]
    top = max((size for _, size in curve), default=0) or 1
    bars = (f"step {s:>8,} {f'+{size:,} MB':>12} {'#' * (BAR * size // top)}" for s, size in rows)
    return "\n".join([explanation(note), "", *dict.fromkeys(bars)]).strip()
