"""A tensor that is computed when someone first uses it."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_ONLY_ASKS = frozenset(
    [Tensor.size, Tensor.dim, Tensor.is_floating_point, Tensor.numel, Tensor.untyped_storage]
    + [getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda", "requires_grad")]
)


class Lazy(Tensor):
    """Stands for what `compute` returns. Any use but a question about its shape, type or device gets that tensor.

    `description` is for code that can do without the values. The first use clears it, since a use may change them.
    """

    compute: Callable[[], Tensor]
    description: Any
    first_description: Any

    def __new__(
        cls,
        compute: Callable[[], Tensor],
        shape: Any,
        dtype: torch.dtype,
        device: Any,
        description: Any = None,
        *,
        requires_grad: bool = False,
    ) -> Self:
        lazy: Self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device, requires_grad=requires_grad)
        lazy.compute, lazy.description, lazy.first_description = compute, description, description
        return lazy

    @functools.cached_property
    def computed(self) -> Tensor:
        return self.compute()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling() and func in _ONLY_ASKS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        return _on_values(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_values(func, args, kwargs)

    # With these two, a layer that is compiled alone takes one as an argument.

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        _use(self)
        return ["computed"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], context: None, shape: Any, strides: Any) -> "Lazy":
        values = parts["computed"]
        lazy = Lazy(lambda: values, shape, values.dtype, values.device)
        lazy.computed = values
        return lazy


def _use(lazy: Lazy) -> Tensor:
    if not torch.compiler.is_dynamo_compiling():
        lazy.description = None
    return lazy.computed


def _on_values(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Lazy, _use, (args, kwargs or {}))
    return func(*args, **kwargs)


def description_if_unchanged(lazy: Lazy) -> Any:
    """Return the description even after a use, if that has left the values as they were. Finding out waits."""
    if lazy.description is not None or lazy.first_description is None:
        return lazy.description
    may_wait = not (lazy.is_cuda and torch.cuda.is_current_stream_capturing())
    return lazy.first_description if may_wait and torch.equal(lazy.computed, lazy.compute()) else None


def values_of(tensor: Any) -> Any:
    """Return a plain tensor for a reader that is known not to change it."""
    return tensor.computed if isinstance(tensor, Lazy) else tensor
