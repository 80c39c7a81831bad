"""The operations that read and write each element once. The activations are for floating-point arrays, whose
operands broadcast and promote as for `add`.

Each takes these keywords:

out
    An array of the result's shape and type, which is written and returned. It may overlap the inputs.
device
    Where host arrays are computed: "cpu", "cuda" or "cuda:N".
variant
    A name from `variants`, or one with knobs from `variant`.
"""

from typing import Any

from .._call._entry import caller
from .._runtime import _dtypes
from ._settings import flag


def add(a: Any, b: Any, *, out: Any = None, device: Any = None, variant: str | None = None) -> Any:
    """Return `a + b`. Operands broadcast and promote as in torch, and either may be a number.

    Variants: "f32", "f32x4", "f16x2" and "f16x8", which take that many elements of that type a thread.
    """
    return caller()("add", out, device, variant, a, b)


def mul(a: Any, b: Any, *, out: Any = None, device: Any = None, variant: str | None = None) -> Any:
    """Return `a * b`. Operands broadcast and promote as in torch, and either may be a number."""
    return caller()("mul", out, device, variant, a, b)


def saxpy(alpha: Any, x: Any, y: Any, *, out: Any = None, device: Any = None, variant: str | None = None) -> Any:
    """Return `alpha * x + y` as a fused multiply-add, for floating-point types. `out=y` is the BLAS form.

    Variants: "naive" and "grid_stride".
    """
    return caller()("saxpy", out, device, variant, alpha, x, y)


def astype(x: Any, dtype: Any, *, out: Any = None, device: Any = None, variant: str | None = None) -> Any:
    """Return a copy of `x` in another type, given by name or as any framework spells it.

    To a float type, values are rounded once, to nearest even. Float to integer rounds likewise and
    saturates, and NaN gives 0. Integer to integer wraps. As in torch, what overflows float8_e4m3fn is NaN;
    `quantize_fp8` scales values to fit.
    """
    return caller()("astype", out, device, variant, x, _dtypes.name_of(dtype))


def gelu(x: Any, *, approximate: str = "none", out: Any = None, device: Any = None, variant: str | None = None) -> Any:
    """Return `x` times the normal distribution function at `x`. `approximate` is "none" or "tanh", as in torch."""
    return caller()("gelu", out, device, variant, x, approximate)


def bias_gelu(
    x: Any, bias: Any, *, approximate: str = "none", out: Any = None, device: Any = None, variant: str | None = None
) -> Any:
    """Return `gelu(x + bias)`, with no rounding to 16 bits in between."""
    return caller()("bias_gelu", out, device, variant, x, bias, approximate)


def silu_mul(gate: Any, up: Any, *, out: Any = None, device: Any = None, variant: str | None = None) -> Any:
    """Return `gate * sigmoid(gate) * up`, rounded once."""
    return caller()("silu_mul", out, device, variant, gate, up)


def gelu_mul(
    gate: Any, up: Any, *, approximate: str = "none", out: Any = None, device: Any = None, variant: str | None = None
) -> Any:
    """Return `gelu(gate) * up`, rounded once. `approximate` is as for `gelu`."""
    return caller()("gelu_mul", out, device, variant, gate, up, approximate)


def rotary(
    x: Any,
    cos: Any,
    sin: Any,
    *,
    interleaved: bool = False,
    out: Any = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `x * cos + concat(-second, first) * sin`, rounded once. `first` and `second` are the halves of `x`'s rows.

    This is the form of Llama and of transformers' `apply_rotary_pos_emb`. With `interleaved` each two neighbours are a
    pair instead, as in GPT-J. `cos` and `sin` have a value for each rotated column, of which there is an even number;
    any further columns of `x` are copied. The floating-point arrays' other axes broadcast, and their types promote.
    """
    return caller()("rotary", out, device, variant, x, cos, sin, flag("rotary", "interleaved", interleaved) or None)
