"""Users' kernels on a GPU. A tuple of arguments is read in C and a list in Python, so tests launch with both."""

import concurrent.futures
import functools

import numpy as np
import pytest
import torch

import gokern as gk
from support.backends import CUPY, INTERFACE, JAX, TORCH, Backend
from support.harness import assert_matches, each

pytestmark = pytest.mark.gpu("torch")

SOURCE = """
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <stdint.h>
#define I (blockIdx.x * blockDim.x + threadIdx.x)

extern "C" __global__ void saxpy(int n, float a, const float *x, float *y) {
  if (I < n) y[I] = a * x[I] + y[I];
}
__global__ void gray(const uchar3 *rgb, unsigned char *out, int width, int height) {
  int column = I, row = blockIdx.y * blockDim.y + threadIdx.y;
  if (column >= width || row >= height) return;
  uchar3 p = rgb[row * width + column];
  out[row * width + column] = (21 * p.x + 72 * p.y + 7 * p.z) / 100;
}
__global__ void reverse(const float *x, float *y, int n) {
  extern __shared__ float tile[];
  for (int i = threadIdx.x; i < n; i += blockDim.x) tile[i] = x[i];
  __syncthreads();
  for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] = tile[n - 1 - i];
}
__global__ void histogram(const uint8_t *x, uint32_t *bins, size_t n) {
  if (I < n) atomicAdd(&bins[x[I]], 1u);
}
template <class T> __global__ void scale(T *x, T a) { x[I] = x[I] * a; }
struct Line { char shift; double slope; };
__global__ void line(bool on, Line l, double *x, const int *absent) {
  if (on && !absent) x[I] = l.slope * x[I] + l.shift;
}
__global__ void __launch_bounds__(128) nothing() {}
"""

GROUPS = """
#include <cooperative_groups.h>
namespace cg = cooperative_groups;

__global__ void blur(const float *x, float *y) {
  __shared__ float tile[130];
  int i = blockIdx.x * 128 + threadIdx.x;
  tile[threadIdx.x] = x[i];
  if (threadIdx.x < 2) tile[128 + threadIdx.x] = x[i + 128];
  cg::sync(cg::this_thread_block());
  y[i] = tile[threadIdx.x] + tile[threadIdx.x + 1] + tile[threadIdx.x + 2];
}
__global__ void flip(float *x) {
  cg::grid_group grid = cg::this_grid();
  float mine = x[grid.thread_rank()];
  grid.sync();
  x[grid.size() - 1 - grid.thread_rank()] = mine;
}
"""

PATHS = (tuple, list)
RAMP = np.arange(1000, dtype="float32")


class Own(Backend):
    def put(self, value):
        return gk.asarray(value)

    def to_numpy(self, array):
        return gk.asnumpy(array)


OWN = Own("own", "cuda:0")


@functools.cache
def kernel(name, source=SOURCE):
    return gk.Kernel(source, name)


def cuda(values):
    return torch.tensor(values, device="cuda")


def assert_holds(tensor, values):
    assert_matches(tensor.cpu().numpy(), values)


@each(
    "source, target",
    [
        (TORCH, TORCH),
        (CUPY, CUPY),
        (OWN, OWN),
        (JAX, TORCH),
        (TORCH, CUPY),
        (CUPY, OWN),
        (OWN, TORCH),
        (INTERFACE, OWN),
    ],
)
def test_saxpy_on_every_kind_of_array(source, target):
    x, y = source.put(RAMP), target.put(RAMP)
    for path in list, tuple, tuple:
        kernel("saxpy")(4, 256, path((1000, 5.0, x, y)))
    assert_matches(target.to_numpy(y), 16 * RAMP)


@pytest.mark.gpu("jax")
def test_jax_is_never_written():
    x = JAX.put(RAMP)
    with pytest.raises(ValueError, match=r"args\[3\].*not const"):
        kernel("saxpy")(4, 256, (1000, 5.0, x, x))
    assert_matches(np.asarray(x), RAMP)


