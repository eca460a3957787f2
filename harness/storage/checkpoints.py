"""Disk checkpoints: atomic, verified on load, versioned and rotated."""

import logging
from pathlib import Path
from typing import Any

from harness.storage.files import Damaged, check_format, load_tensors, save_tensors

log = logging.getLogger(__name__)

FORMAT = 1


def load_checkpoint(path: Path) -> dict[str, Any]:
    content = load_tensors(path)
    check_format(path, content.get("format"), FORMAT)
    return content


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self.folder = folder
        self.keep = keep
        self.best_path = folder / "best.pt"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}.pt"

    def steps(self) -> list[int]:
        numbers = (path.stem.removeprefix("step-") for path in self.folder.glob("step-*.pt"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def save(self, step: int, content: dict[str, Any]) -> None:
        """Save, and only then prune: old steps, and later ones that a rollback abandoned."""
        self._write(self.path(step), content)
        # Step 0 stays: a rate that was wrong from the start rolls back to it.
        kept = {0, *[s for s in self.steps() if s <= step][-self.keep :]}
        for other in set(self.steps()) - kept:
            self.path(other).unlink()

    def save_best(self, content: dict[str, Any]) -> None:
        self._write(self.best_path, content)

    def best(self) -> dict[str, Any] | None:
        """The step and metrics of best.pt, which may be newer than any other checkpoint."""
        try:
            content = load_checkpoint(self.best_path)
        except Damaged:
            return None
        return {key: content[key] for key in ("step", "metrics")}

    def newest(self, after: int = -1, up_to: float = float("inf")) -> dict[str, Any] | None:
        """The latest intact checkpoint in a range of steps."""
        for step in reversed([s for s in self.steps() if after < s <= up_to]):
            try:
                return load_checkpoint(self.path(step))
            except Damaged as error:
                log.warning("%s Trying the one before it.", error)
        return None

    def _write(self, path: Path, content: dict[str, Any]) -> None:
        self.folder.mkdir(exist_ok=True)
        save_tensors(path, {"format": FORMAT} | content)
