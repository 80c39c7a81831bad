"""What matmul and linear refuse, what `explain` says of them, and torch's autocast."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional

import gokern as gk
from gokern.bench._ops.matmul import LINEAR, MATMUL
from gokern.bench._record.values import whole
from ops.matmul.cases import FAST, on_gpu
from support.backends import NUMPY, PROCESSORS, STAGED, TORCH, TORCH_CPU
from support.harness import Case, assert_matches, cases, each
from support.layouts import empty, ones
from support.tensors import assert_same, autocast


@each("backend", [*PROCESSORS, TORCH_CPU, STAGED])
def test_shapes_that_do_not_fit(backend):
    out = empty((2, 5), "float32")
    for a, b in ((2, 3), (4, 5)), ((3,), (4,)), ((2, 0), (1, 5)), ((2, 2, 3), (4, 3, 5)), ((), (3,)), ((3,), ()):
        Case(backend, MATMUL).refuses(ValueError, [str(a), str(b)], ones(*a), ones(*b), out=out)
    linear, x = Case(backend, LINEAR), ones(2, 3)
    for weight in (3, 5), (1, 5, 3):
        linear.refuses(ValueError, ["(2, 3)", "weight", str(weight)], x, ones(*weight), out=out)
    for shape in (2,), (3, 5), (1, 2, 5):
        linear.refuses(ValueError, ["bias", str(shape), "(2, 5)"], x, ones(5, 3), ones(*shape), out=out)
        linear.refuses(ValueError, ["residual", str(shape), "(2, 5)"], x, ones(5, 3), residual=ones(*shape), out=out)


@each("backend", PROCESSORS)
def test_mixed_types(backend):
    x, half, out = ones(3, 3), ones(3, 3, dtype="float16"), empty((3, 3), "float32")
    Case(backend, MATMUL).refuses(TypeError, ["float32", "b is float16"], x, half, out=out)
    linear = Case(backend, LINEAR)
    linear.refuses(TypeError, ["float32", "weight is float16"], x, half, out=out)
    linear.refuses(TypeError, ["float32", "bias is float16"], x, x, half, out=out)
    linear.refuses(TypeError, ["float32", "residual is float16"], x, x, residual=half, out=out)


@each("backend", PROCESSORS)
def test_unknown_settings(backend):
    x, linear = ones(3, 3), Case(backend, LINEAR)
    linear.refuses(ValueError, ["activation", "tanh", "silu"], x, x, activation="tanh", out=x)
    for precision in "high", None:
        linear.refuses(ValueError, ["precision", "tf32"], x, x, precision=precision, out=x)


@each("case", [on_gpu("wgmma", "float32"), on_gpu("wgmma", "float64")])
def test_tensor_cores_do_not_round_unasked(case):
    case.refuses(ValueError, [case.variant], *case.operands(64, 64, 64, whole), out=empty((64, 64), case.dtype))


@each("case", [on_gpu("few_rows", "float32")])
def test_few_rows_refuses_nine(case):
    case.refuses(ValueError, ["few_rows"], ones(9, 64), ones(64, 9), out=empty((9, 9), "float32"))


@each("case", FAST)
def test_explain(case):
    a, b = case.operands(129, 264, 72, whole)
    plan = case.explain(a, b)
    assert (plan.flops, plan.bytes) == (2 * 129 * 264 * 72, a.nbytes + b.nbytes + 129 * 264 * a.itemsize)
    assert bool(plan.launches) == case.backend.on_gpu


@each("backend", [NUMPY, STAGED])
def test_lists_and_empty_operands_in_either_byte_order(backend):
    matmul = Case(backend, MATMUL)
    assert_matches(matmul.call(np.float32([[1, 2], [3, 4]]), [1, 1]), np.float32([3, 7]))
    assert matmul.check(ones(2, 0, dtype=">f4"), ones(0, 3, dtype=">f4")).tolist() == [[0] * 3] * 2


def tensors(backend, dtype="float32"):
    """Return x, weight, bias and residual, of which a cast to 16 bits loses the fraction."""
    shapes = (136, 72), (264, 72), (264,), (136, 264)
    return [backend.put(whole(shape, dtype, seed)) * (1 + 2**-13) for seed, shape in enumerate(shapes)]


@each("backend", [TORCH_CPU, TORCH])
@each("dtype", [torch.bfloat16, torch.float16])
def test_autocast_casts_as_for_torchs_own(backend, dtype):
    x, weight, bias, residual = tensors(backend)
    rounded = x.round() @ weight.round().T + bias.round()
    with autocast(backend, dtype):
        for first in x, x.half(), x.bfloat16():
            assert gk.matmul(first, weight.T).dtype == torch.matmul(first, weight.T).dtype == dtype
        assert functional.linear(x, weight, bias).dtype == dtype
        got = gk.linear(x, weight, bias, activation="relu", residual=residual)
    assert_same(got, (rounded.relu() + residual.round()).to(dtype))


@each("backend", [TORCH_CPU, TORCH])
def test_what_autocast_leaves_alone(backend):
    x, weight, *_ = tensors(backend)
    plain, double = gk.linear(x, weight), gk.linear(x.double(), weight.double())
    with autocast(backend):
        assert_same(gk.linear(x.double(), weight.double()), double)
        assert_same(gk.linear(x, weight, out=torch.empty_like(plain)), plain)
        assert gk.matmul(ones(2, 2), ones(2, 2), device="cpu").dtype == np.float32
        for other in weight.double(), weight.int():
            with pytest.raises(TypeError, match="must be alike"):
                gk.linear(x, other)
        with autocast(backend, enabled=False):
            assert_same(gk.linear(x, weight), plain)


@pytest.mark.gpu("torch")
@each("backend, other", [(TORCH_CPU, TORCH), (TORCH, TORCH_CPU)])
def test_autocast_is_for_one_kind_of_device(backend, other):
    with autocast(other):
        assert gk.linear(*tensors(backend)[:2]).dtype == torch.float32


@each("case", cases([TORCH_CPU, TORCH], [LINEAR]))
def test_parameters_under_autocast(case):
    x, *parameters, _ = tensors(case.backend)
    with autocast(case.backend):
        want = gk.linear(x, *parameters)
        parameters = list(map(torch.nn.Parameter, parameters))
        result = gk.linear(x, *parameters)
        assert result.requires_grad
        assert_same(result.detach(), want)
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                assert_same(gk.linear(x, *parameters), want)


def test_autocast_without_torchs_private_switch(monkeypatch):
    x = torch.ones(2, 2)
    monkeypatch.delattr(torch._C, "_is_any_autocast_enabled")
    assert gk.matmul(x, x).dtype == torch.float32
    with autocast(TORCH_CPU):
        assert gk.matmul(x, x).dtype == torch.bfloat16


def test_a_product_does_not_import_torch():
    script = "import sys, gokern; gokern.linear([[1.0]], [[2.0]], device='cpu'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
