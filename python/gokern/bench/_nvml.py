"""Asks NVML, where it is installed, whether a GPU's clocks are being held down."""

import ctypes
import functools
from typing import Any

# Bits of nvmlDeviceGetCurrentClocksThrottleReasons. The others mean idleness or a clock that was chosen.
_REASONS = {
    0x04: "its power cap",
    0x08: "a hardware slowdown",
    0x20: "its temperature",
    0x40: "its temperature",
    0x80: "the power brake",
}


@functools.cache
def _open(device: int) -> tuple[Any, ctypes.c_void_p] | None:
    """Find a GPU by its PCI address: NVML numbers GPUs in its own way, and ignores CUDA_VISIBLE_DEVICES."""
    ordinal, address, handle = ctypes.c_int(), ctypes.create_string_buffer(32), ctypes.c_void_p()
    try:
        nvml, cuda = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.CDLL("libcuda.so.1")
        failed = (
            nvml.nvmlInit_v2()
            or cuda.cuDeviceGet(ctypes.byref(ordinal), device)
            or cuda.cuDeviceGetPCIBusId(address, len(address), ordinal)
            or nvml.nvmlDeviceGetHandleByPciBusId_v2(address, ctypes.byref(handle))
        )
        return None if failed else (nvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
    except (OSError, AttributeError):
        return None


def throttled_by(device: int) -> set[str]:
    """Return what slows a GPU down just now: nothing, if NVML cannot tell."""
    bits = ctypes.c_ulonglong()
    if (opened := _open(device)) is None or opened[0](opened[1], ctypes.byref(bits)):
        return set()
    return {reason for bit, reason in _REASONS.items() if bits.value & bit}
