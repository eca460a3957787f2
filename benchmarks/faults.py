"""Each fault on a vision and a speech model, and on the vision model beside the peers."""

from collections import Counter
from functools import partial
from statistics import fmean, stdev

from benchmarks.injection import FAULTS, FaultyData, faulty_loss
from benchmarks.jobs import SEEDS, Job, Result, compare_causes, mean_score, print_table, run_jobs
from benchmarks.setups import SETUPS
from benchmarks.trainers import (
    LIBRARIES,
    PEERS,
    Problem,
    add_gradient_noise,
    run_harness,
    run_in_host,
    run_peer,
)
from benchmarks.turns import OnStep, take_turns

MODELS = {"cnn": "Vision", "ctc_cosine": "Speech"}
ONLY_SAMPLES = ("nan_input", "bad_label", "unreadable", "late_outlier")
IN_LIBRARIES = {f"harness in {library}": library for library in LIBRARIES}
PEER_FAULTS = [fault for fault in FAULTS if fault != "fp16_overflow"]


def _problem(name: str, fault: str, seed: int) -> Problem:
    setup = SETUPS[name]
    data = FaultyData(setup, fault)
    return Problem(setup, *setup.start(seed), faulty_loss(setup, fault, data), data, seed)


def _time_by_turns(name: str, seed: int) -> Result:
    """A run for each fault. They take turns, since the machine's speed drifts."""
    problems = {fault: _problem(name, fault, seed) for fault in PEER_FAULTS}
    run_harness(_problem(name, "none", seed))  # Or one would pay for the imports.
    weights = {}

    def train(fault: str, on_step: OnStep) -> None:
        turns = {"log_every_steps": 1, "callback": lambda event, record: on_step()}
        weights[fault] = run_harness(problems[fault], None, **turns)["weights_sha256"]

    seconds = take_turns({fault: partial(train, fault) for fault in problems}, seed)
    return {"took": {fault: sum(each) for fault, each in seconds.items()}, "weights": weights}


def job(trainer: str, name: str, fault: str, seed: int) -> Result:
    if trainer == "turns":
        return _time_by_turns(name, seed)
    problem = _problem(name, fault, seed)
    if trainer in PEERS:
        return run_peer(trainer, problem)
    if trainer in IN_LIBRARIES:
        return run_in_host(IN_LIBRARIES[trainer], problem)
    if trainer == "noisy":
        add_gradient_noise(problem.model)
    # A larger loss makes the initial loss scale overflow. AdamW and clipping cancel the factor.
    if fault == "fp16_overflow":
        unscaled = problem.loss
        problem.loss = lambda model, batch: 64 * unscaled(model, batch)
    result = run_harness(problem, precision="fp16" if fault == "fp16_overflow" else "fp32")
    listed = result["quarantine_log"]
    if fault in ONLY_SAMPLES and trainer == "harness":
        told, bad = _problem(name, "none", seed), problem.data.bad
        result["told_sha256"] = run_harness(told, exclude=listed, heal=False)["weights_sha256"]
        # A sample that turns bad late is rightly loaded until then.
        result["exact_quarantine"] = bad & told.data.loaded <= {row["id"] for row in listed} <= bad
    return result | {"incidents_log": None, "quarantine_log": None}


def _extra_time(results: dict[Job, Result], name: str, fault: str) -> str:
    if fault not in PEER_FAULTS:
        return "-"  # A clean run in fp32 says nothing of how long one in fp16 should take.
    turns = [results["turns", name, "all", seed] for seed in SEEDS]
    alone = [results["harness", name, fault, seed]["weights_sha256"] for seed in SEEDS]
    if [each["weights"][fault] for each in turns] != alone:
        raise RuntimeError(f"Taking turns changed the run with {fault}.")
    if fault == "none":
        return f"{fmean(each['took'][fault] for each in turns):.1f} s"
    extra = [100 * (each["took"][fault] / each["took"]["none"] - 1) for each in turns]
    return f"{round(fmean(extra))} ± {stdev(extra):.0f}%"


def _harness_row(results: dict[Job, Result], name: str, fault: str) -> list[object]:
    runs = [results["harness", name, fault, seed] for seed in SEEDS]
    clean = [results["harness", name, "none", seed]["weights_sha256"] for seed in SEEDS]
    same = sum(
        run["weights_sha256"] == run.get("told_sha256", sha) and run.get("exact_quarantine", True)
        for run, sha in zip(runs, clean, strict=True)
    )
    causes = sum((Counter(run["incidents"]) for run in runs), Counter[str]())
    causes["overflow"] = sum(run["overflows"] for run in runs)
    return [
        FAULTS[fault],
        mean_score(runs, spread=True),
        _extra_time(results, name, fault),
        f"{same}/{len(runs)}" if same else "-",
        ", ".join(f"`{cause}`" for cause in +causes) or "-",
        f"{min(run['lr_scale'] for run in runs):.3g}",
        max(run["extra_steps"] for run in runs),
    ]


def _compare_trainers(results: dict[Job, Result]) -> None:
    for trainer in IN_LIBRARIES:
        cells, same = [("cnn", fault, seed) for fault in PEER_FAULTS for seed in SEEDS], 0
        for cell in cells:
            ours, theirs = (sorted(results[t, *cell]["incidents"]) for t in ("harness", trainer))
            same += ours == theirs
            if ours != theirs:
                print(f"{cell}: {ours}, and {theirs} with the {trainer}")
        print(f"The {trainer} records the same causes in {same} of {len(cells)} runs.")


def main() -> None:
    cells = [(name, fault) for name in MODELS for fault in FAULTS]
    jobs = [("noisy", *cell, SEEDS[0]) for cell in cells]
    jobs += [("harness", *cell, seed) for seed in SEEDS for cell in cells]
    jobs += [("turns", name, "all", seed) for seed in SEEDS for name in MODELS]
    trainers = ["harness", *IN_LIBRARIES, *PEERS]
    jobs += [(t, "cnn", f, seed) for t in trainers[1:] for f in PEER_FAULTS for seed in SEEDS]
    results = run_jobs("faults", job, jobs)
    print_table(
        ["Fault", *trainers],
        (
            [FAULTS[f], *(mean_score(results[t, "cnn", f, s] for s in SEEDS) for t in trainers)]
            for f in PEER_FAULTS
        ),
    )
    for name, title in MODELS.items():
        header = [
            title,
            "Score",
            "Extra time",
            "Exact",
            "Recorded",
            "Lowest LR scale",
            "Extra steps",
        ]
        print_table(header, (_harness_row(results, name, fault) for fault in FAULTS))
    compare_causes(results, "harness", cells)
    _compare_trainers(results)


if __name__ == "__main__":
    main()
