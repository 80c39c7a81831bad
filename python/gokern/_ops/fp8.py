"""Quantising to FP8, and products of FP8 operands. `out`, `device` and `variant` are as for `add`.

An FP8 array comes with float32 scales, one for each block of its last two axes: `values = codes * scale`. Each side of
a block is 1, 128 or None, the whole axis, and the last block may be short.
"""

from collections.abc import Sequence
from typing import Any

from .._call._entry import caller
from .._runtime import _dtypes
from ._layers import layer_arguments, several_layers
from .rows import unless_zero

Block = tuple[int | None, int | None]


def _format(operation: str, block: Any, dtype: Any) -> tuple[Any, ...]:
    if not isinstance(block, (tuple, list)) or len(block) != 2:
        raise TypeError(f"{operation}: block is {block!r}, but must be a pair of rows and columns")
    return block[0], block[1], _dtypes.name_of(dtype)


def quantize_fp8(
    x: Any,
    *,
    block: Block = (1, None),
    dtype: Any = "float8_e4m3fn",
    out: tuple[Any, Any] | None = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `(codes, scales)`, with a scale for each block of rows by columns, so that `x` is about `codes * scale`.

    A block's largest magnitude becomes the largest code. One with NaN or an infinity becomes all NaN.
    """
    return caller()("quantize_fp8", out, device, variant, x, *_format("quantize_fp8", block, dtype))


def rms_norm_fp8(
    x: Any,
    weight: Any = None,
    eps: float = 1e-6,
    *,
    residual: Any = None,
    offset: float = 0.0,
    block: Block = (1, None),
    dtype: Any = "float8_e4m3fn",
    out: tuple[Any, ...] | None = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `quantize_fp8(rms_norm(x))`, without storing the norm.

    With a `residual` the norm is `add_rms_norm`, and the result is `(codes, scales, sum)`.
    """
    format = _format("rms_norm_fp8", block, dtype)
    return caller()("rms_norm_fp8", out, device, variant, x, residual, weight, eps, unless_zero(offset), *format)


def gate_fp8(
    gate: Any,
    up: Any,
    *,
    activation: str = "silu",
    block: Block = (1, None),
    dtype: Any = "float8_e4m3fn",
    out: tuple[Any, Any] | None = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `quantize_fp8(activation(gate) * up)`, without storing the product.

    `activation` is "silu", "gelu" or "gelu_tanh". The operands have one shape, and may be the two halves of one array.
    """
    return caller()("gate_fp8", out, device, variant, gate, up, activation, *_format("gate_fp8", block, dtype))


def scaled_linear(
    x: Any,
    x_scales: Any,
    weight: Any,
    weight_scales: Any = None,
    bias: Any = None,
    *,
    residual: Any = None,
    dtype: Any = "bfloat16",
    out: Any = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `(x * x_scales) @ (weight * weight_scales).T + bias + residual`, for FP8 codes and their blocks' scales.

    The scales' shapes say the blocks: one number, or the operand's axes with one for each row, 1 by 128 or 128 by 128.
    `weight` may be an FP8 `QuantizedWeight`, which has its own. `bias` and `residual` have the result's `dtype`.
    Variants: "mma_sync", "wgmma".
    """
    layer, name = layer_arguments(weight, bias), _dtypes.name_of(dtype)
    return caller()("scaled_linear", out, device, variant, x, x_scales, *layer, weight_scales, residual, name)


def scaled_multi_linear(
    x: Any,
    x_scales: Any,
    weights: Sequence[Any],
    biases: Sequence[Any] | None = None,
    *,
    dtype: Any = "bfloat16",
    out: Any = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `scaled_linear` with each of one to three FP8 `QuantizedWeight`s, side by side along the last axis.

    `biases` is None, or has an array or None for each weight.
    """
    layers = several_layers("scaled_multi_linear", weights, biases)
    return caller()("scaled_multi_linear", out, device, variant, x, x_scales, *layers, _dtypes.name_of(dtype))


def scaled_gated_linear(
    x: Any,
    x_scales: Any,
    gate: Any,
    up: Any,
    gate_bias: Any = None,
    up_bias: Any = None,
    *,
    activation: str | None = "silu",
    dtype: Any = "bfloat16",
    out: Any = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `activation(g) * u`, where `g` and `u` are `scaled_linear` with two FP8 `QuantizedWeight`s.

    `activation` is as for `linear`.
    """
    layers, name = (*layer_arguments(gate, gate_bias), *layer_arguments(up, up_bias)), _dtypes.name_of(dtype)
    return caller()("scaled_gated_linear", out, device, variant, x, x_scales, *layers, activation, name)
