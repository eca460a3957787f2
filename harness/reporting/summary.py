"""How a run ended: summary.json, and the same in words."""

import shlex
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from harness.state import files
from harness.state.run_folder import FORMAT, RunFolder
from harness.tasks.intervals import Spread
from harness.tasks.metric_names import headline_metrics


@dataclass
class Summary:
    status: str  # "completed", "healed", "failed" or "interrupted"
    steps: int
    extra_steps: int  # Spent on healing.
    metrics: dict[str, float]  # On the validation data, with the final weights.
    best: dict[str, Any] | None  # "step" and "metrics" of checkpoints/best.pt
    lr_scale: float  # The backoff in force at the end.
    lr: float  # The peak LR that worked: the given one, times `lr_scale`.
    incidents: dict[str, int]  # By cause.
    quarantined: int
    weights_sha256: str | None
    error: str | None = None
    overflows: int = 0  # Routine fp16 overflows.
    false_alarms: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    run_dir: str = ""
    format: int = FORMAT
    notes: list[str] = field(default_factory=list)  # Facts that the checks saw, and may be meant.
    left_out: list[str] = field(default_factory=list)  # The data, and what it has in common.
    intervals: dict[str, list[float]] = field(default_factory=dict)  # At 95%, for `metrics`.
    intervals_by: str = ""  # What was resampled in the first validation set.
    scoring: dict[str, Any] = field(default_factory=dict)  # The rules behind `metrics`.
    start: dict[str, float] = field(default_factory=dict)  # The metrics before the first step.
    gain: dict[str, float] = field(default_factory=dict)  # Since then. Above 0 is better.

    def _repr_html_(self) -> str:
        from harness.reporting.page.run_page import for_a_notebook  # It imports this module.

        return for_a_notebook(self)


def read_summary(folder: Path) -> Summary | None:
    """None if it is missing or damaged."""
    with suppress(files.Damaged):
        if stored := RunFolder(folder).read_summary():
            return Summary(**{f.name: stored[f.name] for f in fields(Summary) if f.name in stored})
    return None


def write_summary(folder: RunFolder, summary: Summary) -> None:
    files.write_text(folder.summary, files.to_json(asdict(summary), indent=2))


def write_spreads(folder: RunFolder, spreads: dict[str, Spread]) -> None:
    sets = {name: asdict(spread) for name, spread in spreads.items()}
    files.write_text(folder.spreads, files.to_json({"format": FORMAT, "sets": sets}))


def read_spreads(folder: RunFolder) -> dict[str, Spread]:
    """Empty if they are missing or damaged."""
    with suppress(files.Damaged, TypeError, AttributeError):
        if stored := folder.read_json(folder.spreads, ["sets"]):
            return {name: Spread(**own) for name, own in stored["sets"].items()}
    return {}


def format_metrics(metrics: dict[str, float]) -> str:
    shown = headline_metrics(metrics).items()
    return "  ".join(f"{name} {value:.4g}" for name, value in shown if value is not None)


def rate_that_worked(summary: Summary, entry: str) -> str:
    return f"{'optim.' * (entry == 'train')}lr={summary.lr:.3g}"


def how_to_resume(run_dir: str, entry: str) -> str:
    if entry.endswith(".Trainer") or entry == "run":
        return f"resume from the {'script' if entry == 'run' else 'trainer'}'s last checkpoint"
    return f"resume={shlex.quote(run_dir) if entry == 'train' else repr(run_dir)}"


def closing_lines(summary: Summary, entry: str) -> list[str]:
    folder, report = shlex.quote(summary.run_dir), RunFolder(Path(summary.run_dir)).report
    extra = f" (and {summary.extra_steps} for healing)" if summary.extra_steps else ""
    best = summary.best
    peak = rate_that_worked(summary, entry)
    raw = {n: summary.metrics[f"{n}/raw"] for n in summary.metrics if f"{n}/raw" in summary.metrics}
    raw = {name: value for name, value in raw.items() if "/" not in name and summary.scoring}
    ranges = "  ".join(
        f"{n} {low:.3g} to {high:.3g}" for n, (low, high) in summary.intervals.items()
    )
    rows = {
        "Metrics": format_metrics(summary.metrics),
        "Raw text": any(raw[name] != summary.metrics[name] for name in raw) and format_metrics(raw),
        "Interval": ranges and f"{ranges}  (95%, by {summary.intervals_by})",
        "At step 0": format_metrics(summary.start),
        "Gain": format_metrics(summary.gain),
        "Best": best and f"step {best['step']}: {format_metrics(best['metrics'])}",
        "Incidents": ", ".join(f"{n} {cause}" for cause, n in summary.incidents.items()),
        "Error": summary.status == "interrupted" and summary.error,
        "Set aside": summary.quarantined and f"{summary.quarantined} (see quarantine.jsonl)",
        "LR": summary.lr_scale != 1 and f"backed off x{summary.lr_scale:.3g}; next time use {peak}",
        "Run folder": summary.run_dir,
        "Curves": f"tensorboard --logdir {folder}",
        "Report": report.exists() and report,
        "Post-mortem": summary.status == "failed" and f"{summary.run_dir}/postmortem/report.md",
        "To go on": summary.status == "interrupted" and how_to_resume(summary.run_dir, entry),
    }
    return [
        f"{summary.status.capitalize()} after {summary.steps} steps{extra}.",
        *(f"  {name:<11} {value}" for name, value in rows.items() if value),
        *(f"  {'Left out':<11} {line}" for line in summary.left_out),
        *(f"  {'Warning':<11} {warning}" for warning in summary.warnings),
    ]
