"""`embedding` and `write_cache`."""

import dataclasses
import math
import random
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._contender import Arguments, Contender
from .._record.cases import WIDTHS, Case, Random, ResultOf, Setup, any_size, any_width, backward_of
from .._record.dice import Dice, usual
from .._record.formula import same_bits
from .._record.record import Record
from .._record.samples import Example, New, Refusal, Sample, call, floats

_ROWS = 11


def _embedding(torch: Any, indices: Any, weight: Any, padding_idx: int | None = None, out: Any = None) -> Any:
    return torch.nn.functional.embedding(indices, weight, padding_idx)


def _take(xp: Any, indices: Any, weight: Any, padding_idx: int | None = None) -> Any:
    return xp.take(weight, indices, 0)


def _sample(new: New, shape: tuple[int, ...]) -> Sample:
    return call(new.indices(shape[:-1], _ROWS), new((_ROWS, *(shape[-1:] or (1,)))))


def _vary(dice: Dice, sample: Sample, _: Any) -> Sample:
    return sample.but(**dice.maybe(indices=dice.laid(sample.args[0].astype("int32")), padding_idx=-2))


def _invalid(index: int, dtype: str) -> Example:
    return Example(
        f"the {dtype} index {index}",
        lambda new: call(np.array([2, index, 0], dtype), new((3, 40))),
        gives=lambda _, weight: np.stack([weight[2], np.full_like(weight[0], np.nan), weight[0]]),
        refused_on_cpu=Refusal(ValueError, ("indices", str(index), "0 to 2")),
    )


def _refused(name: str, indices: Any, shape: tuple[int, ...], refusal: Refusal, **keywords: Any) -> Example:
    return Example(name, lambda new: call(np.array(indices), new(shape), **keywords), refused=refusal)


def _case(tokens: int, rows: int, width: int, dtype: str = "bfloat16") -> Case:
    args = Random((tokens,), "int64", below=rows), Random((rows, width), dtype)
    return Case(f"embedding {dtype} {tokens} of {rows}x{width}", "embedding", args, out=False, rtol=0, atol=0)


def _cases(setup: Setup) -> Iterable[Case]:
    if not (setup.with_torch and setup.full_size):
        return [_case(512, 4096, 1024, "float32")]
    return [_case(16384, 128256, 4096), _case(8, 128256, 4096), _case(1 << 20, 1 << 22, 64, "float32")]


def _backward_cases(setup: Setup) -> Iterable[Case]:
    sizes = [(16384, 128256, 4096), (16384, 2, 1024)] if setup.full_size else [(512, 4096, 1024)]
    for tokens, rows, width in sizes:
        case = _case(tokens, rows, width, "float32")
        yield backward_of(case, 4 * (tokens + rows) * width, atol=1e-5 * (1 + tokens / rows) ** 0.5)


def _sampled(rng: random.Random) -> Case:
    return _case(any_size(rng, 1, 32768), any_size(rng, 1000, 160_000), any_width(rng, WIDTHS))


