"""Each route and tiling of the grouped products, on skewed loads and ragged edges.

A persistent kernel is given few blocks, so that each takes several tiles.
"""

import functools
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

import gokern as gk
from gokern._call._entry import caller
from gokern.bench._ops import quantized
from gokern.bench._ops.experts import GROUPED_LINEAR, MOE
from gokern.bench._record.rounding import convert
from gokern.bench._record.values import normal, whole
from ops.experts.cases import LARGE_MIXTURES, MIXTURES, mixture, weight_of
from support.harness import assert_matches
from support.hopper import SIMULATED, on_hopper, put
from support.sanitizer import tma_stores


def placed(device, *values):
    """Keep the order of an array's axes in memory."""

    def place(value):
        if isinstance(value, quantized.Weight):
            return value.on(SimpleNamespace(hold=np.asarray)).to(device)
        if isinstance(value, np.ndarray) and not value.flags.c_contiguous:
            return put(device, value.mT)[0].transpose(0, 2, 1)
        return put(device, value)[0]

    return [place(value) for value in values]


def result_of(device, function, first, *args, **options):
    """Return it on the host. On a GPU the first array becomes a tensor, so that new memory is torch's."""
    if device == SIMULATED:
        return gk.asnumpy(function(first, *args, **options))
    with tma_stores():
        return gk.asnumpy(function(torch.from_dlpack(first), *args, **options))


class Grouped(NamedTuple):
    counts: tuple[int, ...]
    n: int
    k: int
    kind: object = "dense"
    variant: str = "default"
    dtype: str = "bfloat16"

    def offsets(self):
        return np.cumsum([2, *self.counts]).astype("int32")


SKEWED = 0, 131, 1, 0, 70
FEW = 3, 0, 17, 1
PRODUCTS = {
    "few rows": Grouped(FEW, 264, 136, variant="wgmma(tile_n=64, stages=3, blocks=2)"),
    "cluster": Grouped((300, 0, 70), 136, 72, "transposed", "wgmma(cluster_m=2, tile_n=256, blocks=2)", "float16"),
    "int4": Grouped((131, 0, 1), 258, 136, 4, "wgmma(tokens=128, slabs=2, stages=3, blocks=2)"),
    "mma": Grouped(SKEWED[:3], 137, 200, "transposed", "mma(tokens=64)"),
    "mma mxfp4": Grouped(FEW, 70, 544, "mxfp4", "mma"),
    "tiled int8": Grouped(FEW, 67, 100, 8, dtype="float32"),
}
LARGE_PRODUCTS = {
    f"{kind} {variant} {name}": Grouped(counts, n, 1120, kind, variant)
    for kind, variant in [("dense", "wgmma"), ("transposed", "wgmma"), ("dense", "mma"), (4, "wgmma"), ("fp8", "wgmma")]
    for name, counts, n in (("few", FEW * 6, 1032), ("many", (0, 5000, 1, 700), 2056))
}


@on_hopper(PRODUCTS, LARGE_PRODUCTS)
def test_a_grouped_product_is_exact(device, case):
    offsets, shape = case.offsets(), (len(case.counts), case.n, case.k)
    x, bias = whole((offsets[-1] + 3, case.k), case.dtype), whole(shape[:2], case.dtype, 1)
    x[1] = x[offsets[2] - 1, 5] = np.nan  # which must stay in their rows
    args = x, weight_of(shape, case.kind, case.dtype, whole, 2), offsets, bias
    got = result_of(device, gk.grouped_linear, *placed(device, *args), variant=case.variant)
    assert_matches(got, GROUPED_LINEAR.expected(*args, exact=True))


GRADIENTS = {
    "wgmma": Grouped(SKEWED[:3], 72, 264, variant="wgmma(tile_n=256, stages=3, blocks=2)"),
    "mma": Grouped(SKEWED, 131, 70, variant="mma", dtype="float16"),
    "tiled": Grouped(FEW, 67, 70, dtype="float32"),
}


@on_hopper(GRADIENTS, {"large": Grouped((0, 5000, 1, 64, 700) * 2, 1544, 2056)})
def test_the_weights_gradient_takes_only_each_experts_rows(device, case):
    offsets = np.append(case.offsets(), np.int32(-1))
    grad, x = (whole((offsets[-2] + 3, width), case.dtype, width) for width in (case.n, case.k))
    grad[[1, -3]] = x[[1, -3]] = np.nan
    args = *put(device, grad, x, offsets), len(offsets) - 1
    got = result_of(device, functools.partial(caller(), "grouped_weight_gradient", None, None, case.variant), *args)
    spans = map(slice, offsets[:-2], offsets[1:-1])
    want = [grad[rows].astype("float32").T @ x[rows].astype("float32") for rows in spans]
    np.testing.assert_array_equal(got[:-1].astype("float32"), convert(want, case.dtype).astype("float32"))
    assert np.isnan(got[-1].astype("float32")).all()


@on_hopper({"one block": (70, 3, 40), "chunks": (2300, 4, 600)}, {"large": (100_000, 8, 128), "wide": (5000, 2, 4096)})
def test_the_sort_is_stable(device, case):
    tokens, top_k, count = case
    experts = np.random.default_rng(0).integers(-1, count + 2, (tokens, top_k))
    offsets, order, positions = map(gk.asnumpy, caller()("moe_sort", None, None, None, *put(device, experts), count))
    keys = np.where(experts < 0, count, np.minimum(experts, count)).ravel()
    np.testing.assert_array_equal(order.ravel(), keys.argsort(kind="stable"))
    np.testing.assert_array_equal(positions.ravel(), order.ravel().argsort())
    np.testing.assert_array_equal(offsets, np.searchsorted(np.sort(keys), np.arange(count + 1)))


GATES = {"clamped": ("swiglu_oai", True, 1.702, 0.75, 264), "gelu": ("gelu", False, 1.0, None, 37)}


@on_hopper(GATES, {name: (name, False, 1.0, 1.0, 768) for name in ("silu", "gelu_tanh", "relu")})
def test_the_gates_backward_pass_is_the_cpus(device, case):
    *gate, width = case
    args = [normal((11, columns), "float32", columns) for columns in (width, 2 * width, 1)]
    want = caller()("moe_gate_backward", None, "cpu", None, *(arg.astype("float64") for arg in args), *gate)
    for got, wide in zip(
        caller()("moe_gate_backward", None, None, None, *put(device, *args), *gate), want, strict=True
    ):
        np.testing.assert_allclose(gk.asnumpy(got), wide, atol=1e-6 * np.abs(wide).max())


@on_hopper(MIXTURES, LARGE_MIXTURES)
def test_a_mixture_is_its_formula(device, case):
    args, gate = mixture(case)
    residual = normal(args[0].shape, "bfloat16", 5)
    given, (out,) = placed(device, *args), put(device, residual)
    assert len(gk.explain("moe", *given, variant=case.variant, **gate).launches) == case.launches
    got = result_of(device, gk.moe, *given, residual=out, out=out, variant=case.variant, **gate)
    want = MOE.expected(*args, residual=residual, **gate)
    assert_matches(got, want)
    # The bound lets all roundings go one way. Four independent ones, of 2^-9 at most, are far less.
    assert np.nanmean((got.astype("float64") - want.wide) ** 2) < 2**-14 * np.nanmean(want.wide**2)
