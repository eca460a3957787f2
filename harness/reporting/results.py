"""The results of a run or a sweep as a table, read from its folder. This does not import torch."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from harness.errors import EXIT_INTERRUPTED, InputError
from harness.process.output import printable
from harness.reporting.summary import read_spreads
from harness.state import files, stored_config
from harness.state.run_folder import FORMAT, RunFolder
from harness.tasks.intervals import LEAST_P, LEVEL, Spread
from harness.tasks.metric_names import minimises

FIXED = ("incidents", "lr_scale", "lr")
BEST, AS_GOOD, WORSE = "best", "cannot be told from the best", "worse"


@dataclass
class Job:
    """job.json: what a sweep asked of one run, and how its process ended."""

    overrides: list[str] = field(default_factory=list)
    exit_code: int | None = None  # None while it runs, and after the sweep was killed.
    error: str | None = None
    format: int = FORMAT

    @classmethod
    def read(cls, folder: RunFolder) -> "Job | None":
        """None if the file is missing or damaged."""
        with suppress(files.Damaged):
            if (content := folder.read_json(folder.job, ["overrides"])) is not None:
                return cls(content["overrides"], content.get("exit_code"), content.get("error"))
        return None

    def write(self, folder: RunFolder) -> None:
        files.write_text(folder.job, files.to_json(vars(self), indent=2))

    @property
    def settings(self) -> dict[str, str]:
        pairs = (override.lstrip("+").partition("=") for override in self.overrides)
        return {key: value for key, _, value in pairs if key != "resume"}


@dataclass
class Result:
    name: str
    job: Job
    summary: dict[str, Any]
    standing: str = ""  # Against the sweep's best job, if they can be compared.

    @property
    def status(self) -> str:
        if self.summary:
            return self.summary["status"]
        codes = {None: "unfinished", EXIT_INTERRUPTED: "interrupted"}
        return codes.get(self.job.exit_code, "failed")

    @property
    def error(self) -> str:
        return self.summary.get("error") or self.job.error or ""

    def cells(self, settings: Sequence[str], metrics: Sequence[str]) -> list[Any]:
        incidents = self.summary.get("incidents", {})
        return [
            self.name,
            *(_as_number(self.job.settings.get(key, "")) for key in settings),
            self.status,
            *map(self.summary.get("metrics", {}).get, metrics),
            ", ".join(f"{count} {cause}" for cause, count in incidents.items()),
            self.summary.get("lr_scale"),
            self.summary.get("lr"),
        ]


def _as_number(text: str) -> Any:
    """Convert negative numbers, which as text would be escaped like formulas. 007 stays text."""
    try:
        return float(text) if text.startswith("-") else text
    except ValueError:
        return text


def read_results(path: Path) -> list[Result]:
    """Of a run folder, or of the run folders in a sweep's."""

    def result(folder: RunFolder) -> Result | None:
        job = Job.read(folder)
        try:
            summary = folder.read_summary() or {}
        except files.Damaged as error:
            job, summary = Job(job.overrides if job else [], None, str(error)), {}
        known = job or summary or folder.is_used()
        return Result(folder.path.name, job or Job(), summary) if known else None

    path = path.expanduser()
    if own := result(RunFolder(path)):
        return [own]
    inner = sorted(path.glob("*/"), key=lambda p: (len(p.name) * p.name.isdecimal(), p.name))
    if not (results := list(filter(None, map(result, map(RunFolder, inner))))):
        raise InputError(f"{path} holds no run. Give a run's or a sweep's folder.")
    _compare(path, results)
    return results


def _compare(path: Path, results: list[Result]) -> None:
    """Set each job's standing, by a paired test against the best job.

    The significance level is divided by the number of comparisons (Bonferroni correction).
    """
    folders = [RunFolder(path / result.name) for result in results]
    configs = (stored_config.read(folder.config)[0] or {} for folder in folders)
    trainer: Any = next((config["trainer"] for config in configs if "trainer" in config), {})
    metric = trainer.get("best_metric", "")
    scores = [result.summary.get("metrics", {}).get(metric) for result in results]
    if len(scored := [job for job, score in enumerate(scores) if score is not None]) < 2:
        return
    sign = 1 if minimises(metric, trainer.get("best_mode", "auto")) else -1
    best = min(scored, key=lambda job: sign * scores[job])
    of_a_set, _, name = metric.rpartition("/")

    def spread(job: int) -> Spread | None:
        sets = read_spreads(folders[job])
        return sets.get(of_a_set or next(iter(sets), ""))

    results[best].standing, of_the_best = BEST, spread(best)
    for job in set(scored) - {best}:
        own = spread(job)
        if own and of_the_best and (difference := own.minus(of_the_best, name)):
            is_worse = difference.p <= max((1 - LEVEL) / (len(scored) - 1), LEAST_P)
            results[job].standing = WORSE if is_worse else AS_GOOD


def columns_of(results: list[Result]) -> tuple[list[str], list[str]]:
    settings = dict.fromkeys(key for result in results for key in result.job.settings)
    metrics = dict.fromkeys(key for result in results for key in result.summary.get("metrics", {}))
    return list(settings), [name for name in metrics if "/" not in name]


def varied_settings(results: list[Result]) -> list[str]:
    settings = columns_of(results)[0]
    return [key for key in settings if len({r.job.settings.get(key) for r in results}) > 1]


def write_results(path: Path, results: list[Result]) -> None:
    settings, metrics = columns_of(results)
    header = ["job", *settings, "status", *metrics, *FIXED, "error", "standing"]
    rows = ([*r.cells(settings, metrics), r.error, r.standing] for r in results)
    files.write_csv(path, header, rows)


def print_results(results: list[Result]) -> None:
    varied, metrics = varied_settings(results), columns_of(results)[1]
    table = Table("job", *varied, "status", *metrics, *FIXED, box=box.SIMPLE_HEAD, pad_edge=False)
    if is_compared := any(result.standing for result in results):
        table.add_column("standing")
    for result in results:
        cells = result.cells(varied, metrics) + [result.standing] * is_compared
        table.add_row(
            *(f"{c:.4g}" if isinstance(c, int | float) else printable(c or "") for c in cells)
        )
    console = Console(markup=False, emoji=False, highlight=False, width=10_000)
    console.print(table)
    for result in results:
        for note in filter(None, [result.error, *result.summary.get("warnings", [])]):
            console.print(printable(f"{result.name}: {note}"))
