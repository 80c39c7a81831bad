"""Which of the includes that are not the user's own stay, and what stands for those that nvcc implies."""

import re

_C = "assert|float|inttypes|limits|math|stdbool|stddef|stdint|stdio|stdlib|string|time"  # that gokern stands in for
#: Those whose absence changes no macro of the user's: the standard libraries, the system's and torch's.
WELL_KNOWN = re.compile(
    rf"[a-z_]+|(?:{_C}|ctype|errno|locale|signal|stdarg|strings|unistd|fcntl|getopt|dlfcn|memory|malloc|pthread)\.h"
    r"|(?:omp|mpi|[wW]indows|Python|cuda_runtime\w*|cuda_profiler_api|cu(?:da|blas|fft|sparse|solver|dnn)(?:_v2|[A-Z]\w*)?)\.h"
    r"|(?:sys|linux|bits|GL|GLUT|GLFW|OpenGL|torch|ATen|c10|pybind11|thrust)/.*"
)
#: The helpers of NVIDIA's samples, which configure no kernel.
SAMPLES = re.compile(r"helper_\w+\.h")
#: Libraries that are not read, wherever they are: some are written for NVRTC, and the rest have nothing for it.
UNREAD = re.compile(r"(?:cute|cutlass|cub|cuda|thrust|torch|ATen|c10|pybind11)/.*|Python\.h")

_VERSION = "(__CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10)"
# The headers that device code can use, each with a pattern for the words that show that it does.
_DEVICE = {
    rf"(?:{_C})\.h|c(?:{_C})|cuda\.h|cuda_runtime\.h|device_launch_parameters\.h": None,
    r"(?:common|user)/\w+\.cuh|cuda_(?:fp\d+|bf16|pipeline\w*|awbarrier\w*)\.h|mma\.h|math_constants\.h|nv/.*": None,
    r"cooperative_groups(?:/\w+)?\.h|cuda/(?:barrier|pipeline|ptx)": None,
    r"cuda/.*": "cuda",
    r"cub/.*": "cub",
    r"cut(?:e|lass)/.*": "cute|cutlass",
    r"curand_kernel\.h": r"curand\w*",
}
# What a word needs, if nothing of the user's declares it.
_IMPLIED = {
    r"u?int(?:\d+|ptr)_t|uint|std|NULL|INFINITY|NAN|HUGE_VALF?|M_[A-Z0-9_]+|SIZE_MAX|CHAR_BIT"
    r"|(?:FLT|DBL|U?INT\d*|U?L?LONG|U?SHRT|[SU]CHAR)_(?:MIN|MAX|EPSILON)": '#include "user/libc.cuh"',
    r"ushort|ulong": "typedef unsigned short ushort; typedef unsigned long ulong;",
    r"numeric_limits|(?:is_same|is_integral|is_floating_point|is_signed)(?:_v)?|(?:enable_if|conditional)(?:_t)?"
    r"|integral_constant|(?:true|false)_type|(?:decay|remove_const|remove_cv|remove_reference)_t": "#include <limits>",
    r"(?:__)?half2?|__float2half\w*": "#include <cuda_fp16.h>",
    r"(?:__)?nv_bfloat162?": "#include <cuda_bf16.h>",
    r"__nv_fp8\w+": "#include <cuda_fp8.h>",
    r"(?:make_)?cu(?:fft)?(?:Float|Double)?(?:Complex|Real)": '#include "user/complex.cuh"',
    r"CU(?:(?:tex|surf)Object|deviceptr)": "typedef unsigned long long CUtexObject, CUsurfObject, CUdeviceptr;",
    r"CUDART_VERSION": f"#define CUDART_VERSION {_VERSION}",
    r"CUDA_VERSION": f"#define CUDA_VERSION {_VERSION}",
    r"CUtensorMap": '#include "user/tensor_map.cuh"',
}


def is_needed(header: str, words: set[str]) -> bool:
    """Return whether device code that has these words can use a header."""
    for pattern, sign in _DEVICE.items():
        if re.fullmatch(pattern, header):
            return sign is None or any(map(re.compile(sign).fullmatch, words))
    return False


def include(header: str, words: set[str]) -> list[str]:
    """Return the lines that include a header. All of CUB would bring its host side, so it gives the parts in use."""
    if header != "cub/cub.cuh":
        return [f"#include <{header}>"]
    parts = (re.findall("[A-Z][a-z]+", word) for word in sorted(words) if re.fullmatch(_CUB_PARTS, word))
    return [f"#include <cub/{part[0]}/{'_'.join(part)}.cuh>".lower() for part in parts]


_CUB_PARTS = (
    "(?:Block|Warp)(?:Reduce|Scan|Load|Store|Exchange|MergeSort)"
    "|Block(?:Radix(?:Sort|Rank)|Histogram|Discontinuity|Shuffle|AdjacentDifference)"
)


def implied(undeclared: set[str]) -> list[str]:
    """Return the lines that declare what nvcc, or a header that was left out, would have."""
    return [line for pattern, line in _IMPLIED.items() if any(map(re.compile(pattern).fullmatch, undeclared))]
