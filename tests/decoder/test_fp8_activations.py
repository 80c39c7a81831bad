"""Which layers round their inputs to FP8, and when: in a patched model, its `generate`, and `Decoder`."""

import copy
import importlib
import pickle
from unittest import mock

import pytest
import torch

import gokern as gk
from gokern._decoder import _rounding
from gokern.torch import QuantizedLinear, from_pretrained, patch
from support.harness import each
from support.models import operations, round_alike

from .models import jobs, logits_of, make, on_gpu, padded, prompts

TEXT = prompts(1, 9)[0]
SCALED = {"scaled_linear", "scaled_multi_linear", "scaled_gated_linear"}


def rounding(reference, columns=None, spared=()):
    """Return a copy of an unpatched model, in which torch rounds the projections' inputs."""

    def hook(layer, inputs):
        x = inputs[0].unflatten(-1, (-1, columns or layer.in_features))
        scale = x.abs().amax(-1, keepdim=True) / 448
        return ((x / scale).to(torch.float8_e4m3fn).float() * scale).flatten(-2)

    reference = copy.deepcopy(reference)
    for name, layer in reference.named_modules():
        if name.endswith("_proj") and not name.endswith(spared):
            layer.register_forward_pre_hook(hook)
    return reference


def twins(family="llama", when="always", device="cpu", dtype=torch.float32, **settings):
    model = make(family, **settings).to(dtype)
    reference = copy.deepcopy(model).float()
    patch(model.to(device), quantize="fp8", fp8_activations=when, force=device == "cpu")
    round_alike(reference, model)
    return model, reference


def three_ways(model, decoder, text):
    """Return the last token's logits from `forward`, from `generate` and from a decoder."""
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    with jobs() as modes:
        output = model.generate(**padded([text], model.device), **options)
    assert modes == ["stepwise"]
    return logits_of(model, text)[-1], output.logits[0][0].cpu(), torch.from_numpy(gk.asnumpy(decoder.logits(text)))[-1]


def assert_rounded_alike(found, reference, rounded, text=TEXT):
    """A value that is near a tie may go the other way, but that is far less than rounding them all."""
    plain, wanted = logits_of(reference, text)[-1], logits_of(rounded, text)[-1]
    assert (plain - wanted).norm() > 0.005 * plain.norm()
    for logits in found:
        assert (logits - wanted).norm() < 0.2 * (plain - wanted).norm()


def called(model, *args):
    with operations() as seen:
        model(*args)
    return set(seen)


@each("family, inner", [("llama", 256), ("gemma2", 256), ("phi3", 192), ("phi3", 96)])
def test_every_way_rounds_as_torch_does(family, inner, tmp_path):
    make(family, intermediate_size=inner).save_pretrained(tmp_path)
    model, reference = twins(family, intermediate_size=inner)
    decoder = gk.Decoder.load(tmp_path, device="cpu", quantize="fp8", fp8_activations="always")
    assert_rounded_alike(three_ways(model, decoder, TEXT), reference, rounding(reference))
    with torch.no_grad():
        assert called(model, torch.tensor([TEXT])) & SCALED >= (SCALED if family == "llama" else {"scaled_linear"})


