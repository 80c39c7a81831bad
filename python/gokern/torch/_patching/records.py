"""What a patched module remembers, and the checks at each call that it is still true.

These run for every layer at every step, and torch.compile traces them. So they are plain functions and loops.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from ..._runtime import _dtypes
from .._tensors import PLAIN as PLAIN
from .._tensors import is_hopper
from .formulas import Layer
from .tracing import Global

ORIGINAL = "_gokern_original"  # a patched class's base. A pickle of the first release has it in each instance.
RECORD = "_gokern"  # the attribute that holds a module's `Record`
FLOATS = tuple(getattr(torch, name) for name in _dtypes.FLOATS)


@dataclass(frozen=True)
class Premises:
    """What was read in finding out what something computes."""

    methods: tuple[tuple[type, str, Any], ...] = ()
    settings: tuple[tuple[str, Any], ...] = ()
    functions: tuple[Global, ...] = ()


@dataclass(frozen=True)
class Record:
    force: bool
    premises: Premises
    forward: Callable[..., Any]  # of the patched class
    run: Callable[..., Any]  # what that calls while the premises hold
    formula: Layer | None = None  # None is a block
    adding: Callable[..., Any] | None = None  # a block's `run` that adds a residual in its last product
    adds_to_first: bool = False  # whether that returns a tuple, which starts with the sum
    under_autocast: dict[Any, torch.dtype] = field(default_factory=dict, compare=False)  # a norm's results' types


def original_class(module: nn.Module) -> type[nn.Module]:
    """Return the class to go back to. One that has since been subclassed, as a parametrisation does, must stay."""
    kind = type(module)
    original = vars(kind).get(ORIGINAL) or vars(module).get(ORIGINAL)
    return next((base for base in kind.__bases__ if base is original), kind)


def attribute(module: Any, name: str | None) -> Any:
    """As `getattr`, which is slow for a parameter. An absent attribute is `...`."""
    if name is None:
        return None
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name, ...)


def hold(premises: Premises, module: Any) -> bool:
    for owner, name, method in premises.methods:
        if getattr(owner, name) is not method or (name != "forward" and name in module.__dict__):
            return False
    for name, value in premises.settings:
        found = attribute(module, name)
        if found is not value and (type(found) is not type(value) or found != value):
            return False
    for read, function in premises.functions:  # noqa: SIM110
        if read() is not function:
            return False
    return True


def is_unobserved(module: Any) -> bool:
    """Return whether a call of a module is only a call of its class's `forward`."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    )


def bypassable(module: Any) -> Any:
    """Return a part's record if its work may be done without calling it, and otherwise None."""
    record = module.__dict__.get(RECORD) if isinstance(module, nn.Module) else None
    if record is None or type(module).forward is not record.forward or (module._modules and record.formula is not None):
        return None
    return record if is_unobserved(module) and hold(record.premises, module) else None


def suits(x: Any, force: bool, kinds: frozenset[type] = PLAIN) -> bool:
    """Return whether gokern's operations take a value, and those that memory limits are as fast as torch's."""
    return type(x) in kinds and (x.is_cuda or (force and x.is_cpu)) and x.dtype in FLOATS and not x.is_nested


def has_tensor_cores(x: Tensor) -> bool:
    """Return whether a tensor has the type and the device that gokern's products are tuned for.

    Float32 has them when it trains under autocast. In inference torch is better off, since it keeps its casts.
    """
    if not x.is_cuda:
        return False
    size = x.dtype.itemsize
    narrow = size == 2 or (size == 4 and torch.is_grad_enabled() and torch.is_autocast_enabled("cuda"))
    return narrow and is_hopper(x.device.index)
