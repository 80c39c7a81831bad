// FlashAttention-2 and Flash-Decoding on mma.sync, for all but float64: out = softmax(scale q kᵀ + mask) v.
//
// A block takes 16 rows for each of WarpsM. The rows are those of all the query heads of one KV head, which so read
// their keys once. All threads load tiles of k and v through a cp.async pipeline, and WarpsN warps each take
// KeysPerWarp of a tile. With few rows, as in decoding, the visible keys are also split over several blocks (split-KV).
// Their partial results are merged in a fixed order, through distributed shared memory or else through scratch and
// attention/merge.cuh. Where a warp cannot hold a whole row of the result, WarpsV warps compute the same scores, and
// each takes some of the columns. attention/products.cuh has what depends on the types.
//
// Limited by memory bandwidth with few rows, and by shared memory's with many.
#pragma once
#include "attention/partial.cuh"
#include "attention/products.cuh"
#include "common/copy.cuh"

namespace gk {

template <class Config> struct AttentionMma : Config {
  using Config::HeadDim, Config::HeadDimV;  // rounded up to whole fragments
  using Config::PairedMask, Config::PromotionInterval;
  using Config::WarpsM, Config::WarpsN, Config::WarpsV, Config::KeysPerWarp, Config::Stages;
  using Job = AttentionJob<Config>;

  static constexpr int threads = 32 * WarpsM * WarpsN * WarpsV, tile_rows = 16 * WarpsM,
                       tile_keys = KeysPerWarp * WarpsN;
  static constexpr int pitch = HeadDimV + 8, vectors = HeadDimV / 4, max_cluster = 8;
  static constexpr bool waits_itself = true;

  using T = typename Job::T;
  using Cache = typename Job::Cache;
  using Products = ProductsFor<Config>;
  using Q = typename Products::Q;
  using K = typename Products::K;
  using V = typename Products::V;
  using Softmax = OnlineSoftmax<KeysPerWarp>;
  using Mask = MaskFragment<Job, KeysPerWarp, PairedMask>;

  struct Params {
    Job job;
    i64 rows, cluster_merge;
    i64 prefetch_keys;  // that a block prefetches to L2 before its PDL wait
    Divisor splits, tiles;
    f32 *partials;  // by KV head, row and split
  };

  // Copies `count` rows of `columns` elements into a HeadTile. The rest becomes zero. row(i, pass) gives the address
  // of row i, which is the one that this thread copies in that pass.
  template <class S, int Columns, class Row> __device__ static void copy(u8 *smem, int count, int columns, Row row) {
    constexpr int size = sizeof(*row(0, 0)), vec = 16 / size, line = 8 * vec;
    int column = threadIdx.x % 8 * vec;
#pragma unroll
    for (int i = 0; i < S::ColumnTile::rows; i += threads / 8) {
      int tile_row = i + threadIdx.x / 8;
      if (S::ColumnTile::rows % (threads / 8) && tile_row >= S::ColumnTile::rows) break;
      auto from = row(tile_row, i / (threads / 8)) + column;
#pragma unroll
      for (int j = 0; j < Columns; j += line)
        if (j + line <= Columns || j + column < Columns) {
          u8 *to = smem + j / line * S::ColumnTile::bytes + swizzled(tile_row * 128 + column * size);
          u32 bytes = tile_row < count ? min(max(columns - j - column, 0), vec) * size : 0;
          if constexpr (Config::ReadOnce) cp_async_16_once(to, from + j, bytes);
          else cp_async_16(to, from + j, bytes);
        }
    }
  }

  template <int Columns> __device__ static void prefetch_row(const Cache *row) {
#pragma unroll
    for (int j = 0; j < Columns; j += 128 / sizeof(Cache)) prefetch_line_to_l2(row + j);
  }

  __device__ static u8 *stage_at(int stage) { return Products::stage_at(stage); }

  // Copies `count` keys and their values into a stage.
  template <class KeyRow, class ValueRow>
  __device__ static void copy_stage(const Job &job, u8 *stage, int count, KeyRow key_row, ValueRow value_row) {
    copy<K, HeadDim>(stage, count, job.head_dim, key_row);
    copy<V, HeadDimV>(stage + K::bytes, count, job.head_dim_v, value_row);
  }

  // The keys and values of one KV head of a sequence, if they are not in pages.
  struct StridedKeys {
    const Cache *k, *v;
    bool invalid = false;

    __device__ void load(const Job &job, u8 *stage, int key, int end) const {
      copy_stage(
          job, stage, end - key, [&](int i, int) { return k + (key + i) * job.k.row; },
          [&](int i, int) { return v + (key + i) * job.v.row; });
    }
  };

  __device__ static void copy_queries(const PackedHeads<Job> &rows, int m0, int valid) {
    copy<Q, HeadDim>(dynamic_shared, valid, rows.job.head_dim, [&](int i, int) { return rows.of(rows.job.q, m0 + i); });
  }

  __device__ static void run(const Params &p) {
    const Job &job = p.job;
    u32 split = p.splits.remainder(blockIdx.x), work_tile = p.splits.quotient(blockIdx.x), splits = p.splits.value;
    PackedHeads<Job> rows(job, p.tiles.quotient(work_tile));
    int m0 = (p.tiles.value - 1 - p.tiles.remainder(work_tile)) * tile_rows, valid = min(int(p.rows) - m0, tile_rows);
    const Cache *k = job.k.at(rows.batch, rows.kv_head, 0), *v = job.v.at(rows.batch, rows.kv_head, 0);
    VisibleRange<int> visible;
    int begin, end;
    auto find_keys = [&] {
      visible = job.template visible<int>(rows.batch);
      begin = visible.begin(rows.query(m0)), end = visible.end(rows.query(m0 + valid - 1));
      int per_split = (u32(max(end - begin, 0)) + 16 * splits - 1) / (16 * splits) * 16;
      begin += split * per_split, end = min(end, begin + per_split);
    };
    if (p.prefetch_keys) {  // if the previous kernel has yet to write the length, this only prefetches the wrong keys
      find_keys();
      for (int key = begin + threadIdx.x; key < min(end, begin + int(p.prefetch_keys)); key += threads)
        prefetch_row<HeadDim>(k + key * job.k.row), prefetch_row<HeadDimV>(v + key * job.v.row);
    }
    await_previous_kernel();
    copy_queries(rows, m0, valid);
    find_keys();
    attend(rows, m0, valid, visible, begin, end, StridedKeys{k, v},
           [&](const Log2Scale &log2_scale) { merge_splits(p, rows, log2_scale, m0, valid); });
  }

  // The main loop. It takes `valid` rows from m0 on, whose queries are being copied, through the keys from `begin` up
  // to `end`. It leaves each warp's partial results in shared memory, and calls merge(log2_scale). Queries that
  // come later than the first keys are stored by a call of late_queries().
  struct Nothing {
    __device__ void operator()() const {}
  };
  template <class Keys, class Merge, class LateQueries = Nothing>
  __device__ static void attend(const PackedHeads<Job> &rows, int m0, int valid, const VisibleRange<int> &visible,
                                int begin, int end, Keys keys, Merge merge, LateQueries late_queries = {}) {
    const Job &job = rows.job;
    int own_begin = begin;
    if (Job::drops && begin < end) begin = visible.on_draws(begin);
    auto load_stage = [&](int stage, int key) {
      if (key < end) keys.load(job, stage_at(stage), key, end);
      cp_async_commit();
    };
#pragma unroll 1
    for (int stage = 0; stage < Stages - 1; ++stage) load_stage(stage, begin + stage * tile_keys);
    late_queries();

    int warp = threadIdx.x / 32, warp_column = 0;
    if constexpr (WarpsV > 1) warp_column = warp / (WarpsM * WarpsN) * Products::columns, warp %= WarpsM * WarpsN;
    int warp_row = warp % WarpsM * 16, warp_key = warp / WarpsM * KeysPerWarp;
    u32 upper = m0 + min(warp_row + int(threadIdx.x % 32 / 4), valid - 1), lower = min(upper + 8, m0 + valid - 1);
    int begins[] = {visible.begin(rows.query(upper)), visible.begin(rows.query(lower))};
    int ends[] = {min(visible.end(rows.query(upper)), end), min(visible.end(rows.query(lower)), end)};
    if constexpr (Job::drops) begins[0] = max(begins[0], own_begin), begins[1] = max(begins[1], own_begin);
    Log2Scale log2_scale(job);
    Softmax softmax;
    softmax.reset();
    f32 acc[Products::columns / 2] = {};
    AccTotals<Products::columns, PromotionInterval> totals;
    Products products;
    if constexpr (Products::prepares) {
      cp_async_wait<Stages - 2>(), __syncthreads();
      products.prepare(job, rows.kv_head, warp_row);
    }

#pragma unroll 1
    for (int tile = begin, stage = 0; tile < end; tile += tile_keys, stage = stage == Stages - 1 ? 0 : stage + 1) {
      int key = tile + warp_key;
      Mask mask;
      if constexpr (Mask::present) mask.load(job, {rows.of(job.mask, upper), rows.of(job.mask, lower)}, key);
      cp_async_wait<Stages - 2>(), __syncthreads();
      load_stage(stage == 0 ? Stages - 1 : stage - 1, tile + (Stages - 1) * tile_keys);

      f32 scores[KeysPerWarp / 2] = {}, rescales[2];
      products.qk(scores, warp_row, stage, warp_key);
      Softmax::prescale(scores, job, log2_scale);
      if constexpr (Mask::present) mask.apply(scores);
      if (key + KeysPerWarp > ends[0]) Softmax::template mask_columns<false>(scores, ends[0] - key, ends[1] - key);
      if (key < begins[1]) Softmax::template mask_columns<true>(scores, begins[0] - key, begins[1] - key);
      if (softmax.update(scores, log2_scale, rescales)) scale_rows(acc, rescales), totals.rescale(rescales);
      if constexpr (Job::drops)
        job.template drop<false>(scores, rows.batch, {rows.head(upper), rows.head(lower)},
                                 {rows.query(upper), rows.query(lower)}, key - visible.begin(0));
      Products::pv(acc, scores, stage, warp_key, warp_column);
      if (totals.due((tile - begin) / tile_keys + 1)) totals.promote(acc, softmax.row_sum);
    }
    totals.finish(acc, softmax.row_sum);

    cp_async_wait();
    if constexpr (!Job::ragged) __syncthreads();
    else if (__syncthreads_or(keys.invalid)) softmax.row_sum[0] = softmax.row_sum[1] = not_a_number<f32>();
    f32 *to = partial_of(warp * 16 + threadIdx.x % 32 / 4);
    Products::store(job, rows.kv_head, to + warp_column, 8 * pitch, acc);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      Vec<f32, 2> state = {softmax.row_max[row], LaneReduction<4>::sum(softmax.row_sum[row])};
      if (first_column() == 0 && warp_column == 0) store_run(to + row * 8 * pitch + HeadDimV, state);
    }
    merge(log2_scale);
  }

