"""Learning rates up to 1,000 times the tuned one, with healing on and off."""

from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from benchmarks.jobs import SEEDS, Job, Result, mean_score, print_table, run_jobs
from benchmarks.setups import SETUPS, STEPS
from benchmarks.trainers import PEERS, Problem, add_gradient_noise, run_harness, run_peer

RATES = (1, 2, 3, 5, 7, 10, 30, 100, 1000)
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


def plot(results: dict[Job, Result]) -> None:
    figure = Figure(figsize=(12, 5.4), layout="constrained")
    panels = list(figure.subplots(2, 4, sharey=True).flat)
    for axes, (name, setup) in zip(panels, SETUPS.items(), strict=False):
        for healing, colour in (("off", "tab:gray"), ("on", "tab:blue")):
            scores = [[results[healing, name, t, seed]["score"] for seed in SEEDS] for t in RATES]
            axes.semilogx(
                RATES, list(map(fmean, scores)), "o-", c=colour, label=f"healing {healing}"
            )
            axes.fill_between(RATES, [*map(min, scores)], [*map(max, scores)], fc=colour, alpha=0.2)
        axes.set_title(setup.title, fontsize="medium")
        axes.set_xticks(RATES, [f"x{times}" for times in RATES])
        axes.set_xticks([], minor=True)
    panels[-1].axis("off")
    panels[-1].legend(*panels[0].get_legend_handles_labels(), loc="center", frameon=False)
    figure.supxlabel("learning rate, as a multiple of the tuned one")
    figure.supylabel("score in % (mean and range of 3 seeds)")
    figure.savefig(PLOT, dpi=90)


def main() -> None:
    cells = [(times, seed) for times in RATES for seed in SEEDS]
    jobs = [(heal, name, *cell) for heal in ("on", "off") for name in SETUPS for cell in cells]
    jobs += [(peer, "cnn", *cell) for peer in PEERS for cell in cells]
    results = run_jobs("lr_sweep", job, jobs)

    def row(trainer: str, name: str) -> list[str]:
        return [mean_score((results[trainer, name, t, s] for s in SEEDS), True) for t in RATES]

    columns = [f"x{times}" for times in RATES]
    rows = []
    for name, setup in SETUPS.items():
        most = 1 + max(results["on", name, *cell]["extra_steps"] for cell in cells) / STEPS
        rows += [
            [setup.title, "off", *row("off", name), ""],
            ["", "on", *row("on", name), f"x{most:.2f}"],
        ]
    print_table(["Set-up", "Healing", *columns, "Most steps"], rows)
    print_table([SETUPS["cnn"].title, *columns], ([peer, *row(peer, "cnn")] for peer in PEERS))
    plot(results)


if __name__ == "__main__":
    main()
