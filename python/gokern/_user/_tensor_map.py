"""Tensor maps, with which a user's kernel has TMA copy boxes of an array."""

import base64
import dataclasses
import json
from typing import Any

from .._arrays import _views
from .._arrays._frameworks import describe
from .._runtime import _dtypes, _library
from .._runtime._dynamo import opaque
from .._runtime._operand import Layout, Operand

# CUtensorMapDataType. Any other type is copied as the unsigned integer of its size.
_TYPES = {"int32": 3, "int64": 5, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {None: 0, 32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle
_UNIT = 16  # bytes, of which addresses, strides and a box's rows are multiples


@dataclasses.dataclass(frozen=True, eq=False)
class TensorMap:
    """What `tensor_map` returns. It keeps its array alive."""

    array: Any = dataclasses.field(repr=False)
    box: tuple[int, ...]
    swizzle: int | None
    layout: Layout = dataclasses.field(repr=False)

    def _memory(self, kernel: str, name: str) -> Operand:
        """Return the bytes that the array spans, which a launch treats as it does any array."""
        operand = describe(self.array, kernel, name)
        if operand.layout != self.layout:
            raise ValueError(f"{kernel}: {name} is a tensor map whose array has since changed its shape or strides")
        return operand._replace(dtype=_dtypes.UINT8, shape=(self.layout.extent()[1],), strides=(1,))

    def _encoded(self, address: int, device: int, what: str) -> bytes:
        if address % _UNIT:
            raise ValueError(f"{what} is a tensor map whose array is not aligned to {_UNIT} bytes")
        dtype, shape, strides = self.layout
        fields = {
            "Address": address,
            "Shape": shape[::-1],
            "Strides": [stride if size > 1 else _UNIT for size, stride in zip(shape, strides, strict=True)][-2::-1],
            "Box": self.box[::-1],
            "Rank": len(shape),
            "Type": _TYPES.get(_dtypes.NAMES[dtype], _UNSIGNED[_dtypes.SIZES[dtype]]),
            "Swizzle": _SWIZZLES[self.swizzle],
        }
        return base64.b64decode(_library.ask("tensor_map", device, json.dumps(fields)))


@opaque
def tensor_map(x: Any, box: Any, *, swizzle: int | None = None) -> TensorMap:
    """Return the argument for a kernel's `CUtensorMap` parameter, with which TMA copies boxes of `x` (sm_90 and later).

    `x` has one to five axes. The last is dense, and the others' strides are multiples of 16 bytes. `box` has a size of
    up to 256 for each axis, in the order of `x.shape`, whereas the kernel gives its coordinates from the last axis on.
    A box's rows are a multiple of 16 bytes, and as long as `swizzle` if that is 32, 64 or 128. A load gives zeros
    outside `x`.
    """
    operand, sides = describe(x, "tensor_map", "x"), tuple(_views.integers(box, "tensor_map: box"))
    shape, strides, size = operand.shape, operand.strides, _dtypes.SIZES[operand.dtype]
    if size not in _UNSIGNED or operand.swapped:
        raise TypeError("tensor_map: x must have elements of at most 8 bytes, in the machine's byte order")
    if not 1 <= len(shape) <= 5 or not all(0 < n <= 2**32 for n in shape):
        raise ValueError(f"tensor_map: x has shape {shape}, but must have 1 to 5 axes, each of 1 to 2**32 elements")
    outer = [stride for n, stride in zip(shape[:-1], strides, strict=False) if n > 1]
    if (shape[-1] > 1 and strides[-1] != size) or any(stride % _UNIT or not 0 <= stride < 2**40 for stride in outer):
        raise ValueError(
            f"tensor_map: x has byte strides {strides}, but its last axis must be dense, and the others' strides "
            f"multiples of {_UNIT} that are not negative"
        )
    if len(sides) != len(shape) or not all(1 <= side <= 256 for side in sides):
        raise ValueError(f"tensor_map: box is {box!r}, but must have a size of 1 to 256 for each of {len(shape)} axes")
    if swizzle not in tuple(_SWIZZLES):
        raise ValueError(f"tensor_map: swizzle is {swizzle!r}, but must be None, 32, 64 or 128")
    if (row := sides[-1] * size) % _UNIT or swizzle not in (None, row):
        wanted = f"as many as swizzle, {swizzle}" if swizzle else f"a multiple of {_UNIT}"
        raise ValueError(f"tensor_map: box has rows of {row} bytes, but must have {wanted}")
    return TensorMap(x, sides, swizzle, operand.layout)
