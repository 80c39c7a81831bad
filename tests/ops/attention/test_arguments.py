"""What attention refuses, what `explain` says of it, autocast and the fast path."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import gokern as gk
from gokern.bench._ops.attention import ATTENTION
from gokern.bench._ops.attention.formulas import visible
from gokern.bench._record.values import INTEGERS
from ops.attention.cases import DEFAULTS, ON_CPU, on_gpu
from support.backends import PROCESSORS, STAGED, TORCH, TORCH_CPU
from support.harness import Case, each
from support.layouts import empty, ones
from support.tensors import assert_same, autocast, took_slow_path

Q, KV = (2, 4, 3, 8), (2, 2, 5, 8)


def refuses(backend, error, words, q=Q, k=KV, v=KV, **options):
    operands = [ones(*x) if isinstance(x, tuple) else x for x in (q, k, v)]
    Case(backend, ATTENTION).refuses(error, words, *operands, out=empty(Q, "float32"), **options)


@each("backend", [*PROCESSORS, TORCH_CPU, STAGED])
def test_shapes_that_do_not_fit(backend):
    for q, k, v, why in [
        (Q[1:], KV[1:], KV[1:], "(batch, heads, length, dim)"),
        (Q, KV, (1, *KV), "(batch, heads, length, dim)"),
        (Q, (1, 2, 5, 8), (1, 2, 5, 8), "batch"),
        (Q, (2, 3, 5, 8), (2, 3, 5, 8), "multiple"),
        (Q, (2, 8, 5, 8), (2, 8, 5, 8), "multiple"),
        (Q, (2, 0, 5, 8), (2, 0, 5, 8), "multiple"),
        (Q, KV, (2, 4, 5, 8), "number of heads"),
        (Q, KV, (2, 2, 6, 8), "length"),
        (Q, (2, 2, 5, 16), KV, "head size"),
    ]:
        refuses(backend, ValueError, [str(q), str(k), str(v), why], q, k, v)
    for shape in (3,), (5, 3), (2, 5), (2, 3, 5), (2, 2, 3, 5), (1, 2, 4, 3, 5), (0,):
        refuses(backend, ValueError, ["mask", str(shape), "(2, 4, 3, 5)"], mask=ones(*shape, dtype="bool"))
    for shape in (), (1,), (3,), (2, 1):
        refuses(backend, ValueError, ["kv_lengths", str(shape), "(2,)"], kv_lengths=ones(*shape, dtype="int32"))


@each("backend", PROCESSORS)
def test_types_that_do_not_fit(backend):
    for dtype in INTEGERS:
        refuses(backend, TypeError, [dtype, "floating-point"], *(ones(*shape, dtype=dtype) for shape in (Q, KV, KV)))
    for name in "kv":
        refuses(backend, TypeError, ["q is float32", f"{name} is float16"], **{name: ones(*KV, dtype="float16")})
    for dtype in "uint8", "int8", "int64", "float16", "float64":
        refuses(backend, TypeError, ["mask", dtype, "bool"], mask=ones(5, dtype=dtype))
    refuses(backend, TypeError, ["mask is int64"], mask=[1, 0, 1, 1, 0])
    for dtype in "float32", "uint8", "bool":
        refuses(backend, TypeError, ["kv_lengths", dtype, "int32"], kv_lengths=ones(2, dtype=dtype))
    refuses(backend, TypeError, ["kv_lengths", "an array"], kv_lengths=5)
    refuses(backend, TypeError, ["k is None"], k=None)


@each("backend", PROCESSORS)
def test_settings_that_do_not_fit(backend):
    refuses(backend, ValueError, ["causal", "upper_left", "top_left"], causal="upper_left")
    for causal in 2, 0.5, None, ones(3, 5, dtype="bool"):
        refuses(backend, TypeError, ["causal", "True", "top_left"], causal=causal)
    refuses(backend, ValueError, ["window", "causal"], window=2)
    for window in 0, -1:
        refuses(backend, ValueError, ["window", str(window), "at least 1"], causal=True, window=window)
    for window in 2.0, "2", (2, 0), True:
        refuses(backend, TypeError, ["window", "integer"], causal=True, window=window)
    refuses(backend, TypeError, ["scale", "number"], scale="1")


def test_numpys_scalars_are_settings():
    case = ON_CPU[1]
    args = case.operands(3, 5)
    expected = case.expected(*args, causal=True, window=2, scale=0.5)
    case.check(*args, causal=np.True_, window=np.int32(2), scale=np.float32(0.5), expected=expected)


@each("case", [on_gpu(variant, "float16", 64) for variant in ("mma", "wgmma", "decode")])
def test_what_tensor_cores_refuse(case):
    for args in (
        case.but(dtype="float32").operands(3, 5),
        case.but(dtype="float64").operands(3, 5),
        case.but(dim=1032).operands(3, 5),
        case.operands(3, 5, value_dim=1032),
        case.operands(3, 0),
    ):
        case.refuses(ValueError, [case.variant], *args)
        assert gk.variants("attention", *map(TORCH.put, args)) == ["naive", "tiled", "default"]


@each("case", DEFAULTS)
def test_explain_counts_the_visible_pairs(case):
    for queries, keys in (1, 9), (9, 9), (5, 12), (12, 5):
        args = case.operands(queries, keys, batch=2, heads=4, kv_heads=2, value_dim=64)
        for causal, window in (False, None), *((c, w) for c in (True, "top_left") for w in (None, 1, 4, 99)):
            plan = gk.explain("attention", *args, causal=causal, window=window, device="cpu")
            pairs = visible(*(torch.empty(x.shape) for x in args[:2]), causal=causal, window=window).sum()
            assert plan.flops == 2 * 4 * pairs * (case.dim + 64)
    args = case.operands(12, 5)
    plan = case.explain(*args)
    assert plan.bytes == sum(x.nbytes for x in args) + args[0].nbytes
    assert bool(plan.launches) == case.backend.on_gpu


@each("backend", [TORCH_CPU, TORCH])
def test_autocast_casts_as_for_torchs_own(backend):
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 5, 128, generator=generator).to(backend.device)
    addend, lengths = torch.randn(5, 5, generator=generator).to(backend.device), torch.tensor([4], device=q.device)
    low, plain = [x.bfloat16() for x in (q, k, v)], gk.attention(q, k, v)
    for mask, cast in (addend, addend.bfloat16()), (addend > 0, addend > 0):
        want = gk.attention(*low, mask=cast, kv_lengths=lengths)
        with autocast(backend):
            assert_same(gk.attention(q, k, low[2], mask=mask, kv_lengths=lengths), want)
    with autocast(backend):
        assert functional.scaled_dot_product_attention(q, k, low[2]).dtype == torch.bfloat16
        assert_same(gk.attention(q, k, v, out=torch.empty_like(plain)), plain)


@each("backend", [TORCH_CPU, TORCH])
def test_every_kind_of_argument_takes_the_fast_path(backend):
    # Under some builds of Python small host tensors lie below 4 GiB, where the fast path takes no address.
    memory = torch.zeros(4, 5 << 20, dtype=torch.bfloat16, device=backend.device)
    x, out = (row[:640].view(1, 1, 5, 128) for row in memory[:2])
    mask, lengths = memory[2].view(torch.bool)[:5], memory[3].view(torch.int32)[:1]
    gk.attention(x, x, x, out=out)
    for options in {}, {"causal": True, "window": 2, "scale": 0.5}, {"mask": mask, "kv_lengths": lengths}:
        assert not took_slow_path(lambda: gk.attention(x, x, x, out=out, **options))  # noqa: B023


@pytest.mark.gpu("torch")
def test_lengths_on_the_host_beside_gpu_arrays():
    x = torch.ones(1, 1, 2, 8, device="cuda")
    with pytest.raises(ValueError, match="attention: q is on cuda:0 and kv_lengths is on cpu"):
        gk.attention(x, x, x, kv_lengths=torch.tensor([1]))
