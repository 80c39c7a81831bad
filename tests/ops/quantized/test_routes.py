"""The routes of the calls that are not 16 bits by 16 on Hopper, and of groups that straddle a pipeline's stages."""

import pytest

import gokern as gk
from gokern._ops.quantized.speed import why_slower
from gokern.bench._ops.quantized import powers, uneven, weight
from gokern.bench._record.values import normal, whole
from ops.quantized.cases import DEFAULT, check_epilogue, layer
from sim.simulated import SM_75, SM_80, SM_90
from support.backends import NUMPY, TORCH
from support.harness import each
from support.layouts import holding


def route(case, *args, **kwargs):
    """Return the first word of each kernel's name."""
    launches = case.explain(*args, **kwargs).launches
    return [launch.kernel.removeprefix("quantized_linear_").split("_")[0] for launch in launches]


def tuned(case, **knobs):
    case.backend.require(case.variant)
    return case.but(variant=gk.variant(case.variant, **knobs))


PIPELINED = ("float16", "mma"), ("float32", "full_precision"), ("float64", "full_precision")


@each(
    "case, rows",
    [
        (layer(SM_90, "bfloat16", group_size=48), 5),
        (layer(SM_80, "bfloat16", group_size=160, bits=8), 5),
        *(
            (layer(TORCH, *design, group_size=size), rows)
            for design in [*PIPELINED, ("bfloat16", "wgmma")]
            for size, rows in [(16, 5), (16, 300), (48, 5), (80, 300), (192, 5), (320, 70)]
        ),
    ],
)
@pytest.mark.sanitize
def test_groups_of_any_multiple_of_16(case, rows):
    x, w = case.x(rows, 1000, guard=0), case.weight(67, 1000)
    assert not {"reference", "dequantize"} & set(route(case, x, w))
    case.check_exactly(x, w, guard=0)


@each(
    "case",
    [layer(SM_75, *PIPELINED[0]), layer(SM_80, *PIPELINED[1]), layer(SM_75, *PIPELINED[2])]
    + [layer(TORCH, *design) for design in PIPELINED],
)
@pytest.mark.sanitize
def test_k_is_split_across_blocks(case):
    case = tuned(case, split_k=3, promotion_interval=128)
    check_epilogue(case, 13, 67, 1800)
    assert route(case, case.x(13, 1800), case.weight(67, 1800))[-1] == "sums"


@each(
    "backend, dtype, tokens",
    [
        (SM_90, "float32", 64),
        (SM_80, "float64", 8),
        *((TORCH, dtype, tokens) for dtype in ("float32", "float64") for tokens in (8, 32)),
        (TORCH, "float32", 64),
    ],
)
@pytest.mark.sanitize
def test_full_precision_on_tensor_cores(backend, dtype, tokens):
    backend.require("mma")
    for splits, group_size in (1, 48), (2, 128):
        case = layer(backend, dtype, "full_precision", group_size=group_size)
        check_epilogue(tuned(case, tensor_cores=2, tokens=tokens, split_k=splits), 70, 67, 420)


def test_one_token_fills_a_gpu_without_clusters():
    case = layer(SM_80, "bfloat16")
    first = case.explain(case.x(1, 4096), case.weight(512, 4096)).launches[0]
    assert first.grid[0] * first.grid[1] >= 64


@each("dtype, first", [("float16", "mma"), ("bfloat16", "full")])
def test_sm_75_has_more_than_the_reference(dtype, first):
    case = layer(SM_75, dtype)
    x, w = case.x(3, 603, guard=0), case.weight(67, 603)
    assert route(case, x, w)[:2] == ["gather", first]
    case.check_exactly(x, w, guard=0)


@each(
    "backend, dtype, rows", [(SM_90, "float32", 6), *((TORCH, *each) for each in [("float32", 6), ("bfloat16", 300)])]
)
@pytest.mark.sanitize
def test_int8_with_scales_for_whole_rows_takes_the_tensor_cores(backend, dtype, rows):
    case = layer(backend, "bfloat16")
    x, scales = holding(whole((rows, 600), "int8"), guard=0), holding(powers((rows // 2, 1), dtype), guard=0)
    args = x, case.weight(67, 600), whole((67,), dtype)
    assert {"mma", "wgmma"} & set(route(case, *args, x_scales=scales))
    case.check_exactly(*args, x_scales=scales, activation="relu", guard=0)


@each("backend", [SM_90, TORCH])
@pytest.mark.sanitize
def test_many_float32_rows_take_a_dense_product(backend):
    case = layer(backend, "float32")
    assert route(case, case.x(600, 1000), case.weight(130, 1000))[0] == "dequantize"
    case = layer(backend, "float32", "dequantized")
    x, w = holding(whole((2, 30, 200), "int8"), guard=0), case.weight(67, 200, shuffled=True)
    scales = holding(powers((10, 2), "float32"), guard=0)
    assert route(case, x, w, x_scales=scales)[:2] == ["gather", "dequantize"]
    case.check_exactly(x, w, case.x(67), x_scales=scales, guard=0)


@each("backend", [SM_90, TORCH])
@pytest.mark.sanitize
def test_a_weight_is_dequantized_in_parts(backend):
    case = tuned(layer(backend, "float32", "dequantized", group_size=7), part_slabs=1)
    check_epilogue(case, 3, 130, 72)
    assert route(case, case.x(3, 72), case.weight(130, 72)).count("dequantize") == 3


@each("case", [DEFAULT.but(dtype=dtype) for dtype in ("float32", "float64")])
@each("rows", [1, 2, 7, 16, 49, 300, 400])
def test_wide_floats_at_each_number_of_rows(case, rows):
    x, w = case.x(rows, 4100, values=normal), case.weight(130, 4100, scales=uneven)
    assert "reference" not in route(case, x, w)
    case.check(x, w, case.x(130))


def test_why_a_weight_will_be_slower():
    def why(backend, *args, **options):
        return why_slower(weight((64, 256), *args, **options).on(backend))

    assert why(SM_90, "bfloat16", "fp8") is why(SM_75, "float16") is None
    assert "CPU" in why(NUMPY, "bfloat16")
    assert "needs sm_80 or later for bfloat16" in why(SM_75, "bfloat16")
    assert "16-bit type, but it is float32" in why(SM_90, "float32")
    assert "they are of 100" in why(SM_90, "float16", group_size=100)
