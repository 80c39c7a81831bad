"""A patched model's `generate`: what the decoder runs, what is handed over, and that both are right."""

import copy
import functools
import gc
import logging
import pickle
import weakref

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama

from gokern.torch import patch, unpatch
from gokern.torch._generation import loops, verification
from support.models import transformers

from .models import VOCABULARY, jobs, make, on_gpu, padded, prompts, twins

INPUTS = padded(prompts())
WIDTH = INPUTS["input_ids"].size(1)
DEVICES = ["cpu", on_gpu("cuda")]


def run(model, inputs=INPUTS, **options):
    torch.manual_seed(0)
    moved = {name: value.to(model.device) for name, value in inputs.items()}
    return model.generate(**moved, **({} if "max_length" in options else {"max_new_tokens": 8}) | options)


def assert_same(model, reference, mode, inputs=INPUTS, **options):
    with jobs() as modes:
        found = run(model, inputs, **options)
    assert modes == [mode] * bool(mode)
    assert found.dtype == torch.int64 and found.tolist() == run(reference, inputs, **options).tolist()


@functools.cache
def shared(device="cpu"):
    model, reference = twins(device=device)
    return model, reference.to(device)


@functools.cache
def ends():
    """Return tokens that end the three sequences at different steps."""
    new = run(make())[:, WIDTH:].tolist()
    return [new[0][1], new[1][3], new[2][5]]


def no_even_tokens(ids, scores):
    return scores.index_fill(1, torch.arange(0, VOCABULARY, 2, device=scores.device), -torch.inf)


def first_row_is_long(ids, scores):
    return (torch.arange(len(ids), device=ids.device) == 0) & (ids.size(1) > WIDTH + 2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "mode, options",
    [
        ("device", {"max_length": WIDTH + 3, "use_cache": False}),
        ("device", {"eos_token_id": 1, "pad_token_id": 1}),
        ("device", {"eos_token_id": 3, "pad_token_id": 1}),
        ("device", {"eos_token_id": 3, "min_new_tokens": 3}),
        ("device", {"eos_token_id": 3, "min_length": WIDTH + 4, "repetition_penalty": 1.5}),
        ("device", {"repetition_penalty": 0.2}),  # which draws out the padding's token too
        ("device", {"do_sample": True, "top_k": 1, "temperature": 0.7, "num_return_sequences": 2}),
        ("device", {"do_sample": True, "top_k": None, "top_p": 1e-4}),
        ("device", {"do_sample": True, "top_k": None, "min_p": 1.0}),
        ("stepwise", {"logits_processor": [no_even_tokens], "eos_token_id": 3}),
        ("stepwise", {"logits_processor": [no_even_tokens], "do_sample": True, "num_return_sequences": 2}),
        ("stepwise", {"logits_processor": [transformers.MinLengthLogitsProcessor(99, 5)], "eos_token_id": 1}),
        ("stepwise", {"stopping_criteria": [first_row_is_long]}),
        ("stepwise", {"stopping_criteria": [first_row_is_long], "eos_token_id": 1, "pad_token_id": 1}),
        ("stepwise", {"no_repeat_ngram_size": 1}),
    ],
)
def test_options(device, mode, options):
    if "eos_token_id" in options:
        options = options | {"eos_token_id": ends()[: options["eos_token_id"]]}
    if device == "cuda" and isinstance(options.get("logits_processor", [0])[0], transformers.LogitsProcessor):
        options["logits_processor"] = [transformers.MinLengthLogitsProcessor(99, 5, device)]
    assert_same(*shared(device), mode, **options)


@pytest.mark.parametrize("device", DEVICES)
def test_sampling_follows_the_seed_and_the_distribution(device):
    model, reference = shared(device)
    one = {"input_ids": INPUTS["input_ids"][:1, :2]}
    options = {"do_sample": True, "temperature": 0.4, "top_k": 6, "top_p": 0.9, "max_new_tokens": 1}
    drawn = run(model, one, num_return_sequences=400, **options)
    assert torch.equal(drawn, run(model, one, num_return_sequences=400, **options))
    assert not torch.equal(drawn, model.generate(one["input_ids"].to(device), num_return_sequences=400, **options))
    wanted = run(reference, one, return_dict_in_generate=True, output_scores=True, **options).scores[0][0].softmax(0)
    shares = drawn[:, -1].bincount(minlength=VOCABULARY) / 400
    assert ((shares - wanted).abs() <= 4 * (wanted * (1 - wanted) / 400).sqrt()).all()


def test_greedy_decoding_and_patching_leave_the_generator_alone(monkeypatch):
    monkeypatch.setattr(verification, "_verdicts", {})
    model, state = make(), torch.get_rng_state()
    patch(model, force=True)
    model.generate(**INPUTS, max_new_tokens=2)
    assert torch.equal(torch.get_rng_state(), state)


class Streamer(list):
    def put(self, tokens):
        self.append((tokens.tolist(), tokens.device.type))

    def end(self):
        self.append("end")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"logits_processor": [lambda ids, scores: scores]}])
