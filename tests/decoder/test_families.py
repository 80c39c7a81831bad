"""Each family against transformers, through `Decoder` and through a patched model's `generate`."""

import pytest
import torch

import gokern as gk

from .models import FAMILIES, assert_greedy, jobs, logits_of, make, on_gpu, padded, prompts, twins

# For the worst logit, in standard deviations of them all. A wrong model is off by two or more.
TOLERANCES = {torch.float32: 2e-4, torch.bfloat16: 0.15}
STEPS = 9

CASES = [(family, "cpu", torch.float32, None) for family in FAMILIES]
CASES += [("qwen2", "cpu", torch.bfloat16, None), ("gemma2", "cpu", torch.float32, "int4")]
CASES += [("phi3", "cpu", torch.float32, "int8"), ("llama", "cpu", torch.float32, "fp8")]
CASES += [("gpt_oss", "cpu", torch.float32, "int4"), ("mixtral", "cpu", torch.bfloat16, "fp8")]
CASES += [on_gpu(family, "cuda", torch.bfloat16, "fp8") for family in ("llama", "qwen3_moe", "gpt_oss")]
CASES += [
    on_gpu(family, "cuda", *form)
    for family in FAMILIES[:-1]
    for form in [(torch.float32, None), (torch.bfloat16, None), (torch.bfloat16, "int4")]
]


def batches(device):
    return [3] if device == "cpu" else [1, 3, 20]


def assert_close(found, wanted, dtype):
    assert (found.cpu() - wanted).abs().max() <= TOLERANCES[dtype] * wanted.std()


@pytest.mark.parametrize("family, device, dtype, quantize", CASES)
def test_generate_of_a_patched_model(family, device, dtype, quantize):
    model, reference = twins(family, device, dtype, quantize)
    for rows in map(prompts, batches(device)):
        inputs = padded(rows, device)
        with jobs() as modes:
            tokens = model.generate(**inputs, max_new_tokens=STEPS)[:, -STEPS:]
            output = model.generate(**inputs, max_new_tokens=STEPS, return_dict_in_generate=True, output_logits=True)
        assert modes == ["device", "stepwise"]
        assert_greedy(reference, rows, tokens.tolist(), TOLERANCES[dtype])
        for row, new, logits in zip(rows, output.sequences[:, -STEPS:], torch.stack(output.logits, 1), strict=True):
            assert_close(logits, logits_of(reference, row + new[:-1].tolist())[-STEPS:], dtype)


@pytest.mark.parametrize("family, device, dtype, quantize", CASES)
def test_a_loaded_decoder(family, device, dtype, quantize, tmp_path):
    make(family).save_pretrained(tmp_path)
    decoder = gk.Decoder.load(tmp_path, device=device, dtype=dtype, quantize=quantize, fp8_activations="never")
    reference = twins(family, device, dtype, quantize)[1]
    text = prompts(1, 70)[0]
    assert_close(torch.from_numpy(gk.asnumpy(decoder.logits(text))), logits_of(reference, text), dtype)
    for rows in map(prompts, batches(device)):
        new = decoder.generate(rows, STEPS, stop=())
        assert {len(tokens) for tokens in new} == {STEPS}
        assert_greedy(reference, rows, new, TOLERANCES[dtype])


def test_weights_are_cast_and_quantised_on_their_device(tmp_path):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 128}
    make(**sizes).save_pretrained(tmp_path)
    options = {"dtype": "bfloat16", "quantize": "int4"}
    simulated, host = (gk.Decoder.load(tmp_path, device=device, **options) for device in ("sim", "cpu"))
    assert simulated.device == "sim" and simulated.explain().launches > 0
    for (_, ours), (_, wanted) in zip(simulated._model.encoded().arrays, host._model.encoded().arrays, strict=True):
        assert isinstance(ours.owner, gk.Array) and gk.asnumpy(ours.owner).tobytes() == wanted.owner.tobytes()


def test_gemma_2_under_sdpa_has_no_softcap_of_its_scores():
    model, reference = twins("gemma2", attn_implementation="sdpa")
    row = prompts(1)
    output = model.generate(**padded(row), max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
    assert_close(output.logits[0], logits_of(reference, row[0])[-1:], torch.float32)
    model.set_attn_implementation("gokern")
    with jobs() as modes:
        capped = model.generate(**padded(row), max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
    assert modes == ["stepwise"]
    assert_close(capped.logits[0], logits_of(make("gemma2"), row[0])[-1:], torch.float32)
    with pytest.raises(AssertionError):
        assert_close(output.logits[0], capped.logits[0], torch.float32)


@pytest.mark.parametrize("inner, is_split", [(192, True), (96, False)])
def test_a_merged_quantised_gate_is_split_between_slabs(inner, is_split, tmp_path):
    settings = {"intermediate_size": inner, "num_hidden_layers": 1}
    make("phi3", **settings).save_pretrained(tmp_path)
    decoder, text = gk.Decoder.load(tmp_path, device="cpu", quantize="int4"), prompts(1)[0]
    assert any(call["operation"] == "gated_linear" for call in decoder._engine.explain(decoder._model)) == is_split
    wanted = logits_of(twins("phi3", quantize="int4", **settings)[1], text)
    assert_close(torch.from_numpy(decoder.logits(text)), wanted, torch.float32)
