"""Draws calls from all that the operations accept: sizes whose logarithms are uniform, any type and any layout."""

import math
import random
from collections.abc import Callable
from typing import Any

from .._record.cases import Case, Random, ResultOf, any_size
from .._records import RECORDS

_HALVES, _WIDE = ("bfloat16", "float16"), ("float32", "float64")
_LEAST = 1 << 10  # elements


class Draws(random.Random):
    """One round's choices. The CPU gets only float32 and float64, and less work."""

    def __init__(self, seed: int, *, on_gpu: bool, quick: bool) -> None:
        super().__init__(seed)
        self.types = _HALVES + _WIDE if on_gpu else _WIDE
        self.elements = 1 << (14 if quick else 26 if on_gpu else 22)  # of an array, at most
        self.flops = 1 << (22 if quick else 38 if on_gpu else 30)

    def case(self) -> Case:
        """Each kind of operation is as likely as the others."""
        draw = self.choice(list(_KINDS))
        operation = self.choice(_KINDS[draw])
        types = _WIDE if draw is _transform else self.types  # torch transforms few lengths in 16 bits
        dtype = self.choice([each for each in types if each in RECORDS[operation].dtypes])
        while (drawn := draw(self, operation, dtype)) is None:
            pass
        args, keywords = drawn
        shown = [*map(_shown, args), *(f"{name}={_shown(value)}" for name, value in keywords.items())]
        return Case(f"{operation} {dtype} {', '.join(shown)}", operation, args, out=False, keywords=keywords)

    def size(self, most: int) -> int:
        return any_size(self, 1, most)

    def shape(self, *ranks: int) -> tuple[int, ...]:
        """Return a shape whose count is log-uniform, and is shared out at random."""
        count, shares = math.log(any_size(self, _LEAST, self.elements)), [self.random() for _ in range(max(ranks))]
        shares = shares[: self.choice(ranks)]
        sizes = [round(math.exp(count * share / sum(shares))) for share in shares]
        return tuple(any_size(self, size, size) for size in sizes)

    def array(self, shape: tuple[int, ...], dtype: str, scale: float = 1.0) -> Random:
        """A quarter have two axes exchanged in memory, and a tenth begin within their buffer."""
        if len(shape) > 1 and self.random() < 0.25:
            first, second = self.sample(range(len(shape)), 2)
            sizes = list(shape)
            sizes[first], sizes[second] = sizes[second], sizes[first]
            return Random(tuple(sizes), dtype, scale=scale, swapped=(first, second))
        return Random(shape, dtype, offset=int(self.random() < 0.1), scale=scale)

    def affords(self, flops: int, *counts: int) -> bool:
        return flops <= self.flops and _LEAST <= max(counts) <= self.elements


_Call = tuple[tuple[Any, ...], dict[str, Any]]


def _shown(value: Any) -> str:
    if isinstance(value, ResultOf):
        return f"{value.operation}({', '.join([_shown(value.of), *map(str, value.keywords.values())])})"
    if not isinstance(value, Random):
        return str(value)
    layout = f" swapping {value.swapped}" if value.swapped else " channels last" * value.channels_last
    return "x".join(map(str, value.shape)) + layout + " offset" * value.offset


def _map(dice: Draws, operation: str, dtype: str) -> _Call:
    shape = dice.shape(1, 2, 2, 3, 4)
    if operation == "gelu":
        return (dice.array(shape, dtype),), {}
    broadcast = operation in ("add", "mul") and dice.random() < 0.4
    other = tuple(dice.choice((1, size)) for size in shape) if broadcast else shape
    return (dice.array(shape, dtype), dice.array(shape[-1:] if operation == "bias_gelu" else other, dtype)), {}


def _norm(dice: Draws, operation: str, dtype: str) -> _Call:
    shape = dice.shape(2, 2, 3)
    matrices = [dice.array(shape, dtype) for _ in range(1 + operation.startswith("add"))]
    return (*matrices, *[Random(shape[-1:], dtype)] * (1 + ("layer" in operation))), {}


def _along(dice: Draws, operation: str, dtype: str) -> _Call:
    shape = dice.shape(1, 2, 2, 3)
    dim = dice.randrange(len(shape))
    k = (min(dice.size(shape[dim]), shape[dim]),) if operation == "topk" else ()
    return (dice.array(shape, dtype), *k), {"dim": dim}


def _transform(dice: Draws, operation: str, dtype: str) -> _Call | None:
    shape = dice.shape(2, 3)
    x = dice.array(shape, dtype)
    if operation == "irfft":
        return ((ResultOf("rfft", x),), {}) if shape[-1] > 1 else None
    return (x if operation == "rfft" else ResultOf("fft", x),), {}