def test_streamers_and_stretches(device, options, monkeypatch):
    """The text is longer than the first job's cache."""
    monkeypatch.setattr(loops, "_FOR_THE_BATCH", 2)
    monkeypatch.setattr(loops, "_FOR_EACH", 2)
    inputs = {name: value[:, -2:] for name, value in INPUTS.items()}
    end = run(shared()[1], inputs)[0, 5].item()
    options = options | {"eos_token_id": end, "min_new_tokens": 3, "repetition_penalty": 1.1}
    streamers = Streamer(), Streamer()
    with jobs() as modes:
        results = [
            run(each, inputs, streamer=to, **options) for each, to in zip(shared(device), streamers, strict=True)
        ]
    assert len(modes) > 1 and torch.equal(*results) and streamers[0] == streamers[1]


def test_a_huge_allowance_of_tokens_costs_nothing():
    assert_same(*shared(), "device", max_new_tokens=10**9, eos_token_id=ends())


@pytest.mark.parametrize("device", DEVICES)
def test_a_returned_dict_has_scores_and_a_cache_that_goes_on(device):
    model, reference = twins("qwen2", device)
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True, "repetition_penalty": 2.0}
    found, wanted = run(model, **options), run(reference.to(device), **options)
    assert type(found) is type(wanted) and found.keys() == wanted.keys()
    for name in "sequences", "scores", "logits":
        torch.testing.assert_close(found[name], wanted[name], atol=1e-3, rtol=0)
    mask = nn.functional.pad(INPUTS["attention_mask"], (0, 8), value=1)
    longer = {"input_ids": found.sequences, "attention_mask": mask}
    assert torch.equal(*(run(reference, longer, past_key_values=each.past_key_values) for each in (found, wanted)))


def assert_handed_over(model, reference, caplog, words, inputs=INPUTS, **options):
    with caplog.at_level(logging.INFO, "gokern"):
        assert_same(model, reference, None, inputs, **options)
    assert words in caplog.text


HOLES = INPUTS["attention_mask"].index_fill(1, torch.tensor(7), 0)


@pytest.mark.parametrize(
    "words, inputs, options",
    [
        ("beam search", {}, {"num_beams": 2}),
        ("assisted", padded(prompts(1)), {"prompt_lookup_num_tokens": 2}),
        ("cache is given or named", {}, {"cache_implementation": "static", "disable_compile": True}),
        ("more than padding", {"attention_mask": HOLES}, {}),
        ("more than padding", {"attention_mask": INPUTS["attention_mask"].flip(1)}, {}),
        ("position_ids", {"position_ids": 2 * torch.arange(WIDTH).expand(3, -1)}, {}),
        ("inputs_embeds", {"inputs_embeds": torch.linspace(-1, 1, 3 * WIDTH * 128).view(3, WIDTH, 128)}, {}),
    ],
)
def test_calls_that_are_handed_over(words, inputs, options, caplog):
    assert_handed_over(*shared(), caplog, words, INPUTS | inputs, **options)


def test_a_given_cache_is_filled_and_hidden_states_are_returned():
    model, _ = twins()
    with jobs() as modes:
        run(model, past_key_values=(cache := transformers.DynamicCache()))
        assert len(run(model, return_dict_in_generate=True, output_hidden_states=True).hidden_states) == 8
        with torch.autocast("cpu"):
            run(model, max_new_tokens=1)
        assert not modes and cache.get_seq_length() == WIDTH + 7
        run(model)  # despite the hooks that transformers has left
    assert modes == ["device"]


def attention(model):
    return model.model.layers[1].self_attn


def subclass(module):
    module.__class__ = type("Mine", (type(module),), {})


def wrap(module):
    forward = module.forward
    module.forward = lambda x: -forward(x)


@pytest.mark.parametrize(
    "words, change",
    [
        ("layers.1.self_attn.o_proj has a hook", lambda m: attention(m).o_proj.register_forward_hook(lambda *a: -a[2])),
        ("layers.0 has a hook", lambda m: m.model.layers[0].register_forward_pre_hook(lambda _, x: (-x[0],))),
        ("layers.0.mlp has had its forward wrapped", lambda m: wrap(m.model.layers[0].mlp)),
        ("layers.0.mlp is a", lambda m: subclass(m.model.layers[0].mlp)),
        ("model.norm is a", lambda m: setattr(m.model, "norm", nn.Identity())),
        ("model.norm is a", lambda m: setattr(m.model.norm, "variance_epsilon", 3.0)),
        ("head: ", lambda m: setattr(m.lm_head, "weight", nn.Parameter(m.lm_head.weight[:200]))),
        ("max_norm", lambda m: setattr(m.model.embed_tokens, "max_norm", 0.5)),
        ("training mode", lambda m: setattr(attention(m).train(), "attention_dropout", 1e-30)),
        ("other windows", lambda m: setattr(m.config, "sliding_window", 99)),
    ],
)
def test_models_that_are_handed_over(words, change, caplog):
    model, reference = twins()
    run(model, max_new_tokens=1)
    change(model), change(reference)
    assert_handed_over(model, reference, caplog, words)


