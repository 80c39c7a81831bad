"""`patch` goes by what a module computes, and keeps whatever else it does."""

import copy
import functools
import importlib
import runpy
import traceback

import pytest
import torch
from torch import nn
from torch.nn import functional

from gokern.torch import patch
from gokern.torch._patching.formulas import MLP, Activation, Norm, Product, Rotary
from gokern.torch._patching.queries import formula_of, mlp_of, rotary_in
from gokern.torch._patching.recognition import function_in, rotary_of
from support.harness import each
from support.models import LAYERS, assert_same_logits, logits, make, operations, shaken, transformers, twins

llama = importlib.import_module("transformers.models.llama.modeling_llama")


def rms(x, eps=1e-3):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def module_of(compute, **parts):
    class LlamaRMSNorm(nn.Module):
        def forward(self, x):
            return compute(self, x)

    module = LlamaRMSNorm()
    for name, part in ({"weight": nn.Parameter(torch.ones(8))} | parts).items():
        setattr(module, name, part)
    return module.eval()


class Straight(torch.autograd.Function):
    forward = staticmethod(lambda context, x: rms(x))
    backward = staticmethod(lambda context, grad: grad)


@each(
    "compute, formula",
    [
        (lambda self, x: rms(x) * self.weight, Norm("rms_norm", 1e-3, 0, "weight", None, (8,))),
        (lambda self, x: rms(x, 1e-12) * (self.weight + 1), Norm("rms_norm", 1e-12, 1, "weight", None, (8,))),
        (
            lambda self, x: functional.layer_norm(x, (8,), 1 + self.weight, eps=0.01),
            Norm("layer_norm", 0.01, 1, "weight", None, (8,)),
        ),
        (
            lambda self, x: functional.layer_norm(x, self.weight.shape, self.weight, None, 1e-5),
            Norm("layer_norm", 1e-5, 0, "weight", None, (8,)),
        ),
    ],
)
def test_a_norm_that_no_one_has_heard_of(compute, formula):
    model = shaken(module_of(compute))
    reference, x = copy.deepcopy(model), torch.randn(3, 8)
    assert patch(model, force=True).replaced == {"": formula.kind} and formula_of(model) == formula
    with operations() as ran:
        torch.testing.assert_close(model(x), reference(x))
    assert ran == {formula.kind: 1}


NEAR_MISSES = {
    "eps outside the root": lambda self, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6) * self.weight,
    "another offset": lambda self, x: rms(x) * (self.weight + 0.01),
    "a clamp that random inputs miss": lambda self, x: rms(x.clamp(max=1e4)) * self.weight,
    "a clamp for one type": lambda self, x: rms(x.clamp(max=1e4) if x.dtype == torch.half else x) * self.weight,
    "a branch on the shape": lambda self, x: x if x.size(0) > 100 else rms(x) * self.weight,
    "a branch on training": lambda self, x: rms(x) * self.weight * (2 if self.training else 1),
    "another axis": lambda self, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-3) * self.weight,
    "another type": lambda self, x: rms(x.float()) * self.weight,
    "only keywords": lambda self, x: torch.relu(input=x),
    "no gradient": lambda self, x: rms(x) * self.weight.detach(),
    "a gradient of its own": lambda self, x: Straight.apply(x) * self.weight,
    "noise": lambda self, x: rms(x) * self.weight + 1e-9 * torch.randn(8),
    "a count": lambda self, x: setattr(self, "calls", 1) or rms(x) * self.weight,
    "a log": lambda self, x: self.log.append(x) or rms(x) * self.weight,
}


@each("name", NEAR_MISSES)
def test_a_namesake_is_left_with_no_trace(name):
    model, state = module_of(NEAR_MISSES[name], log=[]), torch.get_rng_state()
    assert patch(model, force=True).left == {"": "not recognised"}
    assert torch.equal(torch.get_rng_state(), state) and not model.log and not hasattr(model, "calls")


def test_a_weightless_norm_of_groups_is_not_one_of_rows():
    for size in 16, 17:
        model = module_of(lambda self, x, size=size: rms(x.unflatten(-1, (-1, size))).flatten(-2), weight=None)
        assert formula_of(model) is None
    assert formula_of(module_of(lambda self, x: rms(x), weight=None)) == Norm("rms_norm", 1e-3, 0, None, None, None)


def test_a_setting_that_only_some_instances_have():
    first = module_of(lambda self, x: rms(x) * self.weight * getattr(self, "gain", 1))
    second, x = copy.deepcopy(first), torch.randn(3, 8)
    second.gain = 2
    assert list(patch(nn.ModuleList([first, second]), force=True).replaced) == ["0"]
    torch.testing.assert_close(second(x), 2 * first(x))
    first.gain = 2
    torch.testing.assert_close(second(x), first(x))


