"""Variants, their knobs, and `explain`."""

import math

import numpy as np
import pytest

import gokern as gk
from gokern.bench._ops.blur import BLUR1D
from gokern.bench._ops.elementwise import ADD, SAXPY
from gokern.bench._ops.gray import RGB_TO_GRAY
from gokern.bench._record.rounding import parts
from gokern.bench._record.values import random
from gokern.bench._records import RECORDS
from support.backends import BACKENDS, JAX_CPU, NUMPY, PROCESSORS, STAGED, TORCH, TORCH_CPU
from support.harness import Case, Scene, arguments, cases, each
from support.layouts import empty
from support.operations import DESIGNS, EXACT, MAP_DESIGNS, MAPS, OTHER_DESIGNS, with_ladders

# The manual says that these names are stable. A later variant need not be added.
RELEASED = {
    "add": "f32 f32x4 f16x2 f16x8",
    "saxpy": "naive grid_stride",
    "blur1d": "naive shared",
    "rgb_to_gray": "naive",
    **dict.fromkeys(["softmax", "log_softmax", "layer_norm"], "multipass"),
    **dict.fromkeys(["matmul", "linear"], "naive tiled register_tiled mma wgmma few_rows cublas"),
    "attention": "naive tiled mma wgmma decode",
    **dict.fromkeys(["conv1d", "conv2d"], "direct register_tiled depthwise implicit_gemm strips"),
}
WIDTHS = {"f32": 1, "f32x4": 4, "f16x2": 2, "f16x8": 8, "naive": 1, "grid_stride": 1}
RUNGS = [case for case in cases([TORCH, STAGED], [ADD, SAXPY], ladder=True) if case.variant != "default"]


def with_knobs(case, **knobs):
    return case.but(variant=gk.variant(case.variant, **knobs))


@each("op", RECORDS.values())
def test_the_ladders_names(op):
    released = RELEASED.get(op.name, "").split()
    assert gk.variants(op.name) == [*op.declared.variants, "default"]
    assert [name for name in op.declared.variants if name in released] == released
    assert set(op.serves) <= set(op.declared.variants)


@each("case", cases([NUMPY, TORCH_CPU, STAGED, TORCH], MAP_DESIGNS, dtypes=("uint8", "float16", "float32")))
def test_the_variants_that_serve_a_call(case):
    ladder = [name for name, served in case.op.ladder.items() if case.backend.on_gpu and case.dtype in served]
    assert case.variants(case.sample((9,))) == [*ladder, "default"]