@pytest.mark.parametrize(
    "owner, name",
    [
        (modeling_llama, "rotate_half"),
        (modeling_llama, "create_causal_mask"),
        (modeling_llama.LlamaMLP, "forward"),
        (modeling_llama.LlamaForCausalLM, "prepare_inputs_for_generation"),
    ],
)
def test_replaced_code_is_run_until_it_is_put_back(owner, name, monkeypatch, caplog):
    original = getattr(owner, name)
    with monkeypatch.context() as during:
        during.setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs)))
        assert_handed_over(*shared(), caplog, f"{name} has been replaced", max_new_tokens=2)
    assert_same(*shared(), "device", max_new_tokens=2)


def test_hooks_on_all_modules_and_dispatch_modes_see_the_call(caplog):
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_handed_over(*shared(), caplog, "hook on all modules", max_new_tokens=1)
    with torch.utils._python_dispatch.BaseTorchDispatchMode():
        assert_handed_over(*shared(), caplog, "watching", max_new_tokens=1)


def test_a_release_that_computes_something_else_is_noticed(monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", torch.neg)
    assert "does not compute what gokern expects" in patch(make(), force=True).generate


def test_adapters_are_handed_over(caplog):
    peft = pytest.importorskip("peft")
    models = []
    for model in twins():
        torch.manual_seed(0)
        models.append(peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)))
    assert_handed_over(*models, caplog, "v_proj is a peft")


def test_the_summary_says_what_generate_runs():
    assert "generate runs the decoder" in repr(patch(make(), force=True))
    assert "skipped" in patch(make(), force=True, skip="*.1.mlp").generate
    assert "torch.float64" in patch(make().double(), force=True).generate
    assert "not on a GPU" in patch(make()).generate
    assert patch(make().model, force=True).generate == ""


@pytest.mark.parametrize("scaling", [{"rope_type": "dynamic", "factor": 4.0}, {"rope_type": "longrope", "factor": 2.0}])
def test_a_rotary_embedding_that_changes_with_the_length(scaling, caplog):
    if scaling["rope_type"] == "longrope":
        scaling = scaling | {"short_factor": [1.5] * 32, "long_factor": [9.0] * 32}
        scaling["original_max_position_embeddings"] = WIDTH + 8
    models = twins(rope_parameters=scaling, max_position_embeddings=WIDTH + 8)
    assert_handed_over(*models, caplog, f"outgrow {WIDTH + 8}", max_new_tokens=12)
    assert_same(*models, "device")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "change",
    [
        lambda m: attention(m).o_proj.weight.data.neg_(),
        lambda m: setattr(attention(m).o_proj.weight, "data", -attention(m).o_proj.weight.data),
        lambda m: setattr(attention(m).o_proj.weight, "data", attention(m).o_proj.weight.data.t()),
        lambda m: m.load_state_dict({name: -each for name, each in m.state_dict().items()}, assign=True),
        lambda m: setattr(attention(m), "scaling", -1.0),
        lambda m: m.model.rotary_emb.inv_freq.mul_(3),
    ],
)
def test_changes_since_the_last_call_are_seen(device, change):
    model, reference = twins(device=device)
    before = run(model)
    change(model), change(reference)
    assert_same(model, reference, "device")
    assert not torch.equal(run(model), before)


def test_nothing_keeps_an_old_weight_or_the_model_alive(no_automatic_collection):
    model, _ = twins()
    run(model)
    weight = weakref.ref(model.lm_head.weight)
    model.lm_head.weight = nn.Parameter(torch.zeros(VOCABULARY, 128))
    assert weight() is None
    model = weakref.ref(model)
    assert model() is None


@pytest.mark.gpu("torch")
def test_the_cache_is_torchs_and_goes_back():
    model, _ = shared("cuda")
    run(model)
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run(model, max_new_tokens=100)
    assert torch.cuda.memory_allocated() == before < torch.cuda.max_memory_allocated() - 3 * 100 * 2 * 2 * 64 * 4


@pytest.mark.gpu("torch")
def test_another_stream_inputs_on_the_host_and_weights_in_two_places(side, caplog):
    model, reference = twins(device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        assert_same(model, reference, "device")
    with pytest.warns(UserWarning, match="different"):
        assert torch.equal(model.generate(**INPUTS, max_new_tokens=8), run(reference))
    model.lm_head.cpu()
    assert "lm_head is on cpu" in patch(model).generate


def test_copies_and_pickles_are_served_and_unpatch_restores_the_class():
    model, reference = twins()
    with torch.inference_mode():
        assert_same(model, reference, "device")
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_same(twin, reference, "device")
        unpatch(twin)
        assert type(twin) is type(reference) and vars(twin).keys() == vars(reference).keys()


def test_ctrl_c_leaves_the_model_usable():
    class Impatient(Streamer):
        def put(self, tokens):
            if tokens.dim() == 1:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(shared()[0], streamer=Impatient())
    assert_same(*shared(), "device")
