"""Activations, for floating-point arrays. Operands broadcast and promote as for `add`, whose keywords these share."""

from typing import Any

from . import _library


def gelu(x: Any, *, approximate: str = "none", out: Any = None, device: Any = None, variant: str | None = None) -> Any:
    """Return `x` times the normal distribution function at `x`. `approximate` is "none" or "tanh", as in torch."""
    return _library.call("gelu", out, device, variant, x, approximate)


def bias_gelu(
    x: Any, bias: Any, *, approximate: str = "none", out: Any = None, device: Any = None, variant: str | None = None
) -> Any:
    """Return `gelu(x + bias)`, with no rounding to 16 bits in between."""
    return _library.call("bias_gelu", out, device, variant, x, bias, approximate)


def silu_mul(gate: Any, up: Any, *, out: Any = None, device: Any = None, variant: str | None = None) -> Any:
    """Return `gate * sigmoid(gate) * up`, rounded once."""
    return _library.call("silu_mul", out, device, variant, gate, up)
