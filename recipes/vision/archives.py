"""Images in arrays: the MNIST family's and CIFAR's files, and those of NumPy and MATLAB.

Not torchvision.datasets: it needs its own unpacked folder layout, and cannot read binary CIFAR.
"""

import gzip
import io
import math
import pickle
import re
import tarfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from harness.errors import InputError, describe

from .. import listing
from ..unpacked.names import EVAL, TEST, TRAIN, VALID, split_in
from . import matlab
from .manifest import IMAGE_SUFFIXES, ImageRow, InMemoryImages

IDX_IMAGES = re.compile(r"(.*)(train|t10k|test)-images[-.]idx3-ubyte(\.gz)?")
CIFAR_FILES = {
    "train": re.compile(r"(data_batch_\d|train)(\.bin)?"),
    "test": re.compile(r"(test_batch|test)(\.bin)?"),
    "names": re.compile(r"batches\.meta(\.txt)?|meta|fine_label_names\.txt"),
}
ARRAY_SUFFIXES = (".npy", ".npz", ".mat", ".bin")
CIFAR_BYTES = 3 * 32 * 32
DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    LookupError,
    zlib.error,
    pickle.PickleError,
    tarfile.TarError,
)


def read_archive(path: Path, split: str) -> InMemoryImages | None:
    """The "train" or "test" images at `path`. None if it holds no such files."""
    try:
        return _idx(path, split) or _cifar(path, split) or _arrays(path, split)
    except InputError:
        raise
    except DAMAGE as error:
        raise InputError(f"{path} is damaged ({describe(error)}). Download it again.") from None


def _files(path: Path) -> list[Path]:
    """The files in `path`, and in the subfolder that unpacking or torchvision creates."""
    if not path.is_dir():
        return [path]
    inner = [*path.glob("raw/*"), *path.glob("*/raw/*-ubyte*"), *path.glob("cifar-10*/*")]
    return sorted(file for file in [*path.iterdir(), *inner] if file.is_file())


def _in_memory(split: str, pixels: np.ndarray, labels: list[str]) -> InMemoryImages:
    if len(pixels) != len(labels):
        raise ValueError(f"{len(pixels)} images have {len(labels)} labels")
    rows = (ImageRow(f"{split}/{i}", "", (label,)) for i, label in enumerate(labels))
    return InMemoryImages(rows, partial(_from_array, pixels))


def _from_array(pixels: np.ndarray, name: str) -> Image.Image:
    return Image.fromarray(pixels[int(name.rpartition("/")[2])])


def _idx(path: Path, split: str) -> InMemoryImages | None:
    found = {
        match[1]: file
        for file in _files(path)
        if (match := IDX_IMAGES.fullmatch(file.name))
        and ((match[2] == "train") == (split == "train") or file == path)
    }
    if not found:
        return None
    if len(found) > 1:
        raise InputError(
            f"{path} holds several data sets. Give one, such as {max(found.values())}."
        )
    ((prefix, file),) = found.items()
    name = file.name.replace("images", "labels").replace("idx3", "idx1").removesuffix(".gz")
    labels = next((p for p in map(file.with_name, (name, f"{name}.gz")) if p.is_file()), None)
    if labels is None:
        raise InputError(f"{file} has no {name} beside it. Download that too.")
    pixels = _idx_array(file)
    if prefix.startswith("emnist"):  # Stored by columns.
        pixels = pixels.transpose(0, 2, 1)
    return _in_memory(split, pixels, list(map(str, _idx_array(labels).tolist())))


def _idx_array(file: Path) -> np.ndarray:
    raw = file.read_bytes()
    raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
    if raw[:3] != b"\0\0\x08":
        raise ValueError(f"{file.name} is not an IDX file of bytes")
    shape = np.frombuffer(raw, ">u4", raw[3], offset=4).tolist()
    return np.frombuffer(raw, np.uint8, math.prod(shape), offset=4 + 4 * len(shape)).reshape(shape)


def _arrays(path: Path, split: str) -> InMemoryImages | None:
    """An array of images and one of labels, whose files or keys are named after their split."""
    files = [file for file in _files(path) if file.suffix in ARRAY_SUFFIXES]
    if not files or any(f.lower().endswith(IMAGE_SUFFIXES) for f in listing.visible_files(path)):
        return None
    for wanted in [TRAIN] if split == "train" else [VALID, EVAL, TEST]:
        arrays = [array for file in files for array in _arrays_of(file, wanted)]
        labels = min(arrays, key=lambda array: array.size, default=np.zeros(0)).squeeze()
        if len(arrays) > 1 and labels.ndim == 1 and len(labels):
            pixels = _as_images(max(arrays, key=lambda array: array.size), len(labels))
            return _in_memory(split, pixels, [str(n).removesuffix(".0") for n in labels.tolist()])
    return None


