"""Figures of validation results, for TensorBoard."""

from collections import Counter
from typing import Any

import numpy as np

from harness.tasks.answers import differs
from harness.tasks.recipe import Row

from .images import ImageSamples

MISTAKES = (3, 6)  # Rows and columns.
MAX_CLASSES = 25  # In the confusion matrix: those with the most mistakes.


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure  # Slow to import.

    return Figure(figsize=(width, height), dpi=80)


def _caption(text: str) -> str:
    return (text if len(text) <= 22 else text[:21] + "…").replace("$", r"\$")


def show_mistakes(board: Any, tick: int, samples: ImageSamples, rows: list[Row]) -> None:
    """The wrong predictions with the highest loss."""
    wrong = [
        index
        for index, row in enumerate(rows)
        if "loss" in row and differs(samples.label(index), row["prediction"])
    ]
    if not wrong:
        return
    figure, (height, width) = _figure(10, 6), MISTAKES
    worst = sorted(wrong, key=lambda index: -rows[index]["loss"])[: height * width]
    canvas = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    canvas.set_axis_off()
    for place, index in enumerate(worst):
        top, left = divmod(place, width)
        extent = left + 0.08, left + 0.92, top + 0.72, top + 0.02
        canvas.imshow(samples.pixels(index).transpose(1, 2, 0), extent=extent, aspect="auto")
        text = f"is {_caption(samples.label(index))}\nsaid {_caption(rows[index]['prediction'])}"
        canvas.text(left + 0.5, top + 0.75, text, ha="center", va="top", fontsize=9)
    board.add_figure("examples/misclassified", figure, tick)


def confusion(rows: list[Row]) -> Any:
    pairs = Counter((row["label"], row["prediction"]) for row in rows if "prediction" in row)
    mistakes: Counter[str] = Counter()
    for (label, guess), count in pairs.items():
        mistakes.update(dict.fromkeys((label, guess), count * (label != guess)))
    names = sorted(name for name, _ in mistakes.most_common(MAX_CLASSES))
    counts = np.array([[pairs[label, guess] for guess in names] for label in names], ndmin=2)
    figure = _figure(7, 7)
    axes = figure.add_axes((0.22, 0.22, 0.75, 0.75), xlabel="prediction", ylabel="label")
    axes.imshow(counts / counts.sum(1, keepdims=True).clip(min=1), cmap="Blues", vmin=0, vmax=1.6)
    axes.set_xticks(range(len(names)), map(_caption, names), rotation=60, ha="right")
    axes.set_yticks(range(len(names)), map(_caption, names))
    for y, x in zip(*counts.nonzero(), strict=True):
        axes.text(x, y, counts[y, x], ha="center", va="center", fontsize=8)
    return figure
