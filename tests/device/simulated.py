"""A device named "sim", which computes with the CPU's kernels and is as strict as a GPU.

It refuses host tensors and float64, counts the waits for it, runs out of memory at a cap, has its
own random generator, finishes asynchronous copies late, and is lost for good after a bad index.
Its tensors are plain ones whose storage lies in host memory, so no subclass gives them away.

Registering it changes torch for the whole process, so these tests run in a process of their own.
"""

import contextlib
import weakref
from functools import partial

import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
DEVICE_ASSERT = "CUDA error: device-side assert triggered"

# As on CUDA, these take their indices or lengths from the host as well.
TAKE_HOST_TENSORS = {"index", "index_put", "_index_put_impl", "_ctc_loss", "_ctc_loss_backward"}
# The host has to wait for their values, or for their result's shape.
WAIT = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim"}
# A GPU checks their values with an assert inside the kernel.
ASSERT = {
    *("nll_loss_forward", "nll_loss2d_forward", "binary_cross_entropy", "index", "index_select"),
    *("gather", "scatter", "scatter_add", "_index_put_impl", "index_add", "multinomial"),
}
# The CPU's kernels for these only edit a tensor's header.
HEADERS = {"set", "_reshape_alias", "is_set_to"}
HALF_PRECISION = "linear", "conv1d", "conv2d", "matmul", "bmm", "mm", "addmm", "baddbmm"
FULL_PRECISION = "log_softmax.int", "softmax.int", "layer_norm", "cross_entropy_loss", "mse_loss"


class Backend:
    """`torch.sim`: what torch asks of a device's module, and the gauges for tests."""

    def __init__(self):
        self.generator = torch.Generator()
        self.allocated = self.reads = 0
        self.pinned = weakref.WeakSet()  # Storages.
        self.reset()

    def reset(self):
        self.cap = self.lost = None
        self.has_float64 = False  # A `GradScaler` needs it.
        self.peak = self.allocated
        self.uploads = []  # Of each copy to the device: its stream, non_blocking, pinned.
        self.recurrent_dtypes = set()
        self.stream_in_use = None
        self._downloads = []

    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])

    def manual_seed(self, seed):
        self.generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def mem_get_info(self, device=None):
        self.require_alive()
        total = self.cap or 2**40
        return total - self.allocated, total

    def memory_allocated(self, device=None):
        return self.allocated

    memory_reserved = memory_allocated

    def max_memory_allocated(self, device=None):
        return self.peak

    def empty_cache(self):
        self.require_alive()

    def synchronize(self, device=None):
        self.require_alive()
        self.reads += 1
        self.finish_downloads()

    def finish_downloads(self):
        while self._downloads:
            target, values = self._downloads.pop(0)
            target.copy_(values)

    def require_alive(self):
        if self.lost:
            raise torch.AcceleratorError(self.lost)

    class Stream:
        def __init__(self, device=None):
            self.waits_for = []

        def wait_stream(self, other):
            self.waits_for.append(other)

    def current_stream(self, device=None):
        return self.stream_in_use or DEFAULT_STREAM

    @contextlib.contextmanager
    def stream(self, stream):
        self.stream_in_use = stream
        try:
            yield
        finally:
            self.stream_in_use = None

    def allocate(self, size):
        if self.cap is not None and self.allocated + size > self.cap:
            raise torch.OutOfMemoryError(f"sim out of memory. Tried to allocate {size} bytes.")
        self.allocated += size
        self.peak = max(self.peak, self.allocated)

    def free(self, size):
        self.allocated -= size

    def is_pinned(self, tensor):
        start = tensor.data_ptr()
        return any(0 <= start - block.data_ptr() < block.nbytes() for block in self.pinned)

    def download_later(self, target, source):
        self._downloads.append((target, source.clone()))
        target.fill_(1 if target.dtype == torch.bool else 77)


sim = Backend()
DEFAULT_STREAM = sim.Stream()
_libraries = []  # Their registrations last as long as they do.


def _on_device(tensor):
    return tensor.device.type == "sim"


