"""Cross entropy, alone and fused with the output layer. `out`, `device` and `variant` are as for `add`."""

import math
import numbers
import sys
from typing import Any

from .._call._entry import caller
from .elementwise import astype
from .quantized import QuantizedWeight, dequantize


def _smoothing(operation: str, label_smoothing: Any) -> Any:
    """Return None for none, since that has a faster plan."""
    if isinstance(label_smoothing, numbers.Real) and not 0 <= float(label_smoothing) <= 1:
        raise ValueError(f"{operation}: label_smoothing is {label_smoothing}, but must be from 0 to 1")
    return None if isinstance(label_smoothing, numbers.Real) and label_smoothing == 0 else label_smoothing


def cross_entropy(
    logits: Any,
    target: Any,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    out: Any = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return the mean of `-log_softmax(logits)[target]`, with the classes on the last axis.

    `target` has int32 or int64 classes, in the shape of the other axes. The loss is float32, or float64 for float64.
    `reduction` may also be "sum" or "none". A row whose target is `ignore_index` has no loss and no gradient, and does
    not count in the mean. Any other target that is no class is a ValueError on the CPU, and gives NaN on a GPU.
    """
    smoothing = _smoothing("cross_entropy", label_smoothing)
    return caller()("cross_entropy", out, device, variant, logits, target, ignore_index, reduction, smoothing)


def linear_cross_entropy(
    x: Any,
    weight: Any,
    target: Any,
    bias: Any = None,
    *,
    softcap: float | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    out: Any = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `cross_entropy` of `x @ weight.T + bias`, holding only a chunk of those logits at a time.

    `weight` is `(classes, inputs)`: an array of `x`'s type, or a `QuantizedWeight`. With `softcap`, the logits are
    `softcap * tanh(logits / softcap)`. A mean or sum that needs gradients computes them in this call, so evaluate
    under `torch.no_grad()`.
    """
    smoothing = _smoothing("linear_cross_entropy", label_smoothing)
    if isinstance(softcap, numbers.Real) and not 0 < float(softcap) < math.inf:
        raise ValueError(f"linear_cross_entropy: softcap is {softcap}, but must be positive and finite, or None")
    if isinstance(weight, QuantizedWeight):
        weight = dequantize(weight, device=device if isinstance(device, str) else None)
        if getattr(x, "dtype", weight.dtype) != weight.dtype:
            weight = astype(weight, x.dtype)
    args = x, weight, target, bias, softcap, ignore_index, reduction, smoothing
    needs = [int(getattr(array, "requires_grad", False) is True) for array in (x, weight, bias)]
    # As any backward pass, these gradients are made where the tensors are.
    stays = out is None and (device is None or getattr(x, "is_cuda", False))
    if any(needs) and stays and reduction != "none" and sys.modules["torch"].is_grad_enabled():
        return caller()("linear_cross_entropy_with_gradients", None, device, variant, *args, *needs)[0]
    return caller()("linear_cross_entropy", out, device, variant, *args)
