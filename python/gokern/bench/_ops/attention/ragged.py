"""`attention_varlen` and `paged_attention`, each of whose sequences is held to what it gives alone."""

import functools
import importlib
import math
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..._record.cases import Case, Given, Random, ResultOf, Setup, both_passes_of
from ..._record.dice import Dice
from ..._record.ragged import by_sequence, expected_by_sequence, offsets, shuffled_table, split_packed, split_paged
from ..._record.record import Record
from ..._record.samples import New, Sample, call
from ..._record.values import HALVES, normal
from ..._serving_peers import serving_peers
from .dense import ATTENTION
from .formulas import numpy_attention, reference, torch_attention, visible
from .peers import TOLERANCES, tolerance


def packed_call(
    new: New,
    queries: Sequence[int],
    keys: Sequence[int] | None = None,
    heads: tuple[int, int] = (2, 1),
    dim: int = 64,
    **settings: Any,
) -> Sample:
    """Return a call on sequences of those lengths. Without `keys`, they attend to themselves."""
    q, kv = new((sum(queries), heads[0], dim), normal), (sum(queries if keys is None else keys), heads[1], dim)
    return call(
        q,
        new(kv, normal),
        new(kv, normal),
        *(offsets(each) for each in (queries, keys) if each is not None),
        **settings,
    )


def paged_call(
    new: New,
    queries: Sequence[int] | None,
    keys: Sequence[int],
    heads: tuple[int, int] = (2, 1),
    dim: int = 64,
    page_size: int = 8,
    **settings: Any,
) -> Sample:
    """The same in shuffled pages, of which two are unused. Without `queries`, each sequence has one."""
    table, pages = shuffled_table(keys, page_size, spare=2)
    q = new((len(keys) if queries is None else sum(queries), heads[0], dim), normal)
    caches = (new((pages, page_size, heads[1], dim), normal) for _ in "kv")
    settings |= {} if queries is None else {"cu_seqlens_q": offsets(queries)}
    return call(q, *caches, table, np.array(keys, "int32"), **settings)


def spoil_unused_slots(sample: Sample) -> Sample:
    """Put NaN and infinity in every slot that no query sees, and -1 in the table for every page that none does."""
    _, k_cache, v_cache, table, lengths = sample.args
    used, size, given = np.zeros(k_cache.shape[:2], bool), k_cache.shape[1], sample.keywords
    counts = np.diff(given.get("cu_seqlens_q", np.arange(len(lengths) + 1)))
    visibility = {"causal": given.get("causal", True), "window": given.get("window")}
    torch = importlib.import_module("torch")
    for row, queries, keys in zip(table, counts, lengths, strict=True):
        seen = visible(torch.empty(1, 1, queries, 0), torch.empty(1, 1, keys, 0), **visibility).any(2).numpy()
        pages, slots = np.divmod(np.flatnonzero(seen), size)
        used[row[pages], slots] = True
        row[np.setdiff1d(np.arange(len(row)), pages)] = -1
    k_cache[~used], v_cache[~used] = np.nan, np.resize([np.nan, np.inf], v_cache.shape[3])
    return sample


