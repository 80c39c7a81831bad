"""The kinds of array, each on a device: how to put a view there, and how to read a result back."""

import contextlib

import ml_dtypes  # noqa: F401 - teaches NumPy the name bfloat16, outside pytest too
import numpy as np
import pytest
import torch

import gokern as gk
from gokern.bench._record.formula import to_numpy
from gokern.bench._record.rounding import parts
from gokern.bench._record.values import DTYPES
from support.knobs import skip_unless_present
from support.layouts import FORWARD, LAYOUTS, buffer_of, holding, offset_of, view_on

_NUMPY_DTYPES = tuple(dtype for dtype in DTYPES if dtype != "bfloat16")


class Backend:
    """NumPy arrays, and what the other kinds override."""

    dtypes = DTYPES
    layouts = tuple(LAYOUTS)
    writable = has_fp8 = True

    def __init__(self, name, device, *needs):
        self.name, self.device, self.on_gpu = name, device, device != "cpu"
        self.marks = [pytest.mark.gpu(*needs)] if self.on_gpu else []

    def __str__(self):
        return self.name

    @property
    def options(self):
        """The keywords that make a call run here."""
        return {"device": self.device}

    def require(self, variant):
        skip_unless_present(variant)

    def upload(self, buffer):
        return buffer.copy()

    def download(self, memory):
        return memory.copy()

    def view(self, memory, like):
        return view_on(memory, like)

    def made(self, result):
        """Return whether a new result is of the right kind, and in the right place."""
        return type(result) is np.ndarray

    def holds(self, expected):
        """Return whether it has the types of those results."""
        return True

    def to_numpy(self, array):
        return np.asarray(array)

    def put(self, value):
        """Return a copy of a view, laid out alike, or a sample's object such as a weight. The rest stays as it is."""
        if hasattr(value, "on"):
            return value.on(self)
        return self.view(self.upload(buffer_of(value)), value) if isinstance(value, np.ndarray) else value

    def hold(self, values):
        """Return an array of those values, between guard bands."""
        return self.put(holding(values))


class Torch(Backend):
    layouts = FORWARD
    options = property(lambda self: {})

    def upload(self, buffer):
        return torch.from_numpy(buffer).to(self.device, copy=True)

    def download(self, memory):
        return memory.to("cpu", copy=True).numpy()

    def view(self, memory, like):
        tensor = torch.empty(0, dtype=getattr(torch, like.dtype.name), device=self.device)
        strides = [stride // like.itemsize for stride in like.strides]
        return tensor.set_(memory.untyped_storage(), offset_of(like) // like.itemsize, like.shape, strides)

    def made(self, result):
        return type(result) is torch.Tensor and str(result.device) == self.device

    def to_numpy(self, array):
        return to_numpy(array)


class OnlyInterface:
    """Shows nothing of an array but `__cuda_array_interface__`."""

    def __init__(self, owner, **changes):
        self._owner = owner
        self.__cuda_array_interface__ = owner.__cuda_array_interface__ | changes


class OnlyDLPack:
    """Shows nothing of an array but DLPack."""

    def __init__(self, owner):
        self._owner = owner

    def __dlpack__(self, **options):
        return self._owner.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._owner.__dlpack_device__()


class Interface(Torch):
    """torch's memory behind the CUDA array interface, which can describe any layout."""

    dtypes = _NUMPY_DTYPES
    layouts = Backend.layouts
    has_fp8 = False

    def view(self, memory, like):
        data = (memory.data_ptr() + offset_of(like) if like.size else 0, False)
        return OnlyInterface(memory, shape=like.shape, strides=like.strides, typestr=like.dtype.str, data=data)

    def made(self, result):
        return type(result) is gk.Array and result.device == self.device

    def to_numpy(self, array):
        return gk.asnumpy(array)


class CuPy(Backend):
    """Uses copies alone, because each of CuPy's own kernels takes a while to compile."""

    dtypes = _NUMPY_DTYPES
    layouts = (*FORWARD, "reversed")
    options = Torch.options
    has_fp8 = False

    @property
    def cupy(self):
        import cupy

        return cupy

    def upload(self, buffer):
        return self.cupy.asarray(buffer)

    def download(self, memory):
        return memory.get()

    def view(self, memory, like):
        if any(stride < 0 for stride in like.strides):
            flip = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in like.strides)
            return self.view(memory, like[flip])[flip]
        strides = None if like.flags.c_contiguous else like.strides
        return self.cupy.ndarray(like.shape, like.dtype, memory.data + offset_of(like), strides)

    def made(self, result):
        return type(result) is self.cupy.ndarray

    def to_numpy(self, array):
        return array.get(order="A")


class Jax(Backend):
    dtypes = ("uint8", "int32", "float16", "bfloat16", "float32")
    layouts = ("dense",)
    writable = False

    @property
    def jax(self):
        import jax

        return jax

    @property
    def place(self):
        return self.jax.devices("gpu" if self.on_gpu else "cpu")[0]

    @property
    def options(self):
        return {} if self.on_gpu else super().options

    def view(self, memory, like):
        with self.jax.enable_x64(True) if like.dtype == np.int64 else contextlib.nullcontext():  # or indices would wrap
            return self.jax.device_put(view_on(memory, like), self.place)

    def made(self, result):
        return isinstance(result, self.jax.Array) and result.devices() == {self.place}

    def holds(self, expected):
        return not {x.dtype.name for x in parts(expected.results)} & {"int64", "float64", "complex128"}


NUMPY = Backend("numpy", "cpu")
TORCH_CPU = Torch("torch_cpu", "cpu")
JAX_CPU = Jax("jax_cpu", "cpu")
STAGED = Backend("staged", "cuda")
TORCH = Torch("torch_cuda", "cuda:0", "torch")
INTERFACE = Interface("interface", "cuda:0", "torch")
CUPY = CuPy("cupy", "cuda:0", "cupy")
JAX = Jax("jax_cuda", "cuda:0", "jax")

BACKENDS = (NUMPY, TORCH_CPU, JAX_CPU, STAGED, TORCH, INTERFACE, CUPY, JAX)
WRITABLE = tuple(backend for backend in BACKENDS if backend.writable)
PROCESSORS = (NUMPY, TORCH)  # one for each implementation, where the kind of array does not matter
