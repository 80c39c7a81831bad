"""The rotary embedding's values and layouts. Its record has its refusals."""

from gokern.bench._ops.elementwise import ROTARY
from gokern.bench._record.values import FLOATS, random
from ops.elementwise.rotary import check_heads
from support.backends import BACKENDS, PROCESSORS
from support.harness import cases, each, in_layouts
from support.layouts import LAYOUTS, holding


@each("case", cases(PROCESSORS, [ROTARY], FLOATS))
def test_every_type_and_width(case):
    for shape in (3, 5, 2), (2, 33, 6), (3, 7, 80), (2, 130, 128), (0, 3, 4), (3, 0):
        case.check(*case.arguments(shape), out="dense")


@each("case,layout", in_layouts(cases(BACKENDS, [ROTARY], ["float16"]), LAYOUTS))
def test_layouts(case, layout):
    case.check_both(*case.arguments((3, 9, 16), layout))


@each("case", cases(PROCESSORS, [ROTARY], ["bfloat16"]))
def test_some_heads_of_a_joined_projection_with_float32_angles(case):
    angles = [holding(random((2, 5, 1, 64), "float32", seed)) for seed in (1, 2)]
    assert case.check(holding(random((2, 5, 12, 64), case.dtype))[:, :, :10], *angles).dtype == "float32"


@each("case", cases(PROCESSORS, [ROTARY], ["bfloat16", "float64"]))
@each("interleaved", [False, True])
def test_partial_and_interleaved(case, interleaved):
    check_heads(case, interleaved, [(64, 64), (80, 32), (12, 4), (7, 6), (4, 0)])


@each("case", cases(PROCESSORS, [ROTARY]))
def test_in_place(case):
    x, cos, sin = case.arguments((5, 300, 16))
    case.check(x, cos, sin, out=x)


@each("case", cases([backend for backend in BACKENDS if backend.name == "staged"], [ROTARY]))
def test_a_host_array_of_several_chunks_keeps_its_rows_whole(case):
    for shape in (40, 1000, 128), (1, 5_000_000):
        case.check(*case.arguments(shape))
