// FlashAttention-3 on Hopper's wgmma, for 16-bit types: out = softmax(scale q kᵀ + mask) v.
//
// The kernel is persistent and warp-specialised. A work tile is 64 queries of one head for each consumer warpgroup. One
// producer thread schedules the work tiles, and loads by TMA their q, and tiles of TileN keys and values, which
// alternate in one pipeline. A consumer issues one tile's Q Kᵀ together with the last one's P V, and computes the
// softmax while that runs (intra-warpgroup overlap, here across work tiles too). The warpgroups issue their wgmmas in
// ping-pong, so the tensor cores always have work queued.
//
// A warpgroup has the registers for 256 columns of the result. A wider head is cut into Chunks, each of which is a work
// tile that computes the scores again.
//
// A ragged batch's work tiles come from attention/tile_list.cuh. With pages, the producer is
// attention/paged_tma.cuh or attention/paged_fp8.cuh.
//
// Limited by the tensor cores and their power; at small head sizes, by the exponentials.
#pragma once
#include "attention/paged_fp8.cuh"
#include "attention/paged_tma.cuh"
#include "attention/softmax.cuh"
#include "attention/tile_list.cuh"
#include "common/strip_store.cuh"
#include "common/wgmma.cuh"

namespace gk {

// Groups KV heads so that their keys fit in L2, and in each group runs the longest causal tiles first (LPT scheduling).
struct WorkTileScheduler {
  i64 count, tiles, heads, heads_in_l2;  // tiles of queries in a head; KV heads of all sequences, and in a group
  Divisor tiles_in_l2;
  u32 *counter;  // from zero, if scheduling is dynamic: blocks take work tiles as they become free
  i64 dynamic;   // otherwise they take them round-robin, in serpentine order

