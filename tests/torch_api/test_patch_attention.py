"""What a patched model's attention gives the kernels, and when it is left to the model's own function."""

import copy
import functools

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import gokern as gk
from gokern.torch import patch
from gokern.torch._patching import attending, attention, paged
from gokern.torch._patching.lazy import Lazy
from support.harness import each
from support.tensors import on_each_device

transformers = pytest.importorskip("transformers")

LENGTH, WINDOW = 9, 4
_COMMON = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
_COMMON |= {"num_attention_heads": 4, "pad_token_id": 0, "eos_token_id": None, "bos_token_id": None}
_DECODER = {"num_key_value_heads": 2, "head_dim": 8}
_SETTINGS = {
    "llama": _DECODER,
    "gemma2": _DECODER | {"sliding_window": WINDOW, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8},
    "gpt_oss": _DECODER | {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 1},
    "gemma3_text": _DECODER | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
    "bert": {},
}
DECODERS = [("llama", "sdpa"), ("gemma3_text", "sdpa"), ("gemma2", "eager"), ("gpt_oss", "eager")]


def twins(family, implementation, device="cpu"):
    """Return a patched model and an unpatched one."""
    config = transformers.AutoConfig.for_model(family, initializer_range=0.3, **_COMMON | _SETTINGS[family])
    auto = transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    reference = auto.from_config(config, attn_implementation=implementation).eval().to(device)
    model = copy.deepcopy(reference)
    patch(model, force=True)
    return model, reference


def text(padding="none", device="cpu"):
    ids, place = torch.randint(1, 50, (3, LENGTH), generator=torch.Generator().manual_seed(1)), torch.arange(LENGTH)
    cut = torch.tensor([[0], [5], [1]])
    mask = {"none": place >= 0 * cut, "left": place >= cut, "right": place < LENGTH - cut, "holes": place != cut + 1}
    return {"input_ids": ids.to(device), "attention_mask": mask[padding].long().to(device)}


@torch.no_grad()
def assert_same(model, reference, inputs):
    valid = inputs.get("attention_mask", inputs["input_ids"]).bool()
    found = model(**inputs).logits
    assert found.isfinite().all()
    torch.testing.assert_close(found[valid], reference(**inputs).logits[valid], rtol=1e-4, atol=1e-4)


@pytest.fixture
def calls(monkeypatch):
    """The name and keywords of each call of a kernel."""
    seen = []

    def watch(name, *args, **options):
        seen.append((name, options))
        return getattr(gk, name)(*args, **options)

    for module in attending, attention, paged:
        for name in {"attention", "attention_varlen", "paged_attention", "write_cache"} & vars(module).keys():
            monkeypatch.setattr(module, name, functools.partial(watch, name))
    return seen


def has_no_dense_mask(calls):
    return calls and all(options.get("mask") is None or options["mask"].size(2) == 1 for _, options in calls)


@on_each_device
@each("case", [*DECODERS, ("bert", "sdpa"), ("bert", "eager")])
def test_padding_and_windows_need_no_dense_mask(case, device, calls):
    model, reference = twins(*case, device)
    for padding in "none", "left", "right", "holes":
        calls.clear()
        assert_same(model, reference, text(padding, device))
        assert len(calls) == 2 and has_no_dense_mask(calls)
        assert calls[0][1]["window"] == (WINDOW if "sliding_window" in _SETTINGS[case[0]] else None)
        if padding == "right" and case[1] == "sdpa":
            assert calls[1][1]["mask"] is None and calls[1][1]["kv_lengths"].tolist() == [9, 4, 8]
    assert model.config._attn_implementation == case[1]


