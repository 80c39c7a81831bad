"""The harness must notice the faults that it exists to find."""

import numpy as np
import pytest

import gokern as gk
from gokern.bench._ops.elementwise import SAXPY
from gokern.bench._record.rounding import parts
from support.backends import NUMPY
from support.harness import Case, Scene, assert_matches, each
from support.layouts import empty
from support.operations import EVERY, with_out


@each("got, want", [(np.nan, 1.0), (1.0, np.nan), (0.0, -0.0), (1.0, 1 + 2**-23), (np.inf, 3e38)])
def test_one_wrong_element_fails(got, want):
    with pytest.raises(AssertionError, match="1 of 2"):
        assert_matches(np.float32([5, got]), np.float32([5, want]))


@each("x, got", [(1, np.nan), (1, np.inf), (1, 2 + 2**-21), (np.inf, 1), (np.inf, -np.inf), (np.nan, 1)])
def test_a_bound_excuses_only_rounding(x, got):
    with pytest.raises(AssertionError, match="1 of 1"):
        assert_matches(np.float32([got]), SAXPY.expected(1.0, np.float32([x]), np.float32([1])))


def test_a_write_beside_the_output_fails():
    scene, row = Scene(NUMPY), empty((5,), "float32")
    scene.put(row)[...] = 1
    with pytest.raises(AssertionError, match="guard band"):
        scene.collect(row[:4])


@each("op", with_out(EVERY))
def test_an_unwritten_output_fails(op, monkeypatch):
    case = Case(NUMPY, op)
    sample = case.sample((3,))
    size = parts(case.expected(sample).results)[:2][-1].size  # the further results are checked before the first
    monkeypatch.setattr(gk, op.name, lambda *args, out, **kwargs: out)
    with pytest.raises(AssertionError, match=f"{size} of {size}"):
        case.check(sample, out="dense")
