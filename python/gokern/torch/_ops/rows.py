"""The derivatives of softmax and the norms."""

from typing import Any

from torch import Tensor

from .._gradients import About, Gradient, Needs, Values, cast, run


def _softmax(backward: str) -> Gradient:
    return Gradient(
        lambda needs, y, x, dim, scale: (y, dim, scale),
        lambda needs, *args: (run(backward, *args),),
        About("a fused kernel", "the result"),
    )


def through_norm(
    backward: str, needs: Needs, grad: Tensor, grad_sum: Tensor | None, x: Tensor, numbers: Values, *parameters: Any
) -> Values:
    """Return the gradients of x and of each parameter. `needs` begins at the weight."""
    wanted = [need for need, _ in zip(needs, parameters, strict=False)]
    found = run(backward, grad, x, grad_sum, *parameters, int(wanted[0]), *numbers)
    if not any(wanted):
        return (found,)
    return found[0], found[1] if wanted[0] else None, found[-1] if wanted[1:] == [True] else None


def _keep_parameters(backward: str, needs: Needs, weight: Tensor | None, *rest: Any) -> Values:
    """Return eps and any offset, the weight and, for a norm that has one, the bias if its gradient is wanted."""
    if backward == "rms_norm_backward":
        return rest, weight
    return rest[1:], weight, rest[0] if needs[1] else None


def _norm(backward: str) -> Gradient:
    return Gradient(
        lambda needs, result, x, *rest: (x, *_keep_parameters(backward, needs[1:], *rest)),
        lambda needs, grad, *kept: through_norm(backward, needs[1:], grad, None, *kept),
        About("fused kernels for `x` and the parameters", "`x` and the parameters"),
    )


def _add_norm(backward: str) -> Gradient:
    def gradients(needs: Needs, grad: Tensor | None, grad_sum: Tensor | None, *kept: Any) -> Values:
        if grad is None:
            return grad_sum, grad_sum
        of_sum, *of_parameters = through_norm(backward, needs[2:], grad, grad_sum, *kept)
        return cast(of_sum, grad.dtype) if needs[0] else None, of_sum, *of_parameters

    return Gradient(
        lambda needs, results, x, residual, *rest: (results[1], *_keep_parameters(backward, needs[2:], *rest)),
        gradients,
        About("the norm's, which also add the gradient of `s`", "`s` and the parameters"),
        lambda needs, results: () if needs[0] or needs[1] else results[1:],
    )


GRADIENTS = {
    "softmax": _softmax("softmax_backward"),
    "log_softmax": _softmax("log_softmax_backward"),
    "layer_norm": _norm("layer_norm_backward"),
    "rms_norm": _norm("rms_norm_backward"),
    "add_layer_norm": _add_norm("layer_norm_backward"),
    "add_rms_norm": _add_norm("rms_norm_backward"),
}
