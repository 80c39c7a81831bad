"""The fused layers of an eager call that needs a gradient. They save less than their operations would, one by one.

A compiler gets the operations themselves, and decides for itself what to save.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._arrays._frameworks import autocast
from .._gradients import Needs, cast, run
from .._ops.projections import Layer, through_layers
from .._ops.rows import through_norm
from .recomputing import Recipe, recipe_of


def needs_gradient(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any([isinstance(x, Tensor) and x.requires_grad for x in tensors])


def is_eager() -> bool:
    return not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active())


def product_type(x: Tensor) -> torch.dtype:
    """Return the type in which a tensor is multiplied."""
    kind = "cuda" if x.is_cuda else "cpu"
    casts = autocast.may_be_on() and x.dtype.itemsize < 8 and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if casts else x.dtype


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None) -> Any:
    """Return a product in x's type. A float32 weight is cast in each pass, so that no copy of it is saved."""
    return run(
        "linear", x, cast(weight, x.dtype), None if bias is None else cast(bias, x.dtype), None, residual, "exact"
    )


def through_linears(needs: Needs, x: Any, weights: Sequence[Any], grads: Sequence[Any]) -> list[Any]:
    """Return the gradients of x, and of each weight and its bias. `needs` is in that order."""
    layers, needed = [], [needs[0]]
    for i, (weight, grad) in enumerate(zip(weights, grads, strict=True)):
        used = grad is not None
        layers.append(Layer(cast(weight, grad.dtype) if used and needs[0] else None, None, None, None))
        needed += used and needs[1 + 2 * i], False, False, False
    of_x, *found = through_layers(needed, x, layers, grads)
    pairs = [gradient for pair in zip(found[::4], found[3::4], strict=True) for gradient in pair]
    return [gradient if need else None for gradient, need in zip([of_x, *pairs], needs, strict=True)]


class _Products(torch.autograd.Function):
    """Linear layers of one input. Each has a result of its own: as views of one, any that is saved would keep all.

    With an activation they are gate and up, and a third result is `activation(gate) * up`, as a constant.
    """

    @staticmethod
    def forward(ctx: Any, activation: Any, recipe: Recipe | None, residual: Any, x: Tensor, *parameters: Any) -> Any:
        needs, weights = ctx.needs_input_grad[1:], parameters[::2]
        ctx.compute, inputs = (None, ()) if not any(needs[3::2]) else recipe or (None, (x,))
        ctx.save_for_backward(*[weight if needs[2] else None for weight in weights], *inputs)
        ctx.dtype, ctx.layers = x.dtype, len(weights)
        ctx.set_materialize_grads(False)
        if activation is None:
            results = [linear(x, *layer, residual) for layer in zip(weights, parameters[1::2], strict=True)]
        else:
            narrow = [None if parameter is None else cast(parameter, x.dtype) for parameter in parameters]
            results = run("gated_linear_forward", x, *narrow, activation)
        wanted = [i < len(weights) and any(needs[1:3] + needs[3 + 2 * i : 5 + 2 * i]) for i in range(len(results))]
        if not all(wanted):
            ctx.mark_non_differentiable(*[result for result, want in zip(results, wanted, strict=True) if not want])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        needs, saved, grads = ctx.needs_input_grad[1:], ctx.saved_tensors, grads[: ctx.layers]
        weights, inputs = saved[: len(grads)], saved[len(grads) :]
        x = cast(ctx.compute(*inputs), ctx.dtype) if ctx.compute else inputs[0] if inputs else None
        return None, None, grads[0] if needs[1] else None, *through_linears(needs[2:], x, weights, grads)


def products(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Any], residual: Any = None, activation: str | None = None
) -> Any:
    """Return the results of linear layers. Only a lone one takes a residual, and only gate and up an activation."""
    parameters = [parameter for pair in zip(weights, biases, strict=True) for parameter in pair]
    recipe, x = recipe_of(x), x.to(product_type(x))
    return _Products.apply(activation, recipe, residual, x, *parameters)  # type: ignore[no-untyped-call]


class Gated(NamedTuple):
    """Stands for `activation(gate) * up`, on its way to the one linear layer that takes it."""

    activation: str
    gate: Tensor
    up: Tensor
    weight: Tensor  # that layer's
    bias: Tensor | None
    value: Tensor | None = None  # if it came with gate and up

    def product(self, residual: Tensor | None = None) -> Any:
        return _GatedProduct.apply(residual, *self)  # type: ignore[no-untyped-call]


class _GatedProduct(torch.autograd.Function):
    """It saves gate and up. The product that gives their gradients also gives the value again."""

    @staticmethod
    def forward(
        ctx: Any, residual: Any, activation: str, gate: Tensor, up: Tensor, weight: Tensor, bias: Any, value: Any
    ) -> Any:
        name, *form = _GATES[activation]
        ctx.save_for_backward(gate, up, weight)
        ctx.activation = activation
        return linear(run(name, gate, up, *form) if value is None else value, weight, bias, residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        needs, (gate, up, weight) = ctx.needs_input_grad, ctx.saved_tensors
        operands = grad, cast(weight, grad.dtype), gate, up
        of_gate, of_up, *value = run("gated_linear_backward", *operands, ctx.activation, int(needs[4]))
        del operands
        _, of_weight, of_bias = through_linears((False, *needs[4:6]), value[0] if value else None, [weight], [grad])
        return grad if needs[0] else None, None, of_gate, of_up, of_weight, of_bias, None


_GATES = {"silu": ("silu_mul",), "gelu": ("gelu_mul", "none"), "gelu_tanh": ("gelu_mul", "tanh")}


class _NormBeside(torch.autograd.Function):
    """A norm and its input again, so that the norm's backward kernel adds the gradient of the residual."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, kind: str, numbers: tuple[Any, ...]) -> Any:
        parameters = (weight,) if kind == "rms_norm" else (weight, bias)
        ctx.save_for_backward(x, *parameters)
        ctx.kind, ctx.numbers = kind, numbers
        ctx.set_materialize_grads(False)
        return run(kind, x, *parameters, *numbers), x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Any, of_residual: Any) -> Any:
        needs, found = ctx.needs_input_grad, (of_residual,)
        if grad is not None:
            x, weight, *bias = ctx.saved_tensors
            wanted = [each if needs[2] else None for each in bias]
            found = through_norm(f"{ctx.kind}_backward", needs[1:], grad, of_residual, x, ctx.numbers, weight, *wanted)
        return *found, *[None] * (len(needs) - len(found))


norm_beside: Callable[..., Any] = _NormBeside.apply
