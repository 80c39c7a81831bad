"""The backward passes of the activations."""

import pytest
import torch

import gokern as gk
from support.backward import (
    ACTIVATIONS,
    assert_close,
    check_activation,
    check_gelu_mul,
    check_silu_mul,
    normal,
    run,
)
from support.harness import each
from support.tensors import on_each_device

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


def spread(dtype):
    """Return 37 rows that cover the activations' bends, and values far beyond."""
    values = 3 * normal((37, 48), dtype, 0)
    values[0, :9] = torch.tensor([0, -14, 11, -90, 90, -1000, 1000, -60000, 60000])
    if dtype != F16:
        values[1, :2] = torch.tensor([-1e30, 1e30])
    return values


@on_each_device
@each("dtype", [BF16, F16, F32, F64])
@each("activation", list(ACTIVATIONS))
def test_activations(device, activation, dtype):
    check_activation(device, activation, spread(dtype), 0.0)
    check_activation(device, activation, spread(dtype)[:, :47], normal((47,), dtype, 2), "offset")


@on_each_device
@each("dtype", [BF16, F16, F32, F64])
def test_silu_mul(device, dtype):
    gate = spread(dtype).clamp(-1000, 1000)
    check_silu_mul(device, gate, normal(gate.shape, dtype, 2))
    check_silu_mul(device, gate[:, :47], normal((47,), dtype, 2), "transposed")


@pytest.mark.parametrize("device", ["cpu", "sim", pytest.param("cuda", marks=pytest.mark.gpu("torch"))])
@each("dtype", [BF16, F16, F32, F64])
@each("approximate", ["none", "tanh"])
def test_gelu_mul(device, dtype, approximate):
    gate = spread(dtype).clamp(-1000, 1000)
    check_gelu_mul(device, gate, normal(gate.shape, dtype, 2), approximate)
    check_gelu_mul(device, gate[:, :47], normal((47,), dtype, 2), approximate, "transposed")


@pytest.mark.parametrize("device", ["cpu", "sim", pytest.param("cuda", marks=pytest.mark.gpu("torch"))])
@each("activation, dtype", [("silu", BF16), ("gelu", F32), ("gelu_tanh", F16)])
def test_a_gate_with_its_value_has_the_bits_of_the_two_kernels(device, activation, dtype):
    name, *form = {"silu": ["silu_mul"], "gelu": ["gelu_mul", "none"], "gelu_tanh": ["gelu_mul", "tanh"]}[activation]
    gate = spread(dtype).clamp(-1000, 1000)
    grad, up = normal(gate.shape, dtype, 1), normal(gate.shape, dtype, 2)
    wanted = run(f"{name}_backward", device, [grad, gate, up, *form]) + run(name, device, [gate, up, *form])
    torch.testing.assert_close(run("gate_backward", device, [grad, gate, up, activation]), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", "sim", pytest.param("cuda", marks=pytest.mark.gpu("torch"))])
@each("width, rotated, interleaved", [(32, 32, 0), (48, 16, 0), (48, 32, 1), (7, 6, 1)])
def test_rotary(device, width, rotated, interleaved):
    grad, cos, sin = normal((3, 5, width), BF16, 0), normal((5, rotated), BF16, 1), normal((5, rotated), BF16, 2)
    (got,) = run("rotary_backward", device, [grad, cos, sin, interleaved])
    angles = cos.double(), sin.double()
    rows = [gk.rotary(row.expand(5, width), *angles, interleaved=interleaved) for row in torch.eye(width, dtype=F64)]
    terms = torch.stack(rows, 1) * grad.double().unsqueeze(2)
    assert_close(got, terms.sum(3), terms.abs().sum(3), BF16)