@on_each_device
@each("case", DECODERS[::2])
def test_packed_sequences_become_offsets_and_still_train(case, device, calls):
    model, reference = twins(*case, device)
    positions = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 0, 1], list(range(LENGTH)), [0, 1, 0, 1, 2, 3, 4, 5, 6]])
    inputs = {"input_ids": text(device=device)["input_ids"], "position_ids": positions.to(device), "use_cache": False}
    assert_same(model, reference, inputs)
    assert [name for name, _ in calls] == ["attention_varlen"] * 2
    for one in model, reference:
        one(**inputs, labels=inputs["input_ids"]).loss.backward()
    assert [name for name, _ in calls[-2:]] == ["attention_varlen"] * 2
    gradients = [[parameter.grad for parameter in one.parameters()] for one in (model, reference)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@on_each_device
@each("case", [DECODERS[0], DECODERS[2]])
@each("static", [False, True])
@torch.no_grad()
def test_a_cache_is_filled_in_pieces(case, static, device, calls):
    models, inputs = twins(*case, device), text("left", device)
    kind = functools.partial(transformers.StaticCache, max_cache_len=12) if static else transformers.DynamicCache
    caches = [kind(config=one.config) for one in models]
    for start, end in (0, 2), (2, 3), (3, 6), (6, 7), (7, 9):
        ids, mask = inputs["input_ids"][:, start:end], inputs["attention_mask"][:, :end]
        found = [one(ids, mask, past_key_values=cache).logits for one, cache in zip(models, caches, strict=True)]
        torch.testing.assert_close(*[logits[mask[:, start:].bool()] for logits in found], rtol=1e-4, atol=1e-4)
    assert len(calls) == 10 and has_no_dense_mask(calls)


@each("case", [DECODERS[0], DECODERS[2]])
def test_a_hook_gets_the_dense_mask_and_may_change_it(case):
    models, seen = twins(*case), []

    def hide_a_key(module, args, kwargs):
        mask = kwargs["attention_mask"]
        seen.append(mask.tolist())
        if mask.dtype != torch.bool:
            mask[..., 6:, 6] = -30.0

    for one in models:
        one.model.layers[0].self_attn.register_forward_pre_hook(hide_a_key, with_kwargs=True)
    assert_same(*models, text("left"))
    assert seen[0] == seen[1]


def test_masks_that_we_cannot_describe_are_made_as_ever():
    masking, (model, _) = transformers.masking_utils, twins("llama", "sdpa")
    maker, args = attention.substitute(masking.create_causal_mask, True), (model.config, torch.ones(3, LENGTH, 32))
    assert maker(*args, None, None) is None
    padding = text("left")["attention_mask"]
    assert isinstance(maker(*args, padding, None), Lazy)
    for options in {"or_mask_function": lambda b, h, q, k: k == 7}, {"and_mask_function": lambda b, h, q, k: k != 7}:
        found = maker(*args, padding, None, **options)
        assert type(found) is torch.Tensor and found.equal(masking.create_causal_mask(*args, padding, None, **options))
    assert maker(*args, found, None) is found


@each("way", ["keyword", "config", "hook", "direct"])
@torch.no_grad()
def test_attentions_are_returned_however_they_are_asked_for(way, calls):
    found = []
    for one in twins("gemma2", "eager"):
        block = one.model.layers[0].self_attn
        if way == "direct":
            x = torch.randn(1, 3, 32, generator=torch.Generator().manual_seed(0))
            found.append(block(x, one.model.rotary_emb(x, torch.arange(3)[None]), None)[1] + 0)
        elif way == "hook":
            block.register_forward_hook(lambda module, args, output: found.append(output[1]))
            one(**text())
        else:
            one.config.output_attentions = way == "config"
            found.append(one(**text(), **{"output_attentions": True} if way == "keyword" else {}).attentions[1])
    assert type(found[0]) is torch.Tensor and len(calls) == (way in ("hook", "direct"))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_an_eager_function_that_computes_something_else_is_kept(monkeypatch, calls):
    source = transformers.models.llama.modeling_llama
    model, reference = twins("llama", "eager")
    doubled = "def eager_attention_forward(m, q, *a, f=eager_attention_forward, **k): return f(m, 2 * q, *a, **k)"
    monkeypatch.setattr(source, "eager_attention_forward", source.eager_attention_forward)
    exec(doubled, vars(source))
    state = torch.get_rng_state()
    assert_same(model, reference, text("left"))
    assert not calls and torch.get_rng_state().equal(state)


EAGER = """def eager_attention_forward(module, q, k, v, mask, scaling=None, theirs=eager_attention_forward, **options):
    {}
    return theirs(module, q, k, v, mask, scaling=scaling, **options)
"""
ODDITIES = {
    "is_causal": "if mask is None and module.is_causal: mask = q.new_full((q.size(2), k.size(2)), -1e9).triu(1)",
    "position_ids": "q = q + options['position_ids'][:, None, :, None] if 'position_ids' in options else q",
    "scaling": "scaling = 1.0",
}


@each("oddity", ODDITIES)
@torch.no_grad()
def test_an_eager_function_that_reads_other_arguments_is_kept(oddity, monkeypatch):
    """Whisper scales its queries itself."""
    source = transformers.models.whisper.modeling_whisper
    monkeypatch.setattr(source, "eager_attention_forward", source.eager_attention_forward)
    exec(EAGER.format(ODDITIES[oddity]), vars(source))
    config = transformers.WhisperConfig(attn_implementation="eager")
    block, x = source.WhisperAttention(16, 2, is_causal=True, config=config), torch.randn(1, 5, 16)
    wanted = block(x, position_ids=torch.arange(5)[None])[0]
    patch(block, force=True)
    torch.testing.assert_close(block(x, position_ids=torch.arange(5)[None])[0], wanted)


@each("implementation", ["sdpa", "eager"])
@each("padding", ["left", "right"])
@torch.no_grad()
def test_a_sequence_that_is_all_padding_is_attended_as_unpatched(implementation, padding):
    """In cross-attention, its queries are real tokens."""
    inputs = text(padding)
    inputs["attention_mask"][1] = 0
    found = [one(**inputs).logits for one in twins("bert", implementation)]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@each("replaced", ["interface", "eager", "torch"])
def test_a_function_that_someone_has_replaced_is_still_called(replaced, monkeypatch, calls):
    """Context parallelism replaces torch's."""
    model, reference = twins("llama", "eager" if replaced == "eager" else "sdpa")
    table, name = {
        "interface": (transformers.AttentionInterface._global_mapping, "sdpa"),
        "eager": (vars(transformers.models.llama.modeling_llama), "eager_attention_forward"),
        "torch": (vars(functional), "scaled_dot_product_attention"),
    }[replaced]
    original, seen = table[name], []
    theirs = functools.wraps(original)(lambda *args, **options: seen.append(1) or original(*args, **options))
    monkeypatch.setitem(table, name, theirs)
    assert_same(model, reference, text("left"))
    assert len(seen) == 4 and not calls


@each("implementation", ["sdpa", "eager"])
def test_unknown_arguments_and_eager_dropout_go_to_the_original(implementation, calls):
    model, reference = twins("llama", implementation)
    assert_same(model, reference, text("left") | {"unheard_of": 1})
    assert not calls
    for layer in model.train().model.layers:
        layer.self_attn.attention_dropout = 0.5
    model(**text())
    assert [options["dropout"] for _, options in calls] == ([0.5] * 2 if implementation == "sdpa" else [])


@on_each_device
@each("family", ["gemma2", "gpt_oss"])
def test_the_attention_named_gokern_computes_softcap_and_sinks(family, device, calls):
    model, reference = twins(family, "eager", device)
    model.set_attn_implementation("gokern")
    for padding in "none", "left":
        assert_same(model, reference, text(padding, device) | {"unheard_of": 1})
        assert not calls
        assert_same(model, reference, text(padding, device))
        assert len(calls) == 2 and has_no_dense_mask(calls)
        calls.clear()


@on_each_device
@each("case", [DECODERS[1], DECODERS[3], ("gpt_oss", "gokern")])
def test_generate_batch_runs_on_the_ragged_kernels(case, device, calls):
    gathers = "paged|sdpa" not in transformers.AttentionInterface()  # later releases read the pages themselves
    if gathers and case[1] == "gokern":
        pytest.skip("this release of transformers takes only its own attention in continuous batching")
    model, reference = twins(case[0], case[1].replace("gokern", "eager"), device)
    model.set_attn_implementation(case[1])
    prompts = [row[:length] for row, length in zip(text()["input_ids"].tolist(), (9, 1, 6), strict=True)]
    settings = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1, pad_token_id=0)

    def generated(one):
        room = transformers.ContinuousBatchingConfig(block_size=4, num_blocks=32, max_batch_tokens=7)
        results = one.generate_batch(prompts, settings, continuous_batching_config=room, progress_bar=False)
        return sorted((result.prompt_ids, result.generated_tokens) for result in results.values())

    found = generated(model)
    assert found == generated(reference) and [len(tokens) for _, tokens in found] == [4] * 3
    assert {name for name, _ in calls} >= ({"attention_varlen"} if gathers else {"write_cache", "paged_attention"})
    assert model.config._attn_implementation == case[1]


