"""A progress bar on a terminal, and plain lines anywhere else."""

import logging
import math
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console as RichConsole
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from harness.process.output import Forgiving, forgiving, printable
from harness.state.schemas import Incident

PLAIN_LINE_EVERY_S = 15
SHOWN_IN_FULL = 5  # Incidents of one cause. After that, only their count at each doubling.


class Console(logging.Handler):
    uses_stderr = False  # Set for a whole process, if standard output belongs to a script.

    def __init__(self, total_steps: int, quiet: bool) -> None:
        super().__init__(logging.INFO)
        # No markup: file names and transcripts may hold brackets.
        self.out = RichConsole(markup=False, emoji=False, highlight=False, quiet=quiet)
        text = TextColumn("{task.description}", markup=False)
        self.bar = Progress(
            BarColumn(16), MofNCompleteColumn(), text, console=self.out, transient=True
        )
        self.task = self.bar.add_task("", total=total_steps)
        self.total_steps = total_steps
        self.stream = Forgiving(None)  # Standard output, once it is live.
        self.seen: Counter[str] = Counter()
        self.last_line = 0.0

    @contextmanager
    def live(self) -> Iterator[None]:
        """Show the bar, and the package's log above it."""
        logger = logging.getLogger("harness")
        level = logger.level
        logger.addHandler(self)
        logger.setLevel(logging.INFO)
        self.out.file = self.stream = forgiving(sys.stderr if self.uses_stderr else sys.stdout)
        try:
            with self.bar if self.out.is_terminal and self.total_steps else nullcontext():
                yield
        finally:
            logger.removeHandler(self)
            logger.setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        self.say(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else None)

    def say(self, text: str, style: str | None = None) -> None:
        encoded = printable(text).encode(self.out.encoding, "backslashreplace")
        self.out.print(encoded.decode(self.out.encoding), style=style, soft_wrap=True)

    def progress(self, step: int, values: dict[str, float], step_s: float) -> None:
        if not self.total_steps:  # The user's own loop shows its own progress.
            return
        left = timedelta(seconds=round((self.total_steps - step) * step_s))
        rate = values["samples_per_s"]
        text = (
            f"loss {values.get('loss', math.nan):.4g}  lr {values['lr']:.2e}  "
            f"{rate:.{int(rate < 10)}f} samples/s  {left} left"
        )
        if self.out.is_terminal:
            self.bar.update(self.task, completed=step, description=text)
        elif time.monotonic() - self.last_line >= PLAIN_LINE_EVERY_S:
            self.last_line = time.monotonic()
            self.say(f"step {step}/{self.total_steps}  {text}")

    def incident(self, incident: Incident) -> None:
        cause, evidence = incident["cause"], incident["evidence"]
        self.seen[cause] += 1
        count = self.seen[cause]
        if cause == "unhealable":
            return  # The post-mortem's verdict is printed instead.
        if count <= SHOWN_IN_FULL or "rolled_back_to" in evidence:
            self.say(incident["message"], "yellow")
            if found := evidence.get("operation"):
                place = f"{found['file']}:{found['line']}"
                self.say(f"  First seen in {found['operation']} at {place}. {found['cause']}")
        elif count & (count - 1) == 0:
            step = incident["step"]
            self.say(
                f"step {step}: {count} {cause} incidents so far; see incidents.jsonl.", "yellow"
            )