EMBEDDING = Record(
    "embedding",
    torch=_embedding,
    numpy=_take,
    cupy=_take,
    reference=same_bits,
    sample=_sample,
    examples=[
        *(_invalid(index, "int64") for index in (3, -1, 2**32 + 1, -(2**63))),
        _invalid(-1, "int32"),
        _refused("indices of floats", [0.0], (3, 4), Refusal(TypeError, ("indices", "int32 or int64"))),
        _refused("a vector of weights", [0], (3,), Refusal(ValueError, ("(3,)", "matrix"))),
        _refused("no rows", [0], (0, 4), Refusal(ValueError, ("no rows",))),
        _refused("padding past the end", [0], (3, 4), Refusal(ValueError, ("padding_idx", "3")), padding_idx=3),
    ],
    draw=usual(_vary, special=True),
    same_bits=True,
    flops=0,
    edge_cases=[
        call(np.array(1), floats(3, 2)),
        call(np.zeros((0, 2), "int32"), floats(3, 2)),
        call(np.arange(150) // 70, floats(4, 2)),  # segments of several chunks
    ],
    cases={"indexing": _cases, "backward": _backward_cases},
    sampled=_sampled,
)


def _stored(torch: Any, cache: Any, rows: Any, scale: Any = None) -> tuple[Any, Any]:
    """Return a cache and the rows as it stores them. FP8 comes as bytes, which more of torch's operations take."""
    if cache.element_size() > 1:
        return cache, rows
    rows, largest = rows.float(), torch.finfo(cache.dtype).max
    if scale is not None:
        rows = rows / torch.as_tensor(scale, dtype=rows.dtype, device=rows.device).reshape(-1, 1)
    return cache.view(torch.uint8), rows.clamp(-largest, largest).to(cache.dtype).view(torch.uint8)


def _write_cache(
    torch: Any, k_cache: Any, v_cache: Any, k: Any, v: Any, slots: Any, k_scale: Any = None, v_scale: Any = None
) -> None:
    """Each slot takes the last token that names it."""
    pages, page_size = k_cache.shape[:2]
    capacity, tokens = pages * page_size, torch.arange(len(slots), device=slots.device)
    named = torch.where((slots >= 0) & (slots < capacity), slots.long(), capacity)
    last = tokens.new_full((capacity + 1,), -1).scatter_reduce(0, named, tokens, "amax")[:-1].view(pages, page_size)
    for cache, rows in (_stored(torch, k_cache, k, k_scale), _stored(torch, v_cache, v, v_scale)) if len(slots) else ():
        cache.copy_(torch.where(last[..., None, None] >= 0, rows[last], cache))


def _assign(_: Any, k_cache: Any, v_cache: Any, k: Any, v: Any, slots: Any) -> None:
    """For dense caches and valid slots."""
    k_cache.reshape(-1, *k.shape[1:])[slots] = k
    v_cache.reshape(-1, *v.shape[1:])[slots] = v


def _cache_peers(exact: Contender, shared: Arguments) -> list[Contender]:
    """torch's own assignment leaves open which token a shared slot gets, and asserts on an invalid one."""
    k_cache, v_cache, _, _, slots = exact.bind(shared)[0]
    valid = ((slots >= 0) & (slots < k_cache.size(0) * k_cache.size(1))).all()
    if not (valid and k_cache.element_size() > 1 and k_cache.is_contiguous() and v_cache.is_contiguous()):
        return [exact]
    usual = dataclasses.replace(exact, fn=lambda *args: _assign(None, *args), checked=False)
    return [dataclasses.replace(exact, name="torch, slot by slot"), usual]


def _cache_sample(new: New, shape: tuple[int, ...], heads: int | None = None) -> Sample:
    """The shape is that of the keys, with some of its rows as heads."""
    rows, dim = math.prod(shape[:-1]), shape[-1] if shape else 1
    heads = heads or next(count for count in (3, 2, 1) if rows % count == 0)
    tokens, page_size = rows // heads, 3
    pages = tokens // page_size + 1
    caches = [new((pages, page_size, heads, dim)) for _ in "kv"]
    return call(
        *caches, new((tokens, heads, dim)), new((tokens, heads, dim)), new.indices((tokens,), pages * page_size)
    )


def _vary_cache(dice: Dice, sample: Sample, _: Any) -> Sample:
    _, v_cache, _, v, slots = sample.args
    narrow = {"v_cache": v_cache[..., 1:], "v": v[..., 1:]} if dice.random() < 0.3 else {}
    return sample.but(**narrow, **dice.maybe(slots=dice.laid((slots * 2 - 2).astype("int32"))))


def _in_slots(
    name: str, slots: Any, dtype: str = "int64", *, rows: tuple[int, int] = (2, 8), **outcome: Any
) -> Example:
    def sample(new: New) -> Sample:
        caches, tokens = [new((2, 3, 2, 8)) for _ in "kv"], [new((len(slots), *rows)) for _ in "kv"]
        return call(*caches, *tokens, np.array(slots, dtype))

    return Example(name, sample, **outcome)


def _cache_case(tokens: int, pages: int, dtype: str, fp8: bool = False) -> Case:
    dense, rows = Random((pages, 16, 8, 128), dtype), Random((tokens, 8, 128), dtype)
    cache = ResultOf("astype", dense, {"dtype": "float8_e4m3fn"}) if fp8 else dense
    args = cache, cache, rows, rows, Random((tokens,), "int64", below=16 * pages)
    title = f"write_cache {dtype} {tokens} tokens of 8x128" + " to FP8" * fp8
    return Case(title, "write_cache", args, out=False, rtol=0, atol=0)


def _cache_cases(setup: Setup) -> Iterable[Case]:
    if not (setup.with_torch and setup.full_size):
        return [_cache_case(64, 256, "float32")]
    return [_cache_case(tokens, 8192, "bfloat16") for tokens in (1, 64, 8192)] + [
        _cache_case(8192, 8192, "bfloat16", fp8=True)
    ]


WRITE_CACHE = Record(
    "write_cache",
    torch=_write_cache,
    numpy=_assign,
    reference=same_bits,
    sample=_cache_sample,
    traced=lambda new, shape: _cache_sample(new, (*shape[:-1], 2, *shape[-1:]), heads=2),
    examples=[
        _in_slots("slots outside the cache", [5, -1, 6, 2**32 + 1, -(2**63), 2**63 - 1, 0]),
        _in_slots("int32 slots outside the cache", [-1, 2**31 - 1, 3, -(2**31)], "int32"),
        _in_slots("shared slots", [4, 1, 4, -1, 4, 1, -1]),
        _in_slots("slots of floats", [0], "float32", refused=Refusal(TypeError, ("slots", "int32 or int64"))),
        _in_slots("other heads", [0], rows=(4, 4), refused=Refusal(ValueError, ("k has shape (1, 4, 4)", "kv_heads"))),
    ],
    draw=usual(_vary_cache, special=True),
    flops=0,
    derivatives=0,
    cases={"indexing": _cache_cases},
    torch_peers=_cache_peers,
)
