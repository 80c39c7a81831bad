// Attention's backward pass on the CUDA cores, for any type, layout and head size. attention/backward_job.cuh has the
// formulas.
//
// In one launch a block takes 64 queries, and goes through their keys twice: for the statistics, which float32's
// log-sum-exp is too coarse to give, and for dQ. In the next, ByKeys, it takes 64 keys, for dK and dV. A thread has 4
// by 4 of a tile's scores, and a block has Columns of the results. There are no atomics, so the bits repeat.
//
// Limited by the bandwidth of shared memory.
#pragma once
#include "attention/backward_job.cuh"
#include "common/copy.cuh"
#include "common/promotion.cuh"

namespace gk {

template <class Config> struct AttentionBackwardTiled : Config {
  using Config::ByKeys, Config::Columns, Config::PromotionInterval;
  using Job = BackwardJob<Config>;
  using T = typename Job::T;
  using C = typename Job::C;

  static constexpr int threads = 256, resident = 1, tile = 64, width = 16 / sizeof(C), slice = 8 * width;
  static constexpr int thread_columns = Columns / 16;
  using Scores = C[4][4];
  using Acc = C[4][thread_columns];

  struct Params {
    Job job;
    typename Job::List list;
    i64 count;
    Divisor chunks;
  };

  // The padding avoids bank conflicts between neighbouring rows.
  struct Shared {
    union {
      C slices[2][tile][slice + width], lines[slice][Columns];
    } operands;
    C weights[tile][tile + width];
  };

  // Where a thread's scores are in the tile, and its results in the block's columns.
  __device__ static int row(int i) { return threadIdx.x / 16 + 16 * i; }
  __device__ static int column(int j) { return threadIdx.x % 16 + 16 * j; }
  __device__ static int result_column(int j) { return column(j / width) * width + j % width; }

  // Some rows of an array. Those from `count` on are zeros.
  struct Rows {
    const T *first;
    i64 pitch, step;
    int count;

    template <int Count, int Lines, int Pitch>
    __device__ void copy(C (&to)[Lines][Pitch], int line0, i64 column0, i64 columns) const {
      int line = threadIdx.x / Count, along = threadIdx.x % Count,
          valid = column0 + along < columns ? count - line0 - line : 0;
      const T *from = first + (line0 + line) * pitch + (column0 + along) * step;
#pragma unroll
      for (int i = 0; i < Lines; i += threads / Count, from += threads / Count * pitch)
        cp_async_element(&to[line + i][along], from, i < valid);
    }
  };

  template <bool OfKeys>
  __device__ static Rows rows_of(const Heads<const T> &heads, const Extent &e, int head, int start) {
    return {heads.at(e.batch + (OfKeys ? e.keys_at : 0), head, start), heads.row, heads.column,
            (OfKeys ? e.end_key() : e.end) - start};
  }

  // a bᵀ. Each slice is first summed by itself, since short sums round less.
  __device__ static void multiply(Scores &products, Shared &s, const Rows &a, const Rows &b, i64 columns) {
#pragma unroll 1
    for (i64 first = 0; first < columns; first += slice) {
      __syncthreads();
      a.template copy<slice>(s.operands.slices[0], 0, first, columns),
          b.template copy<slice>(s.operands.slices[1], 0, first, columns);
      cp_async_commit(), cp_async_wait(), __syncthreads();
      Scores part = {};
#pragma unroll 2
      for (int d = 0; d < slice; d += width) {
        Vec<C, width> x[4], y[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          x[i] = load_run<width>(s.operands.slices[0][row(i)] + d),
          y[i] = load_run<width>(s.operands.slices[1][column(i)] + d);
#pragma unroll
        for (int n = 0; n < 16 * width; ++n) part[n / 4 % 4][n % 4] += x[n / 4 % 4].at[n / 16] * y[n % 4].at[n / 16];
      }
#pragma unroll
      for (int n = 0; n < 16; ++n) products[n / 4][n % 4] += part[n / 4][n % 4];
    }
  }

  // acc += weights b, in the block's columns.
  __device__ static void accumulate(Acc &acc, Shared &s, const Scores &weights, const Rows &b, i64 column0,
                                    i64 columns) {
    if (column0 >= columns) return;
    Acc part = {};
#pragma unroll 1
    for (int first = 0; first < tile; first += slice) {
      __syncthreads();
      b.template copy<Columns>(s.operands.lines, first, column0, columns);
#pragma unroll
      for (int n = 0; n < 16 && first == 0; ++n) s.weights[row(n / 4)][column(n % 4)] = weights[n / 4][n % 4];
      cp_async_commit(), cp_async_wait(), __syncthreads();
#pragma unroll 1
      for (int k = 0; k < slice; k += width) {
        Vec<C, width> x[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) x[i] = load_run<width>(s.weights[row(i)] + first + k);
#pragma unroll
        for (int n = 0; n < thread_columns; ++n) {
          int line = n % width, j = n / width * width;
          auto y = load_run<width>(s.operands.lines[k + line] + result_column(j));
#pragma unroll
          for (int m = 0; m < 4 * width; ++m) part[m / width][j + m % width] += x[m / width].at[line] * y.at[m % width];
        }
      }
    }
#pragma unroll
    for (int n = 0; n < 4 * thread_columns; ++n) acc[n % 4][n / 4] += part[n % 4][n / 4];
  }

  __device__ static bool sees(const Extent &e, int query, int key) {
    return (query < e.end) & (key >= e.visible.begin(query)) & (key < e.visible.end(query));
  }

  // The score of a product that has been scaled.
  __device__ static C masked(const Job &job, const Extent &e, C scaled, int head, int query, int key) {
    if (!sees(e, query, key)) return -infinity<C>();
    if constexpr (same<typename Job::Mask, NoMask>) return scaled;
    else return Job::masked(scaled, *job.mask.at(e.batch, head, query, key));
  }

  struct Statistics {
    C bases[4], offsets[4], deltas[4];  // of the thread's queries
  };

  __device__ static Statistics compute_statistics(const Job &job, Shared &s, const BackwardTile &work, int begin,
                                                  int end, bool stores) {
    const Extent &e = work.extent;
    Statistics found;
    CompensatedSum<C> sums[4];
#pragma unroll
    for (C &base : found.bases) base = -infinity<C>();
#pragma unroll 1
    for (int start = begin; start < end; start += tile) {
      Scores scores = {};
      multiply(scores, s, rows_of<false>(job.q, e, work.head, work.start),
               rows_of<true>(job.k, e, job.group.quotient(u32(work.head)), start), job.head_dim);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        C old = found.bases[i], added = 0;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          scores[i][j] =
              masked(job, e, rounded(job.scaled(scores[i][j])), work.head, work.start + row(i), start + column(j));
          found.bases[i] = fmax(found.bases[i], scores[i][j]);
        }
#pragma unroll
        for (C score : scores[i]) added += exp_below(found.bases[i], score);
        sums[i].scale(exp_below(found.bases[i], old)), sums[i].add(added);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      int query = min(work.start + row(i), e.end - 1);
      C dot = 0, own = found.bases[i];
      for (i64 j = column(0); j < job.head_dim_v; j += 16)
        dot += convert<C>(*job.out.at(e.batch, work.head, query, j)) *
               convert<C>(*job.grad.at(e.batch, work.head, query, j));
      found.bases[i] = LaneReduction<16>::max(own);
      found.deltas[i] = job.delta_of(LaneReduction<16>::sum(dot), e.batch, work.head, query);
      found.offsets[i] = job.store_statistics(
          found.bases[i], LaneReduction<16>::sum(sums[i].value() * exp_below(found.bases[i], own)), found.deltas[i], 1,
          e.batch, work.head, query, stores && work.start + row(i) < e.end && column(0) == 0);
    }
    return found;
  }

  __device__ static Statistics load_statistics(const Job &job, const Extent &e, int head, int start) {
    Statistics found;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      i64 at = job.statistics_at(e.batch, head, min(start + column(j), e.end - 1));
      found.bases[j] = job.bases[at], found.offsets[j] = job.offsets[at], found.deltas[j] = job.deltas[at];
    }
    return found;
  }

