"""The designs that only larger calls or knobs reach, on each simulated GPU that has them."""

import numpy as np
import pytest
import torch

from gokern.bench._ops.blur import BLUR1D
from gokern.bench._ops.elementwise import ROTARY
from gokern.bench._ops.rows import ADD_LAYER_NORM, SOFTMAX
from gokern.bench._record.values import whole
from ops.attention import backward as attention_backward
from ops.attention import cases as attention
from ops.attention import ragged
from ops.attention.backward import Passes
from ops.attention.cases import check_ragged
from ops.conv import cases as conv
from ops.elementwise import rotary
from ops.matmul import cases as matmul
from ops.matmul.tilings import PERSISTENT, PROMOTING, SPLIT
from ops.projections import cases as projections
from ops.quantized import cases as quantized
from ops.rows.tilings import ACROSS, ROUTES
from sim.simulated import ARCHS, SM_75, SM_80, SM_90, simulated, tuned
from support import axes, backward
from support.harness import Case, each
from support.knobs import knobs
from support.layouts import holding
from support.sanitizer import check_tightly, tight


@each("case", simulated([*matmul.VARIANTS, matmul.on_gpu("mma", "tf32"), matmul.on_gpu("wgmma", "tf32")]))
def test_products(case):
    for size, order in ((129, 67, 63), "NT"), ((72, 136, 200), "TN"):
        case.check_exactly(*case.operands(*size, whole, order, guard=0), guard=0)


@knobs(*SPLIT[:4], *PERSISTENT[2:4], *PERSISTENT[6:9])
def test_clusters_of_a_product(knobs):
    case = tuned(matmul.on_gpu("wgmma", "bfloat16").but(backend=SM_90), **knobs)
    case.check_exactly(*case.operands(131, 136, 520 if knobs["cluster_k"] > 1 else 136, whole, guard=0), guard=0)


def test_blocks_that_stay_for_several_tiles():
    case = tuned(matmul.on_gpu("wgmma", "bfloat16").but(backend=SM_90), **PERSISTENT[0] | {"stages": 2})
    case.check_exactly(*case.operands(520, 520, 136, whole, guard=0), guard=0)


@pytest.mark.parametrize(
    "sim, variant, dtype, knobs",
    [(sim, *row) for row in PROMOTING for sim in (SM_80, SM_90) if sim.has(row[0])],
    ids=str,
)
def test_promoted_sums_lose_no_term_and_keep_an_infinity(sim, variant, dtype, knobs):
    interval = 2 if variant == "few_rows" else 128
    case = tuned(matmul.on_gpu(variant, dtype).but(backend=sim), **knobs, promotion_interval=interval, split_k=1)
    a, b = case.operands(5 if variant == "few_rows" else 70, 40, 1160, whole, guard=0)
    a[1, 5] = np.inf
    case.check_exactly(a, b, guard=0)


@each("case", simulated(matmul.VARIANTS))
def test_k_in_parts_with_an_epilogue(case):
    a, b = case.operands(37, 41, 1163, whole, "TN", guard=0)
    bias, residual = whole((41,), case.dtype, 2), whole((len(a), 41), case.dtype, 3)
    tuned(case, split_k=4).linear.check_exactly(a, b.T, bias, activation="relu", residual=residual, guard=0)


@each("case", simulated(attention.VARIANTS))
def test_attention(case):
    check_tightly(case, *case.operands(3, 1100, heads=2, kv_heads=1, guard=0))
    args, lengths = case.operands(65, 130, batch=2, heads=1, guard=0), holding(np.int32([0, 999]), guard=0)
    check_tightly(case, *args, causal=True, window=100, kv_lengths=lengths)
    if case.backend is SM_90:
        check_tightly(case, *args, mask=attention.random_mask((65, 130), "bool", guard=0))


@each("case", simulated(attention.VARIANTS[1:], [SM_80, SM_90]))
def test_promoted_sums_follow_a_rising_maximum(case):
    case = tuned(case.but(dim=64), promotion_interval=16 if case.variant == "decode" else 256)
    q, k, v = case.operands(70, 1100, heads=1, guard=0)
    k *= np.linspace(0, 8, 1100).astype(case.dtype)[:, None]
    check_tightly(case, q, k, v, causal=True)


@knobs({"kv_splits": 3, "cluster_merge": 2}, {"kv_splits": 3, "cluster_merge": 1})
def test_splits_that_meet(knobs):
    check_ragged(
        tuned(attention.on_gpu("decode", "bfloat16", 80).but(backend=SM_90), **knobs), 5, 900, batch=3, heads=1
    )


def test_attentions_dynamic_scheduler():
    case = tuned(
        attention.on_gpu("wgmma", "bfloat16", 16).but(backend=SM_90),
        tile_n=16,
        stages=2,
        warpgroups=1,
        dynamic_scheduler=2,
    )
    check_ragged(case, 5, 29, batch=3, heads=132, kv_heads=1)


PACKED, PAGED = ragged.on(SM_90, [("default", "float16")])


