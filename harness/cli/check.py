"""`harness check`: read all the data that a training command would, and list its problems."""

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from harness.cli.arguments import is_sweep
from harness.cli.hydra_app import config_of
from harness.config import RunConfig
from harness.errors import EXIT_FAILED, InputError


def check(arguments: list[str]) -> int:
    """Exits with 1 if it has listed anything."""
    if is_sweep(arguments):
        raise InputError("harness check takes one run. Leave out -m and search=.")
    config = config_of(arguments)
    return EXIT_FAILED if config and _list_problems(config) else 0


def _list_problems(config: RunConfig) -> int:
    from harness.cli.build import build_for_training
    from harness.data.audit import Audit

    corpus, _ = build_for_training(config)
    splits = {"train": corpus.train} | ({"valid": corpus.valid} if corpus.valid else {})
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    console.print(corpus.description)
    total, unusable, remarks = sum(map(len, splits.values())), 0, 0
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        reading = bar.add_task("Reading", total=total)
        audit = Audit(config.data, lambda: bar.advance(reading))
        for problem in audit.problems(splits):
            unusable, remarks = unusable + problem.unusable, remarks + (not problem.unusable)
            place = ": ".join(filter(None, [problem.where or problem.split, str(problem.id)]))
            line = f"{'unusable' if problem.unusable else 'remark  '}  {place}: {problem.text}"
            console.print(line)
    traits = "".join(f" {count:,} will be {trait}." for trait, count in audit.traits.items())
    console.print(f"Read {total:,} samples: {unusable:,} unusable, {remarks:,} remarks.{traits}")
    return unusable + remarks
