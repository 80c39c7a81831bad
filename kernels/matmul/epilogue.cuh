// The epilogue of a warp's accumulator fragment: 16 rows, laid out as common/mma.cuh describes.
#pragma once
#include "matmul/job.cuh"

namespace gk {

template <class Job> struct WarpEpilogue {
  typename Job::Row upper, lower;

  __device__ WarpEpilogue(const typename Job::Params &p, const typename Job::Matrices &all, i64 m0, i64 n0)
      : upper(p, all, m0 + threadIdx.x % 32 / 4, n0 + threadIdx.x % 4 * 2),
        lower(p, all, m0 + threadIdx.x % 32 / 4 + 8, n0 + threadIdx.x % 4 * 2) {}

  // Prefetches each 128 bytes of the bias and residual.
  template <int Columns> __device__ void prefetch() const {
    constexpr int line = 128 / sizeof(typename Job::ResidualType);
#pragma unroll
    for (int j = 0; j < Columns; j += 4 * line) {
      int mine = j + threadIdx.x % 4 * line;
      if (mine < Columns) upper.prefetch(mine), lower.prefetch(mine);
    }
  }

  // Applies the epilogue to the accumulators of the Columns from column j on.
  template <int Columns, class T> __device__ void apply(int j, T *acc) const {
#pragma unroll
    for (int i = 0; i < Columns / 2; i += 4, j += 8) {
      auto bias = upper.template read_bias<2>(j);
      auto of_upper = upper.apply(j, Vec<T, 2>{acc[i], acc[i + 1]}, bias);
      if constexpr (!Job::rows_share_bias) bias = lower.template read_bias<2>(j);
      auto of_lower = lower.apply(j, Vec<T, 2>{acc[i + 2], acc[i + 3]}, bias);
      acc[i] = of_upper.at[0], acc[i + 1] = of_upper.at[1], acc[i + 2] = of_lower.at[0], acc[i + 3] = of_lower.at[1];
    }
  }

  template <int Columns, class T> __device__ void store(int j, const T *acc) const {
#pragma unroll
    for (int i = 0; i < Columns / 2; i += 2)
      (i % 4 ? lower : upper).store_vector(j + i / 4 * 8, Vec<T, 2>{acc[i], acc[i + 1]});
  }

  // Both, straight from the registers.
  template <int Columns, class T> __device__ void apply_and_store(T *acc) const {
    // Each batch waits for its loads, so a running sum takes as many as the widest tile leaves registers for.
    constexpr int batch = Job::Residual == running_sum && Columns == 256 ? 128
                          : Columns % 16 || sizeof(T) == 8               ? 8
                          : Columns % 32                                 ? 16
                                                                         : 32;
#pragma unroll
    for (int j = 0; j < Columns; j += batch) apply<batch>(j, acc + j / 2), store<batch>(j, acc + j / 2);
  }
};

}  // namespace gk
