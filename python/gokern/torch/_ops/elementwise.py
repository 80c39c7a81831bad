"""The derivatives of the elementwise operations."""

from typing import Any

import torch
from torch import Tensor

from .._gradients import MUL, About, Gradient, Needs, Values, cast, keep_factors, keep_nothing, run, through_factors

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def _keep_rotary(needs: Needs, result: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: Any) -> Values:
    return x if needs[1] or needs[2] else None, *((cos, sin) if needs[0] else (None, None)), cos.size(-1), interleaved


def _partners(values: Tensor, interleaved: Any) -> Tensor:
    """Return the array with the two elements of each pair exchanged, and the new first one negated."""
    half = values.size(-1) // 2
    first, second = (values[..., ::2], values[..., 1::2]) if interleaved else (values[..., :half], values[..., half:])
    pair = [-second, first]
    return torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)


def _rotary(needs: Needs, grad: Tensor, x: Any, cos: Any, sin: Any, rotated: int, interleaved: Any) -> Values:
    of_x = run("rotary_backward", grad, cos, sin, interleaved) if needs[0] else None
    return of_x, *_of_angles(needs, grad, x, rotated, interleaved)


def _rotary_backward(needs: Needs, grad: Tensor, x: Any, cos: Any, sin: Any, rotated: int, interleaved: Any) -> Values:
    of_x = run("rotary", grad, cos, sin, interleaved) if needs[0] else None
    return of_x, *_of_angles(needs, x, grad, rotated, interleaved)


def _of_angles(needs: Needs, grad: Tensor, x: Tensor, rotated: int, interleaved: Any) -> Values:
    return (
        run("mul", grad[..., :rotated], x[..., :rotated]) if needs[1] else None,
        run("mul", grad[..., :rotated], _partners(x[..., :rotated], interleaved)) if needs[2] else None,
    )


def _keep_all(needs: Needs, result: Tensor, *args: Any) -> Values:
    return args


def _bias_gelu(needs: Needs, grad: Tensor, x: Any, bias: Any, approximate: str) -> Values:
    return (run("activation_backward", grad, x, bias, _GELUS[approximate]),) * 2


_FUSED = About("a fused kernel", "the operands")
_ROTARY = About(
    "one kernel for `x`, and `gk.mul` for the angles",
    "the angles; `x` only for their gradients",
    "exchanging the partners, for `sin`",
    "yes",
)

GRADIENTS = {
    "add": Gradient(keep_nothing, lambda needs, grad: (grad, grad), About("the incoming gradient", second="yes")),
    "mul": MUL,
    "saxpy": Gradient(
        keep_factors, lambda needs, grad, alpha, x: (*through_factors(needs, grad, alpha, x), grad), MUL.about
    ),
    "astype": Gradient(
        lambda needs, result, x, dtype: (x.dtype,),
        lambda needs, grad, dtype: (cast(grad, dtype),),
        About("`gk.astype`. An integer result has none.", second="yes"),
    ),
    "gelu": Gradient(_keep_all, lambda needs, grad, x, form: _bias_gelu(needs, grad, x, 0.0, form)[:1], _FUSED),
    "bias_gelu": Gradient(_keep_all, _bias_gelu, _FUSED._replace(by_torch="the sum for `bias`")),
    "silu_mul": Gradient(_keep_all, lambda needs, *args: run("silu_mul_backward", *args), _FUSED),
    "gelu_mul": Gradient(_keep_all, lambda needs, *args: run("gelu_mul_backward", *args), _FUSED),
    "rotary": Gradient(_keep_rotary, _rotary, _ROTARY),
    "rotary_backward": Gradient(_keep_rotary, _rotary_backward, _ROTARY),
}
