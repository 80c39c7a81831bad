"""Joins and cuts the parts of weights, and changes the size of their groups. No value changes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .parts import Host, Parts

_USUAL_GROUP = 128


def difference(first: Parts, second: Parts) -> str | None:
    """Return what keeps two weights' rows from being one weight's, if anything."""
    if first.format._replace(n=0) != second.format._replace(n=0):
        return "format"
    alike = first.order is second.order or np.array_equal(np.asarray(first.order), np.asarray(second.order))
    return None if alike else "act-order"


def _combined(all: Sequence[Parts], combine: Callable[[list[Any]], Host]) -> Parts:
    first, codes, scales = all[0], combine([each.codes for each in all]), combine([each.scales for each in all])
    zeros = None if first.zeros is None else combine([each.zeros for each in all])
    return Parts(first.format._replace(n=codes.shape[-2]), codes, scales, zeros, first.order)


def concatenated(all: Sequence[Parts]) -> Parts:
    return all[0] if len(all) == 1 else _combined(all, lambda arrays: np.concatenate(arrays, -2))


def stacked(all: Sequence[Parts]) -> Parts:
    return _combined(all, np.stack)


def indexed(parts: Parts, index: tuple[Any, ...]) -> Parts:
    """Return some of the matrices and rows. `index` has an entry for each axis but the last."""
    return _combined([parts], lambda arrays: arrays[0][index])


def _with_groups(parts: Parts, size: int, groups: Host) -> Parts:
    zeros = None if parts.zeros is None else parts.zeros[..., groups]
    return parts._replace(format=parts.format._replace(group_size=size), scales=parts.scales[..., groups], zeros=zeros)


def refined(parts: Parts, size: int) -> Parts:
    """Return the weight in smaller groups, whose size divides the present one."""
    return _with_groups(parts, size, np.arange(0, parts.format.k, size) // parts.format.group)


def coarsened(parts: Parts) -> Parts:
    """Undo `refined` for groups of the usual size. Any other weight comes back as it is."""
    size = parts.format.group_size
    if size is None or size >= _USUAL_GROUP or _USUAL_GROUP % size or parts.scales.dtype == np.uint8:  # or MXFP4
        return parts
    groups, step = np.arange(parts.format.groups), _USUAL_GROUP // size
    for array in parts.scales, parts.zeros:
        if array is not None and not np.array_equal(array, array[..., groups - groups % step]):
            return parts
    return _with_groups(parts, _USUAL_GROUP, groups[::step])
