"""What a user's kernel is launched with, and what is refused, on the stand-in driver with the real NVRTC."""

import contextlib
import struct
import types

import numpy as np
import pytest

import gokern as gk
from support.standin import forked, isolated

COOPERATIVE = [2, 1]  # the launch attribute, and its value
CLUSTER = [4, 2]


def kernel_of(driver, parameters, body="", before=""):
    driver.nvrtc_candidates = driver.real_nvrtc_candidates()
    return gk.Kernel(f"{before}\n__global__ void k({parameters}) {{ {body} }}", "k")


def launched(driver, kernel, args, grid=1, block=1, shared_mem=0):
    """Launch by both paths, which must agree. Only a tuple of arguments is read in C."""
    with driver.recording() as calls:
        kernel(grid, block, tuple(args), shared_mem)
        kernel(grid, block, list(args), shared_mem)
    first, second = calls.launches
    assert vars(first) == vars(second)
    return first


def refused(driver, error, words, kernel, args, grid=1, block=1, shared_mem=0):
    with driver.recording() as calls:
        for path in tuple, list:
            with pytest.raises(error, match=f"^k: .*{words}"):
                kernel(grid, block, path(args), shared_mem)
    assert not calls.launches


def foreign(array, **changes):
    return types.SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__ | changes)


@isolated
def test_numbers_are_converted_and_packed_as_c_would(driver):
    parameters = "bool, float *, char, double, __half, float, unsigned long long, short, const int *, unsigned"
    kernel, x = kernel_of(driver, parameters, before="#include <cuda_fp16.h>"), gk.empty(4)
    for numbers in (
        (True, -128, 0.1, 0.1, 5.0, 2**63 - 1, -2, 2**32 - 1),
        (0, 127, 3, -2, 5, 2**64 - 1, True, 0),
        (np.True_, np.int64(1), np.float32(0.1), np.float64(1.5), np.float16(3), np.uint64(2**63), np.uint8(9), 1),
    ):
        a, b, c, d, e, f, g, h = numbers
        got = launched(driver, kernel, (a, x, b, c, d, e, f, g, None, h)).params
        want = struct.pack("?PbdefQhPI", a, x._address, b, c, d, e, f, g, 0, h)
        assert got == want.hex()


@isolated
def test_common_arguments_are_read_without_python(driver):
    gk.Kernel._launch_generally = None
    kernel, x = kernel_of(driver, "float *, float, int, bool, int *"), gk.empty(4)
    launch = (2, 3), 4, (x[1:], np.float32(2), np.int64(3), True, None)
    with driver.recording() as calls:
        kernel(*launch)
        kernel(*launch, 8)
        kernel(*launch, shared_mem=16)
    params = struct.pack("Pfi?P", x._address + 4, 2, 3, True, 0).hex()
    assert [(call.params, call.shared) for call in calls.launches] == [(params, 0), (params, 8), (params, 16)]


@isolated
def test_a_launch_takes_keywords_as_a_function_does(driver):
    kernel, x = kernel_of(driver, "float *"), gk.empty(4)
    with driver.recording() as calls:
        kernel(grid=2, block=4, args=(x,))
        for wrong in {"shared": 8}, {"grid": 1}, {"shared_mem": 8, "queue": 0}:
            with pytest.raises(TypeError):
                kernel(2, 4, (x,), **wrong)
    assert [call.grid for call in calls.launches] == [[2, 1, 1]]


@isolated
def test_a_subclass_can_wrap_the_launch(driver):
    class Flat(gk.Kernel):
        def __call__(self, *args):
            super().__call__(2, 32, args)

    driver.nvrtc_candidates = driver.real_nvrtc_candidates()
    with driver.recording() as calls:
        Flat("__global__ void k(float *) {}")(gk.empty(4))
    assert len(calls.launches) == 1


@isolated
def test_structs_are_aligned(driver):
    before = '#include "common/types.cuh"\nstruct S { char a; double b; };'
    kernel = kernel_of(driver, "char, S, gk::bf16, float4, float2", before=before)
    record = np.array((7, 2.5), np.dtype([("a", "i1"), ("b", "f8")], align=True))[()]
    vector = struct.pack("4f", 1, 2, 3, 4)
    got = bytes.fromhex(launched(driver, kernel, (1, record, 1.5, vector, np.complex64(5 + 6j))).params)
    assert struct.unpack("b7xb7xdH6x4f2f", got) == (1, 7, 2.5, 0x3FC0, 1, 2, 3, 4, 5, 6)
    refused(driver, TypeError, r"args\[1\] is 3 raw bytes.*16 bytes", kernel, (1, b"abc", 1.5, vector, bytes(8)))
    refused(driver, TypeError, r"args\[3\] is a float.*float32x4", kernel, (1, record, 1.5, 1.0, bytes(8)))


