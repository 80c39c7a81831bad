// The kernels that come before and after the products of attention's backward pass on tensor cores.
//
// Limited by memory bandwidth.
#pragma once
#include "attention/backward_softmax.cuh"

namespace gk {

// Computes each query's delta and offset, and clears its float32 sums of dQ. A block takes 64 queries of a head, and
// eight lanes take one. The blocks go backwards, which leaves in L2 what the next kernel needs first.
template <class Config> struct AttentionBackwardPrepare : Config {
  using Config::HeadDimV;  // rounded up to 64
  using Config::SumColumns;
  using Config::Whole;  // the rows of the result are whole vectors
  using Job = BackwardJob<Config>;
  using T = typename Job::T;
  static constexpr int threads = 256, rows = 64, vectors = HeadDimV / 64;
  static constexpr f32 largest_lse = 2048;  // beyond it, float32 has too few bits left for the logarithm of the sum

  struct Params {
    Job job;
    DenseTiles list;
    BackwardState *state;
    f32 *sums;
  };

  __device__ static void run(const Params &p) {
    const Job &job = p.job;
    u32 index = gridDim.x - 1 - blockIdx.x, outer = p.list.tiles.quotient(index);
    u32 batch = p.list.heads.quotient(outer), head = p.list.heads.remainder(outer);
    int first = p.list.tiles.remainder(index) * rows + threadIdx.x / 8, column = threadIdx.x % 8 * 8;
    Vec<T, 8> outs[2][vectors] = {}, grads[2][vectors] = {};
    f32 lses[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int query = first + 32 * i;
      lses[i] = query < job.queries ? *job.lse.at(batch, head, query) : -infinity<f32>();
#pragma unroll
      for (int j = 0; j < vectors; ++j)
        if (query < job.queries && column + 64 * j < job.head_dim_v) {
          int count = job.head_dim_v - column - 64 * j;
          outs[i][j] = load<Whole ? aligned : gathered, 8>(job.out.at(batch, head, query) + column + 64 * j, 1, count);
          grads[i][j] =
              load<Whole ? aligned : gathered, 8>(job.grad.at(batch, head, query) + column + 64 * j, 1, count);
        }
    }
#pragma unroll
    for (int i = 0; i < rows * SumColumns; i += 4 * threads)
      store_aligned(p.sums + u64(index) * rows * SumColumns + i + 4 * threadIdx.x, Vec<f32, 4>{});
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int query = first + 32 * i;
      f32 dot = 0, lse = lses[i];
#pragma unroll
      for (int j = 0; j < 8 * vectors; ++j)
        dot = fma(widen(outs[i][j / 8].at[j % 8]), widen(grads[i][j / 8].at[j % 8]), dot);
      dot = LaneReduction<8>::sum(dot);
      if (column != 0) continue;
      bool blind = lse == -infinity<f32>();
      f32 delta = blind ? 0 : job.delta_of(dot, batch, head, query);
      job.offsets[u64(index) * rows + query % rows] = blind ? infinity<f32>() : lse * log2_e;
      job.deltas[u64(index) * rows + query % rows] = delta;
      if (!blind && fabs(lse) > largest_lse) p.state->has_bases = 1;
      if (job.sink_size && query < job.queries)
        *job.sink_terms.at(batch, head, query) = blind ? 0 : -exp(job.sink_of(head) - lse) * delta;
    }
  }
};

// Adds up the splits of dK and dV, in order. A thread takes four columns of one or the other.
template <class Config> struct AttentionBackwardMerge {
  using Job = BackwardJob<Config>;
  static constexpr int threads = 256;

  struct Params {
    Job job;
    i64 count;
    Divisor vectors, keys;
  };

  __device__ static void run(const Params &p) {
    const Job &job = p.job;
    u32 index = blockIdx.x * threads + threadIdx.x, row = p.vectors.quotient(index), outer = p.keys.quotient(row);
    if (index >= p.count) return;
    u32 batch = job.kv_heads.quotient(outer), head = job.kv_heads.remainder(outer), key = p.keys.remainder(row);
    int column = 4 * p.vectors.remainder(index), key_columns = (job.head_dim + 3) & -4, splits = job.splits.value;
    bool of_values = column >= key_columns;
    if (of_values) column -= key_columns;
    const auto &from = of_values ? job.partial_dv : job.partial_dk;
    Vec<f32, 4> total = {};
#pragma unroll 4
    for (int split = 0; split < splits; ++split) {
      auto part = load_aligned<4>(from.at(batch, head * splits + split, key) + column);
#pragma unroll
      for (int i = 0; i < 4; ++i) total.at[i] += part.at[i];
    }
    store<aligned>((of_values ? job.dv : job.dk).at(batch, head, key) + column, total);
  }
};

}  // namespace gk
