"""Small transformers models with random weights, and what the tests of `patch` ask of them."""

import collections
import contextlib
import copy
from unittest import mock

import pytest
import torch

import gokern as gk
from gokern._call import _entry
from gokern.torch import QuantizedExperts, QuantizedLinear

transformers = pytest.importorskip("transformers")

LAYERS, VOCABULARY = 2, 211

_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": LAYERS, "num_attention_heads": 2}
_LLAMA = {"intermediate_size": 192, "num_key_value_heads": 1, "head_dim": 64}
_SETTINGS = {
    "llama": _LLAMA | {"mlp_bias": True},
    "mistral": _LLAMA | {"sliding_window": 6},
    "qwen2": _LLAMA | {"tie_word_embeddings": True},
    "qwen3": _LLAMA,
    "gemma": _LLAMA,
    "gpt2": {},
    "bert": {"intermediate_size": 192},
    "roberta": {"intermediate_size": 192},
    "distilbert": {"hidden_dim": 192},
}
FAMILIES = list(_SETTINGS)
ENCODERS = "bert", "roberta", "distilbert"


def make(family="llama", device="cpu", dtype=torch.float32, **settings):
    """Return a model in which no norm or bias has its initial value, which would hide its being left out."""
    tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(family, **_COMMON | tokens | _SETTINGS[family] | settings)
    torch.manual_seed(0)
    auto = transformers.AutoModelForMaskedLM if family in ENCODERS else transformers.AutoModelForCausalLM
    model = auto.from_config(config).eval()
    return shaken(model).to(device, dtype)


def shaken(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.3 if parameter.dim() == 1 else 0.08)
    return model


def round_alike(reference, model):
    """Give a float32 model on the CPU the values of a quantised one's weights."""

    def values(weight):
        return gk.dequantize(weight).float().cpu()

    for name, dense in reference.named_modules():
        module = model.get_submodule(name) if not name.endswith("act_fn") else None
        if isinstance(module, QuantizedLinear):
            dense.weight = torch.nn.Parameter(values(module.weight))
        elif isinstance(module, QuantizedExperts):
            for parameter, stack in (dense.gate_up_proj, module.gate_up), (dense.down_proj, module.down):
                (parameter.data.mT if dense.is_transposed else parameter.data).copy_(values(stack.weight))


def twins(*args, **kwargs):
    model = make(*args, **kwargs)
    return model, copy.deepcopy(model)


def prompts(device="cpu", padded=True, length=11):
    ids = torch.randint(2, VOCABULARY, (3, length), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(length) >= torch.tensor([[0], [4], [1]]) * padded
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def logits(model, inputs=None):
    """Return the logits of the tokens that are not padding."""
    inputs = inputs or prompts(model.device)
    with torch.no_grad():
        return model(**inputs).logits[inputs["attention_mask"].bool()]


def assert_same_logits(model, reference, inputs=None):
    torch.testing.assert_close(logits(model, inputs), logits(reference, inputs), rtol=1e-4, atol=1e-4)


def assert_same_gradients(model, reference):
    inputs, gradients = prompts(padded=False), []
    for one in model, reference:
        one(**inputs, labels=inputs["input_ids"]).loss.backward()
        gradients.append({name: p.grad for name, p in one.named_parameters() if p.requires_grad})
    assert gradients[0]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def generated(model, inputs, tokens=8, **options):
    """Return the tokens of transformers' own loop, which runs the model's `forward` whenever a cache is named."""
    if "past_key_values" not in options:
        options.setdefault("cache_implementation", "dynamic")
    return model.generate(**inputs, max_new_tokens=tokens, do_sample=False, disable_compile=True, **options).tolist()


def counts(summary):
    return dict(collections.Counter(summary.replaced.values()))


@contextlib.contextmanager
def operations():
    """Count the calls of gokern's operations, and those of `linear` with an "activation" and with a "residual"."""
    _entry._bind()
    ran, call = collections.Counter(), _entry._with_autocast

    def counting(name, *args):
        ran[name] += 1
        if name == "linear":
            ran.update(
                part for part, given in zip(("activation", "residual"), args[6:], strict=False) if given is not None
            )
        return call(name, *args)

    with mock.patch.object(_entry, "_with_autocast", counting):
        yield ran
