"""What people do with a patched model: undo, copy, save, edit, move, hook, compile and capture it."""

import copy
import inspect
import io
from unittest import mock

import pytest
import torch
from torch import distributed, nn

from gokern.torch import patch, unpatch
from gokern.torch._patching import training
from support.harness import each
from support.models import LAYERS, assert_same_logits, generated, logits, make, operations, prompts, transformers, twins
from support.tensors import on_each_device
from support.tracing import operators_in


def patched(*args, quantize=None, **kwargs):
    model, reference = twins(*args, **kwargs)
    patch(model, quantize=quantize, force=True)
    return model, reference


def is_fused(model):
    with operations() as ran:
        logits(model)
    return ran["gated_linear"] == ran["multi_linear"] == LAYERS


@each("family", ["llama", "gpt2", "bert"])
def test_unpatch_restores_every_bit_even_after_patching_twice(family):
    model, reference = twins(family)
    parameters = list(model.parameters())
    assert patch(model, force=True) == patch(model, force=True)
    unpatch(model)
    assert [type(module) for module in model.modules()] == [type(module) for module in reference.modules()]
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    assert [vars(module).keys() for module in model.modules()] == [vars(one).keys() for one in reference.modules()]
    assert torch.equal(logits(model), logits(reference))


def test_no_weight_moves_and_no_configuration_is_copied():
    model = make()
    config, said, state = model.config, model.config.to_dict(), model.state_dict()
    patch(model.model, force=True)
    assert all(module.config is config for module in model.modules() if hasattr(module, "config"))
    assert config.to_dict() == said and config._attn_implementation == "sdpa"
    assert all(tensor.is_set_to(state[name]) for name, tensor in model.state_dict().items())
    with operations() as ran:
        logits(type(model)(config))
    assert not ran


def test_tools_find_the_same_names_classes_and_signatures():
    for ours, theirs in zip(*(one.modules() for one in patched()), strict=True):
        assert isinstance(ours, type(theirs)) and str(type(ours)) == str(type(theirs))
        assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)


@each("quantize", [None, "int4"])
def test_copies_and_pickles_stay_patched(quantize):
    model, file = patched(quantize=quantize)[0], io.BytesIO()
    torch.save(model, file)
    for twin in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert [type(module) for module in twin.modules()] == [type(module) for module in model.modules()]
        assert is_fused(twin) and torch.equal(logits(twin), logits(model))


@each("family", ["llama", "qwen2", "gpt2"])
def test_save_pretrained_writes_an_ordinary_checkpoint(family, tmp_path):
    model, reference = patched(family)
    model.save_pretrained(tmp_path)
    assert "gokern" not in (tmp_path / "config.json").read_text()
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(reference))


@on_each_device
def test_safetensors_saves_and_loads_it(device, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    (model, reference), file = patched(device=device), str(tmp_path / "model")
    safetensors.save_model(model, file)
    torch.testing.assert_close(safetensors.load_file(file, device), dict(reference.state_dict()), rtol=0, atol=0)
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert not any(parameter.any() for parameter in model.parameters())
    safetensors.load_model(model, file)
    assert is_fused(model)
    assert_same_logits(model, reference)


def test_shared_memory_stays_shared():
    model, reference = patched()
    model.share_memory()
    assert all(parameter.is_shared() for parameter in model.parameters())
    assert_same_logits(model, reference)


def test_a_quantised_state_dict_loads_into_a_model_patched_alike():
    model, other = patched("qwen2", quantize="int4")[0], make("qwen2")
    for parameter in other.parameters():
        parameter.data.mul_(0.5)
    patch(other, quantize="int4", force=True)
    other.load_state_dict(model.state_dict())
    assert is_fused(other) and torch.equal(logits(other), logits(model))


EDITS = {
    "in place": lambda block, name: getattr(block, name).weight.data.mul_(2),
    "new data": lambda block, name: setattr(getattr(block, name).weight, "data", getattr(block, name).weight * 2),
    "new bias": lambda block, name: setattr(
        getattr(block, name), "bias", nn.Parameter(torch.ones(getattr(block, name).out_features))
    ),
    "adapter": lambda block, name: setattr(block, name, nn.Sequential(getattr(block, name), nn.Tanh())),
    "hook": lambda block, name: getattr(block, name).register_forward_hook(lambda module, args, result: result * 2),
    "pre-hook": lambda block, name: getattr(block, name).register_forward_pre_hook(lambda module, args: args[0] * 2),
}


@each("edit", EDITS)
def test_a_later_edit_of_a_fused_part_takes_effect(edit):
    model, reference = patched()
    for part in "self_attn.k_proj", "self_attn.q_proj", "mlp.up_proj", "mlp.gate_proj", "mlp.down_proj":
        (block, name), before = part.split("."), logits(model)
        for each_model in model, reference:
            EDITS[edit](each_model.model.layers[0].get_submodule(block), name)
        assert not torch.allclose(logits(model), before, atol=1e-3)
        assert_same_logits(model, reference)


def test_a_later_parametrisation_survives_patch_and_unpatch():
    model, reference = patched()
    for name in "model.layers.0.mlp.up_proj", "model.norm":
        nn.utils.parametrizations.weight_norm(model.get_submodule(name))
    assert "model.norm" not in patch(model, force=True).replaced
    assert_same_logits(model, reference)
    unpatch(model)
    assert_same_logits(model, reference)


def test_a_later_parametrisation_runs_once_in_a_call():
    """Spectral norm takes a step each time that its weight is read."""
    model, calls = make(), []
    patch(model)
    layer = model.model.layers[0].mlp.up_proj
    nn.utils.parametrize.register_parametrization(layer, "weight", counted := nn.Identity())
    counted.register_forward_hook(lambda *_: calls.append(1))
    logits(model)
    assert len(calls) == 1


@each("quantize", [None, "int8"])
def test_a_layer_that_has_no_shape_yet_is_left(quantize):
    model = nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 4))
    assert list(patch(model, quantize=quantize, force=True).replaced) == ["1"]
    assert model(torch.ones(2, 5)).shape == (2, 4)


