// A GEMM on the CUDA cores for products that would leave a tile mostly empty: batches of small matrices, small results
// of long sums, and outer products.
//
// Threads are numbered across the whole batch. Each reads the operands of its ThreadM by ThreadN results straight from
// global memory, and L1 serves what its neighbours read too. Its rows lie a patch count apart, and so do its columns
// unless they are a vector, so that a warp's accesses coalesce. If Sliced, several threads take turns along k for each
// patch, and add their sums as a tree.
//
// Limited by memory bandwidth, or by L1.
#pragma once
#include "common/kernel.cuh"
#include "common/promotion.cuh"
#include "matmul/job.cuh"

namespace gk {

template <class Config> struct MatmulSmall : Config {
  using Config::KVectorA, Config::KVectorB;  // the operand is loaded in vectors of Step along k
  using Config::NVector;                     // b is loaded, and the result stored, in vectors of ThreadN along n
  using Config::ThreadM, Config::ThreadN, Config::Step, Config::Sliced, Config::PromotionInterval;
  using Job = MatmulJob<Config>;

  static constexpr int threads = 256, patch = ThreadM * ThreadN;
  using Element = typename Job::Element;
  using T = typename Job::Compute;

  struct Params {
    typename Job::Params job;
    Divisor across, down, patches;  // of a matrix
    Divisor slices;                 // a power of two
    i64 per_block, count;           // patches, in a block and in all. If Sliced, a block has whole matrices.
    LastSplit last;
  };

  template <bool Vector> __device__ static Vec<Element, Step> along_k(const Element *row, i64 k, i64 stride) {
    if constexpr (Vector) return load_run<Step>(row + k);
    else return load<gathered, Step>(row + k * stride, stride);
  }

  // Leaves each patch's sums with its first slice. The threads of two neighbouring slices are `distance` apart.
  __device__ static void add_slices(T *acc, u32 slice, u32 slices, u32 distance) {
    __shared__ T sums[patch][threads];
#pragma unroll 1
    for (u32 half = slices / 2; half > 0; half /= 2) {
      if (slice >= half && slice < 2 * half) {
#pragma unroll
        for (int i = 0; i < patch; ++i) sums[i][threadIdx.x] = acc[i];
      }
      __syncthreads();
      if (slice < half) {
#pragma unroll
        for (int i = 0; i < patch; ++i) acc[i] += sums[i][threadIdx.x + half * distance];
      }
    }
  }

  __device__ static void run(const Params &p) {
    u32 own = threadIdx.x, slice = 0, slices = Sliced ? p.slices.value : 1;
    if constexpr (Sliced) {
      u32 team = p.patches.quotient(own);
      slice = p.slices.remainder(team), own = p.slices.quotient(team) * u32(p.patches.value) + p.patches.remainder(own);
    }
    u32 index = blockIdx.x * u32(p.per_block) + own;
    bool active = own < p.per_block && index < p.count;
    if (!active) index = 0, slice = slices;
    u32 line = p.across.quotient(index);
    auto all = p.job.matrices(p.down.quotient(line));
    i64 whole_k = p.last.k_of(p.down.quotient(line), p.job.k);
    i64 m0 = p.down.remainder(line), n0 = i64(p.across.remainder(index)) * (NVector ? ThreadN : 1);
    auto row = [&](int i) { return m0 + i * i64(p.down.value); };
    auto column = [&](int j) { return n0 + j * (NVector ? 1 : i64(p.across.value)); };

    // A row or column beyond the last repeats it, and is not stored.
    const Element *a[ThreadM], *b[ThreadN];
#pragma unroll
    for (int i = 0; i < ThreadM; ++i) a[i] = all.a.at(min(row(i), p.job.m - 1), 0);
#pragma unroll
    for (int j = 0; j < ThreadN; ++j) b[j] = all.b.at(min(column(j), p.job.n - 1), 0);

    Vec<T, ThreadN> acc[ThreadM] = {};
    Totals<T, patch, PromotionInterval, false> totals;
    i64 k = active ? slice * Step : whole_k;
    int stride = slices * Step;
#pragma unroll 1
    do {
      i64 end = PromotionInterval ? min(k + PromotionInterval * stride, whole_k) : whole_k;
#pragma unroll((patch > 4 ? 4 : 8) / Step)
      for (; k < end; k += stride) {
        Vec<Element, Step> as[ThreadM], bs[ThreadN];
        Vec<Element, ThreadN> lines[Step];
#pragma unroll
        for (int i = 0; i < ThreadM; ++i) as[i] = along_k<KVectorA>(a[i], k, all.a.column);
#pragma unroll
        for (int i = 0; i < (NVector ? Step : ThreadN); ++i) {
          if constexpr (NVector) lines[i] = load_run<ThreadN>(b[0] + (k + i) * all.b.column);
          else bs[i] = along_k<KVectorB>(b[i], k, all.b.column);
        }
#pragma unroll
        for (int term = 0; term < Step * patch; ++term) {
          int d = term / patch, i = term % patch / ThreadN, j = term % ThreadN;
          T &sum = acc[i].at[j];
          sum = fma(convert<T>(as[i].at[d]), convert<T>(NVector ? lines[d].at[j] : bs[j].at[d]), sum);
        }
      }
      totals.promote(acc[0].at);
    } while (PromotionInterval && k < whole_k);
    totals.finish(acc[0].at);
    if constexpr (Sliced) add_slices(acc[0].at, slice, slices, p.patches.value);
    if (slice > 0) return;

    // The whole patch is finished before any is stored, so that the loads of a bias or residual overlap.
    constexpr int vector = NVector ? ThreadN : 1;
    Vec<T, vector> results[patch / vector];
#pragma unroll
    for (int i = 0; i < patch; i += vector) {
      typename Job::Row to(p.job, all, row(i / ThreadN), column(i % ThreadN));
#pragma unroll
      for (int j = 0; j < vector; ++j) results[i / vector].at[j] = acc[i / ThreadN].at[i % ThreadN + j];
      results[i / vector] = to.apply(0, results[i / vector]);
    }
#pragma unroll
    for (int i = 0; i < patch; i += vector)
      typename Job::Row(p.job, all, row(i / ThreadN), column(i % ThreadN)).store_vector(0, results[i / vector]);
  }
};

}  // namespace gk
