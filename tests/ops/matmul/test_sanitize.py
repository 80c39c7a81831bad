"""Each variant of the products on allocations that end where the arrays do, for compute-sanitizer."""

import pytest

from gokern.bench._record.values import whole
from ops.matmul.cases import VARIANTS, on_gpu
from support.harness import each
from support.layouts import holding

pytestmark = pytest.mark.sanitize


@each("case", [*VARIANTS, on_gpu("wgmma", "tf32"), on_gpu("wgmma", "tf32x3"), on_gpu("small", "float32")])
def test_products(case):
    for size in (3, 3, 3), (129, 257, 63), (136, 264, 72), (9, 17, 4104):
        case.check_exactly(*case.operands(*size, whole, guard=0), guard=0)
    for size in (129, 257, 63), (136, 264, 72):
        for order in "NN", "TN":
            case.check_exactly(*case.operands(*size, whole, order, guard=0), guard=0)


@each("case", VARIANTS)
def test_a_products_epilogue(case):
    for m, n in (129, 257), (136, 264):
        x, transposed = case.operands(m, n, 72, whole, guard=0)
        bias, residual = (holding(whole(shape, case.dtype), guard=0) for shape in ((n,), (len(x), n)))
        case.linear.check_exactly(x, transposed.T, bias, activation="relu", residual=residual, out=residual)
