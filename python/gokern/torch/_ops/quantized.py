"""The shape rules and the derivative of the quantised operations."""

from typing import Any

import torch
from torch import Tensor

from ..._ops.quantized.format import Format, parse, quantized
from .._gradients import About, Gradient, Needs, Values, cast, run
from .._shapes import broadcast
from .._tensors import surely, type_name


def _quantize(weight: Tensor, bits: int, group_size: int | None, symmetric: int, floating: int) -> Tensor:
    *batch, n, k = weight.shape
    format = quantized(
        int(n), int(k), type_name(weight.dtype), "fp8" if floating else bits, group_size, bool(symmetric)
    )
    return weight.new_empty((*batch, *format.packed_shape), dtype=torch.uint8)


def _dequantize(q: Tensor, format: str, **_: Any) -> Tensor:
    found = parse(format)
    return q.new_empty((*q.shape[:-2], found.n, found.k), dtype=getattr(torch, found.dtype))


def _linear(x: Tensor, q: Tensor, format: str, x_scales: Tensor | None, **_: Any) -> Tensor:
    found = parse(format)
    shape = [*broadcast(x.shape[:-2], q.shape[:-2]), *x.shape[-2:-1], found.n]
    if x.dtype != torch.int8:
        return x.new_empty(shape)
    return x.new_empty(shape, dtype=getattr(torch, found.dtype) if x_scales is None else x_scales.dtype)


def _keep(
    needs: Needs,
    result: Tensor,
    x: Tensor,
    q: Tensor,
    order: Any,
    format: str,
    bias: Any,
    x_scales: Any,
    activation: Any,
    residual: Any,
) -> Values:
    if activation is not None and any(needs[:6]):
        return x, x.dim() == 1, q, order, format, x_scales, bias, activation
    weight = (q, order) if needs[0] or needs[5] else (None, None)
    return x if needs[5] else None, x.dim() == 1, *weight, format, x_scales, None, None


def _backward(
    needs: Needs,
    grad: Tensor,
    x: Any,
    is_vector: bool,
    q: Any,
    order: Any,
    format: str,
    x_scales: Any,
    bias: Any,
    activation: Any,
) -> Values:
    of_x = of_scales = None
    of_residual = grad
    if activation is not None:
        inner = run("quantized_linear", x, q, order, format, bias, x_scales, None, None)
        grad = run("activation_backward", grad, inner, 0.0, activation)
    if needs[0] or needs[5]:
        weight = cast(run("dequantize", q, order, format), grad.dtype)
        of_x = run("matmul", grad.unsqueeze(-2) if is_vector else grad, weight, "exact")
        if x_scales is not None:
            of_x, of_scales = _through_scales(needs, of_x, x, x_scales, parse(format))
    return of_x, None, None, None, grad, of_scales, None, of_residual


def _through_scales(needs: Needs, of_scaled: Tensor, x: Any, x_scales: Tensor, format: Format) -> Values:
    """Return the gradients of x and its scales, from that of their product."""
    scales = torch.atleast_2d(x_scales)  # type: ignore[no-untyped-call]
    rows, groups = scales.shape[-2:]
    if surely(of_scaled.numel() == 0):
        return of_scaled, torch.zeros_like(x_scales)
    width = format.group if surely(groups == format.groups) else format.k // groups
    wide = torch.promote_types(of_scaled.dtype, torch.float32)

    def in_blocks(matrices: Tensor) -> Any:
        padded: Any = torch.nn.functional.pad(matrices, (0, groups * width - format.k))
        return padded.unflatten(-1, (groups, width)).unflatten(-3, (rows, -1))

    of_x = of_scales = None
    if needs[0]:
        of_x = (in_blocks(of_scaled.to(wide)) * scales[..., None, :, None]).flatten(-4, -3).flatten(-2)[..., : format.k]
    if needs[5]:
        of_scales = in_blocks(of_scaled.to(wide) * x).sum((-3, -1))
    return of_x, of_scales


_ABOUT = About(
    "`gk.dequantize` and `gk.matmul` for `x`, and as for `linear` with an activation. The weight gets none.",
    "the packed weight; `x` only for `x_scales` or an activation",
    "the sum for `bias`; the products and sums for `x_scales`",
    "without an activation",
    "gokern; the weight gets none",
)

GRADIENTS = {"quantized_linear": Gradient(_keep, _backward, _ABOUT)}
RULES = {"quantize": _quantize, "dequantize": _dequantize, "quantized_linear": _linear}
