"""Finds out whether a family's classes compute what `reading` takes them to.

Their code must be transformers' own, and a miniature model made of them must give the decoder's logits. So a function
that someone has replaced is noticed, and so is a release of transformers that computes something else.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._decoder._config import FULL, SLIDING
from ..._decoder._description import Rotary
from ..._decoder._engine import Engine
from ..._decoder._rope import Rope
from .._patching import classes
from .._patching.masks import NAME
from .families import Family, UnservedError
from .reading import Reader, roles

#: What transformers' loop calls, and the decoder's does not.
LOOP = "_sample", "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"
_HOMES = "transformers", "torch", "kernels", "contextlib", "functools", "typing", "collections", "builtins", "gokern"
# The attention that the miniature has, for each that is served.
_ATTENTIONS = {"eager": "eager", "sdpa": "sdpa", NAME: NAME, "flash_attention_2": "eager", "flash_attention_3": "eager"}
_VOCABULARY, _TOKENS = 24, 7


class _Verdict(NamedTuple):
    kinds: dict[str, type]
    objection: str
    watched: list[tuple[Callable[[], Any], Any]]  # what it rests on: a way to read each, and its value then


_verdicts: dict[tuple[type, str], _Verdict] = {}


def verified_kinds(kind: type, family: Family, attention: str) -> dict[str, type]:
    """Return the class of each of a model's `roles`."""
    if attention not in _ATTENTIONS:
        raise UnservedError(f"its attention is {attention!r}")
    verdict = _verdicts.get((kind, attention))
    if verdict is None or any(read() is not value for read, value in verdict.watched):
        with torch.random.fork_rng([]), torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
            try:
                verdict = _verdicts[kind, attention] = _verify(kind, family, attention)
            except Exception as error:  # from a release that is made otherwise, or from a context that will pass
                raise UnservedError(f"{kind.__name__} cannot be checked: {error!r}") from None
    if verdict.objection:
        raise UnservedError(verdict.objection)
    return verdict.kinds


def is_original(value: Any) -> bool:
    """Return whether a library wrote something. This goes by its code, which `functools.wraps` does not disguise."""
    if isinstance(value, functools.partial):
        return is_original(value.func) and all(is_original(arg) for arg in value.args if callable(arg))
    if isinstance(value, MethodType):
        return is_original(value.__func__)
    if hasattr(value, "__wrapped__") and not is_original(value.__wrapped__):
        return False
    if isinstance(value, FunctionType):
        home = value.__globals__.get("__name__", "")
    else:
        home = (value if isinstance(value, type | BuiltinFunctionType) else type(value)).__module__ or ""
    return home.partition(".")[0] in _HOMES


def _verify(kind: type, family: Family, attention: str) -> _Verdict:
    model = _miniature(kind, family, _ATTENTIONS[attention])
    kinds = {role: type(module) for role, module in roles(family, model).items()}
    code = dict(_code(kinds, attention))
    replaced = next((name for name, read in code.items() if not is_original(read())), None)
    objection = f"{replaced} has been replaced" if replaced else _disagreement(model, family, kinds)
    return _Verdict(kinds, objection, [(read, read()) for read in code.values()])


def _code(kinds: dict[str, type], attention: str) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Yield the name of each piece of code that a step runs, and a way to read it."""
    methods = [(kind, name) for kind in (*kinds.values(), nn.Embedding, nn.Dropout) for name in ("forward", "__call__")]
    methods += [(kinds["model"], name) for name in LOOP]
    for kind, name in methods:
        yield f"{kind.__name__}.{name}", functools.partial(getattr, kind, name)
    module = importlib.import_module(kinds["model"].__module__)
    for kind in kinds.values():
        if kind is not nn.Embedding:
            yield kind.__name__, functools.partial(getattr, module, kind.__name__, kind)
    waiting, seen = [getattr(kind, name) for kind, name in methods], set[str]()
    while waiting:
        function = inspect.unwrap(waiting.pop())
        if getattr(function, "__globals__", None) is vars(module):
            for name in sorted(set(function.__code__.co_names) - seen):
                if callable(value := vars(module).get(name)):
                    seen.add(name)
                    waiting.append(value)
                    yield name, functools.partial(getattr, module, name)
    if attention != "eager":
        yield f"the attention {attention!r}", lambda: module.ALL_ATTENTION_FUNCTIONS[attention]
    masks = importlib.import_module("transformers.masking_utils").ALL_MASK_ATTENTION_FUNCTIONS
    yield f"the mask of {attention!r}", lambda: masks[attention]
    for name in "scaled_dot_product_attention", "embedding":
        yield f"torch's {name}", functools.partial(getattr, nn.functional, name)


def _miniature(kind: Any, family: Family, attention: str) -> Any:
    """Return a model in which every setting and weight shows in the logits."""
    settings: dict[str, Any] = {"vocab_size": _VOCABULARY, "hidden_size": 32, "intermediate_size": 16, "head_dim": 8}
    settings |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    if family.name != "llama":
        settings["sliding_window"] = 3
    if family.has_layer_types:
        settings["layer_types"] = [SLIDING, FULL]
    if family.name.startswith("qwen"):
        settings["use_sliding_window"] = True
    if family.is_gemma:
        settings |= {"query_pre_attn_scalar": 5, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.5}
    if family.router:
        settings |= {"num_local_experts": 4, "num_experts_per_tok": 2}
    if family.name == "qwen3_moe":
        settings |= {"num_hidden_layers": 3, "mlp_only_layers": [1], "moe_intermediate_size": 8}
    if family.with_images:
        images = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
        images |= {"image_size": 2, "patch_size": 2}
        settings = {"text_config": settings, "vision_config": images, "mm_tokens_per_image": 1}
    model = kind(kind.config_class(**settings, attn_implementation=attention)).float().eval()
    if family.name == "qwen3_moe":
        model.model.layers[-1].mlp.gate.norm_topk_prob = True
    dice = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.normal_(0, 1 if parameter.dim() == 1 else 0.25, generator=dice)
    return model


def _disagreement(model: Any, family: Family, kinds: dict[str, type]) -> str:
    tokens = [(5 * i + 1) % _VOCABULARY for i in range(_TOKENS)]
    theirs = model(torch.tensor([tokens])).logits[0]
    for module in model.modules():
        if not classes.objection(module) and (plan := classes.plan_layer(module, True)):
            classes.carry_out(module, plan)

    def tables(rope: Rope, device: torch.device) -> Rotary:
        return Rotary(*map(torch.from_numpy, rope.tables(_TOKENS)))

    ours = Engine().logits(Reader(model, family, kinds, tables).read(), tokens)
    agree = torch.allclose(ours, theirs, rtol=0, atol=1e-3)
    return "" if agree else f"{type(model).__name__} does not compute what gokern expects"