def _adopt(storage):
    """The device's storage for this host memory."""
    sim.allocate(size := storage.nbytes())
    own = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("sim:0"), size
    )
    own.host = storage
    weakref.finalize(storage, sim.free, size)
    return own


def _point(tensor, storage, like):
    place = storage, like.storage_offset(), like.shape, like.stride()
    aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, *place)
    return tensor


def _to_device(host):
    if host.dtype == torch.float64 and not sim.has_float64:
        raise TypeError("Cannot convert a sim Tensor to float64: the device doesn't support it.")
    storage = _adopt(host.untyped_storage())
    return _point(torch._C._acc.create_empty_tensor((0,), host.dtype), storage, host)


def _to_host(tensor):
    """The same memory."""
    if not _on_device(tensor):
        return tensor
    host = torch.empty(0, dtype=tensor.dtype)
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return host.set_(tensor.untyped_storage().host, *place)


@contextlib.contextmanager
def _own_generator():
    host = torch.get_rng_state()
    torch.set_rng_state(sim.generator.get_state())
    try:
        yield
    finally:
        sim.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host)


def _kernel(op, name, *args, **kwargs):
    sim.require_alive()
    twins = []

    def to_host(tensor):
        if _on_device(tensor):
            twins.append((tensor, host := _to_host(tensor), host.untyped_storage().nbytes()))
            return host
        if tensor.ndim and name not in TAKE_HOST_TENSORS:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"sim:0 and cpu! (in {op})"
            )
        return tensor

    args, kwargs = tree_map_only(torch.Tensor, to_host, (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = "cpu"
    is_masked = name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1])
    if name in WAIT or is_masked:
        sim.synchronize()
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    try:
        with _own_generator() if is_random else contextlib.nullcontext():
            result = op(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if name not in ASSERT or not any(w in str(error) for w in ("out of", "between", "prob")):
            raise
        sim.finish_downloads()  # They were ahead of this kernel in the stream.
        sim.lost = DEVICE_ASSERT
    sim.require_alive()
    given = {}
    for tensor, host, size in twins:
        given[id(host)] = tensor
        if host.untyped_storage().nbytes() != size:  # It was resized, as an `out=` may be.
            _point(tensor, _adopt(host.untyped_storage()), host)
        elif (host.shape, host.stride()) != (tensor.shape, tensor.stride()):
            _point(tensor, tensor.untyped_storage(), host)
    return tree_map_only(
        torch.Tensor, lambda t: given[id(t)] if id(t) in given else _to_device(t), result
    )


def _copy(target, source, non_blocking=False):
    sim.require_alive()
    crosses = _on_device(target) != _on_device(source)
    if crosses:
        if _on_device(target):
            sim.uploads.append((sim.stream_in_use, non_blocking, sim.is_pinned(source)))
        elif non_blocking:
            sim.download_later(target, _to_host(source))
            return target
        if not non_blocking:
            sim.synchronize()
    _to_host(target).copy_(_to_host(source))
    return target


def _to_copy(tensor, *, dtype=None, device=None, non_blocking=False, memory_format=None, **rest):
    options = {"dtype": dtype, "device": device, "memory_format": memory_format}
    return _copy(torch.empty_like(tensor, **options), tensor, non_blocking)


class _Recurrent(torch.autograd.Function):
    """One kernel for the whole sequence. torch would otherwise loop over time."""

    @staticmethod
    def forward(ctx, op, spec, *leaves):
        def leaf(tensor):
            return _to_host(tensor).to(torch.float32, copy=True).requires_grad_()

        ctx.dtype, ctx.leaves = leaves[0].dtype, tree_map_only(torch.Tensor, leaf, leaves)
        with torch.enable_grad():
            ctx.outputs = op(*tree_unflatten(ctx.leaves, spec))
        return tuple(_to_device(each.detach().to(ctx.dtype, copy=True)) for each in ctx.outputs)

    @staticmethod
    def backward(ctx, *grads):
        inputs = list(filter(torch.is_tensor, ctx.leaves))
        with torch.autograd.set_multithreading_enabled(False):
            found = torch.autograd.grad(ctx.outputs, inputs, [_to_host(g).float() for g in grads])
        own = (_to_device(each.to(ctx.dtype, copy=True)) for each in found)
        return None, None, *(next(own) if torch.is_tensor(each) else None for each in ctx.leaves)


def _recurrent(op, *args):
    sim.require_alive()
    sim.recurrent_dtypes.add(args[0].dtype)
    leaves, spec = tree_flatten(args)
    if not all(map(_on_device, filter(torch.is_tensor, leaves))):
        raise RuntimeError("Input and parameter tensors are not at the same device")
    return _Recurrent.apply(op, spec, *leaves)


def _cast(op, dtype, *args, **kwargs):
    def cast(tensor):
        wanted = dtype or torch.get_autocast_dtype("sim")
        return tensor.to(wanted) if tensor.is_floating_point() and _on_device(tensor) else tensor

    with torch._C._ExcludeDispatchKeyGuard(AUTOCAST):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return op(*args, **kwargs)


def _overload(full_name):
    name, _, overload = full_name.partition(".")
    return getattr(getattr(aten, name), overload or "default")


def _register_kernels(library):
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    own = {"copy_": _copy, "_to_copy": _to_copy}
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified.partition("::")
        name = full_name.partition(".")[0].removesuffix("_")
        has_kernel = has(qualified, "CPU") or name in ("convolution", "convolution_backward")
        if namespace != "aten" or not has_kernel or full_name in own:
            continue
        op = _overload(full_name)
        if op.is_view or name in HEADERS:
            own[full_name] = partial(op.redispatch, CPU_KERNEL)
        elif not has(qualified, "CompositeImplicitAutograd"):
            own[full_name] = partial(_kernel, op, name)
    for full_name, kernel in own.items():
        library.impl(full_name, kernel, "PrivateUse1")
    for name in ("lstm.input", "gru.input"):
        library.impl(name, partial(_recurrent, _overload(name)), "AutogradPrivateUse1")


def _register_autocast(library):
    """cuDNN's recurrent layers take fp16 whatever type was asked for, and so do these."""
    rules = dict.fromkeys(HALF_PRECISION) | dict.fromkeys(FULL_PRECISION, torch.float32)
    for name, dtype in (rules | {"lstm.input": torch.half, "gru.input": torch.half}).items():
        library.impl(name, partial(_cast, _overload(name), dtype), "AutocastPrivateUse1")


def _register_pinned_memory():
    """A backend that is written in Python cannot bring its own allocator for that."""
    empty = torch.empty

    def empty_or_pinned(*args, pin_memory=False, **kwargs):
        tensor = empty(*args, **kwargs)
        if pin_memory:
            sim.pinned.add(tensor.untyped_storage())
        return tensor

    def pin_memory(tensor):
        sim.pinned.add((pinned := tensor.clone()).untyped_storage())
        return pinned

    torch.empty, torch.Tensor.pin_memory = empty_or_pinned, pin_memory
    torch.Tensor.is_pinned = lambda tensor: sim.is_pinned(tensor)
    torch.Tensor.record_stream = lambda tensor, stream: None


def _register_storages():
    """torch would ask the device's allocator for a deep copy, and this device has none."""
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda s: _adopt(clone(s.host)) if _on_device(s) else clone(s)


def _register_moves():
    """As on a GPU, `model.to` is to keep the parameters that an optimizer holds."""
    move, swapping = torch.nn.Module.to, torch.__future__.set_swap_module_params_on_conversion

    def to(module, *args, **kwargs):
        target = torch._C._nn._parse_to(*args, **kwargs)[0]
        swapping(bool(target) and any(p.device.type != target.type for p in module.parameters()))
        try:
            return move(module, *args, **kwargs)
        finally:
            swapping(False)

    torch.nn.Module.to = to


def register():
    _setup_privateuseone_for_python_backend("sim", sim)
    _libraries[:] = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries[1].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    _register_kernels(_libraries[0])
    _register_autocast(_libraries[0])
    _register_pinned_memory()
    _register_storages()
    _register_moves()
