"""Attention's backward kernels against float64, and dropout in both passes."""

import math

import numpy as np
import pytest
import torch

import gokern as gk
from ops.attention import backward
from ops.attention.backward import Passes
from support.backends import NUMPY, TORCH, TORCH_CPU
from support.derivatives import TORCHES, differentiate, leaf
from support.harness import each
from support.tensors import assert_same
from support.tracing import compiled

ON_CPU = Passes(NUMPY, "default", "float32", 24)
WGMMA, MMA = Passes(TORCH, "wgmma", "bfloat16", 128), Passes(TORCH, "mma", "float16")
TILED = Passes(TORCH, "tiled", "float32", 72)
NARROW, WIDE = WGMMA.but(dtype="float16", dim=64), WGMMA.but(dim=256)
ORDERED = WGMMA.but(deterministic=True)


@pytest.mark.sanitize
@each("passes", [ON_CPU, WGMMA, NARROW, WIDE, ORDERED, MMA, TILED])
def test_shapes(passes):
    backward.check_shapes(passes)
    backward.check_huge_scores(passes)


@each(
    "passes",
    [
        ON_CPU.but(dtype="float64", value_dim=7),
        ON_CPU.but(dtype="bfloat16"),
        WGMMA,
        MMA.but(forward="mma"),
        TILED.but(dtype="float64"),
    ],
)
def test_a_mask_a_softcap_and_dropout(passes):
    backward.check_options(passes)


@pytest.mark.sanitize
@each("passes, dropout", [(ON_CPU, 0.2), (NARROW, 0.2), (ORDERED, None), (MMA, None)])
def test_packed_sequences(passes, dropout):
    backward.check_packed(passes, dropout=dropout)
    if passes.backend.on_gpu:
        backward.check_invalid_offsets(passes, dropout=dropout)


@each("passes", [ON_CPU, WGMMA.but(dim=33, value_dim=100), MMA.but(dim=200, value_dim=256)])
def test_odd_heads_and_layouts(passes):
    for layout in "transposed", "offset":
        passes.check(70, 90, causal=True, mask="bool", layout=layout)


@each("passes", [ON_CPU, WGMMA, NARROW, ORDERED])
def test_blocks_that_take_several_work_tiles(passes):
    batch, length = (4, 1100) if passes.backend.on_gpu else (1, 520)
    passes.check(length, length, batch=batch, heads=(2 * batch, batch), causal=True)


def test_the_cpu_takes_two_rounds_where_scores_and_sums_are_too_large_to_hold():
    passes = ON_CPU.but(dim=2, value_dim=5500)
    passes.check(110, 270, causal=True, window=200, with_lse=True, softcap=1.5, dropout=0.3, sinks=np.float32([1, 2]))
    passes.check_packed([2, 5, 5, 30], [1, 270, 280, 290], causal=True)


@each("passes", [WGMMA.tuned(paired=paired, head_splits=splits) for paired, splits in ((2, 1), (1, 1), (2, 3))])
def test_pairs_of_work_tiles_and_split_heads(passes):
    passes.check(600, 600, batch=2, heads=(6, 1), causal=True, lengths=[600, 333])


@each("passes", [NARROW.tuned(promotion_interval=128), MMA.tuned(promotion_interval=64)])
def test_promoted_sums(passes):
    passes.check(700, 200)