def doubled(function):
    @functools.wraps(function_in(function))
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return tuple(2 * part for part in result) if isinstance(result, tuple) else 2 * result

    return wrapper


REPLACEMENTS = {
    "mlp": (llama.LlamaMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x))),
    "wrapped mlp": (llama.LlamaMLP, "forward", doubled(llama.LlamaMLP.forward)),
    "norm": (llama.LlamaRMSNorm, "forward", lambda self, x: rms(x)),
    "activation": (type(transformers.activations.ACT2FN["silu"]), "forward", lambda self, x: x.tanh()),
    "linear": (nn.Linear, "forward", lambda self, x: functional.linear(x, self.weight) / 2),
    "rotary": (llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k)),
    "wrapped rotary": (llama, "apply_rotary_pos_emb", doubled(llama.apply_rotary_pos_emb)),
    "rotary's helper": (llama, "rotate_half", lambda x: x),
}


@each("name", REPLACEMENTS)
@each("patch_first", [True, False])
def test_what_another_library_has_replaced_is_kept(name, patch_first, monkeypatch):
    model, reference = twins()
    before = logits(reference)
    if patch_first:
        patch(model, force=True)
    monkeypatch.setattr(*REPLACEMENTS[name])
    if not patch_first:
        summary = patch(model, force=True)
        if "rotary" in name:
            assert "apply_rotary_pos_emb is not recognised" in summary.replaced["model.layers.0.self_attn"]
        else:
            assert ("its forward has been replaced" in summary.left.values()) == (name != "wrapped mlp")
    assert not torch.allclose(logits(reference), before, atol=0.01)
    assert_same_logits(model, reference)


def test_later_changes_of_settings_and_methods_take_effect(monkeypatch):
    model, reference = twins("gemma")
    patch(model, force=True)
    for one in model, reference:
        one.model.layers[0].post_attention_layernorm.eps = 0.3
        one.model.layers[1].mlp.act_fn.act = torch.tanh
    assert_same_logits(model, reference)
    monkeypatch.setattr(type(reference.model.norm), "_norm", lambda self, x: x.tanh())
    assert_same_logits(model, reference)


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.act, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.SiLU(), nn.LayerNorm(8)
        self.drop, self.clip = nn.Dropout(0.5), nn.ReLU(inplace=True)


class UsedTwice(Parts):
    def forward(self, x):
        y = self.a(x)
        z = self.act(y)
        return z + y


class UsedInABranch(Parts):
    def forward(self, x):
        y = self.a(x)
        if x.size(0) > 1:
            x = self.act(y)
        return x * y


class UsedInTheNextTurn(Parts):
    def forward(self, x):
        y = x
        for _ in range(2):
            x = x * y
            y = self.a(x)
            x = self.act(y)
        return x


class UsedLater(Parts):
    def forward(self, x):
        def later():
            return y

        y = self.a(x)
        return self.act(y) - later()


class ChangedBetween(Parts):
    def forward(self, x):
        y = self.a(x).view(3, 2, 4).transpose(0, 1)
        x.mul_(2)
        return y - self.b(x).view(3, 2, 4).transpose(0, 1)


class ChangedByAPart(Parts):
    def forward(self, x):
        y = self.a(x)
        return self.clip(x) - self.act(y)


class ChangedThroughAView(Parts):
    def forward(self, x):
        row = x[0]
        y = self.a(x).view(3, 2, 4).transpose(0, 1)
        row = self.clip(row)
        return y - self.b(x).view(3, 2, 4).transpose(0, 1)


class GateChangedThroughAView(Parts):
    def forward(self, x):
        return self.act(x.view(3, 8)) * self.clip(x).exp()


class AnotherInput(Parts):
    def forward(self, x):
        y = self.act(self.a(x))
        x = y.flip(0)
        return y * self.b(x)


class NeedsDenseResults(Parts):
    def forward(self, x):
        y, z = self.a(x), self.b(x)
        return y.view(-1).view(4, 6) - z.view(24).view(4, 6)


class PermutedBack(Parts):
    def forward(self, x):
        y, z = self.a(x).view(3, 2, 4).transpose(0, 1), self.b(x).view(3, 2, 4).transpose(0, 1)
        return y.transpose(0, 1).view(24) - z.transpose(0, 1).view(24)


class ScaledInPlace(Parts):
    def forward(self, x):
        y, z = self.a(x).view(3, 2, 4).transpose(0, 1), self.b(x).view(3, 2, 4).transpose(0, 1)
        y *= 2
        return y - z


class RenamedResidual(Parts):
    def forward(self, x):
        other = -x
        y = self.a(x)
        x = other
        return x + y


