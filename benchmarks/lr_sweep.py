"""Learning rates up to 1,000 times the tuned one, with healing on and off."""

from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from benchmarks.jobs import SEEDS as PEER_SEEDS
from benchmarks.jobs import Job, Result, compare_causes, mean_score, print_table, run_jobs
from benchmarks.setups import SETUPS, STEPS
from benchmarks.trainers import PEERS, Problem, add_gradient_noise, run_harness, run_peer

RATES = (1, 2, 3, 5, 7, 10, 30, 100, 1000)
SEEDS = (0,)  # Each further one takes another 25 minutes of one core.
TICKS = (1, 3, 10, 30, 100, 1000)
PEER_RATES = (1, 10, 30, 100, 1000)
LOW_POINTS = 3  # A cell that ends further below the tuned one has to warn.
PLOT = Path(__file__).parent.parent / "docs" / "lr-sweep.png"


def job(trainer: str, name: str, times: int, seed: int) -> Result:
    setup = SETUPS[name]
    problem = Problem(setup, *setup.start(seed, times), setup.loss, setup.data(), seed)
    if trainer in PEERS:
        return run_peer(trainer, problem)
    if trainer == "noisy":
        add_gradient_noise(problem.model)
    result = run_harness(problem, heal=trainer != "off")
    if result["score"] is None:  # It stopped on a NaN, and these are the weights that it left.
        result["score"] = setup.score(problem.model)
    return result


def warns(results: dict[Job, Result], name: str, times: int) -> bool:
    return any(results["on", name, times, seed]["warnings"] for seed in SEEDS)


def silent_losses(results: dict[Job, Result], name: str) -> list[str]:
    """The cells in which the runs that do not warn end far below the tuned ones."""
    found = []
    for times in RATES:
        pairs = [(results["on", name, times, s], results["on", name, 1, s]) for s in SEEDS]
        gaps = [tuned["score"] - run["score"] for run, tuned in pairs if not run["warnings"]]
        if gaps and fmean(gaps) > LOW_POINTS:
            found.append(f"{name} x{times} by {fmean(gaps):.1f}")
    return found


def plot(results: dict[Job, Result]) -> None:
    figure = Figure(figsize=(12, 10.4), layout="constrained")
    panels = list(figure.subplots(4, 4, sharey=True).flat)
    for axes, (name, setup) in zip(panels, SETUPS.items(), strict=False):
        for healing, colour in (("off", "tab:gray"), ("on", "tab:blue")):
            scores = [[results[healing, name, t, seed]["score"] for seed in SEEDS] for t in RATES]
            axes.semilogx(
                RATES, list(map(fmean, scores)), "o-", c=colour, label=f"healing {healing}"
            )
            axes.fill_between(RATES, [*map(min, scores)], [*map(max, scores)], fc=colour, alpha=0.2)
        warned = [t for t in RATES if warns(results, name, t)]
        means = [fmean(results["on", name, t, seed]["score"] for seed in SEEDS) for t in warned]
        axes.semilogx(warned, means, "o", c="tab:orange", label="on, with a warning")
        axes.set_title(setup.title, fontsize="medium")
        axes.set_xticks(TICKS, [f"x{times}" for times in TICKS])
        axes.set_xticks([], minor=True)
    for axes in panels[len(SETUPS) :]:
        axes.axis("off")
    panels[-1].legend(*panels[0].get_legend_handles_labels(), loc="center", frameon=False)
    figure.supxlabel("learning rate, as a multiple of the tuned one")
    figure.supylabel("score in %")
    figure.savefig(PLOT, dpi=90)


def main() -> None:
    cells = [(name, times) for name in SETUPS for times in RATES]
    jobs = [(heal, *cell, seed) for seed in SEEDS for heal in ("on", "off") for cell in cells]
    jobs += [("noisy", *cell, SEEDS[0]) for cell in cells]
    peers = [(peer, "cnn", t, seed) for peer in PEERS for t in PEER_RATES for seed in PEER_SEEDS]
    results = run_jobs("lr_sweep", job, jobs + peers)
    report(results)
    print_table(
        [SETUPS["cnn"].title, *(f"x{times}" for times in PEER_RATES)],
        (
            [peer, *(_score(results, peer, "cnn", t, PEER_SEEDS) for t in PEER_RATES)]
            for peer in PEERS
        ),
    )


def report(results: dict[Job, Result]) -> None:
    rows = []
    for name, setup in SETUPS.items():
        extra = max(results["on", name, t, seed]["extra_steps"] for t in RATES for seed in SEEDS)
        on = [_score(results, "on", name, t) + " W" * warns(results, name, t) for t in RATES]
        rows += [
            [setup.title, "off", *(_score(results, "off", name, t) for t in RATES), ""],
            ["", "on", *on, f"x{1 + extra / STEPS:.2f}"],
        ]
    print_table(["Set-up", "Healing", *(f"x{times}" for times in RATES), "Most steps"], rows)
    silent = [cell for name in SETUPS for cell in silent_losses(results, name)]
    print(f"Over {LOW_POINTS} points low without a warning: {', '.join(silent) or 'none'}.")
    warned = [(name, t) for name in SETUPS for t in RATES if warns(results, name, t)]
    costs = [_cost(results, *cell) for cell in warned]
    print(
        f"Of {len(costs)} cells that warn, {sum(cost > 1 for cost in costs)} are over a point low."
    )
    compare_causes(results, "on", [(name, times) for name in SETUPS for times in RATES])
    plot(results)


def _cost(results: dict[Job, Result], name: str, times: int) -> float:
    """In points, against the tuned rate."""
    tuned, own = ([results["on", name, t, seed]["score"] for seed in SEEDS] for t in (1, times))
    return fmean(tuned) - fmean(own)


def _score(
    results: dict[Job, Result], trainer: str, name: str, times: int, seeds: tuple[int, ...] = SEEDS
) -> str:
    return mean_score((results[trainer, name, times, seed] for seed in seeds), spread=True)


if __name__ == "__main__":
    main()