@pytest.mark.parametrize(
    "change", [lambda mixed: mixed.mean(1, keepdim=True), torch.Tensor.half], ids=["shape", "type"]
)
def test_a_hook_may_give_attention_a_result_of_another_shape_or_type(change):
    model, reference = patched()
    for each_model in model, reference:
        attention = each_model.model.layers[0].self_attn
        attention.register_forward_hook(lambda module, args, result: (change(result[0].fill_(0.25)), None))
    assert_same_logits(model, reference, prompts(padded=False))


def test_hooks_see_every_module():
    model, reference = patched()
    seen = {model: set(), reference: set()}
    for each_model, names in seen.items():
        for name, module in each_model.named_modules():
            module.register_forward_hook(lambda *_, name=name, names=names: names.add(name))
        logits(each_model)
    assert seen[model] == seen[reference]


def test_hidden_states_are_still_recorded():
    with torch.no_grad():
        ours, torchs = (each(**prompts(padded=False), output_hidden_states=True).hidden_states for each in patched())
    assert len(ours) == LAYERS + 1
    torch.testing.assert_close(ours, torchs, rtol=1e-4, atol=1e-4)


@on_each_device
def test_moving_and_casting_keep_the_fusions(device):
    model, reference = (each.to(device, torch.float64) for each in patched())
    assert is_fused(model)
    assert_same_logits(model, reference)


@on_each_device
def test_inference_mode_and_autocast(device):
    with torch.inference_mode():
        model, reference = patched(device=device)
        assert is_fused(model)
        assert_same_logits(model, reference)
        exact = logits(reference)
        with torch.autocast(device, torch.bfloat16):
            ours, torchs = logits(model), logits(reference)
    assert ours.dtype == torchs.dtype and (ours - exact).abs().max() <= 2 * (torchs - exact).abs().max()


