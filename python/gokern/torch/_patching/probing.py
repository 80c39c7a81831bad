"""Finds out what one of transformers' attention functions computes, by calling it on small random inputs."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..._ops.attention import attention

_HEADS, _QUERIES, _KEYS, _DIM = 4, 5, 7, 8
_SCALE, _SOFTCAP = 0.9, 1.5

# Keywords that only FlashAttention or the rest of the model reads. A function that uses one fails the probe.
UNREAD = frozenset(
    {"position_ids", "cache_position", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
)


class _Module:
    """Stands for the attention module. A function that reads anything else of it may depend on what we cannot vary."""

    training = False
    head_dim = _DIM

    def __init__(self, groups: int, sinks: torch.Tensor, is_causal: bool) -> None:
        self.num_key_value_groups, self.sinks, self.is_causal = groups, sinks, is_causal

    def __getattr__(self, name: str) -> Any:
        raise LookupError(name)  # which neither `hasattr` nor a default hides


def probe(function: Callable[..., Any], is_eager: bool) -> tuple[bool | None, bool, bool] | None:
    """Return whether a function honours `softcap`, adds `module.sinks` and shares KV heads, or None if it is not ours.

    The first is None if it neither honours nor ignores that keyword. An eager function must ignore `is_causal`.
    """
    agrees = functools.partial(_agrees, function, is_eager)
    with contextlib.ExitStack() as plain:
        for context in _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
            plain.enter_context(context)
        plain.enter_context(torch.autocast("cpu", enabled=False))
        plain.enter_context(torch.random.fork_rng(devices=[]))
        for sinks in False, True:
            if agrees(None, sinks, 1):
                caps = next((caps for caps in (False, True) if agrees(caps, sinks, 1)), None)
                return caps, sinks, agrees(caps, sinks, 2)
    return None


def _agrees(function: Callable[..., Any], is_causal: bool, caps: bool | None, has_sinks: bool, groups: int) -> bool:
    dice = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=dice, dtype=torch.float64, device="cpu")

    q, (k, v), sinks = draw(2, _HEADS, _QUERIES, _DIM), draw(2, 2, _HEADS // groups, _KEYS, _DIM), draw(_HEADS)
    q[0] *= 30  # scores large enough to show a clamp
    hiding = draw(2, 1, _QUERIES, _KEYS)
    hiding[..., 1:].masked_fill_(hiding[..., 1:] < 0, torch.finfo(torch.float32).min)
    extras = {"sliding_window": 2, "s_aux": sinks, "is_causal": is_causal} | dict.fromkeys(UNREAD, object())
    extras |= {} if caps is None else {"softcap": _SOFTCAP}
    for mask, options in (None, {}), (None, extras), (hiding, extras):
        try:
            module = _Module(groups, sinks, is_causal)
            theirs = function(module, q.clone(), k.clone(), v.clone(), mask, scaling=_SCALE, dropout=0.0, **options)[0]
        except Exception:  # whatever it wants, it is not what we would give it
            return False
        known: dict[str, Any] = {
            "softcap": options.get("softcap") if caps else None,
            "sinks": sinks if has_sinks else None,
        }
        ours = attention(q, k, v, scale=_SCALE, mask=mask, **known).transpose(1, 2)
        if not isinstance(theirs, torch.Tensor) or (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
            return False
        if not torch.allclose(theirs, ours, rtol=0, atol=2e-4):
            return False
    return True
