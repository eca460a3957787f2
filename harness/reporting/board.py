"""TensorBoard. Nothing that goes wrong here may end a run.

Curves are drawn against `tick`, the count of steps ever committed. It equals the step until the
first rollback and never goes back, because TensorBoard hides the points that a rewind passes:
the very curve that led to the rollback. After a kill it does go back, and hides the lost steps.
"""

import logging
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import summary_pb2
from torch.utils.tensorboard import FileWriter, SummaryWriter
from torch.utils.tensorboard.summary import hparams

from harness.errors import describe
from harness.reporting.summary import Summary

log = logging.getLogger(__name__)

HEALTH = ("lr_scale", "grad_norm", "clip_rate", "loss_scale", "incidents")


class Board:
    folder: Path  # Once it is open.

    def __init__(self, best_metric: str) -> None:
        self.finals = list(dict.fromkeys([best_metric, "loss", "lr_scale", "incidents"]))
        self.parameters: dict[str, Any] = {}
        self.writer: Any = None
        self.failure: Exception | None = None  # The first.

    @contextmanager
    def guarded(self) -> Iterator[Any]:
        try:
            yield self.writer
        except Exception as error:
            if not self.failure:
                log.warning("TensorBoard will lack some of this run: %s", describe(error))
            self.failure = self.failure or error

    @contextmanager
    def running(self) -> Iterator[None]:
        """Close the writer when the block ends, and silence its thread's tracebacks until then.

        The thread's error is raised again by the next call of the writer, and `guarded` reports it.
        """
        show = threading.excepthook

        def hook(failed: threading.ExceptHookArgs) -> None:
            if not type(failed.thread).__module__.startswith("tensorboard."):
                show(failed)

        threading.excepthook = hook
        try:
            yield
        finally:
            self._close()
            threading.excepthook = show

    def open(self, folder: Path, tick: int) -> None:
        self._close()
        self.folder = folder
        with self.guarded():
            resumed = tick + 1 if self.folder.exists() else None
            # TensorBoard orders a run's files by name, and names tell only whole seconds apart.
            if any(self.folder.glob(f"*.tfevents.{int(time.time())}.*")):
                time.sleep(1 - time.time() % 1)
            self.writer = SummaryWriter(str(self.folder), purge_step=resumed, flush_secs=10)
            self.writer.add_custom_scalars(_layout(self.finals[0]))

    def _close(self) -> None:
        if self.writer:
            with self.guarded() as writer:
                writer.close()
        self.writer = None

    def scalars(self, split: str, values: Mapping[str, float], tick: int) -> None:
        def tag(name: str) -> str:
            if "/" in name:  # A family such as recall/CLASS gets a section of its own.
                return f"{split}_{name}"
            return f"health/{name}" if split == "train" and name in HEALTH else f"{split}/{name}"

        self.add({tag(name): value for name, value in values.items()}, tick)

    def layers(self, names: Sequence[str], sizes: Sequence[float], tick: int) -> None:
        """`sizes` as `ModelStats.layer_sizes` gives them."""
        values = {}
        for place, name in enumerate(names):
            gradient, weight, update = sizes[place :: len(names)]
            values[f"layer_gradient/{name}"] = gradient
            if weight:
                values[f"layer_update/{name}"] = update / weight
        self.add(values, tick)

    def add(self, values: Mapping[str, float], tick: int) -> None:
        """As one event: the writer's thread opens its file for each, and competes for the GIL."""
        with self.guarded() as writer:
            scalars = [{"tag": tag, "simple_value": float(v)} for tag, v in values.items()]
            writer.file_writer.add_summary(summary_pb2.Summary(value=scalars), tick)

    def incident(self, number: int, incident: Mapping[str, Any], count: int, tick: int) -> None:
        with self.guarded() as writer:
            if count == 1:
                writer.add_scalar(f"incidents/{incident['cause']}", 0, tick)
            writer.add_scalar(f"incidents/{incident['cause']}", count, tick)
            # Indented, so that Markdown shows it as it is.
            text = "    " + " ".join(incident["message"].splitlines())
            writer.add_text(
                f"incidents/{number:04d}" if number <= 50 else "incidents/later", text, tick
            )

    def end(self, summary: Summary, tick: int) -> None:
        values = {"lr_scale": summary.lr_scale, "incidents": sum(summary.incidents.values())}
        values |= summary.metrics
        self.scalars("final", {n: values[n] for n in self.finals if n in values}, tick)
        if summary.status != "interrupted":
            with self.guarded():
                self._hparams(summary)

    def _hparams(self, summary: Summary) -> None:
        """Every run of a sweep must name the same columns: TensorBoard shows one run's for all."""
        values = {
            key: value if isinstance(value, int | float) else str(value)
            for key, value in self.parameters.items()
        }
        values |= {"status": summary.status, "lr_used": summary.lr}
        finals = {f"final/{name}": 0.0 for name in self.finals if "/" not in name}
        # TensorBoard keeps the first values that it meets, so a resumed run replaces their file.
        for earlier in self.folder.glob("*.hparams"):
            earlier.unlink()
        self.writer.flush()
        with closing(FileWriter(str(self.folder), filename_suffix=".hparams")) as writer:
            for event in hparams(values, finals):
                writer.add_summary(event)


def _layout(best_metric: str) -> dict[str, Any]:
    def chart(*patterns: str) -> list[Any]:
        return ["Multiline", [f"^{pattern}$" for pattern in patterns]]

    return {
        "Overview": {
            "loss": chart("train/loss", "valid/loss"),
            best_metric if best_metric != "loss" else "validation": chart(f"valid/{best_metric}"),
            "learning rate": chart("train/lr"),
        },
        "Health": {
            "incidents": chart("health/incidents"),
            "LR scale": chart("health/lr_scale"),
            "gradient norm": chart("health/grad_norm"),
            "gradient by layer": chart("layer_gradient/.*"),
            "update by layer, against its weights": chart("layer_update/.*"),
        },
        "Resources": {
            "memory in MB": chart("memory_mb/.*"),
            "a step's time in ms": chart("time_ms/.*"),
        },
    }
