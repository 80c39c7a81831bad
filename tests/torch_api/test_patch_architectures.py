"""Many architectures against their unpatched selves. `patch` has no code for any of them."""

import collections
import copy

import pytest
import torch

from gokern.torch import patch
from support.harness import each
from support.models import operations, shaken, transformers

_COMMON = {"vocab_size": 50, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_COMMON |= {"intermediate_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
_HEADS = {"num_key_value_heads": 1, "head_dim": 32}
_EXPERTS = _HEADS | {"num_local_experts": 2, "num_experts_per_tok": 1}
_TWO_STACKS = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96}
_IMAGES = {"image_size": 32, "patch_size": 8}

_LLAMA = "multi_linear rotary attention add_rms_norm gated_linear residual rms_norm"
_GEMMA = "multi_linear rotary attention add_rms_norm gated_linear rms_norm"
_MIXTURE = "multi_linear rotary attention add_rms_norm moe rms_norm"
_ENCODER = "multi_linear attention activation residual layer_norm add_layer_norm"
_LATER = "attention" * transformers.GPTJModel._supports_sdpa  # once it uses the interface

# The settings, and all that a forward pass calls besides `linear`, with the two epilogues of that
TRANSFORMERS = {
    "llama": (_HEADS, _LLAMA),
    "mistral": (_HEADS | {"sliding_window": 4}, _LLAMA),
    "qwen2": (_HEADS, _LLAMA),
    "qwen3": (_HEADS, _LLAMA),
    "smollm3": (_HEADS, _LLAMA),
    "helium": (_HEADS, _LLAMA),
    "glm": (_HEADS, _LLAMA),
    "phi3": ({"partial_rotary_factor": 0.5}, "rotary attention add_rms_norm gated_linear residual rms_norm"),
    "gemma": (_HEADS, _LLAMA),
    "gemma2": (_HEADS, _GEMMA),
    "gemma3_text": (_HEADS, _GEMMA),
    "granite": (_HEADS | {"residual_multiplier": 0.5}, _GEMMA),
    "olmo": (_HEADS, "rotary attention add_layer_norm gated_linear residual layer_norm"),
    "olmo2": (_HEADS, "multi_linear rotary attention gated_linear rms_norm"),
    "cohere": (_HEADS, "rotary attention gated_linear layer_norm"),
    "stablelm": (_HEADS, "multi_linear rotary attention add_layer_norm gated_linear residual layer_norm"),
    "starcoder2": (_HEADS, f"{_ENCODER} rotary"),
    "phi": (_HEADS, "multi_linear rotary attention activation residual layer_norm"),
    "gpt_neox": ({}, "rotary attention activation residual layer_norm"),
    "gptj": ({"rotary_dim": 8}, f"rotary activation residual layer_norm {_LATER}"),
    "gpt2": ({}, "attention activation residual layer_norm"),
    "opt": ({"ffn_dim": 96}, "multi_linear attention activation residual layer_norm"),
    "falcon": ({"multi_query": False}, "rotary attention activation layer_norm"),
    "mixtral": (_EXPERTS, _MIXTURE),
    "gpt_oss": (_EXPERTS, _MIXTURE),
    "bert": ({}, "multi_linear attention activation residual layer_norm"),
    "albert": ({}, _ENCODER.replace("activation", "gelu")),
    "modernbert": ({}, "rotary attention gated_linear residual layer_norm add_layer_norm"),
    "t5": ({"feed_forward_proj": "gated-gelu", "d_ff": 96}, "multi_linear gated_linear residual rms_norm"),
    "bart": (_TWO_STACKS, _ENCODER),
    "whisper": (_TWO_STACKS | {"max_source_positions": 8, "num_mel_bins": 8}, f"{_ENCODER} conv1d"),
    "vit": (_IMAGES, f"{_ENCODER} conv2d"),
    "siglip_vision_model": (_IMAGES | {"vision_use_head": False}, f"{_ENCODER} conv2d"),
    "dinov3_vit": (_IMAGES, "multi_linear attention activation layer_norm add_layer_norm conv2d"),
    "dinov2": (_IMAGES, "multi_linear attention activation layer_norm add_layer_norm conv2d"),
}

_SMALL = {"img_size": 32, "patch_size": 8, "depth": 1, "embed_dim": 64, "num_heads": 2}
_TIMM = "attention activation residual layer_norm conv2d"
TIMM = {
    "vit_tiny_patch16_224": (_SMALL, _TIMM),
    "deit3_small_patch16_224": (_SMALL, "attention activation layer_norm add_layer_norm conv2d"),
    "aimv2_large_patch14_224": (_SMALL, "attention gated_linear residual rms_norm conv2d"),
    "eva02_tiny_patch14_224": (_SMALL, "attention layer_norm add_layer_norm conv2d"),
    "swin_tiny_patch4_window7_224": (
        {"img_size": 32, "depths": (2,), "num_heads": (3,), "window_size": 4},
        "activation residual layer_norm conv2d",
    ),
}


def built(name, **more):
    """Return a model, and a function from a model to its result."""
    torch.manual_seed(0)
    ids, pixels = torch.randint(2, 50, (2, 7)), torch.randn(2, 3, 32, 32)
    if name in TIMM:
        model, inputs = pytest.importorskip("timm").create_model(name, **TIMM[name][0]), {"x": pixels}
    else:
        config = transformers.AutoConfig.for_model(name, **_COMMON | TRANSFORMERS[name][0] | more)
        model = transformers.AutoModel.from_config(config)
        given = {"input_ids": ids, "pixel_values": pixels, "input_features": torch.randn(2, 8, 16)}
        inputs = {model.main_input_name: given[model.main_input_name]}
        inputs |= {"decoder_input_ids": ids} if config.is_encoder_decoder else {}

    @torch.no_grad()
    def run(model):
        like = next(model.parameters())
        result = model(**{key: x.to(like if x.is_floating_point() else like.device) for key, x in inputs.items()})
        return result if name in TIMM else result[0]

    return shaken(model.eval()), run


def calls(model, run):
    run(model)  # which probes its attention function
    with operations() as ran:
        return run(model), set(ran) - {"linear"}


@each("name", [*TRANSFORMERS, *TIMM])
def test_float32(name):
    reference, run = built(name)
    patch(model := copy.deepcopy(reference), force=True)
    found, ran = calls(model, run)
    assert ran == set((TRANSFORMERS | TIMM)[name][1].split())
    torch.testing.assert_close(found, run(reference), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu("torch")
@each("name", [*TRANSFORMERS, *TIMM])
def test_bfloat16_is_as_near_to_float32_as_torchs(name):
    # Every expert is used, since rounding may change which one is chosen.
    reference, run = built(name, **{"num_experts_per_tok": 2} if name in ("mixtral", "gpt_oss") else {})
    model, exact = copy.deepcopy(reference.bfloat16()).cuda(), run(copy.deepcopy(reference).float()).cuda()
    patch(model, force=True)
    found, ran = calls(model, run)
    assert ran == set((TRANSFORMERS | TIMM)[name][1].split())
    ours, torchs = (found - exact).abs(), (run(reference.cuda()) - exact).abs()
    assert ours.max() <= 3 * torchs.max() and ours.mean() <= 1.5 * torchs.mean()


@each("name, adds", [("llama", 0), ("phi3", 0), ("gemma3_text", 1), ("vit", 0), ("whisper", 0)])
def test_torch_computes_and_copies_nothing_in_a_layer(name, adds):
    """Gemma adds its last residual after a norm, which is no operation of gokern's."""
    counted = []
    for layers in 1, 2:
        model, run = built(name, num_hidden_layers=layers, use_cache=False)
        patch(model, force=True)
        with torch.profiler.profile() as profile:
            run(model)
        counted.append(collections.Counter(event.name.removeprefix("aten::") for event in profile.events()))
    views = "view reshape _reshape_alias as_strided transpose unsqueeze slice narrow chunk split split_with_sizes"
    free = f"{views} empty new_empty empty_strided dropout".split()
    assert [each for each in (counted[1] - counted[0]).elements() if each not in free] == ["add"] * adds
