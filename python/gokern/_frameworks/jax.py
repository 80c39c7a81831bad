"""JAX arrays. They are immutable, so a result is made elsewhere and handed over when it is queued."""

from typing import Any

import jax
import numpy as np

from .. import _dtypes
from .._array import ARRAYS
from .._operand import CPU, Framework, Layout, Operand
from .host import NUMPY
from .protocols import from_dlpack


class Jax(Framework):
    row_major = True

    def describe(self, array: Any) -> Operand:
        if isinstance(array, jax.core.Tracer):
            raise TypeError("is being traced by JAX, but gokern needs real data; call it outside jit and grad")
        _dtypes.code_of(array.dtype)
        if array.is_deleted():
            raise ValueError("has been deleted or donated")
        if len(array.devices()) > 1:
            raise ValueError("is spread over several devices, but must be on one")
        (place,) = array.devices()
        operand = NUMPY.describe(np.asarray(array)) if place.platform == "cpu" else from_dlpack(array)
        unwritable = "is a JAX array, and those cannot be changed"
        return operand._replace(framework=self, owner=(place, operand.owner), unwritable=unwritable)

    def allocate(self, layout: Layout, device: int, stream: int) -> Operand:
        dtype = _dtypes.as_numpy(layout.dtype)
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise TypeError(f"the result is {dtype}, which JAX would narrow; set jax_enable_x64")
        return ARRAYS.allocate(layout, device, stream)

    def deliver(self, result: Operand, first: Operand) -> Any:
        if result.device == CPU:
            return jax.device_put(result.owner, first.owner[0])
        return jax.dlpack.from_dlpack(result.owner)


JAX = Jax()
