"""Attention's formula, and the bound on a result's error.

An element may be off by one unit in the last place, plus the larger of two bounds. The first is twice the largest error
that torch's attention makes in its row, in the same type. The errors of a row rise and fall together, so torch's may
all be small by luck. The second is therefore stated, for probabilities p, values v and result o:

    ROUNDINGS · eps · Σ p · (|v| + |o|) · (1 + Σ|scale · q · k| + |mask| / ROUNDINGS)

with the eps of the type computed in. Where a GPU rounds p to 16 bits it adds 1.5 · √Σ(p · v)² of that type's eps,
which is about seven standard deviations.

A sink counts as a key whose score is exact and whose value is zero. torch has neither that nor a softcap, so with
those only the stated bound applies. So it does where torch would have to round `k` and `v`, as those of an FP8 cache.

In an exact sample every weight is 0 or 1. Then neither torch nor the size of the scores counts.
"""

import contextlib
import importlib
import math
from typing import Any, NamedTuple

import numpy as np

from ..._record.formula import ROUNDINGS, Formula
from ..._record.rounding import Expected, convert, eps, joined, ulp
from ..._record.values import HALVES
from ..rows import numpy_softmax

_ABSORBING = 1e30  # a mask this large swallows its score in float64 too, and so adds no error


def visible(q: Any, k: Any, *, causal: bool | str = False, kv_lengths: Any = None, window: int | None = None) -> Any:
    """Return which keys each query sees, the mask aside, as a tensor of (batch, 1, queries, keys)."""
    torch, (batch, _, queries, _), keys = importlib.import_module("torch"), q.shape, k.size(2)
    seen = torch.zeros(batch, 1, queries, keys, dtype=torch.bool, device=q.device)
    lengths = [keys] * batch if kv_lengths is None else torch.as_tensor(kv_lengths).clamp(0, keys).tolist()
    for valid in set(lengths):
        own = torch.ones(queries, valid, dtype=torch.bool, device=q.device)
        if causal:
            diagonal = 0 if causal == "top_left" else valid - queries
            own = own.tril(diagonal)
            own = own if window is None else own.triu(max(diagonal - window + 1, -queries))
        seen[[i for i, length in enumerate(lengths) if length == valid], 0, :, :valid] = own
    return seen


class _Softmax(NamedTuple):
    """The probabilities, and what they came from, with a key and a value for each head."""

    p: Any
    k: Any
    v: Any
    addend: Any  # to the scores: the mask, and -inf for what a query does not see
    scale: float
    lse: Any


