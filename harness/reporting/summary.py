"""How a run ended: summary.json, and the same in words."""

import shlex
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from harness.state import files
from harness.state.run_folder import FORMAT, RunFolder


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


def headline_metrics(metrics: dict[str, float]) -> dict[str, float]:
    """With `SET/wer` for each of several validation sets, but no family such as `recall/CLASS`.

    Another trainer's metrics may all have a slash, as in `val/loss`.
    """
    shown = (name for name in metrics if name.count("/") < 2 and name.split("/")[-1] in metrics)
    return {name: metrics[name] for name in shown} or metrics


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
    rows = {
        "Metrics": format_metrics(summary.metrics),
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
