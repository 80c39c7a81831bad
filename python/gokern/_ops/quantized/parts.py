"""A weight's parts on the host: reading and checking them, and the ways to and from the packed bytes."""

import numbers
import operator
from typing import Any, NamedTuple

import numpy as np

from ..._arrays import _memory
from ..._arrays._frameworks import describe
from ..._arrays._host import NUMPY
from ..._call import _entry
from ..._runtime import _devices, _dtypes
from ..._runtime._dtypes import FLOATS
from ..._runtime._operand import CPU, Layout, Operand, device_name
from .format import Format

Host = np.ndarray[Any, Any]

_FARTHEST_ZERO = 2**30  # so that a code minus its zero point fits int32


class Parts(NamedTuple):
    """Codes and zero points are as stored, that is, plus the format's offset."""

    format: Format
    codes: Host  # uint8 (..., n, k)
    scales: Host  # (..., n, groups)
    zeros: Host | None  # likewise
    order: Host | None  # int32 (k,): the columns, group after group


def detached(array: Any) -> Any:
    return array.detach() if getattr(array, "requires_grad", False) else array


def placed(array: Host, like: Operand | None) -> Any:
    """Return a host array as one of another's kind, on its device."""
    if like is None or like.framework is NUMPY:
        return array
    if like.device != CPU:
        _devices.open_gpu(like.device)
    result = like.framework.allocate(
        Layout.row_major(_dtypes.code_of(array.dtype), array.shape), like.device, like.stream
    )
    _memory.copy(result.owner, array)
    return like.framework.deliver(result, like)


def split_nibbles(pairs: Host) -> Host:
    """Return the two halves of each byte along the last axis, the low one first."""
    wide = pairs.astype("<u2", order="C")
    wide |= wide << 4
    wide &= 0x0F0F
    return wide.view(np.uint8)