@on_each_device
def test_torchs_own_function_is_served(device, calls):
    ours, theirs = attention.substitute(functional.scaled_dot_product_attention, True), torch._C._nn
    q, k, v = torch.randn(2, 5, 3, 4, 8, device=device).permute(2, 0, 3, 1, 4)
    cases = [{}, {"is_causal": True, "scale": 0.7}, {"attn_mask": torch.randn(4, 5, 5, device=device)}]
    for options in cases:
        found = ours(q, k, v, **options)
        torch.testing.assert_close(found, theirs.scaled_dot_product_attention(q, k, v, **options))
        assert found.transpose(1, 2).is_contiguous()
    assert len(calls) == len(cases)
    with pytest.raises(RuntimeError):
        ours(q, k[:, :2], v[:, :2])
    assert ours(q[0], k[0], v[0]).shape == q[0].shape
    assert attention.substitute(functional.scaled_dot_product_attention)(q, k, v).shape == q.shape
    assert len(calls) == len(cases)
    assert ours(q, k, v, None, 0.5).shape == q.shape and calls[-1][1]["dropout"] == 0.5


def test_flops_are_counted_as_unpatched():
    counts = []
    for one in twins("gemma2", "eager"):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            one(**text("left"))
        counts.append(counter.get_flop_counts()["Global"])
    assert torch.ops.gokern.attention in counts[0] and sum(counts[0].values()) == sum(counts[1].values())


@pytest.mark.gpu("torch")
@each("case", DECODERS[::2])
@torch.no_grad()
def test_on_hopper_16_bits_need_no_force_and_float32_stays_with_torch(case, calls):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    (model, reference), inputs = twins(*case, "cuda"), text("left", "cuda")
    patch(model)
    exact, valid = model(**inputs).logits, inputs["attention_mask"].bool()
    assert not calls
    ours, theirs = [(one.half()(**inputs).logits - exact)[valid].norm() for one in (model, reference)]
    assert len(calls) == 2 and has_no_dense_mask(calls) and ours < 3 * theirs


@each("whole", [True, False])
def test_a_model_or_a_layer_alone_compiles_without_a_break(whole):
    (model, reference), targets = twins("gemma2", "eager"), []

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    (model if whole else model.model.layers[0]).compile(fullgraph=True, backend=backend)
    assert_same(model, reference, text("left"))
    assert targets.count("gokern.attention.default") == 1 + whole
