// Element types and the conversions between them. They need no toolkit header.
#pragma once

namespace gk {

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;
using f32 = float;
using f64 = double;

// Storage only: arithmetic on these is done in f32.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

// Storage only too. common/fp8.cuh converts them.
struct e4m3 {
  u8 bits;
};
struct e5m2 {
  u8 bits;
};

// A bool in memory. Any byte but zero is true: Pillow's are 255.
struct b8 {
  u8 bits;
};

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_half = same<T, f16> || same<T, bf16>;
template <class T> constexpr bool is_fp8 = same<T, e4m3> || same<T, e5m2>;
template <class T> constexpr bool is_float = is_half<T> || same<T, f32> || same<T, f64>;

template <bool First, class A, class B> struct Pick {
  using type = A;
};
template <class A, class B> struct Pick<false, A, B> {
  using type = B;
};
template <bool First, class A, class B> using pick = typename Pick<First, A, B>::type;

template <class T> using compute_t = pick<is_half<T>, f32, T>;

template <class T> using bits_t = pick<sizeof(T) == 8, u64, pick<sizeof(T) == 4, u32, pick<sizeof(T) == 2, u16, u8>>>;

// The type in which sums and products of T wrap around rather than overflow.
template <class T> using wrapping_t = pick<is_float<T>, T, pick<sizeof(T) == 8, u64, u32>>;

// Reads the first bytes of `from` as a To.
template <class To, class From> __device__ inline To bit_cast(From from) {
  static_assert(sizeof(To) <= sizeof(From));
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

__device__ inline f32 widen(f16 x) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

__device__ inline f32 widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }

// Rounds to the nearest f16 or bf16, ties to even.
template <class Half> __device__ inline Half narrow(f32 x) {
  Half half;
  if constexpr (same<Half, f16>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
  } else {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
#else
    u32 bits = __float_as_uint(x);
    half.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  }
  return half;
}

// Rounds two at once, the first into the low half. For sm_80 and later.
template <class Half> __device__ inline u32 narrow_pair(f32 first, f32 second) {
  u32 pair;
  if constexpr (same<Half, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// Truncates to f32 and sets the last bit if anything was lost. Rounding that to 16 bits gives what
// rounding x itself would, which going through the nearest f32 does not.
template <class T> __device__ inline f32 round_to_odd(T x) {
  f32 cut;
  if constexpr (same<T, f64>) cut = __double2float_rz(x);
  else if constexpr (same<T, i64>) cut = __ll2float_rz(x);
  else cut = __int2float_rz(x);
  return __uint_as_float(__float_as_uint(cut) | (T(cut) != x));
}

// Rounds to the nearest integer, ties to even, and saturates. NaN gives zero.
template <class Int, class Float> __device__ inline Int round_saturating(Float x) {
  if (x != x) return 0;
  if constexpr (same<Int, i64>) {
    return same<Float, f64> ? __double2ll_rn(x) : __float2ll_rn(x);
  } else {
    i32 rounded = same<Float, f64> ? __double2int_rn(x) : __float2int_rn(x);
    return same<Int, u8> ? min(max(rounded, 0), 255) : rounded;
  }
}

template <class Fp8> __device__ inline f32 widen_fp8(Fp8 x);
template <class Fp8> __device__ inline Fp8 narrow_fp8(f32 x);

// is_fp8 for convert, which every kernel has: NVRTC gives each constexpr variable a place in the GPU's memory.
template <class T> __device__ constexpr bool fp8_type(T *) { return false; }
__device__ constexpr bool fp8_type(e4m3 *) { return true; }
__device__ constexpr bool fp8_type(e5m2 *) { return true; }

template <class Fp8, class From> __device__ inline Fp8 convert_to_fp8(From x) {
  if constexpr (same<From, f64>) return narrow_fp8<Fp8>(round_to_odd(x));
  else return narrow_fp8<Fp8>(f32(x));
}

// To a float type: rounds once. Float to integer: rounds and saturates. Between integers: wraps.
template <class To, class From> __device__ inline To convert(From x) {
  if constexpr (same<To, From>) return x;
  else if constexpr (same<From, b8>) return convert<To>(u8(x.bits != 0));
  else if constexpr (is_half<From>) return convert<To>(widen(x));
  else if constexpr (fp8_type(static_cast<From *>(nullptr))) return convert<To>(widen_fp8(x));
  else if constexpr (fp8_type(static_cast<To *>(nullptr))) return convert_to_fp8<To>(x);
  else if constexpr (is_half<To> && (same<From, f32> || same<From, u8>)) return narrow<To>(x);
  else if constexpr (is_half<To>) return narrow<To>(round_to_odd(x));
  else if constexpr (is_float<From> && !is_float<To>) return round_saturating<To>(x);
  else return To(x);
}

}  // namespace gk
