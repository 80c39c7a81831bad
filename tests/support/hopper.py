"""Calls of the internal operations that only Hopper has, on the simulator and on a GPU."""

import numpy as np
import pytest

import gokern as gk
from gokern._call._entry import caller
from support.knobs import skip_unless_present

SIMULATED = "sim:sm_90"


def on_hopper(simulated, others):
    """Parametrize `device` and `case`. A GPU takes them all."""
    rows = [pytest.param(SIMULATED, case, id=f"sim-{name}") for name, case in simulated.items()]
    for cases, marks in (simulated, [pytest.mark.gpu(), pytest.mark.sanitize]), (others, [pytest.mark.gpu()]):
        rows += [pytest.param("cuda:0", case, id=name, marks=marks) for name, case in cases.items()]
    return pytest.mark.parametrize(("device", "case"), rows)


def put(device, *values):
    if device != SIMULATED:
        skip_unless_present("wgmma")
    return [gk.asarray(value, device=device) if isinstance(value, np.ndarray) else value for value in values]


def call(name, args, *, out=None, **knobs):
    return caller()(name, out, None, gk.variant("default", **knobs), *args)


def rms_norm(x, weight, eps, offset):
    """In float64, and then rounded."""
    wide = x.astype("float64")
    return (wide / np.sqrt((wide**2).mean(-1, keepdims=True) + eps) * (offset + weight.astype("float64"))).astype(
        x.dtype
    )
