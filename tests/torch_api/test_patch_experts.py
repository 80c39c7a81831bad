"""Mixtures of experts under `patch`: what is recognised, training, and the quantised module."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import gokern as gk
from gokern.torch import QuantizedExperts, QuantizedLinear, patch, unpatch
from support.harness import each
from support.models import (
    assert_same_gradients,
    assert_same_logits,
    logits,
    operations,
    round_alike,
    shaken,
    transformers,
)

interface = pytest.importorskip("transformers.integrations.moe")

_SIZES = {"vocab_size": 211, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 32}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 5, "num_experts_per_tok": 2}
_SIZES |= {"moe_intermediate_size": 32, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
NAME = "model.layers.0.mlp.experts"


@functools.cache
def _made(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES)
    return shaken(transformers.AutoModelForCausalLM.from_config(config)).eval()


def twins(family="mixtral"):
    return copy.deepcopy(_made(family)), copy.deepcopy(_made(family))


def calls_of_moe(model):
    with operations() as ran:
        logits(model)
    return ran["moe"]


@each("family", ["mixtral", "gpt_oss", "qwen2_moe"])
def test_experts_run_and_train_with_the_configuration_as_it_was(family):
    model, reference = twins(family)
    config = model.config
    assert patch(model, force=True).replaced[NAME] == "moe" and calls_of_moe(model) == 1
    assert model.config is config and config._experts_implementation == reference.config._experts_implementation
    assert_same_logits(model, reference)
    assert_same_gradients(model.train(), reference.train())
    assert calls_of_moe(pickle.loads(pickle.dumps(model))) == 1
    unpatch(model)
    assert calls_of_moe(model) == 0 and type(model.get_submodule(NAME)) is type(reference.get_submodule(NAME))


def test_float32_experts_train_under_autocast():
    models, results = twins("gpt_oss"), []
    patch(models[0], force=True)
    x, (shares, chosen) = torch.randn(9, 64), torch.rand(9, 5).topk(2)
    for model, narrow in zip(models, (True, False), strict=True):
        with torch.autocast("cpu", enabled=narrow), operations() as ran:
            result = (experts := model.get_submodule(NAME))(x, chosen, shares)
        assert ran["moe"] == narrow
        results.append((result, *torch.autograd.grad(result, experts.gate_up_proj, x)))
    for ours, wanted in zip(*results, strict=True):
        assert ours.dtype == torch.float32 and (ours - wanted).norm() < 0.03 * wanted.norm()


def experts_with(gate, scale=1.0):
    """Return a module of a class that gokern has never seen. `scale` is in its eager `forward` alone."""

    @interface.use_experts_implementation
    class Unknown(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.bound = 3, 2.5
            self.gate_up_proj, self.down_proj = nn.Parameter(torch.randn(3, 8, 12)), nn.Parameter(torch.randn(3, 12, 4))

        def _apply_gate(self, both):
            first, second = both.chunk(2, -1)
            return gate(self, first, second)

        def forward(self, x, chosen, shares):
            inner = self._apply_gate(torch.einsum("tknh,th->tkn", self.gate_up_proj[chosen], x))
            return scale * torch.einsum("tk,tkhi,tki->th", shares, self.down_proj[chosen], inner)

    return Unknown(copy.copy(_made("mixtral").config))


silu = nn.functional.silu


def clamped(module, gate, up):
    return silu(gate.clamp(max=module.bound)) * up.clamp(-module.bound, module.bound)


@each(
    "gate, scale, served",
    [
        (clamped, 1, True),
        (lambda _, gate, up: nn.functional.gelu(gate, approximate="tanh") * up, 1, True),
        (lambda _, gate, up: gate * torch.sigmoid(1.3 * gate) * (up + 1), 1, True),
        (clamped, 1.001, False),
        (lambda _, gate, up: silu(up) * gate, 1, False),
        (lambda _, gate, up: silu(gate.clamp(max=900)) * up, 1, False),
        (lambda _, gate, up: silu(gate).clamp(max=7) * up.clamp(-7, 7), 1, False),
        (lambda _, gate, up: (silu(gate) * up).where(up < 1e4, 0), 1, False),
    ],
)
def test_experts_are_known_by_what_they_compute(gate, scale, served):
    torch.manual_seed(0)
    module, inputs = experts_with(gate, scale), (torch.randn(7, 12), *torch.rand(7, 3).topk(2)[::-1])
    reference = copy.deepcopy(module)
    assert ("" in patch(module, force=True).replaced) == served
    for module.bound in 2.5, 0.5:
        reference.bound = module.bound
        torch.testing.assert_close(module(*inputs), reference(*inputs), rtol=1e-4, atol=1e-4)


def test_what_changes_after_patching_is_run(monkeypatch):
    def hook(model):
        model.get_submodule(NAME).act_fn.register_forward_hook(lambda module, args, result: 2 * result)

    def activation(model):
        model.get_submodule(NAME).act_fn = nn.Tanh()

    def parametrization(model):
        parametrize.register_parametrization(model.get_submodule(NAME), "down_proj", nn.Tanh())

    def implementation(model):
        model.config._experts_implementation = "mine"

    def registered(model):
        monkeypatch.setitem(interface.ExpertsInterface._global_mapping, "grouped_mm", lambda module, x, *_: -x)

    monkeypatch.setitem(interface.ExpertsInterface._global_mapping, "mine", lambda module, x, *_: x)
    for change in hook, activation, parametrization, implementation, registered:
        model, reference = twins()
        patch(model, force=True)
        change(model), change(reference)
        assert_same_logits(model, reference)
        assert "transformers' loop" in patch(model, force=True).generate
        assert_same_logits(model, reference)


@each("quantize", [None, "int8"])
def test_they_compile(quantize):
    model, _ = twins()
    patch(model, quantize=quantize, force=True)
    mlp, x, graphs = model.model.layers[0].mlp, torch.randn(1, 3, 64), []
    compiled = torch.compile(mlp, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), mlp(x))
    assert "gokern.moe" in graphs[0].code


@each("family, quantize", [("mixtral", "int8"), ("gpt_oss", "fp8"), ("qwen2_moe", "int4")])
def test_quantised_experts_are_saved_copied_and_trained_through(family, quantize):
    model, reference = twins(family)
    summary = patch(model, quantize=quantize, force=True)
    experts = model.get_submodule(NAME)
    assert type(experts) is QuantizedExperts and summary.replaced[NAME] == f"{quantize} moe"
    assert not any(name.endswith("_proj") for name in summary.unquantized)
    round_alike(reference, model)
    kept = dict(model.named_parameters())
    for name, parameter in reference.named_parameters():
        parameter.requires_grad_(name in kept)
    assert_same_logits(model, reference)
    assert_same_gradients(model, reference)

    other = shaken(twins(family)[0])
    patch(other, quantize="int4")
    other.load_state_dict(model.state_dict())
    unpatch(model)
    for each_one in other, pickle.loads(pickle.dumps(model)), copy.deepcopy(model).double().float():
        assert_same_logits(each_one, reference)
    assert experts.to("meta").down.weight.device.type == "meta"


def test_routers_stay_dense_and_skipped_experts_keep_their_keys():
    model, reference = twins()
    model.model.layers[0].mlp.other_router = nn.Linear(64, 5)
    patch(model, quantize="int8", skip="*.experts")
    assert not isinstance(model.model.layers[0].mlp.other_router, QuantizedLinear)
    assert {key for key in reference.state_dict() if ".mlp." in key} < set(model.state_dict())


@pytest.mark.filterwarnings("ignore:The following .*_pattern keys")
def test_adapters_go_round_quantised_experts():
    peft, (model, _) = pytest.importorskip("peft"), twins()
    patch(model, quantize="int8")
    wanted = logits(model)
    assert torch.equal(logits(peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))), wanted)
    assert not any("lora" in name for name, _ in model.get_submodule(NAME).named_modules())


def test_the_constructor_checks_its_weights():
    gate_up, down = gk.quantize(torch.randn(3, 16, 12)), gk.quantize(torch.randn(3, 12, 8))
    inputs = torch.randn(2, 12), torch.tensor([[0], [2]]), torch.ones(2, 1)
    assert torch.equal(QuantizedExperts(gate_up, down)(*inputs), gk.moe(inputs[0], gate_up, down, *inputs[1:]))
    with pytest.raises(ValueError, match="shapes"):
        QuantizedExperts(down, gate_up)
    with pytest.raises(TypeError, match="down is"):
        QuantizedExperts(gate_up, gk.dequantize(down))


@pytest.mark.gpu("torch")
@each("family", ["mixtral", "gpt_oss"])
@each("quantize", [None, "int4", "fp8"])
def test_on_a_gpu(family, quantize):
    model, reference = twins(family)
    reference.bfloat16().float()
    patch(model.bfloat16(), quantize=quantize, force=True)
    round_alike(reference, model)
    torch.manual_seed(0)
    x, (shares, chosen), results = torch.randn(70, 64).bfloat16(), torch.rand(70, 5).topk(2), []
    for one, given in (model.cuda(), x.cuda()), (reference, x.float()):
        given.requires_grad_()
        result = one.get_submodule(NAME)(given, chosen.to(given.device), shares.to(given.device))
        results.append(torch.cat([result, *torch.autograd.grad(result, given, given)]).float().cpu())
    assert (results[0] - results[1]).abs().max() <= 0.1 * results[1].std()
