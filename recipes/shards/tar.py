"""What a tar file holds, and where. A torn one gives all that can still be read."""

import json
import os
import tarfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from harness.config import DataConfig
from harness.data.cache import fingerprint
from harness.data.index import IndexCache
from harness.data.lines import encoding_of
from harness.errors import InputError

from .. import listing
from .parts import TORN

MAX_TEXT_BYTES = 2**20
NOT_TEXT = (  # Any other small member is read, in case it is a label.
    *(".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".mp4"),
    *(".flac", ".wav", ".mp3", ".ogg", ".opus", ".m4a", ".npy", ".npz", ".pt", ".pth", ".pyd"),
)
MAX_PADDING = 2 * tarfile.RECORDSIZE  # Of zeros, at the end or between joined archives.


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    text: str | None
    is_cut: bool


class Contents(NamedTuple):
    members: list[Member]
    damage: str  # Empty if there is none.


def contents(shard: Path, data: DataConfig) -> Contents:
    """Kept for each shard, so that one new shard does not have all of them read again."""

    def read() -> tuple[np.ndarray]:
        with open(shard, "rb") as file:
            return (np.frombuffer(json.dumps(_scan(file, data.encoding)).encode(), np.uint8),)

    try:
        key = "tar", shard.stat().st_ino, fingerprint(str(shard))[1:], data.encoding
        (stored,) = IndexCache(data).arrays(key, read)
    except OSError as error:
        raise InputError(f"Cannot read {shard}: {error.strerror}. Check the disk.") from None
    members, damage = json.loads(stored.tobytes())
    return Contents(list(map(Member._make, members)), damage)


def _scan(file: IO[bytes], encoding: str | None) -> Contents:
    members, damaged_at, end, size = [], [], 0, os.fstat(file.fileno()).st_size
    while (info := _next_header(file, end)) is not None:
        if not _is_padding(file, end, info.offset):
            damaged_at.append(end)
        end = info.offset_data + info.size + -info.size % tarfile.BLOCKSIZE * info.isreg()
        name = info.name.removeprefix("./")
        if info.isreg() and all(map(listing.is_visible, name.split("/"))):
            is_cut = info.offset_data + info.size > size
            text = None if is_cut else _text(file, info, encoding)
            members.append(Member(name, info.offset_data, info.size, text, is_cut))
    if end + tarfile.BLOCKSIZE > size or not _is_padding(file, end, size):
        damaged_at.append(min(end, size))
    lost = f"{TORN} at byte {min(damaged_at, default=0):,} of {size:,}"
    return Contents(members, f"{lost}, so samples are missing" if damaged_at else "")


def _next_header(file: IO[bytes], start: int) -> Any:
    """The first intact one from `start` on, or None."""
    while True:
        file.seek(start)
        try:
            # With `ignore_zeros`, tarfile also passes over blocks that are no valid header.
            info = tarfile.TarFile(fileobj=file, ignore_zeros=True, encoding="utf-8").next()
            if info is None or info.size >= 0:
                return info
        except (tarfile.ReadError, ValueError):  # The long name is there, and its member is not.
            if not file.read(1):
                return None
        start += tarfile.BLOCKSIZE


def _is_padding(file: IO[bytes], start: int, stop: int) -> bool:
    file.seek(start)
    return stop - start <= MAX_PADDING and not any(file.read(stop - start))


def _text(file: IO[bytes], info: tarfile.TarInfo, encoding: str | None) -> str | None:
    if info.size > MAX_TEXT_BYTES or info.name.lower().endswith(NOT_TEXT):
        return None
    file.seek(info.offset_data)
    content = file.read(info.size)
    try:
        text = content.decode(encoding_of(content, encoding))
    except UnicodeError:
        return None
    return None if "\0" in text else text.strip()
