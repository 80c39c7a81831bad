"""What a device can do: its cache, its datasheet bandwidth, and ceilings measured on it."""

import functools
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import gokern as gk

from .. import _library, _streams
from .._devices import GPU
from .._operand import CPU
from ._arrays import on_gpu
from ._clock import Clock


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
    return Ceilings(_bandwidth(gpu, clock) / 1e9, None)


def _bandwidth(gpu: GPU, clock: Clock) -> float:
    columns = 1 << 14
    rows = max(min(1 << 27, gpu.memory_bytes // 256) // columns, 1)
    random = np.random.default_rng(0)  # zeros take less power to move, and so can go faster
    row, column = (on_gpu(random.standard_normal(shape, np.float32), gpu.index) for shape in (columns, (rows, 1)))
    a, b = gk.add(row, column), gk.mul(row, column)
    out = gk.add(a, b)
    return 3 * 4 * rows * columns / _seconds(clock, lambda: gk.add(a, b, out=out), calls=10)


def _seconds(clock: Clock, call: Callable[[], Any], calls: int) -> float:
    """Return the best of several timings: whatever else runs can only lower a ceiling."""

    def batch() -> None:
        for _ in range(calls):
            call()

    batch()
    clock.settle()
    return min(clock.lap(batch).events for _ in range(7)) / calls
