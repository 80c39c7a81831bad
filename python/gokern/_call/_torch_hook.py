"""The imports that point up to `gokern.torch`. They are lazy, since only calls on tensors need it."""

import functools
from collections.abc import Callable
from typing import Any


@functools.cache
def divert() -> Callable[..., Any]:
    """Return the function that takes calls which need a gradient or are being traced."""
    from ..torch._calls import divert

    return divert


def caller_under_dynamo() -> Callable[..., Any]:
    from ..torch._calls import under_dynamo

    return under_dynamo


def user_kernels() -> Any:
    from ..torch import _user_kernels

    return _user_kernels


def user_formulas() -> Any:
    from ..torch import _user_formulas

    return _user_formulas
