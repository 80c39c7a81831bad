"""What a device can do: its cache, its datasheet bandwidth, and ceilings measured on it."""

import functools
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import gokern as gk

from .. import _library, _streams
from .._devices import GPU
from .._operand import CPU, device_name
from ._clock import Clock

_FMA_CHAINS, _FMA_STEPS, _FMA_THREADS = 16, 8192, 256
_FMA_SOURCE = f"""
// Independent chains hide the instruction's latency. The store is never made, but the compiler cannot know that.
extern "C" __global__ void gokern_fma_ceiling(float *sink, float scale, float shift) {{
  float chain[{_FMA_CHAINS}];
#pragma unroll
  for (int i = 0; i < {_FMA_CHAINS}; i++) chain[i] = threadIdx.x + i;
#pragma unroll 32
  for (int step = 0; step < {_FMA_STEPS}; step++) {{
#pragma unroll
    for (int i = 0; i < {_FMA_CHAINS}; i++) chain[i] = fmaf(chain[i], scale, shift);
  }}
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < {_FMA_CHAINS}; i++) sum += chain[i];
  if (sum < 0.0f) *sink = sum;
}}
"""


class Machine(NamedTuple):
    name: str
    cache_name: str
    cache_bytes: int
    peak_bytes_per_second: int  # 0 if unknown


class Ceilings(NamedTuple):
    """Rates measured on a device. Arithmetic is float32 outside the tensor cores, and is not measured on a CPU."""

    gb_per_s: float
    tflop_per_s: float | None


@functools.cache
def machine(device: int) -> Machine:
    if device == CPU:
        return Machine(f"CPU, {_library.ask('system')['cores']} cores", "the CPU's cache", _last_level_cache(), 0)
    gpu = gk.devices()[device]
    return Machine(gpu.name, "L2", gpu.l2_bytes, gpu.peak_bytes_per_second)


def _last_level_cache() -> int:
    try:
        files = pathlib.Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        return max(int(file.read_text().strip().removesuffix("K")) for file in files) << 10
    except (OSError, ValueError):  # sandboxes hide these
        return 32 << 20


def cold_bytes(device: int) -> int:
    """Return how much memory to touch between two uses of the same data, so that it has left the cache."""
    nbytes = 4 * machine(device).cache_bytes
    return min(nbytes, 256 << 20) if device == CPU else nbytes


def ceilings(device: int) -> Ceilings | None:
    """Return a device's ceilings, measured once a process, or None while there is no memory to do so."""
    try:
        return _measure(device)
    except MemoryError:
        return None


@functools.cache
def _measure(device: int) -> Ceilings:
    if device == CPU:
        a, b, out = np.ones((3, cold_bytes(CPU) // 8), np.float32)
        seconds = _seconds(Clock(CPU), lambda: gk.add(a, b, out=out, device="cpu"), calls=1)
        return Ceilings(3 * a.nbytes / seconds / 1e9, None)
    gpu, clock = gk.devices()[device], Clock(device, _streams.current(device))
    return Ceilings(_bandwidth(gpu, clock) / 1e9, _arithmetic(gpu, clock) / 1e12)


def _bandwidth(gpu: GPU, clock: Clock) -> float:
    columns = 1 << 14
    rows = max(min(1 << 27, gpu.memory_bytes // 256) // columns, 1)
    random = np.random.default_rng(0)  # zeros take less power to move, and so can go faster
    row = gk.asarray(random.standard_normal(columns, np.float32), device=device_name(gpu.index))
    column = gk.asarray(random.standard_normal((rows, 1), np.float32), device=row.device)
    a, b = gk.add(row, column), gk.mul(row, column)
    out = gk.add(a, b)
    return 3 * 4 * rows * columns / _seconds(clock, lambda: gk.add(a, b, out=out), calls=10)


def _arithmetic(gpu: GPU, clock: Clock) -> float:
    kernel, blocks = gk.Kernel(_FMA_SOURCE), 16 * gpu.multiprocessors
    args = (gk.empty(1, device=device_name(gpu.index)), 0.999, 0.5)
    seconds = _seconds(clock, lambda: kernel((blocks,), (_FMA_THREADS,), args), calls=2)
    return 2 * _FMA_CHAINS * _FMA_STEPS * _FMA_THREADS * blocks / seconds


def _seconds(clock: Clock, call: Callable[[], Any], calls: int) -> float:
    """Return the best of several timings: whatever else runs can only lower a ceiling."""

    def batch() -> None:
        for _ in range(calls):
            call()

    batch()
    clock.settle()
    return min(clock.lap(batch).events for _ in range(7)) / calls
