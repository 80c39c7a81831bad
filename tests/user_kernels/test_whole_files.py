"""Whole programs and torch extensions as a kernel's source."""

import pickle

import numpy as np
import pytest

import gokern as gk
from gokern._user._whole.extraction import extract

PROGRAM = r"""#include <cublasLt.h>
#include <vector>
#include "helpers.h"
#define CHECK(call) \
  if (call) exit(1)
constexpr int OFFSET = 3;
std::vector<float> scale;

__global__ void shift(float *x) {
  Range range{2.0f};
  float scale = range.twice();
  x[threadIdx.x] = clipped(x[threadIdx.x]) * scale + OFFSET;
}

int main() {
  float *x;
  CHECK(cudaMalloc(&x, 16));
  shift<<<1, 4>>>(x);
}
"""
HELPERS = """#pragma once
#include <fstream>
struct Range {
  float size;
  __device__ float twice() const { return 2 * size; }
  void save(std::ofstream &to) const { to << size; }
};
inline void save(const char *path) { std::ofstream to(path); }
__device__ inline float clipped(float x) { return fminf(x, 2); }
"""
EXTENSION = """#include <torch/extension.h>
namespace ops {
struct Negate { __device__ int operator()(int x) const { return -x; } };
template <class F> __global__ void apply(int *x) { *x = F()(*x); }
}
#define BIND(name) void name##_host(torch::Tensor x) { ops::apply<ops::Negate><<<1, 1>>>(x.data_ptr<int>()); }
BIND(negate)
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("negate", &negate_host); }
"""
MAIN = "\nint main() { cudaFree(0); }\n"


def saved(folder, program=PROGRAM, helpers=HELPERS, **how):
    folder.mkdir(exist_ok=True)
    (folder / "helpers.h").write_text("// café\n" + helpers, **how)
    (folder / "my program.cu").write_text(program, **how)
    return folder / "my program.cu"


@pytest.mark.parametrize("how", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}, {"encoding": "latin-1"}])
def test_a_program_gives_its_kernel_however_it_was_saved(tmp_path, how):
    kernel, x = gk.Kernel.from_file(saved(tmp_path / "my files", **how)), np.float32([0, 1, 2, 3])
    kernel(1, 4, (x,), device="sim")
    assert x.tolist() == [3, 7, 11, 11]
    assert [(s.kind, s.name, s.line) for s in kernel.skipped] == [
        *(("include", "cublasLt.h", 1), ("include", "vector", 2), ("variable", "scale", 7), ("function", "main", 15)),
        *(("include", "fstream", 3), ("function", "Range::save", 7), ("function", "save", 9)),
    ]
    assert [fault.line for fault in kernel.check(1, 5, (x,)).faults] == [12]


def test_errors_keep_their_files_and_lines(tmp_path):
    program = PROGRAM.replace('#include "helpers.h"', '#include "helpers.h"\n#ifdef NO\n#include "helpers.h"\n#endif')
    with pytest.raises(gk.CompileError, match=r"(?s)helpers\.h\(10\).*oops.*my program\.cu\(15\).*typo") as raised:
        gk.Kernel.from_file(saved(tmp_path, program.replace("+ OFFSET", "+ typo"), HELPERS.replace("fminf", "oops")))
    assert "cudaMalloc" not in str(raised.value)


def test_a_template_takes_a_type_that_only_host_code_names():
    kernel, x = gk.Kernel("\ufeff" + EXTENSION.replace("\n", "\r\n")), np.int32([5])
    assert {"torch/extension.h", "negate_host", "PYBIND11_MODULE"} <= {s.name for s in kernel.skipped}
    kernel["ops::Negate"](1, 1, (x,), device="sim")
    assert x.tolist() == [-5]


def test_a_template_of_an_included_file_is_found(tmp_path):
    path = saved(tmp_path, '#include "helpers.h"' + MAIN, "template <class T> __global__ void k(T *) {}")
    assert repr(gk.Kernel.from_file(path, "k")) == "<gokern.Kernel template k>"


def test_options_and_the_toolkit_s_version_choose_code():
    source = "__device__ int f() { return 4321; }\n#if CUDART_VERSION >= 12000\n__global__ void k(int *x) { *x = F(); }"
    assert "4321" in gk.Kernel(f"{source}\n#endif{MAIN}", "k", ["-DF=f"]).ptx


def test_an_include_within_a_declaration_is_part_of_it(tmp_path):
    program = 'constexpr int TWO = 2;\n__constant__ int table[3] = {\n#include "helpers.h"\n};\n__global__ void k() {}'
    kernel = gk.Kernel.from_file(saved(tmp_path, program + MAIN, "1, TWO, 3"), "k")
    assert gk.asnumpy(kernel.globals["table"]).tolist() == [1, 2, 3]
    with pytest.raises(gk.CompileError, match=r"cannot open .*helpers\.h"):
        gk.Kernel(program + MAIN, "k")


@pytest.mark.parametrize(
    "before",
    [
        'void f() {\n#include "helpers.h"\ncudaFree(0); }\n#ifndef N\n#define N 1\n#endif',
        "#if defined(__linux__) && (__x86_64__ || __aarch64__)\n#define N 4321\n#else\n#define N 1\n#endif",
        "const int N(4321);",
    ],
)
def test_a_kernel_sees_what_it_would_under_nvcc(tmp_path, before):
    program = before + "\n__global__ void k(int *x) { *x = N; }" + MAIN
    assert "4321" in gk.Kernel.from_file(saved(tmp_path, program, "#define N 4321\nputs(0);"), "k").ptx


