"""`harness check`: read all the data of a training command, try its model, and list problems."""

from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from harness.cli.arguments import is_sweep
from harness.cli.hydra_app import config_of
from harness.config import RunConfig
from harness.errors import EXIT_FAILED, InputError
from harness.process.output import printable

if TYPE_CHECKING:
    from harness.tasks.recipe import Corpus, Task


def check(arguments: list[str]) -> int:
    """Exits with 1 if it has listed anything."""
    if is_sweep(arguments):
        raise InputError("harness check takes one run. Leave out -m and search=.")
    if not (config := config_of(arguments)):
        return 0
    from harness.cli.build import build_for_training
    from harness.cli.stored_settings import fitted_to_init_from

    if not config.resume:
        config = fitted_to_init_from(config, arguments)
    corpus, task = build_for_training(config)
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    problems = _check_data(config, corpus, console) + _check_model(config, corpus, task, console)
    return EXIT_FAILED if problems else 0


def _check_data(config: RunConfig, corpus: "Corpus", console: Console) -> int:
    from harness.data.audit import Audit

    splits = {"train": corpus.train} | {
        f"valid {name}" if corpus.named_valid else name: samples
        for name, samples in corpus.validation_sets().items()
    }
    console.print(printable(corpus.description))
    total, unusable, remarks = sum(map(len, splits.values())), 0, 0
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        reading = bar.add_task("Reading", total=total)
        audit = Audit(config.data, lambda: bar.advance(reading))
        for problem in audit.problems(splits):
            unusable, remarks = unusable + problem.unusable, remarks + (not problem.unusable)
            place = ": ".join(dict.fromkeys([problem.where or problem.split, str(problem.id)]))
            line = f"{'unusable' if problem.unusable else 'remark  '}  {place}: {problem.text}"
            console.print(printable(line))
    traits = "".join(f" {count:,} will be {trait}." for trait, count in audit.traits.items())
    console.print(
        printable(f"Read {total:,} samples: {unusable:,} unusable, {remarks:,} remarks.{traits}")
    )
    return unusable + remarks


def _check_model(config: RunConfig, corpus: "Corpus", task: "Task", console: Console) -> int:
    from harness.checks.dry_run import DryRun
    from harness.devices.choice import choose_device
    from harness.distributed import DistContext
    from harness.numerics.optimizers import make_optimizer
    from harness.tasks.transfer import start_from
    from harness.trainer.opening import module_and_source

    if "all" in config.heal.skip_checks:
        return 0
    if config.init_from:
        console.print(printable(start_from(task, Path(config.init_from).expanduser())))
    model = task.model.to(choose_device(config.trainer.device))
    optimizer = make_optimizer(config.optim, model, len(task.outputs()))
    config.trainer.compile, config.processes = False, 1  # A compiled step cannot be recorded.
    module, source = module_and_source(task, optimizer, corpus.train, config, DistContext())
    dry_run = DryRun(module, source, config.heal.skip_checks, set(task.screen(corpus.train)))
    with console.status("Trying the model"):
        results = dry_run.run()
    mistakes = dry_run.log.texts(mistakes=True)
    for kind, texts in (("mistake", mistakes), ("note", dry_run.log.texts(mistakes=False))):
        for text in texts:
            console.print(printable(f"{kind:<8}  {text}"))
    console.print(printable(" ".join(results)))
    return len(mistakes)