@each("case", RUNGS)
def test_elements_per_block(case):
    width, length = WIDTHS[case.variant], 8192
    args = case.arguments((length,))
    assert case.explain(*args).knobs["elements_per_block"] == 256 * width
    for elements in width, 256, 1024 * width:
        tuned = with_knobs(case, elements_per_block=elements)
        plan = tuned.explain(*args)
        (launch,) = plan.launches
        assert (plan.variant, plan.knobs["elements_per_block"]) == (case.variant, elements)
        assert launch.block == (elements // width, 1, 1)
        if case.variant != "grid_stride":
            assert launch.grid == (length // elements, 1, 1)
        for size in 3, 257, length + 5:
            tuned.check(*case.arguments((size,)), out="dense")
        tuned.check(*case.arguments((1031,), "offset", only=0), out="offset")


@each("case", RUNGS)
def test_elements_per_block_that_no_block_can_take(case):
    width, args = WIDTHS[case.variant], case.arguments((9,))
    for elements in [0, -width, 1025 * width] + [width + 1] * (width > 1):
        refused = with_knobs(case, elements_per_block=elements)
        refused.refuses(ValueError, ["elements_per_block", str(elements)], *args, out=args[-1])


@each("case", with_ladders([TORCH]))
def test_an_unknown_knob(case):
    with_knobs(case, warp_speed=9).refuses(ValueError, ["warp_speed"], case.sample((9,)))


@each("case", cases([TORCH], EXACT) + [Case(TORCH, BLUR1D, variant=name) for name in BLUR1D.ladder])
@each("layout", ["offset", "padded"])
def test_the_knobs_that_explain_lists_leave_the_result_alone(case, layout):
    args = case.arguments((37, 1031), layout)
    knobs = case.explain(*args).knobs
    assert knobs
    for settings in {"threads": 32, "unroll": 8}, {"threads": 1024, "unroll": 3}:
        with_knobs(case, **{name: settings.get(name, value) for name, value in knobs.items()}).check(*args, out="dense")


@each("case", [case for case in RUNGS if case.op is ADD])
def test_a_variant_never_switches_to_serve_another_type(case):
    other = "float16" if case.dtype == "float32" else "float32"
    for dtypes in (other, other), ("bfloat16", "bfloat16"), ("int32", "int32"), (case.dtype, other):
        args = [random((9,), dtype) for dtype in dtypes]
        out = empty((9,), ADD.expected(*args).values.dtype)
        case.refuses(ValueError, [case.variant, dtypes[1]], *args, out=out)


@each("case", cases([NUMPY, TORCH_CPU, JAX_CPU], DESIGNS))
def test_the_cpu_has_only_the_default(case):
    sample = case.sample((9,))
    for variant in *gk.variants(case.op.name)[:-1], gk.variant("default", threads=64):
        case.refuses(ValueError, [variant, "CPU"], sample, variant=variant)
    if case.backend.holds(case.expected(sample)):
        assert all(map(case.backend.made, parts(case.call(sample.mapped(case.backend.put), variant="default"))))


@each("case", cases([NUMPY, TORCH_CPU, TORCH], DESIGNS))
def test_what_is_no_variant(case):
    sample = case.sample((9,))
    case.refuses(ValueError, ["fastest", *gk.variants(case.op.name)], sample, variant="fastest")
    case.refuses(TypeError, ["variant"], sample, variant=4)


@each("value", [1.5, "256", True, None])
def test_a_knob_is_an_integer(value):
    with pytest.raises(TypeError, match="elements_per_block"):
        gk.variant("f32", elements_per_block=value)


@each("case", cases(BACKENDS, MAPS) + cases(PROCESSORS, OTHER_DESIGNS))
def test_explain(case):
    sample = case.sample((6, 50))
    plan = case.explain(sample)
    assert plan.operation == case.op.name and plan.variant in gk.variants(case.op.name)
    assert plan.device == ("cuda:0" if case.backend.on_gpu else "cpu")
    assert plan.bytes > 0
    for word in case.op.name, plan.device, *(launch.kernel for launch in plan.launches):
        assert word in str(plan)
    if case.op.flops is not None:
        assert plan.flops == 300 * case.op.flops
    if case.op.works_by:
        assert plan.bytes == sum(x.nbytes for x in (*sample.arrays.values(), *parts(case.expected(sample).results)))
        assert (plan.variant, plan.scratch, len(plan.launches)) == ("default", 0, case.backend.on_gpu)


@each("case", cases([NUMPY, STAGED, TORCH], [op for op in DESIGNS if "out" not in op.skips]))
def test_explain_runs_nothing(case):
    sample, scene = case.sample((9,)), Scene(case.backend)
    if out := parts(case.out_for(case.expected(sample))):
        sample = sample.but(out=out if len(out) > 1 else out[0])
    placed = sample.mapped(scene.put)
    assert gk.explain(case.op.name, *placed.args, **placed.keywords, **case.backend.options).bytes
    scene.collect()


def test_explain_counts_a_broadcast_operand_once():
    a, b = arguments(ADD, (8, 10), layout="broadcast", only=1)
    assert Case(NUMPY, ADD).explain(a, b).bytes == 2 * a.nbytes + b[0].nbytes


@each("ask", ["explain", "variants"])
def test_asking_about_a_wrong_call_raises(ask):
    with pytest.raises(ValueError, match=r"no operation 'sub'.*add"):
        getattr(gk, ask)("sub")
    with pytest.raises(TypeError, match="name"):
        getattr(gk, ask)(gk.add)
    with pytest.raises(ValueError, match="broadcast"):
        getattr(gk, ask)("add", np.ones(2), np.ones(3), device="cpu")


@pytest.mark.gpu("torch")
def test_the_textbook_variants_have_the_textbooks_geometry():
    (naive,) = Case(TORCH, RGB_TO_GRAY, variant="naive").explain(*arguments(RGB_TO_GRAY, (33, 50))).launches
    assert (naive.block, naive.grid) == ((16, 16, 1), (4, 3, 1))
    (shared,) = Case(TORCH, BLUR1D, variant="shared").explain(*arguments(BLUR1D, (999,))).launches
    assert shared.shared_memory == (shared.block[0] + 2) * 4
    args = arguments(SAXPY, (2**20,))
    (looping,) = Case(TORCH, SAXPY, variant="grid_stride").explain(*args).launches
    assert math.prod(looping.grid + looping.block) < 2**20
