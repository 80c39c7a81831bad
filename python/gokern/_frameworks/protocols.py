"""Arrays known only by a protocol: the CUDA array interface, DLPack, buffers or `__array__`."""

from typing import Any

import numpy as np

from .. import _dtypes, _library
from .._array import ARRAYS
from .._operand import CPU, Framework, Layout, Operand, plain_stream
from .host import NUMPY

# DLPack's device types.
_ON_HOST = (1, 3)  # pageable, pinned
_ON_GPU = (2, 13)  # device, managed


def from_dlpack(array: Any) -> Operand:
    """Borrow an array. A producer on a GPU orders the default stream behind its own work."""
    kind = int(array.__dlpack_device__()[0])
    if kind not in _ON_HOST + _ON_GPU:
        raise TypeError(f"is on a device of DLPack type {kind}, but must be on the host or an NVIDIA GPU")
    options = {"stream": 1} if kind in _ON_GPU else {}
    try:
        try:
            capsule = array.__dlpack__(max_version=(1, 0), **options)
        except TypeError:  # a producer from before DLPack 1.0
            capsule = array.__dlpack__(**options)
        address, dtype, shape, strides, kind, device, writable = _library.core().peek_dlpack(capsule)
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(f"cannot be read through DLPack: {error}") from error
    if not address and 0 not in shape:
        raise ValueError("has elements but no address")
    device, unwritable = device if kind in _ON_GPU else CPU, "" if writable else "is read-only"
    return Operand(address, dtype, shape, strides, 0, False, device, PROTOCOLS, capsule, unwritable)


def _from_cuda_interface(array: Any, interface: dict[str, Any]) -> Operand:
    if interface.get("mask") is not None:
        raise TypeError("has a mask, which would be ignored")
    try:
        element, (address, read_only) = np.dtype(interface["typestr"]), interface["data"]
        shape = tuple(map(int, interface["shape"]))
    except (KeyError, TypeError, ValueError) as error:
        raise TypeError(f"has a malformed __cuda_array_interface__: {error!r}") from error
    dtype = _dtypes.code_of(element)
    strides = tuple(map(int, interface.get("strides") or Layout.row_major(dtype, shape).strides))
    if len(strides) != len(shape):
        raise ValueError(f"has shape {shape} but strides {strides}")
    device = _library.ask("owner", address) if address else CPU
    if device == CPU and 0 not in shape:
        raise ValueError(f"has the address {address:#x}, which is not GPU memory")
    stream, unwritable = plain_stream(interface.get("stream")), "is read-only" if read_only else ""
    swapped = not element.isnative
    return Operand(address, dtype, shape, strides, stream, swapped, max(device, 0), PROTOCOLS, array, unwritable)


def _as_buffer(array: Any) -> memoryview | None:
    try:
        return memoryview(array)
    except (TypeError, ValueError, BufferError):
        return None


class Protocols(Framework):
    def describe(self, array: Any) -> Operand:
        has_dlpack = hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__")
        interface = getattr(array, "__cuda_array_interface__", None)
        # The interface has no name for bfloat16, which it passes as two bytes of void.
        if interface is not None and not (has_dlpack and "V" in interface.get("typestr", "")):
            return _from_cuda_interface(array, interface)
        if has_dlpack:
            return from_dlpack(array)
        if (buffer := _as_buffer(array)) is not None:
            return NUMPY.describe(np.asarray(buffer))
        if hasattr(array, "__array_interface__"):
            return NUMPY.describe(np.asarray(array))
        if hasattr(array, "__array__"):
            return NUMPY.describe(np.asanyarray(array))._replace(unwritable="has only __array__, which may copy")
        what = "None" if array is None else f"of type {type(array).__name__}"
        raise TypeError(f"is {what}, but must be an array")

    def allocate(self, layout: Layout, device: int, stream: int) -> Operand:
        return ARRAYS.allocate(layout, device, stream)


PROTOCOLS = Protocols()
