"""Softmax and the norms, for floating-point arrays. `out`, `device` and `variant` are as for `add`.

16-bit types are computed in float32 and rounded once. A norm's `weight`, `bias` and `residual` have `x`'s type, or are
float32 beside a 16-bit `x`.
"""

from typing import Any

from .._call._entry import caller


def softmax(
    x: Any, dim: int = -1, *, scale: float = 1.0, out: Any = None, device: Any = None, variant: str | None = None
) -> Any:
    """Return the softmax of `scale * x` along `dim`. Variants: "multipass"."""
    return caller()("softmax", out, device, variant, x, dim, scale)


def log_softmax(
    x: Any, dim: int = -1, *, scale: float = 1.0, out: Any = None, device: Any = None, variant: str | None = None
) -> Any:
    """Return the logarithm of the softmax of `scale * x` along `dim`. Variants: "multipass"."""
    return caller()("log_softmax", out, device, variant, x, dim, scale)


def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    out: Any = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `(x - mean) / sqrt(variance + eps) * weight + bias` over the last axis. Variants: "multipass"."""
    return caller()("layer_norm", out, device, variant, x, weight, bias, eps)


def rms_norm(
    x: Any,
    weight: Any = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    out: Any = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `x * (offset + weight) / sqrt(mean(x**2) + eps)` over the last axis.

    That sum is not rounded to 16 bits. Without a weight, `offset` has no effect.
    """
    return caller()("rms_norm", out, device, variant, x, weight, eps, unless_zero(offset))


def add_layer_norm(
    x: Any,
    residual: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    out: tuple[Any, Any] | None = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `(layer_norm(s), s)`, where `s` is `x + residual` rounded to `residual`'s type.

    The norm has `x`'s type. `out=(x, residual)` works in place.
    """
    return caller()("add_layer_norm", out, device, variant, x, residual, weight, bias, eps)


def add_rms_norm(
    x: Any,
    residual: Any,
    weight: Any = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    out: tuple[Any, Any] | None = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `(rms_norm(s), s)`, where `s` is `x + residual` rounded to `residual`'s type.

    The norm has `x`'s type. `out=(x, residual)` works in place.
    """
    return caller()("add_rms_norm", out, device, variant, x, residual, weight, eps, unless_zero(offset))


def unless_zero(offset: Any) -> Any:
    """None gets the kernels that add nothing."""
    return None if isinstance(offset, (float, int)) and offset == 0 else offset
