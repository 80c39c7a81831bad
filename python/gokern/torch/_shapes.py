"""Evaluates an operation's signature over symbolic sizes, to give empty results as Go's plan lays them out.

gokern/internal/ops/signature.go has the grammar. Nothing here words a refusal: `check` has Go do that.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._call._declarations import Declaration, Result
from .._runtime import _dtypes, _library
from .._runtime._operand import CPU, Framework, Operand
from ._tensors import named_axes, surely, type_name

Shape = Sequence[Any]

_PATTERN = re.compile(r"(~?)\[(.*?)\]")
_DERIVED = re.compile(r"(?:(\d+)\*)?(\w+)(?:\+(\d+))?")


def check(declared: Declaration, args: Sequence[Any]) -> None:
    """Raise what a call with the present sizes would. If one depends on a tensor's values, the call itself will."""
    values = []
    for param, arg in zip(declared.params, args, strict=True):
        if isinstance(arg, Tensor):
            shape, strides = tuple(map(_present, arg.shape)), tuple(map(_present, arg.stride()))
            if None in shape + strides:
                return
            try:
                dtype = _dtypes.code_of(arg.dtype)
            except TypeError as error:
                raise TypeError(f"{param.shown} {error}") from None
            strides = tuple(stride * arg.itemsize for stride in strides)
            arg = Operand(0, dtype, shape, strides, 0, False, CPU, Framework(), None)
        elif isinstance(arg, float | torch.SymFloat):
            arg = 0.0
        elif isinstance(arg, int | torch.SymInt) and (arg := _present(arg) if param.accepts else 0) is None:
            return
        elif param.choices and arg not in param.choices and declared.shapes:
            arg = param.choices[0]  # no result depends on it, so the call itself can refuse it
        values.append(arg)
    _library.ask("check", declared.name, *values)


def _present(size: int | torch.SymInt) -> Any:
    """Return the value that a size has in the call being traced, or None. It adds no guard."""
    value = size.node.hint if isinstance(size, torch.SymInt) else size
    return None if value is None else int(value)


def gives(result: Result, args: dict[str, Any]) -> bool:
    """Return whether a call has a result."""
    return not result.when or isinstance(args[result.when], Tensor) or bool(args[result.when])


def evaluate(declared: Declaration, args: dict[str, Any]) -> list[Tensor]:
    for param in declared.params:
        if param.role == "dtype" and args[param.name] not in param.types:
            raise TypeError(f"{param.shown} is {args[param.name]}, but must be {param.accepts}")
    inputs, outputs = patterns(declared)
    sizes = {
        p.name: [args[p.name]] for p in declared.params if p.role in ("integer", "size") and args[p.name] is not None
    }
    arrays = [args[param.name] for param in declared.params if param.role in ("tensor", "operand")]
    for array, (broadcasts, terms) in zip(arrays, inputs, strict=True):
        if isinstance(array, Tensor) and not broadcasts:
            _bind(terms, list(array.shape), sizes)
    device, results = next(array.device for array in arrays if isinstance(array, Tensor)), []
    for result, (_, terms) in zip(declared.results, outputs, strict=True):
        if gives(result, args):
            shape = [size for term in terms for size in _lengths(term, sizes, declared, args)]
            models = [args[name] for name in result.order if isinstance(args[name], Tensor)]
            dtype = _type(result, arrays, args)
            results.append(torch.empty_permuted(shape, order(models, len(shape)), dtype=dtype, device=device))
    return results


def patterns(declared: Declaration) -> list[list[tuple[bool, list[str]]]]:
    """Return for each array, and then for each result, whether it only broadcasts, and its pattern's terms."""
    sides = declared.shapes.split("->")
    return [[(bool(tilde), _terms(pattern)) for tilde, pattern in _PATTERN.findall(side)] for side in sides]


def _terms(pattern: str) -> list[str]:
    return [term.partition("%")[0] for term in pattern.split(",") if term]


def is_run(term: str) -> bool:
    return term == "..." or term.startswith("*")


