"""The plain arrays that users save, as docs/ops/quantized.md describes them. Every version must stay readable."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._runtime import _dtypes
from .format import MX_GROUP, Format, floating
from .parts import Host, Parts, Reader, groups_of, join_nibbles, split_nibbles

_EXPONENT_BITS = {8: 4, 4: 2}  # of a floating-point code, by all its bits
FIELDS = (
    *("version", "shape", "bits", "group_size", "signed", "has_zeros", "has_g_idx", "exponent_bits", "dtype"),
    *("codes", "scales", "zeros", "g_idx"),
)


def header(format: Format, batch: tuple[int, ...], has_g_idx: bool) -> dict[str, Host]:
    numbers = {
        "version": format.version,
        "shape": (*batch, format.n, format.k),
        "bits": format.bits,
        "group_size": format.group_size or 0,
        "signed": format.signed,
        "has_zeros": format.zeros != "none",
        "has_g_idx": has_g_idx,
    }
    if format.floating:
        numbers["exponent_bits"] = _EXPONENT_BITS[format.bits]
    fields = {name: np.array(value, np.int64) for name, value in numbers.items()}
    return fields | {"dtype": np.zeros((), _dtypes.as_numpy(_dtypes.CODES[format.dtype]))}


def layouts(format: Format, batch: tuple[int, ...], has_g_idx: bool) -> dict[str, tuple[tuple[int, ...], str]]:
    """Return the shape and type of each field that follows the header."""
    each = (*batch, format.n, format.groups)
    found = {"codes": ((*each[:-1], -(-format.k * format.bits // 8)), "uint8"), "scales": (each, format.scales)}
    if format.zeros != "none":
        found["zeros"] = each, "int32" if format.zeros == "wide" else "uint8"
    return found | ({"g_idx": ((format.k,), "int32")} if has_g_idx else {})


def to_fields(parts: Parts) -> dict[str, Host]:
    format = parts.format
    fields = header(format, parts.codes.shape[:-2], parts.order is not None)
    fields |= {"codes": join_nibbles(parts.codes) if format.bits == 4 else parts.codes, "scales": parts.scales}
    if parts.zeros is not None:
        fields["zeros"] = parts.zeros if format.zeros == "wide" else parts.zeros.astype(np.uint8)
    if parts.order is not None:
        fields["g_idx"] = groups_of(parts.order, format)
    return fields


class _Fields:
    def __init__(self, read: Reader, arrays: Mapping[str, Any], prefix: str) -> None:
        self.read, self.arrays, self.prefix = read, arrays, prefix

    def __getitem__(self, name: str) -> tuple[str, Any]:
        """Return a field's key and value."""
        if (key := self.prefix + name) not in self.arrays:
            raise self.read.wrong(key, "is missing", "be among a saved weight's arrays")
        value = self.arrays[key]
        if name in ("scales", "dtype") and isinstance(value, np.ndarray) and value.dtype == np.dtype("V2"):
            value = value.view(_dtypes.as_numpy(_dtypes.CODES["bfloat16"]))  # NumPy's files lose that type's name
        return key, value

    def number(self, name: str, low: int, high: int, wanted: str) -> int:
        key, value = self[name]
        number = int(self.read.shaped(key, self.read.integers(key, value), ()))
        if not low <= number <= high:
            raise self.read.wrong(key, f"is {number}", f"be {wanted}")
        return number

    def optional(self, name: str) -> bool:
        wanted = self.number(f"has_{name}", 0, 1, "0 or 1")
        if not wanted and self.prefix + name in self.arrays:
            raise self.read.wrong(self.prefix + name, "is present", f"not be, since has_{name} is 0")
        return bool(wanted)

    def floating(self, n: int, k: int, dtype: str, bits: int, group_size: int | None) -> tuple[Format, Host]:
        """Return the format and the scales of version 2, whose other numbers follow from its bits."""
        format = floating(n, k, dtype, bits, group_size)
        fixed = {"exponent_bits": _EXPONENT_BITS[bits], "signed": 1, "has_zeros": 0, "has_g_idx": 0}
        for name, value in (fixed | ({"group_size": MX_GROUP} if bits == 4 else {})).items():
            self.number(name, value, value, f"{value} for {format.name}")
        if bits == 4 and k % MX_GROUP:
            raise self.read.wrong(self.prefix + "shape", f"ends in {k}", f"end in a multiple of {MX_GROUP} for mxfp4")
        key, value = self["scales"]
        if (scales := self.read.array(key, value)).dtype.name != format.scales:
            raise self.read.wrong(key, f"is {scales.dtype}", f"be {format.scales} for {format.name}", TypeError)
        return format, scales


def from_fields(caller: str, arrays: Any, prefix: str) -> tuple[Parts, Any]:
    """Return the parts, and the array whose kind and device they should take."""
    read = Reader(caller, one_device=False)
    if not isinstance(arrays, Mapping):
        raise read.wrong("arrays", f"is of type {type(arrays).__name__}", "map names to arrays", TypeError)
    fields = _Fields(read, arrays, prefix)
    version = fields.number("version", 1, 2, "1 or 2; a later version needs a later gokern")
    key, value = fields["shape"]
    shape = read.within(key, read.integers(key, value), 0, 2**40)
    if shape.ndim != 1 or shape.size < 2:
        raise read.wrong(key, f"is {shape.tolist()}", "list at least two lengths")
    *batch, n, k = shape.tolist()
    bits = read.bits(fields.number("bits", 4, 8, "4 or 8"), prefix + "bits")
    group_size = fields.number("group_size", 0, 2**63 - 1, "positive, or 0 for the whole row") or None
    dtype = read.floats(*fields["dtype"]).dtype.name
    if version == 2:
        format, scales = fields.floating(n, k, dtype, bits, group_size)
    elif prefix + "exponent_bits" in arrays:
        raise read.wrong(prefix + "exponent_bits", "is present", "not be, since version is 1")
    else:
        signed, scales = bool(fields.number("signed", 0, 1, "0 or 1")), read.floats(*fields["scales"])
        format = Format(n, k, bits, signed, group_size, "none", scales.dtype.name, dtype)

    why = f" for a shape of {(*batch, n, k)}, {bits} bits and a group_size of {group_size or 0}"
    wanted, (key, value) = layouts(format, tuple(batch), False), fields["codes"]
    codes, zeros = read.bytes(key, value), None
    read.shaped(key, codes, wanted["codes"][0], why)
    read.shaped(prefix + "scales", scales, wanted["scales"][0], why)
    if fields.optional("zeros"):
        key, given = fields["zeros"]
        zeros = read.shaped(key, read.integers(key, given), scales.shape, why)
        if zeros.dtype.name not in ("uint8", "int32"):
            raise read.wrong(key, f"is {zeros.dtype}", "be uint8 or int32", TypeError)
        if zeros.dtype == np.uint8:
            read.within(key, zeros, 0, 2**bits - 1)
        zeros, format = read.stored_zeros(key, zeros.astype(np.int64) - format.offset, format)
    order = None
    if fields.optional("g_idx"):
        key, given = fields["g_idx"]
        order = read.order(key, read.integers(key, given), format)
    return Parts(format, split_nibbles(codes)[..., :k] if bits == 4 else codes, scales, zeros, order), value
