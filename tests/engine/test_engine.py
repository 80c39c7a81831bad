"""The decoder's engine on the CPU: its arithmetic, its scheduling and its refusals."""

import copy
import dataclasses
import gc
import signal
import time
import weakref

import numpy as np
import pytest

from gokern._decoder._description import Linear, Norm
from gokern._decoder._engine import PAGE_SIZE, Engine, Request

from .models import STYLES, VOCABULARY, assert_greedy, generate, model, prompt, reference, scores_of, with_block

PLAIN = model()
CROWD = [
    Request(prompt(length), new, temperature=0.9, top_k=40, top_p=0.95, repetition_penalty=1.2, stop=[7, 8, 9])
    for length, new in [(60, 75), (1, 70), (63, 3), (64, 40), (100, 35), (5, 1), (30, 70)]
]


@pytest.mark.parametrize("style", STYLES)
def test_logits_and_greedy_tokens(style):
    m, engine = model(style), Engine(chunk_tokens=32)
    np.testing.assert_allclose(engine.logits(m, prompt(70)), reference(m, prompt(70)), atol=1e-4)
    requests = [Request(prompt(length), 6) for length in (62, 1, 9)]
    assert_greedy(m, requests, generate(engine, m, requests))


@pytest.mark.parametrize("dtype, tolerance", [("float16", 0.03), ("bfloat16", 0.25)])
def test_sixteen_bits(dtype, tolerance):
    m = model("normed", dtype)
    np.testing.assert_allclose(Engine().logits(m, prompt(20)), reference(m, prompt(20)), atol=tolerance)


def test_penalty_stops_and_least_length():
    engine, start = Engine(), prompt(10)
    (free,) = generate(engine, PLAIN, [Request(start, 12)])
    requests = [
        Request(start, 12, stop=[free[3]]),
        Request(start, 12, stop=[1, free[0], free[3]], min_new_tokens=4),
        Request(start, 12, stop=[free[3]], min_new_tokens=3),
        Request(start, 30, repetition_penalty=3.0),
        Request(start, 12, repetition_penalty=3.0, seen=free[:1]),
        Request(start, 12, repetition_penalty=0.5),
    ]
    results = generate(engine, PLAIN, requests)
    assert_greedy(PLAIN, requests, results)
    assert results[0] == results[2] == free[:4] and free[0] not in (results[1][0], results[4][0])


@pytest.mark.parametrize(
    "limits, cache_tokens",
    [({"max_batch": 1}, None), ({"max_batch": 3, "chunk_tokens": 7}, None), ({}, 200), ({}, 448)],
)
def test_tokens_do_not_depend_on_the_schedule(limits, cache_tokens):
    """As on a GPU, steps are queued before the host knows the tokens that they read, or that a sequence has stopped."""
    expected = generate(Engine(), PLAIN, CROWD, seed=5)
    assert generate(Engine(steps_ahead=4, **limits), PLAIN, CROWD, seed=5, cache_tokens=cache_tokens) == expected


def test_an_evicted_sequence_ends_as_it_would_alone():
    requests, order = [Request(prompt(60, i), 80, temperature=0.9, repetition_penalty=1.3) for i in range(2)], []
    with Engine(steps_ahead=4).start(PLAIN, requests, cache_tokens=4 * PAGE_SIZE) as job:
        while not job.done:
            order += [request for request, _ in job.poll()]
    assert order == [0, 1] * 69 + [0] * 11 + [1] * 11  # each needs a third page for its 70th token
    assert job.tokens == generate(Engine(), PLAIN, requests) and job.prefilled == 120


def test_random_numbers_follow_the_seed_and_the_index():
    engine, request = Engine(), Request(prompt(3), 8, temperature=2.0)
    first, second = generate(engine, PLAIN, [request] * 2, seed=1)
    assert first != second != generate(engine, PLAIN, [request] * 2, seed=2)[1]
    assert generate(engine, PLAIN, [Request([1], 0), request], seed=1) == [[], second]


