"""The decoder's fused attention: what it writes to the cache, and its result over that cache against float64."""

from typing import NamedTuple

import numpy as np

import gokern as gk
from gokern.bench._record.ragged import shuffled_table
from gokern.bench._record.rounding import ulp, within
from support.harness import assert_matches
from support.hopper import call, on_hopper, put, rms_norm

EPS, OFFSET, SCALE = 1e-2, 1.0, 0.15


class Step(NamedTuple):
    lengths: tuple[int, ...]
    heads: tuple[int, int]
    dim: int
    rotated: int
    normed: bool = False
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    page_size: int = 16
    dtype: str = "bfloat16"
    knobs: dict = {}  # noqa: RUF012


SMALL = {
    "split": Step((0, 1, 2, 200), (6, 2), 96, 48, normed=True, softcap=2.0, sinks=True, dtype="float16"),
    "window": Step((17, 430), (16, 1), 64, 64, window=400, page_size=1, knobs={"kv_splits": 1}),
}
LARGE = {
    "one": Step((9000,), (32, 8), 128, 128, page_size=64),
    "many": Step(tuple(range(0, 700, 11)), (32, 8), 64, 64),
    "wide": Step((513, 1400), (8, 4), 256, 256, normed=True, window=1024),
    "sinks": Step((1, 90, 700), (64, 8), 64, 64, window=128, sinks=True),
    "ungrouped": Step((33, 64, 65), (4, 4), 96, 96),
}


def rotated(x, cos, sin):
    """Return the result in float64, and the size of its terms."""
    pairs, result = cos.shape[-1], x.astype("float64")
    first, second, size = result[..., :pairs].copy(), result[..., pairs : 2 * pairs].copy(), np.abs(result)
    result[..., : 2 * pairs] = np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    size[..., : 2 * pairs] = np.tile(np.abs(first) + np.abs(second), 2)
    return result, size


@on_hopper(SMALL, LARGE)
def test_it_is_the_separate_operations(device, case):
    rng, (heads, kv_heads), lengths = np.random.default_rng(0), case.heads, np.int32(case.lengths)

    def new(*shape):
        return rng.standard_normal(shape, "float32").astype(case.dtype)

    table, pages = shuffled_table(case.lengths, case.page_size, spare=1)
    caches = [np.full((pages, case.page_size, kv_heads, case.dim), np.nan, case.dtype) for _ in "kv"]
    slots = [
        (row[at // case.page_size], at % case.page_size) for row, at in zip(table, map(np.arange, lengths), strict=True)
    ]
    for cache in caches:
        for page, slot in slots:
            cache[page[:-1], slot[:-1]] = new(len(page[:-1]), kv_heads, case.dim)
    q, k, v = (new(len(lengths), count, case.dim) for count in (heads, kv_heads, kv_heads))
    angles = rng.uniform(0, 7, (max(lengths), case.rotated // 2)).astype("float32")
    norms = [new(case.dim) / 4 if case.normed else None for _ in "qk"]
    norms = [norm if norm is None else norm.astype(case.dtype) for norm in norms]
    args = put(device, q, k, v, *caches, table, lengths, np.cos(angles), np.sin(angles), *norms)
    sinks = new(heads) if case.sinks else None
    settings = EPS, OFFSET, case.window, SCALE, case.softcap, *put(device, sinks)
    out = gk.asnumpy(call("step_attention", [*args, *settings], **case.knobs))
    k_cache, v_cache = map(gk.asnumpy, args[3:5])

    if case.normed:
        q, k = (rms_norm(x, norm, EPS, OFFSET) for x, norm in zip((q, k), norms, strict=True))
    for i, (page, slot) in enumerate(slots):
        if not len(page):
            assert not out[i].any()
            continue
        angle = angles[len(page) - 1]
        (query, _), (key, size) = (rotated(x[i], np.cos(angle), np.sin(angle)) for x in (q, k))
        last = page[-1], slot[-1]
        assert_matches(
            k_cache[last], within(case.dtype, key, size * ulp(np.float64(1), case.dtype if case.normed else "float32"))
        )
        caches[0][last], caches[1][last] = k_cache[last], v[i]
        keys, values = (
            cache[page, slot][-(case.window or 0) :].astype("float64").repeat(heads // kv_heads, 1) for cache in caches
        )
        scores = SCALE * np.einsum("hd,nhd->hn", query.astype(case.dtype).astype("float64"), keys)
        weights = np.exp(case.softcap * np.tanh(scores / case.softcap) if case.softcap else scores)
        weights /= weights.sum(1, keepdims=True) + (np.exp(sinks.astype("float64"))[:, None] if case.sinks else 0)
        want, size = (np.einsum("hn,nhd->hd", weights, x) for x in (values, np.abs(values)))
        assert_matches(
            out[i], within(case.dtype, want, size * ulp(np.float64(1), case.dtype))
        )  # the probabilities are rounded
    assert_matches(k_cache, caches[0])
    assert_matches(v_cache, caches[1])
