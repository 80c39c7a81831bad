"""gokern's own array, for results that no framework allocates."""

import math
from typing import Any

import numpy as np

from . import _dtypes, _library
from ._events import Resource
from ._operand import Framework, Layout, Operand, device_name, plain_stream

_DLPACK_CUDA = 2


class _Memory(Resource):
    """A block of the pool. Every use on another stream is joined back into the one that frees it."""

    def __init__(self, nbytes: int, device: int) -> None:
        self.device, self.stream = device, 0
        self.address: int = _library.ask("allocate", device, max(nbytes, 1), self.stream)
        self.release_by("free", device, self.address, self.stream)


class Array:
    """An array in GPU memory. torch, CuPy and JAX take it without a copy through their `from_dlpack`."""

    __module__ = "gokern"

    _memory: _Memory
    _layout: Layout

    def __init__(self) -> None:
        raise TypeError("an Array comes from an operation")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return _dtypes.as_numpy(self._layout.dtype)

    @property
    def device(self) -> str:
        return device_name(self._memory.device)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"gokern.Array(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise TypeError("an Array in GPU memory is not copied to the host silently; use gokern.asnumpy")

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._memory.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("an Array is exported only in place, on its own device")
        if stream != -1:
            _library.ask("order", self._memory.device, plain_stream(stream), self._memory.stream)
        versioned = max_version is not None and max_version[0] >= 1
        return _library.core().export_dlpack(ARRAYS.describe(self), self, *self.__dlpack_device__(), versioned)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self._layout.strides,
            "typestr": self.dtype.str,
            "data": (self._memory.address if self.size else 0, False),
            "stream": self._memory.stream or 1,
        }


class Arrays(Framework):
    stream_ordered = True

    def describe(self, array: Array) -> Operand:
        memory = array._memory
        return Operand(memory.address, *array._layout, memory.stream, False, memory.device, self, array)

    def allocate(self, layout: Layout, device: int, stream: int) -> Operand:
        array = object.__new__(Array)
        array._memory, array._layout = _Memory(layout.nbytes, device), layout
        return self.describe(array)


ARRAYS = Arrays()
