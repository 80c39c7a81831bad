"""Compiling users' kernels, which needs NVRTC but no GPU."""

import pytest

import gokern as gk
from gokern._user import _programs

# The headers, and a kernel's body that needs them.
OURS = {
    "cuda_runtime.h cuda.h device_launch_parameters.h": "extern __shared__ float s[]; x[0] = s[threadIdx.x];",
    "stdio.h assert.h stdlib.h": 'assert(x != NULL); printf("%f", x[0]);',
    "stdint.h limits.h float.h": "x[uint8_t(INT_MAX)] = FLT_MAX / UINT32_MAX;",
    "math.h cmath cstdint": "x[std::int64_t(0)] = std::isfinite(x[1]) ? std::atan2(x[1], x[2]) * M_PI : -INFINITY;",
    "algorithm iostream": "using namespace std; swap(x[0], x[1]); x[min(1, 2)] = clamp(std::max<int>(1, 2), 0, 3);",
    "common/types.cuh common/vector.cuh": "x[0] = gk::widen(gk::narrow<gk::f16>(x[1]));",
}
TOOLKIT = {
    "stdint.h cuda_fp16.h cuda_bf16.h": "x[0] = float(half(x[1]) * half(x[2])) + float(__float2bfloat16(x[3]));",
    "mma.h": "using namespace nvcuda::wmma; fragment<accumulator, 16, 16, 16, float> c; fill_fragment(c, x[0]);",
    "math.h limits type_traits": "x[0] = std::numeric_limits<std::conditional_t<true, float, int>>::lowest();",
}


def assert_compiles_quietly(headers, body):
    includes = "".join(f"#include <{header}>\n" for header in headers.split())
    kernel = gk.Kernel(f"{includes}__global__ void k(float *x) {{ {body} }}", "k")
    assert ".entry _Z1kPf(" in kernel.ptx
    assert not kernel._built["log"]


@pytest.mark.parametrize("headers", OURS)
def test_the_c_library_needs_no_toolkit(headers, monkeypatch):
    monkeypatch.setattr(_programs, "_include_folders", lambda nvrtc: [])
    assert_compiles_quietly(headers, OURS[headers])


@pytest.mark.parametrize("headers", TOOLKIT)
def test_the_toolkit_s_headers(headers):
    assert_compiles_quietly(headers, TOOLKIT[headers])


@pytest.mark.parametrize(("header", "cure"), [("absent.h", "-I"), ("cuda_fp16.h", "pip install .cuda-toolkit")])
def test_a_missing_header_names_the_cure(header, cure, monkeypatch):
    monkeypatch.setattr(_programs, "_include_folders", lambda nvrtc: [])
    with pytest.raises(gk.CompileError, match=f"(?s){header}.*{cure}"):
        gk.Kernel(f"#include <{header}>\n__global__ void k() {{}}")


@pytest.mark.parametrize(
    ("source", "signature"),
    [
        ('extern "C" __global__ void k(const float *__restrict__ x, int n) {}', "k(const float32*, int32)"),
        ("static __global__ void k(void *, float4 *, double **) {} // no newline", "k(void*, float32x4*, void**)"),
        ("namespace a::b { namespace { __global__ void k(size_t, bool) {} } }", "a::b::k(uint64, bool)"),
        ("template <class T> T f(T x) { return x; } __global__ void k(short x) { f(x); }", "k(int16)"),
        ("struct S { char a; double b; }; enum E : char {}; __global__ void k(S, E) {}", "k(struct[16 bytes], int8)"),
        ("__constant__ int c[1] = {1}; __global__ void k(const int rows[][4]) {}", "k(const int32*)"),
        ("#define N 4\n#define T float\n#define f16 1\n#define shape 2\n__global__ void k(T x[N]) {}", "k(float32*)"),
        ("namespace a { template <class T> __global__ void k(T *) {} }", "template a::k"),
    ],
)
def test_the_kernel_and_its_signature_are_found(source, signature):
    assert repr(gk.Kernel(source)) == f"<gokern.Kernel {signature}>"


def test_instances_of_a_template():
    source = "namespace a { template <class T, int N = 1, bool B = false> __global__ void k(const T *) {} }"
    template = gk.Kernel(source)
    assert template["float"] is template["float32"]
    assert repr(template["uint8", 4, True]) == "<gokern.Kernel a::k<unsigned char, 4, true>(const uint8*)>"
    assert gk.Kernel(source, "a::k<float>").ptx == template["float"].ptx
    with pytest.raises(TypeError, match="take an instance first"):
        _ = template.ptx
    with pytest.raises(TypeError, match="not a template"):
        template["float"]["float"]
    with pytest.raises(gk.CompileError, match="nonsense"):
        template["nonsense"]


def test_ptx_holds_only_the_user_s_code_under_the_user_s_options():
    ptx = gk.Kernel("__global__ void k(int *x) { *x = N; }", options=["-DN=4321"]).ptx
    assert "4321" in ptx
    assert ptx.count(".entry") == ptx.count("{") == ptx.count("}") == 1
    assert "gk_" not in ptx


@pytest.mark.parametrize("name", [None, "k"])
@pytest.mark.parametrize("last", ["  oops = 1; }", "  return;"])
def test_an_error_points_at_the_user_s_line(name, last):
    with pytest.raises(gk.CompileError) as raised:
        gk.Kernel(f"#include <stdio.h>\n__global__ void k() {{\n{last}", name)
    assert ("kernel.cu(3)" if "oops" in last else 'expected a "}"') in str(raised.value)
    assert "signature" not in str(raised.value)


@pytest.mark.parametrize(
    ("error", "words", "args"),
    [
        (ValueError, r"\['a', 'b'\]", ["__global__ void a() {} __global__ void b() {}"]),
        (ValueError, r"'b'.*\['a'\]", ["__global__ void a() {}", "b"]),
        (ValueError, r"\[\]", [""]),
        (ValueError, "NUL", ["\0"]),
        (TypeError, "source", [b""]),
        (TypeError, "name", ["", 1]),
        (TypeError, "options", ["", None, "-DN=1"]),
        (gk.CompileError, "--nonsense", ["__global__ void a() {}", None, ["--nonsense"]]),
        (ValueError, "no machine code", ["__global__ void a() {}", None, ["-arch=compute_80"]]),
        (ValueError, "5000 bytes", ["struct S { char c[5000]; }; __global__ void a(S) {}"]),
    ],
)
def test_refusals(error, words, args):
    with pytest.raises(error, match=words):
        gk.Kernel(*args)


@pytest.mark.parametrize("include", ['#include "inner.h"', '#define NAME "inner.h"\n#include NAME'])
def test_the_cache_notices_a_changed_header(tmp_path, include):
    (tmp_path / "outer.h").write_text(include)
    for value in "1234", "5678":
        (tmp_path / "inner.h").write_text(f"#define VALUE {value}")
        kernel = gk.Kernel('#include "outer.h"\n__global__ void k(int *x) { *x = VALUE; }', "k", [f"-I{tmp_path}"])
        assert f", {value};" in kernel.ptx


def test_fast_compiling_is_left_out_since_it_would_outlast_the_kernel():
    source = "__global__ void total(float *x, int n) { for (int i = 1; i < n; ++i) x[0] += x[i]; }"
    assert gk.Kernel(source, options=["--Ofast-compile=max"]).ptx == gk.Kernel(source).ptx
