"""How a run went: its curves, and the incidents and trials that are marked on them."""

import math
from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from markupsafe import Markup

from harness.reporting.page import charts
from harness.reporting.page.charts import Line, Mark, Point
from harness.reporting.page.stored import Row, StoredRun
from harness.tasks.metric_names import headline_metrics, known_mode

OF_TRAINING = "loss", "lr", "grad_norm"
# The recipes' own metrics, which are shares.
SHARES = {"wer": "WER", "cer": "CER", "accuracy": "accuracy", "macro_f1": "macro F1", "map": "mAP"}
FIRST_OF_A_CAUSE, MAX_OF_A_CAUSE = 5, 40  # Incidents.
NEARLY_ALL, HALF = 0.9, 0.5
MAX_DISCARDED = 30  # Curves of discarded steps.


class Figure(NamedTuple):
    title: str
    svg: Markup
    legend: dict[str, str]  # By the kind of line.


@dataclass
class Metrics:
    """Names and values, as people write them."""

    is_a_recipe: bool

    def name(self, metric: str) -> str:
        return SHARES.get(metric, metric) if self.is_a_recipe else metric

    def label(self, metric: str) -> Callable[[float], str]:
        is_a_share = self.is_a_recipe and metric.rpartition("/")[2] in SHARES
        return (lambda value: f"{100 * value:.4g}%") if is_a_share else charts.number

    def value(self, metric: str, value: float | None) -> str:
        if value is None or not math.isfinite(value):
            return "not finite"
        label = self.label(metric)
        return label(value) if label is charts.number else f"{value:.1%}"


class Course:
    def __init__(self, run: StoredRun) -> None:
        self.run = run
        self.metrics = Metrics(run.is_a_recipe)
        self._steps = array("q")  # Of the training rows, in their order.
        self._values = {name: array("d") for name in OF_TRAINING}
        self.validations: dict[int, dict[str, float]] = {}  # By step, without discarded ones.
        run.attempt("metrics.jsonl", self._read)
        self.incidents = _chosen(run.incidents, MAX_OF_A_CAUSE)
        self.first_incidents = _chosen(run.incidents, FIRST_OF_A_CAUSE)  # The others are folded.
        self.trials = run.summary.false_alarms[:MAX_OF_A_CAUSE] if run.summary else []

    @property
    def step(self) -> int:
        """How far the run has come."""
        logged = self._steps[-1] if self._steps else 0
        return self.run.summary.steps if self.run.summary else logged

    @property
    def score_name(self) -> str | None:
        """The metric that the run is judged by."""
        names = self._validated
        chosen = self.run.config.get("trainer", {}).get("best_metric")
        if chosen in names and chosen != "loss":
            return chosen
        return min(names, key=lambda n: (not known_mode(n), "loss" in n.lower()), default=None)

    def is_no_better_than_a_guess(self) -> bool:
        """By a recipe's own score. The checks for mistakes cannot tell in a very short run."""
        scores = self.run.summary.metrics if self.run.summary and self.run.is_a_recipe else {}
        if self.score_name in ("wer", "cer"):  # With long words, a useful model may miss most.
            return scores.get(self.score_name, 0) >= NEARLY_ALL and scores.get("cer", 1) > HALF
        classes = sum(name.startswith("recall/") for name in scores)
        return classes > 1 and scores.get("accuracy", 1) * NEARLY_ALL <= 1 / classes

    def figures(self) -> list[Figure]:
        marks, score = self._marks(), self.score_name
        last = max([self.step, *self._steps, *(mark.end or mark.x for mark in marks)])
        loss = next((name for name in self._validated if "loss" in name.lower()), None)
        figures = []

        def draw(title: str, lines: list[Line], metric: str = "", **legend: str) -> None:
            if svg := charts.curves(lines, marks, int(last), self.metrics.label(metric)):
                figures.append(Figure(title, svg, legend))

        if loss:
            both = [*self._training("loss"), self._validation(loss)]
            draw("Loss", both, main="training", second="validation")
        else:
            draw("Loss", self._training("loss"))
        if score and score != loss:
            draw(f"Validation {self.metrics.name(score)}", [self._validation(score)], score)
        draw("Learning rate", self._training("lr"))
        draw("Gradient norm", self._training("grad_norm"))
        return figures

    @property
    def _validated(self) -> list[str]:
        """The metrics of the last validation."""
        return list(next(reversed(self.validations.values()), {}))

    def _read(self) -> None:
        for row in self.run.rows_of(self.run.folder.metrics, {"split", "step"}):
            step = row["step"]
            if row["split"] != "train":
                own = {k: v for k, v in row.items() if k not in ("split", "step", "tick")}
                # A recipe has a metric for each class, and a private page must not name those.
                is_brief = self.run.is_a_recipe or not self.run.shows_samples
                own = headline_metrics(own) if is_brief else own
                self.validations.setdefault(step, {}).update(own)
                continue
            values = [_as_float(row.get(name)) for name in OF_TRAINING]
            self._steps.append(step)
            for column, value in zip(self._values.values(), values, strict=True):
                column.append(value)
            while self.validations and next(reversed(self.validations)) >= step:
                self.validations.popitem()

    def _training(self, name: str) -> list[Line]:
        """The curve of the steps that were kept, and a line for each stretch that was rolled back.

        A logged step was discarded if a later row has the same or an earlier step number.
        """
        kept: list[Point] = []
        branches: list[list[Point]] = []
        branch: list[Point] = []  # The one that is being followed back.
        for point in zip(reversed(self._steps), reversed(self._values[name]), strict=True):
            if not kept or point[0] < kept[-1][0]:
                kept.append(point)
                # Join the discarded branch to the point at which it left the kept curve.
                branch.append(point)
                branch = []
            elif branch and point[0] < branch[-1][0]:
                branch.append(point)
            else:
                branch = [point]
                branches.append(branch)
        discarded = [Line(each[::-1], "discarded") for each in branches[:MAX_DISCARDED]]
        return [*discarded, Line(kept[::-1])]

    def _validation(self, name: str) -> Line:
        points = [(step, _as_float(own.get(name))) for step, own in self.validations.items()]
        return Line(points, "second")

    def _marks(self) -> list[Mark]:
        marks = []
        for number, incident in enumerate(self.run.incidents, 1):
            step, evidence = incident["step"], incident["evidence"]
            link = f"#incident-{number}" if number in self.incidents else "#incidents"
            marks.append(Mark(step, "incident", f"step {step}: {incident['cause']}", link))
            if (start := evidence.get("rolled_back_to")) is not None:
                marks.append(Mark(start, "band", f"steps {start} to {step} discarded", link, step))
        for number, trial in enumerate(self.trials, 1):
            title = f"step {trial['step']}: a trial that changed nothing"
            marks.append(Mark(trial["step"], "trial", title, f"#trial-{number}"))
        return marks


def _chosen(incidents: list[Row], most: int) -> dict[int, Row]:
    """The first `most` incidents of each cause, keyed by their number in the run.

    The limit applies to each cause, so that a common cause cannot crowd out a rare one.
    """
    counts: Counter[str] = Counter()
    chosen = {}
    for number, incident in enumerate(incidents, 1):
        counts[cause := str(incident["cause"])] += 1
        if counts[cause] <= most:
            chosen[number] = incident
    return chosen


def _as_float(value: float | None) -> float:
    return math.nan if value is None else float(value)
