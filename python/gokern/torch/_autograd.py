"""Makes an autograd function of an operation's `Gradient`."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from .._runtime import _library
from .._runtime._dynamo import hidden
from ._gradients import About, Gradient, keep_nothing
from ._operation import Operation


def _refusal(operation: Operation) -> Gradient:
    so = "there is no second derivative" if operation.declared.internal else "no gradient can flow through it"

    def backward(*_: Any) -> tuple[Any, ...]:
        raise RuntimeError(f"{operation.name}: gokern does not differentiate this, so {so}")

    return Gradient(keep_nothing, backward, About("none"))


def recorder(operation: Operation) -> tuple[Callable[..., Any], Callable[[], None]]:
    """Return `record(*arguments, (call, device, variant))`, which runs the operation by `call`, for autograd.

    `call` takes what `_entry.call` does. The second function lets the fast path record later calls, with the same
    `backward` and a `forward` in pybind/autograd.c.
    """
    name = operation.name
    keep, gradients, _, constant = operation.gradient or _refusal(operation)

    @hidden
    def forward(ctx: Any, *inputs: Any) -> Any:
        args, (call, device, variant) = inputs[:-1], inputs[-1]
        result = call(name, None, device, variant, *args)
        needs = ctx.needs_input_grad
        kept = keep(needs, result, *args)
        if kept:
            ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in kept])
            ctx.others = [None if isinstance(value, Tensor) else value for value in kept]
        ctx.set_materialize_grads(False)
        if constant is not None:
            ctx.mark_non_differentiable(*constant(needs, result))
        return result

    @hidden
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs, found = ctx.needs_input_grad, ()
        if grads[0] is not None or any(grad is not None for grad in grads):
            kept = [
                other if saved is None else saved
                for saved, other in zip(ctx.saved_tensors, getattr(ctx, "others", ()), strict=True)
            ]
            found = gradients(needs, *grads, *kept)
        return tuple([gradient if need else None for gradient, need in zip_longest(found, needs)])

    def jvp(*_: Any) -> None:
        raise TypeError(f"{name}: an argument has a forward-mode gradient, which gokern does not compute")

    def apply_of(forward: Callable[..., Any]) -> Any:
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward), "jvp": staticmethod(jvp)}
        function: Any = type("Gokern" + name.title().replace("_", ""), (torch.autograd.Function,), methods)
        # Function's own apply spends microseconds on torch.func, which is refused.
        return super(torch.autograd.Function, function).apply

    apply, is_transformed, bound = apply_of(forward), torch._C._are_functorch_transforms_active, set[Any]()

    def open_fast_path() -> None:
        if (core := _library.core()) not in bound:  # a forked child has a library of its own
            bound.add(core)
            steps = None if keep is keep_nothing else hidden(keep), constant and hidden(constant)
            core.bind_recorder(name, (apply_of(core.forward), *steps, Tensor, is_transformed))

    @hidden
    def record(*inputs: Any) -> Any:
        if is_transformed():
            raise TypeError(f"{name}: gokern gives no gradient under torch.func or torch.vmap; use torch.autograd")
        return apply(*inputs)

    return record, open_fast_path
