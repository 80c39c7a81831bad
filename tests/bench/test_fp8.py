"""Benchmarks of the FP8 operations."""

import torch

import gokern as gk
from gokern import bench
from support.derivatives import TORCHES
from support.harness import each


@each("backend", TORCHES)
def test_against_torch(backend):
    x, weight = (torch.randn(rows, 256, device=backend.device).bfloat16() for rows in (16, 32))
    operands = [y for each in (x, weight / 16) for y in gk.quantize_fp8(each, block=(None, None))]
    q = gk.quantize(weight / 16, bits="fp8", group_size=None)
    product = bench.against_torch("scaled_linear", *operands, cache="warm", rtol=0.02, atol=0.02)
    assert product.rows[0].name == "torch._scaled_mm"
    gated = bench.against_torch("scaled_gated_linear", *gk.quantize_fp8(x), q, q, cache="warm", rtol=0.04, atol=0.04)
    assert all(row.correct for report in (product, gated) for row in report.rows), (product, gated)
