"""Clusters, tensor maps, FP8 arrays, variables and machine code, on the simulator and on a GPU."""

import functools

import ml_dtypes
import numpy as np
import pytest
import torch

import gokern as gk

SOURCES = {
    "ranks": r"""
__global__ void ranks(int *x) {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  x[(blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x] = rank;
}""",
    "boxes": r"""
#include <cuda.h>
__global__ void boxes(const __grid_constant__ CUtensorMap from, const __grid_constant__ CUtensorMap to, float *seen) {
  __shared__ alignas(1024) float box[8 * 32];
  __shared__ alignas(8) uint64_t full;
  uint32_t at = __cvta_generic_to_shared(box), bar = __cvta_generic_to_shared(&full);
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async;" ::"r"(bar) : "memory");
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 1024;" ::"r"(bar) : "memory");
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               ::"r"(at), "l"(&from), "r"(bar), "r"(32), "r"(4) : "memory");
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], 0; @!p bra again; }"
               ::"r"(bar) : "memory");
  *seen = box[32];
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %2}], [%1];"
               ::"l"(&to), "r"(at), "r"(0) : "memory");
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
}""",
    "widen": r"""
#include <cuda_fp8.h>
__global__ void widen(const __nv_fp8_e4m3 *a, const __nv_fp8_e5m2 *b, float *x) {
  x[threadIdx.x] = float(a[threadIdx.x]) + float(b[threadIdx.x]);
}""",
    "weigh": r"""
__constant__ float weights[2][3];
namespace stats { __device__ int calls = 7; }
struct Pair { char a; short b; };
__device__ Pair pairs[5];
__device__ float4 corner;
extern __device__ const int fixed[2] = {1, 2};
__global__ void weigh(float *x, int i) {
  x[threadIdx.x] *= weights[1][threadIdx.x] * fixed[i];
  atomicAdd(&stats::calls, 1);
}""",
}


@functools.cache
def kernel(name):
    return gk.Kernel(SOURCES[name], name)


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.gpu("torch"))])
def device(request):
    return request.param


