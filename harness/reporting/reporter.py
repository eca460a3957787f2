"""Send what happens to the console, TensorBoard, the run's logs and the user's callback."""

import copy
import itertools
import json
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict
from statistics import fmean
from typing import Any

from harness.config import TrainerConfig
from harness.data.samples import Samples
from harness.engine.outcome import Outcome
from harness.engine.step import Engine
from harness.errors import describe
from harness.healing import quarantine
from harness.healing.ledger import Ledger
from harness.recipe import Row
from harness.reporting.board import Board
from harness.reporting.console import Console
from harness.reporting.summary import Summary, closing_lines, format_metrics
from harness.storage import files
from harness.storage.run_folder import RunFolder

HISTORY_STEPS = 200  # The lead-up that a post-mortem shows.
EXAMPLES_EVERY_S = 120  # Pictures and audio are slow to make, and large.

Callback = Callable[[str, dict[str, Any]], object]


class Reporter:
    """Of several processes, only the leader's says anything."""

    def __init__(
        self,
        folder: RunFolder,
        engine: Engine,
        ledger: Ledger,
        config: TrainerConfig,
        quiet: bool,
        callback: Callback | None,
    ) -> None:
        self.folder = folder
        self.engine = engine
        self.ledger = ledger
        self.every_steps = config.log_every_steps
        self.callback = callback
        self.speaks = engine.team.leads
        self.console = Console(engine.total_steps, quiet or not self.speaks)
        self.board = Board(folder.tensorboard, config.best_metric)
        self.history: deque[Outcome] = deque(maxlen=HISTORY_STEPS)
        self.tick = 0  # The count of steps ever committed; see board.py.
        self._window: list[Outcome] = []
        self._window_start = (time.monotonic(), 0)
        self._told: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._step_s = 1.0
        self._shown_at = time.monotonic()

    @contextmanager
    def writing(self, parameters: Mapping[str, Any]) -> Iterator[None]:
        """Open the logs. After a resume they say what the checkpoint says, and go on from there."""
        if not self.speaks:
            yield
            return
        self._cut_metrics()
        files.write_jsonl(self.folder.incidents, self.ledger.incidents)
        self._write_quarantine()
        self._told["incidents"] = self._told["marked"] = len(self.ledger.incidents)
        self._window_start = (time.monotonic(), self.engine.steps_computed)
        self.board.open(self.tick, parameters)
        with closing(self.board):
            yield

    def step(self, outcome: Outcome) -> None:
        self.tick += 1
        if outcome.num_samples:
            while self.history and self.history[-1].step >= outcome.step:
                self.history.pop()
            self.history.append(outcome)
            self._window.append(outcome)
        if self.speaks and (sizes := outcome.readings.get("layers")):
            self.board.layers(self.engine.gauges.layers, sizes, self.tick)
        if (outcome.step + 1) % self.every_steps == 0:
            self.flush()

    def flush(self) -> None:
        """Log the means since the last call."""
        window, self._window = self._window, []
        if not (window and self.speaks):
            return
        since, computed = self._window_start
        if self.engine.steps_computed > computed:  # Not so for the steps of an adopted trial.
            self._step_s = (time.monotonic() - since) / (self.engine.steps_computed - computed)
        self._window_start = (time.monotonic(), self.engine.steps_computed)
        last, incidents = window[-1], len(self.ledger.incidents)
        values = {
            "loss": fmean(o.loss for o in window),
            **{f"loss/{t}": fmean(o.terms[t] for o in window if t in o.terms) for t in last.terms},
            "lr": last.lr,
            "lr_scale": last.lr_scale,
            "grad_norm": fmean(o.grad_norm for o in window),
            "clip_rate": fmean(o.clipped for o in window),
            "loss_scale": last.loss_scale,
            "samples_per_s": fmean(o.num_samples for o in window) / self._step_s,
        }
        self._log("train", last.step + 1, values)
        marks = {"step": last.step + 1, "incidents": incidents - self._told["marked"]}
        self.board.scalars("train", marks, self.tick)
        self._told["marked"] = incidents
        self.console.progress(last.step + 1, values, self._step_s)

    def validation(
        self, metrics: dict[str, float], samples: Samples | None, rows: list[Row], last: bool
    ) -> None:
        if not self.speaks:
            return
        step = self.engine.state.step
        self._log("valid", step, metrics)
        self.console.say(f"step {step}: validation  {format_metrics(metrics)}")
        if last or time.monotonic() - self._shown_at >= EXAMPLES_EVERY_S:
            with self.board.guarded() as writer:
                self.engine.task.show(writer, self.tick, samples, rows)
            self._shown_at = time.monotonic()
        self._window_start = (time.monotonic(), self.engine.steps_computed)

    def news(self) -> None:
        """Tell whatever healing has recorded since the last call."""
        if not self.speaks:
            return
        incidents = self.ledger.incidents
        for number in range(self._told["incidents"], len(incidents)):
            incident = incidents[number]
            with self._or_warn("incidents.jsonl"):
                files.append_jsonl(self.folder.incidents, [incident])
            self.console.incident(incident)
            count = sum(i["cause"] == incident["cause"] for i in incidents[: number + 1])
            self.board.incident(number + 1, incident, count, self.tick)
            self._call("incident", incident)
        self._told["incidents"] = len(incidents)
        if len(self.engine.plan.quarantine) != self._told["quarantine"]:
            with self._or_warn("quarantine.jsonl"):
                self._write_quarantine()
        for kind in sorted(self.ledger.warnings.keys() - self._warned):
            self._warned.add(kind)
            self.console.say(self.ledger.warnings[kind], "yellow")

    def end(self, summary: Summary, from_hydra: bool) -> None:
        if self.speaks:
            self.flush()
            self.news()
            self.board.end(summary, self.tick)
            self._call("end", asdict(summary))
            self.console.say("\n".join(closing_lines(summary, from_hydra)))

    def _log(self, split: str, step: int, values: dict[str, float]) -> None:
        row = values | {"split": split, "step": step, "tick": self.tick}
        with self._or_warn("metrics.jsonl"):
            files.append_jsonl(self.folder.metrics, [row])
        self.board.scalars(split, values, self.tick)
        self._call(split, row)

    def _call(self, event: str, record: Mapping[str, Any]) -> None:
        if self.callback:
            with self._or_warn("The callback"):
                self.callback(event, copy.deepcopy(dict(record)))

    @contextmanager
    def _or_warn(self, what: str) -> Iterator[None]:
        """A full disk or a tracker that is down is no reason to stop training."""
        try:
            yield
        except Exception as error:
            self.ledger.warnings.setdefault(what, f"{what} missed an entry: {describe(error)}")

    def _write_quarantine(self) -> None:
        rows = quarantine.listing(self.engine.plan, self.engine.samples)
        self._told["quarantine"] = len(rows)
        files.write_jsonl(self.folder.quarantine, rows)

    def _cut_metrics(self) -> None:
        """Drop what an earlier attempt logged after its checkpoint, and any line that it tore."""

        def tick(line: bytes) -> float:
            try:
                return json.loads(line)["tick"] if line.endswith(b"\n") else math.inf
            except (ValueError, LookupError, TypeError):
                return math.inf

        with self.folder.metrics.open("a+b") as file:
            file.seek(0)
            kept = itertools.takewhile(lambda line: tick(line) <= self.tick, file)
            file.truncate(sum(map(len, kept)))
