"""Names for code and arguments that are the same in another process, and differ once the code does."""

import functools
import hashlib
import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

import gokern as gk

from ._arrays import is_array, region_of, type_of

_LIBRARIES = sys.stdlib_module_names | {"gokern", "numpy", "torch", "cupy", "jax"}
_CONSTANTS = (bool, int, float, complex, str, bytes, type(None), type, np.generic, np.dtype)
_METHODS = (staticmethod, classmethod)


def digest(*values: Any) -> str:
    return hashlib.sha256(repr(_facts(values, set())).encode()).hexdigest()


def _facts(value: Any, seen: set[int]) -> Any:
    if isinstance(value, _CONSTANTS) or type(value).__name__ in ("dtype", "device"):
        return repr(value)
    if isinstance(value, gk.Kernel):
        return value._key
    if isinstance(value, gk.Elementwise):
        return value.expression
    if isinstance(value, tuple):
        return [_facts(item, seen) for item in value]
    if isinstance(value, frozenset):
        return sorted(repr(_facts(item, seen)) for item in value)
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, _facts(value.co_consts, seen)
    if isinstance(value, functools.partial):
        return _facts((value.func, value.args, tuple(value.keywords.items())), seen)
    if isinstance(value, types.MethodType):
        return _facts((value.__func__, value.__self__), seen)
    if isinstance(value, types.ModuleType) or id(value) in seen:
        return None
    if is_array(value):
        return type_of(value), tuple(value.shape), region_of(value).strides
    seen.add(id(value))
    if hasattr(value, "__wrapped__") and callable(value):
        return _facts(value.__wrapped__, seen)
    if isinstance(value, types.FunctionType):
        return _of_function(value, seen)
    # What can change, such as a list of losses, counts only for the code in it.
    holder = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    held = value if isinstance(value, list) else holder.values()
    code = [item for item in held if isinstance(item, gk.Kernel | gk.Elementwise | types.FunctionType)]
    code += [item for space in _namespaces(value) for item in space.values() if isinstance(item, gk.Kernel)]
    call = vars(type(value)).get("__call__")
    name = value.__qualname__ if isinstance(value, types.BuiltinFunctionType) else type(value).__qualname__
    return name, _facts((*code, call if isinstance(call, types.FunctionType) else None), seen)


def _of_function(function: types.FunctionType, seen: set[int]) -> Any:
    """Follow what it names: its closure, its globals, and the attributes of the user's modules and classes."""
    if _is_library(function.__module__):
        return function.__module__, function.__qualname__
    names = sorted(_names(function.__code__))
    reached = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        try:
            reached.append(cell.cell_contents)
        except ValueError:  # not yet assigned
            continue
    opened: set[int] = set()
    for each in reached:  # which grows, so that `package.module.kernel` is followed
        if id(each) not in opened:
            opened.add(id(each))
            found = (space[name] for space in _namespaces(each) for name in names if name in space)
            reached += [item.__func__ if isinstance(item, _METHODS) else item for item in found]
    defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
    return _facts((function.__code__, defaults, *reached), seen)


def _namespaces(value: Any) -> list[Mapping[str, Any]]:
    if isinstance(value, types.ModuleType):
        return [] if _is_library(value.__name__) else [vars(value)]
    kinds = (value if isinstance(value, type) else type(value)).__mro__
    return [vars(kind) for kind in kinds if not _is_library(kind.__module__)]


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))
