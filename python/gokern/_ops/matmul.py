"""Matrix multiplication, for floating-point arrays of one type. `out`, `device` and `variant` are as for `add`.

16-bit types are summed in float32 and rounded once. `precision="tf32"` lets tensor cores round float32 operands to 10
bits of mantissa, and "tf32x3" lets them reach float32's accuracy by three such products. Under torch's autocast,
tensors other than float64 are first cast to its type, except that, as in torch, a call with `out` casts nothing.
"""

from typing import Any

from .._call._entry import caller


def matmul(
    a: Any, b: Any, *, precision: str = "exact", out: Any = None, device: Any = None, variant: str | None = None
) -> Any:
    """Return `a @ b`, with vectors, batches and broadcasting as in `torch.matmul`."""
    return caller()("matmul", out, device, variant, a, b, precision)


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    residual: Any = None,
    precision: str = "exact",
    out: Any = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `activation(x @ weight.T + bias) + residual`, rounded once.

    `activation` is None, "relu", "gelu", "gelu_tanh" or "silu". `out=residual` works in place.
    """
    return caller()("linear", out, device, variant, x, weight, bias, activation, residual, precision)
