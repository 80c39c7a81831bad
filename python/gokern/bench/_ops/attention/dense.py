"""`attention`.

A case's title gives the batch, query/KV heads, queries x keys and head size. Contenders allocate their results.
"""

import importlib
import math
import random
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..._record.cases import Case, Random, Setup, any_size, both_passes_of
from ..._record.dice import Dice
from ..._record.record import Record
from ..._record.samples import New, Sample, call
from ..._record.values import HALVES, Shape, normal
from .formulas import numpy_attention, reference, torch_attention, visible
from .peers import TOLERANCES, fastest_backends, fused, tolerance

# Batch and keys. The last two batches leave part of the GPU idle unless their keys are split.
_CACHES = (1, 32768), (4, 8192), (8, 8192), (16, 4096), (32, 4096), (64, 2048), (1, 1024), (20, 1024), (50, 2048)


def spoil_unused(q: Any, k: Any, v: Any, **visibility: Any) -> None:
    """Put NaN in k, and NaN and infinity in v, wherever no query of the sequence looks."""
    torch = importlib.import_module("torch")
    seen = visible(torch.empty(q.shape), torch.empty(k.shape), **visibility).any(2).numpy()
    unused = np.broadcast_to(~seen, k.shape[:3])
    k[unused] = np.nan
    v[unused] = np.resize([np.nan, np.inf], v.shape[3])


def mask_values(shape: Shape, dtype: str) -> Any:
    """Return a mask that hides a third of the keys. An additive one shifts the others."""
    rng = np.random.default_rng(7)
    shown = np.array(rng.random(shape) < 2 / 3)
    return shown if dtype == "bool" else np.where(shown, 2 * rng.standard_normal(shape), -np.inf).astype(dtype)


def mask_types(dtype: str) -> list[str]:
    return list(dict.fromkeys(["bool", dtype, "float32"]))


