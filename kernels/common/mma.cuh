// mma.sync, the tensor-core instruction of sm_80 and later: m16n8k16, or m16n8k8 for TF32. sm_75 has only
// float16, as two of m16n8k8.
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

template <class T> __device__ inline void mma(f32 *acc, const Vec<u32, 4> &a, u32 b0, u32 b1) {
  if constexpr (same<T, f16> && __CUDA_ARCH__ < 800) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
          : "r"(a.at[2 * i]), "r"(a.at[2 * i + 1]), "r"(i ? b1 : b0));
  } else if constexpr (same<T, f16>) GK_MMA("m16n8k16", "f16");
  else if constexpr (same<T, bf16>) GK_MMA("m16n8k16", "bf16");
  else GK_MMA("m16n8k8", "tf32");
}

// Two of them, for 16 by 16, from the fragments of two SharedTiles.
template <class T> __device__ inline void mma(f32 *acc, const Vec<u32, 4> &a, const Vec<u32, 4> &b) {
  mma<T>(acc, a, b.at[0], b.at[2]), mma<T>(acc + 4, a, b.at[1], b.at[3]);
}

}  // namespace gk
