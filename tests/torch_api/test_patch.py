"""What `patch` replaces, and that the models then compute what they did."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import gokern as gk
from gokern.torch import QuantizedLinear, patch, unpatch
from support.harness import each
from support.models import (
    ENCODERS,
    FAMILIES,
    LAYERS,
    assert_same_logits,
    counts,
    generated,
    logits,
    make,
    operations,
    prompts,
    twins,
)
from support.tensors import on_each_device

LLAMA = {"linear": 7 * LAYERS + 1, "rms_norm": 2 * LAYERS + 1, "silu": LAYERS, "gated_linear": LAYERS, "mask": 1}
LLAMA |= {"multi_linear, rotary, attention": LAYERS, "linear with residual, add_rms_norm": LAYERS}
LLAMA |= {"linear with loss, cross_entropy": 1}
PRODUCTS = {"llama": 7 * LAYERS + 1, "qwen2": 7 * LAYERS + 1, "gpt2": 4 * LAYERS + 1, "bert": 6 * LAYERS + 2}


@on_each_device
@each("family", FAMILIES)
def test_logits_match(family, device):
    model, reference = twins(family, device)
    patch(model, force=True)
    assert list(model.state_dict()) == list(reference.state_dict())
    assert_same_logits(model, reference, prompts(device, padded=False))
    with operations() as ran:
        assert_same_logits(model, reference)
    assert ran["attention"] == LAYERS


@each("quantize", [None, "int4"])
def test_a_llama_layer_is_nine_calls(quantize):
    model, product = make(), "quantized_linear" if quantize else "linear"
    summary = patch(model, quantize=quantize, force=True)
    assert quantize or counts(summary) == LLAMA
    with operations() as ran:
        logits(model)
    layer = {"rms_norm": 1, "multi_linear": 1, "rotary": 2, "attention": 1, "add_rms_norm": 1, "gated_linear": 1}
    around = {"rms_norm": LAYERS + 1, product: 2 * LAYERS + 1} | ({} if quantize else {"residual": LAYERS})
    assert ran == {name: count * LAYERS for name, count in layer.items()} | around


@on_each_device
@each("family", [family for family in FAMILIES if family not in ENCODERS])
def test_greedy_tokens_are_the_same_with_both_caches(family, device):
    model, reference = twins(family, device)
    patch(model, force=True)
    for inputs in prompts(device), prompts(device, padded=False):
        wanted = generated(reference, inputs)
        assert generated(model, inputs) == wanted
        assert generated(model, inputs, cache_implementation="static") == wanted


@on_each_device
@each("family", ["llama", "gpt2", "bert"])
def test_bfloat16_is_as_near_to_float32_as_torchs(family, device):
    model, reference = twins(family, device, torch.bfloat16)
    exact = copy.deepcopy(reference).float()
    patch(model, force=True)
    for inputs in prompts(device), prompts(device, padded=False, length=200):
        ours, torchs = ((logits(each, inputs) - logits(exact, inputs)).abs() for each in (model, reference))
        assert ours.max() <= 2 * torchs.max() and ours.mean() <= 1.2 * torchs.mean()


@on_each_device
@each("family", ["llama", "gpt2"])
def test_gradients_match(family, device):
    model, reference = twins(family, device)
    patch(model, force=True)
    inputs = prompts(device, padded=False)
    for each_model in model, reference:
        each_model(**inputs, labels=inputs["input_ids"]).loss.backward()
    ours, torchs = ({name: p.grad for name, p in each.named_parameters()} for each in (model, reference))
    torch.testing.assert_close(ours, torchs, rtol=1e-4, atol=1e-5)


def test_attention_dropout_still_drops_and_follows_the_seed():
    model, results = make(attention_dropout=0.5).train(), []
    patch(model, force=True)
    for seed in 3, 3, 4:
        torch.manual_seed(seed)
        results.append(logits(model))
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])
    assert not torch.allclose(results[0], logits(model.eval()), atol=0.01)


@on_each_device
@each("family, bits", [("llama", 4), ("qwen2", 8), ("gpt2", 4), ("bert", 8)])
def test_a_quantised_model_is_the_dense_one_with_rounded_weights(family, bits, device):
    model, reference = twins(family, device)
    found, products = counts(patch(model, quantize=f"int{bits}", force=True)), PRODUCTS[family]
    assert (found.get("int4 linear", 0), found["int8 linear"]) == ((products - 1, 1) if bits == 4 else (0, products))
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedLinear):
            dense = reference.get_submodule(name)
            rows, rounded = isinstance(dense, nn.Linear), gk.dequantize(layer.weight)
            assert (rounded - (dense.weight if rows else dense.weight.T)).abs().max() < 1 / 2**bits
            dense.weight = nn.Parameter(rounded if rows else rounded.T)
    assert_same_logits(model, reference)
    if family not in ENCODERS:
        assert generated(model, prompts(device)) == generated(reference, prompts(device))
    unpatch(model)
    assert sum(isinstance(layer, QuantizedLinear) for layer in model.modules()) == products
    assert_same_logits(model, reference)


def test_the_output_layer_of_a_wrapped_model_gets_8_bits():
    replaced = patch(nn.ModuleDict({"policy": make()}), quantize="int4").replaced
    assert [name for name, does in replaced.items() if does == "int8 linear"] == ["policy.lm_head"]


@each("quantize", [None, "int8"])
def test_what_is_skipped_is_neither_changed_nor_fused(quantize):
    model, reference = twins()
    skip = ["*.0.mlp", "*.1.self_attn.k_proj", "*.post_attention_layernorm"]
    summary = patch(model, quantize=quantize, skip=skip, force=True)
    skipped = [name for name, why in summary.left.items() if why == "skipped"]
    assert len(skipped) == 5 + 1 + LAYERS
    assert all(type(model.get_submodule(name)) is type(reference.get_submodule(name)) for name in skipped)
    with operations() as ran, torch.profiler.profile() as profile:
        logits(model)
    assert (ran["gated_linear"], ran["add_rms_norm"], ran["rms_norm"]) == (1, 0, LAYERS + 1)
    assert sum(event.name == "aten::linear" for event in profile.events()) == 4
    if not quantize:
        assert_same_logits(model, reference)
    assert patch(model, skip="lm_head", force=True).left["lm_head"] == "skipped"


@on_each_device
def test_torchs_own_modules(device):
    class Doubled(nn.Linear):
        def forward(self, input):
            return 2 * super().forward(input)

    layers = [nn.Conv2d(4, 4, 3, padding="same", groups=4), nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect")]
    layers += [nn.Flatten(2), nn.Conv1d(6, 5, 3, 2), nn.GELU("tanh"), nn.LayerNorm(31), nn.Linear(31, 8), nn.GELU()]
    reference = nn.Sequential(*layers, nn.RMSNorm((5, 8)), Doubled(8, 3)).to(device, torch.float64)
    model, x = copy.deepcopy(reference), torch.randn(2, 4, 8, 8, device=device, dtype=torch.float64)
    summary = patch(model, force=True)
    assert counts(summary) == {"convolution": 2, "gelu": 1, "gelu_tanh": 1, "layer_norm": 1, "linear": 1, "rms_norm": 1}
    assert summary.left == dict.fromkeys("129", "not recognised")
    torch.testing.assert_close(model(x), reference(x))


@each("quantize", [None, "int8"])
def test_torchs_transformer_which_reads_its_layers_weights(quantize):
    torch.manual_seed(0)
    reference = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    model, x, padding = copy.deepcopy(reference), torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    patch(model, quantize=quantize, force=True)
    for grad in True, False:
        with torch.set_grad_enabled(grad):
            ours, torchs = (each(x, src_key_padding_mask=padding)[~padding] for each in (model, reference))
        torch.testing.assert_close(ours, torchs, rtol=0, atol=0.02 if quantize else 1e-5)


def test_without_force_a_cpu_model_is_left_to_torch():
    model, reference = twins()
    summary = patch(model)
    assert not summary.replaced and set(summary.left.values()) == {"not on a GPU", "not recognised"}
    with operations() as ran:
        assert torch.equal(logits(model), logits(reference))
    assert not ran


@pytest.mark.gpu("torch")
def test_without_force_each_call_goes_where_it_is_faster():
    def run(gradients=False):
        with operations() as ran, torch.set_grad_enabled(gradients):
            model(**prompts("cuda"))
        return set(ran)

    model, anywhere = make().train(), {"rms_norm", "add_rms_norm", "rotary", "silu_mul"}
    patch(model)
    model.cuda().eval()
    assert run() == anywhere
    model.bfloat16()
    hopper = torch.cuda.get_device_capability() == (9, 0)
    assert ("attention" in run(gradients=True)) == hopper
    on_hopper = anywhere - {"silu_mul"} | {"linear", "residual", "multi_linear", "gated_linear", "attention"}
    assert run() == (on_hopper if hopper else anywhere)
    assert (counts(patch(model)) == LLAMA) == hopper


def test_refusals_and_failures_change_nothing(monkeypatch):
    model, reference = twins()
    with pytest.raises(ValueError, match="'int2'"):
        patch(model, quantize="int2")
    with pytest.raises(TypeError, match="force"):
        patch(model, force="yes")
    with pytest.raises(TypeError, match="skip has 3"):
        patch(model, skip=[3])
    with pytest.raises(ValueError, match="'mlp', which matches no name"):
        patch(model, skip=["lm_head", "mlp"])
    for function in patch, unpatch:
        with pytest.raises(TypeError, match="type dict"):
            function({})
    third_fails = mock.Mock(wraps=gk.quantize, side_effect=[mock.DEFAULT, mock.DEFAULT, MemoryError])
    monkeypatch.setattr(gk._ops.quantized, "quantize", third_fails)
    with pytest.raises(MemoryError):
        patch(model, quantize="int4", force=True)
    assert [type(module) for module in model.modules()] == [type(module) for module in reference.modules()]
