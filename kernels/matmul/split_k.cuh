// The reduction kernel of parallel split-K: adds the unrounded partial sums in scratch, and applies the epilogue.
//
// A block takes 32 results. Each of its warps adds every eighth split, and the warps' sums are added as a tree, so the
// order is fixed. If Flat, for a large result in few splits, each thread adds all the splits of a result of its own.
//
// Limited by latency.
#pragma once
#include "common/kernel.cuh"
#include "common/promotion.cuh"
#include "common/team.cuh"
#include "matmul/job.cuh"

namespace gk {

template <class Config> struct MatmulSplitK {
  using Job = MatmulJob<Config>;
  static constexpr int warps = 8, threads = 32 * warps;
  using T = typename Job::Compute;

  struct Params {
    typename Job::Params job;
    const T *partials;  // by split, and then as a row-major result. The job's batch has their offsets in place of a's.
    i64 splits, results;
    Divisor columns, rows;
  };

  // Adds every Step-th split of a result, from `split` on.
  template <int Step> __device__ static T add_splits(const Params &p, u32 result, i64 split) {
    CompensatedSum<T> sum;
    if (u32 row = p.columns.quotient(result); result < p.results) {
      const T *from = p.partials + p.job.batch.locate(p.rows.quotient(row)).offset[1] +
                      p.rows.remainder(row) * p.job.n + p.columns.remainder(result);
#pragma unroll 4
      for (; split < p.splits; split += Step) sum.add(from[split * p.results]);
    }
    return sum.value();
  }

  __device__ static void store(const Params &p, u32 result, T total) {
    u32 row = p.columns.quotient(result);
    Job::store_one(p.job, p.job.matrices(p.rows.quotient(row)), p.rows.remainder(row), p.columns.remainder(result),
                   total);
  }

  __device__ static void run(const Params &p) {
    if constexpr (Config::Flat) {
      if (u32 result = blockIdx.x * threads + threadIdx.x; result < p.results)
        store(p, result, add_splits<1>(p, result, 0));
    } else {
      __shared__ T by_warp[32][warps + 1];
      u32 first = blockIdx.x * 32, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
      by_warp[lane][warp] = add_splits<warps>(p, first + lane, warp);
      __syncthreads();

      T total = LaneReduction<warps>::sum(by_warp[threadIdx.x / warps][threadIdx.x % warps]);
      if (u32 result = first + threadIdx.x / warps; threadIdx.x % warps == 0 && result < p.results)
        store(p, result, total);
    }
  }
};

}  // namespace gk