def join_nibbles(codes: Host) -> Host:
    pairs = codes[..., ::2].copy()
    pairs[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return pairs


class Reader:
    """Brings one call's arrays to the host, and words its refusals."""

    def __init__(self, caller: str, *, one_device: bool = True) -> None:
        self._caller, self._one_device, self._first = caller, one_device, ""
        self.like: Operand | None = None  # the first array, whose kind and device the weight takes

    def wrong(self, name: str, found: str, wanted: str, error: type[Exception] = ValueError) -> Exception:
        return error(f"{self._caller}: {name} {found}, but must {wanted}")

    def array(self, name: str, value: Any) -> Host:
        if isinstance(value, list | tuple | numbers.Real):
            try:
                return np.array(value)
            except ValueError:
                raise self.wrong(name, "is a ragged list", "be rectangular") from None
        if value is None:
            raise self.wrong(name, "is None", "be an array", TypeError)
        operand = describe(detached(value), self._caller, name)
        if self.like is None:
            self.like, self._first = operand, name
        elif self._one_device and operand.device != self.like.device:
            where = f"be on {device_name(self.like.device)} as {self._first} is"
            raise self.wrong(name, f"is on {device_name(operand.device)}", where)
        array = _memory.asnumpy(detached(value))
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())

    def integers(self, name: str, value: Any) -> Host:
        array = self.array(name, value)
        if array.dtype.kind not in "iu":
            raise self.wrong(name, f"is {array.dtype}", "hold integers", TypeError)
        return array

    def bytes(self, name: str, value: Any) -> Host:
        array = self.array(name, value)
        if array.dtype != np.uint8:
            raise self.wrong(name, f"is {array.dtype}", "be uint8", TypeError)
        return array

    def floats(self, name: str, value: Any) -> Host:
        array = self.array(name, value)
        if isinstance(value, list | tuple | int) and array.dtype.kind == "i":
            return array.astype(np.float64)
        if array.dtype.name not in FLOATS:
            raise self.wrong(name, f"is {array.dtype}", "be floating-point", TypeError)
        return array

    def shaped(self, name: str, array: Host, shape: tuple[int, ...], why: str = "") -> Host:
        if array.shape != shape:
            raise self.wrong(name, f"has shape {array.shape}", f"have shape {shape}{why}")
        return array

    def matrices(self, name: str, array: Host) -> Host:
        if array.ndim < 2:
            raise self.wrong(name, f"has shape {array.shape}", "have at least two axes")
        return array

    def within(self, name: str, array: Host, low: int, high: int) -> Host:
        for value in (int(array.min()), int(array.max())) if array.size else ():
            if not low <= value <= high:
                raise self.wrong(name, f"holds {value}", f"hold values from {low} to {high}")
        return array

    def integer(self, name: str, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise self.wrong(name, f"is {value!r}", "be an integer", TypeError)
        return operator.index(value)

    def flag(self, name: str, value: Any) -> bool:
        if not isinstance(value, bool | np.bool_):
            raise self.wrong(name, f"is {value!r}", "be True or False", TypeError)
        return bool(value)

    def bits(self, value: Any, name: str = "bits") -> int:
        if (bits := self.integer(name, value)) not in (4, 8):
            raise self.wrong(name, f"is {bits}", "be 4 or 8")
        return bits

    def bits_or_fp8(self, value: Any) -> int | str:
        """Check the `bits` of `quantize`."""
        if (bits := value if isinstance(value, str) else self.integer("bits", value)) not in (4, 8, "fp8"):
            raise self.wrong("bits", f"is {bits!r}", 'be 4 or 8, or "fp8"')
        return bits

    def group_size(self, value: Any) -> int | None:
        if value is not None and not 0 < (value := self.integer("group_size", value)) < 2**63:
            raise self.wrong("group_size", f"is {value}", "be positive, or None for the whole row")
        return value  # type: ignore[no-any-return]

    def dtype(self, value: Any) -> str:
        if (name := _dtypes.name_of(value)) not in FLOATS:
            raise self.wrong("dtype", f"is {name}", f"be one of {', '.join(FLOATS)}", TypeError)
        return name

    def order(self, name: str, g_idx: Any, format: Format) -> Host | None:
        """Return the order that puts each group's columns together, unless they already are."""
        if g_idx is None:
            return None
        groups = self.shaped(name, self.integers(name, g_idx), (format.k,), ", a group for each input")
        self.within(name, groups, 0, format.groups - 1)
        order, places = np.argsort(groups, kind="stable"), np.arange(format.k)
        if not np.array_equal(groups[order], places // format.group):
            raise self.wrong(name, "has groups of other sizes", f"give each but the last {format.group} inputs")
        return None if np.array_equal(order, places) else order.astype(np.int32)

    def stored_zeros(self, name: str, zeros: Host, format: Format) -> tuple[Host, Format]:
        """Return zero points as they are stored, and the format that holds them."""
        stored = self.within(name, zeros, -_FARTHEST_ZERO, _FARTHEST_ZERO).astype(np.int32) + np.int32(format.offset)
        return stored, format._replace(zeros="wide" if np.any(stored >> format.bits) else "packed")

    def expanded(self, name: str, array: Host, shape: tuple[int, ...], *, by_groups: bool) -> Host:
        """Return scales or zero points for each row and group. Unless `by_groups`, a row may have one for all."""
        if array.size == 1 and array.ndim <= len(shape):
            return np.broadcast_to(array.reshape(()), shape)
        *batch, n, groups = shape
        if 2 <= array.ndim <= len(shape):
            *lead, rows, columns = array.shape
            fits = all(size in (1, whole) for size, whole in zip(reversed(lead), reversed(batch), strict=False))
            fits &= columns == groups or (columns == 1 and not (by_groups and groups))
            if fits and (rows == n or (rows and n % rows == 0)):
                return np.broadcast_to(array if rows == n else array.repeat(n // rows, -2), shape)
        wanted = f"have shape {shape} for this group_size, or a number of rows that divides {n}"
        raise self.wrong(name, f"has shape {array.shape}", wanted)


def from_arrays(
    read: Reader, codes: Any, scales: Any, zeros: Any, g_idx: Any, bits: Any, group_size: Any, signed: Any, dtype: Any
) -> Parts:
    """Check the arguments of `from_parts`."""
    codes, scales = read.matrices("codes", read.integers("codes", codes)), read.floats("scales", scales)
    signed = read.flag("signed", signed)
    types = scales.dtype.name, read.dtype(scales.dtype if dtype is None else dtype)
    n, k = codes.shape[-2:]
    format = Format(n, k, read.bits(bits), signed, read.group_size(group_size), "none", *types)
    codes = read.within("codes", codes, -format.offset, 2**format.bits - 1 - format.offset).astype(np.uint8, copy=False)
    shape, grouped_zeros = (*codes.shape[:-1], format.groups), False
    if zeros is not None:
        zeros, format = read.stored_zeros("zeros", read.integers("zeros", zeros), format)
        grouped_zeros = zeros.shape[-1:] == shape[-1:]
        zeros = read.expanded("zeros", zeros, shape, by_groups=False)
    scales = read.expanded("scales", scales, shape, by_groups=not grouped_zeros)
    stored = codes + np.uint8(format.offset) if signed else codes
    return Parts(format, stored, scales, zeros, read.order("g_idx", g_idx, format))


def pack(parts: Parts) -> Host:
    zeros = np.broadcast_to(np.int32(0), parts.scales.shape) if parts.zeros is None else parts.zeros
    arguments = parts.codes, parts.scales, zeros, parts.order, parts.format.text()
    packed: Host = _entry.call("quantized_pack", None, "cpu", None, *arguments)
    return packed


def unpack(packed: Any, order: Any, format: Format) -> Parts:
    order = None if order is None else _memory.asnumpy(order)
    arguments = _memory.asnumpy(packed), order, format.text()
    codes, scales, zeros = _entry.call("quantized_unpack", None, "cpu", None, *arguments)
    return Parts(format, codes, scales, None if format.zeros == "none" else zeros, order)


def groups_of(order: Host, format: Format) -> Host:
    """Return the `g_idx` that an order stands for."""
    groups = np.zeros(format.k, np.int32)
    groups[order.clip(0, format.k - 1)] = np.arange(format.k) // format.group
    return groups
