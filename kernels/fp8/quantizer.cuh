// Quantising to FP8: scale = max(largest magnitude / the format's largest, 2^-126), and code = x / scale, to nearest
// even. A block with NaN or an infinity gets a scale of NaN, and so codes of NaN. ops/fp8 has the same for the CPU.
#pragma once
#include "common/fp8.cuh"
#include "common/index.cuh"
#include "common/kernel.cuh"
#include "common/team.cuh"

namespace gk {

// A batch of matrices, with strides in elements.
template <class T> struct Matrices {
  T *data;
  i64 matrix, row, column;

  __device__ T *at(i64 index, i64 i, i64 j) const { return data + index * matrix + i * row + j * column; }
};

// Magnitudes order as their bits do, with NaN last.
template <class T> __device__ inline u32 magnitude(T x) { return __float_as_uint(convert<f32>(x)) & 0x7fffffff; }

template <class T, int N> __device__ inline u32 magnitude(const Vec<T, N> &run) {
  if constexpr (is_half<T> && __CUDA_ARCH__ >= 900) {  // which compares two in an instruction
    auto words = bit_cast<Vec<u32, N / 2>>(run);
    u32 both = 0;
#pragma unroll
    for (u32 word : words.at) asm("max.u16x2 %0, %0, %1;" : "+r"(both) : "r"(word & 0x7fff7fff));
    return magnitude(T{u16(max(both & 0xffff, both >> 16))});
  }
  u32 most = 0;
#pragma unroll
  for (T x : run.at) most = max(most, magnitude(x));
  return most;
}

template <int Lanes, int Apart = 1> __device__ inline u32 largest_among(u32 mine) {
  return LaneReduction<Lanes, Apart>::reduce(mine, [](u32 a, u32 b) { return max(a, b); });
}

// One block's scale. Its quotients are correctly rounded, by Markstein's step from the reciprocal. A small scale and
// its values are first multiplied by a power of two, so that the remainder cannot underflow.
template <class Fp8> struct Quantizer {
  f32 scale, boost, divisor, reciprocal;

  __device__ explicit Quantizer(u32 largest) {
    f32 size = __uint_as_float(largest);
    scale = largest < 0x7f800000 ? fmaxf(size / largest_fp8<Fp8>(), 0x1p-126f) : __uint_as_float(0x7fc00000);
    boost = scale < 0x1p-64f ? 0x1p64f : 1, divisor = scale * boost, reciprocal = __frcp_rn(divisor);
  }

  template <class T> __device__ f32 quotient(T value) const {
    f32 x = product(convert<f32>(value), boost), q = product(x, reciprocal);
    return fma(fma(q, divisor, -x), -reciprocal, q);  // in this form a zero keeps its sign
  }
};

// The runs of 8 elements that threads take. Unless Vectors, they have any strides, and the last of a row may be short.
template <bool Vectors> struct Runs {
  static constexpr Access access = Vectors ? aligned : gathered;

  // It is zero from `left` elements on.
  template <class T> __device__ static Vec<T, 8> read(const T *from, i64 step, int left) {
    return left > 0 ? load<access, 8>(from, step, left) : Vec<T, 8>{};
  }

  template <class T> __device__ static void write(T *to, const Vec<T, 8> &run, i64 step, int left) {
    if (left > 0) store<access>(to, run, step, left);
  }

  // quotient(i) gives each element over its scale.
  template <class Fp8, class Quotient>
  __device__ static void write_codes(Fp8 *to, i64 step, int left, Quotient quotient) {
    Vec<u32, 2> words;
#pragma unroll
    for (int i = 0; i < 8; i += 4)
      words.at[i / 4] = saturate_fp8_quad<Fp8>(quotient(i), quotient(i + 1), quotient(i + 2), quotient(i + 3));
    write(to, bit_cast<Vec<Fp8, 8>>(words), step, left);
  }
};

}  // namespace gk
