"""The values of matmul, at every kind of size and layout. Its record states the bound."""

import numpy as np
import pytest

from gokern.bench._ops.matmul import MATMUL
from gokern.bench._record.values import normal, whole
from ops.matmul.cases import DEFAULTS, DESIGNS, FAST, ON_CPU, RUNGS, exactly, on_gpu
from support.backends import INTERFACE, NUMPY, STAGED
from support.harness import assert_matches, cases, check_each_operand, each, in_layouts
from support.layouts import IRREGULAR, VIEWS, aligned_window, empty, holding, window

RAGGED = [(1, 1, 1), (3, 3, 3), (63, 65, 129), (129, 257, 63), (257, 1, 65), (1, 1025, 3), (65, 3, 1025), (255, 63, 1)]


@each("case", RUNGS)
def test_ragged_and_whole_tiles(case):
    for size in *RAGGED, (128, 256, 64):
        case.check_exactly(*case.operands(*size, whole))
    case.check_exactly(*case.operands(129, 264, 200, whole), out=None)


@each("case", RUNGS)
def test_accuracy_and_the_same_bits_every_time(case):
    for size in (3, 3, 3), (63, 65, 1025):
        args = case.operands(*size, normal)
        first = case.check(*args)
        for _ in range(2):
            assert_matches(case.backend.to_numpy(case.call(*map(case.backend.put, args))), first)


@each("case", DESIGNS)
@each("order", ["NT", "NN", "TT", "TN"])
def test_transposed_operands_and_nan_just_outside_them(case, order):
    for aligned in True, False:
        for size in (129, 257, 63), (131, 259, 333):
            case.check_exactly(*case.operands(*size, whole, order, aligned=aligned))


@each("case", DESIGNS)
def test_operands_in_any_layout(case):
    a, b = case.operands(129, 264, 72, whole)
    for layout in "offset", "stepped", "padded", "broadcast", "reversed":
        if layout in case.backend.layouts:
            case.check_exactly(holding(a, layout), b)
            case.check_exactly(a, holding(b.T, layout).T)
    case.check_exactly(np.broadcast_to(a[:, :1], a.shape), b)


@each("case", DESIGNS)
def test_out_in_any_layout(case):
    for m, n in (129, 257), (136, 264):
        args = case.operands(m, n, 72, whole)
        for layout in "dense", "offset", "padded", "stepped", "transposed":
            case.check_exactly(*args, out=layout)
        case.check_exactly(*args, out=aligned_window((case.rows(m), n), case.dtype))


@each("case", DESIGNS)
def test_every_remainder_of_the_outputs_width(case):
    for n in range(257, 265):
        case.check_exactly(*case.operands(129, n, 72, whole))


def stacks(case, shape_a, shape_b, place=holding):
    """Return operands of any rank, both contiguous along k."""
    a, b = whole(shape_a, case.dtype, 0), whole(shape_b, case.dtype, 1)
    if b.ndim > 1:
        return (place if a.ndim > 1 else holding)(a), place(b.swapaxes(-1, -2)).swapaxes(-1, -2)
    return (place if a.ndim > 1 else holding)(a), holding(b)


@each("case", DESIGNS)
def test_vectors(case):
    for k in 65, 72:
        for shapes in ((k,), (k,)), ((k,), (k, 67)), ((67, k), (k,)), ((k,), (3, k, 67)), ((3, 67, k), (k,)):
            case.check_exactly(*stacks(case, *shapes))
    assert case.check_exactly(*stacks(case, (72,), (72,)), out=None).shape == ()


@each("case", DESIGNS)
def test_batches_broadcast(case):
    m, n, k = 67, case.rows(131), 40
    for first, second in ((3,), (3,)), ((3,), ()), ((), (3,)), ((2, 1), (3,)), ((2, 1, 2), (1, 3, 2)), ((1,), (1, 1)):
        for place in holding, window:
            case.check_exactly(*stacks(case, (*first, m, k), (*second, k, n), place))


@each("case", DESIGNS)
def test_batches_of_heads_that_interleave(case):
    a, b = (holding(whole((2, length, 3, 40), case.dtype, length)).swapaxes(1, 2) for length in (case.rows(67), 72))
    out = empty((2, case.rows(67), 3, 72), case.dtype).swapaxes(1, 2)
    case.check_exactly(a, b.swapaxes(2, 3), out=out)
    case.check_exactly(np.broadcast_to(a[:1], a.shape), b.swapaxes(2, 3), out=out)


@each("case", DESIGNS)
def test_more_batches_than_a_grid_has_in_y(case):
    case.check_exactly(*stacks(case, (65_539, 2, 8), (65_539, 8, 3)))


@each("case", DESIGNS)
def test_more_tiles_than_a_grid_has_in_y(case):
    long = 16 * 65_535 + 17
    case.check_exactly(*stacks(case, (long, 8), (8, 2)))
    case.check_exactly(*stacks(case, (2, 8), (8, long)))


