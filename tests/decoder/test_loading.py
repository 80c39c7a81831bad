"""Configurations and checkpoints as they are published, and as they go wrong."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import gokern as gk
from gokern._decoder import _config
from support.harness import each
from support.models import transformers

from .models import LLAMA3, logits_of, make, prompts

SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 7}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
FACTORS = {"short_factor": [1 + i / 7 for i in range(8)], "long_factor": [2.0 + i for i in range(8)]}
TEXT = prompts(1)[0]


@each(
    "family, settings",
    [
        ("llama", {}),
        ("llama", {"rope_theta": 500000, "rope_scaling": LLAMA3, "attention_bias": True}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
        ("mistral", {}),
        ("mistral", {"sliding_window": None, "head_dim": 32, "rope_theta": 1e6}),
        ("qwen2", {"rope_scaling": YARN, "rope_theta": 1e6, "sliding_window": 9, "use_sliding_window": False}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 3}),
        ("qwen3", {"rope_scaling": YARN | {"truncate": False, "beta_fast": 16, "mscale": 2, "mscale_all_dim": 1}}),
        ("qwen3", {"rope_scaling": YARN | {"attention_factor": 1.5}}),
        ("gemma2", {"hidden_act": "gelu_pytorch_tanh", "cache_implementation": "hybrid"}),
        ("gemma3_text", {}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 99.0}),
        ("gemma3_text", {"sliding_window_pattern": 3, "rope_theta": 1234.0}),
        ("phi3", {"partial_rotary_factor": 0.5, "sliding_window": 2047}),
        ("phi3", {"rope_scaling": {"type": "longrope"} | FACTORS, "max_position_embeddings": 131072}),
        ("mixtral", {"router_jitter_noise": 0.01, "sliding_window": 9}),
        ("qwen3_moe", {"num_experts": 9, "decoder_sparse_step": 2, "mlp_only_layers": [3], "max_window_layers": 2}),
        ("qwen3_moe", {"norm_topk_prob": True, "use_sliding_window": True, "max_window_layers": 2}),
        ("qwen3_moe", {"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0}),
        ("gpt_oss", {}),
        ("gpt_oss", {"rope_scaling": YARN, "experts_per_token": 4, "initial_context_length": 8192, "swiglu_limit": 7}),
    ],
)
def test_old_and_new_spellings_mean_what_they_do_to_transformers(family, settings):
    old = json.dumps({"model_type": family} | SIZES | settings)
    theirs = transformers.AutoConfig.for_model(**json.loads(old))
    config = _config.read(json.loads(old))
    assert _config.read(json.loads(theirs.to_json_string())) == config
    with torch.device("meta"):
        body = transformers.AutoModel.from_config(theirs)
    assert config.windows == tuple(
        getattr(layer, "sliding_window", None) for layer in transformers.DynamicCache(config=theirs).layers
    )
    assert config.attention_scale == pytest.approx(body.layers[0].self_attn.scaling)
    assert (config.positions, config.eps) == (theirs.max_position_embeddings, theirs.rms_norm_eps)
    assert config.tied == theirs.tie_word_embeddings
    if mixture := config.mixture:
        mlps = {i: layer.mlp for i, layer in enumerate(body.layers) if hasattr(layer.mlp, "experts")}
        assert mixture.layers == set(mlps) and mixture.normalized == getattr(theirs, "norm_topk_prob", True)
        assert mlps[1].experts.down_proj.numel() == mixture.experts * mixture.intermediate * config.width
        assert mixture.top_k == theirs.num_experts_per_tok
    rotary = type(body.rotary_emb)(theirs)
    for layer, rope in enumerate(config.ropes):
        kind = theirs.layer_types[layer : layer + 1] if family == "gemma3_text" else []
        for ours, wanted in zip(rope.tables(60), rotary(torch.zeros(1), torch.arange(60)[None], *kind), strict=True):
            np.testing.assert_allclose(np.tile(ours, 1 if family == "gpt_oss" else 2), wanted[0], atol=2e-5)


@each(
    "settings, words",
    [
        ({"model_type": "olmoe"}, 'model_type .* is "olmoe"'),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"model_type": "gpt_oss", "swiglu_limit": 5.0}, "swiglu_limit"),
        ({"model_type": "qwen3_moe", "shared_expert_intermediate_size": 64}, "shared_expert_intermediate_size"),
        ({"num_local_experts": 4}, "sets num_local_experts"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"no_rope_layers": [1], "use_qk_norm": False}, "sets no_rope_layers, use_qk_norm"),
        ({"sliding_window": 5}, "sets sliding_window"),
        ({"rope_scaling": {"rope_type": "proportional"}}, 'rope_type in rope_scaling .* is "proportional"'),
        ({"rope_scaling": {"type": "linear", "factor": 2, "alpha": 3}}, "sets alpha"),
        ({"rope_scaling": {"type": "linear"}}, "factor .* is missing"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu2"}, 'hidden_act .* is "relu2"'),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 7}, "layer_types .* sliding_attention for each"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 7}, "layer_types"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 5.0}, "attn_logit_softcapping"),
        ({"model_type": "phi3", "attention_bias": True}, "attention_bias"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(settings, words):
    with pytest.raises(ValueError, match=words):
        _config.read({"model_type": "llama"} | SIZES | settings)


def test_settings_that_change_no_logit_are_passed_over():
    plain = {"model_type": "llama"} | SIZES
    more = {"max_sequence_length": 2048, "_attn_implementation": "eager", "temperature": 0.6, "pruned_heads": {}}
    assert _config.read(plain | more | {"layer_types": ["full_attention"] * 7}) == _config.read(plain)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    make().bfloat16().save_pretrained(folder, max_shard_size="300KB")
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "my models" / "première")


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def rewrite(folder, change):
    """Join the shards into one file, with changes."""
    tensors = {name: each for shard in folder.glob("*.safetensors") for name, each in load_file(shard).items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_shards_of_bfloat16_a_bom_and_a_folder_with_spaces(folder):
    assert len(list(folder.glob("*.safetensors"))) > 1
    edit(folder / "generation_config.json", eos_token_id=[7, 9])
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    decoder = gk.Decoder.load(str(folder), device="cpu")
    assert (decoder.dtype, decoder.device, decoder.stop) == ("bfloat16", "cpu", (7, 9))
    reference = transformers.AutoModelForCausalLM.from_config(make().config)
    reference.load_state_dict(make().bfloat16().state_dict())
    logits = gk.Decoder.load(folder, device="cpu", dtype="float32").logits(TEXT)
    np.testing.assert_allclose(logits, logits_of(reference.float(), TEXT), atol=2e-4)


def test_the_end_tokens_of_config_json_serve_if_there_are_no_others(folder):
    edit(folder / "config.json", eos_token_id=5)
    (folder / "generation_config.json").unlink()
    assert gk.Decoder.load(folder, device="cpu").stop == (5,)


def test_a_head_that_differs_from_the_embedding_is_kept_though_they_are_tied(folder):
    wanted = gk.Decoder.load(folder, device="cpu").logits(TEXT)
    edit(folder / "config.json", tie_word_embeddings=True)
    rewrite(folder, lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}))
    np.testing.assert_array_equal(gk.Decoder.load(folder, device="cpu").logits(TEXT), wanted)


def shard(folder):
    return max(folder.glob("*.safetensors"))


UP = "model.layers.1.mlp.up_proj.weight"


@each(
    "damage, error, words",
    [
        (
            lambda at: shard(at).write_bytes(shard(at).read_bytes()[:-9]),
            ValueError,
            r"-of-\d+.safetensors is truncated",
        ),
        (lambda at: shard(at).write_bytes(b""), ValueError, r"-of-\d+.safetensors is truncated"),
        (lambda at: shard(at).unlink(), FileNotFoundError, r"-of-\d+.safetensors is missing"),
        (lambda at: (at / "model.safetensors.index.json").unlink(), FileNotFoundError, "neither model.safetensors"),
        (lambda at: (at / "config.json").unlink(), FileNotFoundError, "config.json"),
        (lambda at: (at / "config.json").write_text("{"), ValueError, "config.json is not JSON"),
        (lambda at: rewrite(at, lambda all: all.pop(UP)), ValueError, f"{UP} is missing"),
        (lambda at: rewrite(at, lambda all: all.update({UP: all[UP][1:]})), ValueError, rf"{UP} .* \(255, 128\)"),
        (lambda at: rewrite(at, lambda all: all.update({UP: all[UP].char()})), ValueError, f"{UP} .* type I8"),
        (lambda at: edit(at / "config.json", mlp_bias=False), ValueError, r"mlp.\w+.bias, for which"),
    ],
)
def test_a_damaged_checkpoint_is_named(folder, damage, error, words):
    damage(folder)
    with pytest.raises(error, match=words):
        gk.Decoder.load(folder, device="cpu")


@each("family, published", [("mixtral", "block_sparse_moe.experts.5.w3"), ("qwen3_moe", "mlp.experts.5.up_proj")])
def test_experts_may_be_joined_or_apart(family, published, tmp_path):
    (model := make(family)).save_pretrained(tmp_path)
    wanted, name = gk.Decoder.load(tmp_path, device="cpu").logits(TEXT), f"model.layers.1.{published}.weight"
    rewrite(tmp_path, lambda tensors: tensors.pop(name))
    with pytest.raises(ValueError, match=f"{name} is missing"):
        gk.Decoder.load(tmp_path, device="cpu")
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    np.testing.assert_array_equal(gk.Decoder.load(tmp_path, device="cpu").logits(TEXT), wanted)


@each("option", [{"quantize": "int3"}, {"dtype": "float64"}, {"cache_tokens": 0}, {"device": "tpu"}])
def test_wrong_options(saved, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        gk.Decoder.load(saved, **option)


def test_longrope_is_served_as_far_as_its_short_factors_go(tmp_path):
    factors = {name: values * 3 for name, values in FACTORS.items()}
    model = make("phi3", rope_scaling={"type": "longrope"} | factors, original_max_position_embeddings=len(TEXT))
    model.save_pretrained(tmp_path)
    decoder = gk.Decoder.load(tmp_path, device="cpu")
    np.testing.assert_allclose(decoder.logits(TEXT), logits_of(model, TEXT), atol=2e-4)
    with pytest.raises(ValueError, match=f"longrope.* {len(TEXT)}"):
        decoder.generate([TEXT], 2)