@pytest.mark.sanitize
def test_gray_on_a_grid_of_two_dimensions():
    rgb = np.random.default_rng(0).integers(0, 256, (37, 53, 3), "uint8")
    for path in PATHS:
        out = cuda(np.zeros((37, 53), "uint8"))
        kernel("gray")((4, 3), (16, 16), path((cuda(rgb), out, 53, 37)))
        assert_holds(out, (rgb @ [21, 72, 7] // 100).astype("uint8"))


def reverse(count, path=tuple):
    values = np.arange(count, dtype="float32") + 1
    y = cuda(0 * values)
    kernel("reverse")(1, 256, path((cuda(values), y, count)), shared_mem=4 * count)
    assert_holds(y, values[::-1].copy())


@pytest.mark.parametrize("kib", [pytest.param(64, marks=pytest.mark.sanitize), 200])
def test_dynamic_shared_memory(kib):
    if kib << 10 > torch.cuda.get_device_properties(0).shared_memory_per_block_optin:
        pytest.skip("this GPU has less shared memory")
    for path in PATHS:
        reverse(kib << 8, path)


def test_two_threads_with_little_and_much_shared_memory():
    reverse(1)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert len(list(pool.map(reverse, [1, 64 << 8] * 50))) == 100


@pytest.mark.sanitize
def test_a_histogram_of_unsigned_counts():
    values = np.random.default_rng(0).integers(0, 256, 5000, "uint8")
    bins = gk.asarray(np.zeros(256, "uint32"))
    for path in PATHS:
        kernel("histogram")(20, 256, path((cuda(values), bins, 5000)))
    assert gk.asnumpy(bins).tolist() == (2 * np.bincount(values, minlength=256)).tolist()


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32"])
def test_a_template(dtype):
    values = np.arange(64, dtype=dtype)
    x = cuda(values)
    kernel("scale")(1, 64, [x, 3])
    kernel("scale")[dtype](1, 64, (x, 2))
    assert_holds(x, 6 * values)


def test_a_struct_aligned_beyond_16_bytes():
    source = "struct alignas(64) S { float v[16]; }; __global__ void k(float *out, S s) { *out = s.v[0] + s.v[15]; }"
    out = torch.zeros(1, device="cuda")
    gk.Kernel(source)(1, 1, (out, np.arange(1, 17, dtype=np.float32).tobytes()))
    assert out.item() == 17


def test_a_struct_by_value():
    record, x = np.array((3, 0.5), np.dtype([("shift", "i1"), ("slope", "f8")], align=True))[()], cuda(np.full(8, 2.0))
    kernel("line")(1, 8, (True, record, x, None))
    kernel("line")(1, 8, (True, record.tobytes(), x, None))
    assert x.tolist() == [5] * 8


def test_blur_with_cooperative_groups():
    for path in PATHS:
        y = cuda(np.zeros(512, "float32"))
        kernel("blur", GROUPS)(4, 128, path((cuda(RAMP), y)))
        assert_holds(y, 3 * RAMP[1:513])


def test_a_grid_wide_barrier():
    x = cuda(RAMP)
    with pytest.raises(ValueError, match="too large"):
        kernel("flip", GROUPS)(1 << 20, 100, (x,))
    for path in tuple, list, tuple:
        kernel("flip", GROUPS)(10, 100, path([x]))
    assert_holds(x, RAMP[::-1].copy())


@each("backend", [TORCH, CUPY])
def test_a_graph_captures_the_current_stream(backend):
    """Only what is queued on the capturing stream becomes part of the graph, instead of running."""
    saxpy, x, y = kernel("saxpy"), backend.put(RAMP), backend.put(0 * RAMP)
    saxpy(4, 256, (1000, 0.0, x, y))
    torch.cuda.synchronize()
    ours, graph = gk.Stream(), torch.cuda.CUDAGraph()
    side = torch.cuda.ExternalStream(ours.handle)
    current = CUPY.cupy.cuda.ExternalStream(ours.handle) if backend is CUPY else torch.cuda.stream(side)
    with torch.cuda.graph(graph, stream=side, capture_error_mode="relaxed"), current:
        for path in PATHS:
            saxpy(4, 256, path((1000, 1.0, x, y)))
    for _ in range(3):
        graph.replay()
    torch.cuda.synchronize()
    assert_matches(backend.to_numpy(y), 6 * RAMP)


def test_our_arrays_use_the_entered_stream():
    saxpy, stream, y, ones = kernel("saxpy"), gk.Stream(), cuda(0 * RAMP), cuda(0 * RAMP + 1)
    torch.cuda.synchronize()
    with stream:
        x, ours = gk.asarray(RAMP), gk.asarray(y)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
            torch.cuda._sleep(20_000_000)
            y.copy_(ones)  # would undo a launch that had not waited
        for path in PATHS:
            saxpy(4, 256, path((1000, 1.0, x, ours)))
    torch.cuda.synchronize()
    assert_holds(y, 2 * RAMP + 1)


def test_a_named_stream_is_ordered_with_the_tensors_own():
    saxpy, x, y = kernel("saxpy"), cuda(RAMP), cuda(RAMP)
    for stream in gk.Stream(), torch.cuda.Stream():
        torch.cuda._sleep(20_000_000)
        y.fill_(1)  # would undo a launch that had not waited
        saxpy(4, 256, (1000, 1.0, x, y), stream=stream)
        assert_holds(y.clone(), RAMP + 1)


def test_only_a_tensor_that_may_be_written_gets_a_new_version():
    x, y = cuda(RAMP), cuda(RAMP)
    for path in PATHS:
        before = x._version, y._version
        kernel("saxpy")(4, 256, path((1000, 1.0, x, y)))
        assert x._version == before[0]
        assert y._version > before[1]


@each("backend", [TORCH, CUPY, OWN])
def test_the_process_lives_on_after_refusals(backend):
    saxpy, x, y = kernel("saxpy"), backend.put(RAMP), backend.put(RAMP)
    for path in list, tuple:
        for error, words, block, args, shared in (
            (TypeError, "3 arguments", 256, (1000, x, y), 0),
            (TypeError, "int32", 256, (1000, 5.0, backend.put(np.int32([1])), y), 0),
            (ValueError, "not contiguous", 256, (1000, 5.0, x.reshape(10, 100).T, y), 0),
            (ValueError, "not contiguous", 256, (1000, 5.0, RAMP[::2], y), 0),
            (ValueError, "block", 2048, (1000, 5.0, x, y), 0),
            (ValueError, "shared_mem", 256, (1000, 5.0, x, y), 1 << 20),
        ):
            with pytest.raises(error, match=words):
                saxpy(4, block, path(args), shared)
        saxpy(4, 256, path((1000, 1.0, x, y)))
    assert_matches(backend.to_numpy(y), 3 * RAMP)


@each("backend", [TORCH, CUPY, OWN])
def test_host_arrays_are_copied_there_and_back(backend):
    saxpy, y, tensor = kernel("saxpy"), np.array(RAMP), torch.zeros(1000)
    saxpy(4, 256, (1000, 2.0, backend.put(RAMP), y))
    saxpy(4, 256, (1000, 1.0, y, tensor), device="cuda")
    saxpy(4, 256, (1000, 1.0, tensor, there := backend.put(RAMP)))
    for got, times in (y, 3), (tensor.numpy(), 3), (backend.to_numpy(there), 4):
        assert_matches(got, times * RAMP)
    assert tensor._version > 0


def test_registers_occupancy_and_bounds():
    nothing = kernel("nothing")
    nothing(1, 128, ())
    gk.synchronize()
    assert 0 < nothing.registers <= 32
    assert 0 < nothing.occupancy(128, 40 << 10) < nothing.occupancy(128) == 1
    with pytest.raises(ValueError, match="at most 128"):
        nothing(1, 129, ())
    (launch,) = gk.explain("add", cuda(RAMP), 1.0).launches
    assert 0 < launch.registers < 256
    assert 0 < launch.occupancy <= 1
