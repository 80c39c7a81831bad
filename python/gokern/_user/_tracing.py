"""What torch.compile traces in place of a Kernel's methods and an Elementwise's call."""

import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .._call import _torch_hook

_Function = TypeVar("_Function", bound=Callable[..., Any])


def traced_as(twin: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Mark a function that Dynamo is to replace."""

    def mark(function: _Function) -> _Function:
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


def show_to_dynamo(kind: Any, core: Any) -> None:
    """Let Dynamo trace the calls of a class whose `__call__` is one of its `__slots__`.

    Dynamo follows only a `__call__` that is a Python function, whose frame would slow each launch. So the slot gets a
    descriptor that passes for one, and names its twin.
    """
    if isinstance(slot := vars(kind)["__call__"], types.MemberDescriptorType):
        reader = type("Call", (core.slot_reader(),), {"__class__": types.FunctionType})(slot)
        vars(reader).update(_torchdynamo_inline=launch, __name__="__call__", __qualname__="__call__")
        kind.__call__ = reader
