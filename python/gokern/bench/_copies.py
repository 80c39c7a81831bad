"""Copies of a call's arguments that keep their strides, alignment and aliasing."""

import ctypes
import math
from typing import Any

from .. import _devices, _library
from .._operand import CPU
from ._arrays import Region, arrays_in, kind_of, map_leaves, region_of

_ALIGNMENT = 256  # the widest that any access benefits from
_MOST_COPIES = 1024
_MOST_BYTES = 1 << 30  # reached only by views that touch little of the memory they span


class _Block:
    """Arrays of one framework that overlap, and so are copied as one."""

    def __init__(self, array: Any, region: Region) -> None:
        self.kind, self.span, self.members = kind_of(array), region, [(array, region.address)]

    def absorb(self, array: Any, region: Region) -> bool:
        if kind_of(array) is not self.kind or not region.overlaps(self.span):
            return False
        high = max(self.span.high, region.high)
        self.span = self.span._replace(high=high, nbytes=min(self.span.nbytes + region.nbytes, high - self.span.low))
        self.members.append((array, region.address))
        return True

    def copy(self) -> dict[int, Any]:
        span, size = self.span, self.span.high - self.span.low
        buffer = self.kind.buffer(self.members[0][0], size + _ALIGNMENT)
        start = self.kind.region(buffer).address
        offset = (span.low - start) % _ALIGNMENT
        if span.device == CPU:
            ctypes.memmove(start + offset, span.low, size)
        else:
            _devices.open_gpu(span.device)
            _library.ask("copy", span.device, start + offset, span.low, size, span.stream)
        return {id(array): self.kind.view(array, buffer, offset + at - span.low) for array, at in self.members}


class Copier:
    """Makes copies of a value in which arrays are nested. Whatever else it holds is shared."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._blocks: list[_Block] = []
        self._loose: list[Any] = []
        found = {id(array): (array, region_of(array)) for array in arrays_in(value)}
        for array, region in sorted(found.values(), key=lambda pair: (pair[1].device, pair[1].low)):
            if not (region.nbytes and kind_of(array).is_plain(array)):
                self._loose.append(array)
            elif not any(block.absorb(array, region) for block in self._blocks):
                self._blocks.append(_Block(array, region))
        regions = [block.span for block in self._blocks] + [region_of(array) for array in self._loose]
        self.devices = {region.device for region in regions}
        self.nbytes = sum(region.nbytes for region in regions)
        self._spanned = sum(max(region.high - region.low, region.nbytes) for region in regions)

    def copy(self) -> Any:
        twins = {id(array): kind_of(array).clone(array) for array in self._loose}
        for block in self._blocks:
            twins |= block.copy()
        return map_leaves(lambda leaf: twins.get(id(leaf), leaf), self._value)

    def enough_for(self, nbytes: int) -> list[Any]:
        """Return at least one copy, and within bounds as many as it takes to touch that many bytes."""
        count = min(math.ceil(nbytes / self.nbytes), _MOST_COPIES, _MOST_BYTES // self._spanned) if self.nbytes else 1
        return [self.copy() for _ in range(max(count, 1))]
