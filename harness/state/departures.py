"""Notes from ranks that had to end an attempt by themselves, for the attempt that follows."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.state import files

FORMAT = 1


def write(folder: Path, step: int, rank: int, kind: str, cause: str, text: str) -> None:
    name = f"{time.time_ns()}-rank-{rank}.json"
    note = {"format": FORMAT, "step": step, "rank": rank, "kind": kind, "cause": cause}
    note |= {"text": text, "file": name}
    with suppress(OSError):  # The exit matters more.
        folder.mkdir(exist_ok=True)
        files.write_text(folder / name, files.to_json(note, indent=2))


def read(folder: Path) -> list[dict[str, Any]]:
    """The oldest first. A damaged one is passed over."""
    return files.read_notes(folder, ("step", "rank", "kind", "cause", "text", "file"))
