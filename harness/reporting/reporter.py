"""Send what happens to the console, TensorBoard, the run's logs and the user's callback."""

import copy
import json
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from statistics import fmean
from typing import Any

from harness.checks.finding import Finding
from harness.config import Settings
from harness.errors import describe
from harness.healing import events
from harness.reporting.board import Board
from harness.reporting.console import Console
from harness.reporting.handover import Handover
from harness.reporting.page.run_page import add_warnings
from harness.reporting.record import Attempt
from harness.reporting.summary import Summary, closing_lines, format_metrics, write_summary
from harness.state import files
from harness.state.run_folder import RunFolder, RunInfo
from harness.state.schemas import Incident
from harness.step.result import StepResult

HISTORY_STEPS = 200  # The lead-up that a post-mortem shows.
EXAMPLES_EVERY_S = 120  # Pictures and audio are slow to make, and large.

Callback = Callable[[str, dict[str, Any]], object]


class Reporter:
    """Of several ranks, only the main one's says anything."""

    def __init__(
        self,
        folder: RunFolder,
        settings: Settings,
        console: Console,
        layers: Sequence[str],
        callback: Callback | None,
        is_main: bool,
    ) -> None:
        self.folder = folder
        self.every_steps = settings.trainer.log_every_steps
        self.console = console
        self.layers = layers  # Whose gradients and updates are charted.
        self.callback = callback
        self.is_main = is_main
        self.board = Board(settings.trainer.best_metric)
        self.handover = Handover(folder, settings)
        self._summary: Summary | None = None
        self._is_behind: set[str] = set()  # The trackers of which the console has said so.
        self.history: deque[StepResult] = deque(maxlen=HISTORY_STEPS)
        self._warnings: dict[str, str] = {}
        self.tick = 0  # The count of steps ever committed; see board.py.
        self.last_loss: float | None = None  # As the log has it.
        self._window: list[StepResult] = []
        self._computed = 0  # The healer's count of computed steps, as last heard.
        self._window_start = (time.monotonic(), 0)
        self._incidents: Counter[str] = Counter()  # By cause.
        self._charted = 0  # Incidents that an earlier window has counted.
        self._step_s = 1.0
        self._shown_at = time.monotonic()

    @contextmanager
    def writing(
        self,
        info: RunInfo,
        attempt: Callable[[], Attempt],
        earlier: list[events.Event],
        steps_computed: int,
    ) -> Iterator[None]:
        """Open the logs. They begin with the `earlier` events, which a checkpoint has kept."""
        if not self.is_main:
            yield
            return
        incidents = [e.incident for e in earlier if isinstance(e, events.IncidentRecorded)]
        self._incidents.update(each["cause"] for each in incidents)
        self._charted = self._incidents.total()
        self.board.parameters = dict(info.parameters)
        with self._or_warn("record.json"):
            self.handover.attempt = attempt()
        with self.board.running():
            self.open_logs(earlier)
            try:
                with self._or_warn("A tracker"):
                    self.handover.start_trackers(info.config, incidents)
                self._window_start = time.monotonic(), steps_computed
                yield
            finally:
                self._close_trackers()

    def open_logs(self, earlier: list[events.Event]) -> None:
        """Also in the middle of a run, when its folder is a new one."""
        incidents = [e.incident for e in earlier if isinstance(e, events.IncidentRecorded)]
        rows = [row for e in earlier if isinstance(e, events.Quarantined) for row in e.rows]
        with self._or_warn("metrics.jsonl"):
            if damaged := self._cut_metrics():
                self.warn("damage", f"metrics.jsonl had {damaged} damaged line(s), now dropped.")
        with self._or_warn("incidents.jsonl"):
            files.write_jsonl(self.folder.incidents, incidents)
        with self._or_warn("quarantine.jsonl"):
            files.write_jsonl(self.folder.quarantine, rows)
        self.board.open(self.folder.tensorboard, self.tick)
        with self._or_warn("record.json"):
            self.handover.write_record()
        self._write_page()

    def look_around(self) -> None:
        """Rewrite the page if it is due, and warn of trackers that have fallen behind.

        This may be slow, so the loop calls it only when a snapshot is due.
        """
        if self.is_main and self.handover.page_is_due():
            self._write_page()
        for name, why in self.handover.trouble().items():
            if name not in self._is_behind:
                self._is_behind.add(name)
                self.console.say(f"{name} is behind, and will be tried again: {why}", "yellow")

    def warn(self, kind: str, text: str) -> None:
        """Once for each kind: on the console, and in the summary."""
        if kind not in self._warnings:
            self._warnings[kind] = text
            self.console.say(text, "yellow")

    def warnings(self) -> list[str]:
        """About what could not be reported."""
        failures = {"The console": self.console.stream.failure, "TensorBoard": self.board.failure}
        lacking = (
            f"{what} lacks some of this run: {describe(e)}" for what, e in failures.items() if e
        )
        return [*self._warnings.values(), *lacking]

    def observe(self, event: events.Event) -> None:
        match event:
            case events.Committed(result, steps_computed):
                self._computed = steps_computed
                self._step(result)
            case events.RolledBack():
                self.flush()
            case events.IncidentRecorded(incident) if self.is_main:
                self._incident(incident)
            case events.Quarantined(rows, _, is_whole) if self.is_main:
                write = files.write_jsonl if is_whole else files.append_jsonl
                with self._or_warn("quarantine.jsonl"):
                    write(self.folder.quarantine, rows)
            case events.Warned(text):
                self.console.say(text, "yellow")

    def findings(self, found: list[Finding]) -> None:
        for each in found:
            label, style = ("Warning", "yellow") if each.is_mistake else ("Note", None)
            self.console.say(f"{label}: {each}", style)

    def flush(self) -> None:
        """Log the means since the last call."""
        window, self._window = self._window, []
        if losses := [result.loss for result in window if result.has_loss]:
            self.last_loss = fmean(losses)
        if not (window and self.is_main):
            return
        since, computed = self._window_start
        if self._computed > computed:  # An adopted trial's steps all arrive at once.
            self._step_s = (time.monotonic() - since) / (self._computed - computed)
        self._window_start = (time.monotonic(), self._computed)
        last, incidents = window[-1], self._incidents.total()
        values = {
            **({"loss": fmean(losses)} if losses else {}),
            **{f"loss/{t}": fmean(o.terms[t] for o in window if t in o.terms) for t in last.terms},
            "lr": last.lr,
            "lr_scale": last.lr_scale,
            "grad_norm": fmean(o.grad_norm for o in window),
            **(
                {}
                if last.clipped is None
                else {"clip_rate": fmean(bool(o.clipped) for o in window)}
            ),
            **({} if last.loss_scale is None else {"loss_scale": last.loss_scale}),
            "samples_per_s": fmean(o.num_samples for o in window) / self._step_s,
        }
        self._log("train", last.step + 1, values)
        marks = {"step": last.step + 1, "incidents": incidents - self._charted}
        self.board.scalars("train", marks, self.tick)
        self._charted = incidents
        self.console.progress(last.step + 1, values, self._step_s)

    def curves(self, sections: Mapping[str, Mapping[str, float]]) -> None:
        """For TensorBoard alone, since they differ from run to run."""
        if self.is_main:
            tags = {f"{s}/{name}": v for s, own in sections.items() for name, v in own.items()}
            self.board.add(tags, self.tick)

    def validation(
        self, step: int, metrics: dict[str, float], show: Callable[[Any, int], None], last: bool
    ) -> None:
        """`show` adds examples to a TensorBoard writer, at a tick."""
        if not self.is_main:
            return
        self._log("valid", step, metrics)
        self.console.say(f"step {step}: validation  {format_metrics(metrics)}")
        if last or time.monotonic() - self._shown_at >= EXAMPLES_EVERY_S:
            with self.board.guarded() as writer:
                show(writer, self.tick)
            self._shown_at = time.monotonic()
        self._window_start = (time.monotonic(), self._computed)

    def trainers_validation(self, step: int, metrics: dict[str, float]) -> None:
        """Another trainer shows its results itself."""
        self.flush()
        if self.is_main:
            self._log("valid", step, metrics)

    def end(self, summary: Summary, entry: str) -> None:
        if self.is_main:
            self.flush()
            self.board.end(summary, self.tick)
            self._call("end", asdict(summary))
            with self._or_warn("summary.json"):
                write_summary(self.folder, summary)
            self._summary = summary
            self._write_page()
            self.handover.end(summary)
            self.console.say("\n".join(closing_lines(summary, entry)))

    def _write_page(self) -> None:
        with self._or_warn("report.html"):
            self.handover.write_page()

    def _close_trackers(self) -> None:
        """Wait for the trackers, and add a warning to the summary for each that missed something.

        The trackers upload the page, so their failures are known only after it has been written.
        The summary and the page are then written again.
        """
        warnings = self.handover.close_trackers()
        for text in warnings:
            self.console.say(text, "yellow")
        if warnings and self._summary:
            with self._or_warn("summary.json"):
                add_warnings(self.folder, self._summary, warnings)

    def _step(self, result: StepResult) -> None:
        self.tick += 1
        if result.num_samples:
            while self.history and self.history[-1].step >= result.step:
                self.history.pop()
            self.history.append(result)
            self._window.append(result)
        if self.is_main and (sizes := result.readings.get("layers")):
            self.board.layers(self.layers, sizes, self.tick)
        if (result.step + 1) % self.every_steps == 0:
            self.flush()

    def _incident(self, incident: Incident) -> None:
        with self._or_warn("incidents.jsonl"):
            files.append_jsonl(self.folder.incidents, [incident])
        self._incidents[incident["cause"]] += 1
        self.console.incident(incident)
        count = self._incidents[incident["cause"]]
        self.board.incident(self._incidents.total(), incident, count, self.tick)
        self.handover.incident(incident, self._incidents.total(), count, self.tick)
        self._call("incident", incident)

    def _log(self, split: str, step: int, values: dict[str, float]) -> None:
        row = values | {"split": split, "step": step, "tick": self.tick}
        with self._or_warn("metrics.jsonl"):
            files.append_jsonl(self.folder.metrics, [row])
        self.board.scalars(split, values, self.tick)
        self.handover.values(split, step, self.tick, values)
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
            self.warn(what, f"{what} missed an entry: {describe(error)}")

    def _cut_metrics(self) -> int:
        """Drop what an earlier attempt logged after its checkpoint, and the line that it tore.

        Returns how many other lines were damaged.
        """
        damaged = 0
        with self.folder.metrics.open("a+b") as old, files.replacing(self.folder.metrics) as new:
            old.seek(0)
            for line in filter(lambda line: line.endswith(b"\n"), old):
                try:
                    if json.loads(line)["tick"] <= self.tick:
                        new.write(line)
                except (ValueError, LookupError, TypeError):
                    damaged += 1
        return damaged
