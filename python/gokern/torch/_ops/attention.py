"""Attention's derivatives. Those that its backward kernels do not give come from `_attention_formula`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._gradients import About, Gradient, Needs, Values, run
from .._tensors import surely
from . import _attention_formula

_V, _MASK, _SINKS, _RETURN_LSE = 2, 3, 9, 10


def _keep(needs: Needs, result: Any, *args: Any) -> Values:
    return *args, *(result if args[_RETURN_LSE] else (None, None))


def _gradient(name: str, formula: Callable[..., tuple[Tensor, Tensor]], by_torch: str) -> Gradient:
    def backward(needs: Needs, *grads_and_kept: Any) -> Values:
        *rest, out, lse = grads_and_kept
        grads, args, precision = rest[:-14], rest[-14:-1], rest[-1]
        if surely(args[_V].size(-1) == 0):
            return tuple([torch.zeros_like(x) if need else None for x, need in zip(args, needs, strict=False)])
        if torch.is_grad_enabled() or needs[_MASK]:
            return _through(formula, needs, grads, args)
        if lse is None:  # as in a program that was exported with no gradient
            out, lse = run(name, *args[:_RETURN_LSE], 1, *args[_RETURN_LSE + 1 :], precision)
        grad, grad_lse = torch.zeros_like(out) if grads[0] is None else grads[0], grads[1] if grads[1:] else None
        ordered = int(torch.are_deterministic_algorithms_enabled())
        dq, dk, dv, *terms = run(f"{name}_backward", *args, out, lse, grad, grad_lse, ordered)
        if not needs[_SINKS]:
            return dq, dk, dv
        return dq, dk, dv, *[None] * (_SINKS - _MASK), run("sum", terms[0], "0,2" if lse.dim() == 3 else 1, 0)

    return Gradient(
        _keep,
        backward,
        About("[its own kernels](#attention)", "the operands, the result and its log-sum-exp", by_torch, "yes"),
    )


def _through(formula: Callable[..., tuple[Tensor, Tensor]], needs: Needs, grads: list[Any], args: list[Any]) -> Values:
    again, wanted = torch.is_grad_enabled(), [i for i in range(len(args)) if needs[i]]
    with torch.enable_grad(), torch.autocast(args[0].device.type, enabled=False):
        for i, x in enumerate(
            args
        ):  # a tensor that is given twice needs two names, or each would get the whole gradient
            if isinstance(x, Tensor):
                args[i] = x.view_as(x) if again and needs[i] else x.detach().requires_grad_(needs[i])
        results = formula(*args[:_RETURN_LSE], *args[_RETURN_LSE + 1 :])
        used = [i for i, grad in enumerate(grads) if grad is not None and results[i].requires_grad]
        if not used:  # lse does not depend on v
            return ()
        outputs, weights = [results[i] for i in used], [grads[i].contiguous() for i in used]
        inputs = [args[i] for i in wanted]
        found = iter(torch.autograd.grad(outputs, inputs, weights, create_graph=again, allow_unused=True))
    return tuple([next(found) if i in wanted else None for i in range(len(args))])


GRADIENTS = {
    "attention": _gradient(
        "attention", _attention_formula.dense, "second derivatives, and a call whose mask needs a gradient"
    ),
    "attention_varlen": _gradient("attention_varlen", _attention_formula.packed, "second derivatives"),
}
