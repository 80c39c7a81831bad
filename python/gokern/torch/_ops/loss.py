"""The shape rules and the derivatives of the losses."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..._arrays._frameworks.torch import is_traced
from .._gradients import About, Gradient, Needs, Values, run
from .._tensors import type_name

_HALF_SCALE = 2**15  # as in ops/loss/loss.go


def _loss(first: Tensor, reduction: str) -> Tensor:
    shape = first.shape[:-1] if reduction == "none" else ()
    return first.new_empty(shape, dtype=torch.float64 if first.dtype == torch.float64 else torch.float32)


def _gradients_rule(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None, **rest: Any) -> list[Tensor]:
    shapes = {"needs_x": x.shape, "needs_weight": weight.shape, "needs_bias": weight.shape[:1]}
    return [x.new_empty(shape, dtype=dtype) for flag, shape in shapes.items() if rest[flag]]


def _with_gradients_rule(x: Tensor, reduction: str, **rest: Any) -> list[Tensor]:
    dtype = torch.float32 if x.dtype == torch.float16 else x.dtype
    return [_loss(x, reduction), *_gradients_rule(x, dtype=dtype, **rest)]


def _wanted(needs: Needs) -> list[int]:
    """Return whether x, the weight and the bias need a gradient."""
    return [int(needs[i]) for i in (0, 1, 3)]


def _in_place_of_arguments(wanted: Iterable[int], found: Iterable[Tensor]) -> Values:
    each = iter(found)
    of_x, of_weight, of_bias = (next(each) if flag else None for flag in wanted)
    return of_x, of_weight, None, of_bias


def _recompute(needs: Needs, grad: Tensor, *args: Any) -> Values:
    found = run("linear_cross_entropy_backward", *args, *_wanted(needs), grad)
    return _in_place_of_arguments(_wanted(needs), found if isinstance(found, tuple) else (found,))


def _keep_made(needs: Needs, results: Any, *args: Any) -> Values:
    return *args[:8], *_in_place_of_arguments(args[8:], results[1:] if isinstance(results, tuple) else ())


def _scale_made(needs: Needs, grad: Tensor, *rest: Any) -> Values:
    args, made = rest[-12:-4], rest[-4:]
    x, _, target, _, _, ignore_index, reduction, _ = args
    # What the forward pass made has no graph, and would pass for a constant in a second derivative.
    if torch.is_grad_enabled() or any(needs[i] and made[i] is None for i in (0, 1, 3)):
        return _recompute(needs, grad, *args)
    if x.dtype == torch.float16:
        count = (target != ignore_index).sum().clamp(min=1) if reduction == "mean" else 1
        grad = grad / (count * _HALF_SCALE)
    last_use = not is_traced((grad, x)) and not torch._C._autograd._get_current_graph_task_keep_graph()

    def scaled(gradient: Tensor) -> Any:
        out = gradient.detach() if last_use and gradient.dtype == x.dtype else None
        return run("scale_gradient", gradient, grad, type_name(x.dtype), out=out)

    return tuple(scaled(gradient) if need else None for gradient, need in zip(made, needs, strict=False))


_OF_LAYER = About(
    "for a mean or sum, two more products in the forward pass, which it scales; otherwise the logits again",
    "the operands, and those gradients",
    "counting the targets, for float16",
)

GRADIENTS = {
    "cross_entropy": Gradient(
        lambda needs, result, *args: args,
        lambda needs, grad, *args: (run("cross_entropy_backward", *args, grad),),
        About("a fused kernel", "the logits and targets"),
    ),
    "linear_cross_entropy": Gradient(lambda needs, result, *args: args, _recompute, _OF_LAYER),
    "linear_cross_entropy_with_gradients": Gradient(
        _keep_made, _scale_made, _OF_LAYER, lambda needs, results: results[1:] if isinstance(results, tuple) else ()
    ),
}
RULES = {
    "cross_entropy": lambda logits, reduction, **_: _loss(logits, reduction),
    "cross_entropy_backward": lambda logits, **_: logits.new_empty(logits.shape),
    "linear_cross_entropy": lambda x, reduction, **_: _loss(x, reduction),
    "linear_cross_entropy_with_gradients": _with_gradients_rule,
    "linear_cross_entropy_backward": _gradients_rule,
}
