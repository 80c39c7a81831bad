"""Checks and times any callable, on the GPU or the CPU. docs/benchmarking.md describes the method."""

from ._compare import compare, gpu_time, sweep
from ._loop import run_benchmark
from ._peers import against_torch
from ._report import Report
from ._rows import Row
from ._tune import tune
from ._tuning import Tuning

__all__ = ["Report", "Row", "Tuning", "against_torch", "compare", "gpu_time", "run_benchmark", "sweep", "tune"]
