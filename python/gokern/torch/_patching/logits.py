"""An output layer's result that is computed only if someone reads it, so that the loss can do without it.

Unlike a `Lazy`, it stands in below autograd. So it has a real place in the graph, which is what DDP and FSDP look for
in a model's outputs, and a loss that is built on it gets its gradient in the usual way.
"""

import copy
import functools
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..._runtime._dynamo import hidden, opaque
from . import training

aten = torch.ops.aten

Step = tuple[Any, tuple[Any, ...], dict[str, Any]]  # an elementwise operator, and what follows its tensor
SCALINGS = aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _checksums(weight: Tensor) -> Tensor:
    """Return the sum of each row's bits. The version would miss a write through `data`, and FSDP's gathering."""
    size = weight.dtype.itemsize
    lengths = weight.size(1), weight.stride(0), weight.storage_offset()
    wide = weight.stride(1) == 1 and not any(length * size % 8 for length in lengths)
    words = weight.view(_INTEGERS[8 if wide else size])
    return words.sum(1, dtype=words.dtype)


class Head:
    """An output layer's call."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.operands: Any = x, weight, bias  # with their graph, until the loss takes them
        self.is_watched = False  # whether someone has asked for the result's gradient
        self._x, self._weight, self._bias = x.detach(), weight.detach(), None if bias is None else bias.detach().clone()
        self._version, self._checksums = x._version, _checksums(self._weight)

    def compute(self) -> Any:
        freed = not self._weight.untyped_storage().nbytes()
        if freed or self._x._version != self._version or not torch.equal(_checksums(self._weight), self._checksums):
            raise RuntimeError(
                "logits: the loss was computed without them, and the output layer's weight or input has since been "
                'changed or sharded again. Read them before that, or patch with skip="lm_head" (that layer\'s name).'
            )
        return training.linear(self._x, self._weight, self._bias)


class _Values:
    """What the aliases of one tensor share."""

    def __init__(self, head: Head, steps: tuple[Step, ...]) -> None:
        self.head, self.steps = head, steps

    @functools.cached_property
    def computed(self) -> Any:
        with torch.inference_mode(False), torch.no_grad():
            values = self.head.compute()
            for operator, args, options in self.steps:
                values = operator(values, *args, **options)
        return values

    @property
    def are_read(self) -> bool:
        return "computed" in vars(self)


def _by_values(name: str) -> Any:
    """Return a method that torch would not dispatch."""
    return lambda self, *args, **kwargs: getattr(self._gokern_plain(), name)(*args, **kwargs)


class Logits(Tensor):
    """Scaling, tanh, casts and copies give another of these. Any other operator gets the values."""

    _shared: _Values
    _detached: bool

    def __new__(cls, values: _Values, shape: Any, dtype: torch.dtype, device: Any, detached: bool = False) -> Self:
        logits: Self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        logits._shared, logits._detached = values, detached
        return logits

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    @hidden
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, options = args[0] if args else None, kwargs or {}
        if type(first) is Logits:
            values = first._shared
            if func is aten.detach.default:
                return Logits(values, first.shape, first.dtype, first.device, True)
            if not values.are_read and _can_wait(func, first, args[1:], options):
                later = _Values(values.head, (*values.steps, (func, args[1:], options)))
                return Logits(later, first.shape, options.get("dtype") or first.dtype, first.device, first._detached)
        args, options = tree_map_only(Logits, lambda logits: logits._shared.computed, (args, options))
        return func(*args, **options)

    def pending(self) -> tuple[Head, tuple[Step, ...]] | None:
        """Return how the values follow from the layer's operands, if a loss may use those in their place."""
        values = self._shared
        fits = self.requires_grad and not (self._detached or values.are_read or values.head.operands is None)
        return (values.head, values.steps) if fits and self._has_only_its_steps() else None

    def _has_only_its_steps(self) -> bool:
        """Return whether no hook, and no autograd function of the model's own, waits for the logits' gradient."""
        node: Any = self.grad_fn
        while node is not None and not isinstance(node, torch.autograd.function.BackwardCFunction):
            node = node.next_functions[0][0] if node.next_functions else None
        return getattr(node, "_forward_cls", None) is _Deferred and not self._shared.head.is_watched

    def retain_grad(self) -> None:
        if self._shared.head.operands is None:
            raise RuntimeError(
                'logits: the loss was computed without them, so it gives them no gradient. Patch with skip="lm_head".'
            )
        self._shared.head.is_watched = True
        super().retain_grad()

    def register_hook(self, hook: Any) -> Any:
        self._shared.head.is_watched = True
        return super().register_hook(hook)  # type: ignore[no-untyped-call]

    @opaque
    def _gokern_plain(self) -> Any:
        return self._shared.computed.detach().requires_grad_(self.requires_grad)

    tolist, numpy, data_ptr, untyped_storage = map(_by_values, ("tolist", "numpy", "data_ptr", "untyped_storage"))
    __dlpack__, __reduce_ex__, __repr__ = map(_by_values, ("__dlpack__", "__reduce_ex__", "__repr__"))

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self._gokern_plain(), memo)


def _can_wait(func: Any, logits: Logits, args: Any, options: dict[str, Any]) -> bool:
    if func is aten._to_copy.default or func is aten.clone.default:
        same = {"device": logits.device, "layout": torch.strided, "memory_format": torch.preserve_format}
        return all(
            not value or (value.is_floating_point if name == "dtype" else value == same.get(name))
            for name, value in options.items()
        )
    return func is aten.tanh.default or (func in SCALINGS and type(args[0]) in (float, int))


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Logits:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        return Logits(_Values(Head(x, weight, bias), ()), (*x.shape[:-1], weight.size(0)), x.dtype, x.device)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        if grad is None:
            return None, None, None
        x, weight = ctx.saved_tensors
        return tuple(training.through_linears(ctx.needs_input_grad, x, [weight], [grad]))


def deferred(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return _Deferred.apply(x.to(training.product_type(x)), weight, bias)  # type: ignore[no-untyped-call]
