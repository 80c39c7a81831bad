// Attention's backward pass on mma.sync, for 16-bit types. attention/backward_job.cuh has the formulas.
//
// One launch gives dQ: a warp keeps 16 queries, and tiles of keys stream past through cp.async. Another gives dK and
// dV, with the roles exchanged. That takes seven products in place of five, but no atomics, so the bits repeat. Wide
// heads take a launch each for dK and dV, whose accumulators would not fit the registers together. Above 256 columns,
// Chunks warps compute the same scores, and each takes some of a gradient's columns.
//
// Limited by the bandwidth of shared memory.
#pragma once
#include "attention/backward_softmax.cuh"
#include "common/copy.cuh"
#include "common/mma.cuh"

namespace gk {

// The statistics are computed only if the log-sum-exp cannot serve.
enum BackwardPart { statistics_part, dq_part, dk_part, dv_part, dk_dv_part };

template <class Config> struct AttentionBackwardMma : Config {
  using Config::HeadDim, Config::HeadDimV;  // rounded up to 16
  using Config::Warps, Config::Chunks, Config::TileN, Config::PromotionInterval;
  using Job = BackwardJob<Config>;
  using T = typename Job::T;

  static constexpr BackwardPart part = BackwardPart(Config::Part);
  static constexpr bool by_keys = part >= dk_part, gives_dv = part >= dv_part,
                        needs_ds = part != statistics_part && part != dv_part;
  static constexpr int threads = 32 * Warps * Chunks, rows = 16 * Warps;
  static constexpr int columns = needs_ds ? HeadDim / Chunks : 16, v_columns = gives_dv ? HeadDimV / Chunks : 16;
  using Softmax = SoftmaxGradient<Job, TileN, by_keys>;

  // Rows of Q and dO, or of K and V.
  template <int Rows> struct Operands {
    using First = HeadTile<T, Rows, HeadDim>;
    using Second = HeadTile<T, Rows, HeadDimV>;
    u8 first[First::bytes], second[Second::bytes];
  };
  using Kept = Operands<rows>;
  using Streamed = Operands<TileN>;

  struct Shared {
    Kept kept;
    Streamed stages[2];
    f32 offsets[2][TileN], deltas[2][TileN];
  };

  struct Params {
    Job job;
    typename Job::List list;
    i64 count;
    const BackwardState *state;
  };

  __device__ static int warp_row() { return (Chunks > 1 ? threadIdx.x / 32 % Warps : threadIdx.x / 32) * 16; }
  __device__ static int chunk() { return Chunks > 1 ? threadIdx.x / (32 * Warps) : 0; }

  // Starts copying a tile's rows from `begin` up to `end`. The others become zero.
  template <class Tile, int Columns>
  __device__ static void copy(u8 *smem, const T *from, i64 pitch, int begin, int end, int columns) {
    int column = threadIdx.x % 8 * 8;
#pragma unroll 1
    for (int row = threadIdx.x / 8; row < Tile::ColumnTile::rows; row += threads / 8) {
#pragma unroll
      for (int j = 0; j < Columns; j += 64)
        if (j + 64 <= Columns || j + column < Columns)
          cp_async_16(smem + j / 64 * Tile::ColumnTile::bytes + swizzled(row * 128 + column * 2),
                      from + row * pitch + j + column,
                      row >= begin && row < end ? min(max(columns - j - column, 0), 8) * 2 : 0);
    }
  }

  template <bool OfKeys, int Rows>
  __device__ static void load(Operands<Rows> &to, const Job &job, const Extent &e, int head, int start) {
    const auto &first = OfKeys ? job.k : job.q, &second = OfKeys ? job.v : job.grad;
    int batch = e.batch + (OfKeys ? e.keys_at : 0), begin = OfKeys ? 0 : e.first - start,
        end = (OfKeys ? e.end_key() : e.end) - start;
    copy<typename Operands<Rows>::First, HeadDim>(to.first, first.at(batch, head, start), first.row, begin, end,
                                                  job.head_dim);
    if (part != statistics_part)
      copy<typename Operands<Rows>::Second, HeadDimV>(to.second, second.at(batch, head, start), second.row, begin, end,
                                                      job.head_dim_v);
  }

  template <class A, class B, int Columns>
  __device__ static void multiply(f32 (&acc)[TileN / 2], const u8 *a, const u8 *b) {
#pragma unroll
    for (int d = 0; d < Columns; d += 16) {
      auto fragment = A::fragment(a, warp_row(), d);
#pragma unroll
      for (int j = 0; j < TileN; j += 16) mma<T>(acc + j / 2, fragment, B::fragment(b, j, d));
    }
  }

  template <class B, int Count>
  __device__ static void accumulate(f32 (&acc)[Count], const f32 (&weights)[TileN / 2], const u8 *b) {
    b += chunk() * (Count / 32) * B::ColumnTile::bytes;
#pragma unroll
    for (int j = 0; j < TileN; j += 16) {
      auto fragment = OnlineSoftmax<TileN>::template fragment<T>(weights, j / 16);
#pragma unroll
      for (int d = 0; d < 2 * Count; d += 16) mma<T>(acc + d / 2, fragment, B::transposed_fragment(b, j, d));
    }
  }

  // The online softmax of a lane's own columns.
  __device__ static void add_scores(const f32 (&scores)[TileN / 2], ByRow &maxima, CompensatedSum<f32> (&sums)[2]) {
    ByRow old = maxima, added = {};
#pragma unroll
    for (int i = 0; i < TileN / 2; ++i) maxima.rows[row_of(i)] = fmax(maxima(i), scores[i]);
#pragma unroll
    for (int i = 0; i < TileN / 2; ++i) added.rows[row_of(i)] += exp_below(maxima(i), scores[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row)
      sums[row].scale(exp_below(maxima.rows[row], old.rows[row])), sums[row].add(added.rows[row]);
  }

  template <int Count>
  __device__ static void store_keys(const Job &job, const BackwardTile &work, const f32 (&acc)[Count], f32 factor,
                                    const Heads<T> &whole, const Heads<f32> &partial, int width) {
    int key = work.start + warp_row(), first = chunk() * 2 * Count, count = work.extent.end_key() - key,
        batch = work.extent.batch + work.extent.keys_at;
    if (job.splits.value == 1)
      store_fragment(acc, factor, whole.at(batch, work.head, key) + first, whole.row, count, width - first);
    else
      store_fragment(acc, factor, partial.at(batch, work.head, key) + first, partial.row, count,
                     width - first + 3 & -4);
  }

  __device__ static void take(const Job &job, const BackwardTile &work, const Softmax &softmax) {
    Shared &s = *reinterpret_cast<Shared *>(dynamic_shared);
    const Extent &e = work.extent;
    int last = min(work.start + rows, by_keys ? e.end_key() : e.end) - 1, row = work.start + warp_row();
    if (last < work.start) return;
    int begin =
        by_keys ? e.first_query(work.start) & -16 : e.first_key() + (e.visible.begin(work.start) - e.first_key() & -16);
    int end = by_keys ? e.end_query(last) : e.visible.end(last), heads = by_keys ? job.heads_per_split : 1;
    int first_head = by_keys ? work.head * heads : job.group.quotient(u32(work.head));
    int unmasked_begin = by_keys ? e.first_query(row + 15) : e.visible.begin(row + 15);
    int unmasked_end = by_keys ? e.end_query(row) : e.visible.end(row);

    auto load_stage = [&](int stage, int head, int start) {
      load<!by_keys>(s.stages[stage], job, e, head, start);
      if (int query = start + threadIdx.x; by_keys && threadIdx.x < TileN) {
        i64 at = job.statistics_at(e.batch, head, query);
        cp_async_element(s.offsets[stage] + threadIdx.x, job.offsets + at, query >= e.first && query < e.end);
        cp_async_element(s.deltas[stage] + threadIdx.x, job.deltas + at, query >= e.first && query < e.end);
      }
    };
    load<by_keys>(s.kept, job, e, by_keys ? job.splits.quotient(u32(work.head)) : work.head, work.start);
    if (begin < end) load_stage(0, first_head, begin);
    cp_async_commit();

    ByRow offsets, deltas, maxima = {-infinity<f32>(), -infinity<f32>()};
    CompensatedSum<f32> sums[2];
#pragma unroll
    for (int i = 0; i < 2 * !by_keys; ++i) {
      int query = row + threadIdx.x % 32 / 4 + 8 * i;
      i64 at = job.statistics_at(e.batch, work.head, query);
      offsets.rows[i] = query <= last ? job.offsets[at] : 0, deltas.rows[i] = query <= last ? job.deltas[at] : 0;
    }
    f32 acc[columns / 2] = {}, dv[v_columns / 2] = {};  // the first is dQ or dK
    Totals<f32, columns / 2, needs_ds ? PromotionInterval : 0, true> totals;
    Totals<f32, v_columns / 2, gives_dv ? PromotionInterval : 0, true> dv_totals;

#pragma unroll 1
    for (int start = begin, head = first_head, step = 0; start < end; ++step) {
      typename Softmax::Place at = {e, by_keys ? head : work.head, row, start,
                                    start < unmasked_begin || start + TileN > unmasked_end};
      if (++head == first_head + heads) head = first_head, start += TileN;
      softmax.find_bits(at);
      cp_async_wait(), __syncthreads();
      if (start < end) load_stage(step % 2 ^ 1, head, start);
      cp_async_commit();

      const Streamed &stage = s.stages[step % 2];
      f32 scores[TileN / 2] = {}, dp[TileN / 2] = {};
      multiply<typename Kept::First, typename Streamed::First, HeadDim>(scores, s.kept.first, stage.first);
      if constexpr (needs_ds)
        multiply<typename Kept::Second, typename Streamed::Second, HeadDimV>(dp, s.kept.second, stage.second);
      if constexpr (part == statistics_part)
        softmax.template score<0, TileN / 2>(scores, dp, at), add_scores(scores, maxima, sums);
      else if constexpr (by_keys)
        softmax.template apply<0, TileN / 2>(scores, dp, at, ByColumn<TileN>(s.offsets[step % 2]),
                                             ByColumn<TileN>(s.deltas[step % 2]));
      else softmax.template apply<0, TileN / 2>(scores, dp, at, offsets, deltas);
      if constexpr (gives_dv) accumulate<typename Streamed::Second>(dv, scores, stage.second);
      if constexpr (needs_ds) accumulate<typename Streamed::First>(acc, dp, stage.first);
      if (totals.due(step + 1) || dv_totals.due(step + 1)) totals.promote(acc), dv_totals.promote(dv);
    }
    totals.finish(acc), dv_totals.finish(dv);
    cp_async_wait(), __syncthreads();

    if constexpr (part == statistics_part) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        int query = row + threadIdx.x % 32 / 4 + 8 * i;
        f32 row_max = LaneReduction<4>::max(maxima.rows[i]);
        f32 row_sum = LaneReduction<4>::sum(sums[i].value() * exp_below(row_max, maxima.rows[i]));
        job.store_statistics(row_max, row_sum, deltas.rows[i], log2_e, e.batch, work.head, query,
                             query <= last && first_column() == 0);
      }
    }
    if constexpr (part == dq_part)
      store_fragment(acc, job.scale, job.dq.at(e.batch, work.head, row) + chunk() * columns, job.dq.row, e.end - row,
                     job.head_dim - chunk() * columns);
    if constexpr (by_keys && needs_ds) store_keys(job, work, acc, job.scale, job.dk, job.partial_dk, job.head_dim);
    if constexpr (gives_dv) store_keys(job, work, dv, job.gain(), job.dv, job.partial_dv, job.head_dim_v);
  }

  __device__ static void run(const Params &p) {
    Softmax softmax(p.job, p.state->has_bases);
    if (part == statistics_part && !softmax.has_bases) return;
#pragma unroll 1
    for (u32 index = blockIdx.x; index < p.job.count(p.list, p.count); index += gridDim.x) {
      take(p.job, p.job.template locate<by_keys>(p.list, index, rows), softmax);
      if (part != statistics_part) break;  // only that has fewer blocks than tiles
    }
  }
};

}  // namespace gk