@each("case", [PACKED, PAGED, PAGED.but(backend=SM_80, variant="mma"), PAGED.but(backend=SM_75, dtype="float32")])
def test_ragged_attention(case):
    """On Hopper the default prefills by wgmma, and decodes the short sequences."""
    ragged.check_each_sequence_as_if_alone(case)
    ragged.check_invalid_indices(case, slice(1, None, 2))


def test_what_lies_around_a_sequence():
    ragged.check_nan_in_a_neighbour(PACKED)
    ragged.check_tokens_in_no_sequence(PAGED.but(variant="decode"))


def test_a_softcap_and_sinks_where_splits_meet():
    attention.check_all_options(attention.on_gpu("decode", "float16", 16).but(backend=SM_90), 2, 300)


WGMMA = Passes(SM_90, "wgmma", "bfloat16", 128)


@each("passes", [WGMMA.tuned(paired=2, head_splits=2), Passes(SM_80, "mma", "float16", 24)])
def test_attentions_backward_pass(passes):
    attention_backward.check_shapes(passes)
    attention_backward.check_huge_scores(passes)


def test_attentions_backward_pass_of_wide_heads_with_every_option():
    attention_backward.check_options(WGMMA.but(dim=136, value_dim=16, forward="mma"))


@each("passes", [WGMMA.but(dim=16, deterministic=True, forward="wgmma"), Passes(SM_75, "tiled", "float32", 20)])
def test_packed_attentions_backward_pass_with_dropout(passes):
    attention_backward.check_packed(passes, dropout=0.2)
    attention_backward.check_invalid_offsets(passes, dropout=0.2)


@each("case", simulated(conv.VARIANTS))
def test_convolutions(case):
    case.check_shape((2, 64, 5, 7), guard=0)
    case.in_1d.check_shape((2, 3, 133), guard=0)
    if case.backend is SM_90:
        case.check_shape((1, 8, 13, 18), guard=0, stride=2)


@each("case", simulated(quantized.VARIANTS))
def test_quantized_products(case):
    for m, n, k in (13, 67, 1160), (70, 40, 136):
        case.check_exactly(case.x(m, k, guard=0), case.weight(n, k), guard=0)
    case.check_exactly(case.x(13, 200, guard=0), case.weight(67, 200, shuffled=True), guard=0)


@each("case", simulated(quantized.VARIANTS[1:]))
def test_promoted_quantized_sums(case):
    tuned(case, promotion_interval=128).check_exactly(case.x(5, 2200, guard=0), case.weight(129, 2200), guard=0)


@each("case", simulated(quantized.VARIANTS, [SM_90]))
def test_a_quantized_products_activation_and_residual(case):
    for n in 66, 67:
        quantized.check_epilogue(case, 13, n, 136)


@pytest.mark.parametrize(
    "bits, m, knobs, biased",
    [(0, *row) for row in projections.DENSE[:4]] + [(4, *row) for row in projections.QUANTIZED[:2]],
)
def test_several_weights_in_one_launch(bits, m, knobs, biased):
    for case in projections.both(SM_90, "bfloat16", "wgmma", bits):
        tuned(case, **knobs).check_exactly(case.sized(m, projections.OUTPUTS, 392 if bits else 136, biased))


@each("sim", ARCHS)
@each("route", ROUTES)
def test_rows_by_each_route(sim, route):
    if route.width < 20_000 or sim is SM_90 or (route.read_twice and route.name == "staged"):
        case = Case(sim, ADD_LAYER_NORM if sim.arch in (80, 90) else SOFTMAX, "bfloat16")
        check_tightly(
            case,
            *case.arguments((min(route.rows, 1 + 20_000 // route.width), route.width), route.layout, only=0, guard=0),
        )


@each("interleaved", [False, True])
def test_partial_and_interleaved_rotary(interleaved):
    rotary.check_heads(Case(SM_90, ROTARY, "bfloat16"), interleaved, [(32, 16), (7, 2)])


@each("sim", ARCHS)
def test_across_rows(sim):
    for route in ACROSS:
        check_tightly(Case(sim, SOFTMAX, "bfloat16"), tight((route.width, 37), "bfloat16"), dim=0)
    check_tightly(Case(sim, BLUR1D), tight((11, 16), "float32"), dim=0)


@each("sim", ARCHS)
@each("op", axes.DESIGNS)
def test_reductions_scans_and_sorts(sim, op):
    case = Case(sim, op)
    for shape, dim in ((5, 200), 1), ((2, 4095), 1), ((1, 70_001), 1), ((301, 40), 0), ((9001, 3), 0):
        axes.check_exactly(case, *case.arguments(shape, values=axes.telling(op), guard=0), dim, guard=0)


@each("device", [sim.device for sim in ARCHS])
def test_the_backward_passes(device):
    for shape in (37, 65), (3, 4097), (1061, 65):
        backward.check_norm(device, shape, torch.bfloat16, centre=True, summed=shape[1] == 65)
    backward.check_softmax(device, (37, 65), torch.bfloat16)
    x = backward.normal((37, 65), torch.bfloat16, 0)
    backward.check_silu_mul(device, x, x.flip(0))
    backward.check_activation(device, "gelu", x, x[0])
