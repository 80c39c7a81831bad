"""Calls of the FP8 products whose sums are exact, and the knobs that give `wgmma` each of its shapes."""

import dataclasses

import gokern as gk
from gokern.bench._ops.fp8 import (
    E4M3,
    E5M2,
    SCALED_GATED_LINEAR,
    SCALED_LINEAR,
    SCALED_MULTI_LINEAR,
    codes,
    prepacked,
    scales_for,
)
from gokern.bench._record.samples import call
from gokern.bench._record.values import whole
from support.harness import Case

TENSOR, ROW, GROUP, BLOCK = (None, None), (1, None), (1, 128), (128, 128)


@dataclasses.dataclass(frozen=True)
class Product:
    """A call. Its weight is of codes if `outputs` is a number, and otherwise there are so many prepacked ones."""

    m: int
    outputs: int | tuple[int, ...]
    k: int
    of_x: tuple = ROW
    of_weight: tuple = ROW
    extras: str = ""  # of "bias", "residual", "gated" and "e5m2"
    dtype: str = "bfloat16"
    knobs: dict = dataclasses.field(default_factory=dict)

    def __str__(self):
        words = self.m, self.outputs, self.k, *self.of_x, *self.of_weight, self.extras, *self.knobs.values()
        return "-".join(map(str, words))

    def sample(self):
        """Return the record and its call."""
        shape, keywords = (self.m, self.k), {"dtype": self.dtype}
        x = codes(shape, 1, E5M2 if "e5m2" in self.extras else E4M3), scales_for(shape, self.of_x, 2)
        sizes = self.outputs if isinstance(self.outputs, tuple) else (self.outputs,)
        biases = [whole((n,), self.dtype, i) if "bias" in self.extras and i != 1 else None for i, n in enumerate(sizes)]
        if "residual" in self.extras:
            keywords["residual"] = whole((self.m, sizes[0]), self.dtype, 3)
        if sizes is not self.outputs:
            weight = codes((self.outputs, self.k), 4), scales_for((self.outputs, self.k), self.of_weight, 5)
            return SCALED_LINEAR, call(*x, *weight, *biases, **keywords)
        weights = tuple(prepacked((n, self.k), self.of_weight[1], 6 + i) for i, n in enumerate(sizes))
        if "gated" in self.extras:
            return SCALED_GATED_LINEAR, call(*x, *weights, *biases, activation="relu", **keywords)
        if len(sizes) > 1:
            return SCALED_MULTI_LINEAR, call(*x, weights, tuple(biases), **keywords)
        return SCALED_LINEAR, call(*x, *weights, None, *biases, **keywords)

    def check(self, backend, variant="default"):
        op, sample = self.sample()
        if self.knobs:
            backend.require(variant)
        case = Case(backend, op, self.dtype, gk.variant(variant, **self.knobs) if self.knobs else variant)
        sample = case.laid(op.named(sample), guard=0)
        case.check(sample, out="dense", guard=0, expected=case.expected(sample, exact=True))


def tile(n, warpgroups=2, cluster_m=1, cluster_k=1, **more):
    return {"tile_n": n, "warpgroups": warpgroups, "cluster_m": cluster_m, "cluster_k": cluster_k} | more


#: Between them they have each scaling, store, cluster and source of A's fragments, and reuse their stages.
TILINGS = [
    Product(130, 136, 264, GROUP, BLOCK, "bias residual", knobs=tile(256, cluster_m=2, stages=2, epilogue_stages=2)),
    Product(70, 400, 264, GROUP, BLOCK, knobs=tile(192, stages=2, transpose_scales=2)),
    Product(200, (72,), 300, extras="residual", knobs=tile(208, cluster_m=2, stages=2, epilogue_stages=1)),
    Product(70, (72, 72), 264, GROUP, GROUP, "bias gated", knobs=tile(96, stages=2)),
    Product(65, 16 * 68, 136, knobs=tile(16, 1, stages=2)),  # on 132 SMs, some blocks stay for a second tile
    Product(5, 67, 900, GROUP, BLOCK, "bias e5m2", "float32", knobs=tile(8, 1, cluster_k=3, stages=2)),
]

MORE_TILINGS = [
    Product(300, 520, 1000, TENSOR, TENSOR, knobs=tile(256, cluster_m=2)),
    Product(300, 520, 1000, ROW, ROW, "bias", knobs=tile(256, take_turns=2)),
    Product(300, 200, 520, GROUP, GROUP, "e5m2", "float16", knobs=tile(160, cluster_m=2)),
    Product(300, 500, 520, GROUP, GROUP, knobs=tile(192, transpose_scales=2)),
    Product(300, 500, 520, ROW, BLOCK, knobs=tile(160)),
    Product(300, 200, 520, BLOCK, ROW, "residual", knobs=tile(192, chunks=3)),
    Product(100, 131, 700, ROW, BLOCK, "bias residual", knobs=tile(128, cluster_k=2)),
    Product(70, 136, 300, GROUP, BLOCK, knobs=tile(48, 1, swap_ab=2)),
    Product(300, (128, 64, 72), 520, extras="bias", knobs=tile(256, cluster_m=2)),
    Product(37, (136, 8, 71), 700, GROUP, GROUP, "bias", knobs=tile(48, cluster_k=2)),
    Product(100, (136, 8, 72), 200, TENSOR, GROUP, knobs=tile(64, 1)),
    Product(300, (200, 200), 520, ROW, GROUP, "gated", knobs=tile(256, cluster_m=2)),
    Product(7, (67, 67), 1100, extras="bias gated", dtype="float32", knobs=tile(8, cluster_k=4)),
    Product(20, (200,), 1100, BLOCK, ROW, "bias residual e5m2", "float16", knobs=tile(32, 1, cluster_k=2)),
    Product(48 * 34, (64 * 4,), 136, extras="residual", knobs=tile(48, 1, stages=2)),
]

#: With no knobs, for each design.
ANY_DESIGN = [
    Product(70, 67, 300, GROUP, BLOCK, "bias residual e5m2", "float16"),
    Product(13, (72, 72), 300, ROW, GROUP, "bias gated"),
]
