"""A speech model in use: with a language model, with added silence, and on one long file."""

import json
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from rapidfuzz.distance import Levenshtein

from benchmarks.commands import measured
from benchmarks.jobs import Result

SILENCE_S = 0.5
JOINED_S = 1800


def use(run: Path, train: Path, test: Path) -> Result:
    """`train` and `test` are manifests."""
    folder, rows = run.parent, _rows(test)
    lm = language_model([row["text"] for row in _rows(train)], folder)
    return {
        "wer_with_lm": wer(run, test, "--lm", str(lm)),
        "wer_with_silence": wer(run, _with_silence(test, folder)),
    } | joined(run, [(test.parent / row["audio_filepath"], row["text"]) for row in rows])


def language_model(texts: list[str], folder: Path) -> Path:
    """As docs/using.md says, with Debian's irstlm."""
    (folder / "text.txt").write_text("".join(f"<s> {text} </s>\n" for text in texts))
    command = ["irstlm", "tlm", "-tr=text.txt", "-n=3", "-lm=wb", "-bo=yes", "-ps=no", "-o=lm.arpa"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder / "lm.arpa"


def wer(run: Path, manifest: Path, *flags: str) -> float:
    measured(_harness("evaluate", str(run), str(manifest), *flags))
    newest = max((run / "evaluations").iterdir(), key=lambda path: int(path.name))
    return json.loads((newest / "metrics.json").read_text())["metrics"]["wer"]


def joined(run: Path, clips: list[tuple[Path, str]]) -> Result:
    """All clips, shuffled anew and with no gaps, as many times as fill half an hour."""
    rng, said, spans, at = random.Random(0), [], [], 0.0
    path, rate = run.parent / "joined.flac", soundfile.info(clips[0][0]).samplerate
    with soundfile.SoundFile(path, "w", rate, 1) as whole:
        while at < JOINED_S:
            for file, text in rng.sample(clips, len(clips)):
                whole.write(waveform := soundfile.read(file)[0])
                start, at = at, at + len(waveform) / rate
                said += text.lower().split()
                spans += [(start, at)] * len(text.split())
    output = run.parent / "timed"
    cost = measured(
        _harness("predict", str(run), str(path), "--timestamps", "--output", str(output))
    )
    words = json.loads((output / "joined.json").read_text())["words"]
    heard = [word["word"] for word in words]
    # A word's own clip is that of the word that it is aligned with, rightly heard or not.
    inside = sum(
        spans[i][0] <= words[j]["start"] and words[j]["end"] <= spans[i][1]
        for op in Levenshtein.opcodes(said, heard)
        for i, j in zip(
            range(op.src_start, op.src_end), range(op.dest_start, op.dest_end), strict=False
        )
    )
    return {
        "wer_joined": Levenshtein.distance(said, heard) / len(said),
        "inside": inside / len(heard),
        "joined_gb": cost["gb"],
    }


def _with_silence(manifest: Path, folder: Path) -> Path:
    lines = []
    for number, row in enumerate(_rows(manifest)):
        waveform, rate = soundfile.read(manifest.parent / row["audio_filepath"])
        name = f"padded-{number}.flac"
        soundfile.write(folder / name, np.pad(waveform, round(SILENCE_S * rate)), rate)
        lines.append(json.dumps({"audio_filepath": name, "text": row["text"]}) + "\n")
    (folder / "padded.jsonl").write_text("".join(lines))
    return folder / "padded.jsonl"


def _rows(manifest: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, manifest.read_text().splitlines()))


def _harness(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "harness", *arguments, "--device", "cpu"]
