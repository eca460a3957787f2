"""AN4 with broken rows and with swapped transcripts, and CIFAR-10 with flipped labels."""

import csv
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from benchmarks.commands import an4, cifar, train
from benchmarks.jobs import Result, print_table, run_jobs

BROKEN_SHARE, WRONG_SHARE = 0.03, 0.02
BREAKS = (
    *("missing", "empty file", "not audio", "truncated", "NaN", "silent", "no frames"),
    *("too short", "no transcript", "torn line"),
)


def _an4_rows() -> list[dict[str, Any]]:
    rows = map(json.loads, (an4() / "train.jsonl").read_text().splitlines())
    return [row | {"audio_filepath": str(an4() / row["audio_filepath"])} for row in rows]


def _train_an4(folder: Path, lines: list[str]) -> Result:
    (folder / "train.jsonl").write_text("\n".join(lines))
    data = f"data.train={folder}/train.jsonl", f"data.valid={an4()}/test.jsonl"
    return train(folder, *data, threads=1)


def _break(row: dict[str, Any], how: str, file: Path) -> str:
    """The row's line, after breaking it or a copy of its audio."""
    source = Path(row["audio_filepath"])
    audio, rate = soundfile.read(source)
    raw = {"empty file": b"", "not audio": b"<html>", "truncated": source.read_bytes()[:5000]}
    waves = {
        "NaN": audio * np.nan,
        "silent": audio * 0,
        "no frames": audio[:0],
        "too short": audio[:200],
    }
    if how in raw:
        file.write_bytes(raw[how])
    elif how != "missing":
        soundfile.write(file, waves.get(how, audio), rate, "FLOAT")
    line = json.dumps(
        row | {"audio_filepath": str(file)} | ({"text": None} if how == "no transcript" else {})
    )
    return line[:30] if how == "torn line" else line


def broken(folder: Path) -> Result:
    rows, unusable = _an4_rows(), set()
    lines = list(map(json.dumps, rows))
    for n, index in enumerate(
        random.Random(0).sample(range(len(rows)), round(BROKEN_SHARE * len(rows)))
    ):
        how, file = BREAKS[n % len(BREAKS)], folder / f"{index}.wav"
        lines[index] = _break(rows[index], how, file)
        unusable.add(f"train.jsonl:{index + 1}" if how == "torn line" else str(file))
    result = _train_an4(folder, lines)
    listed = {json.loads(line)["id"] for line in (folder / "run/quarantine.jsonl").open()}
    return result | {
        "wrong": len(unusable),
        "found": len(listed & unusable),
        "others": len(listed - unusable),
    }


def _found(folder: Path, wrong: set[str]) -> Result:
    with (folder / "run/suspects.csv").open(encoding="utf-8-sig") as file:
        # A row with a note is a likely error, or has a transcript that cannot fit its clip.
        called = {row["id"] for row in csv.DictReader(file) if row["note"]}
    return {"wrong": len(wrong), "found": len(called & wrong), "others": len(called - wrong)}


def swapped(folder: Path) -> Result:
    rows, rng = _an4_rows(), random.Random(0)
    pairs: list[list[dict[str, Any]]] = []
    unused = rng.sample(rows, len(rows))
    while 2 * len(pairs) < WRONG_SHARE * len(rows):
        a, b = unused.pop(), unused.pop()
        if a["text"] != b["text"]:
            a["text"], b["text"] = b["text"], a["text"]
            pairs.append([a, b])
    result = _train_an4(folder, list(map(json.dumps, rows)))
    return result | _found(folder, {row["audio_filepath"] for pair in pairs for row in pair})


def flipped(folder: Path) -> Result:
    labels = {str(file): file.parent.name for file in sorted(cifar().glob("train/*/*"))}
    rng, classes = random.Random(0), sorted(set(labels.values()))
    wrong = rng.sample(list(labels), round(WRONG_SHARE * len(labels)))
    for name in wrong:
        labels[name] = rng.choice([other for other in classes if other != labels[name]])
    with (folder / "train.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *labels.items()])
    data = f"data.train={folder}/train.csv", f"data.valid={cifar()}/test"
    result = train(folder, "recipe=vision", *data, "trainer.max_epochs=10", threads=1)
    return result | _found(folder, set(wrong))


def clean(folder: Path) -> Result:
    return _train_an4(folder, list(map(json.dumps, _an4_rows()))) | _found(folder, set())


CASES = {case.__name__: case for case in (clean, broken, swapped, flipped)}


def job(name: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        return CASES[name](Path(folder))


def main() -> None:
    results = run_jobs("bad_data", job, [(name,) for name in CASES])
    print_table(
        ["Case", "Score", "LR scale", "Spoilt", "Found", "Others listed"],
        (
            [
                name,
                next(f"{key} {value:.1%}" for key, value in run["metrics"].items()),
                *(run.get(key, "") for key in ("lr_scale", "wrong", "found", "others")),
            ]
            for (name,), run in results.items()
        ),
    )


if __name__ == "__main__":
    main()