  // The block's work tile after so many.
  __device__ u32 next(u32 iteration) const {
    if (dynamic) return iteration ? gridDim.x + atomicAdd(counter, 1) : blockIdx.x;
    return iteration * gridDim.x + (iteration % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  }
};

template <class Config> struct AttentionWgmma : Config {
  using Config::BoxRows;  // of k and v. With pages it divides their size.
  using Config::Chunks;
  using Config::HeadDim, Config::HeadDimV;  // rounded up to 16. The second is a chunk's.
  using Config::PairedMask, Config::PromotionInterval;
  using Config::Stages, Config::QStages, Config::EpilogueStages;
  using Config::Warpgroups, Config::TileN, Config::QInRegs;
  using Job = AttentionJob<Config>;

  static constexpr int threads = 128 * Warpgroups + (Warpgroups > 1 ? 128 : 32), resident = 1, rows = 64 * Warpgroups;
  static constexpr bool waits_itself = true, fp8 = is_fp8<typename Job::Cache>;

  using T = typename Job::T;
  using Q = HeadTile<T, rows, HeadDim>;
  using K = HeadTile<T, TileN, HeadDim>;
  using V = HeadTile<T, TileN, HeadDimV>;
  using Stager = AccumulatorStore<T, EpilogueStages ? EpilogueStages : 1>;
  using Softmax = OnlineSoftmax<TileN>;
  using Mask = MaskFragment<Job, TileN, PairedMask>;
  using KVPipeline = Pipeline<Stages, 1>;
  using QPipeline = Pipeline<QStages, 1>;

  struct Params {
    TensorMap q, k, v, out;
    Job job;
    MapStrides q_strides, k_strides, v_strides, out_strides;
    pick<Job::ragged, TileList, WorkTileScheduler> scheduler;
  };

  struct DenseWorkTile {
    VisibleRange<int> visible;
    int begin, end;  // of its tiles of keys; equal after the last work tile
    int m0, batch, head;
    int valid_values;  // rows of the last tile of values; the rest may hold anything
  };
  struct RaggedWorkTile : DenseWorkTile {
    int queries, keys_at;  // of its sequence
    int hidden_values;     // rows at the start of the first tile of values, which may hold anything too
    int invalid;           // an offset or a page is. This is known once its last keys have been loaded.
  };
  struct ScaledWorkTile : RaggedWorkTile {
    f32 k_scale, v_scale;
  };
  using WholeWorkTile = pick<fp8, ScaledWorkTile, pick<Job::ragged, RaggedWorkTile, DenseWorkTile>>;
  struct WorkTileOfChunk : WholeWorkTile {
    int column;
  };
  using WorkTile = pick<(Chunks > 1), WorkTileOfChunk, WholeWorkTile>;
  static constexpr int work_slots = 8;  // a work tile is read until two later ones have begun

  struct Shared {
    u8 q[QStages][Q::bytes];
    u8 stages[Stages][K::bytes > V::bytes ? K::bytes : V::bytes];
    u8 epilogue[EpilogueStages ? Warpgroups * 4 * EpilogueStages * Stager::bytes : 8];
    KVPipeline kv_pipeline;
    QPipeline q_pipeline;
    WorkTile work_tiles[work_slots];
    u32 drawn[2];  // the index of a work tile, for the other producer warps
  };

  __device__ static WorkTile locate_rows(const Job &job, const WorkTileScheduler &scheduler, u32 index) {
    u32 kv_index = job.group.quotient(index),
        first = scheduler.tiles_in_l2.quotient(kv_index) * u32(scheduler.heads_in_l2);
    u32 within = scheduler.tiles_in_l2.remainder(kv_index),
        heads = min(u32(scheduler.heads_in_l2), u32(scheduler.heads) - first);
    u32 from_last = within / heads, kv = first + within - from_last * heads;
    WorkTile work;
    work.m0 = (u32(scheduler.tiles) - 1 - from_last) * rows, work.batch = job.kv_heads.quotient(kv);
    work.head = job.kv_heads.remainder(kv) * u32(job.group.value) + job.group.remainder(index);
    work.visible = job.template visible<int>(work.batch);
    int last = job.queries - 1, end = work.visible.end(min(work.m0 + rows - 1, last)),
        valid_values = work.visible.end(last);
    work.begin = min(work.visible.begin(work.m0), int(job.keys) - 1);
    if constexpr (Job::drops) work.begin = work.visible.on_draws(work.begin);
    work.end = work.begin + max((end - work.begin + TileN - 1) / TileN, 1) * TileN;
    work.valid_values = valid_values < job.keys ? max(valid_values - (work.end - TileN), 0) : TileN;
    return work;
  }

  __device__ static WorkTile locate_rows(const Job &job, const TileList &list, u32 index) {
    auto [sequence, tile, head] = list[index];
    WorkTile work;
    work.m0 = tile * rows, work.batch = sequence.first_query, work.head = head;
    work.queries = sequence.queries, work.keys_at = sequence.keys_at, work.invalid = sequence.invalid();
    work.visible = job.template visible<int>(sequence);
    int last = sequence.queries - 1, end = work.visible.end(min(work.m0 + rows - 1, last));
    work.begin = work.visible.begin(work.m0) & -(Job::paged ? BoxRows : 1);
    if constexpr (Job::drops) work.begin = work.visible.on_draws(work.begin);
    work.end = work.begin + max((end - work.begin + TileN - 1) / TileN, 1) * TileN;
    work.valid_values = max(work.visible.end(last) - (work.end - TileN), 0);
    work.hidden_values = work.visible.begin(0) - work.begin;
    return work;
  }

  __device__ static WorkTile locate(const Params &p, u32 index) {
    if constexpr (Chunks == 1 && !fp8) return locate_rows(p.job, p.scheduler, index);
    WorkTile work = locate_rows(p.job, p.scheduler, index / Chunks);
    if constexpr (Chunks > 1) work.column = index % Chunks * HeadDimV;
    if constexpr (fp8) {
      u32 kv = p.job.group.quotient(u32(work.head));
      work.k_scale = p.job.k_scale.of(kv), work.v_scale = p.job.v_scale.of(kv);
    }
    return work;
  }

  __device__ static auto work_tiles(const Params &p) {
    if constexpr (Job::ragged) return p.scheduler.count() * Chunks;
    else return p.scheduler.count * Chunks;
  }

  // A work tile's first column of v and the result.
  __device__ static int chunk_start(const WorkTile &work) {
    if constexpr (Chunks > 1) return work.column;
    else return 0;
  }

  // A work tile's first row in the maps of q and the result.
  __device__ static int first_row(const WorkTile &work) { return Job::ragged ? work.batch + work.m0 : work.m0; }

  __device__ static void load_queries(const Params &p, Shared &s, typename QPipeline::State state,
                                      const WorkTile &work) {
    Mbarrier &mbar = s.q_pipeline.producer_acquire(state, Q::bytes);
#pragma unroll
    for (int i = 0; i < Q::column_tiles; ++i)
      p.q.load(s.q[state.stage] + i * Q::ColumnTile::bytes, 64 * i, first_row(work),
               p.q_strides.of(work.batch, work.head), mbar);
  }

  // Tells the consumers that there is no more work.
  __device__ static void end_work(Shared &s, typename QPipeline::State state, u32 iteration) {
    s.work_tiles[iteration % work_slots].begin = s.work_tiles[iteration % work_slots].end = 0;
    s.q_pipeline.producer_acquire(state, 0);
  }

  template <class S>
  __device__ static void load_tile(Shared &s, typename KVPipeline::State &state, const TensorMap &map, int column,
                                   int key, int z) {
    Mbarrier &mbar = s.kv_pipeline.producer_acquire(state, S::bytes);
#pragma unroll
    for (int i = 0; i < S::column_tiles; ++i)
      map.load(s.stages[state.stage] + i * S::ColumnTile::bytes, column + 64 * i, key, z, mbar);
    state.advance();
  }

  __device__ static void produce(const Params &p, Shared &s) {
    typename KVPipeline::State state;
    typename QPipeline::State q_state;
    int pending_column = 0, pending_key = -1, pending_z = 0;  // v follows k by one tile
    u32 iteration = 0;
    for (u32 index; (index = p.scheduler.next(iteration)) < work_tiles(p); ++iteration, q_state.advance()) {
      WorkTile work = s.work_tiles[iteration % work_slots] = locate(p, index);
      load_queries(p, s, q_state, work);
      if constexpr (Job::ragged) work.begin += work.keys_at, work.end += work.keys_at;
      u32 kv = p.job.group.quotient(u32(work.head));
#pragma unroll 1
      for (int key = work.begin; key < work.end; key += TileN) {
        load_tile<K>(s, state, p.k, 0, key, p.k_strides.of(work.batch, kv));
        if (pending_key >= 0) load_tile<V>(s, state, p.v, pending_column, pending_key, pending_z);
        if constexpr (Chunks > 1) pending_column = chunk_start(work);
        pending_key = key, pending_z = p.v_strides.of(work.batch, kv);
      }
    }
    load_tile<V>(s, state, p.v, pending_column, pending_key, pending_z);
    end_work(s, q_state, iteration);
  }

  struct Consumer {
    const Params &p;
    Shared &s;
    const int warp;
    // As members, the arrays would take the whole struct to local memory.
    Vec<u32, 4> (&q_fragments)[HeadDim / 16], (&probs)[TileN / 16];
    f32 (&scores)[TileN / 2], (&acc)[HeadDimV / 2];
    AccTotals<HeadDimV, PromotionInterval> &totals;

    const Log2Scale log2_scale{p.job};
    Stager stager{s.epilogue};
    typename KVPipeline::State state;
    typename QPipeline::State q_state;

    u32 iteration = 0;
    int key, end, unmasked_begin, unmasked_end;  // all the warp's rows see the keys between the last two
    Softmax softmax;

    __device__ const WorkTile &work(int back = 0) const { return s.work_tiles[(iteration - back) % work_slots]; }
    __device__ int upper_row() const { return work().m0 + warp * 16 + threadIdx.x % 32 / 4; }

    __device__ void pingpong_wait() const {
      if (Warpgroups > 1) named_barrier_sync(1 + warp / 4, 256);
    }
    __device__ void pingpong_arrive() const {
      if (Warpgroups > 1) named_barrier_arrive(warp / 4 == Warpgroups - 1 ? 1 : 2 + warp / 4, 256);
    }

    // Returns whether there is another work tile.
    __device__ bool begin_work_tile() {
      s.q_pipeline.consumer_wait(q_state);
      key = __shfl_sync(~0u, work().begin, 0), end = __shfl_sync(~0u, work().end, 0);
      if (key == end) return false;
      int m0 = work().m0 + warp * 16;
      unmasked_begin = __shfl_sync(~0u, work().visible.begin(m0 + 15), 0);
      unmasked_end = __shfl_sync(~0u, work().visible.end(m0), 0);
      if constexpr (QInRegs) {
#pragma unroll
        for (int i = 0; i < HeadDim / 16; ++i) q_fragments[i] = Q::fragment(s.q[q_state.stage], warp * 16, 16 * i);
      }
      return true;
    }

    __device__ u32 wait_for_tile() {
      u32 stage = state.stage;
      s.kv_pipeline.consumer_wait(state), state.advance();
      return stage;
    }

    __device__ void issue_qk(u32 stage) {
      using A = typename Q::ColumnTile;
      using B = typename K::ColumnTile;
      u64 a = descriptor<A>(s.q[q_state.stage], warp / 4 * 64), b = descriptor<B>(s.stages[stage]);
      if constexpr (HeadDim > 256) a += u32(key) >> 31;  // a zero, without which ptxas keeps every step's, and spills
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < HeadDim / 16; ++i) {
        u64 keys = b + i / 4 * (B::bytes / 16) + i % 4 * descriptor_step<B>;
        if constexpr (QInRegs) Wgmma<TileN>::template mma<T, B>(scores, q_fragments[i], keys, i > 0);
        else
          Wgmma<TileN>::template mma<T, A, B>(scores, a + i / 4 * (A::bytes / 16) + i % 4 * descriptor_step<A>, keys,
                                              i > 0);
      }
      wgmma_commit();
    }

    __device__ void issue_pv(u32 stage, bool accumulate) {
      using B = typename V::Transposed;
      u64 b = descriptor<B>(s.stages[stage]);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < TileN / 16; ++i)
        Wgmma<HeadDimV>::template mma<T, B>(acc, probs[i], b + i * descriptor_step<B>, accumulate || i > 0);
      wgmma_commit();
    }

