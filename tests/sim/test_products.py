"""The products' kernels for 3xTF32, float64 and small matrices, on the simulator. A GPU runs the same checks."""

import pytest

from gokern.bench._record.values import whole
from ops.matmul import checks
from ops.matmul.cases import on_gpu
from sim.simulated import SM_75, SM_80, SM_90, tuned
from support.harness import each


def on(sim, variant, dtype, **knobs):
    return tuned(on_gpu(variant, dtype).but(backend=sim), **knobs)


SPLITTING = [on(SM_90, "wgmma", "tf32x3", tile_n=64, stages=2, split_k=1), on(SM_80, "mma", "tf32x3", split_k=1)]


@each("case", SPLITTING)
def test_tf32x3(case):
    checks.has_float32s_accuracy(case, 40, 40, 520)
    checks.keeps_infinities_and_nan(case)


@pytest.mark.parametrize(
    "case, order",
    [
        (on(SM_90, "wgmma", "tf32x3", tile_n=32, cluster_m=2, stages=2, promotion_interval=64, split_k=2), "TN"),
        (on(SM_90, "mma", "float64", tile_m=128, tile_n=64, promotion_interval=32, split_k=2), "TT"),
        (on(SM_80, "mma", "float64", split_k=1), "NN"),
        (on(SM_90, "mma", "float32", split_k=2), "NN"),
        (on(SM_90, "mma", "float32", tile_m=32, tile_n=64, split_k=1), "TT"),
        (on(SM_75, "mma", "float16", split_k=2), "NN"),
    ],
    ids=str,
)
def test_a_batch_with_ragged_edges(case, order):
    checks.batch(case, 2, 132, 35 if order == "NN" else 36, 256 if case.variant.startswith("wgmma") else 150, order)


@pytest.mark.parametrize("dtype, size, order", checks.SMALL, ids=str)
def test_small_products_by_default(dtype, size, order):
    checks.batch(on(SM_90, "default", dtype), *size, order, kernel="small")


def test_few_rows_of_float32_get_a_flat_tile_and_split_k():
    case = on(SM_90, "default", "float32")
    knobs = case.explain(*case.operands(12, 2048, 1024, whole)).knobs
    assert (knobs["tile_m"], knobs["split_k"] > 1) == (16, True)
    checks.with_an_epilogue(case, 12, 300, 700)
