"""Cases for the tests of quantised matmul.

A GPU kernel is compiled for each variant, type, format and class of row count. So a test keeps to ROWS rows of the
case's own format, unless it is about another.
"""

import dataclasses

import numpy as np

import gokern as gk
from gokern.bench._ops.quantized import QUANTIZED_LINEAR, Weight, weight
from gokern.bench._record.values import whole
from support.backends import NUMPY, TORCH
from support.harness import Case, assert_matches
from support.layouts import GUARD, holding

ROWS = 13
TUNED = ("mma", "wgmma")


@dataclasses.dataclass(frozen=True)
class Layer(Case):
    """A case of `quantized_linear`, with a format for its weights. Its methods take a `Weight` for `q`."""

    bits: int | str = 4
    group_size: int | None = 128
    zeros: bool = True

    def __str__(self):
        codes = self.bits if isinstance(self.bits, str) else f"int{self.bits}"
        format = f"{codes}-{self.group_size or 'row'}{'-zeros' * self.zeros}"
        return f"{self.backend}-{self.variant}-{self.dtype}-{format}"

    def weight(self, *shape, **options):
        own = {"dtype": self.dtype, "bits": self.bits, "group_size": self.group_size, "zeros": self.zeros}
        return weight(shape, **own | {"signed": not self.zeros} | options)

    def x(self, *shape, values=whole, layout="dense", guard=GUARD):
        return holding(values(shape, self.dtype), layout, guard=guard)

    def call(self, x, q, *args, **kwargs):
        return super().call(x, self.backend.put(q) if isinstance(q, Weight) else q, *args, **kwargs)

    def check_exactly(self, x, w, *bias, out="dense", guard=GUARD, **kwargs):
        """For operands whose every partial sum float32 holds."""
        expected = self.expected(x, w, *bias, exact=True, **kwargs)
        return self.check(x, w, *bias, out=out, guard=guard, expected=expected, **kwargs)


def check_epilogue(case, m, n, k):
    """With a bias, an activation and a residual, whose place the result also takes."""
    args = case.x(m, k, guard=0), case.weight(n, k), case.x(n, guard=0)
    residual = holding(whole((m, n), case.dtype, 3), guard=0)
    for out in "dense", residual:
        case.check_exactly(*args, activation="relu", residual=residual, out=out, guard=0)


def check_an_identity_gives_the_weight(case, w):
    """A few rows at a time, which one kernel serves."""
    q, k = w.on(case.backend), w.codes.shape[-1]
    values = case.backend.to_numpy(gk.dequantize(q, **case.backend.options))
    assert_matches(values, w.values)
    identity = np.eye(-(-k // ROWS) * ROWS, k, dtype=case.dtype)
    x = case.backend.put(identity)
    got = [case.backend.to_numpy(case.call(x[top : top + ROWS], q)) for top in range(0, k, ROWS)]
    assert_matches(np.concatenate(got), case.expected(identity, w, exact=True))


def layer(backend, dtype, variant="default", **format):
    return Layer(backend, QUANTIZED_LINEAR, dtype, variant, **format)


ON_CPU = layer(NUMPY, "bfloat16")
DEFAULT = layer(TORCH, "bfloat16")
VARIANTS = [layer(TORCH, "float32", "reference"), layer(TORCH, "float16", "mma"), layer(TORCH, "bfloat16", "wgmma")]
DESIGNS = [ON_CPU, *VARIANTS, layer(TORCH, "float32", "full_precision"), DEFAULT]
GENERAL = [layer(NUMPY, "float32"), VARIANTS[0], layer(TORCH, "float32")]  # they serve every call
