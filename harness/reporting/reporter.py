"""Send what happens to the console, to TensorBoard and to the run's logs.

Curves are drawn against `tick`, the count of steps ever committed. It equals the step until the
first rollback and never goes back, because TensorBoard hides the points that a rewind passes:
the very curve that led to the rollback.
"""

import json
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from statistics import fmean
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from harness.engine.step import Engine, Outcome
from harness.healing import quarantine
from harness.healing.ledger import Ledger
from harness.reporting.console import Console
from harness.reporting.summary import format_metrics
from harness.storage import files
from harness.storage.run_folder import RunFolder

HISTORY_STEPS = 200  # The lead-up that a post-mortem shows.


class Reporter:
    def __init__(
        self, folder: RunFolder, engine: Engine, ledger: Ledger, every_steps: int, quiet: bool
    ) -> None:
        self.folder = folder
        self.engine = engine
        self.ledger = ledger
        self.every_steps = every_steps
        self.console = Console(engine.total_steps, quiet)
        self.history: deque[Outcome] = deque(maxlen=HISTORY_STEPS)
        self.tick = 0
        self._window: list[Outcome] = []
        self._window_start = (time.monotonic(), 0)
        self._told = {"incidents": 0, "quarantine": 0}
        self._warned: set[str] = set()
        self._step_s = 1.0

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Open the logs. After a resume they say what the checkpoint says, and go on from there."""
        self.tick = self._last_tick()
        files.write_jsonl(self.folder.incidents, self.ledger.incidents)
        self._write_quarantine()
        self._told["incidents"] = len(self.ledger.incidents)
        self._window_start = (time.monotonic(), self.engine.steps_computed)
        self.board = SummaryWriter(str(self.folder.tensorboard), flush_secs=30)
        with closing(self.board):
            yield

    def step(self, outcome: Outcome) -> None:
        self.tick += 1
        if outcome.num_samples:
            while self.history and self.history[-1].step >= outcome.step:
                self.history.pop()
            self.history.append(outcome)
            self._window.append(outcome)
        done = outcome.step + 1
        if done % self.every_steps == 0 or done == self.engine.total_steps:
            self.flush()

    def flush(self) -> None:
        """Log the means since the last call."""
        window, self._window = self._window, []
        if not window:
            return
        since, computed = self._window_start
        if self.engine.steps_computed > computed:  # Not so for the steps of an adopted trial.
            self._step_s = (time.monotonic() - since) / (self.engine.steps_computed - computed)
        self._window_start = (time.monotonic(), self.engine.steps_computed)
        last = window[-1]
        values = {
            "loss": fmean(o.loss for o in window),
            "lr": last.lr,
            "lr_scale": self.engine.plan.lr_scale(last.step),
            "grad_norm": fmean(o.grad_norm for o in window),
            "clip_rate": fmean(o.clipped for o in window),
            "loss_scale": last.loss_scale,
            "samples_per_s": fmean(o.num_samples for o in window) / self._step_s,
        }
        self._log("train", last.step + 1, values)
        self.board.add_scalar("train/step", last.step + 1, self.tick)
        self.console.progress(last.step + 1, values, self._step_s)

    def validation(self, step: int, metrics: dict[str, float]) -> None:
        self._log("valid", step, metrics)
        self.console.say(f"step {step}: validation  {format_metrics(metrics)}")

    def news(self) -> None:
        """Tell whatever healing has recorded since the last call."""
        incidents = self.ledger.incidents
        for number in range(self._told["incidents"], len(incidents)):
            incident = incidents[number]
            files.append_jsonl(self.folder.incidents, [incident])
            self.console.incident(incident)
            count = sum(i["cause"] == incident["cause"] for i in incidents[: number + 1])
            self.board.add_scalar(f"incidents/{incident['cause']}", count, self.tick)
            self.board.add_text(
                f"incidents/{number + 1:04d}", f"    {incident['message']}", self.tick
            )
        self._told["incidents"] = len(incidents)
        if len(self.engine.plan.quarantine) != self._told["quarantine"]:
            self._write_quarantine()
        for kind in sorted(self.ledger.warnings.keys() - self._warned):
            self._warned.add(kind)
            self.console.say(self.ledger.warnings[kind], "yellow")

    def _log(self, split: str, step: int, values: dict[str, float]) -> None:
        row: dict[str, Any] = {"split": split, "step": step, "tick": self.tick}
        files.append_jsonl(self.folder.metrics, [values | row])
        for name, value in values.items():
            self.board.add_scalar(f"{split}/{name}", value, self.tick)

    def _write_quarantine(self) -> None:
        rows = quarantine.listing(self.engine.plan, self.engine.samples)
        files.write_jsonl(self.folder.quarantine, rows)
        self._told["quarantine"] = len(rows)

    def _last_tick(self) -> int:
        """Where an earlier attempt's log ends, after cutting off a line that a kill tore."""
        with self.folder.metrics.open("a+b") as file:
            file.seek(0)
            whole, _, torn = file.read().rpartition(b"\n")
            file.truncate(file.tell() - len(torn))
        try:
            return int(json.loads(whole.rpartition(b"\n")[2])["tick"])
        except (ValueError, KeyError):
            return self.engine.state.step
