"""The arrays of FP8 and MXFP4 weights, as parts and back."""

from typing import Any

import numpy as np

from ..._runtime import _dtypes
from .format import MX_GROUP, floating
from .parts import Host, Parts, Reader, join_nibbles, split_nibbles

_E4M3 = "float8_e4m3fn"
_BLOCK = 128  # the side of the blocks that checkpoints have


def _sides(read: Reader, block: Any) -> tuple[int | None, ...]:
    if not isinstance(block, tuple | list) or len(block) != 2:
        raise read.wrong("block", f"is {block!r}", "be (rows, columns)", TypeError)
    sides = tuple(side if side is None else read.integer("block", side) for side in block)
    if not all(side is None or 0 < side < 2**63 for side in sides):
        raise read.wrong("block", f"is {block!r}", "have positive sides, or None for a whole axis")
    return sides


def _count(length: int, side: int | None) -> int:
    return -(-length // side) if side else 1


def fp8(read: Reader, codes: Any, scales: Any, block: Any, dtype: Any) -> Parts:
    """Check the arguments of `from_fp8`."""
    codes = read.matrices("codes", read.array("codes", codes))
    if codes.dtype.name not in (_E4M3, "uint8"):
        raise read.wrong("codes", f"is {codes.dtype}", f"be {_E4M3}, or its bits as uint8", TypeError)
    given, (*batch, n, k) = read.floats("scales", scales), codes.shape
    if given.size == 1 and given.ndim < codes.ndim:
        scales = given.reshape((1,) * codes.ndim)
    else:
        scales = given.reshape(given.shape + (1,) * (codes.ndim - given.ndim))
    *lead, down, across = scales.shape
    rows, columns = (None if down == 1 else 1 if down == n else _BLOCK), (None if across == 1 else _BLOCK)
    wanted = f"be one number, or have a shape of {tuple(batch)} and then 1 or {n} rows, or blocks of 128 or of `block`"
    if block is not None:
        rows, columns = _sides(read, block)
        wanted = f"have shape {(*batch, _count(n, rows), _count(k, columns))} for blocks of {block!r}"
    fits = len(lead) == len(batch) and all(size in (1, whole) for size, whole in zip(lead, batch, strict=True))
    if not fits or (down, across) != (_count(n, rows), _count(k, columns)):
        raise read.wrong("scales", f"has shape {given.shape} beside codes of shape {codes.shape}", wanted)
    format = floating(n, k, read.dtype(dtype), 8, columns)
    by_rows = scales.astype(np.float32)[..., np.arange(n) // (rows or max(n, 1)), : format.groups]
    return Parts(format, codes.view(np.uint8), np.broadcast_to(by_rows, (*batch, n, format.groups)), None, None)


def mxfp4(read: Reader, blocks: Any, scales: Any, dtype: Any) -> Parts:
    """Check the arguments of `from_mxfp4`."""
    blocks, scales = read.bytes("blocks", blocks), read.matrices("scales", read.bytes("scales", scales))
    *rows, groups = scales.shape
    flat = (*rows, groups * MX_GROUP // 2)
    if blocks.shape != flat:
        read.shaped("blocks", blocks, (*scales.shape, MX_GROUP // 2), f" or {flat}, for scales of shape {scales.shape}")
    format = floating(rows[-1], groups * MX_GROUP, read.dtype(dtype), 4, MX_GROUP)
    return Parts(format, split_nibbles(blocks.reshape(flat)), scales, None, None)


def published_codes(parts: Parts) -> Host:
    """Return the codes as `from_fp8` or `from_mxfp4` takes them."""
    if parts.format.bits == 8:
        return parts.codes.view(_dtypes.as_numpy(_dtypes.CODES[_E4M3]))
    return join_nibbles(parts.codes).reshape(*parts.scales.shape, MX_GROUP // 2)
