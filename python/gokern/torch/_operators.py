"""Registers an operation as `torch.ops.gokern.NAME`, which is what tracers record.

An operator takes Go's parameters. An operand that is a number is None there, and comes after them as `NAME_number`.
Several axes are a list. Then come `device` and `variant`, and last the parameters that were added after its release.
A released schema cannot gain a result, so a flag that adds one is left to an overload of that flag's name.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._call import _entry
from .._runtime._dynamo import hidden
from ._autograd import recorder
from ._operation import ROLES, Operation
from ._tensors import listed_axes

_OPERATORS = torch.library.Library("gokern", "DEF")  # type: ignore[no-untyped-call]

# A result's strides may follow its operands', so a compiler must pass those that were traced.
TAGS = (getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order), torch.Tag.pt2_compliant_tag)


def _inputs(operation: Operation, left_out: Sequence[str]) -> dict[str, str]:
    """Return how the schema spells each of the operator's inputs, in their order."""
    inputs = {}
    for added in False, True:
        params = [(i, param) for i, param in enumerate(operation.declared.params) if bool(param.default) == added]
        for i, param in params:
            alias = f"({_letters(operation.mutated.index(i))}!)" if param.mutated else ""
            kind = ROLES[param.role][0] + alias + "?" * (param.optional and param.role != "operand")
            default = ("=None" if param.role == "operand" else f"={param.default}") if added else ""
            inputs[param.name] = f"{kind} {param.name}{default}"
        for _, param in params:
            if param.role == "operand":
                inputs[f"{param.name}_number"] = f"Scalar? {param.name}_number={param.default or None}"
        inputs |= {name: f"str? {name}=None" for name in ("device", "variant")}
    return {name: spelled for name, spelled in inputs.items() if name not in left_out}