    // A probability of zero would not cancel a NaN. Every warpgroup writes all the zeros, so that it waits for no
    // other.
    __device__ void zero_values(u32 stage, int from, int until) {
#pragma unroll 1
      for (int line = from; line < until; line += 16) {
        u8 *to = s.stages[stage] + min(line + threadIdx.x % 128 / 8, until - 1) * 128 + threadIdx.x % 8 * 16;
#pragma unroll
        for (int i = 0; i < V::column_tiles; ++i)
          store_run(reinterpret_cast<u32 *>(to + i * V::ColumnTile::bytes), Vec<u32, 4>{});
      }
      fence_proxy_async(), named_barrier_sync(1 + Warpgroups + warp / 4, 128);
    }

    // In the last tile of the previous work tile, which is also its first unless that one has `more`.
    __device__ void zero_invalid_values(u32 stage, bool more) {
      if constexpr (Job::paged) {
        int hidden = __shfl_sync(~0u, work(1).hidden_values, 0);
        if (!more && hidden > 0) zero_values(stage, 0, hidden);
      }
      int valid_values = __shfl_sync(~0u, work(1).valid_values, 0);
      if (valid_values < TileN) zero_values(stage, valid_values, TileN);
    }

    // In the first of several tiles, whose values follow the second's keys. A window may begin within a box.
    __device__ void zero_hidden_values() {
      int hidden = __shfl_sync(~0u, work().hidden_values, 0);
      if (key == end || hidden <= 0) return;
      auto values = state;
      values.advance(), s.kv_pipeline.consumer_wait(values);
      zero_values(values.stage, 0, hidden);
    }