@on_each_device
@each("quantize", [None, "int4"])
def test_it_compiles_whole_and_keeps_its_fusions(quantize, device):
    (model, _), inputs, targets = patched(device=device, quantize=quantize, num_hidden_layers=1), prompts(device), []

    def backend(graph, example_inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    torch.compiler.reset()
    assert torch.equal(logits(torch.compile(model, fullgraph=True, backend=backend), inputs), logits(model, inputs))
    names = "multi_linear", "rotary", "attention", "add_rms_norm", "gated_linear"
    assert [targets.count(f"gokern.{name}.default") for name in names] == [1, 2, 1, 1, 1]


def test_a_compiled_block_that_trains_does_not_multiply_again():
    mlps, targets = [each.model.layers[0].mlp for each in patched(num_hidden_layers=1)], []

    def backend(graph, example_inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    torch.compiler.reset()
    x = torch.randn(2, 128)
    for mlp in torch.compile(mlps[0], fullgraph=True, backend=backend), mlps[1]:
        mlp(x).sum().backward()
    assert "gokern.multi_linear.default" in targets and "gokern.gated_linear.default" not in targets
    torch.testing.assert_close(*([weight.grad for weight in mlp.parameters()] for mlp in mlps), rtol=1e-4, atol=1e-4)


@each("family", ["gemma", "gpt2"])
def test_a_compiled_block_notices_a_replaced_forward(family, monkeypatch):
    model, reference = patched(family, num_hidden_layers=1)
    ours, theirs = (next(m for m in each.modules() if "MLP" in type(m).__name__) for each in (model, reference))
    torch.compiler.reset()
    compiled, x = torch.compile(ours, fullgraph=True, backend="eager"), torch.randn(2, 128)
    torch.testing.assert_close(compiled(x), theirs(x), rtol=1e-4, atol=1e-4)
    monkeypatch.setattr(type(theirs), "forward", lambda self, x: x + 1)
    assert torch.equal(compiled(x), x + 1)


def test_it_exports():
    (model, reference), inputs = patched(num_hidden_layers=1, use_cache=False), prompts()
    program = torch.export.export(model, (), inputs)
    assert {"multi_linear", "gated_linear", "rotary", "attention"} <= set(operators_in(program))
    assert_same_logits(program.module(), reference, inputs)


def test_fully_shard_and_then_a_move(monkeypatch):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (model, reference), inputs = patched(), prompts(padded=False)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh, layers = distributed.device_mesh.init_device_mesh("cpu", (1,)), model.model.layers
        for unit in layers[0].mlp.up_proj, layers[1].mlp, *layers, model:
            fully_shard(unit, mesh=mesh)
        with mock.patch.object(training, "products", wraps=training.products) as products:
            for one in model.to("cpu"), reference:
                one(**inputs, labels=inputs["input_ids"]).loss.backward()
        assert [len(call.args[1]) for call in products.call_args_list] == [3, 1, 1, 1, 3, 1, 2]  # of weights
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad, rtol=1e-4, atol=1e-5)
    finally:
        distributed.destroy_process_group()


def test_torchao_quantises_it():
    torchao, (model, reference) = pytest.importorskip("torchao.quantization"), patched()
    exact = logits(model)
    for one in model, reference:
        torchao.quantize_(one, torchao.Int8WeightOnlyConfig())
    assert not torch.allclose(logits(model), exact, atol=1e-3)
    assert_same_logits(model, reference)


def in_a_child(rank, model, wanted):
    assert is_fused(model) and torch.equal(logits(model), wanted)


@pytest.mark.slow_build
def test_it_goes_to_a_spawned_process():
    model, _ = patched()
    torch.multiprocessing.spawn(in_a_child, (model, logits(model)), daemon=True)


@on_each_device
def test_the_joined_operator_of_stored_programs(device):
    joined, x = torch.randn(12, 8, device=device), torch.randn(2, 3, 8, device=device).transpose(0, 1)
    first, second, third = joined.split([2, 4, 6])
    for weights in [first, second, third], [second, third], [third, first], [first, second.clone()]:
        args = x, weights, [torch.randn(len(weight), device=device) for weight in weights], ""
        wanted = nn.functional.linear(x, torch.cat(weights), torch.cat(args[2]))
        torch.testing.assert_close(torch.ops.gokern.joined_linear(*args), wanted)
    assert set(torch.library.opcheck(torch.ops.gokern.joined_linear.default, args).values()) == {"SUCCESS"}


@pytest.mark.gpu("torch")
@each("quantize", [None, "int4"])
def test_a_captured_step_replays_as_the_cache_grows(quantize):
    model, _ = patched(device="cuda", quantize=quantize)
    inputs, graph = prompts("cuda", padded=False), torch.cuda.CUDAGraph()
    cache = transformers.StaticCache(model.config, max_cache_len=32)
    with torch.no_grad():
        token = model(inputs["input_ids"], past_key_values=cache).logits[:, -1:].argmax(-1)
        tokens = [inputs["input_ids"], token.clone()]
        with torch.cuda.graph(graph):
            token.copy_(model(token, past_key_values=cache).logits.argmax(-1))
    for _ in range(7):
        graph.replay()
        tokens.append(token.clone())
    assert torch.cat(tokens, 1).tolist() == generated(model, inputs)