  // Keeps a score's last product out of an FMA, so that it has the same bits each time that it is computed.
  __device__ static C rounded(C score) { return rounded_sum(score, C(0)); }

  // Turns products into P and dS.
  __device__ static void gradients(const Job &job, const Extent &e, int head, int row0, int column0,
                                   const Statistics &of, Scores &p, Scores &dp) {
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      int i = n / 4, j = n % 4, own = ByKeys ? j : i;
      int query = ByKeys ? column0 + column(j) : row0 + row(i), key = ByKeys ? row0 + row(i) : column0 + column(j);
      C scaled = rounded(job.scaled(p[i][j])), gain = 1;
      C prob = exp(masked(job, e, scaled, head, query, key) - of.bases[own] - of.offsets[own]);
      if constexpr (Job::drops) gain = job.dropout().keeps(e.batch, head, query, key - e.first_key()) ? job.gain() : 0;
      C ds = prob * (dp[i][j] * gain - of.deltas[own]);
      if constexpr (Job::capped) scaled = divide(scaled, C(job.softcap)), ds *= fma(-scaled, scaled, C(1));
      p[i][j] = select(sees(e, query, key), prob * gain, C(0)), dp[i][j] = select(sees(e, query, key), ds, C(0));
    }
  }

  __device__ static void store(const Acc &acc, C factor, const Heads<T> &heads, T *first, int rows, i64 columns) {
#pragma unroll
    for (int n = 0; n < 4 * thread_columns; ++n)
      if (row(n % 4) < rows && result_column(n / 4) < columns)
        first[row(n % 4) * heads.row + result_column(n / 4) * heads.column] = convert<T>(acc[n % 4][n / 4] * factor);
  }

  __device__ static void run(const Params &p) {
    const Job &job = p.job;
    Shared &s = *reinterpret_cast<Shared *>(dynamic_shared);
    if (p.chunks.quotient(blockIdx.x) >= job.count(p.list, p.count)) return;
    BackwardTile work = job.template locate<ByKeys>(p.list, p.chunks.quotient(blockIdx.x), tile);
    const Extent &e = work.extent;
    i64 column0 = i64(p.chunks.remainder(blockIdx.x)) * Columns;
    int rows = min(tile, (ByKeys ? e.end_key() : e.end) - work.start), last = work.start + rows - 1;
    if (rows <= 0) return;
    int begin = ByKeys ? e.first_query(work.start) : e.visible.begin(work.start),
        end = ByKeys ? e.end_query(last) : e.visible.end(last);
    int heads = ByKeys ? job.group.value : 1,
        first_head = ByKeys ? work.head * heads : job.group.quotient(u32(work.head));
    Statistics statistics;
    if constexpr (!ByKeys) statistics = compute_statistics(job, s, work, begin, end, column0 == 0);

    Acc acc = {}, dv = {};  // the first is dQ or dK
    Totals<C, 4 * thread_columns, PromotionInterval, true> totals;
    Totals<C, 4 * thread_columns, ByKeys ? PromotionInterval : 0, true> dv_totals;
#pragma unroll 1
    for (int start = begin, head = first_head, step = 1; start < end; ++step) {
      Scores scores = {}, dp = {};
      Rows first = rows_of<!ByKeys>(ByKeys ? job.q : job.k, e, head, start),
           second = rows_of<!ByKeys>(ByKeys ? job.grad : job.v, e, head, start);
      multiply(scores, s, rows_of<ByKeys>(ByKeys ? job.k : job.q, e, work.head, work.start), first, job.head_dim);
      multiply(dp, s, rows_of<ByKeys>(ByKeys ? job.v : job.grad, e, work.head, work.start), second, job.head_dim_v);
      if constexpr (ByKeys) statistics = load_statistics(job, e, head, start);
      gradients(job, e, ByKeys ? head : work.head, work.start, start, statistics, scores, dp);
      accumulate(acc, s, dp, first, column0, job.head_dim);
      if constexpr (ByKeys) accumulate(dv, s, scores, second, column0, job.head_dim_v);
      if (totals.due(step)) totals.promote(acc[0]), dv_totals.promote(dv[0]);
      if (++head == first_head + heads) head = first_head, start += tile;
    }
    totals.finish(acc[0]), dv_totals.finish(dv[0]);

    const Heads<T> &to = ByKeys ? job.dk : job.dq;
    int batch = e.batch + (ByKeys ? e.keys_at : 0);
    store(acc, job.scale, to, to.at(batch, work.head, work.start, column0), rows, job.head_dim - column0);
    if constexpr (ByKeys)
      store(dv, 1, job.dv, job.dv.at(batch, work.head, work.start, column0), rows, job.head_dim_v - column0);
  }
};

}  // namespace gk
