"""`harness evaluate`: score a trained model, sample by sample, and compare it with another."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from harness.cli.build import by_validation_set
from harness.cli.compose import scoring_overrides, with_overrides
from harness.cli.trained import Trained, make_folder, unused
from harness.config import DataConfig
from harness.data.names import by_set, under_set_names
from harness.data.samples import Samples
from harness.errors import InputError
from harness.process.output import aligned, say
from harness.state import files
from harness.state.run_folder import FORMAT
from harness.step.scoring import Scorer
from harness.tasks.intervals import LEVEL, Difference, Spread
from harness.tasks.metric_names import known_mode, minimises
from harness.tasks.recipe import Row, Task

MAX_LISTED = 10
MAX_GROUPS = 20  # On the console.


@dataclass
class Scores:
    """Of one model on one set."""

    rows: list[Row]
    metrics: dict[str, float]
    spread: Spread

    @classmethod
    def of(cls, samples: Samples, scorer: Scorer) -> "Scores":
        rows, metrics = scorer.score(samples), scorer.task.metrics
        named = [
            row
            | {"id": samples.id(index), "label": samples.label(index)}
            | ({"group": group} if (group := samples.group(index)) else {})
            for index, row in enumerate(rows)
        ]
        return cls(named, metrics(rows), Spread.of(rows, metrics, samples))


def evaluate(
    run: Path,
    overrides: list[str],
    against: Path | None,
    best: bool,
    output: Path | None,
    device: str,
    trust: bool,
    tune: bool,
    **search_flags: Any,
) -> int:
    if tune and not search_flags["lm"]:
        raise InputError("--tune chooses the weights of a language model. Give --lm too.")
    if tune and against:
        raise InputError("--tune would flatter one model. Tune first, and give the weights.")
    scoring, overrides = scoring_overrides(overrides)
    trained = Trained.load(run, best, trust, scoring)
    if scoring and not trained.task.rules():
        raise InputError(f"The recipe of {run} has no recipe.scoring. Leave those settings out.")
    search = trained.decode_with(search_flags)
    data = with_overrides(trained.config["data"], overrides)
    if not (trained.home or data.valid or data.train):
        raise InputError(f"{run} has no validation data of its own. Give some to score it on.")
    folders = ((trained.home or Path("runs")) / "evaluations" / str(n) for n in itertools.count(1))
    output = unused(output or next(folder for folder in folders if not folder.exists()))
    other = Trained.load(against, best, trust, trained.task.rules()) if against else None
    sets, scorer = _read(trained, data), trained.scorer(data, device)
    if tune:
        search = trained.transcriber("--tune").tune(next(iter(sets.values())), scorer)
        say(
            f"Best here: --lm-weight {search.lm_weight:g} --word-bonus {search.word_bonus:g}. "
            f"They were chosen on {next(iter(sets)) if len(sets) > 1 else 'this data'}, "
            "so its figures flatter."
        )
    scores = {name: Scores.of(samples, scorer) for name, samples in sets.items()}
    about = {
        "format": FORMAT,
        "model": str(run),
        "step": trained.step,
        "data": data.valid,
        "metrics": by_set({name: own.metrics for name, own in scores.items()}),
        "intervals": by_set({name: own.spread.intervals() for name, own in scores.items()}),
        "intervals_by": next(iter(scores.values())).spread.units,
        "scoring": trained.task.rules(),
    }
    if search:
        about["search"] = asdict(search) | {"lm": search.lm and str(search.lm), "tuned": tune}
    if other:
        other.decode_with(search_flags)
        differences = _compare(scores, trained.task, other, data, device)
        plain = {name: own._asdict() for name, own in by_set(differences).items()}
        about["against"] = {"model": str(against), "step": other.step, "differences": plain}

    make_folder(output)
    rows = [
        ({"set": name} if len(sets) > 1 else {}) | row
        for name, own in scores.items()
        for row in own.rows
    ]
    _write_rows(output / "samples.csv", rows, ["id", "label"], ["problem"])
    files.write_text(output / "metrics.json", files.to_json(about, indent=2))

    weights = "" if trained.step is None else f", with the weights of step {trained.step}"
    say(f"{len(rows):,} samples{weights}:")
    _say_scores(scores, trained.task)
    _report_groups(scores, trained.task, output / "groups.csv")
    problems = [f"{row['id']}: {row['problem']}" for row in rows if "problem" in row]
    if problems:
        heading = f"{len(problems)} could not be scored, and count as errors:"
        say("\n  ".join([heading, *problems[:MAX_LISTED]]))
    for line in trained.task.write_analysis(output, rows):
        say(line)
    if other:
        say(f"Less the scores of {against}, by a paired test:")
        _say_lines({n: _describe(n, own) for n, own in under_set_names(differences).items()})
    say(f"Each sample's result: {output / 'samples.csv'}")
    return 0


def _read(trained: Trained, data: DataConfig) -> dict[str, Samples]:
    each = by_validation_set(data).items()
    sets = {name: trained.recipe.read_test(own, trained.labels) for name, own in each}
    for samples in sets.values():
        trained.task.prepare(samples)
    return sets


def _compare(
    scores: dict[str, Scores], task: Task, other: Trained, data: DataConfig, device: str
) -> dict[str, dict[str, Difference]]:
    differences = {}
    has_the_same_outputs = task.outputs() == other.task.outputs()
    for name, samples in _read(other, data).items():
        own, others = scores[name].spread, Scores.of(samples, other.scorer(data, device)).spread
        each = {metric: own.minus(others, metric) for metric in own.values}
        if not has_the_same_outputs:  # Then their losses measure different things.
            each.pop("loss", None)
        differences[name] = {metric: found for metric, found in each.items() if found}
        if not differences[name]:
            raise InputError("The two models have no score in common on this data. Check both.")
    return differences


def _describe(metric: str, difference: Difference) -> str:
    value, low, high, p = difference
    verdict = "they cannot be told apart"
    if p <= 1 - LEVEL:
        is_better = (value < 0) == minimises(metric)
        verdict = ("better" if is_better else "worse") if known_mode(metric) else "they differ"
    return f"{value:+.4g}  ({low:+.3g} to {high:+.3g}, p = {p:.2g}): {verdict}"


def _say_scores(scores: dict[str, Scores], task: Task) -> None:
    lines: dict[str, dict[str, str]] = {}
    for name, own in scores.items():
        lines[name] = {metric: f"{value:.4g}" for metric, value in own.metrics.items()}
        for metric, (low, high) in own.spread.intervals().items():
            lines[name][metric] += f"  (95%: {low:.3g} to {high:.3g}, by {own.spread.units})"
    # Print every metric under its set's name. A bare `wer` would look like the total of all sets.
    _say_lines(under_set_names(lines))
    if rules := task.rules():
        said = ", ".join(f"{key}={value}" for key, value in rules.items())
        say(f"By recipe.scoring: {said}. The raw scores are on the text as written.")


def _say_lines(lines: dict[str, str]) -> None:
    for name, text in lines.items():
        say(f"  {name:<{max(map(len, lines))}}  {text}")


def _report_groups(scores: dict[str, Scores], task: Task, path: Path) -> None:
    """The worst come first, by the first metric."""
    table: list[Row] = []
    for name, own in scores.items():
        groups = defaultdict(list)
        for row in own.rows:
            if "group" in row:
                groups[row["group"]].append(row)
        if not (metrics := list(own.spread.values)):
            continue
        found = {group: task.metrics(rows) for group, rows in groups.items()}
        order = {group: each.get(metrics[0], math.nan) for group, each in found.items()}
        for group in sorted(order, key=order.__getitem__, reverse=minimises(metrics[0])):
            about: Row = {"set": name} if len(scores) > 1 else {}
            about |= {"group": group, "samples": len(groups[group])}
            table.append(about | {metric: found[group].get(metric) for metric in metrics})
    if table:
        _write_rows(path, table)
        for line in aligned([list(table[0]), *(row.values() for row in table[:MAX_GROUPS])]):
            say(line)
        say(f"Each group's result: {path}")


def _write_rows(
    path: Path, rows: list[Row], first: Sequence[str] = (), last: Sequence[str] = ()
) -> None:
    plain = (key for row in rows for key, v in row.items() if isinstance(v, int | float | str))
    columns = [*dict.fromkeys([*first, *(key for key in plain if key not in last)]), *last]
    files.write_csv(path, columns, ([*map(row.get, columns)] for row in rows))
