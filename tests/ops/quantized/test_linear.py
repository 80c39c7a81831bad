"""`quantized_linear`'s values, on every variant."""

import itertools

import numpy as np
import pytest
import torch

import gokern as gk
from gokern.bench._ops.quantized import Weight, powers, uneven
from gokern.bench._record.values import FLOATS, HALVES, normal, whole
from ops.quantized.cases import (
    DEFAULT,
    DESIGNS,
    GENERAL,
    ON_CPU,
    ROWS,
    TUNED,
    VARIANTS,
    check_an_identity_gives_the_weight,
    layer,
)
from support.backends import BACKENDS, NUMPY, STAGED, TORCH, TORCH_CPU
from support.harness import assert_matches, each, in_layouts
from support.layouts import FORWARD, LAYOUTS, holding

_FORMATS = list(itertools.product((4, 8), (32, 64, 128, 256, None), (True, False)))

# Each tuned variant gets each format in one type, and the other variant gets it in the other.
FORMATS = [
    layer(backend, HALVES[(i + i // 2 + j) % 2], variant, bits=bits, group_size=group_size, zeros=zeros)
    for j, (backend, variant) in enumerate([(NUMPY, "default"), (TORCH, "mma"), (TORCH, "wgmma")])
    for i, (bits, group_size, zeros) in enumerate(_FORMATS)
] + [case.but(bits=bits, group_size=size, zeros=bits == 4) for case in GENERAL for bits, size in [(4, 7), (8, 48)]]
EIGHT_BITS = [case.but(bits=8) for case in (ON_CPU, DEFAULT)]


@each("case", FORMATS)
def test_an_identity_gives_every_code_and_zero_point_exactly(case):
    w = case.weight(259 if case.bits == 8 else 67, 400, scales=uneven)
    low, count = -(2 ** (case.bits - 1)) * w.signed, 2**case.bits
    rows, columns = np.indices(w.codes.shape)
    w = w.but(codes=low + (columns + 3 * rows) % count)
    if case.zeros:
        w = w.but(zeros=low + sum(np.indices(w.zeros.shape)) % count)
        assert len(np.unique(w.codes * count + w.spread(w.zeros))) == count**2
    w.scales[1], w.scales[2], w.scales[3], w.scales[4] = -w.scales[1], 0, 3 * 2.0**-22, 250
    check_an_identity_gives_the_weight(case, w)


@each("case", [ON_CPU, *VARIANTS[1:]])
@each("scales, dtype", [("other", "other"), ("other", "same"), ("float32", "float32")])
def test_a_weight_of_another_type_is_rounded_to_its_own_and_then_to_xs(case, scales, dtype):
    types = {"same": case.dtype, "other": HALVES[case.dtype == HALVES[0]], "float32": "float32"}
    w = case.weight(67, 140, dtype=types[scales], scales=uneven)
    check_an_identity_gives_the_weight(case, w.but(dtype=types[dtype]))


@each("case", FORMATS)
def test_each_format_against_float64(case):
    x, bias = case.x(ROWS, 1000, values=normal), case.x(131, values=normal)
    case.check(x, case.weight(131, 1000, scales=uneven), bias, out="dense")


@each("case", DESIGNS + EIGHT_BITS)
@each("rows", [1, 2, 8, 9, 16, 17, 33, 64, 100, 128, 129, 256, 300, 2048])
def test_each_number_of_rows(case, rows):
    case.check_exactly(case.x(rows, 392), case.weight(200, 392), case.x(200))


@each("case", [ON_CPU, *VARIANTS[1:]])
@each("bits, group_size, zeros", [(4, 32, True), (8, 64, False), (4, None, False)])
def test_other_formats_at_many_rows(case, bits, group_size, zeros):
    case = case.but(bits=bits, group_size=group_size, zeros=zeros)
    case.check(case.x(128, 648, values=normal), case.weight(136, 648, scales=uneven))


@each("case", DESIGNS)
@each("rows", [ROWS, 129])
def test_odd_sizes(case, rows):
    for n, k in (1, 1), (3, 3), (63, 63), (64, 64), (65, 65), (255, 129), (257, 255), (1025, 257), (5, 8201):
        case.check_exactly(case.x(rows, k), case.weight(n, k), case.x(n))


@each("case", DESIGNS)
def test_the_result_is_rounded_once_after_the_bias(case):
    w = Weight(np.ones((3, 512), "uint8"), np.ones((3, 4), case.dtype), np.zeros((3, 4), "uint8"), 4, 128)
    x = np.full((ROWS, 512), 8, case.dtype)
    x[:, 0] = 9
    assert (case.check_exactly(x, w, np.full(3, -4096, case.dtype)) == 1).all()


@each("case", DESIGNS)
def test_nan_and_infinity_stay_in_their_rows_and_columns(case):
    x, w = case.x(ROWS, 200), case.weight(67, 200)
    x[1, 199], x[2, 0], w.scales[5, 1] = np.nan, np.inf, np.nan
    got = case.check_exactly(x, w).astype(np.float32)
    assert np.isnan(got[1]).all() and np.isnan(got[:, 5]).all() and np.isinf(got[2]).any()
    assert np.isfinite(got).sum() == (ROWS - 2) * 66


@each("case", DESIGNS)
def test_padding_adds_nothing_even_where_its_value_would_overflow(case):
    w = case.weight(3, 70)
    w.codes[...], w.zeros[...] = 15, 15
    w.scales[...] = 6e4 if case.dtype == "float16" else 3e38
    assert (case.check_exactly(case.x(ROWS, 70), w) == 0).all()


@each("case", DESIGNS)
@each("rows", [ROWS, 129, 300])
def test_columns_in_another_order(case, rows):
    case.check_exactly(case.x(rows, 300), case.weight(67, 300, shuffled=True), case.x(67))


@each("case", DESIGNS)
def test_batches_broadcast(case):
    for of_x, of_w in [
        *[((ROWS,), (3,)), ((3, ROWS), (3,)), ((2, 1, ROWS), (3,)), ((1, ROWS), (2, 1)), ((3, 5), ()), ((ROWS, 1), ())],
        *[((2, 3, 5), (2, 1)), ((), ()), ((), (2,)), ((2, 300), (2,))],
    ]:
        case.check_exactly(case.x(*of_x, 136), case.weight(*of_w, 67, 136), case.x(67))
    case.check_exactly(case.x(3, 2 * ROWS, 136)[:, :ROWS], case.weight(67, 136))


@each("case", DESIGNS[1:])
def test_more_than_65535_matrices(case):
    case.check_exactly(case.x(32769, 2, 1, 8), case.weight(2, 3, 8))


@each("case", DESIGNS)
def test_a_bias_broadcasts(case):
    for shape in (), (1,), (ROWS, 1), (ROWS, 67), (2, 1, 67):
        case.check_exactly(case.x(2, ROWS, 136), case.weight(2, 67, 136), case.x(*shape))


@each("case, layout", in_layouts(DESIGNS, LAYOUTS))
def test_each_operand_as_a_view(case, layout):
    w = case.weight(72, 136)
    for rows in ROWS, 300:
        x, bias = case.x(rows, 136), case.x(72)
        case.check_exactly(case.x(rows, 136, layout=layout), w, bias)
        case.check_exactly(x, w, case.x(72, layout=layout))
        if layout != "broadcast":
            case.check_exactly(x, w, bias, out=layout)


@each("case", DESIGNS)
def test_out_may_be_x_or_the_bias(case):
    x, bias, w = case.x(ROWS, 136), case.x(ROWS, 136), case.weight(136, 136)
    case.check_exactly(x, w, bias, out=x)
    case.check_exactly(x, w, bias, out=bias)


@each("case", [*GENERAL, DEFAULT])
def test_empty_operands(case):
    for m, n, k in (0, 3, 7168), (2, 0, 5), (2, 3, 0):
        case.check_exactly(case.x(m, k), case.weight(n, k), case.x(n))
    case.check_exactly(case.x(2, 5), case.weight(0, 3, 5), out=None)
    assert not case.explain(case.x(0, 7168), case.weight(3, 7168)).launches


@each("case", DESIGNS)
@each("rows", [1, ROWS, 129])
def test_the_same_bits_twice(case, rows):
    x, q = case.backend.put(case.x(rows, 8192, values=normal)), case.weight(70, 8192, scales=uneven).on(case.backend)
    first = case.backend.to_numpy(case.call(x, q))
    assert np.isfinite(first).all()
    for _ in range(5):
        assert_matches(case.backend.to_numpy(case.call(x, q)), first)


@each("case", [layer(backend, dtype) for backend in (NUMPY, TORCH) for dtype in FLOATS])
def test_any_float_x_with_any_weight(case):
    for scales, dtype in ("float64", "float16"), ("bfloat16", "float64"), ("float32", None):
        w = case.weight(67, 200, dtype=scales, scales=uneven).but(dtype=dtype)
        case.check(case.x(ROWS, 200, values=normal), w, case.x(67, values=normal))


@each("case", [*GENERAL, DEFAULT])
def test_scales_and_zero_points_that_rows_share(case):
    x, w = case.x(ROWS, 200), case.weight(2, 72, 200)
    case.check_exactly(x, w.but(scales=w.scales[:, ::8], zeros=w.zeros[0, ::24]))
    case.check_exactly(x, w.but(scales=w.scales[0, :, :1]))
    case.check_exactly(x, w.but(scales=w.scales[0, 0, :1].reshape(()), zeros=w.zeros[0, :1, :1]))


@each("case", [*GENERAL, DEFAULT])
@each("bits, signed", [(4, True), (8, False)])
def test_zero_points_beyond_the_codes_range(case, bits, signed):
    w = case.weight(67, 200, bits=bits, signed=signed)
    case.check_exactly(case.x(ROWS, 200), w.but(zeros=w.zeros.astype(np.int64) * 3 - 100))
    far = w.but(zeros=np.full(w.zeros.shape, 2**24 + 1), scales=w.scales * w.scales.dtype.type(2.0**-20))
    check_an_identity_gives_the_weight(case, far)


X_SCALES = [(), (1,), (4,), (12, 1), (12, 2), (4, 2), (1, 25), (2, 3, 200), (2, 1, 2)]


@each("case", GENERAL)
@each("dtype", ["int8", "float32"])
def test_x_scales_by_groups_of_rows_and_columns(case, dtype):
    x = holding(np.random.default_rng(0).integers(-128, 128, (2, 12, 200)).astype(dtype))
    for shape, shuffled in zip(X_SCALES, itertools.cycle([False, True])):
        w = case.weight(67, 200, shuffled=shuffled, scales=uneven)
        case.check(x, w, case.x(67), x_scales=holding(uneven(shape, "float32")), out="dense")
    case.check(x[0, 0], case.weight(3, 67, 200), x_scales=uneven((2,), "float32"))


@each("case, layout", in_layouts(GENERAL, FORWARD))
def test_int8_and_its_scales_as_views(case, layout):
    x, scales = holding(whole((12, 200), "int8"), layout), holding(powers((6, 2), "float32"), layout)
    case.check_exactly(x, case.weight(67, 200), x_scales=scales)


@each("case", [ON_CPU, DEFAULT])
def test_the_results_type_with_int8_or_x_scales(case):
    x, w = whole((ROWS, 200), "int8"), case.weight(67, 200, bits=8, scales=uneven)
    assert case.check(x, w).dtype == "bfloat16"
    for dtype in "float16", "float64":
        assert case.check(x, w, whole((67,), dtype), x_scales=uneven((ROWS, 2), dtype)).dtype == dtype
    assert case.check(x.astype("bfloat16"), w, x_scales=uneven((ROWS, 2), "float32")).dtype == "bfloat16"


@each("backend", BACKENDS)
def test_every_kind_of_array(backend):
    case = layer(backend, "float16")
    case.check_exactly(case.x(ROWS, 200), case.weight(67, 200, shuffled=True), case.x(67), out=None)


@each("case", [layer(STAGED, "float32")])
def test_host_arrays_in_several_chunks(case):
    w, x = case.weight(70, 1024), case.x(3000, 1024)
    assert case.explain(x, w).chunks > 1
    case.check_exactly(x, w, case.x(70))
    for rows in 1, 3, 3000:
        case.check_exactly(x.astype("int8"), w, x_scales=powers((rows, 2), "float32"))


MODELS = [(4, 14336, 4096, (1, 16, 128, 2048)), (4, 4096, 14336, (1, 16, 300)), (8, 18001, 1000, (1, 16, 128, 2048))]


@each("backend, bits, n, k, heights", [(TORCH_CPU, 4, 1001, 2100, (1, 400)), *((TORCH, *model) for model in MODELS)])
def test_a_models_layer(backend, bits, n, k, heights):
    """A GPU has more tiles than multiprocessors. The reference is computed where the layer is."""
    generator = torch.Generator(backend.device).manual_seed(0)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator, device=backend.device, dtype=torch.int16)

    codes, zeros = integers(0, 2**bits, n, k), integers(0, 2**bits, n, -(-k // 128))
    scales = torch.tensor([2.0**-5, 2.0**-6, 2.0**-7], device=backend.device)[integers(0, 3, *zeros.shape).long()]
    values = (codes - zeros.repeat_interleave(128, 1)[:, :k]).double() * scales.repeat_interleave(128, 1)[:, :k]
    q = gk.QuantizedWeight.from_parts(codes, scales.bfloat16(), zeros, bits=bits, group_size=128)
    assert torch.equal(gk.dequantize(q), values.bfloat16())
    for rows in heights:
        x = integers(-4, 5, rows, k).bfloat16()
        want = (x.double() @ values.T).bfloat16()
        for variant in gk.variants("quantized_linear", x, q):
            if variant != "reference" or rows == 1:
                assert torch.equal(gk.quantized_linear(x, q, variant=variant), want), (rows, variant)


@each("backend", [TORCH_CPU, TORCH])
def test_no_full_size_weight_up_to_256_rows(backend):
    n, k = (14336, 4096) if backend.on_gpu else (1024, 1024)
    q = gk.quantize(torch.ones(n, k, dtype=torch.bfloat16, device=backend.device))
    assert q.nbytes * 8 <= 4.3 * n * k
    for rows in 1, 16, 128, 256:
        x = torch.ones(rows, k, dtype=torch.bfloat16, device=backend.device)
        for variant in gk.variants("quantized_linear", x, q):
            assert gk.explain("quantized_linear", x, q, variant=variant).scratch < n * k  # half of the weight's values


@pytest.mark.gpu("torch")
def test_a_weight_keeps_no_second_copy_on_the_gpu():
    dense = torch.ones(1024, 1024, dtype=torch.bfloat16, device="cuda")
    parts = gk.quantize(dense).to_parts()
    for make in lambda: gk.quantize(dense), lambda: gk.QuantizedWeight.from_parts(*parts, bits=4, group_size=128):
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        q = make()
        gk.quantized_linear(dense[:ROWS], q)
        assert torch.cuda.memory_stats()["requested_bytes.all.current"] - before == q.nbytes
        del q


@each("case", [case for case in VARIANTS if case.variant in TUNED])
def test_what_a_tuned_variant_does_not_serve(case):
    x, w, words = case.x(ROWS, 200), case.weight(67, 200), [f'variant "{case.variant}"']
    case.refuses(ValueError, words, x.astype("float32"), w)
    case.refuses(ValueError, words, x.astype("int8"), w.but(dtype="float32"))
    case.refuses(ValueError, words, x, w, x_scales=powers((1, 2), case.dtype))
    case.refuses(ValueError, words, x, case.weight(67, 200, group_size=40))
    case.refuses(ValueError, words, x, case.weight(67, 200, dtype="float64"))
    case.refuses(ValueError, words, x, w.but(zeros=w.zeros + 100))


@each("case", [ON_CPU, DEFAULT])
def test_refusals_name_the_argument_and_write_nothing(case):
    x, w, out = case.x(4, 200), case.weight(67, 200), case.x(4, 67)

    def refuses(error, *words, x=x, q=w, bias=None, out=out, **kwargs):
        case.refuses(error, words, x, q, bias, out=out, **kwargs)

    refuses(TypeError, "q is of type", "QuantizedWeight", q=case.x(67, 200))
    refuses(TypeError, "x is int32", "floating-point or int8", x=x.astype("int32"))
    refuses(TypeError, "x is None", x=None)
    refuses(ValueError, "(4, 199)", "(67, 200)", x=x[:, 1:])
    refuses(ValueError, "x has shape ()", x=case.x())
    refuses(ValueError, "(2, 4, 200)", "(3, 67, 200)", "broadcast", x=case.x(2, 4, 200), q=case.weight(3, 67, 200))
    refuses(TypeError, "bias is float32", "bfloat16", bias=whole((67,), "float32"))
    refuses(ValueError, "bias has shape (66,)", "(4, 67)", bias=case.x(66))
    refuses(ValueError, "bias has shape (1, 4, 67)", bias=case.x(1, 4, 67))
    refuses(TypeError, "x_scales is int32", x_scales=whole((4, 2), "int32"))
    for shape in (3, 2), (4, 3), (2, 4, 2), (0, 2), (4, 0):
        refuses(ValueError, f"x_scales has shape {shape}", "divides 200", x_scales=powers(shape, "float32"))
    refuses(ValueError, "out has shape (4, 66)", out=case.x(4, 66))
    refuses(TypeError, "out is float32", out=whole((4, 67), "float32"))
    refuses(ValueError, "reference, dequantized, full_precision, mma, wgmma", variant="marlin")


@pytest.mark.gpu("torch")
def test_a_weight_on_another_device_is_refused():
    with pytest.raises(ValueError, match="quantized_linear: x is on cuda:0 and q is on cpu"):
        gk.quantized_linear(torch.ones(2, 8, device="cuda"), gk.quantize(torch.ones(3, 8)))


@each("case", [ON_CPU, DEFAULT])
def test_a_list_takes_the_weights_type_and_device(case):
    w = case.weight(2, 3)
    got = case.call([[1, 2, 3]], w, [1, -1])
    want = case.expected(np.array([[1, 2, 3]], case.dtype), w, np.array([1, -1], case.dtype), exact=True)
    assert_matches(case.backend.to_numpy(got), want)


def test_lists_beside_int8_or_x_scales_take_the_results_type():
    q = gk.QuantizedWeight.from_parts(torch.ones(1, 2, dtype=torch.uint8), torch.ones(1), bits=4, group_size=None)
    x, half = torch.tensor([[1, 3]], dtype=torch.int8), torch.tensor([0.5], dtype=torch.float16)
    for given, bias, x_scales, dtype, want in [
        (x, [1], None, torch.float32, 5),
        (x, [1], [0.5], torch.float32, 3),
        (x, [1], half, torch.float16, 3),
        (x, half, [0.5], torch.float16, 2.5),
        (x.half(), [1], half.float(), torch.float16, 3),
    ]:
        got = gk.quantized_linear(given, q, bias, x_scales=x_scales)
        assert (got.dtype, got.tolist()) == (dtype, [[want]])
    assert gk.explain("quantized_linear", x, q, [1]).flops == gk.explain("quantized_linear", [[1, 3]], q).flops == 4


@each("case", [ON_CPU, DEFAULT])
def test_the_plan_counts_the_packed_bytes(case):
    w = case.weight(128, 256)
    plan = case.explain(case.x(ROWS, 256), w)
    assert (plan.flops, plan.bytes) == (2 * ROWS * 128 * 256, 2 * ROWS * (256 + 128) + w.on(case.backend).nbytes)
    assert gk.variants("quantized_linear") == ["reference", "dequantized", "full_precision", "mma", "wgmma", "default"]
