"""A gated layer's passes in training have the bits of a rounded product followed by the elementwise kernels."""

import pytest
import torch

import gokern as gk
from gokern._call import _entry
from support.backward import kernels, normal, placed, run
from support.harness import each
from support.knobs import skip_unless_present
from support.sanitizer import tma_stores

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
GATES = {"silu": ["silu_mul"], "gelu": ["gelu_mul", "none"], "gelu_tanh": ["gelu_mul", "tanh"]}


def coarse(shape, dtype, seed, spread):
    """Return values whose sums of products are exact in float32, in any order, and not in 16 bits."""
    return ((64 * spread * normal(shape, F32, seed)).round().clamp(-127, 127) / 64).to(dtype)


def call(name, device, variant, *args):
    results = _entry.call(name, None, None, variant, *(placed(arg, device) for arg in args))
    return [torch.from_dlpack(result) if isinstance(result, gk.Array) else result.cpu() for result in results]


def check_forward(device, variant, rows, n, k, dtype, activation, biased):
    x, weights = coarse((*rows, k), dtype, 0, 1), [coarse((n, k), dtype, seed, 2 / k**0.5) for seed in (1, 2)]
    biases = [coarse((n,), dtype, 3 + i, 1) if has else None for i, has in enumerate(biased)]
    factors = [
        (x.double() @ weight.double().T + (0 if bias is None else bias)).to(dtype)
        for weight, bias in zip(weights, biases, strict=True)
    ]
    name, *form = GATES[activation]
    got = call("gated_linear_forward", device, variant, x, weights[0], biases[0], weights[1], biases[1], activation)
    torch.testing.assert_close(got, factors + run(name, device, [*factors, *form]), rtol=0, atol=0)


def check_backward(device, variant, rows, n, k, dtype, activation, valued):
    grad, weight = coarse((*rows, k), dtype, 0, 1), coarse((k, n), dtype, 1, 2 / k**0.5)
    gate, up = 3 * normal((*rows, n), dtype, 2), normal((*rows, n), dtype, 3)
    wanted = run("gate_backward", device, [(grad.double() @ weight.double()).to(dtype), gate, up, activation])
    got = call("gated_linear_backward", device, variant, grad, weight, gate, up, activation, valued)
    torch.testing.assert_close(got, wanted[: 2 + valued], rtol=0, atol=0)


@each("activation, dtype", [("silu", F32), ("gelu", BF16), ("gelu_tanh", F16)])
def test_on_the_cpu(activation, dtype):
    for rows, n, k in ((2, 5), 21, 13), ((), 8, 3):
        check_forward("cpu", None, rows, n, k, dtype, activation, (False, True))
        for valued in 0, 1:
            check_backward("cpu", None, rows, n, k, dtype, activation, valued)


@pytest.mark.parametrize(
    "device", ["sim", pytest.param("cuda", marks=[pytest.mark.gpu("torch"), pytest.mark.sanitize])]
)
def test_hoppers_kernels_at_ragged_edges(device):
    if device == "cuda":
        skip_unless_present("wgmma")
    variant = gk.variant("wgmma", tile_m=128, tile_n=192, warpgroups=2, pingpong=2, cluster_m=2, cluster_n=1)
    with tma_stores(device == "cuda"):
        check_forward(device, variant, (3, 47), 104, 72, BF16, "silu", (True, False))
    check_backward(device, variant, (3, 47), 200, 72, BF16, "silu", 1)


@pytest.mark.gpu("torch")
@each("variant", [None, "composed", "wgmma"])
@each("activation, dtype, flag", [("silu", BF16, 0), ("silu", BF16, 1), ("gelu", F16, 1), ("gelu_tanh", BF16, 1)])
def test_many_tiles_for_each_block(activation, dtype, flag, variant):
    skip_unless_present(variant)
    check_forward("cuda", variant, (3, 1047), 4104, 328, dtype, activation, (flag, flag))
    check_backward("cuda", variant, (3, 1047), 4104, 328, dtype, activation, flag)


def test_a_large_pass_is_one_launch_on_hopper():
    grad, weight, gate = (gk.empty(shape, "bfloat16", device="sim") for shape in [(2200, 8), (8, 2048), (2200, 2048)])
    names, scratch = kernels("gated_linear_backward", "sim", [grad, weight, gate, gate, "silu", 1])
    assert (len(names), scratch) == (1, 0)
    weight = gk.empty((2048, 8), "bfloat16", device="sim")
    assert len(kernels("gated_linear_forward", "sim", [grad, weight, None, weight, None, "silu"])[0]) == 1


def test_the_fused_variant_says_what_it_needs():
    with pytest.raises(ValueError, match="multiple of 16 bytes"):
        check_backward("sim", "wgmma", (4,), 12, 8, BF16, "silu", 1)
