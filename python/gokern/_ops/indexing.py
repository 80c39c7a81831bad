"""The operations that take indices from an array. `out`, `device` and `variant` are as for `add`."""

from typing import Any

from .._call._entry import caller


def embedding(
    indices: Any,
    weight: Any,
    padding_idx: int | None = None,
    *,
    out: Any = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `weight[indices]`, for a matrix of floats and int32 or int64 indices of any shape.

    An index below 0 or past the last row is a ValueError on the CPU. On a GPU it gives a row of NaN, and adds nothing
    to the gradient. As in torch, the row `padding_idx` is read like any other, and gets no gradient.
    """
    return caller()("embedding", out, device, variant, indices, weight, padding_idx)


def write_cache(
    k_cache: Any,
    v_cache: Any,
    k: Any,
    v: Any,
    slots: Any,
    *,
    k_scale: Any = None,
    v_scale: Any = None,
    out: None = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return nothing, and store each token's `k` and `v` in its slot of the paged caches.

    A cache is `(pages, page_size, kv_heads, dim)`, `k` and `v` are `(tokens, kv_heads, dim)`, and a slot is
    `page * page_size + offset`. A token whose slot is -1, or otherwise outside the cache, is skipped. Of tokens that
    share a slot, the last is kept.

    An FP8 cache stores `k / k_scale` and `v / v_scale`, and saturates. A scale is a number, or a float32 array with one
    element or one for each KV head. None means 1.
    """
    return caller()("write_cache", out, device, variant, k_cache, v_cache, k, v, slots, k_scale, v_scale)
