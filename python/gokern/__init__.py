"""CUDA kernels driven from Go, for NumPy, PyTorch, CuPy and JAX arrays.

Importing the package loads neither Go, CUDA nor any framework but NumPy; the first call does.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from ._arrays._array import Array
from ._arrays._memory import asarray, asnumpy, copy, empty
from ._call._plans import Launch, Plan, Variant, variant
from ._decoder._decoder import Decoder
from ._ops._explain import explain, variants
from ._ops.quantized import QuantizedWeight
from ._runtime._caches import clear_caches
from ._runtime._devices import GPU, default_device, devices, is_available, set_default_device
from ._runtime._errors import CompileError, CudaError, KernelFault, NoDeviceError, OutOfMemoryError
from ._runtime._streams import Event, Stream, synchronize
from ._user._autotune import autotune
from ._user._expression import Elementwise, elementwise
from ._user._findings import Findings
from ._user._kernel import Kernel
from ._user._tensor_map import tensor_map

# isort: split
# generated: operations
from ._ops.attention import attention, attention_varlen, paged_attention
from ._ops.blur import blur1d
from ._ops.conv import conv1d, conv2d
from ._ops.elementwise import add, astype, bias_gelu, gelu, gelu_mul, mul, rotary, saxpy, silu_mul
from ._ops.experts import grouped_linear, moe
from ._ops.fft import fft, fft2, ifft, ifft2, irfft, rfft
from ._ops.fp8 import gate_fp8, quantize_fp8, rms_norm_fp8, scaled_gated_linear, scaled_linear, scaled_multi_linear
from ._ops.gray import rgb_to_gray
from ._ops.indexing import embedding, write_cache
from ._ops.loss import cross_entropy, linear_cross_entropy
from ._ops.matmul import linear, matmul
from ._ops.projections import gated_linear, multi_linear
from ._ops.quantized import dequantize, quantize, quantized_linear
from ._ops.reduce import amax, amin, argmax, dot, sum
from ._ops.rows import add_layer_norm, add_rms_norm, layer_norm, log_softmax, rms_norm, softmax
from ._ops.scan import cumsum
from ._ops.sorting import sample, sort, topk

# end

if TYPE_CHECKING:
    from . import bench
    from . import torch as torch  # not in __all__, where it would import PyTorch and take its name

__version__ = "0.1.0"

# generated: __all__
__all__ = [
    "GPU",
    "Array",
    "CompileError",
    "CudaError",
    "Decoder",
    "Elementwise",
    "Event",
    "Findings",
    "Kernel",
    "KernelFault",
    "Launch",
    "NoDeviceError",
    "OutOfMemoryError",
    "Plan",
    "QuantizedWeight",
    "Stream",
    "Variant",
    "add",
    "add_layer_norm",
    "add_rms_norm",
    "amax",
    "amin",
    "argmax",
    "asarray",
    "asnumpy",
    "astype",
    "attention",
    "attention_varlen",
    "autotune",
    "bench",
    "bias_gelu",
    "blur1d",
    "clear_caches",
    "conv1d",
    "conv2d",
    "copy",
    "cross_entropy",
    "cumsum",
    "default_device",
    "dequantize",
    "devices",
    "dot",
    "elementwise",
    "embedding",
    "empty",
    "explain",
    "fft",
    "fft2",
    "gate_fp8",
    "gated_linear",
    "gelu",
    "gelu_mul",
    "grouped_linear",
    "ifft",
    "ifft2",
    "irfft",
    "is_available",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "matmul",
    "moe",
    "mul",
    "multi_linear",
    "paged_attention",
    "quantize",
    "quantize_fp8",
    "quantized_linear",
    "rfft",
    "rgb_to_gray",
    "rms_norm",
    "rms_norm_fp8",
    "rotary",
    "sample",
    "saxpy",
    "scaled_gated_linear",
    "scaled_linear",
    "scaled_multi_linear",
    "set_default_device",
    "silu_mul",
    "softmax",
    "sort",
    "sum",
    "synchronize",
    "tensor_map",
    "topk",
    "variant",
    "variants",
    "write_cache",
]
# end


def _name_for_pickles() -> None:
    """A pickle names a function or a class by its module. New ones name this, which also stands for those of 0.1."""
    for public in globals().keys() & set(__all__):
        globals()[public].__module__ = __name__
    operations = "activations algorithms attention conv fft matmul quantized rotary rows streaming"
    for module in f"{operations} devices expression memory plans streams".split():
        sys.modules[f"{__name__}._{module}"] = sys.modules[__name__]


_name_for_pickles()


def __getattr__(name: str) -> Any:
    if name in ("bench", "torch"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def load_ipython_extension(shell: Any) -> None:
    """Add `%%cuda` and `%gpu_time`. IPython calls this for `%load_ext gokern`."""
    from ._user._magics import register

    register(shell, lambda: __getattr__("bench"))