def test_layers_of_one_product_may_differ():
    model, reference = twins()
    for layer in model.model.layers:
        layer.self_attn.k_proj.fp8_activations = layer.mlp.up_proj.fp8_activations = "never"
    output = model.generate(**padded([TEXT]), max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
    found = logits_of(model, TEXT)[-1], output.logits[0][0]
    assert_rounded_alike(found, reference, rounding(reference, spared=("k_proj", "up_proj")))


@pytest.fixture
def published():
    """Imported late, since it skips where compressed-tensors is missing."""
    return importlib.import_module("checkpoints.published")


@each("format, columns", [("fp8 blocks", 128), ("fp8 static", None)])
def test_a_checkpoint_that_declares_them(format, columns, published, tmp_path):
    reference, text = published.publish(tmp_path, format), [token % 64 for token in TEXT]
    model = from_pretrained(tmp_path, fp8_activations="always", force=True)
    decoder = gk.Decoder.load(tmp_path, device="cpu", fp8_activations="always")
    assert_rounded_alike(three_ways(model, decoder, text), reference, rounding(reference, columns), text)


@each("inputs, group_size", [(None, 128), ({"type": "float", "dynamic": True, "strategy": "token"}, 32)])
def test_a_checkpoint_of_weights_alone_or_in_other_groups(inputs, group_size, published, tmp_path):
    format = published.compressed("float-quantized", inputs, type="float", group_size=group_size)
    reference = published.publish(tmp_path, format)
    model = from_pretrained(tmp_path, fp8_activations="always", force=True)
    for logits in three_ways(model, gk.Decoder.load(tmp_path, device="cpu", fp8_activations="always"), [5, 17, 3]):
        torch.testing.assert_close(logits, logits_of(reference, [5, 17, 3])[-1], atol=2e-4, rtol=0)


def test_a_decoder_does_so_at_many_rows_of_16_bits_on_hopper(tmp_path):
    make(num_hidden_layers=1).save_pretrained(tmp_path)

    def steps(batch, device="sim", dtype="bfloat16", **options):
        with mock.patch("gokern._decoder._loading.quantize", on_the_host):
            decoder = gk.Decoder.load(tmp_path, device=device, dtype=dtype, quantize="fp8", **options)
        return [call["operation"] for call in decoder.explain(batch).calls]

    def on_the_host(weight, device, **options):  # which spares compiling the quantisers
        return gk.quantize(gk.asnumpy(weight), device="cpu", **options).to(device)

    many = [name for name in steps(129) if "fp8" in name or "linear" in name]
    attention = ["rms_norm_fp8", "scaled_multi_linear", "quantize_fp8", "scaled_linear"]
    assert many == [*attention, "rms_norm_fp8", "scaled_gated_linear", "quantize_fp8", "scaled_linear", "multi_linear"]
    assert steps(1).count("step_linear") == 5
    for found in steps(128), steps(129, "cpu"), steps(129, dtype="float32"), steps(129, fp8_activations="never"):
        assert not SCALED & set(found)


@pytest.fixture
def layer():
    patch(model := torch.nn.Sequential(torch.nn.Linear(64, 32)).eval(), quantize="fp8", fp8_activations="always")
    return model[0].requires_grad_(False)


@pytest.fixture
def as_on_hopper(layer, monkeypatch):
    rule, layer.fp8_activations = _rounding.fp8_input, "auto"
    monkeypatch.setattr(_rounding, "fp8_input", lambda declared, format, when, _: rule(declared, format, when, True))


def rounds(layer, x, run=None):
    return not torch.equal((run or layer)(x), gk.quantized_linear(x, layer.weight, layer.bias))


def test_never_with_a_gradient_nor_in_a_users_own_layer(layer):
    x = torch.randn(3, 64)
    assert rounds(layer, x) and rounds(layer, x[0])
    assert not rounds(layer, x.clone().requires_grad_())
    assert not rounds(copy.deepcopy(layer).requires_grad_(), x)
    assert not rounds(copy.deepcopy(layer).train(), x)
    with torch.autocast("cpu"):
        assert not rounds(layer, x)
    patch(own := QuantizedLinear.from_weight(layer.weight, layer.bias).eval(), fp8_activations="always")
    assert not rounds(own, x)
    assert layer(x[:0]).shape == (0, 32)
    with pytest.raises(ValueError, match="quantized_linear"):
        layer(x[:, :5])


def test_the_setting_is_copied_and_kept(layer):
    x = torch.randn(3, 64)
    for other in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        patch(other)
        assert torch.equal(other(x), layer(x))
    for when in "never", "auto":  # which on the CPU is never too
        patch(layer, fp8_activations=when)
        assert not rounds(layer, x)
    for call in lambda: patch(layer, fp8_activations=False), lambda: gk.Decoder.load("", fp8_activations=None):
        with pytest.raises(ValueError, match=r'fp8_activations is \w+, but must be "auto", "always" or "never"'):
            call()


@each("when", ["always", "never"])
def test_a_saved_model_declares_what_it_did(when, tmp_path):
    model = twins(when=when, num_hidden_layers=1)[0]
    model.save_pretrained(tmp_path)
    loaded = from_pretrained(tmp_path, fp8_activations="always", force=True)
    assert torch.equal(logits_of(loaded, TEXT), logits_of(model, TEXT))


@pytest.mark.usefixtures("as_on_hopper", "forget_compiled_code")
def test_rows_decide_when_compiled_too(layer):
    compiled = torch.compile(layer, backend="eager", fullgraph=True, dynamic=True)
    for shape, wanted in ((2, 64, 64), False), ((3, 43, 64), True):
        x = torch.randn(shape)
        assert rounds(layer, x) == wanted and torch.equal(compiled(x), layer(x))
    x = torch.randn(200, 64)
    for least, wanted in (2, False), (129, True):
        program = torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim("rows", min=least)}])
        assert rounds(layer, x, program.module()) == wanted


@pytest.mark.usefixtures("forget_compiled_code")
def test_a_fused_model_compiles_whole():
    model, ids = twins(num_hidden_layers=1)[0], torch.tensor([TEXT])
    with torch.no_grad():
        found = torch.compile(model, backend="eager", fullgraph=True)(ids, use_cache=False).logits
        torch.testing.assert_close(found[0], logits_of(model, TEXT), atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", [on_gpu("llama"), on_gpu("gemma2"), on_gpu("qwen3_moe")])
def test_on_hopper(family, tmp_path):
    """bfloat16 moves so many values across a tie that the errors are independent of torch's, and as large."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    make(family).save_pretrained(tmp_path)
    model, reference = twins(family, None, "cuda", torch.bfloat16)
    decoder = gk.Decoder.load(tmp_path, device="cuda", dtype="bfloat16", quantize="fp8")
    assert SCALED & {call["operation"] for call in decoder.explain(129).calls}
    text, rows = prompts(1, 200)[0], prompts(140)
    plain = logits_of(reference, text)
    noise = (logits_of(rounding(reference), text) - plain).norm(dim=1).max()
    with torch.no_grad():
        assert called(model, torch.tensor([text], device="cuda")) & SCALED
    for logits in three_ways(model, decoder, text):
        assert (logits - plain[-1]).norm() < 2 * noise
    slack = 2 * 6 * noise / plain.size(1) ** 0.5  # two logits, each off by six standard deviations
    for row, new in list(zip(rows, decoder.generate(rows, 3, stop=()), strict=True))[::23]:
        logits = logits_of(reference, row + new[:-1])[-3:]
        assert (logits.amax(1) - logits[range(3), new]).max() < min(slack, plain.std())
