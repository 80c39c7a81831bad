"""torch tensors. Most calls take the fast path in pybind/torch.c, which this module sets up."""

import contextlib
import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from ..._runtime import _dtypes, _library
from ..._runtime._operand import CPU, Framework, Layout, Operand, device_name, plain_stream
from . import autocast, torch_fields

_DTYPES = tuple(getattr(torch, name, None) for name in _dtypes.NAMES)
TRACING_TENSORS = frozenset({FakeTensor, FunctionalTensor})


@functools.cache
def _device(number: int) -> torch.device:
    return torch.device(device_name(number))


def _empty(layout: tuple[tuple[int, ...], tuple[int, ...], Any], device: int) -> Any:
    shape, strides, dtype = layout
    return torch.empty_strided(shape, strides, dtype=dtype, device=_device(device))


def _bind_fast_path(core: Any, on_gpu: bool) -> None:
    """Hand C what it needs. Much of it is private to torch, and without it every call comes here."""
    private: Any = torch._C
    with contextlib.suppress(AttributeError):
        core.bind_torch(
            getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
            private.TensorBase,
            torch.Tensor,
            torch.nn.Parameter,
            _DTYPES,
            _empty,
            getattr(private._dynamo.guards, "_empty_strided_cuda", None) if on_gpu else None,
            # Counting GPUs can start CUDA, which a process that goes on to fork must be spared.
            private._cuda_getDevice if on_gpu and torch.cuda.device_count() > 1 else None,
            private._increment_version,
            torch.is_grad_enabled,
            private._is_tracing,
            getattr(private, "_is_any_autocast_enabled", autocast.may_be_on),
            vars(forward_ad),
            "_current_level",
            vars(_python_dispatch),
            "_is_in_torch_dispatch_mode",
            torch_fields.find(),
            torch_fields.tracing_state(),
            torch_fields.inference_mode(),
        )


def _in_a_mode() -> bool:
    """Return False, quickly, if no thread is in a dispatch mode."""
    return getattr(_python_dispatch, "_is_in_torch_dispatch_mode", True)


def _making_a_graph() -> bool:
    proxy_mode = getattr(sys.modules.get("torch.fx.experimental.proxy_tensor"), "get_proxy_mode", None)
    return proxy_mode is not None and proxy_mode() is not None


def _counting_flops() -> bool:
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in modes)


def is_traced(args: Sequence[Any]) -> bool:
    """Return whether a call is for make_fx, torch.export or FlopCounterMode, or has tensors that only have shapes."""
    if not TRACING_TENSORS.isdisjoint(map(type, args)):
        return True
    return _in_a_mode() and (_making_a_graph() or _counting_flops())


def sharded_types() -> frozenset[type]:
    """Return DTensor, if it is in use. It is slow to import."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return frozenset() if kind is None else frozenset({kind})


def is_sharded(args: Sequence[Any]) -> bool:
    return not sharded_types().isdisjoint(map(type, args))


def must_know(args: Sequence[Any]) -> bool:
    """Return whether torch has to see a call, to differentiate, trace or shard it."""
    if torch.is_grad_enabled():
        for arg in args:
            if isinstance(arg, torch.Tensor) and arg.requires_grad:
                return True
    return is_traced(args) or is_sharded(args)


def _refusal(tensor: Any) -> str:
    """Return why a tensor cannot be read, if it cannot."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, but must be a plain tensor with memory of its own"
    if tensor.is_nested or tensor.layout != torch.strided:
        return f"is a {'nested' if tensor.is_nested else tensor.layout} tensor, but must be a dense one"
    if tensor.device.type not in ("cpu", "cuda") or (tensor.is_cuda and torch.version.hip):
        return f"is on the device {tensor.device}, but must be on the CPU or an NVIDIA GPU"
    if tensor.requires_grad and torch.is_grad_enabled():
        return "requires a gradient, but this call gives none; detach it, or use torch.no_grad()"
    if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
        return "has a forward-mode gradient, which gokern does not compute"
    if torch._C._get_tracing_state():
        return "is being traced by torch.jit, which would record the result as a constant"
    if _making_a_graph():
        return "is being traced by make_fx, whose graph would leave the call out"
    return ""


def _has_a_version(tensor: Any) -> bool:
    """torch refuses a write by this, and not by `is_inference`, which differs once `data` has been assigned."""
    try:
        return bool(tensor._version >= 0)
    except RuntimeError:
        return False


class Torch(Framework):
    has_stream = stream_ordered = stays_on_cpu = True

    def __init__(self) -> None:
        self._bound: set[tuple[Any, bool]] = set()  # a forked child has a library of its own

    def describe(self, array: Any) -> Operand:
        if hasattr(type(array), "_gokern_plain"):
            unwritable = "is a quantised layer's field or a fused loss's logits, which only torch can change"
            return self.describe(array._gokern_plain())._replace(unwritable=unwritable)
        if type(array).__name__ == "AsyncCollectiveTensor" and not (array.requires_grad and torch.is_grad_enabled()):
            return self.describe(array.trigger_wait())  # as tensor parallelism's results and gradients are
        if refusal := _refusal(array):
            raise TypeError(refusal)
        core = _library.core()
        if not self._bound & {(core, True), (core, array.is_cuda)}:
            self._bound.add((core, array.is_cuda))
            _bind_fast_path(core, array.is_cuda)
        dtype, unwritable = _dtypes.code_of(array.dtype), ""
        if not torch.is_inference_mode_enabled() and not _has_a_version(array):
            unwritable = "is an inference tensor outside inference mode"
        if array.is_neg() or array.is_conj():
            array, unwritable = array.resolve_neg().resolve_conj(), "is a lazily negated or conjugated view"
        if array._is_zerotensor():  # as some of torch's gradients are
            array, unwritable = array.clone(), "is a tensor of zeros with no memory"
        try:
            address = array.data_ptr() if array.untyped_storage().nbytes() else 0
        except RuntimeError:
            address = 0
        if not address and array.numel():
            raise TypeError("has no memory that can be read, as under torch.vmap or once its storage is freed")
        device, stream = CPU, 0
        if array.is_cuda:
            device = array.device.index
            stream = plain_stream(torch.cuda.current_stream(device).cuda_stream)
        strides = tuple(stride * _dtypes.SIZES[dtype] for stride in array.stride())
        return Operand(address, dtype, tuple(array.shape), strides, stream, False, device, self, array, unwritable)

    def allocate(self, layout: Layout, device: int, stream: int) -> Operand:
        strides = tuple(stride // _dtypes.SIZES[layout.dtype] for stride in layout.strides)
        return self.describe(_empty((layout.shape, strides, _DTYPES[layout.dtype]), device))

    def claim(self, operand: Operand, writing: bool) -> None:
        # A dispatch mode sees only torch's own writes, and allow_mutation_on_saved_tensors must copy a tensor first.
        if writing and _in_a_mode() and not operand.owner.is_inference():
            operand.owner.copy_(operand.owner)  # moves nothing

    def written(self, array: Any) -> None:
        if not array.is_inference():
            torch.autograd.graph.increment_version(array)


TORCH = Torch()
