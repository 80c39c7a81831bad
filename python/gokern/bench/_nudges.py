"""Copies of a call's arguments with their floats moved a little, which show how large each result's terms are."""

import sys
from typing import Any

import numpy as np

from .._runtime import _dtypes
from ._arrays import JAX, kind_of, map_leaves, type_of
from ._copies import Block, Copier, Placed

_MANTISSA_BITS, _KEPT_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}, 5
#: The usual move, as a fraction of the value.
NUDGE = 2.0**-7

_PARTS = {"complex64": "float32", "complex128": "float64"} | {name: name for name in _MANTISSA_BITS}

_WINDOW = 64 << 10  # bytes
_WINDOWS = 4


def varied(copier: Copier) -> tuple[Any, list[Placed]] | None:
    """Return a copy whose floats differ by more than any tolerance, or None if it has none.

    Only a few windows of a large array change, from its start to its end, so the cost does not grow with the size.
    """
    value, places = copier.placed()
    for whole in False, True:
        changes = [_shrink(place, 0.75 - 0.05 * (number % 7), whole) for number, place in enumerate(places)]
        if any(changes):
            return value, places
    return None


def _shrink(place: Placed, factor: float, whole: bool) -> bool:
    block, changed = place.block, False
    if (name := _part_type(block)) is None:
        return False
    length = block.size if block.size <= _WINDOW * _WINDOWS else _WINDOW
    dtype = _dtypes.as_numpy(_dtypes.CODES[name])
    spare = (block.size - length) // dtype.itemsize
    for offset in {spare * window // (_WINDOWS - 1) * dtype.itemsize for window in range(_WINDOWS)}:
        data = block.span.read(place.low + offset, length)
        values = data[: length // dtype.itemsize * dtype.itemsize].view(dtype)
        with np.errstate(all="ignore"):
            if not whole and not (np.isfinite(values) & (values != np.rint(values))).any():
                continue
            values *= dtype.type(factor)
        changed |= _move(data, name, 0, whole)  # for a function that no scale affects
        block.span.write(place.low + offset, data)
    return changed


def _part_type(block: Block) -> str | None:
    """Return the type of the floats that a block is made of, if it is."""
    dtype, *others = {type_of(array) for array, _ in block.members}
    native = getattr(block.members[0][0].dtype, "isnative", True)
    return _PARTS.get(dtype) if native and not others else None


def nudged(copier: Copier, seed: int) -> Any:
    """Whole numbers may be indices, sizes or masks, so they move only if no other float does."""
    value, changed = _nudged(copier, seed, whole=False)
    return value if changed else _nudged(copier, seed, whole=True)[0]


def _nudged(copier: Copier, seed: int, *, whole: bool) -> tuple[Any, bool]:
    value, places = copier.placed()
    changes = []
    for place in places:
        block = place.block
        if name := _part_type(block):
            data = block.span.read(place.low, block.size)
            changes.append(_move(data, name, seed, whole))
            block.span.write(place.low, data)

    def of_jax(leaf: Any) -> Any:
        if kind_of(leaf) is not JAX or type_of(leaf) not in _PARTS:
            return leaf
        data = np.array(leaf).reshape(-1).view(np.uint8)
        changes.append(_move(data, _PARTS[type_of(leaf)], seed, whole))
        return sys.modules["jax"].device_put(data.view(leaf.dtype).reshape(leaf.shape), leaf.sharding)

    return map_leaves(of_jax, value), any(changes)


def _move(data: np.ndarray[Any, Any], name: str, seed: int, whole: bool) -> bool:
    """Scramble the low bits of floats in place, and return whether any could move.

    With an even seed equal values stay equal, for a function that needs ties or symmetry. With an odd one they part, or
    terms that cancel by being equal would still cancel.
    """
    dtype = _dtypes.as_numpy(_dtypes.CODES[name])
    values = data[: len(data) // dtype.itemsize * dtype.itemsize].view(dtype)
    bits = values.view(f"u{dtype.itemsize}")
    count = len(bits) if seed % 2 else None
    drawn = np.random.default_rng(seed).integers(np.iinfo(bits.dtype).max, size=count, dtype=bits.dtype)
    hashes = drawn if seed % 2 else bits * (drawn | 1)
    hashes >>= 8 * dtype.itemsize - (_MANTISSA_BITS[name] - _KEPT_BITS)
    with np.errstate(invalid="ignore"):
        moving = np.isfinite(values) & (values != (0 if whole else np.rint(values)))
    bits ^= hashes * moving
    if whole:
        values[values == 0] = NUDGE
    return bool(moving.any())
