// 3xTF32: a float32 product from three TF32 ones. Each operand is split into big + small, and small times small is
// dropped.
//
// Tensor cores truncate their sums, by half a unit in the last place for each instruction. So an accumulator starts
// from zero, takes about 32 terms, and is then added to a total on the CUDA cores, as Ootomo and Yokota do. Where it
// can, it takes the small products first, while it has little to lose.
#pragma once
#include "common/math.cuh"
#include "common/mma.cuh"

namespace gk {

template <class T> struct Tf32Pair {
  T big, small;
};

// `big` is truncated, so both parts have x's sign, and products that overflow all do so in one direction. An infinity
// or NaN goes to `small`, and leaves a `big` of ±1: it then meets only the other operand's `big`, and never a `small`
// of zero.
//
// The factor adds between a half and one unit of TF32 to `small`, which the tensor cores truncate. That rounds it, with
// a slight excess that on average makes up for the dropped product. The largest numbers would round to infinity.
__device__ inline Tf32Pair<f32> split_tf32(f32 x) {
  u32 bits = __float_as_uint(x);
  f32 big = __uint_as_float(fabsf(x) < infinity<f32>() ? bits & 0xffffe000 : bits & 0xbf800000);
  f32 small = rounded_sum(x, -big);
  return {big, fabsf(x) < 0x1.ffcp127f ? product(small, 1 + 0x1p-11f) : small};
}

// The same for a fragment's registers.
template <int N> __device__ inline Tf32Pair<Vec<u32, N>> split_tf32(const Vec<u32, N> &fragment) {
  Tf32Pair<Vec<u32, N>> parts;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    auto pair = split_tf32(__uint_as_float(fragment.at[i]));
    parts.big.at[i] = __float_as_uint(pair.big), parts.small.at[i] = __float_as_uint(pair.small);
  }
  return parts;
}

// One m16n8k8 step.
__device__ inline void mma_tf32x3(f32 *acc, const Tf32Pair<Vec<u32, 4>> &a, const Tf32Pair<Vec<u32, 2>> &b) {
  mma<f32>(acc, a.small, b.big.at[0], b.big.at[1]);
  mma<f32>(acc, a.big, b.small.at[0], b.small.at[1]);
  mma<f32>(acc, a.big, b.big.at[0], b.big.at[1]);
}

// Two of them, for 16 by 16, from the fragments of two SharedTiles.
__device__ inline void mma_tf32x3(f32 *acc, const Tf32Pair<Vec<u32, 4>> &a, const Tf32Pair<Vec<u32, 4>> &b) {
  mma<f32>(acc, a.small, b.big), mma<f32>(acc, a.big, b.small), mma<f32>(acc, a.big, b.big);
}

}  // namespace gk
