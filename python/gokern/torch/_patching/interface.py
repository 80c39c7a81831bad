"""Stand-ins for the functions of transformers' attention interface, and our own entries in it."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime._dynamo import constant
from . import paged
from .attending import as_multiplied, by_token, suits, visible_under
from .lazy import Lazy, values_of
from .masks import Visible
from .probing import UNREAD, probe
from .training import needs_gradient

TORCHS = torch._C._nn.scaled_dot_product_attention

# The keywords that we compute, and those that only FlashAttention or the rest of the model reads. Under "sdpa" and
# "eager", windows and packing are in the mask.
_KNOWN = frozenset(
    {"scaling", "dropout", "is_causal", "softcap", "s_aux", "sliding_window", "use_cache", "return_dict"}
    | UNREAD
    | {"output_hidden_states", "output_router_logits", "num_items_in_batch", "logits_to_keep", "shift_labels"}
)
_KNOWN_IF_PAGED = _KNOWN | paged.KEYWORDS


def _unknown(options: dict[str, Any], known: frozenset[str] = _KNOWN) -> list[str]:
    return [name for name, value in options.items() if name not in known and value is not None and value is not False]


_probe = functools.cache(probe)


@constant
def _form(function: Callable[..., Any], owner: type | None) -> Any:
    """Return what `probe` finds, provided that an eager function was written beside the class of its `owner`."""
    return _cached_form(function, owner)


@functools.cache
def _cached_form(function: Any, owner: type | None) -> Any:
    beside = owner is None or any(kind.__module__ == function.__globals__["__name__"] for kind in owner.__mro__)
    return _probe(function, owner is not None) if beside else None


def takes_scaling(function: Callable[..., Any]) -> bool:
    """Return whether `scaling` is known to do to a function's scores what a factor of the queries does."""
    return _form(function, None) is not None


def _sinks_fit(sinks: Any, q: Tensor) -> bool:
    plain = type(sinks) is nn.Parameter or type(sinks) is Tensor
    return plain and sinks.shape == q.shape[1:2] and sinks.dtype == q.dtype and sinks.device == q.device


def _unmasked(module: nn.Module, query: Tensor, options: dict[str, Any]) -> Visible:
    """Return what "sdpa" makes of no mask: a lone query sees every key, and a prompt is at the start of its cache."""
    causal = options.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    return Visible("top_left") if causal and query.size(2) > 1 else Visible()


def _as_probed(
    form: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, visible: Visible | None, options: dict[str, Any]
) -> Any:
    """Return what a function of that form computes, or None if the probe has not shown what that is."""
    if form is None or visible is None:
        return None
    caps, has_sinks, shares = form
    if caps is None and options.get("softcap") is not None:
        return None
    if q.size(1) != k.size(1) * (getattr(module, "num_key_value_groups", 1) if shares else 1):
        return None
    sinks, given = getattr(module, "sinks", None) if has_sinks else None, options.get("s_aux")
    if has_sinks and not (_sinks_fit(sinks, q) and (given is None or given is sinks)):
        return None
    softcap = options.get("softcap") if caps else None
    return by_token(q, k, v, visible, options.get("scaling"), softcap, sinks, options.get("dropout"))


def sdpa(
    original: Callable[..., Any],
    force: bool,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *rest: Any,
    **options: Any,
) -> Any:
    """Stand in for "sdpa". Context parallelism, among others, replaces the function of torch's that it calls."""
    if "write_index" in options and options.get("softcap") is None:
        return continuous(original, force, module, query, key, value, attention_mask, *rest, **options)
    ours = not rest and nn.functional.scaled_dot_product_attention is TORCHS
    q, k, v = as_multiplied(query, key, value)
    if ours and suits(q, k, v, force) and not _unknown(options):
        if attention_mask is None:
            visible: Visible | None = _unmasked(module, q, options)
        else:
            visible = visible_under(attention_mask, q, k, v, force, options.get("dropout"))
        mixed = _as_probed(_form(original, None), module, q, k, v, visible, options)
        if mixed is not None:
            return mixed, None
    return original(module, q, k, v, values_of(attention_mask), *rest, **options)


