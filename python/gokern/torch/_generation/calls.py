"""Reads what transformers' `generate` has prepared for its loop: the prompts, the processors and the criteria."""

import dataclasses
import importlib
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._decoder._request import Request
from .families import UnservedError
from .verification import is_original

_KNOWN = "attention_mask", "position_ids", "past_key_values", "use_cache", "logits_to_keep", "token_type_ids"
_RETURNED = "output_attentions", "output_hidden_states"
_FILTERS = {"TopKLogitsWarper": "top_k", "TopPLogitsWarper": "top_p", "MinPLogitsWarper": "min_p"}
# In the order in which the decoder applies them.
_PROCESSORS = (
    "RepetitionPenaltyLogitsProcessor",
    "MinLengthLogitsProcessor",
    "MinNewTokensLengthLogitsProcessor",
    "TemperatureLogitsWarper",
    *_FILTERS,
)


@dataclasses.dataclass
class Call:
    input_ids: Tensor
    rows: list[list[int]]  # the same
    pads: list[int]  # how many tokens of each row are padding, on its left
    new_tokens: int  # at most
    processors: Any
    criteria: Any
    config: Any
    streamer: Any
    cache: Any  # transformers' own, which is empty, or None


def read(input_ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any, inputs: dict[str, Any]) -> Call:
    """`inputs` has the model's further arguments."""
    for name, value in inputs.items():
        if name not in _KNOWN and value is not None and value is not False:
            raise UnservedError(f"{name} is given")
    for name in _RETURNED:
        if config.return_dict_in_generate and getattr(config, name):
            raise UnservedError(f"{name} is set")
    if config.is_assistant:
        raise UnservedError("it is another model's assistant")
    cache = inputs.get("past_key_values")
    if config.cache_implementation is not None or getattr(cache, "_is_user_defined", False):
        raise UnservedError("a cache is given or named")
    if cache is not None and (type(cache).__name__ != "DynamicCache" or cache.get_seq_length()):
        raise UnservedError("its cache is not an empty DynamicCache")
    if type(input_ids) is not Tensor or input_ids.dtype not in (torch.int32, torch.int64) or not input_ids.numel():
        raise UnservedError("input_ids is not a tensor of tokens")
    if inputs.get("token_type_ids") is not None and inputs["token_type_ids"].any():
        raise UnservedError("token_type_ids is given")
    if type(inputs.get("logits_to_keep", 1)) is not int:
        raise UnservedError("logits_to_keep is a tensor")
    lengths = [each.max_length for each in criteria if _name(each) == "MaxLengthCriteria"]
    if not lengths:
        raise UnservedError("there is no greatest length")
    pads = _pads(input_ids, inputs.get("attention_mask"), inputs.get("position_ids"))
    new_tokens = max(min(lengths) - input_ids.size(1), 1)
    return Call(input_ids, input_ids.tolist(), pads, new_tokens, processors, criteria, config, streamer, cache)


def _pads(input_ids: Tensor, mask: Tensor | None, positions: Tensor | None) -> list[int]:
    batch, width = input_ids.shape
    mask = torch.ones(batch, width, dtype=torch.int64, device="cpu") if mask is None else mask
    positions = torch.arange(width, device="cpu")[None] if positions is None else positions  # as the model counts then
    if mask.shape != (batch, width) or mask.is_floating_point():
        raise UnservedError("attention_mask does not have an integer for each token")
    found = mask.cpu().numpy()
    pads = (found == 0).sum(1)
    wanted = np.arange(width) - pads[:, None]
    if pads.max() == width or not np.array_equal(found, wanted >= 0):
        raise UnservedError("attention_mask hides more than padding on the left")
    if positions.shape not in ((batch, width), (1, width)) or (found * (positions.cpu().numpy() - wanted)).any():
        raise UnservedError("position_ids do not count each sequence's tokens from 0")
    counts: list[int] = pads.tolist()
    return counts


def _name(step: Any) -> str:
    """Return the name of a processor's or a criterion's class if it is transformers' own, and otherwise ""."""
    kind, generation = type(step), importlib.import_module("transformers.generation")
    return kind.__name__ if kind is getattr(generation, kind.__name__, None) and is_original(kind.__call__) else ""


def on_device(call: Call, vocabulary: int) -> Request | None:
    """Return a call's settings, with no prompt, or None if something has to run between the steps."""
    config, width = call.config, len(call.rows[0])
    if config.return_dict_in_generate or not all(map(is_original, map(type, (call.processors, call.criteria)))):
        return None
    stop = set[int]()
    for criterion in call.criteria:
        if (name := _name(criterion)) == "EosTokenCriteria" and config._pad_token_tensor is not None:
            stop.update(criterion.eos_token_id.flatten().tolist())
        elif name != "MaxLengthCriteria":
            return None
    settings: dict[str, Any] = {"temperature": float(bool(config.do_sample)), "min_new_tokens": 0}
    allowed = _PROCESSORS if config.do_sample else _PROCESSORS[:3]
    for processor in call.processors:
        if (name := _name(processor)) not in allowed:
            return None
        allowed = allowed[allowed.index(name) + 1 :]
        if name == "RepetitionPenaltyLogitsProcessor":
            if processor.prompt_ignore_length:
                return None
            settings["repetition_penalty"] = processor.penalty
        elif name == "TemperatureLogitsWarper":
            settings["temperature"] = processor.temperature
        elif name in _FILTERS:
            value = settings[_FILTERS[name]] = getattr(processor, _FILTERS[name])
            if processor.filter_value != -math.inf or getattr(processor, "min_tokens_to_keep", 1) > 1 or not value:
                return None
        elif set(processor.eos_token_id.flatten().tolist()) != stop:
            return None
        else:
            is_total = name == "MinLengthLogitsProcessor"
            least = processor.min_length if is_total else processor.prompt_length_to_skip + processor.min_new_tokens
            settings["min_new_tokens"] = max(settings["min_new_tokens"], least - width)
    return Request([], call.new_tokens, stop=[token for token in stop if 0 <= token < vocabulary], **settings)
