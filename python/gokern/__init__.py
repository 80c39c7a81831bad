"""CUDA kernels driven from Go, for NumPy, PyTorch, CuPy and JAX arrays.

Importing the package loads neither Go, CUDA nor any framework but NumPy; the first call does.
"""

from ._array import Array
from ._devices import GPU, default_device, devices, is_available, set_default_device
from ._errors import CompileError, CudaError, NoDeviceError, OutOfMemoryError
from ._memory import asnumpy
from ._plans import Launch, Plan, Variant, explain, variant, variants
from ._streaming import add, astype, blur1d, mul, rgb_to_gray, saxpy

__version__ = "0.1.0"

__all__ = [
    "GPU",
    "Array",
    "CompileError",
    "CudaError",
    "Launch",
    "NoDeviceError",
    "OutOfMemoryError",
    "Plan",
    "Variant",
    "add",
    "asnumpy",
    "astype",
    "blur1d",
    "default_device",
    "devices",
    "explain",
    "is_available",
    "mul",
    "rgb_to_gray",
    "saxpy",
    "set_default_device",
    "variant",
    "variants",
]
