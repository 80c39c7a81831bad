"""A quantised model beside adapters and transformers' own methods, and what the summary says of a model."""

import copy

import pytest
import torch
from torch import nn

import gokern as gk
from gokern.torch import QuantizedLinear, patch
from support.harness import each
from support.models import assert_same_gradients, assert_same_logits, logits, make, transformers

peft = pytest.importorskip("peft")


def adapted(model, **options):
    torch.manual_seed(1)
    targets = ["c_attn"] if model.config.model_type == "gpt2" else ["q_proj", "up_proj", "down_proj"]
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


def quantized_layers(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, QuantizedLinear)}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@each("family", ["llama", "gpt2"])
@each("quantize_first", [True, False])
def test_the_base_is_quantised_and_the_adapters_train(family, quantize_first, tmp_path):
    model, reference = make(family) if quantize_first else adapted(make(family)), adapted(make(family))
    patch(model, quantize="int4", force=True)
    model = adapted(model) if quantize_first else model
    layers = quantized_layers(model)
    assert any(name.endswith("base_layer") for name in layers) and not any("lora" in name for name in layers)
    for name, layer in layers.items():
        dense, rounded = reference.get_submodule(name), gk.dequantize(layer.weight)
        dense.weight = nn.Parameter(rounded if isinstance(dense, nn.Linear) else rounded.T, requires_grad=False)
    assert_same_logits(model, reference)
    assert_same_gradients(model, reference)

    model.save_pretrained(tmp_path)
    base = make(family)
    patch(base, quantize="int4", force=True)
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path), reference)
    with pytest.raises(AttributeError, match="merge"):
        model.merge_and_unload()
    assert_same_logits(model, reference)


def test_transformers_own_adapters_are_saved(tmp_path):
    model, other = make(), make()
    for one in model, other:
        patch(one, quantize="int8")
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(other, tmp_path), model)


def test_weights_that_are_read_or_trained_stay_floats():
    model = adapted(make(), use_dora=True, modules_to_save=["lm_head"])
    summary = patch(model, quantize="int8", force=True)
    assert {name.rpartition(".")[2] for name in quantized_layers(model)} == {"k_proj", "v_proj", "o_proj", "gate_proj"}
    assert any(name.endswith("q_proj.base_layer.weight") for name in summary.unquantized)
    assert logits(model).isfinite().all()
    layer = nn.TransformerEncoderLayer(16, 2, 16).eval()
    patch(layer, quantize="int8")
    assert list(quantized_layers(layer)) == ["linear1", "linear2"] and layer(torch.ones(2, 1, 16)).isfinite().all()


def test_tying_quantises_the_embedding_again():
    model, other = make("qwen2"), make("qwen2")
    patch(model, quantize="int4")
    for one in model, other:
        one.get_input_embeddings().weight.data.mul_(0.5)
    model.tie_weights()
    patch(other, quantize="int4")
    assert torch.equal(logits(model), logits(other))
    with pytest.raises(ValueError, match="shape"):
        model.get_output_embeddings().weight = nn.Parameter(torch.ones(3, 3))


def test_resizing_works_unless_the_output_layer_is_quantised():
    model, other = make("qwen2"), make("qwen2")
    patch(model, quantize="int8")
    before, config = logits(model), copy.deepcopy(model.config)
    with pytest.raises(ValueError, match="output layer is quantised"):
        model.resize_token_embeddings(300)
    assert model.config == config and len(model.get_input_embeddings().weight) == config.vocab_size
    assert torch.equal(logits(model), before)
    patch(other, quantize="int8", skip="lm_head")
    other.resize_token_embeddings(300, mean_resizing=False)
    assert logits(other).size(-1) == 300


def test_the_summary_has_shares_and_lists_what_was_not_quantised():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.MixtralConfig(vocab_size=50, num_key_value_heads=2, num_local_experts=4, **sizes)
    model = transformers.MixtralForCausalLM(config)
    total, linear, experts = model.num_parameters(), 2 * 4 * 32 * 32 + 50 * 32, 2 * 4 * 3 * 32 * 64
    assert (patch(model).parameter_share, patch(model).flop_share, patch(model).unquantized) == (0, 0, {})
    summary = patch(model, quantize="int4", skip="*.experts")
    assert summary.parameter_share == pytest.approx(linear / total)
    assert summary.flop_share == pytest.approx(linear / (linear + experts / 2 + 2 * 4 * 32))
    assert summary.unquantized == {name: parameter.nbytes for name, parameter in model.named_parameters()}
    assert "     2  131.07 kB  model.layers.*.mlp.experts.gate_up_proj" in repr(summary).splitlines()
    for _ in range(2):
        summary = patch(model, quantize="int4")
        assert len(summary.slower) == 9 and "9 quantised layers, since the CPU" in repr(summary)
        assert summary.parameter_share == pytest.approx((linear + experts) / total)
        assert summary.flop_share == pytest.approx((linear + experts / 2) / (linear + experts / 2 + 2 * 4 * 32))
        assert summary.unquantized == {name: parameter.nbytes for name, parameter in model.named_parameters()}
    assert patch(make("qwen2"), force=True).flop_share == 1