def _softmax(
    torch: Any,
    q: Any,
    k: Any,
    v: Any,
    scale: float | None = None,
    mask: Any = None,
    softcap: float | None = None,
    sinks: Any = None,
    precision: str = "exact",
    **visibility: Any,
) -> _Softmax:
    scale, seen = max(q.size(3), 1) ** -0.5 if scale is None else scale, visible(q, k, **visibility)
    unused = ~seen.any(2).unsqueeze(3)
    k, v = (x.masked_fill(unused, 0).repeat_interleave(q.size(1) // max(x.size(1), 1), 1) for x in (k, v))
    addend = q.new_zeros(seen.shape)
    if mask is not None:
        addend = addend + (torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask)
    addend = addend.masked_fill(~seen, -math.inf)
    scores, blind = q @ k.mT * scale, addend.isneginf().all(3, keepdim=True)
    scores = addend + (scores if softcap is None else softcap * torch.tanh(scores / softcap))
    if sinks is not None:
        column = sinks.to(scores.dtype)[:, None, None].expand(*q.shape[:3], 1)
        scores, blind = torch.cat([scores, column], 3), blind & column.isneginf()
    scores = scores.masked_fill(blind, 0)
    p = scores.softmax(3).masked_fill(blind, 0)[..., : k.size(2)]
    top = scores.detach().logsumexp(3)  # without which a row of huge scores would get a wrong gradient
    lse = top + (scores - top[..., None]).logsumexp(3) if scores.size(3) else scores.logsumexp(3)
    return _Softmax(p, k, v, addend, scale, lse.masked_fill(blind[..., 0], -math.inf))


def torch_attention(
    torch: Any, q: Any, k: Any, v: Any, out: Any = None, return_lse: bool = False, **options: Any
) -> Any:
    """Spelled out, since torch's fused kernels have no second derivative. Those are its peers."""
    found = _softmax(torch, q, k, v, **options)
    return (found.p @ found.v, found.lse.float()) if return_lse else found.p @ found.v


def numpy_attention(np: Any, q: Any, k: Any, v: Any, causal: bool = False) -> Any:
    (batch, heads, queries, dim), (_, kv_heads, keys, _) = q.shape, k.shape
    scores = q.reshape(batch, kv_heads, -1, dim) * dim**-0.5 @ k.swapaxes(2, 3)
    if causal:
        np.copyto(scores.reshape(-1, queries, keys), -np.inf, where=~np.tri(queries, keys, keys - queries, bool))
    return (numpy_softmax(np, scores) @ v).reshape(batch, heads, queries, -1)


def sdpa(torch: Any, *operands: Any, backend: Any = None, out: Any = None, **options: Any) -> Any:
    with contextlib.nullcontext() if backend is None else torch.nn.attention.sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(*operands, **options)


def sdpa_backend(name: str) -> Any:
    return getattr(importlib.import_module("torch.nn.attention").SDPBackend, name)


def _torchs(torch: Any, q: Any, found: _Softmax, dtype: Any) -> Any:
    """Its fused kernels take only a positive scale, and a mask of q's type. cuDNN's compiles for each new shape."""
    _, k, v, addend, scale, _ = found
    narrow = addend.to(dtype)
    fused = scale > 0 and torch.equal(narrow.double(), addend)
    mask = None if not addend.any() else narrow if fused else addend.to(torch.promote_types(dtype, torch.float32))
    backends = [*map(sdpa_backend, ["FLASH_ATTENTION", "EFFICIENT_ATTENTION"] * fused + ["MATH"])]
    return sdpa(torch, q.to(dtype), k.to(dtype), v.to(dtype), mask, scale=scale, backend=backends)


def reference(
    formula: Formula,
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    kv_lengths: Any = None,
    sinks: Any = None,
    return_lse: bool = False,
    **options: Any,
) -> Expected:
    """It works on the peer's device, since the scores of a test are many."""
    torch, name, alike = importlib.import_module("torch"), q.dtype.name, q.dtype == k.dtype

    def tensor(x: Any, dtype: Any = np.float64) -> Any:
        return None if x is None else torch.from_numpy(np.array(x, dtype, order="C")).to(formula.peer)

    q, mask = tensor(q), tensor(mask, bool if np.asarray(mask).dtype == bool else np.float64)
    options |= {"mask": mask, "kv_lengths": tensor(kv_lengths, np.int64), "sinks": tensor(sinks)}
    p, k, v, addend, scale, lse = found = _softmax(torch, q, tensor(k), tensor(v), **options)
    result, dtype, weight = p @ v, getattr(torch, name), 1
    if formula.exact or not p.numel() or not v.numel():
        bound = ROUNDINGS * eps(name) * (p @ v.abs())
    else:
        sizes = q.abs() @ k.abs().mT * abs(scale) + addend.abs() / ROUNDINGS
        terms = p * (1 + sizes.masked_fill(addend.abs() > _ABSORBING, 0))
        weight = terms.sum(3)
        if sinks is not None:
            weight = weight + (1 - p.sum(3)) * (1 + options["sinks"].abs().nan_to_num(0, 0)[:, None])
        bound = ROUNDINGS * eps(name) * (terms @ v.abs() + weight[..., None] * result.abs())
        if formula.on_gpu and name in HALVES:
            info = torch.finfo(dtype)
            weights = torch.maximum(p, info.tiny * p.amax(3, keepdim=True))  # subnormal ones are rounded coarsely
            bound += 1.5 * info.eps * (weights.square() @ v.square()).sqrt()
        if alike and sinks is None and options.get("softcap") is None:
            errors = (_torchs(torch, q, found, dtype).double() - result).abs().nan_to_num(0, 0)
            bound = torch.maximum(bound, 2 * errors.amax(3, keepdim=True))
    wide, blind = result.cpu().numpy(), addend.isneginf().all(3, keepdim=True).cpu().numpy()
    out = Expected(convert(wide, name), wide, np.where(blind, 0, ulp(wide, name) + bound.cpu().numpy()))
    if not return_lse:
        return out
    # It is a maximum plus the logarithm of a sum, and those may cancel.
    wide, sizes = lse.cpu().numpy(), (weight + lse.abs() + math.log(1 + k.size(2))).cpu().numpy()
    return joined(out, Expected(convert(wide, "float32"), wide, ROUNDINGS * eps("float32") * sizes))
