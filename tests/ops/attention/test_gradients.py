"""Attention's gradients, and attention under torch's tracers."""

import io
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import gokern as gk
from gokern.bench._ops.attention.formulas import visible
from support.backends import TORCH, TORCH_CPU
from support.derivatives import Call, assert_as_torchs, assert_near_float64, differentiate, leaf
from support.harness import each
from support.tensors import assert_same
from support.tracing import both_passes, compiled, operators_in

pytestmark = pytest.mark.usefixtures("forget_compiled_code")


def call_of(queries, keys, *, heads=4, dim=8, value_dim=8, mask=None, lengths=None, **options):
    """Return a call with NaN in the slots that no query sees. `mask` is "bool", or what hides a key additively."""

    def function(library, q, k, v, *addend):
        kv_lengths = None if lengths is None else torch.tensor(lengths, device=q.device)
        visibility = {"kv_lengths": kv_lengths, "causal": options.get("causal", False), "window": options.get("window")}
        spoil = torch.where(visible(q, k, **visibility).any(2).unsqueeze(3), 0, math.nan).to(k.dtype)
        shown = (torch.arange(queries * keys, device=q.device) % 3 > 0).view(queries, keys)
        shown[:1] = False
        given = shown if mask == "bool" else None
        if addend:
            given = addend[0] + torch.zeros_like(addend[0]).masked_fill(~shown, mask)
        return library.attention(q, k + spoil, v + spoil, mask=given, **options | visibility)

    shapes = (2, heads, queries, dim), (2, 2, keys, dim), (2, 2, keys, value_dim)
    shapes += ((heads, queries, keys),) * isinstance(mask, float)
    words = [f"{queries}x{keys}x{dim}x{value_dim}", mask, lengths, *options.values()]
    return Call("-".join(str(word) for word in words if word is not None), function, shapes)


FEATURES = [
    call_of(5, 7),
    call_of(7, 7, causal=True, dim=5, value_dim=3),
    call_of(5, 7, causal="top_left", scale=-0.3),
    call_of(7, 5, causal=True),
    call_of(20, 25, causal=True, heads=2),
    call_of(3, 9, causal=True, window=3, lengths=[9, 2]),
    call_of(5, 7, mask="bool", lengths=[0, 5]),
    call_of(5, 7, mask=-math.inf, causal=True),
    call_of(5, 7, mask=-1e38),
]
OTHERS = [
    call_of(1, 7, causal=True),
    call_of(1, 7, causal="top_left"),
    call_of(1, 7, causal=True, window=2),
    call_of(5, 7, causal=True, scale=0.0),
    call_of(7, 5, causal="top_left"),
    call_of(25, 20, causal=True, heads=2),
    call_of(9, 4, causal="top_left", window=2),
    call_of(5, 5, causal=True, window=2**63 - 1),
    call_of(5, 5, causal="top_left", lengths=[-1, 99]),
    call_of(5, 7, mask=-math.inf, lengths=[3, 7], scale=2),
    call_of(3, 0, mask=-math.inf),
    call_of(0, 3),
    call_of(3, 3, dim=0),
    call_of(3, 3, value_dim=0),
]


@each("call", FEATURES + OTHERS)
def test_gradients_in_float64(call):
    assert_as_torchs(call, call.tensors(TORCH_CPU))


@each("dtype", [torch.float32, torch.bfloat16])
@each("call", FEATURES)
def test_gradients_in_narrow_types(dtype, call):
    assert_near_float64(call, call.tensors(TORCH_CPU, dtype))


@each("backend", [TORCH])
@each("call", [call_of(40, 50, dim=128, value_dim=128, causal=True, lengths=[50, 9]), FEATURES[7]])
def test_gradients_on_a_gpu(backend, call):
    assert_near_float64(call, call.tensors(backend, torch.bfloat16))


def test_a_float32_mask_beside_16_bits_and_a_mask_that_broadcasts():
    call = Call("", lambda library, q, mask: library.attention(q, q, q, mask=mask), ())
    assert_near_float64(call, [leaf((2, 2, 5, 8), dtype=torch.bfloat16), leaf((2, 1, 5), dtype=torch.float32)])


@each("call", [FEATURES[1], FEATURES[5], FEATURES[7]])
def test_second_derivatives(call):
    def twice(function):
        def first(*tensors):
            return torch.autograd.grad(function(*tensors).square().sum(), tensors, create_graph=True)

        return differentiate(first, call.tensors(TORCH_CPU))

    assert_close(twice(call), twice(call.reference), rtol=1e-10, atol=1e-10)


def with_options(library, q, k, v, sinks):
    lengths = torch.tensor([0, 4])
    return library.attention(q, k, v, causal=True, kv_lengths=lengths, softcap=1.5, sinks=sinks, return_lse=True)


WITH_OPTIONS = Call("options", with_options, ((2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 3), (4,)))