def test_a_header_in_utf_16_is_named(tmp_path):
    path = saved(tmp_path)
    (tmp_path / "helpers.h").write_text(HELPERS, encoding="utf-16")
    with pytest.raises(ValueError, match=r"helpers\.h .* UTF-16"):
        gk.Kernel.from_file(path)


def test_a_program_s_kernel_is_redefined_and_pickled():
    kernel = gk.Kernel("#define N 1\n__global__ void k(int *x) { *x = N; }" + MAIN, "k").define(N=4321)
    assert "4321" in pickle.loads(pickle.dumps(kernel)).ptx


def test_source_that_compiles_is_left_as_it_is():
    kernel = gk.Kernel("typedef long int64_t; float unused(float x) { return x; } __global__ void k(int64_t) {}", "k")
    assert kernel.skipped == []


@pytest.mark.parametrize("options", [[], ["-std=c++11"]])
def test_what_nvcc_implies_needs_no_include(options):
    source = "__global__ void k(float *x, uint i, const int64_t n[][2]) { x[i] = -INFINITY; }"
    kernel, x = gk.Kernel(source, "k", options), np.float32([0, 0])
    kernel(1, 1, (x, 1, None), device="sim")
    assert x.tolist() == [0, -np.inf]
    assert repr(kernel) == "<gokern.Kernel k(float32*, uint32, const int64*)>"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("int n = 1; __global__ void k(int *x) { *x = n; }", r"variable n \(kernel.cu:1\), which was left out"),
        ("int f() { return rand(); } __global__ void k(int *x) { *x = f(); }", "function f .* the host's"),
        ("#include <torch/types.h>\n__global__ void k(at::Half *x) {}", "uses at::"),
        ("#include <cute/absent.hpp>\n__global__ void k(cute::half_t *x) {}", "use CUTLASS"),
        ('#include "absent.h"\n__global__ void k(real *x) {}', "may need absent.h"),
        ('#include "absent.h"\n#ifndef N\n#define N 1\n#endif\n__global__ void k(int x[N]) {}', "may define N"),
        ("#include <my/absent.h>\n__global__ void k() {\n#if FAST\n#endif\n}", "may define FAST"),
        (
            '#include "absent.h"\n#define M A\n#if M\n#define N 1\n#endif\n#define L N\n__global__ void k() { L; }',
            "define A",
        ),
        ("__global__ void k() { k<<<1, 1>>>(); }", "launches kernels"),
        ("__global__ void k(void *x) { cudaMemsetAsync(x, 0, 1); }", "calls CUDA's runtime"),
    ],
)
def test_an_error_names_the_cause(source, words):
    with pytest.raises(gk.CompileError, match=words) as raised:
        gk.Kernel(source + MAIN)
    assert "pip install" not in str(raised.value)


@pytest.mark.parametrize(
    ("before", "use", "skipped"),
    [
        ("enum { A = 1 << 2, B }; enum Unused { C };", "B", "Unused"),
        ("typedef struct { int a; } P, *Q; typedef int (*F)(int); using G = int;", "Q(); F()", "G"),
        ('const int a = 1 < 2, b[] = {a}; const char *text = R"(}; {)";', "b", "text"),
        ("#define AL(n) __align__(n)\nstruct AL(16) V { int a; } const v{}; struct W {};", "v", "W"),
        ("#define MAKE(t) __device__ t of_##t() { return 0; }\nMAKE(int) MAKE(long)", "of_int()", "of_long"),
        ("#if A\n__device__ int f(int) {\n#else\n__device__ int f() {\n#endif\n}\nvoid g() {}", "f()", "g"),
        ("#if 0\nit's { broken\n#endif\nvoid g() {}", "", "g"),
        ('extern "C" {\nint f() { return 1; }\nint g() { return f(); }\n}', "f()", "g"),
        ("struct S { int a; S() : a{1} {} void log(); }; void S::log() { puts(a); }", "S()", "S::log S::log"),
        ("struct S {}; __device__ S operator+(S, S); std::ostream &operator<<(std::ostream &, S);", "S()", "operator"),
        ("struct S {}; namespace cub { template <class T> struct Traits<T *> {}; }", "", "S"),
        ("__constant__ int c[2]; void k(float); void k(float) { k<<<1, 1>>>(); }", "", "k"),
        ("template <class T = A<int>> struct B {}; template <> struct B<int> {}; struct C;", "B<int>()", "C"),
    ],
)
def test_what_a_kernel_does_not_reach_is_left_out(before, use, skipped):
    found = extract(f"{before}\n__global__ void k() {{ {use}; }}{MAIN}", "k.cu", (), (), frozenset())
    assert {s.name for s in found.skipped} == {*skipped.split(), "main"}


def test_a_struct_keeps_its_layout_without_its_virtual_host_method():
    source = """#include <iostream>
    struct Shape { float side; virtual void show() { std::cout << side; } };
    __global__ void measure(int *bytes) { *bytes = sizeof(Shape); }"""
    size = np.zeros(1, np.int32)
    gk.Kernel(source + MAIN)(1, 1, (size,), device="sim")
    assert size[0] == 16
