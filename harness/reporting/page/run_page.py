"""A run's page, and the short form of it that a notebook shows."""

import shlex
import sys
from pathlib import Path
from typing import Any

from harness.config import flatten
from harness.process.secrets import without_secrets
from harness.reporting.page.course import Course
from harness.reporting.page.outcome import outcome_of
from harness.reporting.page.rendering import render
from harness.reporting.page.samples import Gallery
from harness.reporting.page.stored import StoredRun
from harness.reporting.summary import Summary, write_summary
from harness.state import files
from harness.state.run_folder import RunFolder


def write_run_page(path: Path, shows_samples: bool = True, has_died: bool = False) -> None:
    run = StoredRun(path, shows_samples, has_died)
    course = Course(run)
    is_speech = any("wer" in metrics for metrics in course.validations.values())
    gallery = Gallery(run, run.previews.get("is_speech", is_speech))
    suspects = run.attempt("suspects.csv", gallery.suspects)
    page = render(
        "run.html",
        run=run,
        course=course,
        outcome=outcome_of(course, suspects.count if suspects else 0),
        figures=run.attempt("The curves", course.figures),
        left_out=run.attempt("quarantine.jsonl", gallery.left_out),
        suspects=suspects,
        blamed=run.attempt("bundle.json", gallery.blamed),
        validation=run.attempt("previews.json", gallery.validation),
        is_speech=gallery.is_speech,
        exclude=_how_to_exclude(run),
        settings=list(flatten(without_secrets(run.config)))[1:],  # After its format.
        attempts=run.attempt("record.json", lambda: list(map(_for_people, run.attempts))),
    )
    files.write_text(run.folder.report, page)


def add_warnings(folder: RunFolder, summary: Summary, warnings: list[str]) -> None:
    """What has only come to light after the run's end."""
    summary.warnings += warnings
    write_summary(folder, summary)
    write_run_page(folder.path)


def for_a_notebook(summary: Summary) -> str:
    run = StoredRun(Path(summary.run_dir))
    # The folder may have gone on to a later attempt, whose curves are not this summary's.
    is_current = bool(run.summary and run.summary.steps == summary.steps)
    run.summary = summary
    course = Course(run)
    if not is_current:
        course.validations = {summary.steps: summary.metrics}
    figures = run.attempt("The curves", course.figures) if is_current else None
    return render("notebook.html", run=run, outcome=outcome_of(course), figures=figures)


def _how_to_exclude(run: StoredRun) -> str | None:
    """None if this run's way in takes no such table."""
    has_the_setting = "exclude" in run.config.get("data", {})
    if not (has_the_setting and run.shows_samples and run.previews.get("has_ids", True)):
        return None
    return "data.exclude=exclude.csv" if run.is_a_recipe else 'exclude="exclude.csv"'


def _for_people(attempt: dict[str, Any]) -> dict[str, Any]:
    return attempt | {
        "started": attempt["started"][:19],
        "command": shlex.join(attempt["command"]),
        "arguments": list(flatten(_by_number(attempt["arguments"]))),
    }


def _by_number(value: Any) -> Any:
    """A list of sections, such as an optimizer's groups, becomes a section itself."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value)) if value[1:] else value[0]
    return {k: _by_number(v) for k, v in value.items()} if isinstance(value, dict) else value


def main() -> None:
    """For the watchdog, once the run's process has died."""
    if (path := Path(sys.argv[1])).is_dir():
        write_run_page(path, has_died=True)
