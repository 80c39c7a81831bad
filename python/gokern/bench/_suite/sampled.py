"""Two hundred seeded shapes that nobody tuned for: real models' sizes, odd sizes and views.

They keep to the types and layouts that the kernels are tuned for, and are made by the other families' builders.
"""

import math
import random
from collections.abc import Callable

from . import algorithms, attention, conv, matmul, quantized, rows
from .harness import Bench, Case, Job, Random

_COUNT, _QUICK_COUNT = 200, 8
_HALF = "bfloat16"
_WIDTHS = 384, 576, 768, 896, 1024, 1280, 1536, 2048, 2304, 2560, 3072, 3584, 4096, 5120, 7168, 8192
_INNER_WIDTHS = 4864, 5632, 8960, 9216, 11008, 13824, 18944


def _size(rng: random.Random, least: int, most: int) -> int:
    """Return a size whose logarithm is uniform. Half of them are rounded up to a multiple of 8."""
    size = round(math.exp(rng.uniform(math.log(least), math.log(most))))
    return -(-size // 8) * 8 if size > 8 and rng.random() < 0.5 else size


def _width(rng: random.Random, choices: tuple[int, ...] = _WIDTHS + _INNER_WIDTHS) -> int:
    return rng.choice(choices) if rng.random() < 0.7 else _size(rng, 256, 12000)


def _streaming(rng: random.Random) -> Case:
    operation, dtype = rng.choice(("add", "mul")), rng.choice((_HALF, "float32"))
    height, width = _size(rng, 64, 16384), _width(rng, _WIDTHS)
    x = Random((height, width), dtype)
    others = {
        "dense": x,
        "by a row": Random((width,), dtype),
        "by a column": Random((height, 1), dtype),
        "transposed": Random((width, height), dtype, transposed=True),
        "sliced": x._replace(offset=1),
    }
    layout = rng.choice(list(others))
    return Case(f"{operation} {dtype} {height}x{width} {layout}", operation, (x, others[layout]))


def _rows(rng: random.Random) -> Case:
    operation = rng.choice((*rows.PLAIN, "log_softmax", "add_rms_norm", "add_layer_norm", "bias_gelu", "silu_mul"))
    width = _size(rng, 64, 200_000) if operation.endswith("softmax") else _width(rng)
    return rows.case(operation, _size(rng, 1, (1 << 27) // width), width, _HALF)


def _product(rng: random.Random) -> Case:
    return matmul.linear(_HALF, _size(rng, 1, 8192), _width(rng), _width(rng))


def _quantized(rng: random.Random) -> Case:
    return quantized.case(_HALF, _size(rng, 1, 2048), _width(rng), _width(rng), rng.choice((4, 4, 8)))


def _attention(rng: random.Random) -> Case:
    heads, dim = rng.choice(((12, 12), (14, 2), (24, 8), (28, 4), (32, 8), (40, 8), (64, 8))), rng.choice((64, 128))
    if rng.random() < 0.4:
        batch = _size(rng, 1, 64)
        return attention.case(batch, heads, (1, _size(rng, 256, 131072 // batch)), dim)
    length = _size(rng, 128, 8192)
    options = {"causal": rng.random() < 0.6, "length_major": rng.random() < 0.5}
    return attention.prefill(_size(rng, 1, 16384 // length), heads, length, dim, **options)


def _algorithm(rng: random.Random) -> Case:
    operation, count = rng.choice(("sum", "cumsum", "sort")), _size(rng, 1 << 18, 1 << 26)
    if rng.random() < 0.3:
        return algorithms.case(operation, count)
    width = _size(rng, 16, 65536)
    return algorithms.case(operation, count // width, width, dim=rng.randrange(2) if operation == "sum" else 1)


def _convolution(rng: random.Random) -> Case:
    channels, side, batch = rng.choice((64, 96, 128, 160, 256, 320, 384, 512)), _size(rng, 7, 112), _size(rng, 4, 64)
    shape, kind = (batch, channels, side, side), rng.randrange(4)
    if kind == 0:
        return conv.case((_size(rng, 1, 8), rng.choice(_WIDTHS), _size(rng, 256, 4096)), None, rng.randint(3, 7))
    if kind == 1:
        return conv.case(shape, None, rng.choice((3, 5, 7)), last=rng.random() < 0.5)
    return conv.case(shape, channels * rng.choice((1, 2)), rng.choice((1, 3)), last=True)


_KINDS: tuple[Callable[[random.Random], Case], ...]
_KINDS = _streaming, _rows, _product, _quantized, _attention, _algorithm, _convolution, _product


def cases() -> list[Case]:
    rng, drawn = random.Random(1), dict[str, Case]()
    while len(drawn) < _COUNT:
        case = _KINDS[len(drawn) % len(_KINDS)](rng)
        drawn[case.title] = case
    return list(drawn.values())


def jobs(bench: Bench) -> list[Job]:
    count = 0 if "torch" not in bench.frameworks else _QUICK_COUNT if bench.quick else _COUNT
    return [bench.job(case) for case in cases()[:count]]