def _sample(new: New, shape: tuple[int, ...]) -> Sample:
    batch, queries = math.prod(shape[:-1]), -(-shape[-1] // 64)
    return call(new((batch, 2, queries, 64), normal), *(new((batch, 1, 24, 64), normal) for _ in "kv"))


def _draw(dice: Dice) -> Sample:
    dim = dice.choice((64, 128, dice.size(128)))
    batch, kv_heads, queries, keys = dice.size(3), dice.size(2), dice.size(200), dice.size(400)
    new, kv = New(dice.dtype, normal), (batch, kv_heads, keys, dim)
    q, k, v = (dice.laid(new(shape)) for shape in ((batch, kv_heads * dice.size(4), queries, dim), kv, kv))
    lengths = np.array([dice.randint(0, keys) for _ in range(batch)], "int32")
    mask = mask_values((dice.choice((1, batch)), 1, queries, keys), dice.choice(mask_types(dice.dtype)))
    settings = dice.maybe(causal=dice.choice((True, "top_left")), kv_lengths=dice.laid(lengths), mask=dice.laid(mask))
    if "causal" in settings:
        settings |= dice.maybe(window=dice.size(keys))
    spoil_unused(
        q, k, v, **{name: lengths if name == "kv_lengths" else settings[name] for name in {*settings} - {"mask"}}
    )
    return call(q, k, v, **settings, **dice.maybe(scale=0.05))


def _case(
    batch: int,
    heads: tuple[int, int],
    lengths: tuple[int, int],
    dim: int,
    *,
    dtype: str = "bfloat16",
    value_dim: int | None = None,
    length_major: bool = False,
    **keywords: Any,
) -> Case:
    title = f"attention {dtype} b{batch} h{heads[0]}/{heads[1]} {lengths[0]}x{lengths[1]} d{dim}"
    title += f"/{value_dim}" * bool(value_dim)
    shown = {**keywords, "length-major": length_major}
    title += "".join(f" {value if name == 'precision' else name}" for name, value in shown.items() if value)
    arrays = tuple(
        Random((batch, lengths[i], heads[i], width), dtype, swapped=(1, 2))
        if length_major
        else Random((batch, heads[i], lengths[i], width), dtype)
        for i, width in ((0, dim), (1, dim), (1, value_dim or dim))
    )
    # A mean of many values is small, and so must its error be. The first causal rows are means of few.
    rtol = TOLERANCES[dtype]
    atol = rtol if keywords.get("causal") else rtol * min(6 * lengths[1] ** -0.5, 1)
    return Case(title, "attention", arrays, out=False, keywords=keywords, rtol=rtol, atol=atol)


def _prefill(batch: int, heads: tuple[int, int], length: int, dim: int, **options: Any) -> Case:
    return _case(batch, heads, (length, length), dim, **options)


def _cases(setup: Setup) -> Iterable[Case]:
    if not (setup.with_torch and setup.full_size):
        dtype = "bfloat16" if setup.with_torch else "float32"
        square = _prefill(1, (4, 2), 256, 64, dtype=dtype, causal=True)
        return [square._replace(ladder=setup.on_gpu), _case(1, (8, 2), (1, 2048), 64, dtype=dtype)]
    plain, grouped = (16, 16), (32, 8)
    return [
        _prefill(4, plain, 4096, 128),
        _prefill(4, grouped, 4096, 128, causal=True),
        _prefill(8, plain, 2048, 128),
        _prefill(8, plain, 2048, 128, causal=True),
        _prefill(2, plain, 8192, 128),
        _prefill(2, plain, 8192, 128, causal=True),
        _prefill(2, grouped, 4096, 128, causal=True, length_major=True),
        _prefill(16, plain, 1024, 64),
        _prefill(4, (32, 32), 4096, 64, causal=True),
        _prefill(16, plain, 512, 128, causal=True),
        _prefill(8, plain, 1000, 64),
        _prefill(2, grouped, 3001, 128, causal=True),
        _prefill(4, (32, 32), 2048, 80, causal=True),
        _prefill(4, (32, 32), 2048, 96),
        _prefill(4, (8, 8), 4096, 256, causal=True),
        *(_case(batch, grouped, (1, keys), 128) for batch, keys in _CACHES),
        _prefill(4, plain, 2048, 128, mask=Random((2048, 2048), "bool")),
        _prefill(1, plain, 8192, 128, causal=True, window=1024),
        _prefill(4, plain, 1024, 64, dtype="float32"),
        _prefill(4, plain, 2048, 128, dtype="float32", causal=True),
        _prefill(4, plain, 2048, 128, dtype="float32"),
        _prefill(4, plain, 2048, 128, dtype="float32", precision="tf32x3"),
        _prefill(4, plain, 1024, 64, dtype="float32", precision="tf32x3", causal=True),
        _prefill(8, plain, 1024, 32, dtype="float32"),
        _case(1, plain, (1, 32768), 128, dtype="float32"),
        _case(16, grouped, (1, 4096), 128, dtype="float32"),
        _case(4, grouped, (1, 8192), 64, dtype="float64"),
        _case(1, (2, 2), (100, 65536), 64, dtype="float32"),
        _prefill(2, (1, 1), 4096, 512),
        _prefill(2, (1, 1), 4096, 512, dtype="float32"),
        _prefill(2, (8, 8), 2048, 320, causal=True),
        _prefill(1, (8, 8), 2048, 576, value_dim=512, causal=True),
        _case(8, (16, 1), (1, 8192), 576, value_dim=512),
        _prefill(4096, (8, 8), 16, 64),
        _prefill(2048, (4, 4), 49, 32),
    ]


def _capped_cases(setup: Setup) -> Iterable[Case]:
    """torch has no fused kernel for it."""
    return [_prefill(2, (32, 8), 2048, 128, causal=True, softcap=50.0)] if setup.with_torch and setup.full_size else []


def _both_passes(batch: int, heads: tuple[int, int], length: int, dim: int, **options: Any) -> Case:
    """A key's gradient is a sum over the heads that share it, which torch may round one by one."""
    case = _prefill(batch, heads, length, dim, **options)
    least_bytes, slack = 12 * batch * sum(heads) * length * dim, 3 * (heads[0] / heads[1]) ** 0.5
    flops = 7 * batch * heads[0] * length * dim * (length + 1 if options.get("causal") else 2 * length)
    return both_passes_of(case, least_bytes, flops, atol=slack * (case.atol or 0))._replace(rtol=case.rtol)


def _training_cases(setup: Setup) -> Iterable[Case]:
    if not (setup.with_torch and setup.full_size):
        return [_both_passes(1, (4, 2), 128, 64, causal=True, dtype="bfloat16" if setup.with_torch else "float32")]
    return [
        _both_passes(4, (32, 8), 4096, 128, causal=True),
        _both_passes(4, (16, 16), 4096, 128),
        _both_passes(4, (32, 8), 2048, 64, causal=True),
        _both_passes(1, (28, 4), 3001, 128, causal=True, length_major=True),
        _both_passes(32, (12, 12), 512, 64),
        _both_passes(2, (8, 4), 4096, 256, causal=True),
        _both_passes(2, (1, 1), 4096, 512),
    ]


def _sampled(rng: random.Random) -> Case:
    heads, dim = rng.choice(((12, 12), (14, 2), (24, 8), (28, 4), (32, 8), (40, 8), (64, 8))), rng.choice((64, 128))
    if rng.random() < 0.4:
        batch = any_size(rng, 1, 64)
        return _case(batch, heads, (1, any_size(rng, 256, 131072 // batch)), dim)
    length = any_size(rng, 128, 8192)
    options = {"causal": rng.random() < 0.6, "length_major": rng.random() < 0.5}
    return _prefill(any_size(rng, 1, 16384 // length), heads, length, dim, **options)


ATTENTION = Record(
    "attention",
    torch=torch_attention,
    numpy=numpy_attention,
    reference=reference,
    sample=_sample,
    draw=_draw,
    serves={"mma": HALVES, "wgmma": HALVES, "decode": HALVES},
    traced=lambda new, shape: call(*(new((shape[0], *shape)) for _ in "qkv"), causal=True),
    cases={"attention": _cases, "serving": _capped_cases, "backward": _training_cases},
    sampled=_sampled,
    adapt=fused,
    torch_peers=fastest_backends,
    tolerance=tolerance,
)