    // An FP8 cache's producer stores where these threads may have stored zeros.
    __device__ void release_tile(u32 stage) {
      if constexpr (fp8) s.kv_pipeline.consumer_release_each_if(true, stage);
      else s.kv_pipeline.consumer_release(stage);
    }

    __device__ void load_mask(Mask &mask) const {
      if constexpr (Mask::present) {
        auto row = [&](int i) { return p.job.mask.at(work().batch, work().head, min(i, int(p.job.queries) - 1)); };
        mask.load(p.job, {row(upper_row()), row(upper_row() + 8)}, key);
      }
    }

    // From a tile's scores, whose wgmmas have completed, to its probabilities.
    __device__ bool softmax_step(u32 stage, const Mask &mask, bool first, f32 (&rescales)[2]) {
      fence_operand(scores);
      release_tile(stage);
      // This also releases the earlier work tiles' slots.
      s.q_pipeline.consumer_release_each_if(QInRegs ? first : key + TileN == end, q_state.stage);
      if constexpr (fp8) scale_rows(scores, {work().k_scale, work().k_scale});
      if (Mask::present || log2_scale.prescaled || key < unmasked_begin || key + TileN > unmasked_end) {
        Softmax::prescale(scores, p.job, log2_scale);
        if constexpr (Mask::present) mask.apply(scores);
        const VisibleRange<int> &visible = work().visible;
        int i = upper_row();
        if (key + TileN > unmasked_end)
          Softmax::template mask_columns<false>(scores, visible.end(i) - key, visible.end(i + 8) - key);
        if (key < unmasked_begin)
          Softmax::template mask_columns<true>(scores, visible.begin(i) - key, visible.begin(i + 8) - key);
      }
      if (first) softmax.reset();
      bool rescaled = softmax.update(scores, log2_scale, rescales);
      if constexpr (Job::drops) {
        int head = work().head, i = upper_row();
        p.job.template drop<!Job::ragged>(scores, work().batch, {head, head}, {i, i + 8},
                                          key - work().visible.begin(0));
      }
      fence_operand(scores);
      key += TileN;
      return rescaled;
    }

