"""What a test does to the driver behind gokern's back."""

import contextlib
import ctypes
import gc
import json
import threading
import time
import types
from ctypes import byref, c_long, c_size_t, c_void_p

import numpy as np

# As in state.h. Functions, which go with their modules, and graphs come last and are left out.
_KINDS = ("device", "pinned", "pools", "streams", "events", "modules")


def eventually(condition):
    """Return whether a condition comes true soon: gokern lets go of arrays on a thread of its own."""
    deadline = time.monotonic() + 10
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
        gc.collect(1)
    return True


class DeviceArray:
    """float32 GPU memory of no framework, which is never freed."""

    def __init__(self, address, shape, strides=None, stream=None):
        self.address, self.shape, self.strides, self.stream = address, shape, strides, stream

    def view(self, shape, strides=None):
        return DeviceArray(self.address, shape, strides, self.stream)

    @property
    def __cuda_array_interface__(self):
        layout = {"shape": self.shape, "strides": self.strides, "typestr": "<f4"}
        return {"version": 3, "data": (self.address, False), "stream": self.stream, **layout}


class Driver:
    """Whichever libcuda.so.1 the process finds, loaded at first use."""

    real = True

    def _call(self, name, *args):
        status = getattr(ctypes.CDLL("libcuda.so.1"), name)(*args)
        assert status == 0, f"{name} returned {status}"

    @contextlib.contextmanager
    def _current(self, context):
        self._call("cuCtxPushCurrent_v2", context)
        yield
        self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def context(self, gpu):
        context = c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", byref(context), gpu)
        return self._current(context)

    def _green(self, sms, gpu):
        """Return a green context of exactly so many SMs, however they lie on the GPU."""
        whole, part = (ctypes.create_string_buffer(144) for _ in range(2))
        description, green = c_void_p(), c_void_p()
        with self.context(gpu):
            self._call("cuDeviceGetDevResource", gpu, whole, 1)
            self._call("cuDevSmResourceSplitByCount", part, byref(ctypes.c_uint(1)), whole, None, int(sms < 8), sms)
            self._call("cuDevResourceGenerateDesc", byref(description), part, 1)
            self._call("cuGreenCtxCreate", byref(green), description, gpu, 1)
        return green

    def green(self, sms, gpu=0):
        """Make a green context current for a block."""
        context = c_void_p()
        self._call("cuCtxFromGreenCtx", byref(context), self._green(sms, gpu))
        return self._current(context)

    def green_stream(self, sms):
        stream = c_void_p()
        self._call("cuGreenCtxStreamCreate", byref(stream), self._green(sms, 0), 1, 0)
        return stream.value

    def own_context(self):
        """Make a context of the program's own current for a block, as PyCUDA does."""
        context = c_void_p()
        self._call("cuInit", 0)
        self._call("cuCtxCreate_v2", byref(context), 0, 0)
        self._call("cuCtxPopCurrent_v2", byref(context))
        return self._current(context)

    def stream(self, gpu=0, *, blocking=False):
        """Return a new stream. A blocking one synchronises with the default stream."""
        stream = c_void_p()
        with self.context(gpu):
            self._call("cuStreamCreate", byref(stream), int(not blocking))
        return stream.value

    def array(self, values, gpu=0, stream=None):
        host, address = np.ascontiguousarray(values, np.float32), c_void_p()
        with self.context(gpu):
            self._call("cuMemAlloc_v2", byref(address), c_size_t(host.nbytes))
            self._call("cuMemcpyAsync", address, c_void_p(host.ctypes.data), c_size_t(host.nbytes), None)
            self._call("cuStreamSynchronize", None)
        return DeviceArray(address.value, host.shape, stream=stream)

    def pool_of(self, address):
        pool, attribute = c_void_p(), 17  # CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE
        with self.context(0):
            self._call("cuPointerGetAttribute", byref(pool), attribute, c_void_p(address))
        return pool

    def pool_bytes(self, pool):
        """Return the bytes that a pool has taken from the system."""
        size, attribute = c_size_t(), 5  # CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        with self.context(0):
            self._call("cuMemPoolGetAttribute", pool, attribute, byref(size))
        return size.value


class Calls(list):
    """Driver calls, each with the fields that calls.c notes."""

    def named(self, *names):
        return Calls(call for call in self if call.name in names)

    def having(self, field):
        return Calls(call for call in self if hasattr(call, field))

    @property
    def launches(self):
        return self.named("cuLaunchKernelEx")

    @property
    def products(self):
        """The calls of cuBLAS."""
        return self.named("multiply")

    @property
    def transforms(self):
        """The transforms of cuFFT."""
        return self.named("transform")

    @property
    def on_this_thread(self):
        return Calls(call for call in self if call.thread == threading.get_native_id())