def eager(
    original: Callable[..., Any],
    force: bool,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *rest: Any,
    **options: Any,
) -> Any:
    """Stand in for a model's own function. Its weights are still there for a caller who reads them without asking."""

    def theirs() -> Any:
        return original(module, query, key, value, values_of(attention_mask), *rest, **options)

    q, k, v = as_multiplied(query, key, value)
    if rest or not suits(q, k, v, force) or options.get("scaling") is None or _unknown(options):
        return theirs()
    if options.get("dropout") or _wants_weights(module):
        return theirs()
    if attention_mask is None:
        visible: Visible | None = Visible()
    elif isinstance(attention_mask, Tensor) and attention_mask.is_floating_point():
        visible = visible_under(attention_mask, q, k, v, force)
    else:
        return theirs()
    mixed = _as_probed(_form(original, type(module)), module, q, k, v, visible, options)
    if mixed is None:
        return theirs()
    if torch.compiler.is_compiling():
        return mixed, theirs()[1]  # which the compiler drops if nothing reads it
    recording = torch.is_grad_enabled()

    def weights() -> Any:
        with torch.set_grad_enabled(recording):
            return theirs()[1]

    shape = *query.shape[:3], key.size(2)
    return mixed, Lazy(weights, shape, query.dtype, query.device, requires_grad=mixed.requires_grad)


def _wants_weights(module: nn.Module) -> bool:
    """Return whether the configuration, a recorder or a hook asks for the weights. `_unknown` has the keyword."""
    if getattr(getattr(module, "config", None), "output_attentions", False):
        return True
    if torch.compiler.is_compiling() or not module._forward_hooks:
        return False
    capturing = sys.modules.get("transformers.utils.output_capturing")
    collector = getattr(capturing, "_active_collector", None)
    if collector is None or any(
        getattr(hook, "__globals__", None) is not vars(capturing) for hook in module._forward_hooks.values()
    ):
        return True
    return any("attention" in name for name in collector.get() or ())


def continuous(
    original: Callable[..., Any],
    force: bool,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *rest: Any,
    **options: Any,
) -> Any:
    """Stand in for "sdpa" or "eager" in continuous batching. Neither caps scores, and the second adds sinks."""
    sinks = getattr(module, "sinks", None) if original.__name__.startswith("eager") else None
    # The batch's mask says what its offsets say. One with heads has had a bias added by the model.
    plain = isinstance(attention_mask, Tensor) and attention_mask.shape[:-1] == (1, 1, query.size(2))
    if (
        plain
        and not (rest or options.get("dropout") or _unknown(options, _KNOWN_IF_PAGED))
        and nn.functional.scaled_dot_product_attention is TORCHS
        and (paged.is_known(options) or paged.is_gathered(module, options))
        and suits(query, key, value, force)
        and not needs_gradient(query, key, value, sinks)
        and (sinks is None or _sinks_fit(sinks, query))
    ):
        scale = options.get("scaling")
        attend = paged.attend if "cache" in options else paged.attend_gathered
        return attend(module, query, key, value, options, scale=scale, sinks=sinks), None
    return original(module, query, key, value, attention_mask, *rest, **options)


def named(
    their_sdpa: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> Any:
    """The attention named "gokern". It takes the masks of "sdpa", and computes `softcap` and sinks."""
    softcap, sinks, unknown = options.get("softcap"), options.get("s_aux"), _unknown(options)
    unmasked = _unmasked(module, query, options) if attention_mask is None else None
    (q, k, v), dropout = as_multiplied(query, key, value), options.get("dropout")
    if not unknown and suits(q, k, v, True):
        visible = visible_under(attention_mask, q, k, v, True, dropout) if unmasked is None else unmasked
        if visible is not None:
            return by_token(q, k, v, visible, options.get("scaling"), softcap, sinks, dropout), None

    mask = values_of(attention_mask)
    own = _own_functions(type(module)) if unknown or softcap is not None or sinks is not None else []
    if not own:
        if softcap is not None or sinks is not None:
            raise ValueError(f"attention: {type(module).__name__} has no eager function for a call that we cannot take")
        return their_sdpa(module, query, key, value, mask, **options)
    if unmasked is not None and unmasked.causal:
        mask = torch.ones(1, 1, query.size(2), key.size(2), dtype=torch.bool, device=query.device).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, torch.finfo(query.dtype).min)
    return own[0](module, query, key, value, mask, **options)


def _own_functions(owner: type) -> list[Callable[..., Any]]:
    found = [getattr(sys.modules.get(kind.__module__), "eager_attention_forward", None) for kind in owner.__mro__]
    return [function for function in found if function is not None]


def named_continuous(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> Any:
    """The attention named "paged|gokern". transformers makes it no mask, so no other function could take a call."""
    unknown = _unknown(options, _KNOWN_IF_PAGED) + ["dropout"] * bool(options.get("dropout"))
    if unknown or not paged.is_known(options):
        what = ", ".join(unknown) or "this kind of cache"
        raise ValueError(f'attention: "paged|gokern" does not take {what}; set the attention to "sdpa" or "eager"')
    known = {"scale": options.get("scaling"), "softcap": options.get("softcap"), "sinks": options.get("s_aux")}
    return paged.attend(module, query, key, value, options, **known), None