def _letters(number: int) -> str:
    return chr(ord("a") + number % 26) * (1 + number // 26)


class Operator:
    """An operation's two ways into torch: `record` for autograd, and `call` for tracers."""

    def __init__(self, operation: Operation, overload: str = "") -> None:
        self.operation, (self.record, self.open_fast_path) = operation, recorder(operation)
        name, params, results = operation.name, operation.declared.params, operation.declared.results
        left_out = [p.name for p in params if p.default and not overload and any(r.when == p.name for r in results)]
        self._left_out = tuple(map(operation.names.index, left_out))
        self._with_all = Operator(operation, "_".join(left_out)) if left_out else None
        results = tuple(result for result in results if result.when not in left_out)
        name += f".{overload}" if overload else ""
        inputs = _inputs(operation, left_out)
        place = [*inputs, *left_out].index
        self._places = tuple(place(param.name) for param in params)
        self._numbers = tuple((i, place(f"{p.name}_number")) for i, p in enumerate(params) if p.role == "operand")
        self._axes = tuple(i for i, param in enumerate(params) if param.role == "axes")
        self._device, self._listed = place("device"), any(result.when for result in results)
        returns = (
            "Tensor[]"
            if self._listed
            else "Tensor"
            if len(results) == 1
            else f"({', '.join(['Tensor'] * len(results))})"
        )
        _OPERATORS.define(f"{name}({', '.join(inputs.values())}) -> {returns}", tags=TAGS)  # type: ignore[no-untyped-call]
        _OPERATORS.impl(name, self._run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
        _OPERATORS.impl(name, self._run_with_autograd, "Autograd")  # type: ignore[no-untyped-call]
        torch.library.register_fake(f"gokern::{name}", self._run_on_shapes, lib=_OPERATORS)
        self._overload = getattr(getattr(torch.ops.gokern, operation.name), overload or "default")
        self._defaults, self._count = (
            tuple(each.default_value for each in self._overload._schema.arguments) + (None,) * len(left_out),
            len(inputs),
        )

    def call(self, device: str | None, variant: str | None, args: Sequence[Any]) -> Any:
        """Call the registered operator with Go's arguments, and return what Go would."""
        if self._with_all is not None and any([args[i] for i in self._left_out]):
            return self._with_all.call(device, variant, args)
        inputs: list[Any] = [None] * len(self._defaults)
        for i, place in enumerate(self._places):
            inputs[place] = listed_axes(args[i]) if i in self._axes else args[i]
        for i, place in self._numbers:
            if not isinstance(args[i], Tensor):
                inputs[self._places[i]], inputs[place] = None, args[i]
        inputs[self._device], inputs[self._device + 1] = device, variant
        result = self._overload(*inputs[: self._count])
        return _as_go_returns(result) if self._listed else result

    def _read(self, inputs: tuple[Any, ...]) -> tuple[list[Any], str | None, str | None]:
        """Return Go's arguments, the device and the variant. The dispatcher leaves out trailing defaults."""
        inputs += self._defaults[len(inputs) :]
        args = [inputs[place] for place in self._places]
        for i, place in self._numbers:
            if args[i] is None:
                args[i] = inputs[place]
        for i in self._axes:
            if args[i] is not None:
                args[i] = args[i][0] if len(args[i]) == 1 else ",".join(map(str, args[i]))
        return args, inputs[self._device], inputs[self._device + 1]

    def _returned(self, result: Any) -> Any:
        return list(parts(result)) if self._listed else result

    @hidden
    def _run(self, *inputs: Any) -> Any:
        args, device, variant = self._read(inputs)
        return self._returned(_entry.call(self.operation.name, None, device, variant, *args))

    @hidden
    def _run_with_autograd(self, *inputs: Any) -> Any:
        recorded = torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in inputs)
        if recorded or _has_tangent(inputs):
            args, device, variant = self._read(inputs)
            refuse_gradients(self.operation, None, args)
            return self._returned(self.record(*args, (self._call_below_autograd, device, variant)))
        with torch._C._AutoDispatchBelowAutograd():
            return self._overload(*inputs)

    def _call_below_autograd(self, name: str, out: None, device: str | None, variant: str | None, *args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.call(device, variant, args)

    @hidden
    def _run_on_shapes(self, *inputs: Any) -> Any:
        args, _, _ = self._read(inputs)
        for arg in args:
            if isinstance(arg, torch.SymFloat):
                _pin_floats(arg)
        return self._returned(_as_go_returns(self.operation.on_shapes(args)))


def _as_go_returns(results: Sequence[Tensor]) -> Any:
    return None if not results else results[0] if len(results) == 1 else tuple(results)


def parts(value: Any) -> tuple[Any, ...]:
    """Return a call's results, or its `out`, as a tuple."""
    return value if isinstance(value, tuple) else () if value is None else (value,)


def refuse_gradients(operation: Operation, out: Any, args: Sequence[Any]) -> None:
    """Refuse a call that writes the caller's tensors, if it would need a gradient."""
    if (out is not None or operation.mutated) and torch.is_grad_enabled():
        names = [param.shown for param in operation.declared.params]
        for name, arg in [*zip(names, args, strict=True), *[("out", array) for array in parts(out)]]:
            if isinstance(arg, Tensor) and arg.requires_grad:
                why = (
                    "a call in place gives none; detach it"
                    if operation.mutated
                    else "a call with out gives none; leave out unset"
                )
                raise TypeError(f"{operation.name}: {name} requires a gradient, but {why}, or use torch.no_grad()")


def _pin_floats(number: torch.SymFloat) -> None:
    """Make the graph hold only for the present values of the Python floats that a number is computed from.

    torch fixes them anyway, but after it has made its cache key, so the cached graph would serve other values too.
    Sizes, and values read from tensors, stay symbolic.
    """
    from torch.utils._sympy.symbol import SymT, symbol_is_type  # slow to import

    for symbol in number.node.expr.free_symbols:
        if symbol_is_type(symbol, SymT.FLOAT):
            number.node.shape_env.evaluate_expr(symbol)


def _has_tangent(inputs: tuple[Any, ...]) -> bool:
    return forward_ad._current_level >= 0 and any(
        isinstance(arg, Tensor) and forward_ad.unpack_dual(arg).tangent is not None  # type: ignore[no-untyped-call]
        for arg in inputs
    )
