"""Copies between the host and a device. Where it is safe, the host does not wait for them."""

import ctypes
import gc
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from harness.devices.budget import MIN_MAPPED_BYTES, budget

T = TypeVar("T")

# MPS takes `non_blocking` too, but may then read its source after that has been freed.
BLOCKING = ("cpu", "mps")
ALIGNMENT = 64  # Of each tensor in a pinned block, in bytes.


def is_asynchronous(device: torch.device) -> bool:
    """Whether it has pinned memory and streams, as CUDA does."""
    return device.type not in BLOCKING


def send(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=is_asynchronous(device))


def send_pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """For a large tensor, whose copy can overlap with computing only from pinned memory."""
    pins = is_asynchronous(device) and tensor.is_cpu and is_plain(tensor)
    return send(tensor.pin_memory() if pins else tensor, device)


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies that share no memory with the originals. It waits for each device once.

    They count in the memory budget, and lie in a mapped file if that has no room for them.
    """
    plain = [tensor for tensor in tensors if is_plain(tensor) and tensor.numel()]
    size = sum(tensor.nbytes for tensor in plain)
    mapped = _mapped_like(plain) if size >= MIN_MAPPED_BYTES else []
    queued = [] if mapped else [tensor for tensor in plain if is_asynchronous(tensor.device)]
    places = iter(mapped or (queued and _pinned_like(queued)))
    wanted = set(map(id, plain if mapped else queued))
    copies = [
        next(places).copy_(tensor.detach(), non_blocking=not mapped)
        if id(tensor) in wanted
        else tensor.detach().to("cpu", copy=True)
        for tensor in tensors
    ]
    for device in {tensor.device for tensor in queued}:
        wait_for(device)
    if plain and not mapped:
        budget.count(max(copies, key=Tensor.numel), size)
    return copies


def start_download(tensor: Tensor) -> Tensor:
    """A copy on the host, which has its values only once the device has been waited for."""
    copy = (tensor.detach() if tensor.requires_grad else tensor).to("cpu", non_blocking=True)
    budget.count(copy, copy.nbytes)
    return copy


def downloads_from(tensors: Sequence[Tensor]) -> torch.device | None:
    """The one device that holds some of these, if `start_download` suits them."""
    far = [tensor for tensor in tensors if not tensor.is_cpu]
    devices = {tensor.device for tensor in far}
    if len(devices) != 1 or not all(map(is_plain, far)) or not is_asynchronous(far[0].device):
        return None
    size = sum(tensor.nbytes for tensor in far)
    return far[0].device if size < MIN_MAPPED_BYTES or budget.admits(size) else None


def place_for_loading(size: int) -> Any:
    """The `map_location` for a file of this size, which keeps it within the memory budget."""
    if (block := _mapped_block(size)) is None:
        return "cpu"
    end = 0

    def place(storage: torch.UntypedStorage, device: str) -> torch.UntypedStorage:
        nonlocal end
        start, end = end, end + _aligned(storage.nbytes())
        fits = start < end <= size
        return block[start : start + storage.nbytes()].copy_(storage) if fits else storage

    return place


def pack(sizes: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """Blocks that hold all these sizes, and each one's block and offset.

    The pinned allocator rounds every request up to a power of two, which wastes up to half. So
    ask for powers of two, and fill them, the largest tensors first.
    """
    aligned = list(map(_aligned, sizes))
    blocks: list[int] = []
    filled: list[int] = []
    places, left = [(0, 0)] * len(sizes), sum(aligned)
    for index in sorted(range(len(sizes)), key=lambda index: -aligned[index]):
        size = aligned[index]
        block = next((b for b, used in enumerate(filled) if used + size <= blocks[b]), len(blocks))
        if block == len(blocks):
            blocks.append(1 << max((size - 1).bit_length(), left.bit_length() - 1))
            filled.append(0)
        places[index] = block, filled[block]
        filled[block] += size
        left -= size
    return blocks, places


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _mapped_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Empty if the copies are to be in memory."""
    *starts, size = itertools.accumulate((_aligned(t.nbytes) for t in tensors), initial=0)
    block = _mapped_block(size)
    return [] if block is None else _carved(tensors, [block], [(0, start) for start in starts])


def _mapped_block(size: int) -> torch.UntypedStorage | None:
    file = budget.map_if_short(size)
    return None if file is None else torch.frombuffer(file, dtype=torch.uint8).untyped_storage()


def _pinned_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    sizes, places = pack([tensor.nbytes for tensor in tensors])
    blocks = [torch.empty(n, dtype=torch.uint8, pin_memory=True).untyped_storage() for n in sizes]
    return _carved(tensors, blocks, places)


def _carved(
    tensors: Sequence[Tensor], blocks: list[torch.UntypedStorage], places: list[tuple[int, int]]
) -> list[Tensor]:
    made = []
    for tensor, (block, start) in zip(tensors, places, strict=True):
        # A storage of its own: `torch.save` would write the whole block for a view of it.
        storage = blocks[block][start : start + tensor.nbytes]
        strides = torch.empty_like(tensor, device="meta").stride()
        made.append(torch.empty(0, dtype=tensor.dtype).set_(storage, 0, tensor.shape, strides))
    return made


def is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta


def wait_for(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def never_free_tensors() -> None:
    """Leak every live tensor on purpose, after the device has been lost.

    Freeing pinned memory records a CUDA event, which would now abort the process.
    """
    tensors = [each for each in gc.get_objects() if issubclass(type(each), Tensor)]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(tensors))  # It also outlives the interpreter's end.


def release_cached_memory(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


class CopyStream:
    """A second queue on the device, whose copies run beside the step's kernels."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, torch.get_device_module(device)
        self._stream = self._backend.Stream(device)

    def start(self, copy: Callable[[], T]) -> T:
        with self._backend.stream(self._stream):
            return copy()

    def hand_over(self, tensors: Sequence[Tensor]) -> None:
        """The step's kernels wait for these copies, and their memory is kept until those end."""
        computing = self._backend.current_stream(self._device)
        computing.wait_stream(self._stream)
        for tensor in tensors:
            if tensor.device == self._device:
                tensor.record_stream(computing)
