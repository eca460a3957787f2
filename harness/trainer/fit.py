"""`harness.fit`: the same trainer for any model, without Hydra."""

import functools
import multiprocessing
import signal
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from harness.config import (
    DataConfig,
)
from harness.data.own_generators import SeededDataset
from harness.data.samples import Batch, Draw, load_batch
from harness.data.source import BatchSource
from harness.data.stream_source import StreamSource
from harness.devices.limits import collect_if_tight
from harness.errors import InputError, require
from harness.process.restart import is_a_script
from harness.process.shadowing import shadowed
from harness.reporting.reporter import Callback
from harness.reporting.summary import Summary
from harness.state.parts import has_lazy_layers
from harness.state.run_folder import RunInfo
from harness.step.scoring import evaluating
from harness.tasks.recipe import FunctionTask, Loss
from harness.trainer.opening import make_module, module_and_source, open_run
from harness.trainer.options import (
    Clip,
    Heal,
    check_model,
    clip_of,
    config_to_continue,
    folder_for,
    make_settings,
)
from harness.trainer.run import Run


def fit(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss_fn: Callable[[Any, Any], Loss],
    dataset: Any,
    *,
    batch_size: int = 32,
    shuffle: bool = True,
    seed: int = 0,
    run_dir: str | Path | None = None,
    heal: Heal = True,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    valid: Any = None,
    metrics_fn: Callable[[Any, Any], Mapping[str, Any]] | None = None,
    schedule: str | Mapping[str, Any] | Callable[[int], float] | None = None,
    clip: Clip = ...,
    workers: int | None = None,
    worker_timeout_s: float = DataConfig.worker_timeout_s,
    exclude: str | Path | None = None,
    resume: bool | str | Path | None = False,
    readmit: bool = False,
    quiet: bool = False,
    callback: Callback | None = None,
    trackers: list[str] | None = None,
    **trainer: Any,
) -> Summary:
    """Train `model` in place, healing what goes wrong. docs/python.md has the details.

    Args:
        loss_fn: (model, batch) -> the batch's mean loss, one loss per sample, or named terms.
        dataset: Map-style, where a sample's id is its index, or a stream of samples.
        shuffle: False takes the samples in their own order, in every epoch.
        heal: On or off, a policy's name, or any `heal.*` settings.
        metrics_fn: (model, batch) -> {name: batch mean, or one value per sample}, on `valid`.
        schedule: A name, `schedule.*` settings, or a pure function from step to LR factor.
        clip: The largest gradient norm, a mode's name, `clip.*` settings, or None. If it is
            not given, a new run does not clip, and a resumed one goes on as it began.
        exclude: A quarantine.jsonl whose samples to leave out.
        resume: True continues the run in `run_dir`; a path continues the run there;
            "auto" continues the run in `run_dir` if there is one.
        readmit: With `resume`, quarantined samples that have been repaired come back.
        callback: (event, record), for each thing that is logged. It can only observe.
        trackers: "wandb" and "mlflow", which get the curves, the incidents and the report.
        **trainer: Any `trainer.*` setting, such as max_steps, device or precision.

    Raises:
        TrainingFailed: The run could not be healed. Its post-mortem has been written.
    """
    if isinstance(model, nn.parallel.DistributedDataParallel):
        loss_fn, metrics_fn = _given(model, loss_fn), metrics_fn and _given(model, metrics_fn)
        model = _unwrapped(model)
    check_model(model, optimizer)
    sized = "a number. fit makes the batches: for ready ones, see harness.protect"
    require(batch_size is not None, "batch_size", batch_size, sized)
    if is_stream := _is_stream(dataset):
        _check_stream(dataset, trainer.get("max_steps"), workers, exclude)
    else:
        _check_dataset("dataset", dataset)
    if valid is not None:
        _check_dataset("valid", valid)
    named_folder, resume = folder_for(run_dir, resume)
    if valid is None and (metrics_fn or trainer.get("patience")):
        raise InputError("metrics_fn and patience need validation data. Pass valid= too.")
    method = multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
    if workers is None and method != "fork":  # Each worker would run the user's script anew.
        workers = 0
    data: dict[str, Any] = {
        "batch_size": batch_size,
        "workers": workers,
        "exclude": exclude and str(exclude),
        "worker_timeout_s": worker_timeout_s,
    }
    stored = config_to_continue(named_folder, resume)
    # Half precision changes what a model can learn, so `fit` uses it only if the caller asks.
    trainer.setdefault("precision", stored.get("trainer", {}).get("precision", "fp32"))
    settings = make_settings(seed, data, schedule, clip_of(clip, stored), trainer, heal)
    settings = replace(settings, trackers=trackers or [])
    may_rerun = resume == "auto"
    dist, folder, _, resume = open_run(settings, lambda: named_folder, resume)
    task = FunctionTask(model, loss_fn, metrics_fn)
    function = schedule if callable(schedule) else None
    source: BatchSource
    if is_stream:
        if dist.world_size > 1:
            raise InputError("A stream is read in one process. For several, give map-style data.")
        source = StreamSource(dataset, collate_fn, settings)
        _materialise(task, functools.partial(source.load, 0, source.layout(0)[:1]))
        module = make_module(task, optimizer, source, settings, dist, function)
    else:
        samples = SeededDataset(dataset, collate_fn, settings.seed)
        draws = [Draw(index, None) for index in range(min(len(samples), settings.data.batch_size))]
        _materialise(task, lambda: load_batch(samples, settings.seed, [draws]))
        module, source = module_and_source(
            task, optimizer, samples, settings, dist, function, bool(shuffle)
        )
    valid_samples = (
        {} if valid is None else {"valid": SeededDataset(valid, collate_fn, settings.seed)}
    )
    shown = {"batch_size": settings.data.batch_size, "seed": settings.seed}
    used = settings.only(
        "seed", "clip", "trainer", "heal", "processes", "trackers", *(f"data.{k}" for k in data)
    )
    used |= {} if function else settings.only("schedule")
    info = RunInfo("fit", used, parameters={"lr": module.settings.peak_lr} | shown)
    run = Run(module, source, settings, folder, info, dist, valid_samples, quiet, callback)
    run.may_rerun_script = may_rerun
    if may_rerun and is_a_script():
        run.loop.relief.allow_restarts()
    summary = run.train(resume, readmit=readmit)
    if run.interrupts.received:  # The run is saved, so now the signal can have its usual effect.
        signal.raise_signal(run.interrupts.received)
    del run, module, source, dist
    collect_if_tight()
    return summary