def _product(dice: Draws, operation: str, dtype: str) -> _Call | None:
    m, n, k = (dice.size(1 << dice.choice((8, 14, 14, 22))) for _ in range(3))
    batch = (dice.size(1 << 17),) if operation == "matmul" and dice.random() < 0.5 else ()
    count = math.prod(batch)
    if not dice.affords(2 * count * m * n * k, count * m * k, count * n * k, count * m * n):
        return None
    x, scale = dice.array((*batch, m, k), dtype), k**-0.5
    if operation == "matmul":
        return (x, dice.array((*batch, k, n), dtype, scale)), {}
    return (x, dice.array((n, k), dtype, scale), *[Random((n,), dtype)] * dice.randrange(2)), {}


def _quantized(dice: Draws, operation: str, dtype: str) -> _Call | None:
    m, n, k = dice.size(1 << 13), any_size(dice, 64, 1 << 15), 16 * dice.size(1 << 11)
    settings = {"bits": dice.choice((4, 8)), "group_size": dice.choice((16 * dice.size(16), 128, None))}
    weight = ResultOf("quantize", Random((n, k), dtype, scale=k**-0.5), settings)
    return ((dice.array((m, k), dtype), weight), {}) if dice.affords(2 * m * n * k, m * k, n * k, m * n) else None


def _attention(dice: Draws, operation: str, dtype: str) -> _Call | None:
    batch, kv_heads, group, dim = dice.size(1 << 10), dice.size(32), dice.choice((1, 1, 4, 7)), any_size(dice, 8, 512)
    keys, heads = dice.size(1 << 16), kv_heads * group
    queries = dice.choice((1, keys, keys, dice.size(1 << 14)))
    scores = batch * heads * queries * keys  # which torch may store
    if not dice.affords(4 * scores * dim, batch * heads * max(queries, keys) * dim, scores // 8):
        return None
    q, kv = dice.array((batch, heads, queries, dim), dtype), dice.array((batch, kv_heads, keys, dim), dtype)
    return (q, kv, kv), {"causal": True} if queries == keys and dice.random() < 0.5 else {}


def _convolution(dice: Draws, operation: str, dtype: str) -> _Call | None:
    axes = int(operation[4])
    groups = dice.choice((1, 1, dice.size(1 << 11)))
    inputs, outputs = (dice.choice((1, dice.size(32))) if groups > 1 else dice.size(1 << 11) for _ in range(2))
    taps, stride, dilation = dice.size(31 if axes == 2 else 255), dice.choice((1, 1, 2, 3)), dice.choice((1, 1, 1, 3))
    batch, sides = dice.size(256), [dice.size(1 << 16 // axes + 1) for _ in range(axes)]
    results = batch * groups * outputs * math.prod(side // stride + 1 for side in sides)
    x, filters = (batch, groups * inputs, *sides), (groups * outputs, inputs, *[taps] * axes)
    terms = math.prod(filters[1:])
    if not dice.affords(2 * results * terms, math.prod(x), math.prod(filters), results) or min(sides) < taps:
        return None
    last = axes == 2 and dice.random() < 0.5
    args = Random(x, dtype, channels_last=last), Random(filters, dtype, scale=terms**-0.5, channels_last=last)
    return args, {"stride": stride, "padding": taps // 2 * dilation, "dilation": dilation, "groups": groups}


def _lookup(dice: Draws, operation: str, dtype: str) -> _Call | None:
    rows, width = dice.shape(2)
    if operation == "cross_entropy":
        return (dice.array((rows, width), dtype), Random((rows,), "int64", below=width)), {}
    count = dice.size(dice.elements // width + 1)
    return (Random((count,), "int64", below=rows), dice.array((rows, width), dtype)), {}


_KINDS: dict[Callable[[Draws, str, str], _Call | None], tuple[str, ...]] = {
    _map: ("add", "mul", "gelu", "bias_gelu", "silu_mul", "gelu_mul"),
    _norm: ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm"),
    _along: ("softmax", "log_softmax", "sum", "amax", "argmax", "cumsum", "sort", "topk"),
    _transform: ("fft", "ifft", "rfft", "irfft", "fft2"),
    _product: ("matmul", "matmul", "linear"),
    _quantized: ("quantized_linear",),
    _attention: ("attention",),
    _convolution: ("conv1d", "conv2d", "conv2d"),
    _lookup: ("embedding", "cross_entropy"),
}
