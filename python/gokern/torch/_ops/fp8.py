"""The shape rules of the FP8 operations, and the products' derivatives. Quantising has none."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._gradients import About, Gradient, Needs, Values, cast, run
from .._tensors import surely, type_name
from ._gate import through_gate
from .projections import Layer, _layers

_SIDE = 128
_least: Any = torch.sym_min


def _quantized(x: Tensor, block_rows: Any, block_columns: Any, dtype: str, residual: Any = None, **_: Any) -> Values:
    shape: list[Any] = list(x.shape)
    for axis, side in ((-2, block_rows), (-1, block_columns))[-x.dim() :]:
        shape[axis] = _least(shape[axis], 1) if side is None else (shape[axis] + side - 1) // side
    last = x.dim() - 1
    order = [last, *range(last)] if (block_rows, block_columns) == (1, _SIDE) else list(range(x.dim()))
    codes = x.new_empty(x.shape, dtype=getattr(torch, dtype))
    scales = torch.empty_permuted(shape, order, dtype=torch.float32, device=x.device)
    return (codes, scales) if residual is None else (codes, scales, residual.new_empty(x.shape))


def _product(x: Tensor, x_scales: Tensor, dtype: str, **rest: Any) -> Tensor:
    layers = _layers(list(rest.values()))[: 1 if "up" in rest else None]
    return x.new_empty((*x.shape[:-1], sum(layer.outputs for layer in layers)), dtype=getattr(torch, dtype))


def _blocks(codes: Tensor, scales: Tensor) -> list[tuple[int, Tensor]]:
    """Return each axis along which blocks of 128 have scales of their own, with the block of each index."""
    axes = [] if surely(scales.numel() == 1) else range(-min(codes.dim(), 2), 0)
    return [
        (axis, torch.arange(codes.size(axis), device=codes.device) // _SIDE)
        for axis in axes
        if not (surely(scales.size(axis) == 1) or surely(scales.size(axis) == codes.size(axis)))
    ]


def _spread(codes: Tensor, scales: Tensor) -> Tensor:
    """Return scales that broadcast to the codes."""
    for axis, blocks in _blocks(codes, scales):
        scales = scales.index_select(axis, blocks)
    return scales.reshape(()) if surely(scales.numel() == 1) else scales


def _values(codes: Tensor, scales: Tensor) -> Any:
    return run("mul", cast(codes, torch.float32), _spread(codes, scales))


def _through_scales(needs: Needs, of_values: Tensor, codes: Tensor, scales: Tensor) -> Values:
    """Return the gradients of codes and of their scales, from that of their product."""
    of_values, of_codes, of_scales = cast(of_values, torch.float32), None, None
    if needs[0]:
        of_codes = run("mul", of_values, _spread(codes, scales))
    if needs[1]:
        of_scales = run("mul", of_values, cast(codes, torch.float32))
        for axis, _ in _blocks(codes, scales):
            padding = (0, 0) * (-1 - axis) + (0, scales.size(axis) * _SIDE - codes.size(axis))
            padded: Any = torch.nn.functional.pad(of_scales, padding)
            of_scales = padded.unflatten(axis, (-1, _SIDE)).sum(axis)
        of_scales = of_scales.sum().reshape(scales.shape) if surely(scales.numel() == 1) else of_scales
    return of_codes, of_scales


def _through_x(needs: Needs, x: Tensor, x_scales: Tensor, weights: Sequence[Any], grads: Sequence[Tensor]) -> Values:
    """Each of the weights is a prepacked layer, or codes and their scales."""
    if not any(needs[:2]):
        return None, None
    of_values = None
    for weight, grad in zip(weights, grads, strict=True):
        if weight[0] is not None:
            values = run("dequantize", *weight[:3]) if isinstance(weight, Layer) else _values(*weight)
            of_values = run("linear", grad, cast(values, grad.dtype).mT, None, None, of_values, "exact")
    assert of_values is not None
    return _through_scales(needs, of_values, x, x_scales)


def _linear(needs: Needs, grad: Tensor, x: Tensor, x_scales: Tensor, *args: Any) -> Values:
    layer, scales = Layer(*args[:4]), args[4]
    of_x = _through_x(needs, x, x_scales, [layer if scales is None else (layer.weight, scales)], [grad])
    of_weight = of_scales = None
    if needs[2] or needs[6]:
        rows = cast(_values(x, x_scales), grad.dtype).unsqueeze(0).flatten(0, -2)
        of_values = run("matmul", grad.unsqueeze(0).flatten(0, -2).mT, rows, "exact")
        of_weight, of_scales = _through_scales((needs[2], needs[6]), of_values, layer.weight, scales)
    return *of_x, of_weight, None, None, grad, of_scales, grad


def _through_layers(needs: Needs, x: Tensor, x_scales: Tensor, layers: Sequence[Layer], grads: Any) -> Values:
    of_layers = [each for grad in grads for each in (None, None, None, grad)]
    return *_through_x(needs, x, x_scales, layers, grads), *of_layers


def _multi(needs: Needs, grad: Tensor, x: Tensor, x_scales: Tensor, *args: Any) -> Values:
    layers = _layers(args)
    return _through_layers(needs, x, x_scales, layers, grad.split_with_sizes([each.outputs for each in layers], -1))


def _gated(needs: Needs, grad: Tensor, x: Tensor, x_scales: Tensor, *args: Any) -> Values:
    layers, activation = _layers(args), args[-2]
    gate, up = (run("scaled_linear", x, x_scales, *layer, None, None, type_name(grad.dtype)) for layer in layers)
    return _through_layers(needs, x, x_scales, layers, through_gate(grad, gate, up, activation))


def _keep_all(needs: Needs, result: Tensor, *args: Any) -> Values:
    return args


_ABOUT = About(
    "`gk.linear` and `gk.matmul` of the dequantised operands, in the result's type",
    "the operands",
    "spreading and summing the scales; the sums for the biases",
    "no",
    "gokern; a `QuantizedWeight` gets none",
)

GRADIENTS = {
    "scaled_linear": Gradient(lambda needs, result, *args: args[:7], _linear, _ABOUT),
    "scaled_multi_linear": Gradient(_keep_all, _multi, _ABOUT._replace(backward="as for `scaled_linear`")),
    "scaled_gated_linear": Gradient(
        _keep_all, _gated, _ABOUT._replace(backward="both products again, and then as for `scaled_linear`")
    ),
}
RULES = {
    "quantize_fp8": _quantized,
    "rms_norm_fp8": _quantized,
    "gate_fp8": lambda gate, **rest: _quantized(gate, **rest),
    **dict.fromkeys(GRADIENTS, _product),
}
