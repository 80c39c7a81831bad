"""Which calls of a `QuantizedLinear` multiply on FP8 tensor cores. torch.compile traces these functions."""

from typing import Any

import torch
from torch import Tensor

from .._arrays._frameworks import autocast
from .._decoder import _rounding
from .._decoder._rounding import Fp8Input
from .._ops.fp8 import quantize_fp8
from .._ops.quantized.format import parse
from ._tensors import PLAIN, is_exporting, is_hopper, surely

_TYPES = torch.bfloat16, torch.float16, torch.float32


def of_layer(layer: Any, like: Tensor) -> Fp8Input | None:
    """Return what a layer does, without a gradient, with inputs that have a tensor's type and device.

    Training mode counts as needing one, since reentrant checkpointing runs its first pass without.
    """
    if layer.activations is None or layer.training or layer._order is not None or like.dtype not in _TYPES:
        return None
    is_faster = like.is_cuda and like.dtype.itemsize == 2 and is_hopper(like.device.index)
    return _rounding.fp8_input(layer.activations, parse(layer._text), layer.fp8_activations, is_faster)


def of_call(layer: Any, x: Any) -> Fp8Input | None:
    """Return how a call quantises its input, or None if it does not. One that is to be refused does not."""
    if getattr(layer, "activations", None) is None or type(x) not in PLAIN or x.is_nested or not x.dim():
        return None
    found, bias = of_layer(layer, x), layer.bias
    if found is None or x.device != layer._packed.device or not surely(x.size(-1) == layer.in_features):
        return None
    if bias is not None and (type(bias) not in PLAIN or bias.dtype != x.dtype):
        return None
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return None
    kind = x.device.type
    if autocast.may_be_on() and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != x.dtype:
        return None
    return found if found.least_rows == 1 or _has_rows(x, found.least_rows) else None


def _has_rows(x: Tensor, least: int) -> bool:
    """An exported program must serve all the sizes that it was given, and so cannot guard on one."""
    enough = x.numel() >= least * x.size(-1)
    if not is_exporting():
        return surely(enough)
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(enough)


def quantized(x: Tensor, how: Fp8Input) -> Any:
    """Return the codes and their scales."""
    return quantize_fp8(x, block=(1, how.columns))
