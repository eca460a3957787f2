"""The reports in a run's `hangs` folder: a text for people, and a JSON file beside it."""

import json
from pathlib import Path
from typing import TypedDict, cast

from harness.state.files import read_notes

FORMAT = 1


class Hang(TypedDict):
    format: int
    step: int
    rank: int | None  # None in a single process.
    where: str  # "step", "loader", "disk" or "collective"
    line: str | None  # The innermost line of the user's code.
    text: str
    exits: bool  # Whether the watchdog ended the process.
    file: str  # The name of the text, which has the stacks.


def headline(hang: Hang) -> str:
    rank = "" if hang["rank"] is None else f" (rank {hang['rank']})"
    return f"step {hang['step']}{rank}: {hang['text']}"


def write(folder: Path, hang: Hang, stacks: str) -> None:
    folder.mkdir(exist_ok=True)
    path = folder / hang["file"]
    path.write_text(f"{headline(hang)}\n\n{stacks}", "utf-8", "backslashreplace")
    path.with_suffix(".json").write_text(json.dumps(hang, indent=2))


def read(folder: Path) -> list[Hang]:
    """The oldest first. A damaged one is passed over."""
    return cast(list[Hang], read_notes(folder, Hang.__annotations__))


def fatal_hangs(folder: Path) -> list[Hang]:
    return _causes([hang for hang in read(folder) if hang["exits"]])


def outlasted(folder: Path) -> list[str]:
    """A warning for the summary, if the run has stood still and gone on."""
    hangs = _causes([hang for hang in read(folder) if not hang["exits"]])
    more = f" hangs/ has {len(hangs)} such reports." if len(hangs) > 1 else ""
    return [f"{headline(hang)} The stacks are in hangs/{hang['file']}.{more}" for hang in hangs[:1]]


def _causes(hangs: list[Hang]) -> list[Hang]:
    """Without the ranks that only waited for a stuck one."""
    stuck = {hang["step"] for hang in hangs if hang["where"] != "collective"}
    return [hang for hang in hangs if hang["where"] != "collective" or hang["step"] not in stuck]
