"""Masks that say which keys a query sees, in the terms that the kernels take.

transformers' own makers still decide everything: they are only shown a configuration that names `_describe` as the
function that fills the mask in. What that returns becomes their dense mask for anyone who uses it as a tensor.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .lazy import Lazy
from .records import has_tensor_cores

NAME = "gokern"  # in transformers' interfaces
MAKERS = "create_causal_mask", "create_sliding_window_causal_mask", "create_bidirectional_mask"
_DESCRIBED = "gokern|described"


class Visible(NamedTuple):
    """The keywords of `attention`, or with `offsets` of `attention_varlen` over the flattened batch."""

    causal: str | bool = False
    window: int | None = None
    kv_lengths: Tensor | None = None
    mask: Tensor | None = None
    offsets: Tensor | None = None


@functools.cache
def _theirs() -> Any:
    masking = importlib.import_module("transformers.masking_utils")
    masking.AttentionMaskInterface.register(_DESCRIBED, _describe_for)
    return masking


class _Shown:
    """A configuration as a mask maker is shown it."""

    _attn_implementation = _DESCRIBED

    def __init__(self, real: Any) -> None:
        self.real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


def make(original: Callable[..., Any], force: bool, config: Any, *args: Any, **options: Any) -> Any:
    """Stand in for one of `MAKERS`. A compiler gets the dense mask, as does attention that stays with torch."""
    embeds = args[0] if args else options.get("inputs_embeds")
    if not torch.compiler.is_compiling() and type(embeds) is Tensor and (force or has_tensor_cores(embeds)):
        masking = _theirs()
        filler = masking.ALL_MASK_ATTENTION_FUNCTIONS.get(config._attn_implementation)
        if filler is masking.sdpa_mask or filler is masking.eager_mask:
            config = _Shown(config)
    return original(config=config, **options) if not args else original(config, *args, **options)


def _describe_for(*, config: _Shown, **options: Any) -> Any:
    filler = _theirs().ALL_MASK_ATTENTION_FUNCTIONS[config.real._attn_implementation]
    return _describe(filler, options | {"config": config.real})


def fill(sdpa_mask: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """The entry `NAME` in transformers' mask interface."""
    cache = options.get("q_length") == 1 and options.get("allow_is_causal_skip") is False
    if args or cache or torch.compiler.is_compiling():  # a step on a static cache may be on its way to a compiler
        return sdpa_mask(*args, **options)
    return _describe(sdpa_mask, options)


def _describe(filler: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Return what `filler` would: None, or a mask, which is lazy if the kernels can do without it."""
    masking = _theirs()
    pattern = None if options.get("use_vmap") else _pattern(options.get("mask_function"))
    padding = options.get("attention_mask")
    if pattern is None or not (padding is None or (type(padding) is Tensor and padding.ndim == 2)):
        return filler(**options)
    additive = filler is masking.eager_mask
    # A static cache moves its offset in place, and the caller may reuse its padding.
    options = {name: value.clone() if isinstance(value, Tensor) else value for name, value in options.items()}
    skips = {"allow_is_causal_skip": False} if additive else {}
    keys = masking.sdpa_mask(**options | skips | {"mask_function": _everything})
    if keys is None:
        return None
    visible = _visible(pattern, None if padding is None else keys[:, :, :1], keys, options | skips)
    if visible is None:
        return filler(**options)
    lengths = visible.kv_lengths
    if additive and padding is not None and not visible.causal and (lengths is None or not lengths.all()):
        # "eager" gives a query that sees no key a mean of the values. In cross-attention, that query is a real token.
        lowest = torch.full((), torch.finfo(options["dtype"]).min, dtype=options["dtype"], device=keys.device)
        visible = Visible(mask=torch.where(keys[:, :, :1], 0, lowest))
    # Whether to leave the mask out is settled, and asking again would wait for the GPU.
    dense = functools.partial(filler, **options | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
    return Lazy(dense, keys.shape, options["dtype"] if additive else torch.bool, keys.device, visible)


def _everything(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return head == 0


def _pattern(function: Any) -> dict[str, Any] | None:
    """Return the conditions that one of transformers' mask functions joins, if all are known."""
    masking = _theirs()
    if function is masking.causal_mask_function:
        return {"causal": True}
    if function is masking.bidirectional_mask_function:
        return {}
    if not inspect.isfunction(function) or function.__globals__ is not vars(masking):
        return None
    held = [cell.cell_contents for cell in function.__closure__ or ()]
    maker = function.__qualname__.partition(".")[0]
    if maker == "remap_positions_for_packed_sequence" and len(held) == 2:  # the same, within each sequence
        inner = _pattern(held[0])
        return None if inner is None else inner | {"by position": True}
    if len(held) != 1:
        return None
    if maker == "sliding_window_overlay" and type(held[0]) is int and held[0] > 0:
        return {"window": held[0]}
    if maker == "packed_sequence_mask_function":
        return {"sequences": held[0]}
    if maker != "and_masks":
        return None
    joined: dict[str, Any] = {}
    for part in map(_pattern, held[0]):
        if part is None or part.keys() & joined.keys():
            return None
        joined |= part
    return joined


def _visible(pattern: dict[str, Any], padding: Tensor | None, like: Tensor, options: dict[str, Any]) -> Visible | None:
    batch, _, queries, keys = like.shape
    shift = options.get("q_offset", 0) - options.get("kv_offset", 0)  # query i lies at key i + shift
    window, fixed = pattern.get("window"), isinstance(shift, int)
    may_wait = not (like.is_cuda and torch.cuda.is_current_stream_capturing())
    causal = "causal" in pattern and "top_left"
    if "q_offset" not in options or not like.numel() or (window and not causal):
        return None

    if "sequences" in pattern:  # transformers has just waited, to learn that there are several
        numbers = pattern["sequences"]
        if not (may_wait and fixed and shift == 0 and padding is None and numbers.shape == (batch, keys)):
            return None
        starts = numbers.diff(prepend=numbers[:, :1] - 1).flatten().ne(0)
        offsets = torch.cat([starts, starts.new_ones(1)]).nonzero().flatten()
        return Visible(causal, window, offsets=offsets.to(like.device)) if queries == keys else None

    if "by position" in pattern:
        return None
    if not causal or (fixed and shift == 0):
        if padding is not None and may_wait and _has_waited(bool(causal), window, keys, options):
            lengths = padding.sum(3).flatten()
            if torch.equal(padding, torch.arange(keys, device=like.device) < lengths.view(-1, 1, 1, 1)):
                return Visible(causal, window, lengths)
        return Visible(causal, window, None, padding)
    if not fixed:
        return Visible(True, window, (shift + queries).expand(batch), padding) if shift.numel() == 1 else None
    if shift + queries == keys:
        return Visible(True, window, None, padding)
    if 0 < shift + queries < keys:
        return Visible(True, window, torch.full((batch,), shift + queries, device=like.device), padding)
    return None


def _has_waited(causal: bool, window: int | None, keys: int, options: dict[str, Any]) -> bool:
    """Return whether transformers has just read the padding, so that the GPU has nothing left to wait for."""
    if causal:
        return bool(options.get("allow_is_causal_skip")) and (window is None or keys < window)
    return bool(options.get("allow_is_bidirectional_skip"))