@isolated
def test_wrong_numbers_are_refused(driver):
    kernel, x = kernel_of(driver, "float *, int, unsigned char, bool, size_t"), gk.empty(4)
    right = [x, 1, 1, 1, 1]
    for i, wrong, error, words in (
        (0, 4096, TypeError, "an int"),
        (1, 1.0, TypeError, "a float"),
        (1, None, TypeError, "None"),
        (1, x, TypeError, "an array"),
        (1, b"1234", TypeError, "raw bytes"),
        (1, "1", TypeError, "str"),
        (1, 2**31, ValueError, "does not fit"),
        (1, np.int64(-(2**31) - 1), ValueError, "does not fit"),
        (1, 2**63, TypeError, r"2\*\*63"),
        (2, 256, ValueError, "does not fit"),
        (3, 2, ValueError, "does not fit"),
        (4, -1, ValueError, "does not fit"),
        (4, 2**64, ValueError, "65 bits"),
    ):
        refused(driver, error, rf"args\[{i}\].*{words}", kernel, [*right[:i], wrong, *right[i + 1 :]])
    for args in right[:-1], [*right, 1], []:
        refused(driver, TypeError, rf"{len(args)} arguments.*k\(float32\*, int32", kernel, args)
    with pytest.raises(TypeError, match="must be a tuple"):
        kernel(1, 1, x)
    assert launched(driver, kernel, right).kernel == "_Z1kPfihbm"


@isolated
def test_wrong_arrays_are_refused(driver):
    driver.set(gpus=2)
    kernel, x, freed = kernel_of(driver, "const float *, float4 *"), gk.empty((4, 4)), gk.empty(4)
    freed.free()
    read_only = foreign(x, data=(x._address, True))
    for wrong, error, words in (
        (gk.empty(4, "float64"), TypeError, "float64"),
        (x.T, ValueError, "not contiguous"),
        (x[::2], ValueError, "not contiguous"),
        (x[0, 1:], ValueError, "not aligned to the 16"),
        (np.zeros(4, "float64"), TypeError, "float64"),
        (np.zeros(8, "float32")[::2], ValueError, "not contiguous"),
        (np.zeros(4, ">f4"), ValueError, "order"),
        (np.frombuffer(bytes(16), "float32"), ValueError, "read-only"),
        (gk.empty(4, device="cuda:1"), ValueError, "one GPU"),
        (freed, ValueError, "freed"),
        (read_only, ValueError, "read-only"),
        (gk.asarray(read_only), ValueError, "read-only"),
        (foreign(x, typestr=">f4"), ValueError, "order"),
    ):
        refused(driver, error, rf"args\[1\].*{words}", kernel, (x, wrong))
    assert launched(driver, kernel, (read_only, x[1])).params == struct.pack("PP", x._address, x._address + 16).hex()


@isolated
def test_shapes(driver):
    kernel, args = kernel_of(driver, "float *"), [gk.empty(1)]
    launch = launched(driver, kernel, args, (2**31 - 1, np.int32(65535)), (2, 8, 64), 227 << 10)
    assert (launch.grid, launch.block, launch.shared) == ([2**31 - 1, 65535, 1], [2, 8, 64], 227 << 10)
    assert launch.attributes == []
    for name, error, wrong in (
        ("grid", ValueError, [0, -1, 2**31, 2**32 + 1, 2**70, (1, 65536), (), (1, 1, 1, 1)]),
        ("block", ValueError, [0, 1025, (32, 33), (1, 1, 65)]),
        ("shared_mem", ValueError, [-1, (227 << 10) + 1, 2**32, 2**70]),
        ("grid", TypeError, [2.0, (1, 2.0), None]),
        ("shared_mem", TypeError, [1.0, None]),
    ):
        for value in wrong:
            refused(driver, error, name, kernel, args, **{name: value})
    assert (kernel.registers, kernel.occupancy(256), kernel.occupancy((4, 8))) == (32, 1, 0.5)
    with pytest.raises(ValueError, match="block"):
        kernel.occupancy(0)


@isolated
def test_a_launch_follows_its_arrays_gpu_and_stream(driver):
    driver.set(gpus=2)
    kernel, stream = kernel_of(driver, "float *"), gk.Stream()
    for context, handle in (contextlib.nullcontext(), 0), (stream, stream.handle):
        with context:
            assert launched(driver, kernel, [gk.empty(1)]).stream == handle
            assert launched(driver, kernel, [None]).stream == handle
    theirs = driver.stream(1)
    assert launched(driver, kernel, [driver.array([1], 1, theirs)]).stream == theirs
    for args in (gk.empty(1),), (driver.array([1], 0, driver.stream(0)),):
        with driver.recording() as calls:
            kernel(1, 1, args, stream=stream)
        before, launch, after = calls.named("cuStreamWaitEvent", "cuLaunchKernelEx")[-3:]
        assert before.stream == launch.stream == stream.handle != after.stream
    with driver.recording() as calls:
        kernel(1, 1, (np.zeros(1, "float32"),), stream=theirs)
    assert [(call.gpu, call.stream) for call in calls.launches] == [(1, theirs)]
    with pytest.raises(ValueError, match="k: stream is on cuda:1, but the launch is on cuda:0"):
        kernel(1, 1, (gk.empty(1),), stream=theirs)
    with pytest.raises(TypeError, match="must be a CUDA stream"):
        kernel(1, 1, (None,), stream="side")


