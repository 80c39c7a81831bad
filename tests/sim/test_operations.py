"""Each record's kernels run with no fault and match float64: on simulated Hopper, and a design's on the others too."""

import gokern as gk
from gokern.bench._ops.blur import BLUR1D
from gokern.bench._ops.rows import RMS_NORM, SOFTMAX
from gokern.bench._record.values import random
from sim.simulated import ARCHS, SM_75, SM_90
from support.draws import drawn
from support.harness import Case, each
from support.layouts import holding
from support.operations import EVERY, example_on, with_examples
from support.sanitizer import check_tightly

OURS = [op for op in EVERY if gk.variants(op.name) != ["cufft", "default"] and "simulator" not in op.skips]


def serving(case, sample, **options):
    names = case.variants(sample, **options) if len(gk.variants(case.op.name)) > 1 else ["default"]
    return [case.but(variant=name) for name in names if name != "cublas"]


def borrows(op):
    """Return whether another's kernels do its main work. `moe`'s products are `grouped_linear`'s."""
    return op.like or op.name == "moe"


@each("op, sim", [(op, sim) for op in OURS for sim in ([SM_90] if borrows(op) else ARCHS)])
def test_each_variant_at_ragged_sizes(sim, op):
    calls = [("float16", (5, 48), "dense")]
    if sim in (SM_75, SM_90):  # one copies to shared memory through registers, and the other as all the rest do
        calls += [("float32", (7, 37), "offset")]
    if sim is SM_90 and not borrows(op):
        calls += [("bfloat16", (7, 37), "transposed"), (op.dtypes[-1], (3,), "dense")]
    for dtype, shape, layout in calls:
        first = Case(sim, op, dtype if dtype in op.dtypes else op.dtypes[0])
        sample = first.sample(shape, layout, only=0, guard=0)
        for case in serving(first, sample):
            check_tightly(case, sample)


@each("case, example", [(case, each) for case, each in with_examples([SM_90]) if case.op in OURS and not each.refused])
def test_a_records_examples(case, example):
    sample, _, expected = example_on(case, example, guard=0)
    case.check(sample, out="dense", guard=0, expected=expected)


@each("op", [op for op in OURS if op.works_by and not op.form])
def test_random_calls(op, request):
    for seed in range(request.config.getoption("--draws") // 4):
        case, sample, expected, out = drawn(SM_90, op, seed)
        case.check(sample, out=out, expected=expected)


@each("op", [SOFTMAX, RMS_NORM])
def test_rows_in_place_that_do_not_fill_their_block(op):
    x = holding(random((5, 16), "float32"))
    Case(SM_90, op).check(x, out=x)


def test_a_result_that_overlaps_its_input():
    case, x = Case(SM_90, BLUR1D), holding(random((70,), "float32"))
    case.check(x[:-1], out=x[1:])