class Standin(Driver):
    """The stand-in driver, and the stand-in NVRTC, cuBLAS and cuFFT, which gokern is made to find instead of others."""

    real = False

    def __init__(self, folder):
        from gokern._runtime import _devices

        self.nvrtc_path = f"{folder}/libnvrtc.so"
        self._cuda, self._nvrtc = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(self.nvrtc_path)
        self._cuda.standin_log.restype = c_long
        self.real_nvrtc_candidates = _devices.nvrtc_candidates
        self.nvrtc_candidates = [self.nvrtc_path]
        _devices.nvrtc_candidates = lambda: self.nvrtc_candidates
        self.real_cublas_candidates = _devices.cublas_candidates
        self.cublas_candidates = [f"{folder}/libcublas.so"]
        self._cublas = ctypes.CDLL(self.cublas_candidates[0])
        _devices.cublas_candidates = lambda: self.cublas_candidates
        self.real_cufft_candidates = _devices.cufft_candidates
        self.cufft_candidates = [f"{folder}/libcufft.so"]
        self._cufft = ctypes.CDLL(self.cufft_candidates[0])
        _devices.cufft_candidates = lambda: self.cufft_candidates

    def _green(self, sms, gpu):
        self._cuda.standin_context.restype = c_void_p
        return c_void_p(self._cuda.standin_context(gpu, sms))

    def own_context(self):
        return self._current(self._green(0, 0))

    def _setting(self, name):
        name = f"standin_{name}"
        return c_long.in_dll(
            next(each for each in (self._cuda, self._nvrtc, self._cublas, self._cufft) if hasattr(each, name)), name
        )

    def set(self, **settings):
        """Change settings of state.h, nvrtc.c, cublas.c or cufft.c. gokern reads a GPU's properties only once."""
        for name, value in settings.items():
            self._setting(name).value = value

    @property
    def compilations(self):
        return self._setting("compilations").value

    def pool_of(self, address):
        return None

    def pool_bytes(self, pool):
        """Only those that have been freed and not given back are counted, over all pools."""
        return self._setting("pool_idle").value

    @property
    def current_gpu(self):
        """The GPU whose context is current on this thread, or -1."""
        return self._cuda.standin_current()

    def live(self):
        """Return how many objects of each kind exist, and the bytes of each kind of memory."""
        found = {}
        for code, kind in enumerate(_KINDS):
            count, size = c_long(), c_long()
            self._cuda.standin_live(code, byref(count), byref(size))
            found[kind] = size.value if kind in ("device", "pinned") else count.value
        return found

    def _log(self):
        text = ctypes.create_string_buffer(self._cuda.standin_log(b"", c_long(0)))
        self._cuda.standin_log(text, c_long(len(text)))
        return text.raw

    def misuses(self):
        return [line.decode() for line in self._log().splitlines() if b'"misuse"' in line]

    @contextlib.contextmanager
    def recording(self):
        """Give a list that, after the block, holds the calls that any thread made during it."""
        calls, start = Calls(), len(self._log())
        yield calls
        calls += (types.SimpleNamespace(**json.loads(line)) for line in self._log()[start:].splitlines())

    @contextlib.contextmanager
    def failing(self, status, name="", *, skip=0, times=1):
        """Make calls of that name, or else any call of this thread, return a status once `skip` have passed."""
        self._cuda.standin_inject(name.encode(), c_long(skip), c_long(times), c_long(status))
        try:
            yield
        finally:
            self._cuda.standin_inject(b"", c_long(0), c_long(0), c_long(0))

    @contextlib.contextmanager
    def capturing(self, stream):
        self._cuda.standin_capture(c_void_p(stream), 1)
        yield
        self._cuda.standin_capture(c_void_p(stream), 0)

    @property
    def last_kernel(self):
        """The name of the kernel that was launched last."""
        return ctypes.c_char_p.in_dll(self._cuda, "standin_last_kernel").value.decode()

    def play_kernel(self, kernel):
        """Have every launch call kernel(parameter bytes)."""
        signature = ctypes.CFUNCTYPE(None, c_void_p, c_size_t)
        self._kernel = signature(lambda params, size: kernel(ctypes.string_at(params, size)))
        c_void_p.in_dll(self._cuda, "standin_kernel").value = ctypes.cast(self._kernel, c_void_p).value
