"""What `FlopCounterMode` counts for gokern's operators.

As for torch's own, that is two for each multiplication in a product, even one that a mask hides, and nothing else.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from .._ops.quantized.format import parse
from . import _calls  # noqa: F401  # it defines the operators


def _product(x: Tensor, *rest: Any, out_val: Tensor, **options: Any) -> Any:
    return 2 * out_val.numel() * x.size(-1)


def _two_products(*args: Any, **options: Any) -> Any:
    return 2 * _product(*args, **options)


def _grouped_sums(grad: Tensor, x: Tensor, *rest: Any, **options: Any) -> Any:
    return 2 * grad.numel() * x.size(1)


def _moe(x: Tensor, *args: Any, **options: Any) -> Any:
    """Every choice is taken to name an expert."""
    down, format, experts = args[4], args[6], args[8]
    return 6 * x.numel() * experts.size(1) * (down.size(2) if format is None else parse(format).k)


def _convolution(x: Tensor, weight: Tensor, *rest: Any, out_val: Tensor, **options: Any) -> Any:
    return 2 * out_val.numel() * math.prod(weight.shape[1:])


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any, **options: Any) -> Any:
    return sum(rest[-1][:2]) * _convolution(x, weight, out_val=grad)


def _depthwise_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any, **options: Any) -> Any:
    return sum(rest[4:6]) * _convolution(x, weight, out_val=grad)


def _output_layer(x: Tensor, weight: Tensor, *rest: Any, **options: Any) -> Any:
    """The logits' product, and one for each of the flags that ask for the gradients of x and the weight."""
    return 2 * x.numel() * weight.size(0) * (1 + sum(flag for flag in rest[6:8] if isinstance(flag, int)))


def _attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
    return 2 * math.prod(q.shape[:3]) * k.size(2) * (q.size(3) + v.size(3))


def _ragged(q: Tensor, v: Tensor, queries: Tensor | None, keys: Tensor) -> Any:
    """Lengths are read, which waits for the GPU. Where they have no values, sequences are taken to fill `q` evenly."""
    if type(keys) is Tensor and not keys.is_meta:
        pairs = int((keys.long() if queries is None else queries.diff().long() * keys).sum())
    else:
        pairs = q.size(0) * math.prod(v.shape[:-2]) // max(keys.numel(), 1)
    return 2 * pairs * q.size(1) * (q.size(2) + v.size(-1))


def _packed(q: Tensor, k: Tensor, v: Tensor, queries: Tensor, keys: Tensor | None, *rest: Any, **options: Any) -> Any:
    return _ragged(q, v, queries, (queries if keys is None else keys).diff())


def _paged(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, *rest: Any, **options: Any) -> Any:
    return _ragged(q, v, rest[0], lengths.clamp(0, table.size(1) * k.size(1)))


def _five_products(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Attention's backward pass has three products as wide as q, and two as wide as v."""

    def count(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
        return forward(q, k, v, *rest) // max(q.size(-1) + v.size(-1), 1) * (3 * q.size(-1) + 2 * v.size(-1))

    return count


_FORMULAS: dict[str, Callable[..., Any]] = {
    "matmul": _product,
    "linear": _product,
    "quantized_linear": _product,
    "multi_linear": _product,
    "gated_linear": _two_products,
    "grouped_linear": _product,
    "grouped_weight_gradient": _grouped_sums,
    "moe": _moe,
    "conv1d": _convolution,
    "conv2d": _convolution,
    "conv_backward": _convolution_backward,
    "depthwise_conv_backward": _depthwise_backward,
    "linear_cross_entropy": _output_layer,
    "linear_cross_entropy_with_gradients": _output_layer,
    "linear_cross_entropy_backward": _output_layer,
    "attention": _attention,
    "attention_varlen": _packed,
    "attention_backward": _five_products(_attention),
    "attention_varlen_backward": _five_products(_packed),
    "paged_attention": _paged,
}


def register() -> None:
    """A counter copies the formulas when it is made, which may be before its first call of gokern imports this."""
    counters = [getattr(mode, "counter", None) for mode in _get_current_dispatch_mode_stack()]
    for name, formula in _FORMULAS.items():
        operator = getattr(torch.ops.gokern, name)
        flop_counter.register_flop_formula(operator, get_raw=True)(formula)
        for counter in counters:
            if isinstance(counter, flop_counter.FlopCounterMode):
                counter.flop_registry.setdefault(operator, formula)