@pytest.mark.parametrize("filters", [{"top_k": 3}, {"top_p": 0.4}, {"min_p": 0.3}])
def test_draws_follow_the_distribution(filters):
    request, draws = Request([5], 1, temperature=0.8, **filters), 1500
    weights = np.exp(scores_of(PLAIN, request, [0])[0] / 0.8)
    order = np.argsort(-weights)
    ranked = weights[order] / weights.sum()
    kept = (np.arange(VOCABULARY) < filters.get("top_k", VOCABULARY)) & (ranked >= filters.get("min_p", 0) * ranked[0])
    kept &= ranked.cumsum() - ranked < filters.get("top_p", 2)
    counts = np.bincount(np.ravel(generate(Engine(), PLAIN, [request] * draws)), minlength=VOCABULARY)[order]
    expected = draws * kept * ranked / ranked[kept].sum()
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all()


def test_stepwise():
    m, prompts = model("normed"), [prompt(20), prompt(3), prompt(63)]
    with Engine(chunk_tokens=16, max_batch=1, steps_ahead=4).start_stepwise(
        m, [Request(each, 3) for each in prompts]
    ) as job:
        with pytest.raises(ValueError, match="after its logits"):
            job.supply([0, 0, 0])
        for token in 11, 12, 13:
            for row, start, new, ended in zip(job.logits(), prompts, job.tokens, job.ended, strict=True):
                if not ended:
                    np.testing.assert_allclose(row, reference(m, start + new)[-1], atol=1e-4)
            job.supply([token] * 3)
            job.end(1)
        assert job.done and job.tokens == [[11, 12, 13], [11], [11, 12, 13]]


def test_kept_pages_hold_the_keys_and_values():
    requests = [Request(prompt(62), 5), Request(prompt(4), 2)]
    with Engine(max_batch=1).start(PLAIN, requests, keep_pages=True) as job:
        while not job.done:
            job.poll()
        assert job.prefilled == 66
        for i, request in enumerate(requests):
            reference(PLAIN, tokens := request.prompt + job.tokens[i][:-1], expected := [])
            found = job.cache[:, :, job.pages(i)].reshape(2, 2, -1, 2, 64)[:, :, : len(tokens)]
            np.testing.assert_allclose(found, expected, atol=1e-4)


def test_jobs_may_be_open_together_ended_early_or_abandoned():
    engine, requests = Engine(keep_memory=True), [Request(prompt(5), 6), Request(prompt(6), 6)]
    expected = generate(engine, PLAIN, requests)
    engine.start(PLAIN, requests).poll()
    with engine.start(PLAIN, requests) as job:
        assert job.poll() == [(0, expected[0][0]), (1, expected[1][0])]
        job.end(0)
        assert generate(copy.deepcopy(engine), PLAIN, requests) == generate(engine, PLAIN, requests) == expected
        while not job.done:
            job.poll()
    assert job.tokens == [expected[0][:1], expected[1]]
    with pytest.raises(ValueError, match="closed"):
        job.poll()


def test_the_engine_sees_new_weights_and_keeps_none():
    engine, m, requests = Engine(), model(), [Request(prompt(5), 4)]
    before = generate(engine, m, requests)
    m.head.weight[:] = m.head.weight[::-1]
    assert generate(engine, m, requests)[0][0] == VOCABULARY - 1 - before[0][0]
    weight = weakref.ref(m.head.weight)
    del m
    assert weight() is None
    assert generate(engine, PLAIN, requests) == before


def test_sizes_and_explain():
    sizes = Engine(max_batch=2).sizes(PLAIN, [Request(prompt(64), 2), Request([1], 1), Request([1], 64)])
    assert (sizes["cache_tokens"], sizes["bytes_per_token"]) == (3 * PAGE_SIZE, 2 * 2 * 2 * 64 * 4)
    calls = Engine().explain(PLAIN, 3, 100)
    assert [call["label"] for call in calls if call["flops"] >= 2 * 3 * 128 * 192][:2] == ["qkv", "attention"]
    assert [call["operation"] for call in calls[-2:]] == ["sample", "advance_sequences"]


def test_explain_counts_only_the_chosen_experts():
    m = model("experts", layers=1)
    one = sum(layer.weight[0].nbytes for layer in (*m.blocks[0].gate_up, m.blocks[0].down))
    for batch, read in (1, 3), (4, 12), (16, 37):
        (call,) = (call for call in Engine().explain(m, batch) if call["label"] == "experts")
        assert call["bytes"] // one == read


