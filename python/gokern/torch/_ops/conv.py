"""Convolution's shape rule, and its derivative: ours if it is depthwise, and otherwise torch's with TF32 off."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._arrays._frameworks.torch import is_traced
from ..._runtime._dynamo import hidden
from .._gradients import About, Gradient, Needs, run
from .._operators import TAGS, parts
from .._precision import without_tf32
from .._tensors import surely


def _is_ours(grad: Tensor, x: Tensor, weight: Tensor, groups: int, settings: Sequence[int]) -> bool:
    """Return whether `depthwise_conv_backward` serves a call. Its limits are in `conv/backward.go`."""
    if groups != x.size(1) or groups != weight.size(0) or (x.dtype == torch.float64 and not x.is_cpu):
        return False
    height, width = (1, *weight.shape[2:])[-2:]
    small = (height <= 11 and width <= 11) or (height == 1 and width <= 32)
    huge = any(surely(size > 2**28) for size in (x.numel() // groups, grad.numel() // groups, *settings[1::3]))
    return small and not huge and all(s <= 2 for s in settings[::3]) and all(d == 1 for d in settings[2::3])


def _depthwise(
    grad: Tensor, x: Tensor, weight: Tensor, groups: int, name: str | None, settings: Sequence[int], needs: Needs
) -> list[Tensor]:
    """Return what `_by_torch` would."""
    strides, paddings = settings[::3], settings[1::3]
    if name is not None:
        paddings = [(taps - 1) // 2 if name == "same" else 0 for taps in weight.shape[2:]]
    if in_1d := weight.dim() == 3:
        grad, x, weight = grad.unsqueeze(2), x.unsqueeze(2), weight.unsqueeze(2)
        strides, paddings = (1, *strides), (0, *paddings)
    found = run("depthwise_conv_backward", grad, x, weight, *strides, *paddings, *map(int, needs))
    return [each.squeeze(2) if in_1d and each.dim() > 1 else each for each in parts(found)]


def _depthwise_rule(x: Tensor, weight: Tensor, needs_x: int, needs_weight: int, needs_bias: int, **_: Any) -> Any:
    order = (0, 2, 3, 1) if _channels_last(x, weight, 1) else (0, 1, 2, 3)
    of_x = torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)
    results = of_x, x.new_empty(weight.shape), x.new_empty(weight.shape[:1])
    return [result for result, need in zip(results, (needs_x, needs_weight, needs_bias), strict=True) if need]


def _by_flipped_filters(
    grad: Tensor, weight: Tensor, groups: int, name: str | None, settings: Sequence[int], precision: str
) -> Any:
    """Return x's gradient as a convolution of the result's, or None if a stride or the padding rules that out."""
    moves: list[int] = []
    for taps, stride, padding, dilation in zip(weight.shape[2:], *(settings[i::3] for i in range(3)), strict=True):
        reach = (taps - 1) * dilation
        before = reach // 2 if name == "same" else 0 if name else padding
        if stride != 1 or not 0 <= reach - before <= 2**30 or (name == "same" and reach % 2):
            return None
        moves += 1, reach - before, dilation
    exchanged = weight.reshape(groups, -1, *weight.shape[1:]).transpose(1, 2).flatten(0, 1)
    flipped = exchanged.flip(list(range(2, weight.dim())))
    return run(f"conv{weight.dim() - 2}d", grad, flipped, None, groups, None, *moves, precision)


def _by_torch(
    grad: Tensor, x: Tensor, weight: Tensor, groups: int, name: str | None, settings: Sequence[int], needs: Needs
) -> list[Tensor]:
    """Return those that are needed of the gradients of a batched x, the weight and the bias."""
    strides, paddings, dilations = settings[::3], settings[1::3], settings[2::3]
    zeros, sizes = [0] * len(strides), x.shape
    if name == "valid":
        paddings = zeros
    elif name == "same":
        totals = [(taps - 1) * dilation for taps, dilation in zip(weight.shape[2:], dilations, strict=True)]
        paddings = [total // 2 for total in totals]
        if any(total % 2 for total in totals):
            x = functional.pad(x, [side for total in reversed(totals) for side in (0, total % 2)])
    with without_tf32(x):
        found: list[Tensor] = list(
            torch.ops.aten.convolution_backward(
                grad, x, weight, weight.shape[:1], strides, paddings, dilations, False, zeros, groups, needs
            )
        )
    if needs[0]:
        found[0] = found[0][tuple(map(slice, sizes))]
    return [gradient for gradient, need in zip(found, needs, strict=True) if need]


@hidden
def _on_shapes(grad: Tensor, x: Tensor, weight: Tensor, *settings: Any, device: str | None = None) -> list[Tensor]:
    likes = x, weight, weight[:, 0, 0] if weight.dim() == 3 else weight[:, 0, 0, 0]
    return [torch.empty_like(like, device=device) for like, need in zip(likes, settings[-1], strict=True) if need]


@hidden
def _as_promised(*args: Any) -> list[Tensor]:
    """Return the gradients with the strides that a compiler was told of."""
    return [
        found if found.stride() == like.stride() else torch.empty_like(like, device=found.device).copy_(found)
        for found, like in zip(_by_torch(*args), _on_shapes(*args, device="meta"), strict=True)
    ]


# An operator of its own, because a compiled graph would call torch's with TF32 on again.
_OPERATORS = torch.library.Library("gokern", "FRAGMENT")  # type: ignore[no-untyped-call]
_OPERATORS.define(  # type: ignore[no-untyped-call]
    "conv_backward(Tensor grad, Tensor x, Tensor weight, SymInt groups, str? padding_name, SymInt[] settings, "
    "bool[] needs) -> Tensor[]",
    tags=TAGS,
)
_OPERATORS.impl("conv_backward", _as_promised, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("gokern::conv_backward", _on_shapes, lib=_OPERATORS)


class _Backward(torch.autograd.Function):
    """Differentiates the backward pass, which is linear in each tensor. torch's own formula would use TF32."""

    @staticmethod
    @hidden
    def forward(ctx: Any, needs: Needs, settings: tuple[Any, ...], *tensors: Tensor) -> Any:
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.settings = settings
        return _backward(needs, *tensors, *settings)

    @staticmethod
    @hidden
    def backward(ctx: Any, at_x: Tensor | None, at_weight: Tensor | None, at_bias: Tensor | None) -> Any:
        (grad, x, weight), needs, settings = ctx.saved_tensors, ctx.needs_input_grad[2:], ctx.settings
        axes, of_grad, of_x, of_weight = weight.dim() - 2, None, None, None
        if needs[0]:
            pairs = [(a, b) for a, b in ((at_x, weight), (x, at_weight)) if a is not None and b is not None]
            terms = [run(f"conv{axes}d", *pair, None, *settings) for pair in pairs]
            terms += [] if at_bias is None else [at_bias.reshape(-1, *[1] * axes).expand_as(grad)]
            of_grad = sum(terms[1:], terms[0]) if terms else None
        if needs[1] and at_weight is not None:
            of_x = _backward((True, False, False), grad, x, at_weight, *settings)[0]
        if needs[2] and at_x is not None:
            of_weight = _backward((False, True, False), grad, at_x, weight, *settings)[1]
        return None, None, of_grad, of_x, of_weight


