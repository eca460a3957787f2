"""One script from start to end: which of its steps are protected, and when each run ends."""

import itertools
import logging
import os
import re
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.devices.limits import collect_if_tight
from harness.errors import RAISED, InputError, TrainingFailed, describe, is_a_signal
from harness.loops.scripts import entry
from harness.loops.scripts.entry import Variables
from harness.loops.scripts.rewriting import Site
from harness.loops.stored_step import StoredStep
from harness.process.code_owners import owner_of
from harness.process.output import printable
from harness.state import schemas
from harness.state.run_folder import RunFolder

if TYPE_CHECKING:
    from harness.loops.scripts.step import ScriptStep
    from harness.loops.scripts.watching import Watch

MAX_RECORDS = 100
# A loop that keeps starting anew after a few steps is not training. It is more likely an
# adversarial attack or a search, and is no longer protected after MAX_SHORT_RUNS such runs.
SHORT_STEPS = 20
MAX_SHORT_RUNS = 3
MAX_REFUSALS = 2  # Lazy layers are refused only until the first forward pass has made them.
SEARCHES = re.compile("find|search|sweep|objective|range_test")  # In the name of a function.
OURSELVES = str(Path(__file__).parent), str(Path(__file__).parents[2] / "cli")


def tell(text: str) -> None:
    """Standard output is the script's."""
    print(f"harness: {printable(text)}", file=sys.stderr)


