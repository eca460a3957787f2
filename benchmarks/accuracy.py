"""What the recipes reach on 2 cores, and how long the whole command takes."""

import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks import transcription
from benchmarks.commands import an4, cifar, train
from benchmarks.jobs import SEEDS, Result, print_table, run_jobs
from benchmarks.setups import FASHION

RUNS = {
    "AN4": lambda: [f"data.train={an4()}"],
    "AN4, wav2vec2": lambda: ["model=wav2vec2", "experiment=brief_wav2vec2", f"data.train={an4()}"],
    "CIFAR-10": lambda: ["recipe=vision", f"data.train={cifar()}"],
    "CIFAR-10, vit": lambda: ["recipe=vision", "model=vit", f"data.train={cifar()}"],
    "Fashion-MNIST": lambda: ["recipe=vision", "experiment=fashion_mnist", f"data.train={FASHION}"],
}
JOBS = [(name, seed) for name in RUNS for seed in (SEEDS[:1] if "MNIST" in name else SEEDS)]
IN_USE = ("wer_with_lm", "wer_with_silence", "wer_joined", "inside")


def job(name: str, seed: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        result = train(Path(folder), *RUNS[name](), f"seed={seed}", threads=2)
        result["score"] = next(iter(result["metrics"].values()))
        if name == "AN4":
            manifests = an4() / "train.jsonl", an4() / "test.jsonl"
            result |= transcription.use(Path(folder, "run"), *manifests)
        return result


def main() -> None:
    results = run_jobs("accuracy", job, JOBS, timed=True)

    def row(name: str, key: str) -> list[str]:
        values = [100 * run[key] for (own, _), run in sorted(results.items()) if own == name]
        return [", ".join(f"{value:.1f}" for value in values), f"{fmean(values):.1f}"]

    def worst(name: str, key: str) -> str:
        return f"{max(run[key] for (own, _), run in results.items() if own == name):.1f}"

    costs = "minutes", "gb", "extra_steps"
    rows = ([name, *row(name, "score"), *(worst(name, key) for key in costs)] for name in RUNS)
    print_table(["Run", "By seed (%)", "Mean", "Minutes", "GB", "Extra steps"], rows)
    print_table(["AN4", "By seed (%)", "Mean"], ([key, *row("AN4", key)] for key in IN_USE))


if __name__ == "__main__":
    main()
