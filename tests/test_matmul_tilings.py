"""Each shape that the knobs can give the tuned products' kernels, whichever of them the planner now prefers."""

import pytest

import gokern as gk
import quantized
from harness import each
from products import on_gpu, skip_unless_present, whole


def wgmma(tile_m, tile_n, groups, **others):
    plain = {"swap": 1, "turns": 1, "cluster_m": 1, "cluster_n": 1, "split": 1, "resident": 1}
    return {"tile_m": tile_m, "tile_n": tile_n, "groups": groups} | plain | others


def with_knobs(variant, dtype, knobs):
    skip_unless_present(variant)
    return on_gpu(gk.variant(variant, **knobs), dtype)


def knobs(*settings):
    ids = [",".join(f"{name}={value}" for name, value in each.items() if value != 1) for each in settings]
    return pytest.mark.parametrize("knobs", settings, ids=ids)


pytestmark = pytest.mark.gpu("torch")
PERSISTENT = [
    wgmma(64, 16, 1, cluster_m=2),
    wgmma(64, 96, 1, resident=2),
    wgmma(128, 224, 2, cluster_m=2, cluster_n=2),
    wgmma(128, 192, 2, turns=2, cluster_m=2),
    wgmma(192, 160, 3, cluster_n=2),
    wgmma(256, 128, 2, swap=2, stages=2),
    wgmma(128, 176, 2, swap=2, turns=2, cluster_n=2),
    wgmma(64, 48, 1, swap=2),
    wgmma(256, 152, 2, swap=2, cluster_n=2),
    wgmma(128, 72, 2),
    wgmma(128, 120, 2, turns=2),
]
SPLIT = [
    wgmma(64, 8, 1, swap=2, split=8),
    wgmma(64, 32, 1, split=3),
    wgmma(128, 88, 2, cluster_n=2, split=3),
    wgmma(128, 128, 2, cluster_m=2, cluster_n=2, split=2),
    wgmma(192, 112, 3, cluster_m=2, split=2),
    wgmma(128, 256, 2, split=2),
]


@knobs(*PERSISTENT)
@each("order", ["NT", "TN"])
def test_blocks_that_stay_for_several_tiles(knobs, order):
    case = with_knobs("wgmma", "bfloat16", knobs)
    case.check_exactly(*case.operands(3400, 3016, 328, whole, order))


@knobs(*SPLIT, *PERSISTENT[3:])
@each("n", [264, 259])
def test_the_epilogue_after_each_way_out(knobs, n):
    case = with_knobs("wgmma", "float16", knobs).linear
    x, weight = case.operands(131, n, 1160, whole)
    bias, residual = whole((n,), case.dtype, 2), whole((131, n), case.dtype, 3)
    case.check_exactly(x, weight.T, bias, activation="relu", residual=residual)


@knobs(*(each for each in PERSISTENT if each["swap"] == 2))
def test_a_batch_that_leaves_transposed(knobs):
    case = with_knobs("wgmma", "float16", knobs)
    case.check_exactly(whole((3, 77, 136), case.dtype), whole((3, 136, 200), case.dtype, 1))


@knobs(wgmma(256, 128, 2, cluster_n=2), wgmma(64, 64, 1, split=4))
@each("order", ["NT", "TT"])
def test_tf32_from_shared_memory_and_from_registers(knobs, order):
    case = with_knobs("wgmma", "tf32", knobs)
    case.check_exactly(*case.operands(300, 264, 200, whole, order))


@knobs(
    {"tile_m": 256, "tile_n": 128, "thread_m": 16, "thread_n": 8, "resident": 1},
    {"tile_m": 128, "tile_n": 256, "thread_m": 8, "thread_n": 16, "resident": 1, "depth": 8},
    {"tile_m": 128, "tile_n": 128, "thread_m": 8, "thread_n": 8, "resident": 1, "stages": 2},
)
@each("order", ["NT", "TN"])
def test_register_tiles(knobs, order):
    case = with_knobs("register_tiled", "float32", knobs)
    case.check_exactly(*case.operands(521, 515, 77, whole, order, aligned=True))


@each("dtype", ["bfloat16", "tf32"])
@each("order", ["NT", "TN"])
def test_large_mma_tiles(dtype, order):
    case = with_knobs("mma", dtype, {"tile": 128})
    case.check_exactly(*case.operands(300, 264, 328, whole, order))


@pytest.mark.sanitize
@knobs(*SPLIT[:4], *PERSISTENT[2:4], *PERSISTENT[6:])
def test_clusters_on_tight_allocations(knobs):
    case = with_knobs("wgmma", "bfloat16", knobs)
    case.check_exactly(*case.operands(131, 264, 520, whole, guard=0), guard=0)


@pytest.mark.sanitize
@knobs(
    {"tokens": 8, "groups": 1, "ways": 4, "split": 3},
    {"tokens": 32, "groups": 1, "ways": 2, "split": 8},
    {"tokens": 64, "groups": 2, "ways": 2, "split": 6},
    {"tokens": 96, "groups": 3, "ways": 1, "split": 8},
    {"tokens": 176, "groups": 2, "ways": 1, "split": 1},
    {"tokens": 224, "groups": 2, "ways": 1, "split": 1},
)
def test_quantized_tiles(knobs):
    skip_unless_present("wgmma")
    case = quantized.DEFAULT.but(variant=gk.variant("wgmma", slabs=1, steps=2, **knobs))
    case.check_exactly(case.x(233, 2200, guard=0), case.weight(201, 2200), guard=0)
