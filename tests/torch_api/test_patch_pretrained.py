"""`patch` on real weights, which are downloaded from Hugging Face. `pytest -s` shows the perplexities."""

import copy
from pydoc_data.topics import topics

import pytest
import torch

from gokern.torch import from_pretrained, patch
from support.harness import each
from support.models import assert_same_logits, counts, generated, transformers

pytestmark = pytest.mark.slow_build


@each("name, products", [("distilbert/distilgpt2", 25), ("HuggingFaceTB/SmolLM2-135M-Instruct", 211)])
def test_text_and_perplexity(name, products):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(["The capital of France is", "Once"], return_tensors="pt", padding=True)
    model = copy.deepcopy(reference)
    assert counts(patch(model, force=True))["linear"] == products
    assert_same_logits(model, reference, inputs)
    wanted = generated(reference, inputs, 6)
    assert generated(model, inputs, 6) == generated(model, inputs, 6, cache_implementation="static") == wanted

    text, perplexity = tokenizer(" ".join(topics["execmodel"].split()), return_tensors="pt").input_ids[:, :256], {}
    for quantize in None, "int8", "fp8", "int4":
        model = from_pretrained(name, dtype=torch.float32, quantize=quantize, force=True)
        with torch.no_grad():
            perplexity[quantize] = model(text, labels=text).loss.exp().item()
            if quantize == "fp8":
                patch(model, fp8_activations="always", force=True)
                perplexity["fp8 with activations"] = model(text, labels=text).loss.exp().item()
    print(name, perplexity)
    assert perplexity["int8"] < 1.02 * perplexity[None] and perplexity["int4"] < 1.6 * perplexity[None]
    assert perplexity["fp8"] != perplexity["fp8 with activations"] < perplexity["int4"]
    assert perplexity["fp8"] < perplexity["int4"]
