"""Attention over the cache of transformers' continuous batching, which `generate_batch` uses."""

from typing import Any

import torch
from torch import Tensor

from ..._ops.attention import attention_varlen, paged_attention
from ..._ops.indexing import write_cache

# What a batch brings, besides the keywords of any call.
KEYWORDS = frozenset(
    {"cache", "read_index", "write_index", "max_seqlen_q", "max_seqlen_k", "logits_indices", "logits_processor_args"}
)
_READ = "layer_index_to_group_indices", "key_cache", "value_cache", "sliding_windows", "block_size"


def is_known(batch: dict[str, Any]) -> bool:
    """Return whether a call's keywords hold a cache and its indices as `attend` reads them."""
    cache = batch.get("cache")
    given = [batch.get(name) is not None for name in ("read_index", "write_index", "cu_seq_lens_q", "cu_seq_lens_k")]
    return all(given) and all([hasattr(cache, name) for name in _READ])


def is_gathered(module: Any, batch: dict[str, Any]) -> bool:
    """Return whether a call has its keys already, as after transformers 5.17, and says which window it has."""
    if "cache" in batch or "write_index" not in batch or not isinstance(batch.get("cu_seq_lens_k"), Tensor):
        return False
    says = "sliding_window" in batch or hasattr(module, "sliding_window")
    return says or not getattr(getattr(module, "config", None), "sliding_window", None)


def attend_gathered(
    module: Any, query: Tensor, key: Tensor, value: Tensor, batch: dict[str, Any], **options: Any
) -> Any:
    window = batch.get("sliding_window", getattr(module, "sliding_window", None)) or None
    q, k, v = [x[0].transpose(0, 1) for x in (query, key, value)]
    q_offsets, k_offsets = batch["cu_seq_lens_q"], batch["cu_seq_lens_k"]
    return attention_varlen(q, k, v, q_offsets, k_offsets, causal=True, window=window, **options).contiguous()[None]


def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, batch: dict[str, Any], **options: Any) -> Any:
    """Store the new keys and values, and return attention as `(1, tokens, heads, dim)`."""
    cache, q_offsets, k_offsets = batch["cache"], batch["cu_seq_lens_q"], batch["cu_seq_lens_k"]
    layer = module.layer_idx
    group, place = cache.layer_index_to_group_indices[layer]
    window, slots = cache.sliding_windows[layer], batch["read_index"][group]
    if isinstance(k_offsets, dict):
        k_offsets = k_offsets["full_attention" if window == 1 else "sliding_attention"]
    q, k, v = [x[0].transpose(0, 1) for x in (query, key, value)]
    if window != 1:  # its pages are a ring, in which the new keys overwrite ones that the first queries still see
        k, v = cache.update(key, value, layer, batch["read_index"], batch["write_index"])
        return attention_varlen(q, k, v, q_offsets, k_offsets, causal=True, window=window, **options).contiguous()[None]

    size = cache.block_size
    k_cache, v_cache = [each[place].unflatten(0, (-1, size)) for each in (cache.key_cache, cache.value_cache)]
    write_cache(k_cache, v_cache, k, v, batch["write_index"][group])
    if slots.numel() == 0:  # no sequence has a past
        return attention_varlen(q, k, v, q_offsets, causal=True, **options).contiguous()[None]
    # `slots` lists each sequence's keys in turn. Shapes alone give the table's width, as a captured graph needs.
    firsts = k_offsets[:-1, None] + torch.arange(0, slots.numel(), size, device=slots.device)
    table = slots[firsts.clamp_max(slots.numel() - 1)] // size
    mixed = paged_attention(q, k_cache, v_cache, table, k_offsets.diff(), cu_seqlens_q=q_offsets, **options)
    return mixed.contiguous()[None]
