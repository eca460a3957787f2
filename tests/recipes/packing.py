"""Write small corpora in each format, and read a corpus back as plain values."""

import io
import json
import os
import signal
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
from PIL import Image

from tests.helpers import TINY_SPEECH, TINY_VISION, built

TEXTS = ["one two", "red door", "go left", "stop now"]
CLASSES = ["red", "green", "blue"]


def noise(number, seconds=1.0, channels=1):
    rng = np.random.default_rng(number)
    return rng.integers(-3000, 3000, (int(16000 * seconds), channels), np.int16)


def flac(number, seconds=1.0):
    soundfile.write(file := io.BytesIO(), noise(number, seconds), 16000, format="FLAC")
    return file.getvalue()


def png(number):
    pixels = np.random.default_rng(number).integers(0, 150, (12, 12, 3), np.uint8)
    pixels[..., number % 3] += 100
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def write_tar(name, members, **options):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", **options) as archive:
        for key, content in members:
            info = tarfile.TarInfo(key)
            content = content.encode() if isinstance(content, str) else content
            info.size, info.mtime = len(content), 1.5  # A fraction takes a header of its own.
            archive.addfile(info, io.BytesIO(content))
    write(name, file.getvalue())


def image_shard(name, numbers):
    pairs = (((f"{n}.cls", CLASSES[n % 3]), (f"{n}.png", png(n))) for n in numbers)
    write_tar(name, [member for pair in pairs for member in pair])


def speech_shard(name, numbers):
    pairs = (((f"{n}.flac", flac(n, 1 + n % 3)), (f"{n}.txt", TEXTS[n % 4])) for n in numbers)
    write_tar(name, [member for pair in pairs for member in pair])


def write_parquet(name, columns, features=None, **options):
    table = pa.table(columns)
    if features:
        about = json.dumps({"info": {"features": features}})
        table = table.replace_schema_metadata({"huggingface": about})
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, name, **{"row_group_size": 4} | options)


def image_parquet(name, numbers):
    columns = {
        "img": [{"bytes": png(n), "path": f"{n}.png"} for n in numbers],
        "label": [n % 3 for n in numbers],
    }
    write_parquet(name, columns, {"label": {"_type": "ClassLabel", "names": CLASSES}})


def speech(path, *options):
    return built(*TINY_SPEECH, f"data.train={path}", *options)[0]


def images(path, *options, recipe="vision"):
    return built(f"recipe={recipe}", *TINY_VISION, f"data.train={path}", *options)[0]


def whole(read, path, *options, **keywords):
    """The training samples, with none held out."""
    return read(path, f"data.valid={path}", *options, **keywords).train


def ids(samples):
    return [samples.id(index) for index in range(len(samples))]


def heard(samples):
    """Each clip's transcript and its 16-bit values."""
    waves = (samples.waveform(index).numpy() * 2**15 for index in range(len(samples)))
    return [
        (samples.label(i), wave.round().astype(np.int16).tobytes()) for i, wave in enumerate(waves)
    ]


def seen(samples):
    return [(samples.label(i), samples.pixels(i).tobytes()) for i in range(len(samples))]


def kill_at_step_30(event, record):
    """A callback. It strikes once."""
    if event == "train" and record["step"] == 30 and not Path("struck").exists():
        Path("struck").touch()
        os.kill(os.getpid(), signal.SIGKILL)