@each("backend", [TORCH])
@each("dim, packed", [(128, False), (128, True), (256, False)])
def test_the_bits_repeat_in_deterministic_mode(backend, dim, packed):
    tensors = [leaf((1, heads, 3000, dim), backend, torch.bfloat16, seed=seed) for seed, heads in enumerate((8, 2, 2))]
    offsets = torch.tensor([0, 1111, 1120, 3000], dtype=torch.int32, device=backend.device)

    def attend(*qkv):
        if packed:
            return gk.attention_varlen(*(x[0].transpose(0, 1) for x in qkv), offsets, causal=True)
        return gk.attention(*qkv, causal=True)

    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (differentiate(attend, tensors) for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same(others, [first] * 3)


@each("passes", [TILED.but(forward="naive"), TILED.but(forward="tiled"), MMA.but(forward="decode")])
def test_each_forward_variant_drops_the_same(passes):
    passes.check(9, 700, batch=2, heads=(4, 2), causal=True, window=555, lengths=[700, 99], dropout=0.4)


def probabilities(backend, dropout, length=128):
    """Return what dropout leaves of uniform probabilities, times the number of keys."""
    x = torch.zeros(2, 4, length, length, dtype=torch.bfloat16, device=backend.device)
    return gk.attention(x, x, x + torch.eye(length).to(x) * length, dropout=dropout).float()


@each("backend", TORCHES)
def test_dropout_is_unbiased_and_independent_and_follows_torchs_seed(backend):
    torch.manual_seed(0)
    first, second = (probabilities(backend, 0.1) for _ in range(2))
    assert first.unique().tolist() == [0, torch.tensor(1 / 0.9).bfloat16().item()]
    z, limit = ((first == 0).double() - 0.1) / 0.3, 4.5 / math.sqrt(first.numel())
    others = [z.roll(shift, axis) for axis in (2, 3) for shift in (1, 2, 8, 16)] + [z.roll(1, 0), z.roll(1, 1)]
    assert all(abs((z * other).mean()) < limit * 1.5 for other in (1, ((second == 0).double() - 0.1) / 0.3, *others))
    torch.manual_seed(0)
    assert_same(probabilities(backend, 0.1), first)
    assert 60 < (probabilities(backend, 0.001) == 0).sum() < 210  # of 131 on average, though a byte cannot say 0.001
    assert not probabilities(backend, 1).any()


@each("backend", [TORCH])
def test_a_captured_dropout_draws_again(backend):
    x, graph = torch.randn(1, 2, 128, 128, dtype=torch.bfloat16, device=backend.device), torch.cuda.CUDAGraph()
    gk.attention(x, x, x, dropout=0.1)
    with torch.cuda.graph(graph):
        y = gk.attention(x, x, x, dropout=0.1)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert not torch.equal(y, first)


def test_dropout_of_numpy_arrays_follows_numpys_seed():
    x, results = np.random.default_rng(0).standard_normal((1, 1, 20, 4)), []
    for seed in 1, 1, 2:
        np.random.seed(seed)
        results.append(gk.attention(x, x, x, dropout=0.5))
    assert np.array_equal(results[0], results[1]) and not np.array_equal(results[0], results[2])


@each(
    "dropout, error",
    [(-0.1, ValueError), (1.5, ValueError), (math.nan, ValueError), (True, TypeError), (None, TypeError)],
)
def test_a_bad_dropout(dropout, error):
    x = np.ones((1, 1, 2, 4))
    with pytest.raises(error, match="attention: dropout is"):
        gk.attention(x, x, x, dropout=dropout)


def seeded(q, k, v, sinks, *, packed):
    torch.manual_seed(3)
    options = {"causal": True, "window": 4, "sinks": sinks, "dropout": 0.3}
    if packed:
        return gk.attention_varlen(*(x[0].transpose(0, 1) for x in (q, k, v)), [1, 3, 3, 6], [0, 9, 10, 11], **options)
    return gk.attention(q, k, v, **options)


@each("packed", [False, True])
def test_both_derivatives_of_dropout_by_finite_differences(packed):
    """The first is the kernels', and the second that of torch's formula, which must drop the same."""
    tensors = [leaf(shape, seed=i) for i, shape in enumerate([(1, 2, 7, 3), (1, 1, 12, 3), (1, 1, 12, 2), (2,)])]
    assert torch.autograd.gradcheck(lambda *args: seeded(*args, packed=packed), tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda *args: seeded(*args, packed=packed), tensors, fast_mode=True)
    total = seeded(*tensors, packed=packed).square().sum()
    torch.testing.assert_close(*(torch.autograd.grad(total, tensors, create_graph=again) for again in (True, False)))


@pytest.mark.usefixtures("forget_compiled_code")
def test_dropout_compiles_exports_and_is_checkpointed():
    def attend(x):
        return gk.attention(x, x, x, dropout=0.5)

    x, module = leaf((1, 2, 9, 4), TORCH_CPU), type("Attend", (torch.nn.Module,), {"forward": lambda _, x: attend(x)})()
    exported, found = torch.export.export(module, (x.detach(),)).module(), []
    for function in (
        attend,
        compiled(attend),
        exported,
        lambda x: torch.utils.checkpoint.checkpoint(attend, x, use_reentrant=False),
    ):
        torch.manual_seed(1)
        found.append(differentiate(function, [x]))
    torch.testing.assert_close(found[1:], found[:1] * 3)
