// wgmma of FP8 operands: m64nNk32, both K-major. Its sums keep only about 14 bits.
//
// A lane's four registers of A each have four neighbours along k, from 4 * (lane % 4) on: of rows lane / 4 and 8 below,
// and then the same 16 columns further.
#pragma once
#include "common/wgmma.cuh"
#include "fp8/operands.cuh"

namespace gk {

// As Wgmma. A and B are the operands' types.
template <int N> struct Fp8Wgmma;

// clang-format off
#define GK_FP8_TEXT(n, types, scale_d) \
  "{ .reg .pred p; setp.ne.b32 p, %" #scale_d ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k32.f32." types " {" GK_NAMES_##n "}, "
#define GK_FP8_SS(types, n, scale_d, o1, o2) \
  asm volatile(GK_FP8_TEXT(n, types, scale_d) "%" #o1 ", %" #o2 ", p, 1, 1; }" : GK_ACC_##n : "r"(accumulate), "l"(a), "l"(b))
#define GK_FP8_RS(types, n, scale_d, o1, o2, o3, o4, o5) \
  asm volatile(GK_FP8_TEXT(n, types, scale_d) "{%" #o1 ", %" #o2 ", %" #o3 ", %" #o4 "}, %" #o5 ", p, 1, 1; }" \
               : GK_ACC_##n : "r"(accumulate), "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b))
#define GK_FP8_WGMMA(n, o0, o1, o2, o3, o4, o5) \
  template <> struct Fp8Wgmma<n> { \
    template <class A, class B> __device__ static void mma(f32 (&acc)[n / 2], u64 a, u64 b, int accumulate) { \
      GK_BY_FP8_TYPES(GK_FP8_SS, n, o0, o1, o2); \
    } \
    template <class A, class B> __device__ static void mma(f32 (&acc)[n / 2], const Vec<u32, 4> &a, u64 b, int accumulate) { \
      GK_BY_FP8_TYPES(GK_FP8_RS, n, o0, o1, o2, o3, o4, o5); \
    } \
  };

GK_FP8_WGMMA(8, 4, 5, 6, 7, 8, 9)
GK_FP8_WGMMA(16, 8, 9, 10, 11, 12, 13)
GK_FP8_WGMMA(24, 12, 13, 14, 15, 16, 17)
GK_FP8_WGMMA(32, 16, 17, 18, 19, 20, 21)
GK_FP8_WGMMA(40, 20, 21, 22, 23, 24, 25)
GK_FP8_WGMMA(48, 24, 25, 26, 27, 28, 29)
GK_FP8_WGMMA(56, 28, 29, 30, 31, 32, 33)
GK_FP8_WGMMA(64, 32, 33, 34, 35, 36, 37)
GK_FP8_WGMMA(72, 36, 37, 38, 39, 40, 41)
GK_FP8_WGMMA(80, 40, 41, 42, 43, 44, 45)
GK_FP8_WGMMA(88, 44, 45, 46, 47, 48, 49)
GK_FP8_WGMMA(96, 48, 49, 50, 51, 52, 53)
GK_FP8_WGMMA(104, 52, 53, 54, 55, 56, 57)
GK_FP8_WGMMA(112, 56, 57, 58, 59, 60, 61)
GK_FP8_WGMMA(120, 60, 61, 62, 63, 64, 65)
GK_FP8_WGMMA(128, 64, 65, 66, 67, 68, 69)
GK_FP8_WGMMA(144, 72, 73, 74, 75, 76, 77)
GK_FP8_WGMMA(160, 80, 81, 82, 83, 84, 85)
GK_FP8_WGMMA(176, 88, 89, 90, 91, 92, 93)
GK_FP8_WGMMA(192, 96, 97, 98, 99, 100, 101)
// clang-format on

}  // namespace gk