def test_gradients_of_softcap_sinks_and_lse():
    tensors = WITH_OPTIONS.tensors(TORCH_CPU)
    assert_as_torchs(WITH_OPTIONS, tensors)
    assert torch.autograd.gradcheck(lambda *args: WITH_OPTIONS(*args)[0], tensors, fast_mode=True)
    assert_as_torchs(call := call_of(5, 7, softcap=0.7), call.tensors(TORCH_CPU))
    for keys in 7, 0:
        q, k, v, sinks = (x[:, :, :keys] if x.shape[1:3] == (2, 7) else x for x in tensors)
        lses = WITH_OPTIONS(q, k, v, sinks)[1], WITH_OPTIONS.reference(q, k, v, sinks)[1]
        assert_close(*(torch.autograd.grad(lse.sum(), tensors, materialize_grads=True) for lse in lses))


def test_the_overload_with_lse_compiles_and_exports():
    tensors = WITH_OPTIONS.tensors(TORCH_CPU)
    assert_close(differentiate(compiled(WITH_OPTIONS), tensors), differentiate(WITH_OPTIONS, tensors))
    module = type("Attend", (torch.nn.Module,), {"forward": lambda _, *args: WITH_OPTIONS(*args)})()
    torch.export.save(torch.export.export(module, tuple(tensors)), file := io.BytesIO())
    assert_same(torch.export.load(file).module()(*tensors), WITH_OPTIONS(*tensors))


def test_one_tensor_as_all_three():
    call = Call("", lambda library, x: library.attention(x, x, x, causal=True), ((1, 2, 3, 4),))
    assert_as_torchs(call, call.tensors(TORCH_CPU))
    assert torch.autograd.gradgradcheck(call, call.tensors(TORCH_CPU), fast_mode=True)


def test_lists_and_numpy_arrays_beside_a_gradient():
    x, mask, lengths = leaf((2, 1, 3, 4)), np.array([True, False, True]), np.int32([3, 2])
    want, *others = (
        differentiate(lambda x, form=form: gk.attention(x, x, x, mask=form(mask), kv_lengths=form(lengths)), [x])
        for form in (torch.from_numpy, np.ndarray.tolist, np.asarray)
    )
    assert_same(others, [want] * 2)


def test_a_backward_pass_inside_autocast_keeps_the_types():
    call = FEATURES[7]
    tensors = call.tensors(TORCH_CPU, torch.float32)
    want = torch.autograd.grad(call(*tensors).sum(), tensors)
    total = call(*tensors).sum()
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(torch.autograd.grad(total, tensors), want)


@each("backend", [TORCH])
@each("queries, options", [(32_768, {}), (16_384, {"causal": True, "window": 9999, "kv_lengths": [30_000]})])
def test_a_backward_pass_takes_linear_memory(backend, queries, options):
    tensors = [leaf(shape, backend, torch.bfloat16) for shape in [(1, 2, queries, 128), *[(1, 1, 32_768, 128)] * 2]]
    total = gk.attention(*tensors, **options).sum()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(total, tensors))
    assert torch.cuda.max_memory_allocated() - before < queries * 32_768  # less than a matrix of bytes


def step_arguments(queries, keys):
    return [leaf((2, 4, queries, 8)), leaf((2, 2, keys, 8), seed=1), leaf((2, 2, keys, 8), seed=2)]


@pytest.mark.slow_build
def test_dynamic_lengths_compile_once():
    def eager(q, k, v):
        windowed = gk.attention(q, k, v, causal="top_left", window=k.size(2) // 2, kv_lengths=[5, 99])
        return gk.attention(q, k, v, causal=q.size(2) > 1), windowed

    function = compiled(eager, dynamic=True)
    for turn, lengths in enumerate([(5, 11), (3, 17), (7, 9)]):
        tensors = step_arguments(*lengths)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert_close(differentiate(function, tensors), differentiate(eager, tensors), rtol=1e-12, atol=1e-12)


class Step(torch.nn.Module):
    def forward(self, q, k, v, lengths):
        return gk.attention(q, k, v, causal=q.size(2) > 1, kv_lengths=lengths, mask=[True], scale=0.5)


@pytest.mark.slow_build
@each("strict", [False, True])
def test_export_with_dynamic_lengths(strict):
    queries, keys, file = torch.export.Dim("queries", min=2), torch.export.Dim("keys", min=2), io.BytesIO()
    lengths, example = torch.tensor([3, 7]), [x.detach() for x in step_arguments(5, 7)]
    shapes = {2: queries}, {2: keys}, {2: keys}, None
    program = torch.export.export(Step(), (*example, lengths), dynamic_shapes=shapes, strict=strict)
    assert operators_in(program) == ["attention"]
    torch.export.save(program, file)
    got, want = (
        both_passes(lambda *args, model=model: model(*args, lengths))(*step_arguments(3, 9))
        for model in (torch.export.load(file).module(), Step())
    )
    assert_same(got, want)
