"""Before a run is built: join its processes, find its folder, and set up its module and source."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from harness.config import Settings
from harness.data.map_source import MapSource
from harness.data.prefetch import Prefetcher
from harness.data.samples import Samples
from harness.data.source import BatchSource
from harness.devices.choice import choose_device
from harness.devices.transfers import is_asynchronous
from harness.distributed import DistContext
from harness.numerics.schedule import Schedule, make_schedule
from harness.state.found.program import Program
from harness.state.found.search import Search
from harness.state.found.walk import STEP, Found
from harness.state.run_folder import RunFolder
from harness.step.loss_module import LossModule
from harness.step.parallel.engines import distribute
from harness.step.settings import ScheduledSettings
from harness.step.task_passes import TaskPasses
from harness.tasks.recipe import FunctionTask, Task


def open_run(
    settings: Settings, folder_for: Callable[[], RunFolder], resume: object
) -> tuple[DistContext, RunFolder, dict[str, Any] | None, bool | str]:
    """Also gives the config of the run that is continued, and `resume` as `Run.train` takes it.

    This settles `settings.processes`, and writes nothing.
    """
    dist = DistContext.join(choose_device(settings.trainer.device), settings.trainer.rank_timeout_s)
    folder = dist.from_main(folder_for)  # Each process would make up a timestamp of its own.
    before = dist.from_main(lambda: folder.config_to_resume(resume))
    settings.processes = settings.processes or (before or {}).get("processes") or dist.world_size
    return dist, folder, before, bool(before) and ("auto" if resume == "auto" else True)


def module_and_source(
    task: Task,
    optimizer: torch.optim.Optimizer,
    samples: Samples,
    settings: Settings,
    dist: DistContext,
    schedule: Schedule | None = None,
    shuffle: bool = True,
) -> tuple[LossModule, MapSource]:
    """The module and the source of a run in our own loop."""
    device = choose_device(settings.trainer.device)
    source = MapSource(samples, settings, dist, device, shuffle)
    module = make_module(task, optimizer, source, settings, dist, schedule)
    if is_asynchronous(device):
        source.prefetcher = Prefetcher(
            source.loader, device, partial(task.to_device, device=device)
        )
        assert isinstance(module.passes, TaskPasses)
        module.passes.prefetch = source.prefetcher.fetch
    return module, source


def make_module(
    task: Task,
    optimizer: torch.optim.Optimizer,
    source: BatchSource,
    settings: Settings,
    dist: DistContext,
    schedule: Schedule | None,
) -> LossModule:
    schedule = schedule or make_schedule(settings.schedule, source.num_steps)
    distribute(
        task.model, optimizer, choose_device(settings.trainer.device), settings.trainer, dist
    )
    loss = task.loss_fn if isinstance(task, FunctionTask) else task.loss
    roots = [Found(STEP, loss), Found("model", task.model), Found("optimizer", optimizer)]
    program = Program(Search(task.model, [optimizer], roots))
    scheduled = ScheduledSettings(optimizer, schedule)
    return LossModule(TaskPasses(task, program, scheduled, settings, dist), program, scheduled)