    __device__ void convert_probs() {
      fence_operand(scores);
#pragma unroll
      for (int i = 0; i < TileN / 16; ++i) probs[i] = Softmax::template fragment<T>(scores, i);
    }

    __device__ void wait_for_pv(u32 stage) {
      wgmma_wait<0>(), fence_operand(acc);
      release_tile(stage);
    }

    // How many of the warp's rows of the previous work tile are queries. It may be below 0 or above 16.
    __device__ int valid_rows() const {
      if constexpr (Job::ragged) return __shfl_sync(~0u, work(1).queries - work(1).m0, 0) - warp * 16;
      else return int(p.job.queries) - work(1).m0 - warp * 16;
    }

    __device__ f32 finish_row(int row, f32 row_max, f32 row_sum) const {
      if constexpr (Job::ragged) row_sum = select(work(1).invalid, not_a_number<f32>(), row_sum);
      row += threadIdx.x % 32 / 4;
      return p.job.finish_row(log2_scale.subtracted(row_max), row_sum, work(1).batch, work(1).head,
                              work(1).m0 + warp * 16 + row,
                              (row < valid_rows()) & (first_column() + chunk_start(work(1)) == 0));
    }

    // A sequence's last rows go straight from the registers, since TMA would write on into the next sequence.
    // So do all rows where wide heads leave no room for EpilogueStages.
    __device__ void store_from_registers(int count) {
      int row = threadIdx.x % 32 / 4, first = chunk_start(work(1)) + first_column(),
          columns = int(p.job.head_dim_v) - first;
      T *upper = p.job.out.at(work(1).batch, work(1).head, work(1).m0 + warp * 16 + row) + first;
      T *to[] = {upper, upper + 8 * p.job.out.row};
#pragma unroll
      for (int i = 0; i < HeadDimV / 2; i += 2)
        store_if((row + 8 * row_of(i) < count) & (column_of(i) < columns),
                 reinterpret_cast<u32 *>(to[row_of(i)] + column_of(i)), narrow_pair<T>(acc[i], acc[i + 1]));
    }

    // The epilogue of the previous work tile, given its rows' sums and maxima.
    __device__ void store_output(f32 upper, f32 lower, f32 upper_max, f32 lower_max) {
      f32 both[] = {upper, lower};
      totals.finish(acc, both);
      upper = LaneReduction<4>::sum(both[0]), lower = LaneReduction<4>::sum(both[1]);
      if constexpr (Job::extended) upper = finish_row(0, upper_max, upper), lower = finish_row(8, lower_max, lower);
      f32 factors[] = {approximate_reciprocal(upper), approximate_reciprocal(lower)};
      if constexpr (fp8) factors[0] *= work(1).v_scale, factors[1] *= work(1).v_scale;
      scale_rows(acc, factors);
      if (__any_sync(~0u, upper == 0 || lower == 0)) {
#pragma unroll
        for (int i = 0; i < HeadDimV / 2; ++i) acc[i] = (row_of(i) ? lower : upper) == 0 ? 0 : acc[i];
      }
      if constexpr (Job::ragged) {
        if (int count = valid_rows(); count < 16) return store_from_registers(count);
      }
      if constexpr (EpilogueStages == 0) return store_from_registers(valid_rows());
      int m0 = first_row(work(1)) + warp * 16, z = p.out_strides.of(work(1).batch, work(1).head);
#pragma unroll
      for (int j = 0; j < HeadDimV; j += 64) {
        f32 chunk[32];
#pragma unroll
        for (int i = 0; i < 32; ++i) chunk[i] = j / 2 + i < HeadDimV / 2 ? acc[j / 2 + i] : 0;
        stager.template store_tma<64>(chunk, p.out, m0, chunk_start(work(1)) + j, z);
      }
    }

