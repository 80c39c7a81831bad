"""Reading a launch's arguments, and finding where it runs."""

import numbers
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import _views
from .._arrays._array import Array
from .._arrays._execute import placed
from .._arrays._frameworks import describe
from .._runtime import _devices, _library, _streams
from .._runtime._operand import CPU, SIMULATOR, Operand, device_name, is_simulated
from ._faults import Triple
from ._tensor_map import TensorMap

# What pybind/launch.c reads without Python, by the numbers that it uses.
_OTHER, _CUPY_ARRAY, _OWN_ARRAY, _INTEGER, _REAL, _NUMPY_INT32, _NUMPY_FLOAT32 = range(7)
KINDS: dict[type, int] = {Array: _OWN_ARRAY, bool: _INTEGER, np.int32: _NUMPY_INT32, np.float32: _NUMPY_FLOAT32}
KINDS |= dict.fromkeys((int, float, type(None)), _OTHER)  # listed so that C need not look for them each time
KINDS |= dict.fromkeys((np.int8, np.int16, np.int64, np.uint8, np.uint16, np.uint32, np.uint64), _INTEGER)
KINDS |= dict.fromkeys((np.float16, np.float64), _REAL)
CODES: dict[Any, int] = {}
CUPY_STREAM: list[Any] = []


class Launch(NamedTuple):
    """A launch's arguments, as Go takes them."""

    grid: Triple
    block: Triple
    shared: int
    values: tuple[Any, ...]
    arrays: dict[int, Operand]  # among those, by place
    maps: dict[int, TensorMap]  # whose memory is among the arrays
    cluster: Triple | None


def three(sizes: Any, what: str) -> Triple:
    given = _views.integers(sizes, what)
    if not 1 <= len(given) <= 3 or any(abs(size) >= 2**63 for size in given):
        raise ValueError(f"{what} is {sizes!r}, but must be one to three sizes that a GPU can have")
    x, y, z, *_ = (*given, 1, 1)
    return x, y, z


def shared_bytes(shared_mem: Any, name: str) -> int:
    if not isinstance(shared_mem, numbers.Integral):
        raise TypeError(f"{name}: shared_mem is {shared_mem!r}, but must be a number of bytes")
    return three(shared_mem, f"{name}: shared_mem")[0]


def _value(arg: Any, kernel: str, name: str) -> Any:
    """Return an argument as Go takes it."""
    if arg is None or isinstance(arg, bytes):
        return arg
    if isinstance(arg, np.generic):
        if arg.dtype.names or arg.dtype.kind == "c":
            return arg.tobytes()
        arg = float(arg) if isinstance(arg, np.floating) else arg.item()
    if isinstance(arg, numbers.Integral):
        if not -(2**63) <= int(arg) < 2**64:
            raise ValueError(f"{kernel}: {name} is an integer of {int(arg).bit_length()} bits, but must fit 64")
        return int(arg) if int(arg) < 2**63 else int(arg).to_bytes(8, sys.byteorder)
    if isinstance(arg, numbers.Real):
        return float(arg)
    if isinstance(arg, TensorMap):
        return arg._memory(kernel, name)
    operand = describe(arg, kernel, name)
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    if torch is not None and type(arg) is torch.Tensor:
        KINDS[torch.Tensor] = _OTHER
    if cupy is not None and type(arg) is cupy.ndarray and not operand.swapped:
        CUPY_STREAM[:] = [cupy.cuda.get_current_stream]
        KINDS[cupy.ndarray], CODES[arg.dtype] = _CUPY_ARRAY, operand.dtype
    return operand


def read(name: str, grid: Any, block: Any, args: Sequence[Any], shared_mem: Any, cluster: Any = None) -> Launch:
    if not isinstance(args, tuple | list):
        raise TypeError(f"{name}: args is of type {type(args).__name__}, but must be a tuple")
    sizes = three(grid, f"{name}: grid"), three(block, f"{name}: block"), shared_bytes(shared_mem, name)
    values = tuple(_value(arg, name, f"args[{i}]") for i, arg in enumerate(args))
    arrays = {i: value for i, value in enumerate(values) if isinstance(value, Operand)}
    maps = {i: args[i] for i in arrays if isinstance(args[i], TensorMap)}
    return Launch(*sizes, values, arrays, maps, None if cluster is None else three(cluster, f"{name}: cluster"))


def submit(name: str, launch: Launch, number: int, stream: int, copies: dict[int, Operand], *request: str) -> Any:
    """Hand a launch of a loaded kernel to Go. `copies` stand for the arrays in their places."""
    if launch.cluster is not None:
        try:
            number = _library.ask("kernel_clustered", number, *launch.cluster)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        if any(blocks % size for blocks, size in zip(launch.grid, launch.cluster, strict=True)):
            raise ValueError(f"{name}: grid is {launch.grid}, but must be whole clusters of {launch.cluster}")
    values = [copies.get(i, value) for i, value in enumerate(launch.values)]
    elsewhere = {(values[i].device, values[i].stream) for i in launch.maps if values[i].stream != stream}
    for i, described in launch.maps.items():
        values[i] = described._encoded(values[i].address, values[i].device, f"{name}: args[{i}]")
    for gpu, other in elsewhere:  # as Go does for the arrays that it sees
        _library.ask("order", gpu, stream, other)
    try:
        return _library.core().launch_operands(
            name, number, stream, launch.grid, launch.block, tuple(values), launch.shared, *request
        )
    finally:
        for gpu, other in elsewhere:
            _library.ask("order", gpu, other, stream)


def common_gpu(arrays: dict[int, Operand], device: Any, kernel: str) -> int:
    """Return where a launch runs: with those of its arrays that are on a GPU, or else on the device named."""
    known = dict(placed([(i, array) for i, array in arrays.items() if array.device != CPU]))
    if (first := next(iter(known), None)) is None:
        return _devices.for_kernels(device, kernel)
    gpu = known[first].device
    for i, array in known.items():
        if array.device != gpu:
            raise ValueError(
                f"{kernel}: args[{first}] is on {device_name(gpu)} and args[{i}] is on "
                f"{device_name(array.device)}, but all arrays must be on one GPU"
            )
    if device is not None and not _devices.names(_devices.parse(device, f"{kernel}: device"), gpu):
        raise ValueError(f"{kernel}: device is {str(device)!r}, but args[{first}] is on {device_name(gpu)}")
    return gpu


def on_stream(stream: Any, arrays: dict[int, Operand], gpu: int, device: Any, kernel: str) -> tuple[int, int]:
    """Return the GPU and the handle of a launch that names its stream, and would otherwise run on `gpu`."""
    handle = _streams.handle_of(stream, kernel)
    owner = _streams.gpu_of(stream, handle, gpu)
    if owner != gpu and (device is not None or any(array.device != CPU for array in arrays.values())):
        raise ValueError(f"{kernel}: stream is on {device_name(owner)}, but the launch is on {device_name(gpu)}")
    return owner, handle


def simulator(arrays: dict[int, Operand], device: Any, kernel: str) -> int:
    """Return where a check runs: on the device named, or else the first simulated one of its arrays and the default."""
    if device is None:
        candidates = (*(array.device for array in arrays.values()), _devices.setting() or CPU, SIMULATOR)
        device = device_name(next(filter(is_simulated, candidates)))
    if not is_simulated(_devices.parse(device, f"{kernel}: device")):
        raise ValueError(f'{kernel}: device is {str(device)!r}, but a check runs on "sim", or one such as "sim:sm_80"')
    return _devices.choose_gpu(device, kernel)