class Broadcasts(Parts):
    def forward(self, x):
        wide = x.expand(2, 3, 8)
        y = wide + self.a(x)
        return self.norm(y + x)


class Drops(Parts):
    def forward(self, x):
        y = x + self.drop(self.a(x))
        z = functional.dropout(self.b(y), 0.5, training=self.training)
        return y + z


@each("kind", Parts.__subclasses__())
def test_a_rewritten_block_computes_what_it_did(kind):
    torch.manual_seed(0)
    reference, x = kind(), torch.randn(3, 8)
    patch(model := copy.deepcopy(reference), force=True)
    for training in False, True:
        results = []
        for one in model, reference:
            with torch.set_grad_enabled(training):
                torch.manual_seed(1)
                results.append(one.train(training)(x.clone()))
        torch.testing.assert_close(*results)


BLOCK = """from torch import nn
class Base(nn.Module):
    def forward(self, x):
        return x
def make(factor):
    class Block(Base):
        def forward(self, x, *, shift=1):
            y = self.act(self.layer(super().forward(x)))
            assert shift
            return y * factor + shift
    block = Block()
    block.layer, block.act = nn.Linear(8, 8), nn.GELU()
    return block
"""


def test_a_rewritten_forward_keeps_its_closure_defaults_and_lines(tmp_path):
    (file := tmp_path / "block.py").write_bytes(b"\xef\xbb\xbf" + BLOCK.replace("\n", "\r\n").encode())
    model, x = runpy.run_path(str(file))["make"](3), torch.randn(2, 8)
    wanted = model(x)
    assert patch(model, force=True).replaced[""] == "linear with activation"
    torch.testing.assert_close(model(x), wanted)
    with pytest.raises(AssertionError) as caught:
        model(x, shift=0)
    assert traceback.extract_tb(caught.tb)[-1].line == "assert shift"


def test_a_file_that_was_edited_after_its_import_is_not_believed(tmp_path):
    (file := tmp_path / "block.py").write_text(BLOCK)
    model, x = runpy.run_path(str(file))["make"](3), torch.randn(2, 8)
    wanted = model(x)
    file.write_text(BLOCK.replace("+ shift", "- shift"))
    assert patch(model, force=True).left == {"": "its forward has no source that matches it"}
    torch.testing.assert_close(model(x), wanted)


def test_what_the_parts_of_a_model_compute():
    gemma, gpt2 = make("gemma").model.layers[0], make("gpt2").transformer.h[0]
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    phi = transformers.models.phi3.modeling_phi3.Phi3MLP(transformers.Phi3Config(**sizes))
    for _ in range(2):
        assert formula_of(gemma.input_layernorm) == Norm("rms_norm", 1e-6, 1, "weight", None, (128,))
        assert formula_of(gemma.mlp.act_fn) == Activation("gelu_tanh")
        assert mlp_of(gemma.mlp) == MLP("gate_proj", "up_proj", "down_proj", "gelu_tanh")
        assert mlp_of(gpt2.mlp) == MLP(None, "c_fc", "c_proj", "gelu_tanh")
        assert mlp_of(phi) == MLP("gate_up_proj", "gate_up_proj", "down_proj", "silu", True)
        assert rotary_in(gemma.self_attn) == Rotary(2, False, 1, False, "element", False, False)
        assert formula_of(gpt2.mlp.c_fc) == Product("weight", "bias", True)
        assert mlp_of(gemma) is mlp_of(UsedTwice()) is rotary_in(gpt2.attn) is formula_of(gemma.mlp) is None
        patch(nn.ModuleList([gemma, gpt2, phi]), quantize="int8", skip="1.mlp.c_fc", force=True)


@each(
    "family, formula",
    [
        ("phi3", Rotary(2, False, 1, False, "element", True, False)),
        ("cohere", Rotary(2, False, 1, True, "element", False, True)),
        ("glm", Rotary(2, False, 1, True, "first half", True, False)),
        ("gpt_oss", Rotary(2, False, 1, False, "pair", False, False)),
        ("gptj", Rotary(1, True, 2, True, "pair", False, False)),
    ],
)
def test_the_forms_of_rotary_embedding(family, formula):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    assert rotary_of(module.apply_rotary_pos_emb) == formula


def test_a_model_without_weights_is_ready_for_them():
    reference = make()
    with torch.device("meta"):
        model = type(reference)(reference.config).eval()
        assert "meta" in patch(model, force=True).left["lm_head"]
    model.load_state_dict(reference.state_dict(), assign=True)
    model.model.rotary_emb = reference.model.rotary_emb
    with operations() as ran:
        assert_same_logits(model, reference)
    assert ran["gated_linear"] == LAYERS
