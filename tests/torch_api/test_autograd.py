"""How eager calls join torch's autograd: operands, refusals, saved tensors and streams."""

import itertools

import numpy as np
import pytest
import torch

import gokern as gk
from support.backends import TORCH, TORCH_CPU
from support.derivatives import (
    ROW,
    ROWS,
    TORCHES,
    Call,
    assert_as_torchs,
    differentiate,
    fused_linear,
    leaf,
)
from support.harness import each
from support.tensors import assert_same


def test_integer_operands_and_results():
    x = leaf((3,), dtype=torch.float32)
    gk.mul(torch.tensor([1, 2, 3]), x).sum().backward()
    assert x.grad.tolist() == [1, 2, 3]
    assert not gk.astype(x, "int32").requires_grad


@pytest.mark.parametrize(
    "other", [[1, 2, 0.1], (1.0, 2.0, 0.1), np.array([1, 2, 0.1]), np.array([0.1, 2, 1], ">f8")[::-1]]
)
def test_lists_and_other_arrays_as_operands(other):
    x = leaf((3,))
    gk.mul(x, other).sum().backward()
    assert x.grad.tolist() == [1, 2, 0.1]


@each("backend", TORCHES)
def test_a_list_or_a_numpy_number_takes_the_tensors_type(backend):
    x = leaf((2,), backend, torch.bfloat16)
    result = gk.mul(gk.mul([1.0, 2.0], x), np.float64(3))
    result.backward(torch.ones_like(result))
    assert result.dtype == torch.bfloat16 and x.grad.tolist() == [3, 6]


def test_calls_that_would_cut_the_gradient_are_refused():
    x = leaf((3,))
    with pytest.raises(TypeError, match=r"mul: a is of type ndarray .* no gradient"):
        gk.mul(np.ones(3), x)
    with pytest.raises(TypeError, match="mul: b is a list"):
        gk.mul(x, [x[0], x[1], x[2]])
    with pytest.raises(TypeError, match="softmax: scale is an array"):
        gk.softmax(x.detach(), scale=leaf(()))
    with pytest.raises(TypeError, match="rgb_to_gray: weights requires a gradient"):
        gk.rgb_to_gray(x.detach(), weights=x)
    with pytest.raises(TypeError, match="x requires a gradient, but this call gives none"):
        gk.elementwise("2 * x")(x=x, out=torch.empty(3))
    with pytest.raises(TypeError, match="add_rms_norm: residual requires a gradient, but a call with out"):
        gk.add_rms_norm(x.detach(), x, out=(torch.empty_like(x), torch.empty_like(x)))


def test_bad_arguments_get_the_usual_errors():
    x = leaf((2, 8))
    with pytest.raises(ValueError, match=r"rms_norm: weight has shape \(4,\)"):
        gk.rms_norm(x, leaf((4,)))
    with pytest.raises(ValueError, match='variant "f32x4" needs a GPU'):
        gk.add(x, x, variant="f32x4")
    with pytest.raises(TypeError, match="add: b "):
        gk.add(x, object())


def test_a_call_that_needs_a_gradient_can_be_explained():
    assert gk.explain("softmax", leaf((2, 8))).device == "cpu"


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_forward_mode_and_function_transforms_raise():
    x = leaf((2, 3))
    for primal, function in itertools.product([x, x.detach()], [gk.gelu, lambda x: torch.ops.gokern.gelu(x, "none")]):
        gk.gelu(x)  # registers the operators
        with torch.autograd.forward_ad.dual_level(), pytest.raises(TypeError, match=r"gelu: .* forward-mode"):
            function(torch.autograd.forward_ad.make_dual(primal, x.detach()))
        with pytest.raises(TypeError, match=r"gelu: .*torch\.func"):
            torch.func.grad(lambda x, function=function: function(x).sum())(primal)
        with pytest.raises(TypeError, match="gelu: "):
            torch.func.jvp(function, (primal,), (primal,))
    with pytest.raises(TypeError, match=r"gelu: .*vmap"):
        torch.vmap(gk.gelu)(x)


@each("backend", TORCHES)
def test_changing_a_saved_tensor_is_noticed(backend):
    x = leaf(ROWS, backend) * 1
    normed, weights = gk.rms_norm(x), gk.softmax(x)
    with torch.no_grad():
        gk.add(x, 1, out=x)
    for result in normed, weights.mul_(2):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


@each("backend", TORCHES)
def test_a_saved_tensor_may_be_out_where_torch_allows_it(backend):
    x, factor = leaf((3,), backend), torch.ones(3, dtype=torch.float64, device=backend.device)
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        result = x * factor
        gk.add(factor, 1, out=factor)
        result.sum().backward()
    assert (x.grad.tolist(), factor.tolist()) == ([1] * 3, [2] * 3)


@each("backend", TORCHES)
def test_autocast_gives_gradients_in_the_parameters_type(backend):
    call = fused_linear("gelu", ROWS, (8, 8), ROW, ROWS)
    tensors = call.tensors(backend, torch.float32)
    want = differentiate(call, [tensor.detach().bfloat16().requires_grad_() for tensor in tensors])
    with torch.autocast(tensors[0].device.type, torch.bfloat16):
        result = call(*tensors)
        assert gk.rms_norm(tensors[0]).dtype == torch.float32
    got = differentiate(lambda *_: result, tensors)
    assert_same(got, [want[0], *(gradient.float() for gradient in want[1:])])


def gated_block(library, x, residual, scale, gate, up, down):
    normed, residual = library.add_rms_norm(x, residual, scale)
    hidden = library.silu_mul(library.linear(normed, gate), library.linear(normed, up))
    return library.linear(hidden, down, residual=residual)


@pytest.mark.gpu("torch")
def test_the_backward_pass_runs_on_the_forward_stream():
    call = Call("block", gated_block, (ROWS, ROWS, ROW, (8, 8), (8, 8), (8, 8)))
    tensors = call.tensors(TORCH)
    want = differentiate(call, tensors)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        result = call(*call.tensors(TORCH))  # warms the allocator, which would otherwise synchronise
        del result
        tensors = call.tensors(TORCH)
        result = call(*tensors)
        grad = leaf(ROWS, TORCH, seed=99).detach().mul(8).round()
        torch.cuda._sleep(50_000_000)
        got = torch.autograd.grad(result, tensors, grad.div_(8))
    torch.cuda.synchronize()
    assert_same(list(got), want[1:])


def test_a_block_follows_torch():
    call = Call("block", gated_block, (ROWS, ROWS, ROW, (8, 8), (8, 8), (8, 8)))
    assert_as_torchs(call, call.tensors(TORCH_CPU))
