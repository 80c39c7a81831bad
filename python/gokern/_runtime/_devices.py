"""Which GPUs there are, and which device a call on host arrays uses."""

import dataclasses
import glob
import os
import re
import sys
import warnings
from typing import Any

from . import _ahead, _library, _profiling
from ._dynamo import opaque
from ._errors import NoDeviceError
from ._operand import CPU, SIMULATOR, SIMULATORS, device_name, is_simulated

ANY_GPU = -2  # "cuda": GPU 0 for host arrays, and no constraint on GPU arrays

_SIMULATED = {f"sim:sm_{arch}": SIMULATORS + arch for arch in (75, 80, 86, 89, 90, 120)} | {"sim": SIMULATOR}
_NAMES = '"cpu", "cuda", "cuda:N" or "sim"'

_chosen: int | None = None  # by set_default_device
_found: int | None = None  # GPU 0 if it is usable, else the CPU
_opened: dict[int, dict[str, Any]] = {}  # each GPU's NVRTC
_with_cublas: set[int] = set()
_cufft: dict[str, str] = {}


@dataclasses.dataclass(frozen=True)
class GPU:
    """One GPU, as `devices` lists it."""

    index: int
    name: str
    compute_capability: tuple[int, int]
    multiprocessors: int
    memory_bytes: int
    l2_bytes: int
    peak_bytes_per_second: int


@opaque
def devices() -> list[GPU]:
    """Return the GPUs that the driver sees: none if there is no driver. No context is created."""
    facts = ("multiprocessors", "memory_bytes", "l2_bytes", "peak_bytes_per_second")
    return [
        GPU(index, gpu["name"], divmod(gpu["arch"], 10), **{fact: gpu[fact] for fact in facts})
        for index, gpu in enumerate(_library.ask("system")["gpus"])
    ]


@opaque
def is_available() -> bool:
    """Return whether GPU 0 is usable: there is a driver, and an NVRTC that suits both."""
    try:
        open_gpu(0)
    except NoDeviceError:
        return False
    return True


@opaque
def set_default_device(device: Any) -> None:
    """Set where host arrays are computed: "cpu", "cuda", "cuda:1" or "sim". None restores the automatic choice.

    It overrides GOKERN_DEVICE. A GPU that is missing raises NoDeviceError.
    """
    global _chosen
    _chosen = None if device is None else resolve(parse(device))


@opaque
def default_device() -> str:
    """Return where host arrays are computed when a call names no device."""
    return device_name(resolve(None))


def parse(device: Any, name: str = "device") -> int:
    """Return the number of a device given as a string or a torch.device."""
    if not isinstance(device, str) and type(device).__module__ != "torch":
        raise TypeError(f"{name} is of type {type(device).__name__}, but must be {_NAMES}")
    if str(device) in _SIMULATED:
        return _SIMULATED[device]
    if str(device).startswith("sim:"):
        raise ValueError(f"{name} is {device!r}, but the simulator's devices are {', '.join(_SIMULATED)}")
    match = re.fullmatch(r"cpu|cuda(?::([0-9]{1,4}))?", str(device))
    if not match:
        raise ValueError(f"{name} is {device!r}, but must be {_NAMES}")
    return CPU if match[0] == "cpu" else ANY_GPU if match[1] is None else int(match[1])


def names(wanted: int, gpu: int) -> bool:
    """Return whether a device that was asked for is a given GPU."""
    return wanted == gpu or (wanted == ANY_GPU and not is_simulated(gpu))


def setting() -> int | None:
    """Return the default device that the user has set, if any."""
    if _chosen is None and (text := os.environ.get("GOKERN_DEVICE")):
        return parse(text, "GOKERN_DEVICE")
    return _chosen


def resolve(device: int | None) -> int:
    """Return the device for host arrays, ready for use. None means the default."""
    if device is None and (device := setting()) is None:
        return _find_default()
    if device != CPU:
        device = max(device, 0)
        open_gpu(device)
    return device


def _find_default() -> int:
    global _found
    if _found is None:
        try:
            open_gpu(0)
            _found = 0
        except NoDeviceError as error:
            _found = CPU
            if not _library.ask("system")["absent"]:
                warnings.warn(f"gokern is using the CPU: {error}", RuntimeWarning, stacklevel=2)
    return _found