def is_under_the_harness() -> bool:
    """Whether the running code was called by `fit`, `protect` or one of our trainers."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
    outermost = max((at for at, file in enumerate(files) if file.startswith(OURSELVES)), default=0)
    ours = (file for file in files[:outermost] if owner_of(file) == "harness")
    return any(not file.startswith(OURSELVES) for file in ours)


def _is_in_a_search() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    own = (frame for frame in frames if owner_of(frame.f_code.co_filename) == "user")
    return any(SEARCHES.search(frame.f_code.co_name.lower()) for frame in own)


class Session:
    def __init__(self, run_dir: Path, only_watches: bool) -> None:
        self.run_dir = run_dir.absolute()  # The script may change its directory.
        self.only_watches = only_watches
        self.sites: dict[str, Site] = {}
        self.refusals: dict[str, str] = {}  # By site: why it is left to the script.
        self.is_busy = False  # Whether a step is under way.
        self.records = 0
        self.watch: Watch | None = None  # Once the script has imported torch.
        self.clock = itertools.count(1)  # It orders the starts of loops, optimizers and runs.
        self._owner = os.getpid(), threading.get_ident()
        self._run: ScriptStep | None = None
        self._last_folder: Path | None = None
        self._opened_at = 0
        self._ends_with: int | None = None  # The loop at whose end that run is closed.
        self._loops: list[int] = []  # When each of the running loops began, the outermost first.
        self._closed: set[tuple[str, int]] = set()  # Sites, each with its optimizers' birth.
        self._places: dict[str, tuple[int, int]] = {}  # By site, as in `schemas.Place`.
        self._stopped: dict[str, int] = {}  # By site: the optimizers made when its run failed.
        self._setbacks: Counter[tuple[str, str]] = Counter()

    def meet_torch(self, torch: Any) -> None:
        from harness.loops.origins import origins
        from harness.loops.scripts.watching import Watch

        entry.is_compiling = torch.compiler.is_compiling
        logging.getLogger("harness").propagate = False  # The script's own logs stay its own.
        self.watch = Watch(self)
        if not self.only_watches:
            origins.start()

    @property
    def is_in_charge(self) -> bool:
        return not self.is_busy and self._owner == (os.getpid(), threading.get_ident())

    def begin_record(self) -> Path:
        """Returns a folder for it."""
        from harness.reporting.console import Console

        Console.uses_stderr = True
        self.records += 1
        names = (f"{self.run_dir}-{number}" for number in itertools.count(2))
        folders = itertools.chain([self.run_dir], map(Path, names))
        self._last_folder = next(f for f in folders if not (f.exists() and any(f.iterdir())))
        return self._last_folder

    def end_with(self, error: BaseException) -> None:
        """The script has raised. If its last run had finished, it may not have saved the model."""
        self.close(error)
        if not (isinstance(error, Exception) and self._last_folder and self.is_in_charge):
            return
        from harness.reporting.page.run_page import add_warnings
        from harness.reporting.summary import read_summary

        summary, is_main = read_summary(self._last_folder), os.environ.get("RANK", "0") == "0"
        if summary and summary.status in ("completed", "healed") and is_main:
            text = f"{RAISED} {describe(error)}, after this run. Check that it has saved the model."
            with suppress(Exception):
                add_warnings(RunFolder(self._last_folder), summary, [text])

    def protects(self, key: str) -> bool:
        if self.only_watches or key in self.refusals or not (self.watch and self.is_in_charge):
            return False
        if not sys.modules["torch"].is_grad_enabled():  # One loop may both train and validate.
            return False
        made, count = self._places.get(key, (0, -1))
        self._places[key] = self.watch.made, count + 1 if made == self.watch.made else 0
        if stored := StoredStep.requested:
            return stored.has_come(self._place_of(self.sites[key]))
        return self._stopped.get(key) != self.watch.made

    def take(self, key: str, step: Callable[..., Variables], inputs: Variables) -> Variables | None:
        with self._working():
            if not (run := self._run_for(self.sites[key], step, inputs)):
                return None
            with self._giving_way(run):
                return run.take(step, inputs)
        return None

    @contextmanager
    def loop(self) -> Iterator[None]:
        if not self.is_in_charge:
            yield
            return
        self._loops.append(begun := next(self.clock))
        steps = self._run.steps if self._run else 0
        try:
            yield
        except BaseException as error:
            self._end_loop(begun, error)
            raise
        self._end_loop(begun, None)
        if (run := self._run) and run.steps - steps >= SHORT_STEPS:
            with self._working(), self._giving_way(run):
                run.end_an_epoch()

    def close(self, error: BaseException | None = None) -> None:
        """End the run that is open, if one is."""
        run, self._run = self._run, None
        if not (run and self._owner[0] == os.getpid()):
            return
        is_planned = is_a_signal(error) or (isinstance(error, SystemExit) and not error.code)
        key = run.site.key
        self._closed.add((key, run.born_at))
        if run.steps < SHORT_STEPS and self._count(key, "short") >= MAX_SHORT_RUNS:
            self.refusals[key] = "it keeps starting anew after a few steps"
        with self._working(), suppress(TrainingFailed) if run.keeps_the_lr else nullcontext():
            run.finish(None if is_planned else error)
        del run
        collect_if_tight()

    def _end_loop(self, begun: int, error: BaseException | None) -> None:
        self._loops.remove(begun)
        if begun == self._ends_with:
            self.close(error)

    def _run_for(self, site: Site, step: Callable[..., Any], inputs: Variables) -> Any:
        """One run is open at a time, since each would take the other's steps for edits."""
        assert self.watch is not None
        if run := self._run:
            others = run.other_owners(step, inputs)
            if run.site is site and not others:
                return run
            is_new = self.watch.birth_of(others) > self._opened_at
            if not (is_new and (run.site is site or self._ends_with not in self._loops)):
                return None
            self.close()
        if reason := self._obstacle(site):
            self.refusals[site.key] = reason
            return None
        try:
            return self._open(site, step)
        except InputError as error:
            self.watch.is_patient = self._count(site.key, "refused") < MAX_REFUSALS
            if not self.watch.is_patient:
                self.refusals[site.key] = str(error).rstrip(".")
            return None

    def _obstacle(self, site: Site) -> str | None:
        distributed = sys.modules["torch"].distributed
        if site.talks and distributed.is_available() and distributed.is_initialized():
            return "it calls a collective, which an experiment on one rank would hang in"
        if is_under_the_harness():
            return "the harness has called it"
        if self.watch and self.watch.trainer_obstacle:
            return self.watch.trainer_obstacle
        if self.records >= MAX_RECORDS:
            return f"the script has had {MAX_RECORDS} runs"
        return self.refusals.get(site.key)

    def _open(self, site: Site, step: Callable[..., Any]) -> "ScriptStep":
        from harness.loops.scripts.step import ScriptStep

        assert self.watch is not None
        run = ScriptStep(site, step, self.begin_record(), self._place_of(site))
        run.born_at = self.watch.birth_of(run.optimizers)
        is_one_of_several = any(begun < run.born_at for begun in self._loops)
        if site.meets_its_nans or is_one_of_several or _is_in_a_search():
            run.keep_the_lr()
        run.__enter__()
        # A loop that began before the optimizers were made is one over folds or settings. And if
        # these steps have gone on after such an end before, only the script's end is certain.
        goes_on = (site.key, run.born_at) in self._closed
        own_loops = (begun for begun in self._loops if begun > run.born_at and not goes_on)
        self._ends_with = next(own_loops, None)
        self._opened_at = next(self.clock)
        self._run = run
        return run

    def _place_of(self, site: Site) -> schemas.Place:
        return {"step": site.name, "after": list(self._places[site.key])}

    def _count(self, key: str, setback: str) -> int:
        self._setbacks[key, setback] += 1
        return self._setbacks[key, setback]

    @contextmanager
    def _giving_way(self, run: "ScriptStep") -> Iterator[None]:
        """Let the script go on unprotected if the run stops in this block.

        The script then takes a step that raised by itself, so that its own `except` or traceback
        gets the error. `TrainingFailed` propagates only if no exception caused it, and the script
        does not manage its own LR.
        """
        try:
            yield
        except Exception as error:
            if run.is_open:  # The step has raised to steer its loop.
                raise
            assert self.watch is not None
            self._stopped[run.site.key] = self.watch.made
            self.watch.leave_alone(run.optimizers)
            if isinstance(error, TrainingFailed) and not (error.__cause__ or run.keeps_the_lr):
                raise
        finally:
            if not run.is_open:
                self._run = None
                run.finish(None)

    @contextmanager
    def _working(self) -> Iterator[None]:
        was_busy, self.is_busy = self.is_busy, True
        try:
            yield
        finally:
            self.is_busy = was_busy