@pytest.fixture
def hopper(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs sm_90 or later")
    return device


def placed(x, device):
    return x.cuda() if device == "cuda" else x


def test_a_launch_has_the_clusters_that_it_names(hopper):
    x = np.zeros((2, 2, 4), np.int32)
    for cluster, want in ((2, 1, 2), [[0, 1, 0, 1], [2, 3, 2, 3]]), (4, [[0, 1, 2, 3]] * 2), (None, [[0] * 4] * 2):
        kernel("ranks")((4, 2, 2), 1, (x,), cluster=cluster, device=hopper)
        assert x[:, 1].tolist() == want
    kernel("ranks")((4, 2, 2), 1, (x,), cluster=(1, 2), device=hopper)
    assert x[0, :, 0].tolist() == [0, 1]


@pytest.mark.parametrize(("cluster", "words"), [(3, "whole clusters"), (0, "1 to 8"), ((4, 4), "1 to 8")])
def test_a_wrong_cluster_is_refused(cluster, words):
    with pytest.raises(ValueError, match=f"^ranks: .*{words}"):
        kernel("ranks").check((4, 4), 1, (None,), cluster=cluster)


def test_a_cluster_must_suit_the_kernel_and_the_gpu():
    fixed = gk.Kernel("__global__ void __cluster_dims__(2, 1, 1) k() {}", "k")
    fixed(4, 1, (), cluster=2, device="sim")
    with pytest.raises(ValueError, match=r"__cluster_dims__ are \[2 1 1\]"):
        fixed(4, 1, (), cluster=4, device="sim")
    with pytest.raises(ValueError, match="sm_90 or later"):
        gk.Kernel("__global__ void k() {}", "k")(2, 1, (), cluster=2, device="sim:sm_80")


@pytest.mark.parametrize(("swizzle", "column"), [(None, 32), (128, 36)])
def test_tensor_maps_load_and_store(hopper, swizzle, column):
    x = placed(torch.arange(800.0).reshape(10, 80), hopper)[:, :60]
    out, seen = np.full((8, 32), np.nan, np.float32), np.float32([0])
    args = (*(gk.tensor_map(array, (8, 32), swizzle=swizzle) for array in (x, out)), seen)
    assert not kernel("boxes").check(1, 1, args).faults
    assert np.isnan(out).all()
    kernel("boxes")(1, 1, args, device=hopper)
    assert np.array_equal(out, np.pad(x[4:, 32:].cpu(), ((0, 2), (0, 4))))
    assert seen[0] == x[5, column].item()


@pytest.mark.parametrize(
    ("x", "box", "swizzle", "words"),
    [
        (np.zeros((4, 8)).T, (2, 2), None, "dense"),
        (np.zeros((4, 3)), (2, 2), None, "multiples of 16"),
        (np.zeros((0, 2)), (2, 2), None, "shape"),
        (np.zeros((4, 8)), 2, None, "each of 2 axes"),
        (np.zeros(8), 257, None, "1 to 256"),
        (np.zeros(8), 3, None, "24 bytes"),
        (np.zeros(8), 4, 64, "as many as swizzle"),
        (np.zeros(8), 2, 16, "swizzle is 16"),
    ],
)
def test_a_wrong_tensor_map_is_refused(x, box, swizzle, words):
    with pytest.raises(ValueError, match=words):
        gk.tensor_map(x, box, swizzle=swizzle)


def test_fp8_arrays_are_arguments(device):
    values = torch.tensor([0.5, -448, 3])
    a, b = (placed(values.to(dtype), device) for dtype in (torch.float8_e4m3fn, torch.float8_e5m2))
    own = gk.asarray(values.numpy().astype(ml_dtypes.float8_e4m3fn), device=device)
    assert gk.asnumpy(own).astype(np.float32).tolist() == values.tolist()
    for first in a, own, a.view(torch.uint8):
        x = placed(torch.zeros(3), device)
        kernel("widen")(1, 3, (first, b, x), **({"device": "sim"} if device == "sim" else {}))
        assert x.tolist() == [1, -896, 6]
    for wrong in b, x:
        with pytest.raises(TypeError, match=r"args\[0\] .* takes const float8_e4m3fn\*"):
            kernel("widen")(1, 3, (wrong, b, x), device=device)


def test_operations_do_not_compute_with_fp8():
    x = np.zeros(2, ml_dtypes.float8_e5m2)
    with pytest.raises(TypeError, match="float8_e5m2"):
        gk.add(x, x)


def test_variables_are_arrays(device):
    weigh, x = kernel("weigh"), np.float32([1, 2, 3])
    variables = weigh.globals.on(device)
    assert sorted(variables) == ["corner", "fixed", "pairs", "stats::calls", "weights"]
    gk.copy(variables["weights"], np.float32([[0, 0, 0], [4, 5, 6]]))
    before = gk.asnumpy(variables["stats::calls"])
    weigh(1, 3, (x, 1), device=device)
    assert x.tolist() == [8, 20, 36]
    assert before >= 7 and gk.asnumpy(variables["stats::calls"]) == before + 3
    assert (variables["pairs"].shape, variables["corner"].shape) == ((5, 4), (4,))
    with pytest.raises(ValueError, match="const variable"):
        gk.copy(variables["fixed"], np.int32([0, 0]))
    with pytest.raises(KeyError, match="weights"):
        variables["absent"]


def test_a_check_sees_the_variables_that_were_set():
    source = "__constant__ int place; __global__ void k(int *x) { x[place] = 1; }"
    k = gk.Kernel(source, "k")
    gk.copy(k.globals["place"], np.array(4, np.int32))
    assert [fault.kind for fault in k.check(1, 1, (np.int32([0]),), device="sim:sm_80").faults] == ["bounds"]


def test_machine_code_is_shown_beside_its_source():
    weigh = kernel("weigh")
    assert weigh.cubin.startswith(b"\x7fELF")
    try:
        runs = weigh.sass.split("// kernel.cu:")
    except ModuleNotFoundError as error:
        pytest.skip(str(error))
    assert any(run.startswith("9  x[threadIdx.x] *=") and "FMUL" in run for run in runs)
    assert any(run.startswith("10  atomicAdd(") and "RED" in run for run in runs)
    assert "gk_probe" not in weigh.sass
