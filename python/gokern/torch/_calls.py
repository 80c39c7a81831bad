"""Takes the calls that torch must know of: those that need a gradient, are being traced or have DTensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays._frameworks import autocast
from .._arrays._frameworks.torch import TRACING_TENSORS, is_sharded, is_traced
from .._call import _arguments, _entry
from .._runtime import _dtypes
from .._runtime._dynamo import constant, hidden, opaque
from .._runtime._operand import Operand, device_name
from ._compile_cache import name_the_build
from ._operation import NUMBERS, Operation, operations
from ._operators import Operator, parts, refuse_gradients
from ._tensors import type_name

OPERATORS = {operation.name: Operator(operation) for operation in operations()}

_PLAIN = frozenset({Tensor, torch.nn.Parameter, float, int, str, type(None)})
_WIDEST_FIRST = tuple(getattr(torch, name) for name in reversed(_dtypes.FLOATS))


def divert(name: str, out: Any, device: Any, variant: Any, args: Sequence[Any]) -> Any:
    """Run such a call. Return NotImplemented for the slow path to refuse it."""
    operator = OPERATORS.get(name)
    if operator is None:
        return NotImplemented
    if not _PLAIN.issuperset(map(type, args)):
        args = _as_torch_takes(name, args)
        if is_sharded(args):
            from . import _sharding  # slow to import

            writes = out is not None or operator.operation.mutated
            return NotImplemented if writes else _sharding.call(operator.operation, device, variant, args)
    if is_traced(args):
        return (
            _trace(operator, out, device, variant, args)
            if _fits(operator.operation, out, variant, args)
            else NotImplemented
        )
    refuse_gradients(operator.operation, out, args)
    if not operator.operation.mutated:
        operator.open_fast_path()
    return operator.record(*args, (_entry.call, device, variant))


@hidden
def under_dynamo(name: str, out: Any, device: Any, variant: Any, *args: Any) -> Any:
    """What torch.compile traces in place of `_entry.caller()`. Whatever no operator takes breaks the graph."""
    operator = OPERATORS.get(name)
    if operator is not None:
        name_the_build()
        if operator.operation.autocast and out is None and autocast.may_be_on():
            args = tuple(autocast.cast(operator.operation.autocast, args))
        tensors = [_list_as_tensor(name, i, args) if _holds_numbers(arg) else arg for i, arg in enumerate(args)]
        if _fits(operator.operation, out, variant, tensors):
            return _trace(operator, out, device, variant, tensors)
    return _call_outside_the_graph(name, out, device, variant, *args)


@opaque
def _call_outside_the_graph(name: str, out: Any, device: Any, variant: Any, *args: Any) -> Any:
    # Dynamo makes 0-d arrays of NumPy's numbers.
    values = [arg[()] if type(arg) is np.ndarray and not arg.ndim else arg for arg in args]
    beside_an_array = any(isinstance(value, Tensor | np.ndarray) for value in values)
    return _entry.call(name, out, device, variant, *(values if beside_an_array else args))


def _fits(operation: Operation, out: Any, variant: Any, args: Sequence[Any]) -> bool:
    """Return whether the registered operator takes a call."""
    return (
        _accepts(operation.name, *[type(arg) for arg in args])
        and all([isinstance(array, Tensor) for array in parts(out)])
        and not any([isinstance(arg, Tensor) and _is_foreign(type(arg)) for arg in [*args, *parts(out)]])
        and not _may_overlap(parts(out))
        and not (operation.mutated and out is not None)  # only Go can see whether they overlap
        and (variant is None or isinstance(variant, str))
    )


@constant
def _accepts(name: str, *kinds: type) -> bool:
    accepted = OPERATORS[name].operation.accepted
    return all(map(issubclass, kinds, accepted)) and any(issubclass(kind, Tensor) for kind in kinds)


def _is_foreign(kind: type) -> bool:
    """Return whether a kind of tensor, such as DTensor, is one that a compiled graph cannot give to an operator."""
    if issubclass(kind, torch.nn.Parameter):
        return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    return kind is not Tensor and kind not in TRACING_TENSORS


def _may_overlap(outs: Sequence[Tensor]) -> bool:
    """Return whether two results might go to one place. Only Go, which sees addresses, can be sure."""
    bases = [out if out._base is None else out._base for out in outs]
    repeats = [step == 0 and size > 1 for out in outs for size, step in zip(out.shape, out.stride(), strict=True)]
    return any(repeats) or any([a is b for i, a in enumerate(bases) for b in bases[:i]])


def _trace(operator: Operator, out: Any, device: Any, variant: Any, args: Sequence[Any]) -> Any:
    name = operator.operation.name
    refuse_gradients(operator.operation, out, args)
    result = operator.call(None if device is None else str(device), None if variant is None else str(variant), args)
    if out is None:
        return result
    outs, results = parts(out), parts(result)
    if len(outs) != len(results) or isinstance(out, tuple) != isinstance(result, tuple):
        raise ValueError(f"{name}: out has {len(outs)} arrays, but there are {len(results)} results")
    for target, value in zip(outs, results, strict=True):
        if target.device != value.device:
            raise ValueError(f"{name}: out is on {target.device}, but the result is on {value.device}")
        if target.dtype != value.dtype:
            raise TypeError(f"{name}: out is {type_name(target.dtype)}, but the result is {type_name(value.dtype)}")
        if target.shape != value.shape:
            raise ValueError(f"{name}: out has shape {_spelled(target)}, but the result has shape {_spelled(value)}")
    for target, value in zip(outs, results, strict=True):
        target.copy_(value)
    return out


def _spelled(tensor: Tensor) -> str:
    return str(tuple([size.__index__() for size in tensor.shape]))


def _holds_numbers(arg: Any) -> bool:
    return isinstance(arg, (list, tuple)) and all([isinstance(item, NUMBERS) or _holds_numbers(item) for item in arg])


def _list_as_tensor(name: str, place: int, args: Sequence[Any]) -> Any:
    """Return the list among the arguments as the slow path types it, if a tensor is a float, and else as it is."""
    items, own_types = args[place], _own_types(name)
    for dtype in _WIDEST_FIRST if place not in OPERATORS[name].operation.mutated else ():
        for arg, apart in zip(args, own_types, strict=True):
            if isinstance(arg, Tensor) and arg.dtype == dtype and not apart:
                own = None
                if own_types[place]:
                    values = torch.tensor(items)
                    if not values.is_floating_point() and _own_type_of_list(name, place, "i") not in _dtypes.FLOATS:
                        return values.to(arg.device)
                    own = _own_type_of_list(name, place, "f" if values.numel() else "fi")
                values = torch.tensor(items, dtype=torch.float64, device=arg.device)
                return OPERATORS["astype"].call(None, None, (values, own or type_name(dtype)))
    return items


@constant
def _own_types(name: str) -> tuple[bool, ...]:
    return tuple(param.own_type for param in OPERATORS[name].operation.declared.params)


@constant
def _own_type_of_list(name: str, place: int, categories: str) -> str | None:
    return _arguments.own_type_of_list(OPERATORS[name].operation.declared.params[place], categories)


def _as_torch_takes(name: str, args: Sequence[Any]) -> list[Any]:
    """Return the arguments with Python's numbers for NumPy's, and with lists and other arrays copied to tensors."""
    values = list(args)
    listed = []
    for i, param in enumerate(OPERATORS[name].operation.declared.params):
        if isinstance(args[i], Tensor | torch.SymInt | torch.SymFloat):
            continue
        value = values[i] = _arguments.read(args[i], name, param)
        if isinstance(value, _arguments.Listed):
            values[i] = value.values.tolist()
            listed.append(i)
        elif isinstance(value, Operand):
            if param.mutated:
                raise TypeError(
                    f"{name}: {param.shown} is of type {type(args[i]).__name__}, but must be a tensor beside ones "
                    "that are traced or need a gradient"
                )
            if not any(isinstance(arg, Tensor) for arg in args[:i]):
                raise TypeError(
                    f"{name}: {param.shown} is of type {type(args[i]).__name__} and so would the result be, which "
                    f"can carry no gradient and cannot be traced; make {param.shown} a tensor"
                )
            dtype = _dtypes.NAMES[value.dtype]
            values[i] = torch.empty(value.shape, dtype=getattr(torch, dtype), device=device_name(value.device))
            target = values[i]
            if _dtypes.SIZES[value.dtype] == 1:  # astype takes no other type of that size
                target, value, dtype = target.view(torch.uint8), value._replace(dtype=_dtypes.UINT8), "uint8"
            _entry.call("astype", target, None, None, value, dtype)
    return [_list_as_tensor(name, i, values) if i in listed else value for i, value in enumerate(values)]
