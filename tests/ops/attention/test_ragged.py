"""Packed and paged attention: each sequence gives what it would alone, whatever lies around it."""

import numpy as np
import pytest
import torch

import gokern as gk
from gokern.bench._ops.attention import ATTENTION_VARLEN, PAGED_ATTENTION
from gokern.bench._ops.attention.ragged import paged_call, spoil_unused_slots
from gokern.bench._record.formula import to_tensor
from gokern.bench._record.ragged import offsets
from gokern.bench._record.samples import New
from gokern.bench._record.values import normal
from ops.attention import ragged
from ops.attention.ragged import KERNELS, check, on, sample_of
from support.backends import NUMPY, TORCH
from support.graphs import Graph, refill
from support.harness import Case, assert_matches, each
from support.layouts import holding
from support.tensors import assert_same
from support.tracing import compiled

ON_CPU = on(NUMPY, [("default", "float32")])
DEFAULTS = on(TORCH, [("default", "float16")])
EVERY = [*ON_CPU, *on(TORCH, KERNELS), *DEFAULTS]


def paged(cases):
    return [case for case in cases if case.op is PAGED_ATTENTION]


@each("case", EVERY)
def test_each_sequence_as_if_alone(case):
    ragged.check_each_sequence_as_if_alone(case)
    check(case, sample_of(case))
    check(case, sample_of(case, causal="top_left", window=3, scale=-0.1))


@each("case", EVERY)
def test_nan_in_a_neighbour(case):
    ragged.check_nan_in_a_neighbour(case)


@each("case", EVERY)
def test_tokens_in_no_sequence(case):
    ragged.check_tokens_in_no_sequence(case)


@each("case", EVERY)
def test_invalid_indices(case):
    ragged.check_invalid_indices(case)


@each("case", paged(EVERY))
def test_shared_pages_and_clamped_lengths(case):
    ragged.check_shared_pages_and_clamped_lengths(case)


@each("case", paged([*ON_CPU, *DEFAULTS]))
def test_a_softcap(case):
    for softcap in 1.5, 1e6:
        check(case, sample_of(case, softcap=softcap, return_lse=True))


@each("case", paged([*ON_CPU, *DEFAULTS]))
def test_page_sizes_and_strides(case):
    for page_size in 1, 5, 24, 256:
        check(case, sample_of(case, page_size=page_size, window=100))
    sample = sample_of(case, heads=(6, 2))
    both = holding(np.stack(sample.args[1:3], 1).transpose(0, 1, 3, 2, 4)).transpose(0, 1, 3, 2, 4)
    case.check(sample.but(k_cache=both[:, 0], v_cache=both[:, 1], page_table=holding(sample.args[3], "transposed")))


@each("case", [*ON_CPU, *DEFAULTS])
def test_one_long_sequence_among_many_short_ones(case):
    queries, keys = np.random.default_rng(0).integers(0, [[3], [40]], (2, 300 if case.backend.on_gpu else 20))
    queries[[5, 7]], keys[[5, 7]] = (1, 200), (9000, 700) if case.backend.on_gpu else (4500, 210)
    sample = sample_of(case, queries, keys, heads=(8, 2), sinks=normal((8,), "float32", 0))
    assert_matches(check(case, sample), case.check(sample))


@each("case", paged([*ON_CPU, *on(TORCH, [("default", "float32")])]))
def test_nothing_to_attend_to(case):
    sample = sample_of(case, (2, 1), (0, 0), return_lse=True)
    check(case, sample)
    check(case, sample.but(k_cache=sample.args[1][:0], v_cache=sample.args[2][:0]))
    check(case, sample.but(page_table=sample.args[3][:0], kv_lengths=sample.args[4][:0], cu_seqlens_q=offsets([])))


def test_refusals():
    packed, in_pages = ON_CPU
    sample = sample_of(packed)
    packed.refuses(ValueError, ["cu_seqlens_k", "114", "535"], sample.but(cu_seqlens_k=None))
    packed.refuses(ValueError, ["cu_seqlens_k", "(3,)"], sample.but(cu_seqlens_k=offsets([1, 2])))
    packed.refuses(ValueError, ["cu_seqlens_q is empty"], sample.but(cu_seqlens_q=offsets([])[:0], cu_seqlens_k=None))
    packed.refuses(TypeError, ["cu_seqlens_q", "int32 or int64"], sample.but(cu_seqlens_q=np.zeros(8)))
    packed.refuses(ValueError, ["window", "causal"], sample.but(causal=False, window=4))
    sample = sample_of(in_pages)
    in_pages.refuses(ValueError, ["cu_seqlens_q", "114", "7 rows"], sample.but(cu_seqlens_q=None))
    in_pages.refuses(ValueError, ["cu_seqlens_q", "(3,)"], sample.but(cu_seqlens_q=offsets([1, 2])))
    in_pages.refuses(ValueError, ["page size"], sample.but(v_cache=sample.args[2][:, :4]))
    in_pages.refuses(ValueError, ["batch size"], sample.but(kv_lengths=sample.args[4][:3]))


@each("case", ON_CPU)
@pytest.mark.usefixtures("forget_compiled_code")
def test_it_compiles_with_every_option_and_pages_refuse_a_gradient(case):
    sample = sample_of(case, window=9, softcap=3.0, sinks=np.float32([1, 2]), return_lse=True)
    sample = sample.but(**{name: to_tensor(x) for name, x in sample.arrays.items()})
    function, args, keywords = getattr(gk, case.op.name), sample.args, sample.keywords
    assert_same(compiled(lambda *args: function(*args, **keywords))(*args), function(*args, **keywords))
    if not case.op.derivatives:
        out, _ = function(args[0].requires_grad_(), *args[1:], **keywords)
        with pytest.raises(RuntimeError, match=f"{case.op.name}: .* no gradient"):
            out.sum().backward()


@pytest.mark.gpu("torch")
@pytest.mark.usefixtures("no_automatic_collection")
@each("mixed", [False, True])
def test_one_graph_serves_all_lengths(mixed):
    case, graph, new = paged(DEFAULTS)[0], Graph(TORCH), New("float16", normal)
    whole = case.op.named(paged_call(new, [100] * 3 if mixed else None, [3000] * 3))
    placed = whole.mapped(TORCH.put)
    case.call(placed)
    with graph.capture():
        result = case.call(placed)
    for queries, keys in ((1, 1, 1), (0, 1, 3000)), ((290, 0, 10), (300, 5, 2999)), ((20, 1, 130), (20, 1025, 131)):
        step = whole.but(**{name: x.copy() for name, x in whole.arrays.items()})
        step = step.but(kv_lengths=np.int32(keys), **({"cu_seqlens_q": offsets(queries)} if mixed else {}))
        refill(TORCH, [placed.named[name] for name in step.arrays], [*spoil_unused_slots(step).arrays.values()])
        graph.replay()
        assert_matches(TORCH.to_numpy(result), case.expected(step))


@pytest.mark.gpu("torch")
@each("op", [ATTENTION_VARLEN, PAGED_ATTENTION])
def test_prefill_that_fills_the_gpu(op):
    case = Case(TORCH, op, "bfloat16")
    lengths = [700, 33, 1, 0, 1290, 257]
    sample = sample_of(case, lengths, [length + 50 for length in lengths], heads=(32, 8), dim=128, page_size=16)
    first = case.check(sample)
    assert torch.equal(to_tensor(first), case.call(sample.mapped(TORCH.put)).cpu())