def open_gpu(device: int) -> dict[str, Any]:
    """Make a GPU ready for calls and return its NVRTC's path and version, or raise NoDeviceError."""
    if device not in _opened:
        # The search for NVRTC takes a while, so it is left out when there is nothing to compile for.
        candidates = nvrtc_candidates() if is_simulated(device) or _library.ask("system")["gpus"] else []
        _ahead.switch(wanted=False)
        nvrtc = _library.ask("open", device, *compiler_settings(candidates))
        if _library.ask("wants_cublas", device):
            _library.ask("offer_cublas", device, _library.joined(cublas_candidates()))
        _opened[device] = nvrtc
    return _opened[device]


def refuse_library(device: int, library: str) -> None:
    """Raise NoDeviceError if the device is simulated."""
    if is_simulated(device):
        raise NoDeviceError(
            f"{library} does not run on the simulator, since it comes as machine code; use a GPU or the CPU"
        )


def open_cublas(device: int, stream: int) -> None:
    """Give an open GPU its cuBLAS, for a call on the stream, or raise NoDeviceError. A capture refuses that."""
    refuse_library(device, "cuBLAS")
    if device not in _with_cublas:
        _library.ask("open_cublas", device, _library.joined(cublas_candidates()), stream)
        _with_cublas.add(device)


def open_cufft() -> dict[str, str]:
    """Open cuFFT and return its path and version, or raise NoDeviceError."""
    if not _cufft:
        _cufft.update(_library.ask("open_cufft", _library.joined(cufft_candidates())))
    return _cufft


def choose_gpu(device: Any, caller: str) -> int:
    """Return a GPU, ready for use: the one named, else the default device if that is a GPU, else GPU 0."""
    wanted = None if device is None else parse(device, f"{caller}: device")
    if wanted == CPU:
        raise ValueError(f'{caller}: device is "cpu", but must be a GPU or "sim"')
    try:
        return resolve(max((setting() if wanted is None else wanted) or 0, 0))
    except NoDeviceError as error:
        raise NoDeviceError(f"{caller}: {error}") from None


def for_kernels(device: Any, caller: str) -> int:
    """Return a GPU as `choose_gpu` does, or the simulator if none is named and none is usable."""
    if device is None and setting() in (None, CPU) and not has_gpu():
        device = "sim"
    return choose_gpu(device, caller)


def has_gpu() -> bool:
    """Return `is_available`, as it was when first asked."""
    return _find_default() != CPU


def is_pinned(address: int, gpu: int) -> bool:
    """Return whether a GPU copies host memory without the host's help. The simulator has ended its copies on return."""
    return not is_simulated(gpu) and gpu_of_address(address) != CPU


def gpu_of_address(address: int) -> int:
    """Return the GPU for which memory was allocated, pinned and managed memory too, or CPU for pageable memory."""
    return int(_library.ask("owner", address))


def gpu_of_stream(handle: int) -> int:
    """Return a stream's GPU. A default stream's is that of the thread's context, or CPU if it has none."""
    return int(_library.ask("stream_gpu", handle))


def compiler_settings(candidates: list[str]) -> tuple[str, str, int]:
    """Return Go's device.Settings."""
    return cache_folder(), _library.joined(candidates), int(_profiling.wants_source_lines())


def nvrtc_candidates() -> list[str]:
    return _candidates("nvrtc")


def cublas_candidates() -> list[str]:
    return _candidates("cublas")


def cufft_candidates() -> list[str]:
    return _candidates("cufft")


def _candidates(library: str) -> list[str]:
    """Return the copies of an NVIDIA library, best first. One may be too new for the driver, so there are more."""
    paths = []
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        paths.append(load_nvidia_dynamic_lib(library).abs_path)
    except (ImportError, OSError, RuntimeError):
        pass
    for folder in sys.path:
        pattern = os.path.join(glob.escape(folder), "nvidia", "cu*", "lib", f"lib{library}.so.??")
        paths += sorted(glob.glob(pattern), key=os.path.basename, reverse=True)
    return list(dict.fromkeys(os.path.realpath(path) for path in paths if path))


def cache_folder() -> str:
    """Return the folder of compiled kernels."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.abspath(os.environ.get("GOKERN_CACHE_DIR") or os.path.join(caches, "gokern"))


def _forget() -> None:
    global _found
    _found = None
    _opened.clear()
    _with_cublas.clear()
    _cufft.clear()


os.register_at_fork(after_in_child=_forget)
