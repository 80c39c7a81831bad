"""Each row is held to the ceiling of the units that its type can use."""

import json
import re

import ml_dtypes
import numpy as np
import pytest

import gokern as gk
from gokern import bench
from gokern.bench import _arithmetic, _machine
from support.standin import isolated

UNITS = [_arithmetic.FLOAT32, *_arithmetic._INSTRUCTIONS]


def report_of(gpu, monkeypatch, dtype, *rates):
    """Compare functions that reach these TFLOP/s. The operands are on the host only because no GPU is."""
    monkeypatch.setattr(bench._timing, "why_wall", lambda clock, result: "")
    x = np.ones(4, getattr(ml_dtypes, dtype, dtype))
    fns = {f"at {rate}": lambda *_, rate=rate: gpu.launch(1e5 / rate) for rate in rates}
    return bench.compare(fns, x, np.ones(4), bytes=1e8, flops=1e11, cache="warm", check=False)


@pytest.mark.parametrize(
    ("dtype", "capability", "rate", "units", "share"),
    [
        ("bfloat16", (9, 0), 700, "bfloat16 tensor cores", 0.7),
        ("float16", (9, 0), 50, "float16 tensor cores", 0.05),
        ("float32", (9, 0), 51, "float32", 0.85),
        ("float32", (9, 0), 360, "TF32 tensor cores", 0.72),
        ("float32", (9, 0), 700, "float16 tensor cores", 0.7),
        ("float64", (9, 0), 61, "float64", 0.95),
        ("int8", (9, 0), 1000, "int8 tensor cores", 0.5),
        ("bfloat16", (7, 5), 30, "float64", 0.47),  # it has no such units, so the other operand decides
    ],
)
def test_the_ceiling_follows_the_type(simulated, monkeypatch, dtype, capability, rate, units, share):
    simulated.compute_capability = capability
    report = report_of(simulated, monkeypatch, dtype, rate)
    (row,) = json.loads(report.to_json())["rows"]
    assert (row["units"], row["share"]) == (units, pytest.approx(share, rel=0.01))
    assert row["tflop_per_s"] / row["ceiling_tflop_per_s"] == pytest.approx(row["share"])
    assert report.ceiling_tflop_per_s == 60
    _, line, verdict, *_, footer = str(report).splitlines()
    assert units in line and f"arithmetic ({units})" in verdict and f"TFLOP/s ({units})" in footer


def test_a_rate_above_every_ceiling_is_called_that(simulated, monkeypatch):
    (row,) = report_of(simulated, monkeypatch, "float64", 128).rows
    assert (row.share, row.verdict[:17]) == (pytest.approx(2, rel=0.01), "above the ceiling")


def test_every_point_is_under_the_roofline(simulated, monkeypatch):
    pytest.importorskip("matplotlib").use("agg")
    from matplotlib import pyplot

    ax = report_of(simulated, monkeypatch, "float32", 50, 360).roofline()
    tops = {line.get_label().split(",")[0]: max(line.get_ydata()) for line in ax.lines}
    pyplot.close(ax.figure)
    wanted = {"bandwidth": 500, "TF32 tensor cores": 500, "float32": 60, "at 50": 50, "at 360": 360}
    assert tops == pytest.approx(wanted, rel=0.01)


@pytest.mark.parametrize("arch", [75, 80, 90, 120])
@isolated
def test_the_kernels_compile_and_launch_and_do_the_work_that_is_counted(driver, arch):
    driver.nvrtc_candidates = driver.real_nvrtc_candidates()
    driver.set(arch=arch)
    had = [units for units in UNITS if _arithmetic.loops(units, divmod(arch, 10))]
    assert len(had) == {75: 5, 80: 7, 90: 8, 120: 8}[arch]
    for units in had:
        assert _machine._rate(0, units) > 0
        for loop in _arithmetic.loops(units, divmod(arch, 10)):
            kernel = gk.Kernel(loop.source)
            assert not kernel._built["log"]  # which would tell of a wgmma that is serialised
            threads = 128 if "wgmma" in kernel.ptx else 32
            shapes = re.findall(r"\.m(\d+)n(\d+)k(\d+)\.", kernel.ptx)
            each_thread = sum(int(m) * int(n) * int(k) for m, n, k in shapes) // threads + kernel.ptx.count("fma.rn")
            assert loop.flops == 2 * each_thread * _arithmetic.THREADS


@pytest.mark.gpu
def test_every_kind_of_units_is_measured():
    capability = gk.devices()[0].compute_capability
    rates = {units: _machine._rate(0, units) for units in UNITS if _arithmetic.loops(units, capability)}
    print(rates)
    assert all(0 < rate < np.inf for rate in rates.values())
