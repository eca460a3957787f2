"""`harness export`: write a trained model for use without this package."""

import tempfile
from pathlib import Path

from harness.cli.trained import Trained, make_folder, unused
from harness.process.output import say


def export(run: Path, output: Path | None, best: bool, trust: bool, onnx: bool) -> int:
    trained = Trained.load(run, best, trust)
    output = unused(output or trained.home / ("export-onnx" if onnx else "export"))
    make_folder(output)
    with tempfile.TemporaryDirectory(dir=output) as aside:  # A failure then leaves no files.
        (trained.task.export_onnx if onnx else trained.task.export)(Path(aside))
        names = sorted(file.rename(output / file.name).name for file in Path(aside).iterdir())
    say(f"Wrote the weights of step {trained.saved['step']} to {output}: {', '.join(names)}")
    return 0
