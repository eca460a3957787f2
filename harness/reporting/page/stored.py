"""A run's folder, read for its page. What is missing or damaged is noted, and left out."""

import csv
import json
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from harness.errors import describe
from harness.postmortem.manifest import read_manifest
from harness.reporting.results import Job
from harness.reporting.summary import Summary, read_summary
from harness.state import files, schemas, stored_config
from harness.state.run_folder import RunFolder
from harness.watchdog import kills, reports

T = TypeVar("T")
Row = dict[str, Any]

LIKELY_ERROR = "likely error"  # The `note` of a row in suspects.csv.
MAX_LIKELY = 400  # Of those that a page shows.
AFTER_THE_LIKELY = 24  # The next suspects, so that a reader can see where the errors end.


class StoredRun:
    def __init__(self, path: Path, shows_samples: bool = True, has_died: bool = False) -> None:
        self.folder = RunFolder(path)
        self.has_died = has_died  # If not, a run without a summary may still be going.
        self.problems: list[str] = []
        self.summary: Summary | None = read_summary(path)
        if self.folder.summary.exists() and not self.summary:
            self.problems.append("summary.json is damaged.")
        config, _ = stored_config.read(self.folder.config)
        self.config: dict[str, Any] = config or {}
        # Honour this setting even if the config's checksum fails: the user may have edited the file
        # in order to turn samples off.
        allows = config and config.get("heal", {}).get("report_samples", True)
        self.shows_samples = bool(shows_samples and allows)
        if not config and self.folder.is_used():
            self.problems.append("config.yaml is missing or damaged, so no sample is shown.")

    def attempt(self, what: str, read: Callable[[], T]) -> T | None:
        try:
            return read()
        except Exception as error:
            why = f": {describe(error)}" if self.shows_samples else "."
            self.problems.append(f"{what} could not be read{why}")
            return None

    @property
    def status(self) -> str:
        return self.summary.status if self.summary else "unfinished"

    @property
    def has_finished(self) -> bool:
        return self.status in ("completed", "healed")

    @property
    def is_a_recipe(self) -> bool:
        return "recipe" in self.config

    def rows_of(self, path: Path, keys: set[str]) -> Iterator[Row]:
        """A last line that a kill has torn is no damage."""
        if not path.exists():
            return
        damaged = 0
        with path.open("rb") as file:
            for line in file:
                try:
                    row = json.loads(line)
                except ValueError:
                    row = None
                if isinstance(row, dict) and keys <= row.keys():
                    yield row
                else:
                    damaged += line.endswith(b"\n")
        if damaged:
            self.problems.append(f"{path.name} has {damaged} damaged line(s).")

    @cached_property
    def incidents(self) -> list[Row]:
        rows = self.rows_of(self.folder.incidents, set(schemas.Incident.__annotations__))
        sound = (r for r in rows if isinstance(r["step"], int) and isinstance(r["evidence"], dict))
        return self.attempt("incidents.jsonl", lambda: list(sound)) or []

    @cached_property
    def attempts(self) -> list[Row]:
        return self._json(self.folder.record, "attempts").get("attempts", [])

    @cached_property
    def previews(self) -> Row:
        """As `harness.trainer.showcase` writes them."""
        is_wanted = self.shows_samples and self.summary
        return self._json(self.folder.previews, "train", "validation") if is_wanted else {}

    @cached_property
    def bundle(self) -> Row:
        if self.status != "failed" or not (self.folder.postmortem / "bundle.json").exists():
            return {}
        return self.attempt("bundle.json", lambda: read_manifest(self.folder.path)[1]) or {}

    @cached_property
    def job(self) -> Job | None:
        return Job.read(self.folder)

    def last_words(self) -> str:
        """What is known of why the latest attempt has written no summary."""
        since = self.folder.record.stat().st_mtime if self.folder.record.exists() else 0
        for hang in reversed(reports.fatal_hangs(self.folder.hangs)):
            if _changed_since(self.folder.hangs / Path(hang["file"]).name, since):
                return f"It was ended at {reports.headline(hang)}"
        for note in reversed(kills.read(self.folder.memory)):
            is_new = _changed_since(self.folder.memory / Path(note["file"]).name, since)
            if is_new and note["ending"] == "killed":
                return f"At step {note['step']} {kills.KILLED}. {kills.explanation(note)}"
        if self.job and self.job.error and self.shows_samples:
            return self.job.error
        return "Its process ended without a word, so its model is not finished." * self.has_died

    def suspects(self) -> tuple[list[Row], int, list[Row]]:
        """The first likely errors, the count of all, and the suspects that come next."""
        likely: list[Row] = []
        count = 0
        if not (self.has_finished and self.folder.suspects.exists()):
            return [], 0, []
        with self.folder.suspects.open(encoding="utf-8-sig", newline="") as file:
            # A row without a score has been left out, and is shown among those.
            rows = (_as_written(row) for row in csv.DictReader(file) if row["score"])
            for row in rows:
                if row["note"] != LIKELY_ERROR:
                    return likely, count, [row, *islice(rows, AFTER_THE_LIKELY - 1)]
                count += 1
                likely += [row] * (count <= MAX_LIKELY)
        return likely, count, []

    def _json(self, path: Path, *keys: str) -> Row:
        return self.attempt(path.name, lambda: self.folder.read_json(path, keys)) or {}


def _changed_since(path: Path, since: float) -> bool:
    return path.exists() and path.stat().st_mtime >= since


def _as_written(row: dict[str, str]) -> Row:
    """Without the apostrophes that keep a spreadsheet from taking text for a formula."""
    return {
        key: text[1:] if text[:1] == "'" and files.FORMULA.match(text[1:]) else text
        for key, text in row.items()
    }
