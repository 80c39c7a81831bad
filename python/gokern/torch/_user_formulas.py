"""Differentiates and traces `gokern.elementwise`.

Go knows a formula, and its backward pass, by a name that is the whole definition. So one operator,
`torch.ops.gokern.elementwise`, serves them all.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._arrays._frameworks.torch import is_sharded, is_traced
from .._call import _arguments, _entry
from .._call._declarations import look_up
from .._runtime._dynamo import hidden, opaque
from .._runtime._errors import CompileError
from .._user._expression import Elementwise, device_for, operation_of
from . import _packing
from ._compile_cache import name_the_build
from ._operation import NUMBERS, Operation
from ._operators import TAGS, parts

_LIBRARY = torch.library.Library("gokern", "FRAGMENT")  # type: ignore[no-untyped-call]
_BACKWARD = "elementwise_backward("
_MOST_GRADIENTS = 16  # of one kernel, since a call has at most 64 arrays

_Call = Callable[[str, Any, Any, Sequence[Any]], tuple[Tensor, ...]]


def _directly(name: str, device: Any, variant: Any, args: Sequence[Any]) -> tuple[Tensor, ...]:
    try:
        return parts(_entry.call(name, None, device_for(device, ()), variant, *args))
    except CompileError as error:
        if not name.startswith(_BACKWARD):
            raise
        wanted, expression = name.removeprefix(_BACKWARD).partition(";")[0], name[:-1].partition(" -> ")[2]
        raise CompileError(
            f"elementwise: {expression!r} cannot be differentiated by {wanted}: it uses a function that has no "
            f"derivative here, which the compiler marks below. Detach that function's operands, or rewrite it.\n{error}"
        ) from None


def _by_operator(name: str, device: Any, variant: Any, args: Sequence[Any]) -> tuple[Tensor, ...]:
    where, how = None if device is None else str(device), None if variant is None else str(variant)
    return tuple(torch.ops.gokern.elementwise(name, where, how, *_packing.pack(args)))


def _below_autograd(name: str, device: Any, variant: Any, args: Sequence[Any]) -> tuple[Tensor, ...]:
    with torch._C._AutoDispatchBelowAutograd():
        return _by_operator(name, device, variant, args)


@functools.lru_cache(maxsize=1024)
def _backward_passes(name: str, needs: tuple[bool, ...]) -> list[str]:
    definition = name.removeprefix("elementwise(")
    wanted = [operand for operand, need in zip(definition.partition(" -> ")[0].split(", "), needs, strict=True) if need]
    groups = (wanted[first : first + _MOST_GRADIENTS] for first in range(0, len(wanted), _MOST_GRADIENTS))
    return [f"{_BACKWARD}{', '.join(group)}; {definition}" for group in groups]


class Formula(torch.autograd.Function):
    """Keeps only the operands. Autograd sums each gradient over the axes along which its operand was broadcast."""

    @staticmethod
    def forward(context: Any, how: tuple[_Call, str, Any, Any], *args: Any) -> Tensor:
        call, context.operation, context.device, variant = how
        context.numbers = [None if isinstance(arg, Tensor) else arg for arg in args]
        context.save_for_backward(*[arg if isinstance(arg, Tensor) else None for arg in args])
        return call(context.operation, context.device, variant, args)[0]

    @staticmethod
    @hidden
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = context.needs_input_grad[1:]
        kept = zip(context.saved_tensors, context.numbers, strict=True)
        args = [grad, *(number if tensor is None else tensor for tensor, number in kept)]
        call = _by_operator if is_traced(args) or torch.is_grad_enabled() else _directly
        names = _backward_passes(context.operation, needs)
        grads = iter([each for name in names for each in call(name, context.device, None, args)])
        return None, *(next(grads) if need else None for need in needs)


class _Gradients(torch.autograd.Function):
    """A backward pass that was recorded, as with `create_graph=True`."""

    @staticmethod
    def forward(context: Any, how: tuple[_Call, str, Any, Any], *args: Any) -> tuple[Tensor, ...]:
        return how[0](*how[1:], args)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> None:
        raise NotImplementedError("elementwise: a formula has no second derivative")


def _needs_gradient(args: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any([isinstance(arg, Tensor) and arg.requires_grad for arg in args])


def _fits(out: Any, variant: Any, args: Sequence[Any]) -> bool:
    """Return whether the operator takes a call. One with `out` gives no gradient, and the slow path says so."""
    operands = all([isinstance(arg, (Tensor, *NUMBERS)) for arg in args]) and _packing.fit(args)
    writable = out is None or (isinstance(out, Tensor) and not _needs_gradient([out, *args]))
    return operands and writable and (variant is None or isinstance(variant, str))


def _trace(name: str, out: Any, device: Any, variant: Any, args: Sequence[Any]) -> Any:
    (result,) = _by_operator(name, device, variant, args)
    if out is None:
        return result
    if out.dtype != result.dtype:
        raise TypeError(f"{name}: out is {out.dtype}, but the result is {result.dtype}")
    if out.shape != result.shape or out.device != result.device:
        raise ValueError(f"{name}: out must have the result's shape and device")
    return out.copy_(result)


def divert(name: str, out: Any, device: Any, variant: Any, args: Sequence[Any]) -> Any:
    """Run a call that needs a gradient or is being traced. Return NotImplemented for the slow path to refuse it."""
    params = look_up(name).params
    args = [
        arg if isinstance(arg, (Tensor, *NUMBERS)) else _arguments.read(arg, name, param)
        for arg, param in zip(args, params, strict=True)
    ]
    if is_sharded(args) or not _fits(out, variant, args):
        return NotImplemented
    if is_traced(args):
        return _trace(name, out, device, variant, args)
    return Formula.apply((_directly, name, device, variant), *args)  # type: ignore[no-untyped-call]


@hidden
def under_dynamo(formula: Elementwise, out: Any, device: Any, variant: Any, operands: Mapping[str, Any]) -> Any:
    """What Dynamo traces. A call that the operator does not take breaks the graph."""
    name_the_build()
    names, args = tuple(operands), list(operands.values())
    if sorted(names) == sorted(formula.operands) and _fits(out, variant, args):
        return _trace(operation_of(formula.expression, names), out, device, variant, args)
    return _call_outside_the_graph(formula, out, device, variant, names, args)


@opaque
def _call_outside_the_graph(
    formula: Elementwise, out: Any, device: Any, variant: Any, names: Sequence[str], args: Sequence[Any]
) -> Any:
    operands = dict(zip(names, _packing.with_numbers(args), strict=True))
    return formula(out=out, device=device, variant=variant, **operands)


@hidden
def _run(name: str, device: str | None, variant: str | None, *packed: Any) -> list[Tensor]:
    return list(_directly(name, device, variant, _packing.unpack(*packed)))


@hidden
def _run_with_autograd(name: str, device: str | None, variant: str | None, *packed: Any) -> list[Tensor]:
    args = _packing.unpack(*packed)
    if not _needs_gradient(args):
        with torch._C._AutoDispatchBelowAutograd():
            return list(torch.ops.gokern.elementwise(name, device, variant, *packed))
    function = _Gradients if name.startswith(_BACKWARD) else Formula
    return list(parts(function.apply((_below_autograd, name, device, variant), *args)))  # type: ignore[no-untyped-call]


@hidden
def _run_on_shapes(name: str, device: str | None, variant: str | None, *packed: Any) -> list[Tensor]:
    return Operation(look_up(name)).on_shapes(_packing.unpack(*packed))


_LIBRARY.define(  # type: ignore[no-untyped-call]
    f"elementwise(str operation, str? device, str? variant, {_packing.SCHEMA}) -> Tensor[]", tags=TAGS
)
_LIBRARY.impl("elementwise", _run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
_LIBRARY.impl("elementwise", _run_with_autograd, "Autograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("gokern::elementwise", _run_on_shapes, lib=_LIBRARY)