def _lengths_for(shape: tuple[int, ...]) -> list[int]:
    return [-(-shape[-1] // 64) + i % 2 if shape[-1] else 0 for i in range(math.prod(shape[:-1]))]


def _draw_ragged(paged: bool, dice: Dice) -> Sample:
    new, batch, kv_heads = New(dice.dtype, normal), dice.size(6), dice.size(2)
    queries, keys = (
        [dice.choice((0, 1, dice.size(most), dice.size(most))) for _ in range(batch)] for most in (200, 400)
    )
    # A GPU compiles kernels for each head size and page size.
    dim, page_size = (64, dice.choice((8, 5))) if dice.on_gpu else (dice.size(128), dice.size(64))
    sizes = (kv_heads * dice.size(4), kv_heads), dim
    settings: dict[str, Any] = {"causal": dice.choice((False, True, True, "top_left"))}
    settings |= dice.maybe(scale=0.05, return_lse=True)
    settings |= dice.maybe(sinks=new((sizes[0][0],)), **({"window": dice.size(300)} if settings["causal"] else {}))
    if paged:
        sample = paged_call(new, dice.choice((None, queries)), keys, *sizes, page_size, **settings)
        spoil_unused_slots(sample)
    else:
        sample = packed_call(new, queries, dice.choice((None, keys)), *sizes, **settings)
    return call(*map(dice.laid, sample.args), **sample.keywords)


def _ragged_case(
    about: str,
    queries: Sequence[int],
    keys: Sequence[int],
    heads: tuple[int, int],
    dim: int = 128,
    page_size: int = 0,
    *,
    dtype: str = "bfloat16",
    fp8: bool = False,
) -> Case:
    """Return a causal case, in pages if they have a size. Its cache and table have room to spare."""
    operation, q = "paged_attention" if page_size else "attention_varlen", Random((sum(queries), heads[0], dim), dtype)
    keywords: dict[str, Any] = {"causal": True}
    if page_size:
        table, pages = shuffled_table(keys, page_size, width=32768 // page_size, spare=64)
        kv, indices = Random((pages, page_size, heads[1], dim), dtype), [table, np.array(keys, "int32")]
        keywords |= {} if set(queries) == {1} else {"cu_seqlens_q": Given(offsets(queries))}
    else:
        kv, indices = Random((sum(keys), heads[1], dim), dtype), [offsets(queries)]
    pairs = sum(n * (2 * m - n + 1) // 2 for n, m in zip(queries, keys, strict=True))
    size = 2 if dtype in HALVES else 4
    moved = 2 * (sum(queries) * heads[0] * size + sum(keys) * heads[1] * (1 if fp8 else size)) * dim
    title = f"{operation} {dtype} b{len(keys)} h{heads[0]}/{heads[1]} {about} d{dim}" + f" pages of {page_size}" * bool(
        page_size
    )
    title += " in FP8" * fp8
    cache = ResultOf("astype", kv, {"dtype": "float8_e4m3fn"}) if fp8 else kv
    rtol = TOLERANCES[dtype]
    atol = rtol * min(6 * min(m - n + 1 for n, m in zip(queries, keys, strict=True)) ** -0.5, 1)
    args, work = (q, cache, cache, *map(Given, indices)), (moved, 4 * pairs * heads[0] * dim)
    return Case(title, operation, args, out=False, keywords=keywords, rtol=rtol, atol=atol, work=work)


def _between(least: int, most: int, count: int) -> list[int]:
    """Return seeded lengths, among which are both ends."""
    rng = random.Random(count)
    return rng.sample([least, most, *(rng.randint(least, most) for _ in range(count - 2))], count)


def _packed_cases(setup: Setup) -> Iterable[Case]:
    def case(least: int, most: int, count: int, *sizes: Any, **options: Any) -> Case:
        lengths = _between(least, most, count)
        return _ragged_case(f"{least} to {most}", lengths, lengths, *sizes, **options)

    if not (setup.with_torch and setup.full_size):
        return [case(3, 200, 4, (4, 2), 64, dtype="bfloat16" if setup.with_torch else "float32")]
    return [case(33, 4000, 16, (16, 16)), case(16, 512, 128, (32, 8)), case(33, 4000, 16, (32, 32), 64)]


def _training_cases(setup: Setup) -> Iterable[Case]:
    """The first packed case. Its backward pass has five products for the forward pass's two."""
    case, *_ = _packed_cases(setup)
    moved, flops = case.work or (0, 0)
    return [both_passes_of(case, 3 * moved, 7 * flops // 2, atol=3 * (case.atol or 0))._replace(rtol=case.rtol)]


def _paged_cases(setup: Setup) -> Iterable[Case]:
    def decoding(
        keys: list[int], heads: tuple[int, int] = (32, 8), dim: int = 128, page_size: int = 16, **options: Any
    ) -> Case:
        return _ragged_case(
            f"decoding {min(keys)} to {max(keys)}", [1] * len(keys), keys, heads, dim, page_size, **options
        )

    if not (setup.with_torch and setup.full_size):
        return [decoding(_between(100, 1000, 4), (8, 2), 64, dtype="bfloat16" if setup.with_torch else "float32")]
    return [
        decoding(_between(512, 4096, 64)),
        decoding(_between(128, 1024, 256)),
        decoding([32768, *_between(64, 512, 31)]),
        decoding(_between(512, 4096, 64), page_size=1),
        decoding(_between(512, 4096, 64), (64, 8), 64),
        decoding([16384, 3000, 700, 3300]),
        decoding([32768]),
        decoding(_between(512, 4096, 64), fp8=True),
        decoding(_between(512, 4096, 64), (64, 8), 64, fp8=True),
        decoding([32768], fp8=True),
        decoding(_between(512, 4096, 16), dtype="float32"),
        _ragged_case("prefill 4096", [4096] * 4, [4096] * 4, (32, 8), 128, 16, fp8=True),
        *(_ragged_case("prefill 4096", [4096] * 4, [4096] * 4, (32, 8), 128, size) for size in (16, 256)),
        _ragged_case("prefill 512 of 8192", [512] * 4, [8192] * 4, (32, 8), 128, 16),
        _ragged_case("mixed", [1] * 63 + [2048], [*_between(512, 4096, 63), 3000], (32, 8), 128, 16),
    ]


def _scaled(formula: Callable[..., Any], widen: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    """Let a formula take FP8 caches. `widen(q, cache, scale)` gives their values."""

    def call(xp: Any, q: Any, k: Any, v: Any, *args: Any, k_scale: Any = None, v_scale: Any = None, **more: Any) -> Any:
        if k.dtype.itemsize == 1:
            k, v = (widen(q, x, 1 if scale is None else scale) for x, scale in ((k, k_scale), (v, v_scale)))
        return formula(xp, q, k, v, *args, **more)

    return call


def _as_tensor(q: Any, cache: Any, scale: Any) -> Any:
    return (cache.float() * importlib.import_module("torch").as_tensor(scale, device=q.device).reshape(-1, 1)).to(
        q.dtype
    )


def _exactly(_: Any, cache: Any, scale: Any) -> Any:
    return cache.astype(np.float64) * np.array(scale, np.float32).reshape(-1, 1)


def _ragged_record(name: str, split: Any, **fields: Any) -> Record:
    return Record(
        name,
        torch=_scaled(by_sequence(split, torch_attention), _as_tensor),
        numpy=by_sequence(split, numpy_attention),
        reference=_scaled(expected_by_sequence(split, reference), _exactly),
        draw=functools.partial(_draw_ragged, split is split_paged),
        serves=ATTENTION.serves,
        like="attention",
        skips={"simulator": "its kernels are slow to compile, so tests/sim/test_designs.py chooses among them"},
        torch_peers=functools.partial(serving_peers, split),
        tolerance=tolerance,
        **fields,
    )


ATTENTION_VARLEN = _ragged_record(
    "attention_varlen",
    split_packed,
    sample=lambda new, shape: packed_call(new, _lengths_for(shape)),
    saves=lambda q, k, v, *_: [q, k, v, q],  # the last for the result. torch's fused attention keeps the same.
    cases={"serving": _packed_cases, "backward": _training_cases},
)

PAGED_ATTENTION = _ragged_record(
    "paged_attention",
    split_paged,
    sample=lambda new, shape: paged_call(new, lengths := _lengths_for(shape), [length + 9 for length in lengths]),
    derivatives=0,
    cases={"serving": _paged_cases},
)
