// Attention for any type, layout and head size: out = softmax(scale q kᵀ + mask) v.
//
// A warp takes one query and 128 columns of its result, by online softmax. Each lane scores one of 32 keys, and then
// all accumulate those keys' values. float32 is computed in float64.
//
// Limited by the loads, since nothing is shared between queries.
#pragma once
#include "attention/tile_list.cuh"
#include "common/kernel.cuh"
#include "common/promotion.cuh"
#include "common/team.cuh"

namespace gk {

template <class Config> struct AttentionNaive {
  using Job = AttentionJob<Config>;
  static constexpr int threads = 128, columns = 4;
  using T = typename Job::T;
  using C = pick<is_half<T>, f32, f64>;
  using Warp = LaneReduction<32>;

  struct Params {
    Job job;
    i64 count;
    Divisor chunks;
    pick<Job::ragged, TileList, DenseTiles> list;  // of single queries
  };

  // The scaled and masked score, from the dot product of query i and key j.
  __device__ static C score_of(const Job &job, C product, const VisibleRange<i64> &visible, i64 batch, i64 head, i64 i,
                               i64 j) {
    if (i >= job.queries || j < visible.begin(i) || j >= visible.end(i)) return -infinity<C>();
    if constexpr (same<typename Job::Mask, NoMask>) return job.scaled(product);
    else return Job::masked(job.scaled(product), *job.mask.at(batch, head, i, j));
  }

  __device__ static void run(const Params &p) {
    const Job &job = p.job;
    u64 index = u64(blockIdx.x) * (threads / 32) + threadIdx.x / 32;
    if (index >= p.count) return;
    int lane = threadIdx.x % 32;
    u64 row = p.chunks.quotient(index), head;
    i64 column0, i, batch, kv;
    VisibleRange<i64> visible;
    Sequence sequence;
    bool invalid = false;
    if constexpr (Job::ragged) {
      if (row >= p.list.count()) return;
      RaggedTile work = p.list[row];
      sequence = work.sequence, head = work.head, i = work.tile, batch = sequence.first_query;
      column0 = p.chunks.remainder(index) * 32 * columns + lane, kv = job.group.quotient(head);
      visible = job.template visible<i64>(sequence);
      if ((invalid = job.lacks_keys(sequence, visible.begin(i), visible.end(i)))) visible.valid = 0;
    } else {
      u64 outer = p.list.tiles.quotient(row);
      head = p.list.heads.remainder(outer);
      column0 = p.chunks.remainder(index) * 32 * columns + lane, i = p.list.tiles.remainder(row);
      batch = p.list.heads.quotient(outer), kv = job.group.quotient(head);
      visible = job.template visible<i64>(batch);
    }
    auto element = [&](const Heads<const typename Job::Cache> &heads, i64 key, i64 column) {
      if constexpr (Job::ragged) return convert<C>(job.row_of(heads, sequence, kv, key)[column * heads.column]);
      else return convert<C>(*heads.at(batch, kv, key, column));
    };

    C row_max = -infinity<C>();
    CompensatedSum<C> row_sum, acc[columns];
    for (i64 first = visible.begin(i); first < visible.end(i); first += 32) {
      int count = min(visible.end(i) - first, i64(32));
      C dot = 0;
      for (i64 d = 0; d < job.head_dim && lane < count; ++d)
        dot += convert<C>(*job.q.at(batch, head, i, d)) * element(job.k, first + lane, d);
      if constexpr (is_fp8<typename Job::Cache>) dot *= job.k_scale.of(kv);
      C score = score_of(job, dot, visible, batch, head, i, first + lane), new_max = fmax(row_max, Warp::max(score));
      C prob = exp_below(new_max, score), rescale = exp_below(new_max, row_max);
      row_max = new_max, row_sum.scale(rescale), row_sum.add(Warp::sum(prob));
      if constexpr (Job::drops) prob *= job.keeps(batch, head, i, first + lane - visible.begin(0));
      C parts[columns] = {};
      for (int j = 0; j < count; ++j) {
        C other_prob = __shfl_sync(~0u, prob, j);
#pragma unroll
        for (int c = 0; c < columns; ++c)
          if (column0 + 32 * c < job.head_dim_v) parts[c] += other_prob * element(job.v, first + j, column0 + 32 * c);
      }
#pragma unroll
      for (int c = 0; c < columns; ++c) acc[c].scale(rescale), acc[c].add(parts[c]);
    }
    if constexpr (is_fp8<typename Job::Cache>) {
#pragma unroll
      for (auto &sum : acc) sum.scale(job.v_scale.of(kv));
    }
    C denominator = invalid ? not_a_number<C>() : row_sum.value();
    if constexpr (Job::extended) denominator = job.finish_row(row_max, denominator, batch, head, i, column0 == 0);
#pragma unroll
    for (int c = 0; c < columns; ++c)
      if (column0 + 32 * c < job.head_dim_v)
        *job.out.at(batch, head, i, column0 + 32 * c) = convert<T>(denominator == 0 ? 0 : acc[c].value() / denominator);
  }
};

}  // namespace gk