@each("case", [*DESIGNS, *FAST[len(ON_CPU) :]])
def test_a_long_sum_for_a_small_result(case):
    for size in (1, 1, 100_003), (5, 67, 16_392), (65, 72, 20_001):
        case.check_exactly(*case.operands(*size, whole))
    case.check_exactly(*stacks(case, (3, 5, 8200), (3, 8200, 9)))
    args = case.operands(9, 17, 16_392, normal)
    assert_matches(case.check(*args), case.check(*args))


@each("case", [*DESIGNS, on_gpu("default", "float16")])
def test_many_tiles_for_each_multiprocessor(case):
    n = 70_000 if case.variant == "few_rows" else 2304
    case.check_exactly(*case.operands(2100, n, 200, whole))


@each("case", [on_gpu("default", "bfloat16"), on_gpu("default", "tf32"), ON_CPU[0]])
def test_many_tiles_of_an_odd_width(case):
    case.check_exactly(*case.operands(2100, 2301, 200, whole))


@each("case", [*FAST, on_gpu("wgmma", "bfloat16")])
@each("first", [1, 33, 65, 97])
def test_each_number_of_rows_up_to_128(case, first):
    a, b = case.operands(128, 520, 1032, whole)
    want, placed = exactly(a, b).values, [case.backend.put(x) for x in (a, b)]
    for m in range(first, first + 32):
        out = case.backend.put(np.full((m + 1, 520), np.nan, case.dtype))
        case.call(placed[0][:m], placed[1], out=out[:m])
        got = case.backend.to_numpy(out).astype(np.float32)
        assert np.array_equal(got[:m], want[:m].astype(np.float32)) and np.isnan(got[m]).all(), m


@each("case", [on_gpu("few_rows", "bfloat16"), *ON_CPU])
@each("order", ["NT", "NN"])
def test_each_few_rows_or_columns(case, order):
    for few in range(1, 9):
        a, b = case.operands(few, 523, 1032, whole, order, aligned=True)
        case.check_exactly(a, b)
        case.check_exactly(b.T, a.T)


@each("case", RUNGS)
def test_nan_and_infinity_reach_only_their_rows_and_columns(case):
    for aligned in True, False:
        a, b = case.operands(63, 65, 129, whole, aligned=aligned)
        a[0, -1], a[2, 0], a[-1, 64] = np.nan, np.inf, -np.inf
        b[5, 1], b[0, 7], b[-1, -1] = np.nan, 0, np.inf
        got = case.check_exactly(a, b).astype(np.float32)
        assert np.isnan(got[2, 7]) and np.isinf(got[2, 0]) and np.isfinite(got[1, 2:-1]).all()


@each("case", [case for case in RUNGS if case.dtype == "float16"])
def test_float16_is_summed_in_float32_and_overflows_only_at_the_end(case):
    a, b = case.operands(3, 3, 128, lambda shape, dtype, seed: np.full(shape, 256, dtype))
    a[0, 64:], a[1, 1:] = -256, 2**-10
    b[0, 1] = 128
    got = case.check_exactly(a, b)
    assert (got[0, 0], got[1, 1], got[2, 0]) == (0, 32800, np.inf)


EXACT = [case for case in RUNGS if case.dtype in ("float32", "float64") and case.precision == "exact"]


@each("case", [*EXACT, on_gpu("mma", "float32")])
def test_no_precision_is_lost_unless_asked(case):
    nearly_one = 1 + 2.0 ** (-12 if case.dtype == "float32" else -40)
    a = np.full((case.rows(256), 256), nearly_one, case.dtype)
    assert_matches(case.check(a, np.eye(256, dtype=case.dtype).T), a)


@each("case", [on_gpu("mma", "tf32"), on_gpu("wgmma", "tf32")])
def test_tf32_rounds_the_operands(case):
    a = np.full((256, 256), 1 + 2**-12, "float32")
    assert_matches(case.check(a, np.eye(256, dtype="float32").T), np.ones_like(a))


@each("case", [case for case in DEFAULTS if case.dtype != "float32"])
def test_tf32_changes_no_other_type(case):
    args = case.operands(63, 65, 129, normal)
    assert_matches(case.but(precision="tf32").check(*args), case.check(*args))


@each("case", RUNGS)
def test_an_empty_sum_is_zero(case):
    a, b = empty((2, 0), case.dtype), empty((0, 3), case.dtype)
    if case.variant in ("mma", "wgmma"):
        case.refuses(ValueError, [case.variant], a, b, out=empty((2, 3), case.dtype))
    else:
        assert case.check_both(a, b).tolist() == [[0] * 3] * 2


@each("case", ON_CPU)
@each("size, dropped", [((9, 9, 1025), 1), ((9, 9, 16_392), 16)])
def test_the_bound_notices_missing_terms(case, size, dropped):
    a, b = case.operands(*size, normal)
    with pytest.raises(AssertionError, match="differ"):
        assert_matches(case.call(a[:, dropped:], b[dropped:]), case.expected(a, b))


@each("case, layout", in_layouts(cases([NUMPY, STAGED, INTERFACE], [MATMUL], ("float16",)), VIEWS + IRREGULAR))
def test_a_product_of_views_is_as_of_their_copies(case, layout):
    check_each_operand(case, (19, 67), layout)
