"""Convolution, as in `torch.nn.functional`. `out`, `device` and `variant` are as for `add`.

The arrays are floating-point and of one type. 16-bit types are summed in float32 and rounded once. float32 is never
rounded to TF32, but `precision="tf32x3"` lets tensor cores reach its accuracy by three products. Under torch's
autocast, tensors other than float64 are first cast to its type, unless `out` is given.
"""

from collections.abc import Sequence
from typing import Any

from .._call._entry import caller

Sides = int | Sequence[int]


def conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sides = 1,
    padding: Sides | str = 0,
    dilation: Sides = 1,
    groups: int = 1,
    *,
    precision: str = "exact",
    out: Any = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `x` `([batch,] channels, length)` filtered by `weight` `(outputs, channels / groups, taps)`.

    `padding` is the zeros on each side, "valid" for none, or "same" for those that keep the length at a stride of 1.
    If `x`'s channels are innermost in memory, so are the result's.
    """
    name = None
    if type(padding) is not int:
        name, padding = (padding, 0) if isinstance(padding, str) else (None, _single("padding", padding))
    stride = stride if type(stride) is int else _single("stride", stride)
    dilation = dilation if type(dilation) is int else _single("dilation", dilation)
    return caller()("conv1d", out, device, variant, x, weight, bias, groups, name, stride, padding, dilation, precision)


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sides = 1,
    padding: Sides | str = 0,
    dilation: Sides = 1,
    groups: int = 1,
    *,
    precision: str = "exact",
    out: Any = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `x` `([batch,] channels, height, width)` filtered by `weight` `(outputs, channels / groups, h, w)`.

    `stride`, `padding` and `dilation` are each an integer, or a pair for the height and the width. `padding` is the
    zeros on each side, "valid" for none, or "same" for those that keep the size at a stride of 1. If `x` is channels
    last, so is the result.
    """
    name = None
    if isinstance(padding, str):
        name, padding = padding, 0
    sh, sw = (stride, stride) if type(stride) is int else _pair("stride", stride)
    ph, pw = (padding, padding) if type(padding) is int else _pair("padding", padding)
    dh, dw = (dilation, dilation) if type(dilation) is int else _pair("dilation", dilation)
    return caller()("conv2d", out, device, variant, x, weight, bias, groups, name, sh, ph, dh, sw, pw, dw, precision)


def _single(name: str, setting: Any) -> Any:
    if not isinstance(setting, (tuple, list)):
        return setting
    if len(setting) != 1:
        raise ValueError(f"conv1d: {name} is {setting!r}, but must be one integer")
    return setting[0]


def _pair(name: str, setting: Any) -> tuple[Any, Any]:
    if not isinstance(setting, (tuple, list)):
        return setting, setting
    if len(setting) not in (1, 2):
        raise ValueError(f"conv2d: {name} is {setting!r}, but must be one integer or two")
    return setting[0], setting[-1]
