// Split-KV's partial results: a row's attention over some of its keys, and how those merge.
#pragma once
#include "attention/softmax.cuh"

namespace gk {

// Four columns of one, not yet normalised. In memory it is a row of accumulators, and then its maximum and row sum.
struct Partial {
  Vec<f32, 4> acc;
  f32 row_max, row_sum;

  __device__ static Partial empty() { return {{}, -infinity<f32>(), 0}; }

  __device__ static Partial read(const f32 *acc, const f32 *statistics) {
    auto both = load_run<2>(statistics);
    return {load_run<4>(acc), both.at[0], both.at[1]};
  }

  // Adds a partial result whose maximum is no higher.
  __device__ void add(const Partial &other, const Log2Scale &log2_scale) {
    f32 rescale = log2_scale.rescale(other.row_max, row_max);
    row_sum = fma(other.row_sum, rescale, row_sum);
#pragma unroll
    for (int i = 0; i < 4; ++i) acc.at[i] = fma(other.acc.at[i], rescale, acc.at[i]);
  }

  template <int Count, class Get> __device__ static Partial merge(const Log2Scale &log2_scale, Get get) {
    Partial each[Count], all = empty();
#pragma unroll
    for (int i = 0; i < Count; ++i) each[i] = get(i), all.row_max = fmax(all.row_max, each[i].row_max);
#pragma unroll
    for (int i = 0; i < Count; ++i) all.add(each[i], log2_scale);
    return Count == 1 ? each[0] : all;
  }

  template <class T> __device__ void store_normalized(T *to) const {
    Vec<f32, 4> result;
#pragma unroll
    for (int i = 0; i < 4; ++i) result.at[i] = row_sum == 0 ? 0 : acc.at[i] * approximate_reciprocal(row_sum);
    store<aligned>(to, result);
  }
};

// FlashAttention's PackGQA: a KV head's rows are the queries of all the heads that share it, with the head changing
// fastest.
template <class Job> struct PackedHeads {
  const Job &job;
  u32 batch, kv_head;

  __device__ PackedHeads(const Job &job, u32 index)
      : job(job), batch(job.kv_heads.quotient(index)), kv_head(job.kv_heads.remainder(index)) {}
  __device__ PackedHeads(const Job &job, u32 batch, u32 kv_head) : job(job), batch(batch), kv_head(kv_head) {}

  __device__ int query(u32 row) const { return job.group.quotient(row); }
  __device__ int head(u32 row) const { return kv_head * u32(job.group.value) + job.group.remainder(row); }
  template <class T> __device__ T *of(const Heads<T> &heads, u32 row) const {
    return heads.at(batch, kv_head * job.group.value + job.group.remainder(row), query(row));
  }

  // Stores four columns of a row, once all its keys have been merged. So a sink joins only once.
  template <class Column> __device__ void store(u32 row, Column column, const Partial &all) const {
    Partial last = all;
    if constexpr (Job::extended)
      last.row_sum = job.finish_row(Log2Scale(job).subtracted(all.row_max), all.row_sum, batch,
                                    kv_head * job.group.value + job.group.remainder(row), query(row), column == 0);
    last.store_normalized(of(job.out, row) + column);
  }
};

}  // namespace gk