def test_a_router_takes_the_first_of_equal_experts_and_survives_nan():
    m = model("experts", layers=1)
    block = m.blocks[0]
    block.mixture.router.weight[:] = 0
    wanted = Engine().logits(m, prompt(3))
    block.down.weight[3:] = np.nan
    np.testing.assert_array_equal(Engine().logits(m, prompt(3)), wanted)
    block.mixture.router.weight[5] = np.nan
    assert np.isnan(Engine().logits(m, prompt(3))).all()


@pytest.mark.parametrize(
    "request_, error, words",
    [
        (Request([], 1), ValueError, "prompt 1 is empty"),
        (Request([VOCABULARY], 1), ValueError, "prompt 1 has the token 203"),
        (Request([-1], 1), ValueError, "prompt 1 has the token -1"),
        (Request([1.0], 1), TypeError, "prompt 1 must be a sequence of token numbers"),
        (Request([1] * 1201, 1), ValueError, "positions are 1200"),
        (Request([1] * 100, 30), ValueError, "the cache holds 128"),
        (Request([1], -1), ValueError, "max_new_tokens is -1"),
        (Request([1], 1, stop=[999]), ValueError, "stop has the token 999"),
        (Request([1], 1, temperature=float("nan")), ValueError, "temperature is nan"),
        (Request([1], 1, top_p=1.5), ValueError, "top_p is 1.5"),
        (Request([1], 1, repetition_penalty=0), ValueError, "repetition_penalty is 0"),
    ],
)
def test_bad_requests(request_, error, words):
    with pytest.raises(error, match=words):
        Engine().start(PLAIN, [Request([1], 1), request_], cache_tokens=128)


@pytest.mark.parametrize(
    "changes, error, words",
    [
        ({"output": Linear(np.ones((128, 255), np.float32))}, ValueError, "output: linear"),
        ({"mlp_norm": Norm(np.ones(128, np.float16), 1e-5)}, TypeError, "gate_up: rms_norm"),
        ({"q_norm": Norm(np.ones(64, np.float32), 1e-5)}, ValueError, "both be given"),
        ({"post_mlp_norm": Norm(None, 1e-5)}, TypeError, "post_mlp_norm.weight is None"),
        ({"activation": "relu2"}, ValueError, r"blocks\[0\]: activation"),
        ({"gate_up": PLAIN.blocks[0].gate_up[:1]}, ValueError, "384 outputs"),
    ],
)
def test_bad_models(changes, error, words):
    with pytest.raises(error, match=words):
        generate(Engine(), with_block(PLAIN, **changes), [Request([1], 1)])


def test_nan_logits_are_an_error():
    engine, embedding = Engine(), PLAIN.embedding.copy()
    embedding[3] = np.nan
    spoiled = dataclasses.replace(PLAIN, embedding=embedding)
    with pytest.raises(ValueError, match="logits of prompt 1 after 2 tokens hold NaN"):
        generate(engine, spoiled, [Request([1], 2), Request([3, 1], 2)])
    assert generate(engine, spoiled, [Request([1], 2)]) == generate(engine, PLAIN, [Request([1], 2)])


def test_an_interrupt_ends_a_step_and_leaves_the_engine_usable():
    engine, requests = Engine(chunk_tokens=1100), [Request(prompt(5), 3)]
    expected = generate(engine, PLAIN, requests)
    deep = dataclasses.replace(PLAIN, blocks=PLAIN.blocks * 100)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), engine.start(deep, [Request(prompt(1100), 1)]) as job:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            job.poll()
            time.sleep(1)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert job.tokens == [[]]
    assert generate(engine, PLAIN, requests) == expected


def test_memory_is_flat_over_many_requests():
    def resident():
        gc.collect()
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * 4096

    engine, m, sizes = Engine(), model(layers=1), []
    for _ in range(5):
        for count in range(1, 64):
            generate(engine, m, [Request([1], 1)] * count)
        sizes.append(resident())
    assert sizes[-1] - sizes[1] < 8 << 20
