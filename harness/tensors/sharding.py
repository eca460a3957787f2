"""Tensors that FSDP2 has split by rows among the ranks (DTensors), beside ordinary ones.

Arithmetic on a DTensor may start a collective. Code that one rank runs by itself must therefore
work on `local(tensor)`.
"""

from typing import Any

from torch import Size, Tensor, contiguous_format


def is_sharded(value: Any) -> bool:
    # Not `isinstance`: importing DTensor would slow the start of every run.
    return hasattr(value, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's rows, which share their memory with it. An ordinary tensor is its own."""
    return getattr(tensor, "_local_tensor", tensor)


def own_rows(rows: int, rank: int, ranks: int) -> slice:
    """As `torch.chunk` deals them out, so the last ranks may get none."""
    each = -(-rows // ranks)
    return slice(min(rows, rank * each), min(rows, (rank + 1) * each))


def split_like(template: Any, whole: Any) -> Any:
    """`whole` sharded as `template` is, if it is an ordinary tensor of the same shape."""
    fits = isinstance(whole, Tensor) and whole.shape == template.shape
    if not (fits and is_sharded(template)) or is_sharded(whole):
        return whole
    mesh = template.device_mesh
    rows = whole.detach()[own_rows(len(whole), mesh.get_local_rank(), mesh.size())]
    return from_rows(rows.clone(memory_format=contiguous_format), whole.shape, mesh)


def from_rows(rows: Tensor, shape: Any, mesh: Any) -> Tensor:
    """The sharded tensor of this shape, on the mesh's device, of which this rank has `rows`."""
    from torch.distributed.tensor import DTensor, Shard

    strides = rows.new_empty(shape, device="meta").stride()
    return DTensor.from_local(rows, mesh, [Shard(0)], shape=Size(shape), stride=strides)
