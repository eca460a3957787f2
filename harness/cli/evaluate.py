"""`harness evaluate`: score a trained model, sample by sample."""

import itertools
from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness.cli.build import by_validation_set
from harness.cli.compose import with_overrides
from harness.cli.trained import Trained, make_folder, unused
from harness.data.names import by_set, under_set_names
from harness.errors import InputError
from harness.process.output import say
from harness.state import files
from harness.state.run_folder import FORMAT

MAX_LISTED = 10


def evaluate(
    run: Path,
    overrides: list[str],
    best: bool,
    output: Path | None,
    device: str,
    trust: bool,
    tune: bool,
    **search_flags: Any,
) -> int:
    if tune and not search_flags["lm"]:
        raise InputError("--tune chooses the weights of a language model. Give --lm too.")
    trained = Trained.load(run, best, trust)
    search = trained.decode_with(search_flags)
    data = with_overrides(trained.saved["config"]["data"], overrides)
    names = (trained.home / "evaluations" / str(number) for number in itertools.count(1))
    output = unused(output or next(name for name in names if not name.exists()))
    sets = {
        name: trained.recipe.read_test(own, trained.saved["labels"])
        for name, own in by_validation_set(data).items()
    }
    scorer, rows, each = trained.scorer(data, device), [], {}
    for samples in sets.values():
        trained.task.prepare(samples)
    if tune:
        search = trained.transcriber("--tune").tune(next(iter(sets.values())), scorer)
        say(
            f"Best here: --lm-weight {search.lm_weight:g} --word-bonus {search.word_bonus:g}. "
            f"They were chosen on {next(iter(sets)) if len(sets) > 1 else 'this data'}, "
            "so its figures flatter."
        )
    for name, samples in sets.items():
        scored = scorer.score(samples)
        each[name], which = trained.task.metrics(scored), {"set": name} if len(sets) > 1 else {}
        for index, row in enumerate(scored):
            rows.append(which | row | {"id": samples.id(index), "label": samples.label(index)})
    metrics = by_set(each)

    plain = (k for row in rows for k, v in row.items() if isinstance(v, int | float | str))
    columns = [*dict.fromkeys(["id", "label", *(k for k in plain if k != "problem")]), "problem"]
    about = {
        "format": FORMAT,
        "step": trained.saved["step"],
        "data": data.valid,
        "metrics": metrics,
    }
    if search:
        about["search"] = asdict(search) | {"lm": search.lm and str(search.lm), "tuned": tune}
    make_folder(output)
    files.write_csv(output / "samples.csv", columns, ([*map(row.get, columns)] for row in rows))
    files.write_text(output / "metrics.json", files.to_json(about, indent=2))

    say(f"{len(rows):,} samples, with the weights of step {trained.saved['step']}:")
    shown = under_set_names(each)  # The first set's plain keys would pass for the total.
    for name, value in shown.items():
        say(f"  {name:<{max(map(len, shown))}}  {value:.4g}")
    problems = [f"{row['id']}: {row['problem']}" for row in rows if "problem" in row]
    if problems:
        heading = f"{len(problems)} could not be scored, and count as errors:"
        say("\n  ".join([heading, *problems[:MAX_LISTED]]))
    for line in trained.task.write_analysis(output, rows):
        say(line)
    say(f"Each sample's result: {output / 'samples.csv'}")
    return 0
