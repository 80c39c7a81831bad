"""Shapes that the knobs can give attention's kernels, with enough work that each reuses its shared memory."""

import numpy as np
import pytest

import gokern as gk
from ops.attention.cases import check_ragged, on_gpu, random_mask
from support.harness import each
from support.knobs import knobs, skip_unless_present, tuned
from support.sanitizer import check_tightly

pytestmark = pytest.mark.gpu("torch")
TEAMS = knobs(
    {"threads": 128, "threads_per_row": 8, "rows_per_thread": 4},
    {"threads": 128, "threads_per_row": 16, "rows_per_thread": 2},
    {"threads": 256, "threads_per_row": 16, "rows_per_thread": 4},
)
TEAMS_TYPES = each("dtype, dim", [("float32", 72), ("float32", 135), ("float64", 40), ("float16", 24)])


def teams(knobs, dtype, dim):
    if knobs["threads"] > 128:
        skip_unless_present("mma")  # older GPUs have too little shared memory
    return on_gpu(tuned("tiled", **knobs), dtype, dim)


@TEAMS
@TEAMS_TYPES
def test_teams_with_several_rows(knobs, dtype, dim):
    case = teams(knobs, dtype, dim)
    q, k, v = case.operands(150, 400, heads=2, kv_heads=1)
    for window in None, 250:
        case.verify(q, k, v, causal=True, window=window)
    case.verify(q, k, v, mask=random_mask((150, 400), "bool"), causal="top_left")
    q[...], k[...], v[...] = q[..., :1], k[..., :1], v[:, :, :1]  # equal terms, whose roundings add up
    case.verify(q, k, v)


@pytest.mark.sanitize
@TEAMS
@TEAMS_TYPES
def test_teams_that_take_several_tiles(knobs, dtype, dim):
    check_ragged(teams(knobs, dtype, dim), 35, 150, batch=3, heads=1)


@pytest.mark.sanitize
@knobs(
    {"warpgroups": 1, "q_in_regs": 2, "q_stages": 1, "dynamic_scheduler": 1},
    {"warpgroups": 2, "q_in_regs": 2, "q_stages": 1, "dynamic_scheduler": 2},
    {"warpgroups": 2, "q_in_regs": 1, "q_stages": 2, "dynamic_scheduler": 1},
    {"warpgroups": 3, "q_in_regs": 1, "q_stages": 1, "dynamic_scheduler": 2},
)
def test_blocks_that_stay_for_ten_pieces(knobs):
    case = on_gpu(tuned("wgmma", tile_n=16, stages=2, **knobs), "bfloat16", 16)
    check_ragged(case, 5, 29, batch=10, heads=gk.devices()[0].multiprocessors, kv_heads=1)


@pytest.mark.sanitize
@each("queries, keys", [(9, 13), (16, 30)])
def test_many_short_sequences(queries, keys):
    check_ragged(on_gpu("default", "bfloat16", 32), queries, keys, batch=70, heads=8)


@pytest.mark.sanitize
@knobs(*({"kv_splits": splits, "cluster_merge": 2} for splits in (2, 3, 8)), {"kv_splits": 3, "cluster_merge": 1})
@each("queries, dim", [(1, 128), (5, 80), (23, 16)])
def test_splits_that_meet(knobs, queries, dim):
    if knobs["cluster_merge"] == 2:
        skip_unless_present("wgmma")  # clusters too are Hopper's
    case = on_gpu(tuned("decode", **knobs), "bfloat16", dim)
    check_ragged(case, queries, 900, batch=3, heads=3, kv_heads=1)


@pytest.mark.sanitize
@each("variant, dtype", [("tiled", "float32"), ("mma", "float16"), ("decode", "float16"), ("wgmma", "float16")])
def test_promoted_sums_follow_a_rising_maximum(variant, dtype):
    unsplit = {"decodes": 1} if variant == "tiled" else {}
    case = on_gpu(tuned(variant, promotion_interval=16 if variant == "decode" else 256, **unsplit), dtype, 64)
    q, k, v = case.operands(70, 1100, heads=2, guard=0)
    k *= np.linspace(0, 8, 1100).astype(dtype)[:, None]
    check_tightly(case, q, k, v, causal=True)
    check_ragged(case, 3, 600, batch=3, heads=gk.devices()[0].multiprocessors // 2, kv_heads=1)
