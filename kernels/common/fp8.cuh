// Conversions to and from FP8. They give the same bits on every architecture, and are single instructions from sm_89
// on.
//
// e4m3 has no infinity: its largest value is 448, and 0x7f is NaN. e5m2 is the upper byte of an f16.
#pragma once
#include "common/types.cuh"

namespace gk {

template <class Fp8> __device__ constexpr f32 largest_fp8() { return same<Fp8, e4m3> ? 448.f : 57344.f; }

// Two codes, the first in the low byte, as two f16 or bf16, the first in the low half. It is exact.
template <class Half, class Fp8> __device__ inline u32 widen_fp8_pair(u16 codes) {
  u32 pair = __byte_perm(codes, 0, 0x1404);
  if constexpr (same<Fp8, e4m3>) {
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
#else
    // In f16's fields a code is 256 times too small, subnormals too. Only NaN's magnitude carries into the sign's
    // place.
    const u32 magnitudes = pair & 0x7f007f00, nans = magnitudes + 0x01000100 & 0x80008000;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(pair & 0x80008000 | (magnitudes | nans) >> 1), "r"(0x5c005c00));
#endif
  }
  if constexpr (same<Half, f16>) return pair;
  else return __byte_perm(__float_as_uint(widen(f16{u16(pair)})), __float_as_uint(widen(f16{u16(pair >> 16)})), 0x7632);
}

// The same as two f32.
template <class Fp8> __device__ inline float2 widen_fp8_pair_f32(u16 codes) {
  const u32 pair = widen_fp8_pair<f16, Fp8>(codes);
  return {widen(f16{u16(pair)}), widen(f16{u16(pair >> 16)})};
}

template <class Fp8> __device__ inline f32 widen_fp8(Fp8 x) { return widen_fp8_pair_f32<Fp8>(x.bits).x; }

// One code of saturate_fp8_pair, without the instruction.
template <class Fp8> __device__ inline u32 saturate_fp8_by_bits(f32 x) {
  constexpr u32 dropped = same<Fp8, e4m3> ? 20 : 21, bias = same<Fp8, e4m3> ? 7 : 15;
  constexpr u32 least_normal = 128 - bias << 23, spaced_as_subnormals = least_normal + (dropped << 23);
  const f32 size = fminf(fabsf(x), largest_fp8<Fp8>());
  const u32 bits = __float_as_uint(size);
  const u32 normal = bits - (127 - bias << 23) + (1u << dropped - 1) - 1 + (bits >> dropped & 1) >> dropped;
  const u32 subnormal = __float_as_uint(__fadd_rn(size, __uint_as_float(spaced_as_subnormals))) - spaced_as_subnormals;
  return x != x ? 0x7f : (bits < least_normal ? subnormal : normal) | __float_as_uint(x) >> 24 & 0x80;
}

// Rounds two to nearest even, the first into the low byte. Larger values and infinities become the largest finite one,
// and NaN becomes 0x7f.
template <class Fp8> __device__ inline u16 saturate_fp8_pair(f32 first, f32 second) {
#if __CUDA_ARCH__ >= 890
  u16 codes;
  if constexpr (same<Fp8, e4m3>) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(second), "f"(first));
  else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(second), "f"(first));
  return codes;
#else
  return saturate_fp8_by_bits<Fp8>(first) | saturate_fp8_by_bits<Fp8>(second) << 8;
#endif
}

template <class Fp8> __device__ inline u32 saturate_fp8_quad(f32 a, f32 b, f32 c, f32 d) {
  return saturate_fp8_pair<Fp8>(a, b) | u32(saturate_fp8_pair<Fp8>(c, d)) << 16;
}

template <class Fp8> __device__ inline Fp8 saturate_fp8(f32 x) { return {u8(saturate_fp8_pair<Fp8>(x, 0))}; }

// Rounds as a cast does in torch: what overflows is NaN in e4m3 and infinite in e5m2. NaN keeps its sign.
template <class Fp8> __device__ inline Fp8 narrow_fp8(f32 x) {
  const bool fits = same<Fp8, e4m3> ? fabsf(x) <= 464.f : fabsf(x) < 61440.f;
  const u32 beyond = same<Fp8, e4m3> || x != x ? 0x7f : 0x7c;
  return {fits ? saturate_fp8<Fp8>(x).bits : u8(beyond | __float_as_uint(x) >> 24 & 0x80)};
}

}  // namespace gk
