"""Moves arrays between the host and a GPU."""

from typing import Any

import numpy as np

from . import _devices, _dtypes, _events, _library
from ._array import ARRAYS
from ._frameworks import describe
from ._frameworks.host import NUMPY
from ._operand import CPU, Layout, Operand


def upload(array: Operand, device: int) -> Operand:
    """Copy a dense, pageable host array to a new Array. The host array may change on return."""
    layout = Layout(array.dtype, array.shape, array.strides)
    copy = ARRAYS.allocate(layout, device, 0)
    if layout.nbytes:
        _library.ask("copy", device, copy.address, array.address, layout.nbytes, copy.stream)
    return copy


def asnumpy(x: Any) -> np.ndarray[Any, Any]:
    """Return any array as a NumPy array. One on a GPU is copied, once the work queued on it has ended."""
    if isinstance(x, np.ndarray | list | tuple):
        return np.asarray(x)
    source = describe(x, "asnumpy", "x")
    layout = Layout.row_major(source.dtype, source.shape)
    result = NUMPY.allocate(layout, CPU, 0)
    name = _dtypes.NAMES[source.dtype]
    array: np.ndarray[Any, Any] = result.owner
    if source.device == CPU:
        _library.call("astype", array, "cpu", None, x, name)
    elif layout.nbytes:
        _devices.open_gpu(source.device)
        if source.strides != layout.strides or source.swapped:
            packed = ARRAYS.allocate(layout, source.device, source.stream)
            _library.call("astype", packed.owner, None, None, x, name)
            source = packed
        _library.ask("copy", source.device, result.address, source.address, layout.nbytes, source.stream)
        _events.wait_for(source.device, source.stream)
    return array
