"""Scaled dot-product attention. `out`, `device` and `variant` are as for `add`."""

import numbers
from typing import Any

import numpy as np

from .._call._entry import caller
from .._runtime._dynamo import loaded_torch
from ._settings import flag


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    mask: Any = None,
    kv_lengths: Any = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    return_lse: bool = False,
    dropout: float = 0.0,
    precision: str = "exact",
    out: Any = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `softmax(scale * q @ k.mT + mask) @ v`, without storing the scores. A query that sees no key gives zeros.

    `q`, `k` and `v` are `(batch, heads, length, dim)`, of one floating-point type. `k` and `v` may have fewer heads,
    each shared by neighbouring heads of `q`, and `v` may have another `dim`. `scale` defaults to `dim ** -0.5`.

    `kv_lengths` holds each sequence's number of valid keys. It is read where the call runs, and clamped to the length
    of `k`. With `causal`, query i sees the keys j ≤ p. For True, p = i + valid keys − queries, as decoding needs. For
    "top_left", which is torch's `is_causal`, p = i. `window` adds j > p − window. `mask` is boolean (True attends) or
    additive, and broadcasts to `(batch, heads, queries, keys)`.

    With `softcap`, a scaled score becomes `softcap * tanh(score / softcap)` before the mask. `sinks` has a logit for
    each head, which joins the softmax and has no value. With `return_lse` the result is `(out, lse)`, where `lse` is
    the natural logarithm of the softmax's denominator: float32, and `(batch, heads, queries)`.

    `dropout` is the chance that a probability becomes zero, and the others are divided by 1 − `dropout`. It draws from
    torch's generator for `q`'s device or, if `q` is not a tensor, from `numpy.random`.

    `precision="tf32x3"` lets tensor cores multiply float32, to float32's accuracy, by three TF32 products.

    Under torch's autocast, tensors other than float64 are first cast to its type, unless `out` is given.
    """
    settings = _settings("attention", causal, window, scale, softcap, sinks, return_lse)
    return _attend("attention", out, device, variant, (q, k, v, mask, kv_lengths), settings, dropout, precision)


def attention_varlen(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any = None,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    return_lse: bool = False,
    dropout: float = 0.0,
    precision: str = "exact",
    out: Any = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `attention` within each of some sequences that are packed as `(tokens, heads, dim)`.

    Sequence i has the tokens from `cu_seqlens_q[i]` up to `cu_seqlens_q[i + 1]` of `q`, and those that `cu_seqlens_k`
    gives of `k` and `v`, by default the same. Offsets are int32 or int64, and are read where the call runs. A token in
    no sequence gives zeros. An invalid offset is a ValueError on the CPU, and gives NaN on a GPU.

    The keywords are `attention`'s, and `lse` is `(heads, tokens)`.
    """
    settings = _settings("attention_varlen", causal, window, scale, softcap, sinks, return_lse)
    return _attend(
        "attention_varlen", out, device, variant, (q, k, v, cu_seqlens_q, cu_seqlens_k), settings, dropout, precision
    )


def paged_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    page_table: Any,
    kv_lengths: Any,
    *,
    cu_seqlens_q: Any = None,
    causal: bool | str = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    return_lse: bool = False,
    k_scale: Any = None,
    v_scale: Any = None,
    precision: str = "exact",
    out: Any = None,
    device: Any = None,
    variant: str | None = None,
) -> Any:
    """Return `attention` of `q` `(tokens, heads, dim)` over caches of `(pages, page_size, kv_heads, dim)`.

    Sequence i has `kv_lengths[i]` keys, its queries' own included, in the pages `page_table[i]`. It has token i of `q`,
    or those from `cu_seqlens_q[i]` up to `cu_seqlens_q[i + 1]`, so one call may both prefill and decode. The three are
    int32 or int64, and are read where the call runs. Pages and entries of the table that no query sees may hold
    anything. Another invalid page or offset is a ValueError on the CPU, and gives NaN on a GPU.

    The caches have `q`'s type, or are FP8 and stand for their values times `k_scale` and `v_scale`, as `write_cache`
    stores them. A scale is a number, or a float32 array with one element or one for each KV head. None means 1.

    The other keywords are `attention`'s, and `lse` is `(heads, tokens)`. There is no gradient.
    """
    settings = _settings("paged_attention", causal, window, scale, softcap, sinks, return_lse)
    arrays = q, k_cache, v_cache, page_table, kv_lengths, cu_seqlens_q
    return caller()("paged_attention", out, device, variant, *arrays, *settings, k_scale, v_scale, precision)


def _attend(
    name: str,
    out: Any,
    device: Any,
    variant: Any,
    arrays: tuple[Any, ...],
    settings: tuple[Any, ...],
    dropout: Any,
    precision: str,
) -> Any:
    """Call an operation that has dropout and a gradient. The backward pass needs the log-sum-exp."""
    q, k, v, _, _ = arrays
    drawn = (None, None) if type(dropout) is float and dropout == 0 else _dropout(name, dropout, q)
    tracked = getattr(q, "requires_grad", 0) or getattr(k, "requires_grad", 0) or getattr(v, "requires_grad", 0)
    if tracked and not settings[-1] and out is None and _will_go_backward(v):
        return caller()(name, None, device, variant, *arrays, *settings[:-1], 1, *drawn, precision)[0]
    return caller()(name, out, device, variant, *arrays, *settings, *drawn, precision)


def _will_go_backward(v: Any) -> bool:
    torch: Any = loaded_torch()
    return bool(torch and torch.is_grad_enabled() and isinstance(v, torch.Tensor) and v.ndim > 0 and v.size(-1) > 0)


def _dropout(name: str, chance: Any, q: Any) -> tuple[Any, Any]:
    """Return the chance and a seed. A tensor's is drawn on its device, so a graph draws again at each replay."""
    if isinstance(chance, bool) or not isinstance(chance, numbers.Real):
        raise TypeError(f"{name}: dropout is {chance!r}, but must be a number")
    if not 0 <= float(chance) <= 1:
        raise ValueError(f"{name}: dropout is {chance}, but must be from 0 to 1")
    if chance == 0:
        return None, None
    torch: Any = loaded_torch()
    if torch and isinstance(q, torch.Tensor):
        return float(chance), torch.randint(2**62, (1,), device=q.device)
    return float(chance), [int(np.random.randint(2**62, dtype=np.int64))]  # the one that users seed


def _settings(
    name: str, causal: Any, window: Any, scale: Any, softcap: Any, sinks: Any, return_lse: Any
) -> tuple[Any, ...]:
    if window is True:
        raise TypeError(f"{name}: window is True, but must be an integer or None")
    alignment = None if causal is False else "bottom_right" if causal is True else _alignment(name, causal)
    # A plan is made without the values of numbers, so Go cannot check this one.
    if softcap is not None and isinstance(softcap, numbers.Real) and not 1e-30 <= float(softcap) <= 1e30:
        raise ValueError(f"{name}: softcap is {softcap}, but must be positive, from 1e-30 to 1e30, or None")
    with_lse = None if return_lse is False else flag(name, "return_lse", return_lse)
    return alignment, window, scale, softcap, sinks, with_lse


def _alignment(name: str, causal: Any) -> str | None:
    if isinstance(causal, str):
        return causal
    if isinstance(causal, (bool, np.bool_)) or type(causal).__name__ == "SymBool":
        return "bottom_right" if causal else None
    raise TypeError(f'{name}: causal is {causal!r}, but must be False, True, "bottom_right" or "top_left"')
