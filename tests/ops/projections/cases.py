"""Calls of the products with several weights, and the knobs that give their kernels each of their shapes."""

import dataclasses

from gokern.bench._ops.projections import GATED_LINEAR, MULTI_LINEAR
from gokern.bench._ops.quantized import weight
from gokern.bench._record.rounding import Expected
from gokern.bench._record.samples import call
from gokern.bench._record.values import whole
from ops.matmul.tilings import wgmma
from support.harness import Case
from support.layouts import holding


@dataclasses.dataclass(frozen=True)
class Layers(Case):
    """A case whose weights have so many bits, or are dense."""

    bits: int | str = 0

    def __str__(self):
        return super().__str__() + f"-{self.bits}" * bool(self.bits)

    @property
    def gated(self):
        return self.op is GATED_LINEAR

    def array(self, *shape, seed=0):
        return holding(whole(shape, self.dtype, seed), guard=0)

    def weight(self, n, k, seed):
        if not self.bits:
            return self.array(n, k, seed=seed)
        alike = weight((n, k), self.dtype, self.bits, 64)
        return alike.but(codes=alike.codes ^ seed)

    def layers(self, x, weights, biased=()):
        """Return a call in which the layers of those numbers have a bias. A gate has relu, which is exact."""
        outputs = [len(getattr(each, "codes", each)) for each in weights]
        biases = tuple(self.array(n, seed=5 + i) if i in biased else None for i, n in enumerate(outputs))
        return call(x, *weights, *biases, activation="relu") if self.gated else call(x, tuple(weights), biases)

    def sized(self, m, outputs, k, biased=()):
        """The gate and up both have the first number of outputs."""
        outputs = outputs[:1] * 2 if self.gated else outputs
        return self.layers(self.array(m, k), [self.weight(n, k, 1 + i) for i, n in enumerate(outputs)], biased)

    def check_exactly(self, sample):
        """For a route that works in float32 to the end. The sums are exact, but a gate's product may not be."""
        wanted = self.expected(sample, exact=False).wide.astype("float32").astype(self.dtype)
        self.check(sample, out="dense", guard=0, expected=Expected(wanted))


def both(backend, dtype="bfloat16", variant="default", bits=0):
    return [Layers(backend, op, dtype, variant, bits) for op in (MULTI_LINEAR, GATED_LINEAR)]


#: A tile spans two or all three of these weights, and the first ends inside a gated tile.
OUTPUTS = 136, 8, 72

#: Rows, knobs, and the layers that have a bias.
DENSE = [
    (5, wgmma(128, 8, 1, swap_ab=2, cluster_k=3), (0, 1)),
    (140, wgmma(128, 176, 2, cluster_m=2, cluster_n=2), (0, 2)),
    (100, wgmma(128, 48, 2, swap_ab=2, pingpong=2, cluster_n=2), ()),
    (70, wgmma(64, 48, 1, cluster_k=2, promotion_interval=64), (1,)),
    (20, wgmma(128, 32, 1, swap_ab=2, blocks_per_sm=2), ()),
    (300, wgmma(256, 192, 2), ()),
    (300, wgmma(256, 152, 2, swap_ab=2, cluster_n=2), (0, 1, 2)),
    (200, wgmma(192, 160, 3, cluster_n=2), (0, 1, 2)),
    (140, wgmma(128, 96, 2, pingpong=2, cluster_m=2), ()),
]


def quantized(tokens, warpgroups, slabs=1, k_slices=1, cluster_k=1):
    shape = {"tokens": tokens, "warpgroups": warpgroups, "slabs": slabs}
    return shape | {"steps": 2, "k_slices": k_slices, "cluster_k": cluster_k}


QUANTIZED = [
    (7, quantized(8, 2, k_slices=2, cluster_k=2), (0, 2)),
    (37, quantized(32, 3), (1,)),
    (1, quantized(8, 4), ()),
    (140, quantized(128, 2, slabs=2), (0, 1, 2)),
    (300, quantized(256, 2), ()),
]
