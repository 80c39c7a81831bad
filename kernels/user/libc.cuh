// Stands for the C library's headers, which NVRTC lacks. It has printf, assert, malloc, memcpy, clock and the
// math functions built in, so only types and constants are missing. The types are spelled as the toolkit's cuda/std
// headers spell them, so that both may be included.
#pragma once

// These can initialise a constexpr, which the definitions in constants.cuh cannot.
#if !defined(INFINITY) && !defined(NAN) && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fc00000)
#endif
#include "common/constants.cuh"

// The toolkit's cuda/std/cmath defines INFINITY and NAN again without asking, as do many sources M_PI and FLT_MAX.
#pragma nv_diag_suppress 47

#ifndef HUGE_VAL
#define HUGE_VALF INFINITY
#define HUGE_VAL double(INFINITY)
#endif

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
typedef int64_t intptr_t;
typedef uint64_t uintptr_t;
typedef unsigned int uint;

#ifndef NULL
#define NULL nullptr
#endif

// Those headers would define the limits again, so they go first where they can be had.
#if __cplusplus >= 201703L && __has_include(<cuda/std/climits>)
#include <cuda/std/cfloat>
#include <cuda/std/climits>
#include <cuda/std/cstdint>
#endif

#ifndef INT_MAX
#define CHAR_BIT 8
#define SCHAR_MIN (-128)
#define SCHAR_MAX 127
#define UCHAR_MAX 255
#define SHRT_MIN (-32768)
#define SHRT_MAX 32767
#define USHRT_MAX 65535
#define INT_MIN (-2147483647 - 1)
#define INT_MAX 2147483647
#define UINT_MAX 4294967295U
#define LONG_MIN (-9223372036854775807L - 1)
#define LONG_MAX 9223372036854775807L
#define ULONG_MAX 18446744073709551615UL
#define LLONG_MIN (-9223372036854775807LL - 1)
#define LLONG_MAX 9223372036854775807LL
#define ULLONG_MAX 18446744073709551615ULL
#endif

#ifndef INT32_MAX
#define INT8_MIN SCHAR_MIN
#define INT8_MAX SCHAR_MAX
#define UINT8_MAX UCHAR_MAX
#define INT16_MIN SHRT_MIN
#define INT16_MAX SHRT_MAX
#define UINT16_MAX USHRT_MAX
#define INT32_MIN INT_MIN
#define INT32_MAX INT_MAX
#define UINT32_MAX UINT_MAX
#define INT64_MIN LLONG_MIN
#define INT64_MAX LLONG_MAX
#define UINT64_MAX ULLONG_MAX
#define SIZE_MAX UINT64_MAX
#endif

#ifndef FLT_MAX
#define FLT_MIN 0x1p-126f
#define FLT_MAX 0x1.fffffep127f
#define FLT_EPSILON 0x1p-23f
#define DBL_MIN 0x1p-1022
#define DBL_MAX 0x1.fffffffffffffp1023
#define DBL_EPSILON 0x1p-52
#endif

namespace std {
using ::abs, ::ceil, ::cos, ::erf, ::exp, ::exp2, ::fabs, ::floor, ::fma, ::fmax, ::fmin, ::isinf, ::isnan, ::log;
using ::acos, ::acosh, ::asin, ::asinh, ::atan, ::atan2, ::atanh, ::cbrt, ::copysign, ::cosh, ::erfc, ::expm1, ::fmod;
using ::frexp, ::hypot, ::isfinite, ::ldexp, ::lgamma, ::log10, ::log1p, ::lround, ::memcpy, ::memset, ::modf;
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t;
using ::intptr_t, ::uintptr_t, ::ptrdiff_t, ::size_t;
using ::log2, ::pow, ::printf, ::round, ::sin, ::sqrt, ::tan, ::tanh;
using ::nearbyint, ::nextafter, ::remainder, ::rint, ::signbit, ::sinh, ::tgamma, ::trunc;

template <class gk_T> constexpr const gk_T &min(const gk_T &gk_a, const gk_T &gk_b) {
  return gk_b < gk_a ? gk_b : gk_a;
}
template <class gk_T> constexpr const gk_T &max(const gk_T &gk_a, const gk_T &gk_b) {
  return gk_a < gk_b ? gk_b : gk_a;
}
template <class gk_T> constexpr const gk_T &clamp(const gk_T &gk_x, const gk_T &gk_low, const gk_T &gk_high) {
  return std::min(std::max(gk_x, gk_low), gk_high);
}
template <class gk_T>
#if __cplusplus >= 201402L
constexpr
#endif
    void swap(gk_T &gk_a, gk_T &gk_b) {
  gk_T gk_first = gk_a;
  gk_a = gk_b;
  gk_b = gk_first;
}
}  // namespace std
