"""Files for a person to look at: the lead-up as a plot, and the offending samples."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path

from harness.data.previews import picture_of
from harness.data.samples import Draw
from harness.data.source import BatchSource
from harness.errors import describe
from harness.state import files
from harness.state.packing import pack
from harness.state.tensor_files import save_tensors
from harness.step.result import StepResult
from harness.tensors import nest
from harness.tracing.finding import statistics

MAX_SAMPLES = 8
MAX_SAMPLE_BYTES = 20 * 2**20
NOTABLE_GROWTH = 2.0


def layer_growth(
    names: Sequence[str], history: Sequence[StepResult]
) -> dict[str, dict[int, float]]:
    """Each weight's norm by step, against its first one. Those that doubled first come first."""
    readings = {o.step: o.readings["weights"] for o in history if o.readings.get("weights")}
    first = next(iter(readings.values()), [])
    curves = {
        name: {step: norms[i] / first[i] for step, norms in readings.items()}
        for i, name in enumerate(names[: len(first)])
        if first[i] > 0
    }
    return dict(sorted(curves.items(), key=lambda c: (doubled_at(c[1]), -max(c[1].values()))))


def doubled_at(curve: dict[int, float]) -> float:
    return min((s for s, ratio in curve.items() if ratio > NOTABLE_GROWTH), default=math.inf)


def plot_lead_up(
    path: Path, history: Sequence[StepResult], growth: dict[str, dict[int, float]]
) -> None:
    from matplotlib.figure import Figure  # Slow to import, and a healthy run never needs it.

    figure = Figure(figsize=(10, 6), layout="constrained")
    loss, norm, lr, layers = figure.subplots(2, 2, sharex=True).flat
    steps = [o.step for o in history]
    curves = {
        loss: ("loss", [o.loss for o in history]),
        norm: ("gradient norm", [o.grad_norm for o in history]),
        lr: ("learning rate", [o.lr for o in history]),
    }
    for axes, (title, values) in curves.items():
        axes.plot(steps, values, marker=".", markersize=3)
        axes.set_title(title)
        if min(values) > 0 and max(values) > 100 * min(values):
            axes.set_yscale("log")
    for name, curve in list(growth.items())[:5]:
        layers.semilogy(list(curve), list(curve.values()), label=name.replace("$", r"\$"))
    layers.set_title("weight norm against its first reading")
    if growth:
        layers.legend(fontsize="small")
    lr.set_xlabel("step")
    layers.set_xlabel("step")
    figure.savefig(path, dpi=90)


def export_samples(folder: Path, source: BatchSource, step: int, draws: list[Draw]) -> list[str]:
    """Copy each sample's file, and write what the model saw of it. Returns the files' names."""
    if not draws:
        return []
    folder.mkdir()
    for draw in draws[:MAX_SAMPLES]:
        stem, file = f"{draw.sample}", source.file(draw.sample)
        if file and file.is_file() and file.stat().st_size <= MAX_SAMPLE_BYTES:
            shutil.copyfile(file, folder / f"{stem}-{file.name[-100:]}")
        lines = [f"sample {source.id(draw.sample)}"]
        try:
            item = source.sample(step, draw)
        except Exception as error:
            lines.append(f"It does not load: {describe(error)}")
        else:
            tensors = list(nest.tensors(nest.as_tensors(item)))
            lines += [f"{name or 'tensor'}: {statistics(t)}" for name, t in tensors]
            lines.append(f"\n{item!r:.4000}")
            if nest.bytes_in(tensors) <= MAX_SAMPLE_BYTES:
                save_tensors(folder / f"{stem}.pt", {"sample": pack(item)})
                if tensors and (picture := picture_of(tensors[0][1])):
                    picture.save(folder / f"{stem}.png")
        files.write_text(folder / f"{stem}.txt", "\n".join(lines) + "\n")
    return sorted(path.name for path in folder.iterdir())
