"""`save_pretrained` of quantised models, read back by gokern and by transformers with compressed-tensors."""

import json
import pathlib

import pytest
import torch
from torch import nn

import gokern as gk
from gokern.torch import QuantizedLinear, from_pretrained, patch
from support import models
from support.harness import each

from .published import (
    TEXT,
    assert_same_values,
    dequantized_gpt_oss,
    logits,
    make,
    publish,
    publish_gpt_oss,
    quantized,
    values,
)


def assert_comes_back(model, folder, **options):
    before = model.config.to_dict() | {"architectures": None, "dtype": None}
    model.save_pretrained(folder, **options)
    assert model.config.to_dict() | {"architectures": None, "dtype": None} == before
    patch(model)
    loaded = from_pretrained(folder)
    assert quantized(loaded).keys() == quantized(model).keys()
    for ours, theirs in zip(quantized(model).values(), quantized(loaded).values(), strict=True):
        assert torch.equal(ours._packed, theirs._packed) and ours.activations == theirs.activations
    assert_same_values(loaded, model)
    assert torch.equal(logits(loaded), logits(model))


def assert_transformers_reads(folder, model, rtol=0):
    plain, report = models.transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    logits(plain)  # which decompresses it
    for name, value in values(model).items():
        torch.testing.assert_close(plain.get_parameter(name).to(value.dtype), value, rtol=rtol, atol=0, msg=name)


@each(
    "family, quantize, settings",
    [
        ("llama", "int4", {"intermediate_size": 200}),  # a short last group
        ("qwen2", "int8", {}),  # tied
        ("llama", "fp8", {}),
        ("gemma3", "int4", {}),  # whose names change
        ("mixtral", "int4", {}),  # with its experts left out
    ],
)
def test_a_model_that_patch_quantised(family, quantize, settings, tmp_path):
    skip = {"gemma3": "*tower", "mixtral": "*.experts"}.get(family, "*.o_proj")
    patch(model := make(family, **settings), quantize=quantize, skip=skip)
    assert_comes_back(model, tmp_path, max_shard_size="60KB")
    assert_transformers_reads(tmp_path, model)
    decoded = gk.Decoder.load(tmp_path, device="cpu").logits(TEXT)
    torch.testing.assert_close(torch.from_numpy(decoded), logits(model), atol=2e-4, rtol=0)


@each("family, quantize", [("mixtral", "int4"), ("qwen3_moe", "fp8")])
def test_experts_that_patch_quantised(family, quantize, tmp_path):
    make(family, intermediate_size=192).save_pretrained(tmp_path)
    assert_comes_back(from_pretrained(tmp_path, dtype="bfloat16", quantize=quantize), tmp_path)


@each("format, rtol", [("packed int4", 0), ("fp8 by channel", 2**-8)])  # transformers rounds the latter to bfloat16
def test_transformers_reads_symmetric_experts(format, rtol, tmp_path):
    publish(tmp_path / "published", format, "mixtral")
    assert_comes_back(model := from_pretrained(tmp_path / "published"), tmp_path)
    assert_transformers_reads(tmp_path, model, rtol)


@each("format", ["gptq v2 act-order", "awq", "fp8 blocks", "fp8 static", "int8", "packed mxfp4"])
def test_a_model_that_was_loaded_quantised(format, tmp_path):
    publish(tmp_path, format)
    model = from_pretrained(tmp_path, dtype="bfloat16" if "mxfp4" in format else None)  # as the library decompresses it
    assert_comes_back(model, tmp_path)
    if "act-order" not in format:  # which compressed-tensors no longer reads
        assert_transformers_reads(tmp_path, model)


def test_gpt_oss_is_saved_as_it_is_published(tmp_path):
    reference = publish_gpt_oss(tmp_path / "published")
    assert_comes_back(from_pretrained(tmp_path / "published"), tmp_path)
    assert_same_values(dequantized_gpt_oss(tmp_path), reference)


def test_a_model_around_a_quantised_one_and_a_given_state_dict(tmp_path):
    patch((model := make("qwen2")).model, quantize="int8")
    assert_comes_back(model, tmp_path, state_dict=model.state_dict())
    assert_transformers_reads(tmp_path, model)
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"]


def extended():
    (model := make()).extra = nn.Linear(4, 4)
    return model


def with_far_zeros():
    codes, zeros = torch.ones(64, 128, dtype=torch.uint8), torch.full((64, 1), 99)
    weight = gk.QuantizedWeight.from_parts(codes, torch.ones(64, 1), zeros, bits=4, group_size=None)
    (model := make()).lm_head = QuantizedLinear.from_weight(weight)
    return model


@each(
    "build, options, words",
    [
        (lambda: models.make("gpt2"), {}, "Conv1D"),
        (lambda: models.make("bert"), {}, "cannot be untied"),
        (lambda: make("gpt_oss"), {}, "no layout"),
        (extended, {}, "has extra.bias"),
        (with_far_zeros, {}, "lm_head has zero points"),
        (make, {"push_to_hub": False, "variant": "int4"}, "variant"),
    ],
)
def test_what_would_not_come_back_is_refused_with_nothing_written(build, options, words, tmp_path):
    patch(model := build(), quantize="int4")
    with pytest.raises(ValueError, match=words):
        model.save_pretrained(tmp_path / "new", **options)
    assert not list(tmp_path.iterdir())


def test_an_earlier_checkpoint_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch):
    def files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def interrupted(path, to):
        if (path.parent.name, path.name) == ("new", "config.json"):  # the last to move
            raise KeyboardInterrupt
        return rename(path, to)

    make().save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    patch(model := make(), quantize="int4")
    before, rename = files(), pathlib.Path.rename
    with monkeypatch.context() as changes:
        changes.setattr(pathlib.Path, "rename", interrupted)
        for folder in tmp_path, tmp_path / "a" / "b":
            with pytest.raises(KeyboardInterrupt):
                model.save_pretrained(folder, max_shard_size="60KB")
            assert files() == before
    assert_comes_back(model, tmp_path, max_shard_size="60KB")
    assert "tokenizer.json" in files() and "model.safetensors" not in files()
