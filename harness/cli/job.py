"""From a typed config to a finished run."""

import glob
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from harness.cli.arguments import AUGMENT_PATHS, DATA_PATHS
from harness.cli.build import build_for_training, locate
from harness.cli.request import Request
from harness.cli.resume import changes_on_resume
from harness.cli.stored_settings import OF_ONE_ATTEMPT, continued, differences, fitted_to_init_from
from harness.cli.trust import require_trust
from harness.config import RunConfig, as_list, flatten
from harness.data.samples import Samples
from harness.data.set_aside import with_later_ones
from harness.devices.allocator import keep_freed_memory
from harness.devices.choice import choose_device
from harness.doctor import drills
from harness.errors import InputError
from harness.numerics.optimizers import make_optimizer
from harness.process.output import say
from harness.process.secrets import command_without_secrets
from harness.reporting.summary import Summary, read_summary
from harness.state.run_folder import RunFolder, RunInfo
from harness.state.sizes import read_sizes
from harness.tasks.transfer import start_from
from harness.trainer.opening import module_and_source, open_run
from harness.trainer.run import Run

HYPERPARAMETERS = ("recipe", "model", "optim.name", "optim.lr", "data.batch_size", "seed")


def run_job(config: RunConfig, path: Path, request: Request) -> Summary:
    """Start or resume one run.

    `config` and `path` come from `request`, except after an automatic restart. They then point to
    the run that has to be resumed.
    """
    kept: list[str] = []
    if config.resume == "auto" and RunFolder(path).is_used():
        config, kept = _as_it_began(config, RunFolder(path), request)
    dist, folder, before, resume = open_run(config, lambda: RunFolder(path), config.resume)
    if not before:
        config = fitted_to_init_from(config, request.overrides)
    if before and config.trainer.best_metric == "auto":
        config.trainer.best_metric = before["trainer"]["best_metric"]
    if before:
        settled = (key for key in before["model"] if config.model.get(key) == "auto")
        config.model |= {key: before["model"][key] for key in settled}
    _make_paths_absolute(config)
    notes = changes_on_resume(before, _to_store(config)) if before else []
    may_be_done = resume == "auto" and not notes
    done = dist.from_main(lambda: read_summary(folder.path)) if may_be_done else None
    if done and done.status in ("completed", "healed"):
        if dist.is_main:
            say("\n".join([f"{folder.path} has finished already.", *kept]))
        return done

    resumed = dist.from_main(lambda: _newest_description(folder)) if resume else None
    corpus, task = build_for_training(config, resumed)
    stored = _to_store(config)
    if config.init_from and not (resume and any(folder.checkpoints.glob("step-*.pt"))):
        notes.append(start_from(task, Path(config.init_from)))
    # A sharded model stays on the CPU for now, so that the device gets only this rank's shard.
    if not config.trainer.shard:
        task.model.to(choose_device(config.trainer.device))
    optimizer = make_optimizer(config.optim, task.model, len(task.outputs()))
    unfit = task.screen(corpus.train)
    corpus.train.sizes = dist.from_main(lambda: _first_sizes(corpus.train, folder, bool(resume)))
    train = drills.FaultySamples(corpus.train) if config.drill.faults else corpus.train
    keep_freed_memory()
    module, source = module_and_source(task, optimizer, train, config, dist)
    drills.inject_all(module, source, config.drill)

    choices = before["choices"] if before else request.choices
    values, swept = dict(flatten(stored)) | choices, request.swept
    info = RunInfo(
        entry="train",
        config=stored | {"choices": choices},
        labels=corpus.labels,
        code={key: stored[key] for key in ("recipe", "model")},
        command=request.command,
        arguments=lambda: {"overrides": command_without_secrets(request.overrides)},
        description="\n".join(filter(None, [corpus.description, *kept, *notes])),
        parameters={key: values.get(key, swept.get(key)) for key in (*HYPERPARAMETERS, *swept)},
    )
    callback: Any = config.callback and locate({"_target_": config.callback}, "callback")[0]
    run = Run(
        module, source, config, folder, info, dist, corpus.validation_sets(), callback=callback
    )
    run.loop.relief.allow_restarts()
    return run.train(resume, unfit, config.readmit)


def _as_it_began(
    composed: RunConfig, folder: RunFolder, request: Request
) -> tuple[RunConfig, list[str]]:
    """The config with which `resume=auto` continues a stored run.

    Also returns a note for the user if the same command would give a new run other settings.
    """
    stored = folder.read_config()
    if "recipe" not in stored:
        raise InputError(f"{folder.path} comes from a program of your own. Resume it there.")
    _make_paths_absolute(composed)
    config = continued(stored, composed, request.overrides, request.choices)
    require_trust(asdict(config), folder.path, request.trust, list(flatten(asdict(composed))))
    kept = " ".join(differences(config, composed))
    return config, [f"The run keeps {kept}. To change one, name it in the command."] * bool(kept)


def _newest_description(folder: RunFolder) -> dict[str, Any] | None:
    found = folder.newest_description()
    return with_later_ones(found, folder.set_aside) if found and "identity" in found else None


def _to_store(config: RunConfig) -> dict[str, Any]:
    stored = {key: value for key, value in asdict(config).items() if key not in OF_ONE_ATTEMPT}
    if str(stored["model"].get("token")).startswith("hf_"):  # It is for the hub, and a secret.
        del stored["model"]["token"]
    return stored


def _first_sizes(samples: Samples, folder: RunFolder, resume: bool) -> np.ndarray | None:
    """The batches depend on the sizes, so a resumed run keeps them even if a file has changed."""
    sizes = read_sizes(folder.sizes) if resume else None
    return sizes if sizes is not None and sizes.shape == (len(samples),) else samples.sizes


def _is_outside(pattern: str, corpora: list[str]) -> bool:
    """Whether it fits files from the working folder, and none in a corpus, which come first."""
    if Path(pattern).is_absolute() or not glob.glob(pattern):
        return False
    inside = (glob.iglob(f"**/{pattern}", root_dir=each, recursive=True) for each in corpora)
    return ".." in Path(pattern).parts or not any(map(any, inside))


def _make_paths_absolute(config: RunConfig) -> None:
    """So that the run resumes from anywhere."""
    keys = [(config.data, key) for key in DATA_PATHS]
    for owner, key in [*keys, (config, "init_from")]:
        if names := as_list(getattr(owner, key)):
            paths = [str(Path(name).expanduser().absolute()) for name in names]
            setattr(owner, key, paths if len(paths) > 1 else paths[0])
    if (pattern := config.data.label_files) and _is_outside(pattern, as_list(config.data.train)):
        config.data.label_files = str(Path(glob.escape(str(Path.cwd())), pattern))
    if (name := str(config.model.get("name", ""))) and Path(name).expanduser().is_dir():
        config.model["name"] = str(Path(name).expanduser().absolute())
    augment = config.recipe.get("augment")
    for key in AUGMENT_PATHS:
        if isinstance(augment, dict) and augment.get(key) and isinstance(augment[key], str):
            augment[key] = str(Path(augment[key]).expanduser().absolute())
