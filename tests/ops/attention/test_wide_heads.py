"""Head sizes above 256, whose results are computed in chunks."""

import numpy as np
import pytest

from ops.attention import backward, ragged
from ops.attention.backward import Passes
from ops.attention.cases import check_ragged, on_gpu
from sim.simulated import SM_90
from support.backends import TORCH
from support.harness import each
from support.layouts import holding
from support.sanitizer import check_tightly

SIZES = (512, 512), (576, 512), (264, 264), (1024, 1000)
SIMULATED = [(on_gpu(variant, "bfloat16", 16).but(backend=SM_90), 264) for variant in ("wgmma", "decode")]
ON_GPU = [(on_gpu(name, "bfloat16", dim), wide) for name in ("wgmma", "mma", "decode") for dim, wide in SIZES]
ON_GPU += [(on_gpu("tiled", "float32", 40), 512), (on_gpu("tiled", "float64", 40), 300)]


@each("case, value_dim", SIMULATED + ON_GPU)
def test_dense(case, value_dim):
    queries, lengths = 3 if case.variant == "decode" else 131, holding(np.int32([150, 70]), guard=0)
    args = case.operands(queries, 150, batch=2, kv_heads=1, value_dim=value_dim, guard=0)
    check_tightly(case, *args, causal=True, kv_lengths=lengths, return_lse=True)


@pytest.mark.sanitize
@each("case", [on_gpu("wgmma", "bfloat16", 16)])
def test_blocks_that_take_several_chunks(case):
    check_ragged(case, 5, 70, batch=2, heads=75, kv_heads=1, value_dim=520)


@each("case", ragged.on(TORCH, [("default", "bfloat16"), ("mma", "float16")]))
@each("dim", [320, 512])
def test_packed_and_paged(case, dim):
    ragged.check(case, ragged.sample_of(case, dim=dim, window=100, return_lse=True))


@each(
    "passes",
    [Passes(SM_90, "default", "bfloat16", 16, 264, forward="wgmma")]
    + [Passes(TORCH, "default", "bfloat16", *sizes) for sizes in SIZES],
)
def test_the_backward_pass(passes):
    passes.check(131, 70, batch=2, causal=True, lengths=[70, 33])


@each("passes", [Passes(TORCH, "mma", "float16", 320)])
def test_the_backward_pass_with_every_option(passes):
    backward.check_options(passes)
    backward.check_packed(passes)
