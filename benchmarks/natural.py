"""Faults that nobody injected: the cause that is reported, against the true one."""

import contextlib
import itertools
import json
import re
import tempfile
from collections import Counter
from pathlib import Path

import torch

import harness
from benchmarks.jobs import Result, print_table, run_jobs
from benchmarks.programs import PROGRAMS, Program, blind, of_the_data, of_the_model, plain_losses
from benchmarks.trainers import silence
from harness.step.scoring import evaluating

SETS = {"Written with the code": (of_the_data, of_the_model), "Written blind": (blind,)}
UNKNOWN = "unknown"


def build(name: str) -> Program:
    torch.manual_seed(0)
    return PROGRAMS[name].build()


def train(program: Program, folder: Path) -> None:
    parts = program.model, program.optimizer, program.loss
    options = {"run_dir": folder, "clip": program.clip, "precision": program.precision}
    if program.own_loop and program.valid is None:
        with harness.Guard(*parts, program.loader(), **options) as guard:  # type: ignore[arg-type]
            epochs = itertools.chain.from_iterable(itertools.repeat(guard))
            for _ in itertools.islice(epochs, program.steps):
                pass
        return
    harness.fit(
        *(*parts, program.data),
        batch_size=program.batch_size,
        max_steps=program.steps,
        shuffle=program.shuffle,
        valid=program.valid,
        metrics_fn=program.metrics,
        device="cpu",
        **options,  # type: ignore[arg-type]
    )


def with_harness(name: str, folder: Path) -> Result:
    with contextlib.suppress(Exception):  # A programming error is raised as it is.
        train(build(name), folder)
    summary = json.loads((folder / "summary.json").read_text())
    incidents, quarantine = (
        [json.loads(line) for line in (folder / f"{log}.jsonl").read_text().splitlines()]
        for log in ("incidents", "quarantine")
    )
    text = json.dumps([incidents, summary["warnings"]])
    causes = {i["cause"] for i in incidents} - {"unhealable"}
    if re.search("the (metric|model) is at fault", text):
        causes.add("evaluation")
    if "Weights change outside the optimizer" in text:
        causes.add("weight_writes")
    reproduced = None
    if summary["status"] == "failed":
        text += (folder / "postmortem/report.md").read_text()
        bundle = json.loads((folder / "postmortem/bundle.json").read_text())
        advises_the_lr = "LR that is too high" in bundle["advice"]
        causes.add(bundle["cause"] or ("divergence" if advises_the_lr else UNKNOWN))
        with contextlib.suppress(harness.InputError):  # It records no step.
            fresh = build(name)
            reproduced = harness.replay(folder, fresh.model, fresh.loss).reproduced
    return {
        "status": summary["status"],
        "causes": sorted(causes) or ["none"],
        "names_it": bool(re.search(PROGRAMS[name].names, text, re.IGNORECASE)),
        "healthy_quarantined": len({row["id"] for row in quarantine} - {*build(name).bad}),
        "reproduced": reproduced,
        "extra_steps": summary["extra_steps"],
        "said": [summary["error"], *summary["warnings"], *(i["message"] for i in incidents[:2])],
    }


def with_anomaly_mode(name: str) -> str:
    """What a plain loop tells its user."""
    program = build(name)
    try:
        with torch.autograd.detect_anomaly():
            losses = list(plain_losses(program))
        if program.valid is not None:
            with evaluating(program.model):
                batch = torch.utils.data.default_collate(list(program.valid))
                losses.append(program.loss(program.model, batch).mean().item())
    except Exception as error:
        if not (found := re.search(r"Function '(\w+)' returned nan", str(error))):
            return "the error itself"
        operation = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", found[1])
        names = PROGRAMS[name].names
        is_right = names and re.search(names, operation, re.IGNORECASE)
        return "the right operation" if is_right else "another operation"
    return "nothing" if torch.tensor(losses).isfinite().all() else "only a NaN loss"


def job(name: str) -> Result:
    with tempfile.TemporaryDirectory() as folder, silence():
        return with_harness(name, Path(folder)) | {"plain": with_anomaly_mode(name)}


def grade(name: str, result: Result) -> str:
    true, reported = {*PROGRAMS[name].causes}, {*result["causes"]}
    if result["healthy_quarantined"] or reported - true - {UNKNOWN, "none"}:
        return "false"
    if reported & true:
        return "right" if result["names_it"] else "right, without the detail"
    return "does not know" if UNKNOWN in reported else "silent"


def main() -> None:
    results = {job[0]: r for job, r in run_jobs("natural", job, [(n,) for n in PROGRAMS]).items()}
    for title, modules in SETS.items():
        own = [
            n for n, t in PROGRAMS.items() if t.build.__module__ in (m.__name__ for m in modules)
        ]
        print(f"{title}: {dict(Counter(grade(name, results[name]) for name in own))}")
        for name in (name for name in own if grade(name, results[name]) != "right"):
            print(f"  {name}: {grade(name, results[name])}, {results[name]['causes']}")

    def counted(names: list[str], key: str) -> str:
        values = (results[name][key] for name in names)
        counts = Counter(v if isinstance(v, str) else " and ".join(v) for v in values)
        return ", ".join(f"{count} {value}" for value, count in counts.most_common())

    by_cause: dict[str, list[str]] = {}
    for name, truth in PROGRAMS.items():
        by_cause.setdefault(truth.causes[0], []).append(name)
    print_table(
        ["True cause", "Programs", "Reported", "A plain loop with `detect_anomaly` shows"],
        ([c, len(n), counted(n, "causes"), counted(n, "plain")] for c, n in by_cause.items()),
    )
    replays = [r["reproduced"] for r in results.values() if r["reproduced"] is not None]
    print(f"{sum(r['healthy_quarantined'] for r in results.values())} healthy samples quarantined.")
    print(f"{sum(replays)} of {len(replays)} bundles reproduce.")


if __name__ == "__main__":
    main()
