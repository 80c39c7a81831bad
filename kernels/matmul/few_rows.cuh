// A GEMV-like product of at most Rows rows, on the CUDA cores: each element of b is read once, and used for every row.
//
// A block is Groups groups, each with Columns columns. A group's threads slice k between them, KVector at a time, and
// reduce in a fixed order.
//
// Limited by memory bandwidth.
#pragma once
#include "common/kernel.cuh"
#include "common/promotion.cuh"
#include "matmul/job.cuh"

namespace gk {

template <class Config> struct MatmulFewRows : Config {
  using Config::KMajor;  // of b; neighbouring threads then lie along k
  using Config::Rows, Config::Groups, Config::Columns, Config::KVector, Config::PromotionInterval;
  using Job = MatmulJob<Config>;

  static constexpr int threads = 256, slices = threads / Groups;
  static constexpr int lanes = KMajor ? (slices < 32 ? slices : 32) : 32 / Groups;  // a group's slices in one warp
  using Params = pick<Config::Ragged, RaggedParams<Job>, TiledParams<Job>>;
  using Element = typename Job::Element;
  using T = typename Job::Compute;

  __device__ static void run(const Params &p) {
    auto tile = p.scheduler.locate(blockIdx.x);
    auto all = p.job.matrices(tile.matrix);
    int group = KMajor ? threadIdx.x / slices : threadIdx.x % Groups;
    int slice = KMajor ? threadIdx.x % slices : threadIdx.x / Groups;
    i64 n0 = i64(tile.column) * Groups * Columns, first = n0 + group * Columns;

    // A row or column beyond the last repeats it, and is not stored.
    T acc[Rows][Columns] = {};
    Totals<T, Rows * Columns, PromotionInterval, (Rows * Columns > 32)> totals;
    i64 k = slice * KVector, terms = p.k_of(tile.matrix);
#pragma unroll 1
    do {
      i64 end = PromotionInterval ? min(k + i64(PromotionInterval) * slices * KVector, terms) : terms;
#pragma unroll((Rows > 2 ? 2 : 4) * (KMajor ? 1 : 4))
      for (; k < end; k += slices * KVector) {
        Vec<Element, KMajor ? KVector : Columns> bs[KMajor ? Columns : 1];
        if constexpr (KMajor) {
#pragma unroll
          for (int j = 0; j < Columns; ++j) bs[j] = load_run<KVector>(all.b.at(min(first + j, p.job.n - 1), k));
        } else {
          bs[0] = load_run<Columns>(all.b.at(min(first, p.job.n - Columns), k));
        }
#pragma unroll
        for (int i = 0; i < Rows; ++i) {
          auto as = load_run<KVector>(all.a.at(min(i64(i), p.job.m - 1), k));
#pragma unroll
          for (int j = 0; j < Columns; ++j) {
#pragma unroll
            for (int d = 0; d < KVector; ++d)
              acc[i][j] = fma(convert<T>(as.at[d]), convert<T>(bs[KMajor ? j : 0].at[KMajor ? d : j]), acc[i][j]);
          }
        }
      }
      totals.promote(acc[0]);
    } while (PromotionInterval && k < terms);
    totals.finish(acc[0]);

    __shared__ T parts[slices / lanes][Rows][Groups * Columns];
#pragma unroll
    for (int i = 0; i < Rows; ++i) {
#pragma unroll
      for (int j = 0; j < Columns; ++j) {
#pragma unroll
        for (int step = lanes / 2; step > 0; step /= 2)
          acc[i][j] += __shfl_xor_sync(~0u, acc[i][j], KMajor ? step : step * Groups);
        if (slice % lanes == 0) parts[slice / lanes][i][group * Columns + j] = acc[i][j];
      }
    }
    __syncthreads();
    for (int place = threadIdx.x; place < Rows * Groups * Columns; place += threads) {
      int i = place / (Groups * Columns), j = place % (Groups * Columns);
      T sum = 0;
#pragma unroll
      for (int part = 0; part < slices / lanes; ++part) sum += parts[part][i][j];
      Job::store_one(p.job, all, i, n0 + j, sum);
    }
  }
};

}  // namespace gk
