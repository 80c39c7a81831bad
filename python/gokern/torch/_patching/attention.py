"""Which of the functions that a model calls we stand in for: those that attend, and those that make their masks.

A stand-in decides at each call, and gives the original whatever does not suit the kernels.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor

from ..._ops.attention import attention
from ..._runtime._dynamo import constant
from . import interface, masks
from .attending import as_multiplied, suits, visible_under
from .masks import NAME as NAME


def substitute(function: Any, force: bool = False) -> Any:
    """Return our stand-in for a function, or else the function. `force` has it take calls where it is slower."""
    if function is interface.TORCHS:
        return functools.partial(_scaled_dot_product, force)
    if isinstance(function, FunctionType) and (kind := _kind(function)):
        return functools.partial(_STAND_INS[kind], function, force)
    return function


_STAND_INS: dict[str, Callable[..., Any]] = {
    "sdpa": interface.sdpa,
    "eager": interface.eager,
    "continuous": interface.continuous,
    "mask": masks.make,
}
_KINDS = {
    ("transformers.integrations.sdpa_attention", "sdpa_attention_forward"): "sdpa",
    ("transformers.integrations.sdpa_paged", "sdpa_attention_paged_forward"): "continuous",
    ("transformers.integrations.eager_paged", "eager_paged_attention_forward"): "continuous",
} | {("transformers.masking_utils", name): "mask" for name in masks.MAKERS}


@constant
def _kind(function: Any) -> str:
    """Go by where the code was written, which `functools.wraps` does not disguise."""
    home, name = function.__globals__.get("__name__"), function.__code__.co_name
    if home == "transformers.utils.deprecation" and hasattr(function, "__wrapped__"):  # it only renames keywords
        return _kind(function.__wrapped__)
    if name.endswith("eager_attention_forward") and "ALL_ATTENTION_FUNCTIONS" in function.__globals__:
        return "eager"
    return _KINDS.get((home, name), "")


def _scaled_dot_product(
    force: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    known = all([name in ("scale", "enable_gqa") for name in options])
    query, key, value = as_multiplied(query, key, value)
    if known and suits(query, key, value, force):
        visible: masks.Visible | None = masks.Visible("top_left" if is_causal else False)
        if attn_mask is not None:
            visible = None if is_causal else visible_under(attn_mask, query, key, value, force, dropout_p)
        shared = options.get("enable_gqa") or query.size(1) == key.size(1)
        if visible is not None and visible.offsets is None and shared:
            causal, window, lengths, mask, _ = visible
            rest: Any = {"scale": options.get("scale"), "dropout": dropout_p}
            return attention(query, key, value, causal=causal, window=window, kv_lengths=lengths, mask=mask, **rest)
    return interface.TORCHS(query, key, value, attn_mask, dropout_p, is_causal, **options)


def register() -> None:
    """Tell transformers of the attention named "gokern", if its models are in use."""
    transformers: Any = sys.modules.get("transformers")
    if "transformers.modeling_utils" in sys.modules and hasattr(transformers, "AttentionMaskInterface"):
        functions, fillers = transformers.AttentionInterface, transformers.AttentionMaskInterface
        functions.register(NAME, functools.partial(interface.named, functions()["sdpa"]))
        functions.register(f"paged|{NAME}", interface.named_continuous)
        fillers.register(NAME, functools.partial(masks.fill, fillers()["sdpa"]))


class Switch:
    """Pickled models whose configuration names our attention hold one, and loading it registers the name."""

    def __init__(self) -> None:
        importlib.import_module("transformers.modeling_utils")
        register()

    def __reduce__(self) -> Any:
        return Switch, ()


def switch_off(model: Any) -> None:
    """Set a model that holds a `Switch` back to "sdpa"."""
    if vars(model).pop("_gokern_attention", None) and model.config._attn_implementation == NAME:
        model.config._attn_implementation = {"": "sdpa"}
