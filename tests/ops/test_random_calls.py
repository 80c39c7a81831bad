"""Seeded random calls, on every variant that serves them. `--draws` sets how many."""

import numpy as np

import gokern as gk
from gokern.bench._records import RECORDS
from support.backends import PROCESSORS
from support.draws import drawn
from support.harness import each


def serving(case, sample, out):
    """Return the case, and on a GPU one for each other variant of ours that serves the call."""
    several = case.backend.on_gpu and len(gk.variants(case.op.name)) > 1
    names = case.variants(sample, out=out) if several else ()
    return [case, *(case.but(variant=name) for name in names if name not in ("default", "cublas"))]


def described(value):
    return f"{value.dtype}{value.shape} by {value.strides}" if isinstance(value, np.ndarray) else repr(value)[:80]


@each("backend", PROCESSORS)
@each("op", RECORDS.values())
def test_random_calls(backend, op, request):
    for seed in range(request.config.getoption("--draws")):
        first, sample, expected, out = drawn(backend, op, seed)
        views = first.out_for(expected, out) if isinstance(out, str) else out
        for case in serving(first, sample, views):
            try:
                case.check(sample, out=out, expected=expected)
            except Exception as error:
                given = {name: described(value) for name, value in (sample.named | {"out": out}).items()}
                error.add_note(f"draw {seed}, {case}: {given}")
                raise
