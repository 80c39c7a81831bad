"""Tiny models of each family that the decoder serves, and what the tests ask of them."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch

from gokern._decoder._engine import Engine
from gokern.torch import patch
from support.models import round_alike, shaken, transformers

VOCABULARY = 256

_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
_COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 256}
_COMMON |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
_MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _MIXED | {"head_dim": 128, "query_pre_attn_scalar": 100}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
_SETTINGS = {
    "llama": {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}, "mlp_bias": True, "attention_bias": True},
    "mistral": {"sliding_window": 6, "num_key_value_heads": 2},
    "qwen2": _MIXED | {"use_sliding_window": True, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 128, "num_attention_heads": 4, "num_key_value_heads": 2},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0, "attn_implementation": "eager"},
    "gemma3_text": _GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "tie_word_embeddings": False},
    "phi3": {"partial_rotary_factor": 0.75, "sliding_window": 7, "original_max_position_embeddings": 256},
}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 64, "intermediate_size": 128}
_SETTINGS |= {
    "mixtral": _EXPERTS | {"sliding_window": 6},
    "qwen3_moe": _EXPERTS | {"moe_intermediate_size": 64, "mlp_only_layers": [0]},
    "gpt_oss": _EXPERTS | _MIXED | {"max_position_embeddings": 131072},
}
FAMILIES = [*_SETTINGS, "gemma3"]
_IMAGES = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}


def make(family="llama", **settings):
    return copy.deepcopy(_made(family)) if not settings else _made.__wrapped__(family, **settings)


@functools.cache
def _made(family, **settings):
    settings = copy.deepcopy(
        _COMMON | _SETTINGS[family.replace("gemma3", "gemma3_text", family == "gemma3")] | settings
    )
    if family == "gemma3":
        settings = {"text_config": settings, "vision_config": _IMAGES | {"image_size": 2, "patch_size": 2}}
        settings |= {"mm_tokens_per_image": 1, "pad_token_id": 0, "tie_word_embeddings": False}
    torch.manual_seed(0)
    model = shaken(transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings)))
    if "num_local_experts" in settings:
        _mark_experts(model, settings["num_local_experts"], settings["num_experts_per_tok"])
    return model.eval()


@torch.no_grad()
def _mark_experts(model, count, top_k):
    """Keep rounding from changing a choice: a token's embedding marks its experts, where no layer writes."""
    model.model.embed_tokens.weight[:, :count] = 12 * (torch.rand(VOCABULARY, count).argsort() < top_k)
    for name, weight in model.named_parameters():
        if name.endswith(("gate.weight", "router.weight")):
            weight.mul_(0.5)[:, :count] = 1.5 * torch.eye(count)
        elif name.endswith("post_attention_layernorm.weight"):
            weight[:count] = 1
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[:count] = 0
        elif name.endswith("experts.down_proj"):
            weight.mul_(0.5)
            (weight.mT if model.config.model_type == "gpt_oss" else weight)[:, :count] = 0


def twins(family="llama", device="cpu", dtype=torch.float32, quantize=None, **settings):
    """Return a patched model, and one in float32 on the CPU that is not patched and has the same rounded weights."""
    model = make(family, **settings).to(dtype)
    reference = copy.deepcopy(model).float()
    summary = patch(model.to(device), quantize=quantize, fp8_activations="never", force=device == "cpu")
    assert summary.generate == "the decoder"
    round_alike(reference, model)
    return model, reference


def prompts(batch=3, longest=11):
    dice = torch.Generator().manual_seed(1)
    return [torch.randint(2, VOCABULARY, (longest - 4 * i % longest,), generator=dice).tolist() for i in range(batch)]


def padded(rows, device="cpu"):
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device)
    return {
        "input_ids": ids,
        "attention_mask": (torch.arange(width) >= torch.tensor([[width - len(row)] for row in rows])).long().to(device),
    }


def logits_of(reference, tokens):
    with torch.no_grad():
        return reference(torch.tensor([tokens], device=reference.device)).logits[0].float().cpu()


def assert_greedy(reference, rows, new, tolerance=1e-4):
    """Each token must be the reference's best after the same text, or within a rounding error of it."""
    for row, tokens in zip(rows, new, strict=True):
        logits = logits_of(reference, row + tokens[:-1])[len(row) - 1 :]
        assert (logits.amax(1) - logits[range(len(tokens)), tokens]).max() <= 2 * tolerance * logits.std()


@contextlib.contextmanager
def jobs():
    """Collect the modes of the jobs that are started for tokens."""
    modes = []

    def counted(name, mode):
        method = getattr(Engine, name)
        return mock.patch.object(Engine, name, lambda *args, **kw: (method(*args, **kw), modes.append(mode))[0])

    with counted("start", "device"), counted("start_stepwise", "stepwise"):
        yield modes


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu("torch"))
