"""What the derivatives in `_ops` are written in.

They run operations as any caller would, so one formula serves eager calls, tracing and second derivatives.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._call import _entry
from ._tensors import type_name

Values = tuple[Any, ...]
Needs = Sequence[bool]  # by argument, whether its gradient is wanted


class About(NamedTuple):
    """What the manual says of a derivative."""

    backward: str  # what its backward pass is
    keeps: str = ""
    by_torch: str = ""  # the part that is composed of torch's operations
    second: str = "no"  # whether there is a second derivative
    runs_on: str = "gokern"


class Gradient(NamedTuple):
    """An operation's derivative. Its family's file in `_ops` lists it in `GRADIENTS`, by the operation's name.

    `keep(needs, result, *arguments)` returns the tensors and other values that the backward pass needs.
    `backward(needs, *grads, *kept)` returns the gradients of the leading arguments. It gets None for a result that was
    not used, unless none was. Autograd sums each gradient over the axes along which its argument was broadcast, and
    casts it to that argument's type.
    `constant(needs, result)` returns the results that depend on no argument whose gradient is wanted.
    """

    keep: Callable[..., tuple[Any, ...]]
    backward: Callable[..., tuple[Any, ...]]
    about: About
    constant: Callable[[Needs, Any], tuple[torch.Tensor, ...]] | None = None


def run(operation: str, *args: Any, out: Tensor | None = None) -> Any:
    return _entry.call(operation, out, None, None, *args)


def cast(grad: Tensor, dtype: torch.dtype) -> Any:
    return grad if grad.dtype == dtype else run("astype", grad, type_name(dtype))


def keep_nothing(*_: Any) -> Values:
    return ()


def keep_factors(needs: Needs, result: Tensor, a: Any, b: Any, *_: Any) -> Values:
    return a if needs[1] else None, b if needs[0] else None


def through_factors(needs: Needs, grad: Tensor, a: Any, b: Any) -> Values:
    return run("mul", grad, b) if needs[0] else None, run("mul", grad, a) if needs[1] else None


MUL = Gradient(keep_factors, through_factors, About("`gk.mul`", "the factors", second="yes"))
