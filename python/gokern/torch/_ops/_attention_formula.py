"""Attention in torch's operations, for autograd to differentiate. It stores the scores."""

import math
from typing import Any

import torch
from torch import Tensor

_WORD = 2**32 - 1


def dense(q: Tensor, k: Tensor, v: Tensor, mask: Any, lengths: Any, *settings: Any) -> tuple[Tensor, Tensor]:
    """Take Go's arguments but `return_lse`, and return both results."""
    valid = k.size(2) if lengths is None else lengths.long().clamp(0, k.size(2)).view(-1, 1, 1, 1)
    query, key = torch.arange(q.size(2), device=q.device).view(1, 1, -1, 1), torch.arange(k.size(2), device=q.device)
    return _attend(q, k, v, mask, query, q.size(2), key, valid, *settings)


def packed(q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor, k_offsets: Any, *settings: Any) -> tuple[Tensor, Tensor]:
    """The same. The batch becomes one sequence, in which a query sees no key of another's."""
    starts, key_starts = (x.long().contiguous() for x in (q_offsets, q_offsets if k_offsets is None else k_offsets))
    token = torch.arange(q.size(0), device=q.device).view(1, 1, -1, 1)
    after = torch.searchsorted(starts, token, right=True)
    own, following = (after - 1).clamp(min=0), after.clamp(max=starts.size(0) - 1)  # equal, outside the sequences
    key, valid = torch.arange(k.size(0), device=q.device) - key_starts[own], key_starts[following] - key_starts[own]
    places = token - starts[own], starts[following] - starts[own], key, valid
    out, lse = _attend(*(x.transpose(0, 1)[None] for x in (q, k, v)), None, *places, *settings)
    return out[0].transpose(0, 1), lse[0]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, query: Tensor, queries: Any, key: Tensor, valid: Any, *settings: Any
) -> tuple[Tensor, Tensor]:
    """`query` and `key` are places in a sequence that has so many queries and valid keys."""
    causal, window, scale, softcap, sinks, dropout, seed = settings
    visible, origin = ((key >= 0) & (key < valid)).expand_as(query + key + valid), torch.zeros_like(query)
    if causal is not None:
        diagonal = valid - queries if causal == "bottom_right" else 0
        visible = visible & (key <= query + diagonal)
        if window is not None:
            reach = torch.sym_min(window, k.size(2) + q.size(2))  # type: ignore[no-untyped-call]
            visible, origin = visible & (key > query + diagonal - reach), (origin + diagonal + 1 - reach).clamp(min=0)
    unused = ~visible.any(2).unsqueeze(3)
    k, v, wide = k.masked_fill(unused, 0), v.masked_fill(unused, 0), torch.promote_types(q.dtype, torch.float32)

    # Heads that share a KV head become rows of one product. Inductor's CPU code for the gradient of a repeated and
    # transposed k writes out of bounds (torch 2.11).
    def product(rows: Tensor, shared: Tensor) -> Tensor:
        grouped = rows.reshape(*k.shape[:2], q.size(1) // max(k.size(1), 1) * q.size(2), rows.size(3))
        return (grouped.to(wide) @ shared.to(wide)).reshape(*q.shape[:3], shared.size(3))

    scores: Tensor = product(q, k.mT) * (max(int(q.size(3)), 1) ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    if mask is not None:
        scores, visible = (scores, visible & mask) if mask.dtype == torch.bool else (scores + mask, visible)
    scores = scores.masked_fill(~visible, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(wide).view(-1, 1, 1).expand(*q.shape[:3], 1)], 3)
    blind = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    weights = scores.softmax(-1) if sinks is None else scores.softmax(-1)[..., :-1]
    if dropout is not None:
        weights = weights * kept(q, key - origin, dropout, seed) * (1 / (1 - dropout) if dropout < 1 else 0)
    out = product(weights, v).masked_fill(blind, 0).to(q.dtype)
    top = scores.detach().logsumexp(-1).nan_to_num(0, 0, 0)  # without which huge scores would get a wrong gradient
    return out, (top + (scores - top[..., None]).logsumexp(-1)).masked_fill(blind[..., 0], -math.inf).float()


def kept(q: Tensor, key: Tensor, dropout: float, seed: Tensor) -> Tensor:
    """Return which probabilities dropout keeps, as kernels/attention/dropout.cuh defines it."""
    batch, head, query = (torch.arange(q.size(i), device=q.device).view(-1, *[1] * (3 - i)) for i in range(3))
    c = [(key // 16 * 4 + key % 8 // 2) & _WORD, query // 16 * 4 + query % 8 // 2, head, batch]
    for i in range(7):
        a, b = c[0] * 0xD2511F53, c[2] * 0xCD9E8D57
        words = (b >> 32) ^ c[1] ^ (seed + i * 0x9E3779B9), b, (a >> 32) ^ c[3] ^ ((seed >> 32) + i * 0xBB67AE85), a
        c = [word & _WORD for word in words]
    limit = (torch.full((), dropout, dtype=torch.float32, device=q.device) * 2**24).long()
    odd = query % 2 == 1
    word = torch.where(query % 16 >= 8, torch.where(odd, c[3], c[2]), torch.where(odd, c[1], c[0]))
    byte = (word >> (key % 2 * 8 + key % 16 // 8 * 16)) & 255
    return byte >= (limit + ((c[0] ^ c[1] ^ c[2] ^ c[3]) >> 16)) >> 16
