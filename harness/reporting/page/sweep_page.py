"""A sweep's page: its table, and the score against each swept setting."""

import math
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import quote

from harness.data.numbers import to_number
from harness.process.secrets import without_secrets
from harness.reporting.page import charts
from harness.reporting.page.course import Figure, Metrics
from harness.reporting.page.rendering import render
from harness.reporting.page.stored import StoredRun
from harness.reporting.results import AS_GOOD, Result, columns_of, varied_settings
from harness.state import files
from harness.state.run_folder import RunFolder
from harness.tasks.metric_names import minimises

MAX_JOBS = 2000


def write_sweep_page(path: Path, results: list[Result], shows_samples: bool = True) -> None:
    runs = [StoredRun(path / result.name, shows_samples) for result in results]
    trainer: Any = next((run.config["trainer"] for run in runs if "trainer" in run.config), {})
    metrics = Metrics(all(run.is_a_recipe for run in runs if run.config))
    settings, names = columns_of(results)
    varied = varied_settings(results)
    name = trainer.get("best_metric") if trainer.get("best_metric") in names else None
    name = name or next(iter(names), "")
    sign = 1 if minimises(name, trainer.get("best_mode", "auto")) else -1
    jobs = [_job(result, run, name) for result, run in zip(results, runs, strict=True)]
    scored = sorted(
        (job for job in jobs if job["score"] is not None), key=lambda j: sign * j["score"]
    )
    figures = [
        Figure(
            key, charts.scatter(_pairs(scored, key), scored[0]["score"], metrics.label(name)), {}
        )
        for key in (varied if scored else ())
    ]
    page = render(
        "sweep.html",
        name=RunFolder(path).path.name,
        jobs=[*scored, *(job for job in jobs if job["score"] is None)],
        most=MAX_JOBS,
        best=scored[0] if scored else None,
        statuses=Counter(result.status for result in results),
        as_good=[result.name for result in results if result.standing == AS_GOOD],
        varied=varied,
        common={key: jobs[0]["settings"].get(key) for key in settings if key not in varied},
        metrics=metrics,
        names=names,
        score_name=name,
        figures=figures,
    )
    files.write_text(RunFolder(path).report, page)


def _job(result: Result, run: StoredRun, score_name: str) -> dict[str, Any]:
    """Its error and its warnings may name samples."""
    summary = result.summary
    return {
        "name": result.name,
        "link": run.folder.report.exists()
        and f"{quote(result.name, errors='replace')}/report.html",
        "settings": without_secrets(result.job.settings),
        "status": result.status,
        "standing": result.standing,
        "summary": summary,
        "score": summary.get("metrics", {}).get(score_name),
        "error": result.error if run.shows_samples or not run.folder.is_used() else "",
        "warnings": len(summary.get("warnings", ())),
    }


def _pairs(jobs: list[dict[str, Any]], key: str) -> list[tuple[Any, float]]:
    pairs = sorted((job["settings"].get(key, "default"), job["score"]) for job in jobs)
    numbers = [to_number(text, ".") for text, _ in pairs]
    if any(value is None or not math.isfinite(value) for value in numbers):
        return list(pairs)
    return [(value, score) for value, (_, score) in zip(numbers, pairs, strict=True)]
