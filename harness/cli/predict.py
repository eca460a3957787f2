"""`harness predict`: what a trained model makes of files, folders and manifests."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from harness.cli.compose import for_other_data
from harness.cli.trained import Trained, make_folder, unused
from harness.errors import EXIT_FAILED, InputError
from harness.process.output import CONTROLS, printable, say, say_error
from harness.reporting.subtitles import to_srt
from harness.state import files
from harness.state.run_folder import FORMAT
from harness.step.transcriber import Transcriber
from harness.tasks.recipe import Row


def predict(
    run: Path,
    inputs: list[str],
    best: bool,
    log_probs: Path | None,
    timestamps: str | None,
    output: Path | None,
    device: str,
    trust: bool,
    **search_flags: Any,
) -> int:
    """Prints a line for each sample, and exits with 1 if any could not be read."""
    overrides = [text for text in inputs if re.match(r"data\.[\w.]+=", text)]
    if not (paths := [Path(text) for text in inputs if text not in overrides]):
        raise InputError("Give the files, folders or manifests to predict on.")
    if output and not timestamps:
        raise InputError("--output is for the files of --timestamps. Give that too.")
    trained = Trained.load(run, best, trust)
    task = trained.transcriber("--timestamps") if timestamps else trained.task
    trained.decode_with(search_flags)
    data = for_other_data(trained.config["data"], overrides)
    data.cache_gb = 0
    samples = trained.recipe.read_files(paths, data, trained.labels)
    if timestamps == "srt" and len(samples) > 1 and not output:
        raise InputError("Each recording needs an SRT file of its own. Give --output FOLDER.")
    task.prepare(samples)
    for folder in filter(None, (log_probs, output)):
        make_folder(unused(folder))

    scorer, written, failed = trained.scorer(data, device), {}, False
    if isinstance(task, Transcriber):
        rows = task.transcribe(samples, scorer, bool(log_probs))
    else:
        rows = scorer.predict(samples)
    for number, row in enumerate(rows):
        name = str(samples.id(number) if trained.recipe.lists_inputs else paths[number])
        stem = Path(name).stem[:100]
        if "problem" in row:
            say_error(f"{name}: {row['problem']}")
            failed = True
            continue
        if not timestamps:
            say(f"{name}\t{row['prediction']}")
        elif not output:
            print(_timed(name, row, timestamps), end="")
        else:
            path = output / f"{stem}.{timestamps}"  # Players look for the recording's own name.
            path = path.with_stem(f"{stem}-{number:04d}") if path.exists() else path
            files.write_text(path, _timed(name, row, timestamps))
            say(f"{name}\t{path}")
        if log_probs:
            written[name] = f"{number:04d}-{stem}.npy"
            np.save(log_probs / written[name], row["log_probs"].numpy())
    if log_probs:
        index = {"format": FORMAT, "outputs": list(task.outputs()), "files": written}
        files.write_text(log_probs / "index.json", files.to_json(index, indent=2))
    return EXIT_FAILED if failed else 0


def _timed(name: str, row: Row, kind: str) -> str:
    if kind == "srt":
        return printable(to_srt(row["words"]))
    words = [
        {"word": text.strip(), "start": round(start, 3), "end": round(end, 3)}
        | {"confidence": round(confidence, 3)}
        for text, start, end, confidence in row["words"]
    ]
    line = json.dumps({"id": name, "text": row["prediction"], "words": words}, ensure_ascii=False)
    return CONTROLS.sub(lambda control: f"\\u{ord(control[0]):04x}", line) + "\n"