    // This tile's Q Kᵀ, and the last one's P V. If First, that one ends the previous work tile.
    template <bool First> __device__ void step(bool accumulate) {
      Mask mask;
      load_mask(mask);
      u32 keys = wait_for_tile();
      auto values = state;
      if (First) zero_invalid_values(wait_for_tile(), accumulate);
      pingpong_wait();
      issue_qk(keys);
      if (!First) wait_for_tile();
      issue_pv(values.stage, accumulate);
      pingpong_arrive();
      f32 rescales[2], upper = softmax.row_sum[0], lower = softmax.row_sum[1];
      f32 upper_max = softmax.row_max[0], lower_max = softmax.row_max[1];
      wgmma_wait<1>();
      bool rescaled = softmax_step(keys, mask, First, rescales);
      // This returns at once, but its branch keeps ptxas from moving the next wait above the softmax.
      s.kv_pipeline.consumer_wait(values);
      wait_for_pv(values.stage);
      if (First) store_output(upper, lower, upper_max, lower_max);
      else if (rescaled) scale_rows(acc, rescales), totals.rescale(rescales);
      if (!First && totals.due(key / TileN)) totals.promote(acc, softmax.row_sum), fence_operand(acc);
      convert_probs();
    }

    __device__ void run() {
      if (warp / 4 == Warpgroups - 1) pingpong_arrive();
      begin_work_tile();
      Mask mask;
      load_mask(mask);
      u32 stage = wait_for_tile();
      pingpong_wait(), issue_qk(stage), pingpong_arrive();
      f32 rescales[2];
      wgmma_wait<0>();
      softmax_step(stage, mask, true, rescales), convert_probs();
      bool accumulate;
#pragma unroll 1
      for (;;) {
        if constexpr (Job::paged) zero_hidden_values();
#pragma unroll 1
        for (accumulate = false; key < end; accumulate = true) step<false>(accumulate);
        ++iteration, q_state.advance();
        if (!begin_work_tile()) break;
        step<true>(accumulate);
      }
      zero_invalid_values(stage = wait_for_tile(), accumulate);
      pingpong_wait(), issue_pv(stage, accumulate);
      if (warp / 4 < Warpgroups - 1) pingpong_arrive();
      wait_for_pv(stage);
      store_output(softmax.row_sum[0], softmax.row_sum[1], softmax.row_max[0], softmax.row_max[1]);
      stager.drain();
    }
  };

  __device__ static void run(const Params &p) {
    Shared &s = *reinterpret_cast<Shared *>(aligned_shared());
    if (threadIdx.x == 0)
      s.kv_pipeline.init((fp8 ? 128 : 4) * Warpgroups, fp8 ? 128 : 1), s.q_pipeline.init(128 * Warpgroups);
    if (threadIdx.x == 32) p.q.prefetch(), p.k.prefetch();
    if (threadIdx.x == 64) p.v.prefetch(), p.out.prefetch();
    __syncthreads();
    await_previous_kernel();
    if (Job::ragged && blockIdx.x >= work_tiles(p)) return;

    // The shuffle tells the compiler that the value is warp-uniform, which keeps descriptors in uniform registers.
    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp / 4 == Warpgroups) {
      if constexpr (Warpgroups > 1) setmaxnreg_dec<fp8 ? 56 : Warpgroups == 2 ? 40 : 32>();
      if constexpr (fp8) {
        Fp8Producer<AttentionWgmma>{s}.produce(p);
      } else if constexpr (Job::paged) {
        if (warp % 4 < Config::ProducerWarps) PagedProducer<AttentionWgmma>::produce(p, s, warp % 4);
      } else if (warp == 4 * Warpgroups && elect_one()) {
        produce(p, s);
      }
    } else {
      if constexpr (Warpgroups > 1) setmaxnreg_inc<fp8 ? 224 : Warpgroups == 2 ? 232 : Warpgroups == 3 ? 160 : 112>();
      Vec<u32, 4> q_fragments[HeadDim / 16], probs[TileN / 16];
      f32 scores[TileN / 2], acc[HeadDimV / 2];
      define_operand(scores), define_operand(acc);
      AccTotals<HeadDimV, PromotionInterval> totals;
      Consumer{p, s, warp, q_fragments, probs, scores, acc, totals}.run();
    }
  }
};

}  // namespace gk
