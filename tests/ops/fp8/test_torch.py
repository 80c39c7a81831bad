"""The FP8 operations' gradients, and their operators under tracing."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import gokern as gk
from gokern.bench._ops.fp8 import BLOCKS
from support.backends import TORCH_CPU
from support.derivatives import TORCHES, Reference, leaf
from support.harness import each

pytestmark = pytest.mark.usefixtures("forget_compiled_code")


def values(backend, *shape, seed=0):
    return leaf(shape, backend, torch.float32, seed).detach()


def operand(backend, *shape, block):
    codes, scales = gk.quantize_fp8(values(backend, *shape), block=block)
    return codes, scales.requires_grad_()


def assert_gradients_match(call, *leaves):
    """Beside the record's formula. FP8 tensor cores reach the gradients only through a gate."""
    got, want = (call(library) for library in (gk, Reference))
    grad = values(TORCH_CPU, *got.shape, seed=9).to(got)
    for a, b in zip(*(torch.autograd.grad(y, leaves, grad) for y in (got, want)), strict=True):
        step = 2**-3 if a.itemsize == 1 else 2**-9 if a.is_cuda else 2**-18
        assert_close(a.float(), b.float(), rtol=0, atol=step * b.float().abs().max().item())


@each("backend", TORCHES)
@each("of_x, of_weight", [((1, 128), (128, 128)), ((128, None), (1, None)), ((None, None), (None, 128))])
def test_gradients_of_codes_scales_bias_and_residual(backend, of_x, of_weight):
    x, weight = operand(backend, 2, 130, 140, block=of_x), operand(backend, 131, 140, block=of_weight)
    bias, residual = (values(backend, *shape).requires_grad_() for shape in ((131,), (2, 130, 131)))
    leaves = [each.requires_grad_() for each in (*x, *weight, bias, residual)]
    assert_gradients_match(lambda lib: lib.scaled_linear(*leaves[:5], residual=residual, dtype="float32"), *leaves)


@each("backend", TORCHES)
def test_gradients_through_prepacked_weights(backend):
    x, bias = operand(backend, 3, 140, block=(1, 128)), values(backend, 6).requires_grad_()
    a, b = (gk.quantize(values(backend, 6, 140, seed=seed) / 12, bits="fp8") for seed in (1, 2))
    for call in (
        lambda lib: lib.scaled_linear(*x, a, None, bias, dtype="float32"),
        lambda lib: lib.scaled_multi_linear(*x, (a, b), (None, bias), dtype="float32"),
        lambda lib: lib.scaled_gated_linear(*x, a, b, bias, dtype="float32"),
    ):
        assert_gradients_match(call, x[1], bias)


def test_no_gradient_passes_a_quantiser_unnoticed():
    x = leaf((2, 8), dtype=torch.float32)
    y = gk.scaled_linear(*gk.quantize_fp8(x), *gk.quantize_fp8(x.detach()))
    with pytest.raises(RuntimeError, match=r"quantize_fp8: .* no gradient can flow"):
        y.sum().backward()


@each("block", BLOCKS)
def test_fake_results_are_laid_out_as_real_ones(block):
    for shape in (2, 130, 300), (300,):
        x = values(TORCH_CPU, *shape)
        real = gk.rms_norm_fp8(x, residual=x, block=block)
        with FakeTensorMode() as mode:
            fake = gk.rms_norm_fp8(mode.from_tensor(x), residual=mode.from_tensor(x), block=block)
        assert [(y.shape, y.stride(), y.dtype) for y in real] == [(y.shape, y.stride(), y.dtype) for y in fake]


@each("backend", TORCHES)
def test_a_block_compiles_whole_with_its_gradients(backend):
    q = gk.quantize(values(backend, 256, 256) / 16, bits="fp8", group_size=None)
    weight, bias = gk.quantize_fp8(values(backend, 4, 256), block=(128, 128)), values(backend, 4).requires_grad_()

    def block(x, bias):
        normed = gk.rms_norm_fp8(x, block=(1, 128))
        gate, up = gk.scaled_multi_linear(*normed, [q, q]).chunk(2, -1)
        inner = gk.scaled_gated_linear(*gk.gate_fp8(gate, up), q, q)
        return gk.scaled_linear(*gk.quantize_fp8(inner), *weight, bias, dtype=torch.float32)

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=backend.on_gpu)
    x = values(backend, 5, 256)
    got, want = ([y := f(x, bias), *torch.autograd.grad(y.square().sum(), bias)] for f in (compiled, block))
    assert_close(got, want, rtol=0, atol=0)
