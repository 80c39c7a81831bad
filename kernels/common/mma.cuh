// mma.sync, the tensor-core instruction of sm_80 and later: m16n8k16, or m16n8k8 for TF32 and float64. sm_75 has it for
// float16 alone.
//
// In the accumulator fragment a lane has four values of each 8 columns: two neighbours in row lane / 4, and the two
// that are 8 rows below. Each warp's 16 rows of a wgmma accumulator have the same layout.
#pragma once
#include "common/vector.cuh"

namespace gk {

#define GK_MMA(shape, type)                                                  \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])               \
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))

// Half of the k of a float16 product, which is all that sm_75 takes at once.
__device__ inline void mma_k8(f32 *acc, u32 upper, u32 lower, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(upper), "r"(lower), "r"(b));
}

template <class T> __device__ inline void mma(f32 *acc, const Vec<u32, 4> &a, u32 b0, u32 b1) {
  if constexpr (same<T, f16> && __CUDA_ARCH__ < 800)
    mma_k8(acc, a.at[0], a.at[1], b0), mma_k8(acc, a.at[2], a.at[3], b1);
  else if constexpr (same<T, f16>) GK_MMA("m16n8k16", "f16");
  else if constexpr (same<T, bf16>) GK_MMA("m16n8k16", "bf16");
  else GK_MMA("m16n8k8", "tf32");
}

// float64 rounds each term as an FMA does. Its fragments are laid out as TF32's. Before Hopper the only shape is
// m8n8k4, which on Hopper has half the rate.
template <class T> __device__ inline void mma(f64 *acc, const Vec<f64, 4> &a, f64 b0, f64 b1) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(acc[0]), "+d"(acc[1]), "+d"(acc[2]), "+d"(acc[3])
      : "d"(a.at[0]), "d"(a.at[1]), "d"(a.at[2]), "d"(a.at[3]), "d"(b0), "d"(b1));
#else
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(acc[i % 2 * 2]), "+d"(acc[i % 2 * 2 + 1])
        : "d"(a.at[i]), "d"(i < 2 ? b0 : b1));
#endif
}

// Two of them, for 16 by 16, from the fragments of two SharedTiles.
template <class T, class Sum, class Word>
__device__ inline void mma(Sum *acc, const Vec<Word, 4> &a, const Vec<Word, 4> &b) {
  mma<T>(acc, a, b.at[0], b.at[2]), mma<T>(acc + 4, a, b.at[1], b.at[3]);
}

}  // namespace gk
