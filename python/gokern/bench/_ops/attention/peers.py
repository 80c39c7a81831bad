"""torch's fused attention as a contender, and the tolerance of a race."""

import dataclasses
import functools
import importlib
import math
from typing import Any

from ..._arrays import arrays_in, type_of
from ..._contender import Arguments, Contender
from ..._differences import Tolerance
from ..._optional import if_it_runs
from .formulas import sdpa, sdpa_backend, torch_attention, visible

#: For values of size one. In 16 bits it is two units in the last place, since kernels round the probabilities.
TOLERANCES = {"bfloat16": 1.6e-2, "float16": 2e-3, "float32": 5e-5, "float64": 1e-12}

#: torch's fastest back ends, by their names here and in `SDPBackend`.
_BACKENDS = {"cuDNN": "CUDNN_ATTENTION", "flash": "FLASH_ATTENTION"}


class _Translated(Contender):
    """Takes gokern's arguments, and makes torch's of them ahead of the timing, as a model does once for all layers."""

    def bind(self, shared: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, keywords = super().bind(shared)
        return _translate(*args, **keywords)


def _translate(
    q: Any,
    k: Any,
    v: Any,
    causal: bool | str = False,
    mask: Any = None,
    kv_lengths: Any = None,
    window: int | None = None,
    softcap: None = None,
    sinks: None = None,
    return_lse: bool = False,
    precision: str = "exact",
    **options: Any,
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    torch, queries, keys = importlib.import_module("torch"), q.size(2), k.size(2)
    mask, lengths = (None if x is None else torch.as_tensor(x, device=q.device) for x in (mask, kv_lengths))
    alignment = causal if isinstance(causal, str) else "bottom_right" if causal else None
    if alignment == "bottom_right" and queries == 1 and window is None:
        alignment = None
    options["enable_gqa"] = q.size(1) != k.size(1)
    if lengths is None and window is None and mask is None and (alignment != "bottom_right" or queries == keys):
        options["is_causal"] = alignment is not None
    elif lengths is not None or alignment is not None:
        seen = visible(q[:1] if lengths is None else q, k, causal=alignment or False, kv_lengths=lengths, window=window)
        if lengths is not None:
            k, v = (x.masked_fill(~seen.any(2).unsqueeze(3), 0) for x in (k, v))  # which may hold NaN
            seen = seen if alignment else seen[:, :, :1]
        mask = seen if mask is None else torch.where(seen, mask, False if mask.dtype == torch.bool else -math.inf)
    if mask is not None:
        if mask.dtype == torch.bool:  # torch would convert it at each call
            mask = torch.where(mask, 0, -math.inf)
        options["attn_mask"] = mask.to(q.dtype)[(None,) * (4 - mask.dim())]
    return (q, k, v), options


def fused(peer: Contender) -> Contender:
    if peer.name != "torch":
        return peer
    return _Translated(peer.name, functools.partial(sdpa, importlib.import_module("torch")), convert=peer.convert)


def fastest_backends(default: Contender, shared: Arguments) -> list[Contender]:
    """Return torch's fastest back ends, each forced. Where none serves the call, torch chooses."""
    if any(shared.keywords.get(name) is not None for name in ("softcap", "sinks")) or shared.keywords.get("return_lse"):
        spelled_out = functools.partial(torch_attention, importlib.import_module("torch"))
        return [Contender(default.name, spelled_out, convert=default.convert)]
    (q, *_), options = default.bind(shared)
    if not q.is_cuda or q.element_size() != 2 or "attn_mask" in options:
        return [default]

    def forced(name: str) -> Contender:
        return dataclasses.replace(default, name=name, keywords={"backend": sdpa_backend(_BACKENDS[name])})

    running = [if_it_runs(functools.partial(forced, name), name, shared) for name in _BACKENDS]
    return [contender for found in running for contender in found] or [default]


def tolerance(_: Contender, shared: Arguments) -> Tolerance:
    """Results are means of values, and their terms are larger than they."""
    return Tolerance(noise=4 * TOLERANCES[type_of(arrays_in(shared.args)[0])])
