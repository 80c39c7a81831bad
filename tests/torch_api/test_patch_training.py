"""A patched model in training: its gradients, what it saves, and the logits that its loss did without."""

import copy
import io
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import gokern as gk
from gokern.torch import QuantizedLinear, patch
from gokern.torch._patching import logits, training
from support.harness import each
from support.models import LAYERS, VOCABULARY, make, operations, prompts, shaken, transformers, twins
from support.tensors import on_each_device

FUSED = "linear_cross_entropy_with_gradients"
_TINY = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_TINY |= {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0, "eos_token_id": 1}


def batch(device="cpu", **options):
    inputs = prompts(device, **{"padded": False} | options)
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"].roll(1, 1) == 0, -100)}


def patched_twins(*args, **settings):
    model, reference = twins(*args, use_cache=False, **settings)
    patch(model, force=True)
    return model.train(), reference.train()


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


def assert_trains_alike(model, reference, loss_of):
    losses = [loss_of(one) for one in (model, reference)]
    torch.testing.assert_close(*losses, rtol=1e-5, atol=1e-5)
    for loss in losses:
        loss.backward()
    torch.testing.assert_close(gradients(model), gradients(reference), rtol=1e-4, atol=1e-5)


@pytest.fixture
def reads():
    with mock.patch.object(logits.Head, "compute", autospec=True, side_effect=logits.Head.compute) as compute:
        yield compute


@on_each_device
@each(
    "family, settings",
    [
        ("gemma2", {"final_logit_softcapping": 0.5}),
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 3.0}),
        ("phi", {}),
        ("phi3", {}),
        ("qwen3", {}),
    ],
)
def test_a_head_with_a_softcap_a_scale_or_a_bias_is_fused(family, settings, device, reads):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_TINY | settings)
    reference = shaken(transformers.AutoModelForCausalLM.from_config(config)).to(device)
    model, inputs = copy.deepcopy(reference), batch(device, padded=True)
    patch(model, force=True)
    with operations() as ran:
        assert_trains_alike(model, reference, lambda one: one(**inputs).loss)
    assert ran[FUSED] == 1 and not reads.called
    ours, theirs = (one(**inputs).logits[inputs["attention_mask"].bool()] for one in (model, reference))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@each("keyword", ["num_items_in_batch", "shift_labels", "ignore_index", "logits_to_keep"])
def test_the_losss_keywords(keyword):
    inputs = batch()
    labels = inputs["labels"]
    inputs |= {
        "num_items_in_batch": {keyword: torch.tensor(70)},
        "shift_labels": {keyword: labels.flip(1)},
        "ignore_index": {keyword: int(labels[0, 3])},
        "logits_to_keep": {keyword: 4, "labels": labels[:, -4:]},
    }[keyword]
    with operations() as ran:
        assert_trains_alike(*patched_twins(), lambda one: 3 * one(**inputs).loss)
    assert ran[FUSED] == 1


def test_a_users_loss_function_and_a_hook_on_the_head_get_plain_logits():
    def own(logits, labels, **_):
        assert type(logits) is torch.Tensor
        return logits.square().mean()

    model, reference = patched_twins()
    hooks = [one.lm_head.register_forward_hook(lambda module, x, y: 2 * y) for one in (model, reference)]
    with operations() as ran:
        assert_trains_alike(model, reference, lambda one: one(**batch()).loss)
    assert (ran[FUSED], ran["cross_entropy"]) == (0, 1)
    for one, hook in zip((model, reference), hooks, strict=True):
        hook.remove()
        one.loss_function = own
    assert_trains_alike(model, reference, lambda one: one(**batch()).loss)


class _Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, values: values.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


