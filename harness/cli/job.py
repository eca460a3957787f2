"""From a typed config to a finished run."""

from dataclasses import asdict
from pathlib import Path

import torch

from harness import drills
from harness.cli.build import build_recipe, build_task
from harness.cli.compose import changes_on_resume
from harness.config import RunConfig
from harness.engine.step import Engine
from harness.numerics.optimizers import make_optimizer
from harness.numerics.precision import choose_device
from harness.reporting.summary import Summary
from harness.seeding import seed_all
from harness.storage.run_folder import RunFolder
from harness.trainer.ending import Provenance
from harness.trainer.run import Run


def run_job(config: RunConfig, path: Path, choices: dict[str, str | None]) -> Summary:
    folder, data = RunFolder(path), config.data
    # Absolute, so that the run resumes from anywhere.
    data.train, data.valid, data.exclude = (
        name and str(Path(name).expanduser().resolve())
        for name in (data.train, data.valid, data.exclude)
    )
    stored = {key: value for key, value in asdict(config).items() if key != "resume"}
    changes: list[str] = []
    if config.resume:
        before = folder.read_config()
        changes, choices = changes_on_resume(before, stored), before["choices"]
    else:
        folder.require_unused()

    device = choose_device(config.trainer.device)
    recipe = build_recipe(config.recipe)
    corpus = recipe.read(data)
    seed_all(torch.device("cpu"), config.seed, "initial weights")
    task = build_task(recipe, config.model, corpus.labels)
    optimizer = make_optimizer(config.optim, task.model.to(device))

    unfit = task.screen(corpus.train)
    train = (
        drills.FaultySamples(corpus.train, config.drill) if config.drill.faults else corpus.train
    )
    engine = Engine(task, optimizer, train, config)
    drills.inject_all(engine, config.drill)
    provenance = Provenance(
        config=stored | {"choices": choices},
        labels=corpus.labels,
        code={"recipe": config.recipe, "model": config.model},
        description="\n".join([corpus.description, *changes]),
    )
    return Run(engine, corpus.valid, config, folder, provenance).train(bool(config.resume), unfit)
