"""`harness export`: write a trained model for use without this package."""

import tempfile
from pathlib import Path

from harness.cli.published import RECIPE_FILE
from harness.cli.trained import Trained, make_folder, unused
from harness.cli.trust import note_own_export
from harness.errors import InputError
from harness.process.output import say
from harness.state import files
from harness.state.schemas import FORMATS


def export(run: Path, output: Path | None, best: bool, trust: bool, onnx: bool) -> int:
    trained = Trained.load(run, best, trust)
    if not trained.home:
        raise InputError(f"{run} is no run, so there is nothing to export. Give a run folder.")
    output = unused(output or trained.home / ("export-onnx" if onnx else "export"))
    make_folder(output)
    with tempfile.TemporaryDirectory(dir=output) as aside:  # A failure then leaves no files.
        (trained.task.export_onnx if onnx else trained.task.export)(Path(aside))
        about = {"step": trained.step, "recipe": trained.config["recipe"], "labels": trained.labels}
        text = files.to_json({"format": FORMATS["export"]} | about, indent=2)
        files.write_text(Path(aside, RECIPE_FILE), text)
        for program in Path(aside).glob("*.pt2"):
            note_own_export(program)
        names = sorted(file.rename(output / file.name).name for file in Path(aside).iterdir())
    say(f"Wrote the weights of step {trained.step} to {output}: {', '.join(names)}")
    return 0