def _unwrapped(wrapper: nn.parallel.DistributedDataParallel) -> nn.Module:
    """`fit` exchanges all gradients among all processes, with a DDP of its own."""
    everyone = wrapper.process_group.size() == torch.distributed.get_world_size()
    if wrapper.parameters_to_ignore or not everyone:
        raise InputError("fit needs a DistributedDataParallel over all parameters and processes.")
    return wrapper.module


def _given(wrapper: nn.Module, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Make `function` receive the user's DDP wrapper, as it expects, but bypass DDP itself.

    For the length of the call, the wrapper's `forward` goes straight to the inner model.
    """

    @functools.wraps(function)
    def call(model: nn.Module, batch: Any) -> Any:
        with shadowed(wrapper, forward=model):
            return function(wrapper, batch)

    return call


def _is_stream(dataset: Any) -> bool:
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return isinstance(dataset, IterableDataset) or (
        isinstance(dataset, Iterable) and not is_indexed
    )


def _check_stream(stream: Any, max_steps: Any, workers: int | None, exclude: Any) -> None:
    loader = "DataLoader(stream, batch_size=None, num_workers=N)"
    if isinstance(stream, DataLoader) and stream.batch_sampler is not None:
        raise InputError(f"fit makes the batches. Give it the loader's data set, or {loader}.")
    require(max_steps is not None, "max_steps", None, "given, since a stream has no known length")
    require(not workers, "workers", workers, f"left out for a stream. For workers, give {loader}")
    require(not exclude, "exclude", exclude, "left out for a stream. Filter the stream itself")


def _check_dataset(name: str, dataset: Any) -> None:
    if _is_stream(dataset):
        raise InputError(f"{name} is a stream. Give a list of its samples, or map-style data.")
    usable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset) > 0
    require(usable, name, type(dataset).__name__, "a map-style data set that is not empty")


def _materialise(task: FunctionTask, first_batch: Callable[[], Batch]) -> None:
    """Lazy modules get their weights in their first forward pass."""
    if has_lazy_layers(task.model):
        (batch,) = first_batch().parts
        with evaluating(task.model):
            task.loss(task.to_device(batch, next(task.model.parameters()).device))
