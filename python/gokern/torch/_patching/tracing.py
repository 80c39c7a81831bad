"""Runs a function on symbols, to find all that it does and all that it depends on.

A function that branches on its input's values or shape cannot be traced. One that uses only the smooth operations
below, and agrees with a formula on random inputs, agrees with it on all.
"""

import functools
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, fx, nn

_ARITHMETIC = "add sub mul truediv div neg pow square sqrt rsqrt mean sum var tanh sigmoid erf"
_LAYERS = "gelu silu layer_norm rms_norm linear addmm matmul"
_CASTS = "to float type type_as contiguous"
_VIEWS = "view reshape flatten unflatten unsqueeze expand t transpose chunk split cat concat stack repeat_interleave"
_SMOOTH = frozenset(f"{_ARITHMETIC} {_LAYERS} {_CASTS} {_VIEWS} size getattr getitem floordiv".split())
_SETTINGS = bool, int, float, str, type(None), torch.dtype, FunctionType, BuiltinFunctionType, functools.partial

Global = tuple[Callable[[], Any], Any]  # what reads a global name, and the value that it had


class UntraceableError(Exception):
    """A function does more than compute a result."""


class StandIn:
    """Takes a module's place as `self`, with other weights or parts. It notes what is read, and refuses writes."""

    def __init__(self, module: nn.Module, given: dict[str, Any], read: dict[str, Any]) -> None:
        vars(self)["_standing_for"] = module, given, read

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `super()`
        return type(self._standing_for[0])

    def __setattr__(self, name: str, value: Any) -> None:
        raise UntraceableError(name)

    def __getattr__(self, name: str) -> Any:
        module, given, read = self._standing_for
        if name in given:
            return given[name]
        value = read[name] = getattr(module, name, ...)
        if value is ...:  # that it is absent is a premise too
            raise AttributeError(name)
        if isinstance(value, MethodType) and value.__self__ is module:
            return MethodType(value.__func__, self)
        if not all(isinstance(item, _SETTINGS) for item in (value if isinstance(value, tuple) else [value])):
            raise UntraceableError(name)
        return value


class Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self) -> None:
        super().__init__(fx.Graph())

    def symbol(self, name: str, dtype: torch.dtype) -> Any:
        symbol = fx.Proxy(self.graph.placeholder(name), self)
        vars(symbol)["dtype"] = dtype
        return symbol

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Tensor) or not torch.is_grad_enabled():  # a hidden weight, or a gradient of its own
            raise UntraceableError
        return super().create_arg(a)

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[fx.Node]:
        """Return the operations of a call, and last its output."""
        with torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad():
            self.graph.output(self.create_arg(function(*args, **kwargs)))
        return [node for node in self.graph.nodes if node.op != "placeholder"]


def name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else node.target.__name__


def is_smooth(nodes: Iterable[fx.Node]) -> bool:
    return all(node.op == "output" or name_of(node) in _SMOOTH for node in nodes)


def globals_of(functions: Iterable[Any]) -> tuple[Global, ...]:
    """Return the global functions that these call, at any depth outside torch."""
    found: dict[FunctionType, Global] = {}
    waiting = list(functions)
    while waiting:
        function = waiting.pop()
        if not isinstance(function, FunctionType) or function.__globals__.get("__name__", "").startswith("torch."):
            continue
        for name in function.__code__.co_names:
            value = function.__globals__.get(name)
            if isinstance(value, FunctionType) and value not in found:
                # torch.compile follows a function that reads a global, and compiles again when that changes.
                found[value] = eval(f"lambda: {name}", function.__globals__), value
                waiting.append(value)
    return tuple(found.values())
