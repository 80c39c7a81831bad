"""A stand-in for transformers' loss of a causal language model, which takes in the output layer if that has waited."""

import functools
import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..._ops.loss import cross_entropy, linear_cross_entropy
from .logits import SCALINGS, Logits, Step, aten
from .records import suits
from .training import is_eager

_HOME = "transformers.loss.loss_utils"
_PARAMETERS = {
    "ForCausalLMLoss": ("logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels"),
    "fixed_cross_entropy": ("source", "target", "num_items_in_batch", "ignore_index"),
}


def _is_from(function: Any, home: str, name: str) -> bool:
    """Go by where the code was written, which `functools.wraps` does not disguise. A new parameter is unknown."""
    if not isinstance(function, FunctionType):
        return False
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return (function.__globals__.get("__name__"), code.co_name, parameters) == (
        home,
        name,
        _PARAMETERS.get(name, parameters),
    )


def is_served(function: Any) -> bool:
    """Return whether a loss function is the stock one, and so is all that it calls. A compiler fuses that itself."""
    return (
        is_eager()
        and _is_from(function, _HOME, "ForCausalLMLoss")
        and _is_from(function.__globals__.get("fixed_cross_entropy"), _HOME, "fixed_cross_entropy")
        and _is_from(nn.functional.cross_entropy, "torch.nn.functional", "cross_entropy")
    )


def substitute(function: Any, force: bool) -> Any:
    return functools.partial(_causal, function, force) if is_served(function) else function


def _causal(
    original: Callable[..., Any],
    force: bool,
    /,
    logits: Any,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **others: Any,
) -> Any:
    target = labels if shift_labels is None else shift_labels
    fits = (type(logits) is Logits or suits(logits, force)) and logits.dim() > 1 and logits.size(-1) == vocab_size
    fits = fits and type(target) is Tensor and target.dtype == torch.int64 and target.dim() > 0
    if not (fits and 0 < target.numel() == logits.shape[:-1].numel()):
        return original(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **others)
    if shift_labels is None:
        target = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    target = target.reshape(logits.shape[:-1]).to(logits.device)
    options: Any = {"ignore_index": ignore_index, "reduction": "mean" if num_items_in_batch is None else "sum"}
    loss = _fused(logits, target, options) if type(logits) is Logits else None
    loss = (cross_entropy(logits, target, **options) if loss is None else loss).float()
    if num_items_in_batch is None:
        return loss
    return loss / (num_items_in_batch.to(loss.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch)


def _fused(logits: Logits, target: Tensor, options: dict[str, Any]) -> Any:
    if (pending := logits.pending()) is None or (form := _scale_and_softcap(pending[1])) is None:
        return None
    head, (scale, softcap) = pending[0], form
    (x, weight, bias), head.operands = head.operands, None
    if not math.isclose(scale, 1, rel_tol=1e-12):
        x, bias = x * scale, None if bias is None else bias * scale
    return linear_cross_entropy(x, weight, target, bias, softcap=softcap, **options)


def _scale_and_softcap(steps: tuple[Step, ...]) -> tuple[float, float | None] | None:
    """Return the numbers with which the steps are `softcap * tanh(scale * logits / softcap)`, or only the scaling."""
    factors = [1.0]  # before each tanh, and after the last
    for operator, args, _ in steps:
        if operator is aten.tanh.default:
            factors.append(1.0)
        elif operator in SCALINGS:
            if not 0 < args[0] < math.inf:
                return None
            factors[-1] *= args[0] if operator.overloadpacket is aten.mul else 1 / args[0]
    return None if len(factors) > 2 else (math.prod(factors), factors[1] if factors[1:] else None)
