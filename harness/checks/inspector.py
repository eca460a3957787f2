"""When each check runs.

Checks run in windows: in a run's first steps, and again whenever its length has doubled. One step
of each window is recorded, and of the first window also each step's inputs and targets. The user's
step is never called for their sake.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from harness.checks import inputs, losses, modes, schedules, targets, tokens
from harness.checks.course import Course
from harness.checks.data_wait import DataWait
from harness.checks.finding import Finding, FindingLog, listed
from harness.checks.first_steps import FirstSteps
from harness.checks.graph import Graph
from harness.checks.held_out import scores_in_variables
from harness.checks.layers import LayerWatch
from harness.checks.mixing import batch_mixing
from harness.checks.recorder import Recorder, can_record, compilations
from harness.checks.shared_files import shared_samples
from harness.checks.splits import Splits
from harness.checks.updates import CarryOver, Span
from harness.data.samples import Batch, Samples
from harness.data.source import BatchSource
from harness.data.stream_source import StreamSource
from harness.distributed import DistContext
from harness.errors import describe
from harness.healing.events import Committed, Event
from harness.state.parts import optimized_parameters
from harness.step.module import TrainModule

WINDOW_STEPS = 64
SPAN_STEPS = 16  # The weights' movement is judged over this many.
COMPARE_RANKS_AT = 4  # By this step, one has been recorded.
# With these entry points the user's loop validates by itself, so the scores are read from its
# variables.
OWN_VALIDATION = "protect", "Guard", "run"
WORKERS = {
    "train": "data.workers",
    "fit": "workers",
    "stream": "N in DataLoader(stream, batch_size=None, num_workers=N)",
}


class Inspector:
    def __init__(
        self,
        module: TrainModule,
        source: BatchSource,
        dist: DistContext,
        skipped: list[str],
        entry: str,
    ) -> None:
        self.module, self.source, self.dist = module, source, dist
        self.log = FindingLog(skipped)
        self._is_on = "all" not in skipped
        model = module.model
        self._roots = list(model.values()) if type(model) is nn.ModuleDict else [model]
        reader = "stream" if isinstance(source, StreamSource) else entry
        self._data_wait = DataWait(WORKERS.get(reader, "the loader's num_workers"))
        self._validation = modes.ValidationWatch(self._roots)
        self._labels = targets.Labels()
        self._first_steps = FirstSteps(model)
        self._splits = Splits()
        self.course = Course()
        self.schedulers: list[Any] = []  # Another trainer's.
        self._reads_variables = entry in OWN_VALIDATION
        self._window = ExitStack()  # Its hooks.
        self._window_start: int | None = None
        self._next_window = self._steps = 0  # Steps are counted from this attempt's start.
        self._recorder: Recorder | None = None
        self._is_brief = False  # Whether the recorder keeps only the inputs and the targets.
        self._graph: Graph | None = None  # Of this window.
        self._checksum: list[float] | None = None
        self._carry_overs: dict[Optimizer, CarryOver] = {}
        self._span, self._peak_lr = Span(0), 0.0
        self._in_eval: set[nn.Module] = set()  # The models whose mode has been looked into.
        self._has_trained = False  # Whether a step has ended in training mode.
        self._can_record = can_record()
        self._thread = threading.get_ident()

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._or_give_up():
            if self._is_on:
                self._layers = LayerWatch(self.module.model, self.module.optimizers)
        self._marks = self.module.attempts, self.source.waited_s
        try:
            yield
        finally:
            self._stop()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Surrounds each of the run's steps, with all the healing that it needs."""
        module, (attempts, waited_s) = self.module, self._marks
        step, loaded_s = module.state.step, self.source.waited_s
        compiled = compilations() if self._can_record else 0
        with self._or_give_up():
            if self._is_on:
                self._before_step(has_healed=module.attempts != attempts)
        attempts, started = module.attempts, time.monotonic()
        try:
            yield
        finally:
            module.observer = None
        self._steps += 1
        self._can_record = self._can_record and compilations() == compiled
        self._marks = module.attempts, self.source.waited_s
        is_plain = (module.state.step, module.attempts) == (step + 1, attempts + 1)
        with self._or_give_up():
            if self._is_on and is_plain and self._steps > 1:
                total_s = time.monotonic() - started + loaded_s - waited_s
                self.log.add(self._data_wait.add_step(self.source.waited_s - waited_s, total_s))
            if self._is_on:
                self._after_step(is_plain, has_jumped=module.state.step != step + 1)
        if self._steps == COMPARE_RANKS_AT and self.dist.world_size > 1:
            self.log.add(inputs.same_samples(self.dist.all_gather(self._checksum)))

    def observe(self, event: Event) -> None:
        if self._is_on and isinstance(event, Committed):
            self.course.add_step(event.result)

    def compare(self, train: Samples, valid: Iterable[Samples]) -> None:
        with self._or_give_up():
            if self._is_on and self.dist.is_main and "validation_overlap" not in self.log.skipped:
                self.log.add(found for each in valid for found in shared_samples(train, each))

    def explain(self, error: Exception) -> str | None:
        """With all weights frozen, the backward pass raises before any check has had its turn."""
        is_suspect = self._is_on and "does not require grad" in describe(error)
        return self._layers.all_frozen() if is_suspect else None

    def conclude(self) -> None:
        """The run has ended. Judge what has been seen, and withdraw what has been refuted."""
        with self._or_give_up():
            if self._is_on:
                self._end_gap(has_healed=self.module.attempts != self._marks[0])
                if self._window_start is not None and not self._next_window:
                    self._close_window()
                self.log.withdraw_refuted()
                self._judge_the_run()
        self._stop()

    def _judge_the_run(self) -> None:
        module, steps = self.module, self.module.state.step
        if module.can.compare_losses:
            self.log.add(self.course.findings())
        self.log.add(
            schedules.misfits([*module.program.search.schedulers(), *self.schedulers], steps)
        )
        if not (self.course.first_step or self.log.has("stalled_weights")):
            self.log.add(schedules.wasted(self.course.lrs, module.settings.base_lrs[0]))

    def _before_step(self, has_healed: bool) -> None:
        self._end_gap(has_healed)
        if self._window_start is None and self._steps >= self._next_window:
            self._window_start, self._graph = self._steps, None
            self._span = Span(self.module.state.step)
            self._layers.open_window()
            self._window.enter_context(register_optimizer_step_post_hook(self._after_update))
        # The first step shows whether the step is compiled. Recording would compile it again.
        if self._steps and self._can_record:
            in_eval = {root for root in self._roots if not root.training}
            is_wanted = self._graph is None or self._labels.are_alike
            is_whole = (self._window_start is not None and is_wanted) or in_eval - self._in_eval
            self._is_brief = not is_whole
            if is_whole or self._first_steps.wants_more:
                self.module.observer = self._recording
                self._in_eval |= in_eval

    def _recording(self, batch: Batch) -> AbstractContextManager:
        only = self._first_steps.layers if self._is_brief else ()
        self._recorder = Recorder(self.module.model, batch.parts, only=only)
        if self.source.samples and batch.layout:
            self._recorder.graph.batch_size = len(batch.layout[0])
        return self._recorder.recording()

    def _after_step(self, is_plain: bool, has_jumped: bool) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder:
            if not recorder.is_whole:
                self._can_record = False  # No later step would fare better.
            elif is_plain and recorder.graph.losses:
                if self._first_steps.wants_more:
                    self._splits.add(self._first_steps.add(recorder.graph))
                if not self._is_brief:
                    self._check_graph(recorder.graph)
            recorder.graph.drop_tensors()
        self._has_trained |= all(root.training for root in self._roots)
        if self._window_start is not None:
            step = self.module.state.step
            for each in self._carry_overs.values():
                self.log.add(each.findings())
            if has_jumped:
                self._span = Span(step)
            if self._steps - self._window_start >= WINDOW_STEPS:
                self._close_window()
            elif step - self._span.start >= SPAN_STEPS:
                self._close_span()
        if self.module.can.compare_losses and self._can_record:
            self._validation.open()
            self._splits.open()

    def _check_graph(self, graph: Graph) -> None:
        module, ops = self.module, graph.training_ops()
        may_be_meant = self._layers.is_pretrained and not self._has_trained
        self.log.add(modes.left_in_eval(graph, self._roots, self._layers.optimized, may_be_meant))
        self._labels.observe(ops if module.can.compare_losses else [])
        if self._graph is not None:
            return
        self._graph = graph
        self._layers.add_unregistered(graph)
        self.log.add(losses.loss_inputs(ops))
        self.log.add(losses.broadcasts(ops))
        # The remaining checks concern the model and the data, which do not change, so they run only
        # in the first window.
        if self._next_window:
            return
        self.log.add(inputs.input_scales(ops))
        self.log.add(losses.scrambled(ops))
        self.log.add(losses.unfit_predictions(ops))
        example = self._first_steps.begin(graph, ops)
        self._splits.add(example)
        self.log.add(targets.out_of_range(example.targets))
        if self.dist.world_size > 1:
            self._checksum = inputs.batch_checksum(graph)
        with module.program.aside():  # A copy of the model still shares its globals.
            if "batch_mixing" not in self.log.skipped:
                self.log.add(batch_mixing(graph, ops, module.device))
            if not {"target_shift", "answer_in_input"} <= {*self.log.skipped}:
                self.log.add(tokens.misaligned(graph, example, module.device))
            if "validation_mode" not in self.log.skipped:
                self.log.add(modes.dropout_in_eval(graph, module.model, module.device))

    @torch.compiler.disable  # The user may have compiled their whole step.
    def _after_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        params = optimized_parameters(optimizer)
        is_ours = optimizer in self.module.optimizers
        if threading.get_ident() != self._thread or not self._is_on:
            return
        with self._or_give_up():
            weights = self._layers.weights
            if is_ours or any(param in weights for param in params):
                self._layers.after_update(optimizer)
            if is_ours:
                self._span.after_update(optimizer)
            if is_ours and self.module.task is None:  # Otherwise the harness calls zero_grad.
                if optimizer not in self._carry_overs:
                    layers = listed(weights[p].layer for p in params if p in weights)
                    name = f"{type(optimizer).__name__} ({layers})"
                    self._carry_overs[optimizer] = CarryOver(optimizer, name)
                self._carry_overs[optimizer].after_update()

    def _end_gap(self, has_healed: bool) -> None:
        found = self._validation.close()
        # A healing trial also runs the user's code between steps, and could be mistaken for
        # validation.
        self.log.add([] if has_healed else found)
        self.log.add(self._splits.close())
        if self._splits.has_validated and self._reads_variables:
            self.course.add_validation(self.module.state.step, scores_in_variables())

    def _close_span(self) -> None:
        step = self.module.state.step
        self._peak_lr = max([self._peak_lr, *self._span.lrs])
        self.log.add(self._span.findings(step, self._peak_lr))
        self._span = Span(step)

    def _close_window(self) -> None:
        self._close_span()
        assert self._window_start is not None
        self.log.add(self._layers.findings(self._graph, self._steps - self._window_start))
        if not self._next_window and self.module.can.compare_losses:
            found, self.course.guess = self._first_steps.judge(self.course.losses)
            self.log.add(found)
        self._first_steps.close()
        self.log.add(self._labels.findings())
        self._labels.are_alike = False
        self._window_start, self._next_window = None, 2 * self._steps
        self.log.withdraw_refuted()
        self._remove_hooks()

    @contextmanager
    def _or_give_up(self) -> Iterator[None]:
        """A check must never stop a run."""
        try:
            yield
        except Exception as error:
            self._is_on = False
            text = f"The checks for mistakes could not go on: {describe(error)}"
            self.log.add([Finding("all", text, is_mistake=False)])

    def _remove_hooks(self) -> None:
        self._window.close()
        while self._carry_overs:
            self._carry_overs.popitem()[1].close()

    def _stop(self) -> None:
        self._is_on = False
        self._validation.close()
        self._splits.stop()
        self._first_steps.close()
        self._remove_hooks()
