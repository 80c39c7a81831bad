"""Whether gokern's attention suits a call, and the call itself."""

from typing import Any

import torch
from torch import Tensor

from ..._arrays._frameworks import autocast
from ..._ops.attention import attention, attention_varlen
from .lazy import Lazy, description_if_unchanged, values_of
from .masks import Visible
from .records import FLOATS, PLAIN, has_tensor_cores
from .training import needs_gradient, product_type

_LARGEST_HEAD = 256  # on tensor cores


def _is_plain(x: Any) -> bool:
    return type(x) in PLAIN and not x.is_nested


def as_multiplied(*tensors: Any) -> Any:
    """Return q, k and v in autocast's type, to which any attention casts them. Float32 angles leave q and k wider."""
    if not autocast.may_be_on() or not all([_is_plain(x) and x.dtype in FLOATS for x in tensors]):
        return tensors
    return [x if x.dtype == product_type(x) else x.to(product_type(x)) for x in tensors]


def suits(q: Any, k: Any, v: Any, force: bool) -> bool:
    """Return whether the kernels take these operands and, unless forced, are faster than torch's."""
    if not (_is_plain(q) and _is_plain(k) and _is_plain(v) and q.ndim == k.ndim == v.ndim == 4):
        return False
    (batch, heads, _, dim), shape, dtype = q.shape, k.shape, q.dtype
    if force:
        if dtype not in FLOATS or not (q.is_cuda or q.is_cpu):
            return False
    elif not has_tensor_cores(q) or dim % 8 or max(dim, v.size(3)) > _LARGEST_HEAD:
        return False
    kind = "cuda" if q.is_cuda else "cpu"
    return (
        dtype == k.dtype == v.dtype
        and (not torch.is_autocast_enabled(kind) or torch.get_autocast_dtype(kind) == dtype)
        and shape[:3] == v.shape[:3]
        and (shape[0], shape[3]) == (batch, dim)
        and shape[1] > 0
        and heads % shape[1] == 0
    )


def visible_under(mask: Any, q: Tensor, k: Tensor, v: Tensor, force: bool, dropout: Any = 0.0) -> Visible | None:
    """Return a mask as the kernels take it, or None if they do not.

    A checkpoint must be recomputed alike, whoever has used the mask since. With dropout, so must a reentrant one, whose
    first pass needs no gradient.
    """
    scores = *q.shape[:3], k.size(2)
    if isinstance(mask, Lazy) and not torch.compiler.is_compiling():
        visible = description_if_unchanged(mask) if dropout or needs_gradient(q, k, v) else mask.description
        fits = visible is not None and mask.shape == (scores[0], 1, *scores[2:]) and mask.device == q.device
        if fits and (visible.mask is None or visible.mask.dtype in (torch.bool, q.dtype)):
            return visible  # type: ignore[no-any-return]
    mask = values_of(mask)
    if not _is_plain(mask) or not 2 <= mask.ndim <= 4 or mask.device != q.device:
        return None
    if mask.dtype not in (torch.bool, q.dtype):
        return None
    if not force and (needs_gradient(mask) or (dropout and mask.dtype != torch.bool)):  # torch is faster at a bias
        return None
    fits = all([size == 1 or size == full for size, full in zip(mask.shape, scores[-mask.ndim :], strict=True)])
    return Visible(mask=mask) if fits else None


def by_token(
    q: Tensor, k: Tensor, v: Tensor, visible: Visible, scale: Any, softcap: Any, sinks: Any, dropout: Any
) -> Any:
    """Return attention as a contiguous `(batch, length, heads, dim)`."""
    causal, window, lengths, mask, offsets = visible
    options = {"causal": causal, "window": window, "scale": scale, "softcap": softcap, "sinks": sinks}
    options["dropout"] = dropout or 0.0
    batch, heads, queries, _ = q.shape
    if offsets is not None:
        q, k, v = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
        return attention_varlen(q, k, v, offsets, **options).contiguous().unflatten(0, (batch, queries))
    if (
        torch.compiler.is_compiling()
        or q.stride(1) < q.stride(2)
        or queries == 1
        or needs_gradient(q, k, v, mask, sinks)
    ):
        return attention(q, k, v, mask=mask, kv_lengths=lengths, **options).transpose(1, 2).contiguous()
    out = q.new_empty(batch, queries, heads, v.size(3))  # the result would otherwise lie as q does
    attention(q, k, v, mask=mask, kv_lengths=lengths, out=out.transpose(1, 2), **options)
    return out
