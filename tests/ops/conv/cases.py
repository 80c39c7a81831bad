"""Cases and operands for the tests of conv1d and conv2d.

A GPU kernel is compiled for each variant, type and format, and by `depthwise` for each filter, stride and padding. So
only the usual filters run on all of RUNGS, and the rest on DENSE or DEPTHWISE.
"""

import dataclasses

import numpy as np

from gokern.bench._ops.conv import CONV1D, CONV2D, FORMATS, in_format
from gokern.bench._record.values import FLOATS, whole
from support.backends import NUMPY, TORCH
from support.harness import Case
from support.layouts import GUARD, empty, holding


@dataclasses.dataclass(frozen=True)
class Conv(Case):
    """A case with a memory format. A `per_channel` one has a group for each channel unless a call says otherwise."""

    format: str = "first"
    per_channel: bool = False

    def __str__(self):
        return f"{super().__str__()}-{self.format}" + ("-per_channel" if self.per_channel else "")

    @property
    def axes(self):
        return 1 if self.op is CONV1D else 2

    @property
    def in_1d(self):
        return self.but(op=CONV1D)

    def holding(self, values, layout="dense", guard=GUARD):
        """Return images or filters in the case's format, between guard bands."""
        return in_format(self.format, self.axes, values, lambda moved: holding(moved, layout, guard=guard))

    def poisoned(self, expected, layout="dense", guard=GUARD):
        return in_format(
            self.format, self.axes, expected.values, lambda x: empty(x.shape, x.dtype, layout, guard=guard)
        )

    def operands(self, shape, outputs=None, taps=None, *, values=whole, guard=GUARD, **settings):
        """Return (x, weight, bias) and the settings. The usual filter is 3×3 padded by 1, or 4 taps padded by 3."""
        channels = shape[-1 - self.axes]
        if taps is None:
            taps, settings = (4, 3)[self.axes - 1], {"padding": (3, 1)[self.axes - 1]} | settings
        if self.per_channel and "groups" not in settings:
            outputs, settings = channels, settings | {"groups": channels}
        filters = outputs or channels, channels // settings.get("groups", 1), *np.broadcast_to(taps, self.axes).tolist()
        x, weight = (self.holding(values(s, self.dtype, seed), guard=guard) for seed, s in enumerate((shape, filters)))
        return (x, weight, holding(values(filters[:1], self.dtype, 2), guard=guard)), settings

    def check_exactly(self, args, settings, *, layout="dense", guard=GUARD):
        """Check a call on small integers, with an `out` in the case's format."""
        expected = exactly(*args, **settings)
        return self.check(*args, out=self.poisoned(expected, layout, guard), expected=expected, **settings)

    def check_shape(self, *args, guard=GUARD, **settings):
        return self.check_exactly(*self.operands(*args, guard=guard, **settings), guard=guard)


def exactly(x, weight, *args, **settings):
    """Return the one right result for small integers."""
    return (CONV1D if weight.ndim == 3 else CONV2D).expected(x, weight, *args, exact=True, **settings)


def on_gpu(variant, dtype, format, per_channel=False):
    return Conv(TORCH, CONV2D, dtype, variant, format, per_channel or variant == "depthwise")


def per_channel(cases):
    return [case.but(per_channel=True) for case in cases]


def in_both(cases):
    """Return each case for conv2d and for conv1d."""
    return [*cases, *(case.in_1d for case in cases)]


ON_CPU = [Conv(NUMPY, CONV2D, "bfloat16"), Conv(NUMPY, CONV2D, "float32", format="last")]
_GENERAL = [
    on_gpu("direct", "float32", "first"),
    on_gpu("direct", "float16", "last"),
    *(on_gpu("register_tiled", "float32", format) for format in FORMATS),
    *(on_gpu("implicit_gemm", "bfloat16", format) for format in FORMATS),
]
DENSE = [*ON_CPU, *_GENERAL]  # these take any call
DEPTHWISE = [*per_channel(ON_CPU), *(on_gpu("depthwise", "bfloat16", format) for format in FORMATS)]
STRIPS = [on_gpu("strips", "float16", "first"), on_gpu("strips", "float32", "last")]
DESIGNS = [*DENSE, *DEPTHWISE, *STRIPS]
VARIANTS = [case for case in DESIGNS if case.backend.on_gpu]

_DEFAULTS = [Conv(b, CONV2D, dtype, format=format) for b in (NUMPY, TORCH) for dtype in FLOATS for format in FORMATS]
RUNGS = [
    *_DEFAULTS,
    *per_channel(_DEFAULTS),
    *(
        on_gpu(variant, dtype, format)
        for variant, dtypes in CONV2D.ladder.items()
        for dtype in dtypes
        for format in FORMATS
    ),
]


def small_operands(case, channels, **options):
    return case.operands((2, channels, *[(40,), (5, 7)][case.axes - 1]), **options)
