"""The peers of packed and paged attention. Each has its indices read, and its keys gathered, ahead of the timing."""

import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import gokern as gk

from ._arrays import as_torch
from ._contender import Arguments, Contender
from ._optional import if_it_runs
from ._record.ragged import Splitter, offsets, split_paged

_WORKSPACE_BYTES = 128 << 20  # as FlashInfer asks for


@dataclasses.dataclass(frozen=True)
class _Prepared(Contender):
    """Its `fn` takes the arrays that `prepare` makes of gokern's."""

    prepare: Callable[..., tuple[Any, ...]] = dataclasses.field(kw_only=True)

    def bind(self, shared: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, keywords = super().bind(shared)
        keywords.pop("causal", None)
        return self.prepare(*args, **keywords), {}


@dataclasses.dataclass(frozen=True)
class _Batch:
    """What all copies of a call's arguments have in common."""

    split: Splitter
    args: tuple[Any, ...]
    queries: list[int]
    keys: list[int]
    causal: bool

    def on_device(self, values: Any) -> Any:
        torch = importlib.import_module("torch")
        return torch.as_tensor(values, dtype=torch.int32, device=self.args[0].device)

    def packed(self, q: Any, *args: Any, **indices: Any) -> tuple[Any, ...]:
        """Return q, k and v as (tokens, heads, dim), in one type."""
        if self.split is not split_paged:
            return q, *args[:2]
        torch, (_, _, k, v) = importlib.import_module("torch"), zip(*self.split(q, *args, **indices), strict=True)
        return q, *(torch.cat([x[0].swapaxes(0, 1) for x in each]).to(q.dtype) for each in (k, v))


def _contender(name: str, fn: Callable[..., Any], prepare: Callable[..., tuple[Any, ...]]) -> Contender:
    return _Prepared(name, fn, convert=as_torch, takes_out=False, prepare=prepare)


def _varlen_attn(batch: _Batch) -> Contender:
    function = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    sizes = (
        *(batch.on_device(offsets(each)) for each in (batch.queries, batch.keys)),
        max(batch.queries),
        max(batch.keys),
    )
    window = (-1, 0) if batch.causal else (-1, -1)
    return _contender("varlen_attn", lambda *qkv: function(*qkv, *sizes, window_size=window), batch.packed)


def _dense(batch: _Batch) -> Contender:
    def prepare(*args: Any, **indices: Any) -> tuple[Any, ...]:
        return tuple(x.unflatten(0, (len(batch.keys), -1)).swapaxes(1, 2) for x in batch.packed(*args, **indices))

    def attend(*qkv: Any) -> Any:
        return gk.attention(*qkv, causal=batch.causal).swapaxes(1, 2).flatten(0, 1)

    return _contender("dense gokern (peer)", attend, prepare)


def _flashinfer(batch: _Batch) -> Contender:
    flashinfer, torch = importlib.import_module("flashinfer"), importlib.import_module("torch")
    q, k_cache, _, table, _ = batch.args
    _, page_size, kv_heads, dim = k_cache.shape
    counts = [-(-keys // page_size) for keys in batch.keys]
    pages = torch.cat([row[:count] for row, count in zip(table, counts, strict=True)])
    layout = map(batch.on_device, (offsets(counts), pages, [(keys - 1) % page_size + 1 for keys in batch.keys]))
    sizes, types = (q.size(1), kv_heads, dim, page_size), {"q_data_type": q.dtype, "kv_data_type": k_cache.dtype}
    workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=q.device)
    if set(batch.queries) == {1}:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
        wrapper.plan(*layout, *sizes, **types)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD")
        wrapper.plan(batch.on_device(offsets(batch.queries)), *layout, *sizes, causal=batch.causal, **types)
    return _contender("FlashInfer", lambda q, *caches: wrapper.run(q, caches), lambda *args, **_: args[:3])


def serving_peers(split: Splitter, default: Contender, shared: Arguments) -> list[Contender]:
    """Return those that serve a call. Where none does, torch takes one sequence after another."""
    args, options = default.bind(shared._replace(out=None))
    causal = options.pop("causal", split is split_paged)
    if not args[0].is_cuda or args[0].element_size() != 2 or causal not in (False, True):
        return [default]
    if options.keys() - {"cu_seqlens_q", "cu_seqlens_k"}:
        return [default]
    lengths = [(one.q.size(2), one.k.size(2)) for one in split(*args, **options)]
    batch = _Batch(split, args, [queries for queries, _ in lengths], [keys for _, keys in lengths], causal)
    makers = {"varlen_attn": _varlen_attn}
    if split is split_paged and importlib.util.find_spec("flashinfer"):
        makers["FlashInfer"] = _flashinfer
    if len(set(lengths)) == 1:
        makers["dense attention"] = _dense
    running = [if_it_runs(functools.partial(make, batch), name, shared) for name, make in makers.items()]
    return [contender for found in running for contender in found] or [default]