def _arrays_of(file: Path, split: str) -> list[np.ndarray]:
    named = split_in(file.name)
    if named not in (split, None):
        return []
    if file.suffix == ".bin":
        return [np.fromfile(file, np.uint8)] if named else []
    content = matlab.read_arrays(file) if file.suffix == ".mat" else np.load(file)
    content = {"": content} if isinstance(content, np.ndarray) else content
    return [content[key] for key in content if (named or split_in(key)) == split]


def _as_images(array: np.ndarray, count: int) -> np.ndarray:
    """As [images, height, width] and perhaps colours. MATLAB has the images last."""
    if array.ndim == 1:  # Bare bytes, as MATLAB writes square colour images.
        side = math.isqrt(array.size // count // 3)
        array = np.moveaxis(array.reshape((side, side, 3, count), order="F"), -1, 0)
    elif array.shape[0] != count or array.shape[2:] == (3, count):
        array = np.moveaxis(array, -1, 0)
    if array.ndim == 4 and array.shape[-1] > 4:
        array = np.moveaxis(array, 1, -1)
    if array.dtype != np.uint8 or array.ndim not in (3, 4):
        raise InputError(
            f"An array of {array.dtype} {list(array.shape)} is no set of 8-bit images. Convert it."
        )
    return array[..., 0] if array.shape[3:] == (1,) else array


def _cifar(path: Path, split: str) -> InMemoryImages | None:
    contents = dict(_cifar_contents(path, (CIFAR_FILES[split], CIFAR_FILES["names"])))
    meta = [contents.pop(name) for name in list(contents) if CIFAR_FILES["names"].fullmatch(name)]
    if not contents:
        return None
    batches = [_cifar_batch(name, raw) for name, raw in sorted(contents.items())]
    pixels, numbers = (np.concatenate(column) for column in zip(*batches, strict=True))
    names: Any = range(256)
    if meta and meta[0].startswith(b"\x80"):
        table = _unpickle(meta[0])
        names = table.get("fine_label_names") or table["label_names"]
    elif meta:
        names = meta[0].decode().split()
    images = pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return _in_memory(split, images, [str(names[number]) for number in numbers.tolist()])


def _cifar_contents(path: Path, wanted: tuple[re.Pattern[str], ...]) -> Iterator[tuple[str, bytes]]:
    if path.is_file() and path.name.endswith((".tar.gz", ".tgz", ".tar")):
        with tarfile.open(path) as archive:
            for member in archive:
                name = Path(member.name).name
                if name.lower().endswith((*IMAGE_SUFFIXES, ".cls", ".json")):  # It is not CIFAR.
                    return
                if member.isfile() and any(pattern.fullmatch(name) for pattern in wanted):
                    yield name, (archive.extractfile(member) or io.BytesIO()).read()
    else:
        for file in _files(path):
            if any(pattern.fullmatch(file.name) for pattern in wanted):
                yield file.name, file.read_bytes()


def _cifar_batch(name: str, raw: bytes) -> tuple[np.ndarray, np.ndarray]:
    if not name.endswith(".bin"):
        batch = _unpickle(raw)
        return batch["data"], np.array(batch.get("fine_labels") or batch["labels"])
    header = 1 if "batch" in name else 2  # CIFAR-100 has a coarse label first.
    rows = np.frombuffer(raw, np.uint8).reshape(-1, header + CIFAR_BYTES)
    return rows[:, header:], rows[:, header - 1]


class _ArraysOnly(pickle.Unpickler):
    """CIFAR's Python version is a pickle, which must not be able to run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("ndarray", "dtype", "_reconstruct"):
            return np.empty(0).__reduce__()[0] if name == "_reconstruct" else getattr(np, name)
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes for Python 2.
            return lambda text, encoding: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, and not only arrays")


def _unpickle(raw: bytes) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(plain, value))
        return value.decode("latin-1") if isinstance(value, bytes) else value

    table = dict(_ArraysOnly(io.BytesIO(raw), encoding="latin-1").load())
    return {plain(key): plain(value) for key, value in table.items()}
