"""AN4 and the CIFAR subset, packed by each format's own tool: the same samples, and how fast?"""

import io
import json
import os
import shutil
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import soundfile
from harness.recipes.shards import parts
from PIL import Image

from benchmarks.jobs import print_table
from harness.cli.build import build_for_training
from harness.cli.hydra_app import config_of
from harness.data.sampler import BatchSampler
from harness.data.samples import flatten

Listed = list[tuple[Path, str]]  # Each file, and its transcript or class.
REPEATS = 5


def _an4() -> Listed:
    folder = Path(os.environ["AN4"]).absolute()
    rows = map(json.loads, (folder / "train.jsonl").read_text().splitlines())
    return [(folder / row["audio_filepath"], row["text"]) for row in rows]


def _cifar() -> Listed:
    files = sorted(Path(os.environ["CIFAR10"]).absolute().glob("train/*/*.jpg"))
    return [(file, file.parent.name) for file in files]


def _webdataset(listed: Listed, folder: Path, is_speech: bool) -> None:
    import webdataset

    pattern = str(folder / "train-%04d.tar")
    with webdataset.ShardWriter(pattern, maxcount=len(listed) // 7, verbose=0) as writer:
        for number, (file, label) in enumerate(listed):
            files = {
                file.suffix[1:]: file.read_bytes(),
                "txt" if is_speech else "label": label.encode(),
            }
            writer.write({"__key__": f"{number:06}"} | files)


def _parquet(listed: Listed, folder: Path, is_speech: bool) -> None:
    import datasets
    import pyarrow

    media = [{"bytes": file.read_bytes(), "path": file.name} for file, _ in listed]
    labels: list[Any] = [label for _, label in listed]
    names = sorted(set(labels))
    features = {"audio": datasets.Audio(decode=False), "text": datasets.Value("string")}
    if not is_speech:
        features = {"img": datasets.Image(), "label": datasets.ClassLabel(names=names)}
        labels = list(map(names.index, labels))
    table = pyarrow.table(dict(zip(features, (media, labels), strict=True)))
    dataset = datasets.Dataset(table).cast(datasets.Features(features))
    for number in range(3):
        dataset.shard(3, number).to_parquet(folder / f"train-{number:05}-of-00003.parquet")


def _metadata(listed: Listed, folder: Path, is_speech: bool) -> None:
    """No tool writes this layout."""
    with (folder / "metadata.jsonl").open("w") as table:
        for number, (file, label) in enumerate(listed):
            shutil.copyfile(file, folder / (name := f"{number}{file.suffix}"))
            print(
                json.dumps({"file_name": name, "text" if is_speech else "label": label}), file=table
            )


def _lhotse_manifests(listed: Listed) -> tuple[Any, Any]:
    import lhotse

    recordings = [lhotse.Recording.from_file(file) for file, _ in listed]
    supervisions = (
        lhotse.SupervisionSegment(r.id, r.id, 0, r.duration, text=text, speaker=r.id.split("-")[1])
        for r, (_, text) in zip(recordings, listed, strict=True)
    )
    return lhotse.RecordingSet.from_recordings(recordings), lhotse.SupervisionSet.from_segments(
        supervisions
    )


def _lhotse(listed: Listed, folder: Path, is_speech: bool) -> None:
    import lhotse

    cuts = lhotse.CutSet.from_manifests(*_lhotse_manifests(listed))
    cuts.to_file(folder / "an4_cuts_train.jsonl.gz")


def _kaldi(listed: Listed, folder: Path, is_speech: bool) -> None:
    """For any file but a WAV, Lhotse's export writes an ffmpeg command."""
    from lhotse.kaldi import export_to_kaldi

    (folder / "wav").mkdir()
    waves = [(folder / "wav" / f"{file.stem}.wav", text) for file, text in listed]
    for (file, _), (wave, _) in zip(listed, waves, strict=True):
        soundfile.write(wave, *soundfile.read(file, dtype="int16"))
    export_to_kaldi(*_lhotse_manifests(waves), folder)


PACKERS = {
    "WebDataset (`ShardWriter`)": _webdataset,
    "Parquet (`datasets`)": _parquet,
    "`metadata.jsonl`": _metadata,
    "Lhotse (`CutSet`)": _lhotse,
    "Kaldi (Lhotse's export)": _kaldi,
}


def read(path: Path, is_speech: bool) -> Any:
    recipe = f"recipe={'ctc_speech' if is_speech else 'vision'}"
    config = config_of([recipe, f"data.train={path}", f"data.valid={path}", "data.cache_gb=0"])
    assert config is not None
    return build_for_training(config)[0].train


def contents(samples: Any) -> Counter[tuple[str, bytes]]:
    """Each sample's label with its decoded waveform or pixels."""
    decode = samples.pixels if hasattr(samples, "pixels") else lambda i: samples.waveform(i).numpy()
    return Counter((samples.label(i), decode(i).tobytes()) for i in range(len(samples)))


def _ours(samples: Any) -> Iterator[bytes]:
    """One shuffled epoch."""
    parts.forget()
    sampler = BatchSampler(samples, 32, 1, seed=0)
    for step in range(sampler.steps_per_epoch):
        for draw in flatten(sampler.layout(step)):
            row = samples.rows[draw.sample]
            yield parts.read(row.file, row.part)


def _theirs(folder: Path, ending: str) -> Iterator[bytes]:
    import webdataset

    shards = webdataset.WebDataset(sorted(map(str, folder.iterdir())), shardshuffle=100)
    return (sample[ending] for sample in shards.shuffle(1000))


def _per_second(
    contents: Iterator[bytes], decode: Callable[[bytes], object], folder: Path
) -> float:
    for shard in folder.iterdir():  # Out of the page cache.
        with shard.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    return sum(1 for _ in map(decode, contents)) / (time.perf_counter() - start)


def _speeds(folder: Path, is_speech: bool) -> Iterator[list[str]]:
    def decoded(content: bytes) -> object:
        return (
            soundfile.read(io.BytesIO(content))
            if is_speech
            else Image.open(io.BytesIO(content)).load()
        )

    samples, ending = read(folder, is_speech), "flac" if is_speech else "jpg"
    for name, decode in ("bytes", len), ("decoded", decoded):
        pairs = [
            [
                _per_second(each, decode, folder)
                for each in (_ours(samples), _theirs(folder, ending))
            ]
            for _ in range(REPEATS)
        ]
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        yield [name, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"]


def main() -> None:
    same, speeds = [], []
    loose = Path(os.environ["AN4"], "train.jsonl"), Path(os.environ["CIFAR10"], "train")
    for corpus, listed, path in zip(("AN4", "CIFAR"), (_an4(), _cifar()), loose, strict=True):
        is_speech = corpus == "AN4"
        expected = contents(read(path, is_speech))
        for name, pack in list(PACKERS.items())[: None if is_speech else 3]:
            with tempfile.TemporaryDirectory() as folder:
                pack(listed, Path(folder), is_speech)
                found = contents(read(Path(folder), is_speech))
                same.append([corpus, name, found.total(), (found & expected).total()])
                if pack is _webdataset:
                    speeds += [[corpus, *row] for row in _speeds(Path(folder), is_speech)]
    print_table(["Corpus", "Format", "Samples", "Equal to a loose one"], same)
    print_table(["Corpus", "Samples per second", "harness", "webdataset", "Ratio"], speeds)


if __name__ == "__main__":
    main()