class _Watching(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.head, self.how = nn.Linear(8, 5), how
        self.loss_function = pytest.importorskip("transformers.loss.loss_utils").ForCausalLMLoss

    def forward(self, x, labels):
        values = self.head(x)
        if self.how == "function":
            values = _Reversed.apply(values)
        if self.how == "hook":
            values.register_hook(torch.neg)
        values = values * 2.0
        return self.loss_function(values, labels, 5)


@each("how", [None, "function", "hook"])
def test_the_loss_is_fused_past_no_hook_or_autograd_function_of_the_models_own(how):
    torch.manual_seed(0)
    reference, x, labels = _Watching(how), torch.randn(2, 3, 8), torch.randint(5, (2, 3))
    model = copy.deepcopy(reference)
    patch(model, force=True)
    with operations() as ran:
        assert_trains_alike(model, reference, lambda one: one(x, labels))
    assert ran[FUSED] == (how is None)


def _written(values):
    values[:, 0] = 0
    return values.mul_(2).tanh().mean()


@each("use", ["torch", "gokern", "in place", "compiled"])
def test_another_loss_on_the_logits_has_its_gradient(use):
    second = {
        "torch": lambda values: (values.float() / 2).logsumexp(-1).square().mean(),
        "gokern": lambda values: gk.log_softmax(values)[..., 3].mean(),
        "in place": _written,
        "compiled": torch.compile(lambda values: values.softmax(-1).square().sum(), backend="aot_eager"),
    }[use]

    def loss_of(one):
        outputs = one(**batch())
        return outputs.loss + second(outputs.logits)

    assert_trains_alike(*patched_twins(), loss_of)


def test_the_logits_are_read_in_every_way_even_after_the_backward_pass():
    model, reference = patched_twins()
    wanted = reference(**batch()).logits.detach()

    def saved(values):
        torch.save(values, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    for read in (
        saved,
        copy.deepcopy,
        torch.from_dlpack,
        lambda values: torch.tensor(values.tolist()),
        lambda values: torch.from_numpy(values.double().cpu().numpy()).float(),
        lambda values: torch.cat([values, values])[:3],
    ):
        outputs = model(**batch())
        outputs.loss.backward()
        torch.testing.assert_close(read(outputs.logits.detach()), wanted, rtol=1e-4, atol=1e-4)
    assert f"{float(outputs.logits.detach()[0, 0, 0]):.4f}" in repr(outputs)
    with pytest.raises(RuntimeError, match="no gradient"):
        outputs.logits.retain_grad()
    with torch.no_grad():
        assert type(model(**batch()).logits) is torch.Tensor


@each("change", ["step", "data"])
def test_logits_that_were_not_read_before_the_weight_changed_raise(change):
    model, _ = patched_twins()
    read, unread = model(**batch()), model(**batch())
    before = read.logits + 0
    unread.loss.backward()
    if change == "step":
        torch.optim.AdamW(model.parameters(), fused=True).step()
    else:
        model.lm_head.weight.data[5, 7] += 1e-6
    assert torch.equal(read.logits, before) and unread.logits.shape == before.shape
    with pytest.raises(RuntimeError, match="has since been changed"):
        unread.logits.argmax(-1)


def saved_bytes(model, inputs):
    held, weights = {}, {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}

    def pack(tensor):
        held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(**inputs)
    return sum(storage.nbytes() for address, storage in held.items() if address not in weights)


def test_a_layer_saves_no_normalised_input_and_no_gated_value():
    found, inputs = [], batch()
    for layers in 1, 2:
        model, _ = patched_twins(num_hidden_layers=layers)
        found.append(saved_bytes(model, inputs) // 4)
    # The input and the sum; q, k, v, attention's result and its log-sum-exp; gate and up. Then the norms' weights.
    a_token = 2 * 128 + (128 + 64 + 64 + 128 + 2) + 2 * 192
    assert found[1] - found[0] == a_token * inputs["labels"].numel() + 2 * 128


@each("hooked", [False, True])
def test_a_gate_goes_into_its_products_unless_the_down_projection_is_hooked(hooked):
    model, reference = patched_twins(num_hidden_layers=1)
    if hooked:
        model.model.layers[0].mlp.down_proj.register_forward_hook(lambda *_: None)
    with mock.patch.object(training, "run", wraps=training.run) as run:
        assert_trains_alike(model, reference, lambda one: one(**batch()).loss)
    gates = [call.args[0] for call in run.call_args_list if call.args[0] not in ("linear", "rms_norm")]
    assert gates == ([] if hooked else ["gated_linear_forward", "gated_linear_backward"])


def test_torch_adds_joins_and_copies_no_activation_or_gradient_in_a_layer():
    class Passes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            announced = func is torch.ops.aten.copy_.default and args[0] is args[1]
            quiet = announced or func.is_view or "empty" in func.name() or "view" in func.name()
            if isinstance(result, torch.Tensor) and result.numel() >= 33 * 32 and not quiet:
                passes[-1].append(func.name())
            return result

    passes = []
    for layers in 1, 2:
        model, _ = patched_twins(num_hidden_layers=layers, mlp_bias=False)
        model(**batch())
        passes.append([])
        with Passes():
            model(**batch()).loss.backward()
    assert passes[0] and passes[0] == passes[1]


@on_each_device
@each("dtype", [torch.float32, torch.bfloat16])
@each("family", ["qwen3", "gpt2"])
def test_autocast_keeps_the_fusions_and_is_as_near_to_float32_as_torchs(family, dtype, device):
    quiet = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0} if family == "gpt2" else {}
    model, reference = patched_twins(family, device, dtype, **quiet)
    exact, inputs, outputs = copy.deepcopy(reference).float(), batch(device, padded=True), []
    exact(**inputs).loss.backward()
    model(**inputs)  # which probes its attention function
    with operations() as ran:
        for one in model, reference:
            with torch.autocast(torch.device(device).type, torch.bfloat16):
                outputs.append(one(**inputs))
            outputs[-1].loss.backward()
    assert (ran[FUSED], ran["attention"]) == (1, LAYERS)
    assert family == "gpt2" or ran["rms_norm"] + ran["add_rms_norm"] >= 3 * LAYERS - LAYERS * (dtype == torch.float32)
    assert [(each.loss.dtype, each.logits.dtype) for each in outputs] == [(torch.float32, torch.bfloat16)] * 2
    for name, wanted in gradients(exact).items():
        ours, torchs = ((gradients(one)[name] - wanted).norm() for one in (model, reference))
        assert ours <= 1.5 * torchs, name


@on_each_device
@each("reentrant", [False, True])
def test_checkpointing_repeats_dropout(reentrant, device):
    model, _ = patched_twins("llama", device, attention_dropout=0.3)
    whole = copy.deepcopy(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def loss_of(one):
        torch.manual_seed(2)
        return one(**batch(device, padded=True)).loss

    assert_trains_alike(model, whole, loss_of)


@each("frozen", ["down_proj", "gate_proj", "k_proj", "norm", "embed_tokens", "lm_head"])
def test_frozen_parts(frozen):
    model, reference = patched_twins()
    for name, parameter in [*model.named_parameters(), *reference.named_parameters()]:
        parameter.requires_grad_(frozen not in name)
    assert_trains_alike(model, reference, lambda one: one(**batch()).loss)


def test_a_normalised_input_that_was_written_since_is_saved():
    def halve(module, args, kwargs):
        kwargs["hidden_states"].mul_(0.5)

    model, reference = patched_twins()
    for one in model, reference:
        one.model.layers[0].self_attn.register_forward_pre_hook(halve, with_kwargs=True)
    assert_trains_alike(model, reference, lambda one: one(**batch()).loss)


def test_linear_layers_have_a_second_derivative():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1, bias=False))
    model, x = copy.deepcopy(reference), torch.randn(5, 6, requires_grad=True)
    patch(model, force=True)

    def penalty(one):
        return torch.autograd.grad(functional.softplus(one(x)).sum(), x, create_graph=True)[0].square().sum()

    assert_trains_alike(model, reference, penalty)


@each("how", ["whole", "lora", "lora over int4"])
def test_trainer_reaches_the_unpatched_losses_and_reads_no_logits(how, tmp_path, reads):
    peft = pytest.importorskip("peft")
    model, reference = twins(num_hidden_layers=1)
    patch(model, force=True, quantize="int4" if "int4" in how else None)
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedLinear):
            reference.get_submodule(name).weight = nn.Parameter(gk.dequantize(layer.weight))
    inputs, curves = batch(padded=True), []
    rows = [{name: values[i % 3] for name, values in inputs.items()} for i in range(8)]
    settings = {"max_steps": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 1}
    settings |= {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "report_to": [], "optim": "sgd"}
    settings |= {"learning_rate": 0.5, "gradient_checkpointing": True}
    for one in model, reference:
        if "lora" in how:
            torch.manual_seed(1)
            one = peft.get_peft_model(one, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
        trainer = transformers.Trainer(one, transformers.TrainingArguments(tmp_path, **settings), train_dataset=rows)
        trainer.train()
        curves.append(torch.tensor([[line["loss"], line["grad_norm"]] for line in trainer.state.log_history[:-1]]))
    torch.testing.assert_close(*curves, rtol=1e-4, atol=1e-4)
    assert curves[0][-1, 0] < curves[0][0, 0] - 0.1 and not reads.called


def test_accelerates_conversion_to_float32_reads_no_logits(reads):
    convert = pytest.importorskip("accelerate.utils").convert_to_fp32
    model = make(dtype=torch.bfloat16)
    patch(model, force=True)
    outputs = convert(model(**batch()))
    assert outputs.logits.dtype == torch.float32 and not reads.called
    assert torch.equal(outputs.logits, model(batch()["input_ids"]).logits.float())
