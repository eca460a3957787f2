"""A checkpoint's sharded tensors, in a folder that `torch.distributed.checkpoint` (DCP) writes.

DCP loads a flipped bit in silence, and unpickles its index without limits. So each file is first
held against a checksum, and the index may name only DCP's own plain classes.
"""

import hashlib
import pickle
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from harness.state.files import Damaged
from harness.state.tensor_files import reading
from harness.tensors import nest
from harness.tensors.sharding import from_rows, is_sharded, own_rows

SHARD = "__shard__"  # The only key of a dict that stands for a sharded tensor. It holds its name.
INDEX = ".metadata"
INDEX_NAMES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata"),
        *("ChunkStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, v in vars(torch).items() if isinstance(v, torch.dtype))},
    **{module: {"PosixPath", "WindowsPath"} for module in ("pathlib", "pathlib._local")},
}


def save_shards(folder: Path, content: Any, group: Any) -> tuple[Any, dict[str, str]]:
    """All ranks of the group call this. Gives the rest, and the checksums of this rank's files."""
    tensors = {name: tensor for name, tensor in nest.tensors(content) if is_sharded(tensor)}
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)  # That would use the device.
    try:
        dcp.save(tensors, storage_writer=writer, process_group=group)
    except CheckpointException as failure:
        raise _first_cause(failure) from None
    own = [*folder.glob(f"__{group.rank()}_*"), *[folder / INDEX] * (group.rank() == 0)]
    names = iter(tensors)
    rest = nest.map_leaves(lambda _: {SHARD: next(names)}, content, is_sharded)
    return rest, {path.name: _checksum(path) for path in own}


def load_shards(
    folder: Path, checksums: dict[str, str], content: Any, mesh: Any, wanted: Callable[[str], bool]
) -> Any:
    """`content` with its `wanted` tensors: this rank's rows of them, or without a mesh all rows."""

    def is_missing(value: Any) -> bool:
        return isinstance(value, dict) and SHARD in value and wanted(value[SHARD])

    with reading(folder), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        reader = _VerifyingReader(folder, checksums)
        stored = reader.read_metadata().state_dict_metadata
        names = (each[SHARD] for each in nest.leaves(content, is_missing))
        tensors = {name: _empty(stored[name], mesh) for name in names}
        try:
            dcp.load(tensors, storage_reader=reader, no_dist=True)
        except CheckpointException as failure:
            raise _first_cause(failure) from None
    return nest.map_leaves(lambda each: tensors[each[SHARD]], content, is_missing)


def _empty(stored: Any, mesh: Any) -> Tensor:
    shape, dtype = stored.size, stored.properties.dtype
    if mesh is None:
        return torch.empty(shape, dtype=dtype)
    rows = own_rows(shape[0], mesh.get_local_rank(), mesh.size())
    own = torch.empty(rows.stop - rows.start, *shape[1:], dtype=dtype)
    return from_rows(own, shape, mesh).cpu()


def _first_cause(failure: CheckpointException) -> BaseException:
    return next(iter(failure.failures.values()))[0]


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in INDEX_NAMES.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name}")
        return super().find_class(module, name)


class _VerifyingReader(dcp.FileSystemReader):
    """It verifies only the files that this rank reads from."""

    def __init__(self, folder: Path, checksums: dict[str, str]) -> None:
        super().__init__(folder)
        self.folder, self.checksums = folder, checksums

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with self._verified(INDEX).open("rb") as file:
            return _IndexUnpickler(file).load()

    def read_data(self, plan: Any, planner: Any) -> Any:
        for name in {self.storage_data[item.storage_index].relative_path for item in plan.items}:
            self._verified(name)
        return super().read_data(plan, planner)

    def _verified(self, name: str) -> Path:
        path = self.folder / Path(name).name
        if name != path.name or _checksum(path) != self.checksums.get(name):
            raise Damaged(f"{path} is damaged (its checksum does not match).")
        return path
