// Merges the partial results that attention/tiled.cuh leaves where it splits the keys, in a fixed order.
//
// Lanes neighbouring lanes take one vector of a row, and share its splits. Limited by latency.
#pragma once
#include "attention/ragged.cuh"
#include "common/kernel.cuh"

namespace gk {

// A row's splits lie one after another. Each has its accumulators, and ends with its maximum and its sum.
template <class C> struct SplitRows {
  Heads<C> partials;
  Divisor splits;
  i64 pitch;

  __device__ C *at(i64 batch, i64 head, i64 query, i64 split) const {
    return partials.at(batch, head, query) + split * pitch;
  }
};

template <class Config> struct AttentionTiledMerge {
  using Job = AttentionJob<Config>;
  using T = typename Job::T;
  using C = compute_t<T>;
  static constexpr int threads = 128, lanes = Config::Lanes, width = 16 / sizeof(C);
  using Lanes = LaneReduction<lanes>;

  struct Params {
    Job job;
    SplitRows<C> split;
    i64 items;
    Divisor vectors, queries, heads;
  };

  __device__ static void run(const Params &p) {
    const Job &job = p.job;
    u32 wanted = blockIdx.x * (threads / lanes) + threadIdx.x / lanes, item = min(wanted, u32(p.items - 1));
    u32 row = p.vectors.quotient(item), column = p.vectors.remainder(item) * width, query = p.queries.remainder(row);
    u32 batch = p.heads.quotient(p.queries.quotient(row)), head = p.heads.remainder(p.queries.quotient(row));
    bool listed = true;
    if constexpr (Job::ragged) {
      if (job.q_offsets.size) {
        i64 end = job.q_offsets.at(job.valid_sequences());
        listed = query >= job.q_offsets.at(0) && query < end;
      }
    }
    int splits = listed ? p.split.splits.value : 0;
    auto statistics = [&](int i) { return load_run<2>(p.split.at(batch, head, query, i + 1) - 2); };
    C row_max = -infinity<C>(), row_sum = 0;
#pragma unroll 4
    for (int i = threadIdx.x % lanes; i < splits; i += lanes) row_max = fmax(row_max, statistics(i).at[0]);
    row_max = Lanes::max(row_max);
    Vec<C, width> acc = {};
#pragma unroll 4
    for (int i = threadIdx.x % lanes; i < splits; i += lanes) {
      auto part = load_run<width>(p.split.at(batch, head, query, i) + column);
      C rescale = exp_below(row_max, statistics(i).at[0]);
      row_sum = fma(statistics(i).at[1], rescale, row_sum);
#pragma unroll
      for (int j = 0; j < width; ++j) acc.at[j] = fma(part.at[j], rescale, acc.at[j]);
    }
    bool stores = listed && wanted == item && threadIdx.x % lanes == 0;
    row_sum = Lanes::sum(row_sum);
    if constexpr (Job::extended) row_sum = job.finish_row(row_max, row_sum, batch, head, query, stores && column == 0);
#pragma unroll
    for (int j = 0; j < width; ++j) {
      C total = Lanes::sum(acc.at[j]);
      if (stores && column + j < job.head_dim_v)
        *job.out.at(batch, head, query, column + j) = convert<T>(row_sum == 0 ? 0 : divide(total, row_sum));
    }
  }
};

}  // namespace gk