def _keep(needs: Needs, result: Tensor, x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> tuple[Any, ...]:
    return x, weight, *settings


def _backward(needs: Needs, *args: Any) -> Any:
    grad, x, weight, groups, name, *settings, precision = args
    if x.dim() < weight.dim():
        grad, x = grad.unsqueeze(0), x.unsqueeze(0)
    if torch.is_grad_enabled():
        return _Backward.apply(needs, args[3:], grad, x, weight)  # type: ignore[no-untyped-call]
    compute: Any = _depthwise
    of_x, wanted = None, tuple(needs[:3])
    if not _is_ours(grad, x, weight, groups, settings):
        compute = torch.ops.gokern.conv_backward if is_traced((grad, x, weight)) else _by_torch
        if needs[0] and precision == "tf32x3" and x.dtype == torch.float32:
            of_x = _by_flipped_filters(grad, weight, groups, name, settings, precision)
            wanted = of_x is None, *wanted[1:]
    found = iter(compute(grad, x, weight, groups, name, settings, wanted) if any(wanted) else ())
    gradients = [next(found) if need else None for need in wanted]
    return gradients[0] if of_x is None else of_x, *gradients[1:]  # autograd drops a batch that x lacks


def _result(
    x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, padding_name: Any, precision: str, **settings: int
) -> Tensor:
    values = list(settings.values())
    strides, paddings, dilations = values[::3], values[1::3], values[2::3]
    channel = x.dim() - len(strides) - 1
    shape = [*x.shape[:channel], weight.size(0)]
    for length, taps, stride, padding, dilation in zip(
        x.shape[channel + 1 :], weight.shape[2:], strides, paddings, dilations, strict=True
    ):
        padded, reach = length if padding_name else length + 2 * padding, (taps - 1) * dilation + 1
        shape.append(length if padding_name == "same" else (padded - reach) // stride + 1)
    order = list(range(x.dim()))
    if _channels_last(x, weight, channel):
        order.append(order.pop(channel))
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


def _channels_last(x: Tensor, weight: Tensor, channel: int) -> bool:
    """This and the next are Go's, in `conv/format.go`."""
    steps = [x.stride(axis) for axis in range(channel + 1, x.dim()) if not surely(x.size(axis) <= 1)]
    if steps and not surely(x.size(channel) <= 1) and not any(surely(size == 0) for size in x.shape[channel:]):
        return surely(x.stride(channel) != 0) and all(surely(step > x.stride(channel)) for step in steps)
    return weight.dim() == 4 and (_looks_channels_last(x) or _looks_channels_last(weight))


def _looks_channels_last(images: Tensor) -> bool:
    shape, strides = list(images.shape), list(images.stride())
    if images.dim() == 3:
        shape, strides = [1, *shape], [shape[0] * strides[0], *strides]
    reach = 1
    for axis in 1, 3, 2, 0:
        if surely(shape[axis] == 0) or surely(strides[axis] < reach) or (axis == 0 and surely(reach == strides[1])):
            return False
        reach = strides[axis] * shape[axis]
    return True


_ABOUT = About(
    "kernels of our own if it is [depthwise](ops/conv.md#gradients), and otherwise torch's, with TF32 off",
    "`x` and `weight`",
    "all of a dense one",
    "yes",
    "gokern if depthwise, and otherwise torch",
)

GRADIENTS = dict.fromkeys(("conv1d", "conv2d"), Gradient(_keep, _backward, _ABOUT))
RULES = {"conv1d": _result, "conv2d": _result, "depthwise_conv_backward": _depthwise_rule}
