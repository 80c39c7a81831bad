"""What is known of a packed weight besides its bytes.

Exported programs hold both, so they are stored data, as docs/ops/quantized.md describes them. Another packing needs
another version, and the operators must go on taking these. Integer codes are "v1", and floating-point ones "v2".
"""

from typing import Any, NamedTuple

from ..._runtime import _dtypes

MX_GROUP = 32  # the columns that share a scale in MXFP4
_FLOATING = {8: "fp8", 4: "mxfp4"}


class Format(NamedTuple):
    n: int
    k: int
    bits: int
    signed: bool
    group_size: int | None
    zeros: str  # "none", "packed" in as many bits as a code, or "wide"
    scales: str
    dtype: str
    floating: bool = False  # the codes are e4m3 or e2m1. Those of e2m1 have exponents for scales.

    @property
    def name(self) -> str:
        return _FLOATING[self.bits] if self.floating else f"int{self.bits}"

    @property
    def version(self) -> int:
        """The first that can store it."""
        return 2 if self.floating else 1

    @property
    def shown_bits(self) -> int | str:
        """The `bits` of users."""
        return self.name if self.floating else self.bits

    def text(self) -> str:
        """Return the form that Go reads."""
        codes, group = self.name if self.signed else "u" + self.name, self.group_size or 0
        return f"v{self.version} {self.n} {self.k} {codes} {group} {self.zeros} {self.scales} {self.dtype}"

    @property
    def group(self) -> int:
        """The columns in each group but the last."""
        return max(min(self.group_size or self.k, self.k), 1)

    @property
    def groups(self) -> int:
        return -(-self.k // self.group)

    @property
    def offset(self) -> int:
        """What is added to codes and zero points to store them."""
        return 1 << self.bits - 1 if self.signed and not self.floating else 0

    @property
    def packed_shape(self) -> tuple[Any, Any]:
        zero_bits = {"none": 0, "packed": self.bits, "wide": 32}[self.zeros]
        record = 64 * _dtypes.SIZES[_dtypes.CODES[self.scales]] + 8 * zero_bits
        return (self.n + 63) // 64, (self.k + 63) // 64 * 512 * self.bits + self.groups * record


def parse(text: str) -> Format:
    if not text.startswith(("v1 ", "v2 ")):
        raise ValueError(f'format is "{text}", but must be v1 or v2; a later one needs a later gokern')
    _, n, k, codes, group, zeros, scales, dtype = text.split(" ")
    bits, signed = int(codes[-1]), codes[0] != "u"
    return Format(int(n), int(k), bits, signed, int(group) or None, zeros, scales, dtype, "fp" in codes)


def floating(n: int, k: int, dtype: str, bits: int, group_size: int | None) -> Format:
    """Return the format of FP8 or MXFP4."""
    return Format(n, k, bits, True, group_size, "none", "float32" if bits == 8 else "uint8", dtype, True)


def quantized(n: int, k: int, dtype: str, bits: int | str, group_size: int | None, symmetric: bool) -> Format:
    """Return the format that `quantize` gives."""
    if isinstance(bits, str):
        return floating(n, k, dtype, 8, group_size)
    return Format(n, k, bits, symmetric, group_size, "none" if symmetric else "packed", dtype, dtype)
