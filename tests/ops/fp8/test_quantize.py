"""Quantising gives the reference's bits in every block shape, and the fused forms what their parts would."""

import numpy as np
import pytest

import gokern as gk
from gokern.bench._ops.fp8 import BLOCKS, E5M2, GATE_FP8, QUANTIZE_FP8, RMS_NORM_FP8
from gokern.bench._record.values import normal, random
from sim.simulated import SM_75, SM_90
from support.backends import NUMPY, PROCESSORS, TORCH
from support.harness import Case, each
from support.layouts import holding
from support.sanitizer import check_tightly, tight


@pytest.mark.sanitize
@each("backend, block", [(backend, block) for backend in PROCESSORS for block in BLOCKS])
def test_every_block(backend, block):
    for shape, dtype in ((2, 131, 264), "bfloat16"), ((130, 259), "float32"):
        check_tightly(Case(backend, QUANTIZE_FP8, dtype), tight(shape, dtype), block=block)


@each("block", [(1, 128), (None, 128)])
def test_blocks_on_the_simulator(block):
    check_tightly(Case(SM_90, QUANTIZE_FP8), tight((131, 136), "bfloat16"), block=block)


@each("backend", [*PROCESSORS, SM_75])
def test_ties_and_the_ends_of_float32(backend):
    """Quotients of so few bits are often ties, which a product with the reciprocal would miss."""
    sizes = np.float32([1e-45, 1e-40, 1e-36, 3e-33, 1e-19, 1, 7, 3e33])[:, None] * np.arange(3, 35, 2, np.float32)
    x = sizes.reshape(-1, 1) * np.arange(-448, 64, 2, dtype=np.float32)
    x[:, -1] = -0.0
    Case(backend, QUANTIZE_FP8).check(holding(x))
    if backend is not SM_75:
        Case(backend, QUANTIZE_FP8).check(holding(x), dtype=E5M2)


@each("backend", PROCESSORS)
@each("width", [128, 4096, 16392, 32776])
def test_wide_rows(backend, width):
    x, other, weight = (holding(normal(shape, "bfloat16", i)) for i, shape in enumerate([(3, width)] * 2 + [(width,)]))
    for block in BLOCKS[1:3]:
        Case(backend, QUANTIZE_FP8).check(x, block=block)
        Case(backend, GATE_FP8).check(x, other, block=block, activation="gelu_tanh")
        Case(backend, RMS_NORM_FP8).check(x, weight, residual=other, offset=1.0, block=block)


@each("backend", [NUMPY, TORCH, SM_90])
def test_a_fused_form_is_its_parts(backend):
    """Whole numbers keep the sum of squares exact in any order."""
    x, other = (backend.hold(np.rint(random((5, 520), "float16", seed) / 8)) for seed in (1, 2))
    weight, residual = backend.hold(normal((520,), "float32")), backend.hold(np.rint(random((5, 520), "float32")))
    normed, total = gk.add_rms_norm(x, residual, weight, **backend.options)
    wanted = *gk.quantize_fp8(normed, **backend.options), total
    out = *gk.quantize_fp8(x, **backend.options), residual
    got = gk.rms_norm_fp8(x, weight, residual=residual, out=out, **backend.options)
    wanted += gk.quantize_fp8(gk.silu_mul(x, other, **backend.options), **backend.options)
    for a, b in zip(got + gk.gate_fp8(x, other, **backend.options), wanted, strict=True):
        assert backend.to_numpy(a).tobytes() == backend.to_numpy(b).tobytes()


def test_scales_of_groups_have_the_rows_innermost():
    assert gk.quantize_fp8(np.ones((2, 3, 256), np.float32), block=(1, 128), device="cpu")[1].strides == (12, 4, 24)
