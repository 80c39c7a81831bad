"""What torch.compile traces in place of a Kernel's methods and an Elementwise's call."""

import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from .._call import _torch_hook


def traced_as(twin: Callable[..., Any]) -> Callable[[Any], Any]:
    """Mark a function that Dynamo is to replace."""

    def mark(function: Any) -> Any:
        vars(function)["_torchdynamo_inline"] = twin
        return function

    return mark


def is_traced(args: Any) -> bool:
    """Return whether a launch is for a tracer that runs Python as it is, such as make_fx or torch.export."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    if not isinstance(args, tuple | list) or not any(isinstance(arg, tensor) for arg in args):
        return False
    from .._arrays._frameworks.torch import is_traced

    return is_traced(args)


def launch(kernel: Any, grid: Any, block: Any, args: Sequence[Any], shared_mem: Any = 0, **keywords: Any) -> None:
    _torch_hook.user_kernels().launch(kernel, grid, block, args, shared_mem, keywords)


def instance(kernel: Any, arguments: Any) -> Any:
    return _torch_hook.user_kernels().derive(kernel, arguments if isinstance(arguments, tuple) else (arguments,), {})


def define(kernel: Any, /, **macros: Any) -> Any:
    return _torch_hook.user_kernels().derive(kernel, None, macros)


def formula(self: Any, /, *, out: Any = None, device: Any = None, variant: Any = None, **operands: Any) -> Any:
    return _torch_hook.user_formulas().under_dynamo(self, out, device, variant, operands)


class CallSlot(property):
    """A `__call__` that is the C function in each Kernel's `_launch`, and so costs no Python frame.

    Dynamo follows only a `__call__` that is a Python function, so this passes for one, and names its twin.
    """

    __class__ = types.FunctionType  # type: ignore[assignment]

    def __init__(self) -> None:
        super().__init__(operator.attrgetter("_launch"))
        self._torchdynamo_inline = launch
        self.__name__ = self.__qualname__ = "__call__"