  __device__ static f32 *partial_of(int row) { return reinterpret_cast<f32 *>(dynamic_shared) + row * pitch; }

  // Merges the warps' partial results of each row, and calls take(row, column, partial) for every four columns.
  template <class Take> __device__ static void merge_warps(const Log2Scale &log2_scale, int valid, Take take) {
    __syncthreads();
    for (int item = threadIdx.x; item < valid * vectors; item += threads) {
      int row = item / vectors, column = item % vectors * 4;
      take(row, column, Partial::merge<WarpsN>(log2_scale, [&](int i) {
             return Partial::read(partial_of(i * tile_rows + row) + column, partial_of(i * tile_rows + row) + HeadDimV);
           }));
    }
  }

  // To a row in scratch, whose last four numbers are for its maximum and row sum.
  __device__ static void store_partial(f32 *to, int column, const Partial &partial) {
    store_run(to + column, partial.acc);
    if (column == 0) store_run(to + HeadDimV + 4, Vec<f32, 4>{partial.row_max, partial.row_sum});
  }

  __device__ static void merge_splits(const Params &p, const PackedHeads<Job> &rows, const Log2Scale &log2_scale,
                                      int m0, int valid) {
    u32 splits = p.splits.value, split = p.splits.remainder(blockIdx.x);
    auto finish = [&](int row, int column, const Partial &partial) {
      if (column < p.job.head_dim_v) rows.store(m0 + row, column, partial);
    };
#if __CUDA_ARCH__ >= 900
    if (p.cluster_merge) return merge_in_cluster(p.splits, log2_scale, valid, finish);
#endif
    i64 first = p.tiles.quotient(p.splits.quotient(blockIdx.x)) * p.rows + m0;
    merge_warps(log2_scale, valid, [&](int row, int column, const Partial &partial) {
      if (splits == 1) return finish(row, column, partial);
      store_partial(p.partials + ((first + row) * splits + split) * pitch, column, partial);
    });
  }

#if __CUDA_ARCH__ >= 900
  // The cluster's blocks own the rows round-robin, and each sends its partial results to their owners. The pipeline's
  // stages are free by now, so the exchange and its slots lie there, after the warps' partial results.
  template <class Finish>
  __device__ static void merge_in_cluster(const Divisor &splits, const Log2Scale &log2_scale, int valid,
                                          Finish finish) {
    u32 blocks = splits.value, block = splits.remainder(blockIdx.x), mine = splits.quotient(valid + blocks - 1 - block);
    DsmemExchange &exchange = *reinterpret_cast<DsmemExchange *>(partial_of(tile_rows * WarpsN));
    auto exchange_slot = [](u32 slot) {
      return reinterpret_cast<Vec<f32, 4> *>(partial_of(tile_rows * WarpsN + 1 + slot));
    };
    if (threadIdx.x == 0) exchange.init();
    __syncwarp();
    exchange.sync_peers();
    merge_warps(log2_scale, valid, [&](u32 row, int column, const Partial &partial) {
      u32 owner = splits.remainder(row);
      exchange.store(owner, exchange_slot(row - owner + block) + column / 4, partial.acc);
      if (column == 0)
        exchange.store(owner, exchange_slot(row - owner + block) + vectors,
                       Vec<f32, 4>{partial.row_max, partial.row_sum});
    });
    if (threadIdx.x == 0) exchange.expect_tx(mine * blocks * (vectors + 1) * sizeof(Vec<f32, 4>));
    exchange.wait();
    for (int item = threadIdx.x; item < mine * vectors; item += threads) {
      int first = item / vectors * blocks, vec = item % vectors;
      finish(first + block, 4 * vec, Partial::merge<max_cluster>(log2_scale, [&](u32 i) {
               return i < blocks ? Partial::read(exchange_slot(first + i)[vec].at, exchange_slot(first + i)[vectors].at)
                                 : Partial::empty();
             }));
    }
  }
#endif
};

}  // namespace gk