@isolated
def test_host_arrays_go_to_the_gpu_and_only_outputs_come_back(driver):
    driver.set(gpus=2)
    kernel, memory = kernel_of(driver, "const float *, float *, const float *"), np.arange(100, dtype="float32")
    x, y, there = memory[1:41], memory[50:], gk.empty(4, device="cuda:1")
    for args, options in ((x, y, there), {}), ((x, y, None), {"device": "cuda:1"}):
        with driver.recording() as calls:
            kernel(1, 1, args, **options)
        steps = calls.named("cuMemcpyAsync", "cuLaunchKernelEx")
        assert [getattr(call, "bytes", "launch") for call in steps] == [160, 200, "launch", 200]
        assert {call.gpu for call in steps} == {1}
    assert memory.tolist() == list(range(100))
    with pytest.raises(ValueError, match=r"device is 'cuda:0', but args\[2\] is on cuda:1"):
        kernel(1, 1, (x, y, there), device="cuda:0")
    with pytest.raises(ValueError, match='device is "cpu"'):
        kernel(1, 1, (x, y, None), device="cpu")


@isolated
def test_the_simulator_runs_beside_a_gpu(driver):
    kernel = kernel_of(driver, "const float *x, float *y", "y[threadIdx.x] = 2 * x[threadIdx.x];")
    values = np.arange(40, dtype="float32")
    on_gpu, y = gk.asarray(values), gk.empty(40, device="sim")
    with driver.recording() as calls:
        kernel(1, 40, (gk.asarray(on_gpu, device="sim"), y))
        found = kernel.check(1, 32, (on_gpu[1:], on_gpu[8:]))
    assert not calls.launches
    assert gk.asnumpy(gk.asarray(y, device="cuda")).tolist() == (2 * values).tolist()
    assert [fault.kind for fault in found.faults] == ["race"]  # the copies overlap as the arrays do
    assert found.totals.sectors_read == 5  # and are as far from aligned
    assert gk.asnumpy(on_gpu).tolist() == values.tolist()
    assert launched(driver, kernel, (on_gpu, on_gpu)).block == [1, 1, 1]
    refused(driver, ValueError, "cuda:0 and args.1. is on sim", kernel, (on_gpu, y))
    with gk.Stream() as stream, gk.Stream(device="sim") as simulated:
        stream.wait(simulated)
        simulated.wait(gk.Event().record(stream))
        stream.wait(gk.Event(device="sim").record())


@isolated
def test_a_template_takes_the_first_array_s_type(driver):
    driver.nvrtc_candidates = driver.real_nvrtc_candidates()
    kernel = gk.Kernel("template <class T> __global__ void k(T a, T *x) {}")
    for dtype, code in ("float64", "d"), ("int32", "i"):
        x = gk.empty(1, dtype)
        assert launched(driver, kernel, (3, x)).params == struct.pack(f"{code}P", 3, x._address).hex()


@isolated
def test_a_kernel_that_waits_for_its_grid_is_cooperative(driver):
    before = "#include <cooperative_groups.h>\n__noinline__ void wait() { cooperative_groups::this_grid().sync(); }"
    assert launched(driver, kernel_of(driver, "", "wait();", before), ()).attributes == [COOPERATIVE]


@isolated
def test_a_forked_child_is_refused(driver):
    kernel, x = kernel_of(driver, "float *"), gk.empty(1)

    def launch():
        with pytest.raises(gk.NoDeviceError) as raised:
            kernel(1, 1, (x,))
        return str(raised.value)

    assert "fork" in forked(launch)


@isolated
def test_clusters_and_tensor_maps_reach_the_driver(driver):
    kernel = kernel_of(driver, "int, const __grid_constant__ gk::TensorMap", before='#include "common/tma.cuh"')
    x = gk.empty((8, 64))
    with driver.recording() as calls:
        kernel((4, 2, 2), 1, (1, gk.tensor_map(x, (8, 32), swizzle=128)), cluster=(2, 1, 2))
        kernel(4, 1, (1, bytes(128)))
    assert [call.attributes for call in calls.launches] == [[CLUSTER], []]
    refused(driver, ValueError, "not aligned", kernel, (1, gk.tensor_map(x[:, 1:], (8, 32))))
