"""Dense attention's softcap, sinks and log-sum-exp."""

import math

import numpy as np
import pytest
import torch

import gokern as gk
from ops.attention.backward import Passes
from ops.attention.cases import ON_CPU, VARIANTS, check_all_options, on_cpu, random_mask
from sim.simulated import SM_90
from support.backends import NUMPY, STAGED, TORCH
from support.harness import check_in_chunks, each
from support.layouts import holding


@each("case", [*ON_CPU, on_cpu("float64", 16), *VARIANTS])
def test_all_together(case):
    for queries, keys in (130, 300), (2, 4500):
        check_all_options(case, queries, keys)


@each("case", [ON_CPU[1], VARIANTS[3]])
def test_each_alone(case):
    args = case.operands(70, 90)
    case.verify(*args, softcap=1e6)
    case.verify(*args, sinks=np.float32([200, -200]))
    case.verify(*args, return_lse=True, scale=300.0)


@each("case", [ON_CPU[1], VARIANTS[4].but(backend=SM_90, dtype="float16", dim=16), *VARIANTS])
def test_an_infinite_sink_takes_all_the_weight(case):
    args, lengths = case.operands(2, 300, batch=2, kv_heads=1), np.int32([0, 297])
    options = {"causal": True, "kv_lengths": lengths, "softcap": 2.0, "return_lse": True}
    expected = case.expected(*args, sinks=np.array([0, 1], case.dtype), **options)
    for found, value in (expected, 0), (*expected.more, np.inf):
        found[0][:, 0], found[1][:, 0], found[2][:, 0] = value, value, 0
    case.check(*args, sinks=holding(np.array([np.inf, 1], case.dtype)), expected=expected, **options)


@each(
    "passes",
    [
        Passes(NUMPY, "default", "float32", 8),
        *(Passes(TORCH, name, "float16", 64) for name in ("tiled", "mma", "wgmma")),
    ],
)
def test_only_an_infinite_sink_has_a_gradient(passes):
    *arrays, grad = passes.operands((1, 1, 5), (1, 1, 9))
    weights, sinks = np.float32([[[1, 2, 3, 4, 5]]]), np.array([np.inf], passes.dtype)
    *others, terms = passes.run("attention", (*arrays, None, None), grad, weights, sinks=sinks)
    assert not any(x.any() for x in others) and np.array_equal(terms, weights)


def test_autocast_does_not_round_the_sinks():
    q, sinks = torch.randn(1, 2, 4, 8), torch.full((2,), 9.03, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        got = gk.attention(q, q, q, sinks=sinks)
    assert torch.equal(got, gk.attention(*[q.bfloat16()] * 3, sinks=sinks))
    assert torch.autograd.grad(got.sum(), sinks)[0].dtype == torch.float32


def test_the_softcap_comes_before_the_mask():
    case = ON_CPU[1]
    case.verify(*case.operands(9, 20), softcap=0.5, mask=random_mask((9, 20), "float32"), return_lse=True)


def test_by_hand():
    """The scores are 2 tanh(3 / 2) and 0."""
    q, k, v = (np.float64(x).reshape(1, 1, -1, 1) for x in ([3], [1, 0], [1, 10]))
    out, lse = gk.attention(q, k, v, softcap=2, sinks=[1], return_lse=True, device="cpu")
    first = math.exp(2 * math.tanh(1.5))
    assert out.item() == pytest.approx((first + 10) / (first + 1 + math.e))
    assert (lse.dtype, lse.item()) == ("float32", pytest.approx(math.log(first + 1 + math.e)))


@each("case", [VARIANTS[1].but(backend=STAGED)])
def test_sinks_follow_their_heads_into_chunks(case):
    args = case.operands(4096, 8, heads=16)
    check_in_chunks(case, *args, least=2, causal=True, sinks=np.arange(16, dtype="float32"), return_lse=True)


def test_refusals():
    case = ON_CPU[1]
    q, k, v = case.operands(3, 4)
    for softcap in 0, -1.0, 1e39, math.nan, np.float32(-2):
        case.refuses(ValueError, ["softcap", "positive"], q, k, v, softcap=softcap)
    case.refuses(TypeError, ["softcap", "number"], q, k, v, softcap="1")
    case.refuses(ValueError, ["sinks", "(3,)", "heads"], q, k, v, sinks=np.zeros(3, "float32"))
    case.refuses(TypeError, ["sinks", "int32"], q, k, v, sinks=np.zeros(2, "int32"))
    case.refuses(TypeError, ["return_lse"], q, k, v, return_lse="yes")
    case.refuses(ValueError, ["return_lse", "head size"], q, k, v[..., :0], return_lse=True)