def _bind(terms: list[str], shape: list[Any], sizes: dict[str, list[Any]]) -> None:
    """Learn the lengths that an argument's shape gives to the names in its pattern."""
    singles = sum(not is_run(term) for term in terms)
    short = len(shape) < singles
    spare = len(shape) - singles + short * sum(term.endswith("?") for term in terms)
    if spare < 0 or (spare and singles == len(terms)):
        raise ValueError(f"an argument has {len(shape)} axes, but must be ({', '.join(terms)})")
    for term in terms:
        count = spare if is_run(term) else 0 if short and term.endswith("?") else 1
        name, part, shape = term.removeprefix("*").removesuffix("?"), shape[:count], shape[count:]
        if name == "...":
            sizes[name] = broadcast(sizes.get(name, []), part)
        elif name.isidentifier():
            for size, other in zip(part, sizes.setdefault(name, part), strict=True):
                torch._check(size == other)  # type: ignore[no-untyped-call]


def _lengths(term: str, sizes: dict[str, list[Any]], declared: Declaration, args: dict[str, Any]) -> list[Any]:
    name, _, resizing = term.removeprefix("*").removesuffix("?").partition("/")
    if resizing:
        dim, setting = resizing.split(":")
        is_flag = any(param.name == setting and param.role == "flag" for param in declared.params)
        new, named = [args[setting]] if not is_flag or args[setting] else [], named_axes(len(sizes[name]), args[dim])
        return [size for axis, old in enumerate(sizes[name]) for size in (new if axis in named else [old])]
    if name.isdigit():
        return [int(name)]
    if name.isidentifier() or not (derived := _DERIVED.fullmatch(name)):
        return sizes.get(name, [])
    return [int(derived[1] or 1) * size + int(derived[3] or 0) for size in sizes[derived[2]]]


def _type(result: Result, arrays: list[Any], args: dict[str, Any]) -> Any:
    model = _promoted(arrays) if result.promoted else result.type or args[result.like]
    name = model if isinstance(model, str) else type_name(getattr(model, "dtype", model))
    return getattr(torch, result.becomes.get(name, name))


def _promoted(operands: Sequence[Any]) -> torch.dtype:
    """Tensors with axes outrank 0-d ones, which outrank numbers, unless they are integers beside floats."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    ranks = [
        [tensor.dtype for tensor in tensors if tensor.dim()],
        [tensor.dtype for tensor in tensors if not tensor.dim()],
        [torch.float32 for operand in operands if isinstance(operand, float | torch.SymFloat)],
    ]
    types = [functools.reduce(torch.promote_types, rank) for rank in ranks if rank]
    return next((dtype for dtype in types if dtype.is_floating_point), types[0])


def broadcast(a: Shape, b: Shape) -> list[Any]:
    a, b = (a, b) if len(a) >= len(b) else (b, a)
    shape = list(a)
    for axis, size in enumerate(b, len(a) - len(b)):
        if surely(shape[axis] == 1):
            shape[axis] = size
        elif not surely(size == 1):
            torch._check(size == shape[axis])  # type: ignore[no-untyped-call]
    return shape


def order(tensors: Sequence[Tensor], rank: int) -> list[int]:
    """Return the axes as the tensors keep them in memory, outermost first. This is Go's `tensor.Order`.

    A tensor's axes go with the last ones, or its first with all if it has more.
    """

    def compare(a: int, b: int) -> int:
        for tensor in tensors:
            extra = max(tensor.dim() - rank, 0)
            if -min(a, b) > tensor.dim() or any(surely(tensor.size(axis - extra) <= 1) for axis in (a, b)):
                continue
            first, second = tensor.stride(a - extra), tensor.stride(b - extra)
            if not (surely(first == 0) or surely(second == 0) or surely(first == second)):
                return 1 if surely(first > second) else -1
        return 0

    found: list[int] = []
    for axis in range(-rank, 0):
        place = len(found)
        for earlier in reversed(range(len(found))):
            verdict = compare(axis, found[earlier])
            if verdict < 0:
                break
            if verdict > 0:
                place = earlier
        found.insert(place, axis)
    return [axis + rank for axis in found]
