"""Cases and operands for the tests of matmul and linear.

A GPU kernel is compiled for each variant, type, order of the operands, epilogue and tile. So only plain products run
on every one of RUNGS, and the rest on DESIGNS.
"""

import dataclasses

from gokern.bench._ops.matmul import LINEAR, MATMUL
from support.backends import NUMPY, TORCH
from support.harness import Case, cases
from support.layouts import GUARD, holding, window


@dataclasses.dataclass(frozen=True)
class Product(Case):
    """A case with a precision."""

    precision: str = "exact"

    def __str__(self):
        return super().__str__() + ("" if self.precision == "exact" else f"-{self.precision}")

    def _keywords(self, given):
        return super()._keywords({"precision": self.precision} | given)

    def expected(self, *args, **kwargs):
        return super().expected(*args, **{"precision": self.precision} | kwargs)

    @property
    def linear(self):
        return self.but(op=LINEAR)

    def rows(self, m):
        """Return m, or fewer if the variant takes only a few."""
        return 5 if self.variant == "few_rows" and m > 8 else m

    def operands(self, m, n, k, values, order="NT", *, aligned=False, guard=GUARD):
        """Return a and b. In `order`, T says that one is stored transposed; NT has both contiguous along k."""

        def stored(matrix, letter):
            matrix = matrix.T if letter == "T" else matrix
            array = window(matrix) if aligned else holding(matrix, guard=guard)
            return array.T if letter == "T" else array

        a, b = values((self.rows(m), k), self.dtype, 0), values((k, n), self.dtype, 1)
        return stored(a, order[0]), stored(b, order[1])

    def check_exactly(self, a, b, *bias, out="dense", guard=GUARD, **epilogue):
        expected = exactly(a, b.T if self.op is LINEAR else b, *bias, **epilogue)
        return self.check(a, b, *bias, out=out, guard=guard, expected=expected, **epilogue)


def exactly(a, b, *bias, **epilogue):
    """Return the one right result of `a @ b` and any epilogue, for small integers."""
    if bias or epilogue:
        return LINEAR.expected(a, b.T, *bias, exact=True, **epilogue)
    return MATMUL.expected(a, b, exact=True)


def on_gpu(variant, dtype):
    if dtype in ("tf32", "tf32x3"):
        return Product(TORCH, MATMUL, "float32", variant, dtype)
    return Product(TORCH, MATMUL, dtype, variant)


def products(*args, **kwargs):
    return [Product(**vars(case)) for case in cases(*args, **kwargs)]


PRODUCTS = (MATMUL, LINEAR)
ON_CPU = products([NUMPY], [MATMUL], ("bfloat16", "float32"))
DEFAULTS = products([NUMPY, TORCH], [MATMUL], None)
RUNGS = [
    *products([NUMPY, TORCH], [MATMUL], None, ladder=True),
    *(on_gpu(variant, "tf32") for variant in ("mma", "wgmma", "default")),
]
VARIANTS = [
    on_gpu("naive", "float32"),
    on_gpu("tiled", "float16"),
    on_gpu("register_tiled", "float32"),
    on_gpu("mma", "float16"),
    on_gpu("wgmma", "bfloat16"),
    on_gpu("few_rows", "bfloat16"),
]
DESIGNS = [
    *ON_CPU,
    *VARIANTS,
    *(on_gpu(variant, "float64") for variant in ("register_tiled", "mma")),
    *(on_gpu(variant, "tf32") for variant in ("mma", "wgmma")),
    on_gpu("mma", "float32"),
    on_gpu("wgmma", "tf32x3"),
    on_gpu("small", "float32"),
]
FAST = [*ON_CPU, on_gpu("default", "bfloat16"), on_gpu("default", "float32")]
