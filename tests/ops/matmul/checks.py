"""Checks of the products that a GPU and the simulator share."""

import numpy as np

from gokern.bench._record.values import whole
from support.layouts import holding

#: The type; the batch, m, n and k; and the order of the operands. Each takes another way through `small`.
SMALL = [
    ("float32", (70, 16, 12, 8), "NN"),
    ("bfloat16", (70, 4, 5, 64), "NT"),
    ("float64", (1, 3, 3, 9001), "TN"),
    ("float32", (300, 1, 1, 3), "NN"),
    ("float16", (1, 70, 100, 1), "NN"),
]


def batch(case, count, m, n, k, order, kernel=""):
    def stored(shape, letter, seed):
        matrices = holding(whole((count, *(shape[::-1] if letter == "T" else shape)), case.dtype, seed), guard=0)
        return matrices.swapaxes(1, 2) if letter == "T" else matrices

    a, b = stored((m, k), order[0], 0), stored((k, n), order[1], 1)
    case.check_exactly(a, b, guard=0)
    assert not kernel or kernel in case.explain(a, b).launches[0].kernel


def with_an_epilogue(case, m, n, k):
    x, transposed = case.operands(m, n, k, whole, guard=0)
    bias, residual = whole((n,), case.dtype, 2), whole((m, n), case.dtype, 3)
    case.linear.check_exactly(x, transposed.T, bias, activation="relu", residual=residual, out=residual, guard=0)


def has_float32s_accuracy(case, m, n, k):
    """One TF32 product would be off by a thousand roundings, and terms of one sign would show a drift."""
    rng = np.random.default_rng(0)
    for draw in rng.standard_normal, rng.random:
        a, b = draw((m, k), np.float32), draw((n, k), np.float32).T
        wanted = a.astype(np.float64) @ b.astype(np.float64)
        assert np.linalg.norm(case.check(a, b) - wanted) < 6 * 2**-24 * np.linalg.norm(wanted)


def keeps_infinities_and_nan(case):
    """Each pair of these is one result's only term, and what float32 gives for it is what 3xTF32 must."""
    values = np.float32([0, 1, 1 + 2**-11 + 2**-22, 1e-30, 1e30, 1.2345e30, np.finfo("float32").max, np.inf, np.nan])
    a = np.zeros((2 * len(values), 40), np.float32)
    a[:, 33] = [*values, *-values]
    got = case.backend.to_numpy(case.call(case.backend.put(a), case.backend.put(a.copy().T)))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(got, np.outer(a[:, 33], a[:, 33]), rtol=2**-20)
