// The attention of a decoding step in one launch: the norms of q and k, rotary, the cache's write, and attention of one
// query over its sequence's pages, by attention/mma.cuh's main loop.
//
// A cluster takes one KV head of a sequence, and splits its old keys. Those are loaded before the PDL wait. The new key
// never makes the round trip through the cache: it joins as one more partial result, after the splits have merged.
//
// Limited by latency for short sequences, and by memory bandwidth for many.
#pragma once
#include "attention/ragged_mma.cuh"

namespace gk {

template <class Config> struct AttentionStep : AttentionRaggedMma<Config> {
  using Mma = AttentionRaggedMma<Config>;
  using Job = typename Mma::Job;
  using T = typename Mma::T;
  using Vector = Vec<T, 8>;
  using Angles = Vec<f32, 8>;
  using Config::Group, Config::HeadDim, Config::Normed, Config::Pairs, Mma::threads;

  // The rows are the group's queries, then the key, then the value. So many lanes share one.
  static constexpr int key_row = Group, value_row = Group + 1, lanes = HeadDim <= 64 ? 8 : HeadDim <= 128 ? 16 : 32;
  static constexpr int rows_per_pass = threads / lanes, passes = value_row / rows_per_pass + 1;

  struct Params {
    Job job;
    Heads<const T> k, v;  // the new ones
    Matrix<const f32> cos, sin;
    i64 positions;
    const T *q_norm, *k_norm;
    f64 eps, offset;
    Divisor splits;
  };

  struct alignas(128) NewToken {  // so that the stages after it are aligned too
    T key[HeadDim], value[HeadDim];
    f32 scores[Group];
  };

  // Rotary pairs each of the first Pairs columns with the one that is so many further on.
  __device__ static int column() { return min(int(threadIdx.x % lanes * 8), HeadDim - 8); }
  __device__ static int partner() { return column() < Pairs ? column() + Pairs : column() - Pairs; }
  __device__ static bool has_column() { return threadIdx.x % lanes * 8 < HeadDim; }
  __device__ static int row_in(int pass) { return pass * rows_per_pass + threadIdx.x / lanes; }

  __device__ static f32 dot(const Vector &a, const Vector &b) {
    f32 sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = fma(widen(a.at[i]), widen(b.at[i]), sum);
    return LaneReduction<lanes>::sum(has_column() ? sum : 0);
  }

  __device__ static Vector normalized(const Params &p, Vector run, f32 factor, const Vector &weights) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      run.at[i] = convert<T>(product(widen(run.at[i]), factor) * (f32(p.offset) + widen(weights.at[i])));
    return run;
  }

  // This lane's part of a row, as attention takes it. By a whole warp.
  __device__ static Vector prepared(const Params &p, const PackedHeads<Job> &rows, int row, const Angles &cos,
                                    const Angles &sin) {
    const T *from = row < Group ? rows.of(p.job.q, row) : (row == key_row ? p.k : p.v).at(rows.batch, rows.kv_head, 0);
    Vector given = load_aligned<8>(from + column()), own = given, other = load_aligned<8>(from + partner());
    if constexpr (Normed) {
      const T *weights = row < Group ? p.q_norm : p.k_norm;
      Vector own_weights = load_aligned<8>(weights + column()), other_weights = load_aligned<8>(weights + partner());
      f32 factor = inverse_root(divide(dot(own, own), f32(HeadDim)) + f32(p.eps));
      own = normalized(p, own, factor, own_weights), other = normalized(p, other, factor, other_weights);
    }
    if (column() < 2 * Pairs) {
      f32 sign = column() < Pairs ? -1 : 1;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        own.at[i] = convert<T>(fma(widen(own.at[i]), cos.at[i], sign * widen(other.at[i]) * sin.at[i]));
    }
    return select(row > key_row, given, own);
  }

  __device__ static void run(const Params &p) {
    __shared__ NewToken token;
    release_next_kernel();
    const Job &job = p.job;
    u32 splits = p.splits.value, split = p.splits.remainder(blockIdx.x);
    PackedHeads<Job> rows(job, p.splits.quotient(blockIdx.x));
    Sequence sequence = job.sequence(rows.batch);
    auto visible = job.template visible<int>(sequence);
    int position = max(sequence.keys - 1, 0), begin = visible.begin(0);
    int per_split = (u32(max(position - begin, 0)) + 16 * splits - 1) / (16 * splits) * 16;
    begin += split * per_split;
    int end = min(position, begin + per_split);

    typename Mma::PagedKeys keys = {sequence.keys_at, rows.kv_head, job.page_size.quotient(u32(begin))};
    if (begin < end) keys.look_up(job, end);
    auto page = job.page_of(sequence.keys_at, position);
    int angle = column() % Pairs, table_row = min(i64(position), p.positions - 1);
    Angles cos = load_aligned<8>(p.cos.at(table_row, 0) + angle), sin = load_aligned<8>(p.sin.at(table_row, 0) + angle);
    if (Normed && threadIdx.x < 2) Mma::template prefetch_row<HeadDim>(threadIdx.x ? p.k_norm : p.q_norm);

    auto prepare_token = [&] {
      bool found = job.is_page(page), writes = found && split == 0 && sequence.keys > 0;
      for (int i = threadIdx.x; i < Mma::Q::bytes / 16; i += threads)
        store_run(reinterpret_cast<u32 *>(dynamic_shared) + 4 * i, Vec<u32, 4>{});
      __syncthreads();
      await_previous_kernel();
      Vector runs[passes];
#pragma unroll
      for (int pass = 0; pass < passes; ++pass) runs[pass] = prepared(p, rows, row_in(pass), cos, sin);
#pragma unroll
      for (int pass = 0; pass < passes; ++pass) {
        int row = row_in(pass);
        if (row > value_row || !has_column()) continue;
        using Tile = typename Mma::Q::ColumnTile;
        u8 *query = dynamic_shared + column() / 64 * Tile::bytes + Tile::offset(row, column() % 64);
        store_run(row < Group ? reinterpret_cast<T *>(query) : (row == key_row ? token.key : token.value) + column(),
                  runs[pass]);
        if (row < Group || !writes) continue;
        const T *slot = (row == key_row ? job.k : job.v).at(page, rows.kv_head, job.page_size.remainder(u32(position)));
        store_aligned(const_cast<T *>(slot) + column(), runs[pass]);
      }
      __syncthreads();
#pragma unroll
      for (int pass = 0; pass < passes; ++pass) {
        f32 score = dot(runs[pass], load_run<8>(token.key + column()));
        if (Log2Scale(job).prescaled) score = job.scaled(score);
        if (row_in(pass) < Group && threadIdx.x % lanes == 0)
          token.scores[row_in(pass)] = found ? score : not_a_number<f32>();
      }
    };

    auto merge = [&](const Log2Scale &log2_scale) {
      auto finish = [&](int row, int column, const Partial &old) {
        Partial last = {{}, token.scores[row], 1};
#pragma unroll
        for (int i = 0; i < 4; ++i) last.acc.at[i] = widen(token.value[column + i]);
        Partial all = Partial::merge<2>(log2_scale, [&](int i) { return i ? last : old; });
        rows.store(row, column, sequence.keys > 0 ? all : Partial::empty());
      };
#if __CUDA_ARCH__ >= 900
      if (splits > 1) return Mma::merge_in_cluster(p.splits, log2_scale, Group, finish);
#endif
      Mma::merge_warps(log2_scale, Group, finish);
    };
    Mma::attend(rows, 0, Group, visible, begin, end, keys, merge, prepare_token);
  }
};

}  // namespace gk
