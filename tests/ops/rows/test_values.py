"""What softmax and the norms give for hard inputs."""

import numpy as np
import pytest
import torch

import gokern as gk
from gokern.bench._ops.rows import ADD_RMS_NORM, LAYER_NORM, RMS_NORM, SOFTMAX
from gokern.bench._record.rounding import parts
from gokern.bench._record.values import gentle
from ops.rows.cases import ADD_NORMS, NORMS, ROWS, SOFTMAXES
from support.backends import BACKENDS, NUMPY, PROCESSORS, STAGED, TORCH
from support.harness import Case, assert_matches, cases, check_in_chunks, each
from support.large import COUNT
from support.layouts import holding

HELD_AND_SPLIT = (768, 4097, 50257, 262145)


@each("case", cases(BACKENDS, [SOFTMAX], ladder=True))
def test_softmax_by_hand(case):
    masked = np.full(32768, -np.inf, "float32")
    masked[-1] = 0
    assert_matches(case.check(masked), np.float32(masked == 0))
    assert np.isnan(case.check(np.float32([-np.inf, -np.inf]))).all()
    assert case.check(np.float32([1000, 1000])).tolist() == [0.5, 0.5]
    assert (case.check(np.zeros(262144, "float32")) == 1 / 262144).all()


@each("case", cases(BACKENDS, [LAYER_NORM], ladder=True))
def test_layer_norm_by_hand(case):
    got = case.check(np.float32([40000, 40001, 40002, 40003]))
    np.testing.assert_allclose(got, [-1.34164, -0.44721, 0.44721, 1.34164], atol=1e-5)


@each("case", cases(BACKENDS, [RMS_NORM], ("float16",)))
def test_squares_that_overflow_float16(case):
    for width in 8, 4097:
        assert (case.check(np.full(width, 60000, "float16")) == 1).all()


@each("case", cases(PROCESSORS, SOFTMAXES, ("bfloat16", "float32"), ladder=True))
def test_softmax_over_every_axis(case):
    for shape in (5, 7, 33), (1, 300, 1):
        for dim in range(-3, 3):
            case.check(*case.arguments(shape), dim=dim, out="dense")
    for dim in range(2):
        case.check(*case.arguments((65, 65), "transposed"), dim=dim, out="transposed")


@each("case", cases(PROCESSORS, SOFTMAXES, ("bfloat16", "float32", "float64"), ladder=True))
def test_scale(case):
    for scale in 0.125, 0.3, -1.7, 0, 2:
        for width in 3, 4097:
            case.check(*case.arguments((3, width), values=gentle), scale=scale)
    case.check(np.array([[1000, -1000, 0], [1, -np.inf, 2]], case.dtype), scale=-1.0)


@each("case", cases(PROCESSORS, [SOFTMAX], ("bfloat16", "float32"), ladder=True) + cases(PROCESSORS, SOFTMAXES[1:]))
@each("width", HELD_AND_SPLIT)
def test_masks_that_cover_whole_warps_and_blocks(case, width):
    x, column = gentle((5, width), case.dtype), np.arange(width)
    kept = [column < 5, column >= width - 5, column // 256 % 8 == 1, column == width // 2, column < 0]
    x[~np.array(kept)] = -np.inf
    case.check(holding(x), out="dense")


@each("case", cases(PROCESSORS, ROWS, ("bfloat16", "float32"), ladder=True))
@each("width", [3, 4097, 50257])
def test_nan_and_infinity_stay_in_their_rows(case, width):
    x, *rest = case.arguments((7, width), values=gentle)
    x[1, -1], x[3, 0], x[5, width // 2] = np.nan, np.inf, -np.inf
    assert np.isfinite(parts(case.check(x, *rest))[0][::2]).all()


@each("case", cases(PROCESSORS, [LAYER_NORM], ladder=True))
@each("width", HELD_AND_SPLIT)
def test_a_large_mean_does_not_reach_the_variance(case, width):
    x, *affine = case.arguments((2, width), values=gentle)
    x += np.float32([[1e4], [-1e6]])
    case.check(x, *affine)


def test_small_terms_beside_an_outlier_count_in_float64_on_the_cpu():
    small, eps = 1e-16, np.finfo("float64").eps  # one alone does not change 1
    weights = gk.softmax(np.log([1] + [small] * 11), device="cpu")
    assert abs(weights[0] - (1 - 11 * small)) <= 2 * eps
    normed = gk.rms_norm(np.sqrt([1] + [small] * 1023), eps=0, device="cpu")
    assert abs(normed[0] / 32 - (1 - 1023 * small / 2)) <= eps


@each("case", cases(PROCESSORS, [LAYER_NORM], ("bfloat16", "float32"), ladder=True))
@each("width", [3, *HELD_AND_SPLIT])
def test_a_constant_row_leaves_only_the_bias(case, width):
    x, weight, bias = case.arguments((3, width))
    x[...] = [[0.1], [-12345.678], [0]]
    got = case.call(*map(case.backend.put, (x, weight, bias)))
    assert_matches(case.backend.to_numpy(got), np.broadcast_to(bias, x.shape))


@each("case", cases(PROCESSORS, NORMS, ladder=True))
def test_eps_and_missing_weights(case):
    args = case.arguments((5, 65))
    matrices = [arg for arg in args if arg.ndim > 1]
    case.check(*args, eps=30.0)
    case.check(*matrices, eps=0)
    case.check(*(np.zeros_like(matrix) for matrix in matrices))
    if "bias" in case.op.arrays:
        case.check(*matrices, None, args[-1])
        case.check(*args[:-1])


@each("case", cases(PROCESSORS, NORMS, ("bfloat16",), ladder=True) + cases(PROCESSORS, [ADD_RMS_NORM], ("float16",)))
@each("width", [65, 4096])
def test_float32_beside_16_bits(case, width):
    narrow, wide = case.arguments((5, width)), case.but(dtype="float32").arguments((5, width))
    case.check_both(narrow[0], *wide[1:])
    if len(wide) > 2:
        case.check(narrow[0], wide[1], *narrow[2:])
        case.check(*narrow[:-1], wide[-1])


@each("case", cases([NUMPY, TORCH], ADD_NORMS, ("bfloat16",)))
def test_the_norm_is_of_the_rounded_sum(case):
    x, _, *affine = case.arguments((3, 768), values=gentle)
    residual = np.full(x.shape, 1024, case.dtype)  # whose neighbours are too far off for x to reach
    normed, total = case.check(x, residual, *affine)
    assert_matches(total, residual)
    assert_matches(normed[0], normed[1])


@pytest.mark.gpu
def test_softmax_down_the_columns():
    check_in_chunks(Case(STAGED, SOFTMAX), gentle((3, 1_000_003), "float32"), dim=0, least=2, out="dense")


@pytest.mark.gpu("torch")
def test_one_row_to_its_last_element(room):
    x = torch.full((COUNT,), -torch.inf, dtype=torch.float16, device="cuda")
    x[0] = x[-1] = 3
    gk.softmax(x, out=x)
    found = [x[0].item(), x[-1].item(), x[1:-1].any().item()]
    del x
    assert found == [0.5, 0.5, False]
