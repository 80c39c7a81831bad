// FlashAttention-3's backward pass on Hopper's wgmma, for 16-bit types. attention/backward_job.cuh has the formulas.
//
// The kernel is persistent and warp-specialised. A work tile is 64 keys for each of two consumer warpgroups, which keep
// their dK and dV in registers while one producer thread streams Q and dO past them, for all the heads that share those
// keys. S and dP are computed transposed, so that P and dS are register operands. dS also goes through shared memory,
// for each warpgroup to compute half of dQ, which a spare warp adds to float32 sums by bulk reduction. The warpgroups
// issue their wgmmas in ping-pong, so that one's exponentials and stores run under the other's products.
//
// Heads of more than 128 would not fit the registers. There the warpgroups take the same keys, and half of the columns.
//
// The blocks of one KV head go through its queries side by side, so those and their sums stay in L2. Under a causal
// mask a block may take a long work tile from the last query down, and then a short one up to it, which keeps them
// abreast.
//
// Limited by the bandwidth of shared memory, and by the tensor cores' power.
#pragma once
#include "attention/backward_sums.cuh"
#include "common/wgmma.cuh"

namespace gk {

template <class Config> struct AttentionBackwardWgmma : Config {
  using Config::EarlyDq;  // dQ comes before dK, so that it is stored under its own warpgroup's product
  using Config::HeadDim, Config::HeadDimV;  // rounded up to 16
  using Config::Ordered;                    // a query's sums take the tiles of keys in order, so the bits repeat
  using Config::StagedSums;                 // otherwise the consumers add to the sums straight from their registers
  using Config::Stages, Config::Pingpong, Config::PromotionInterval;
  using Config::StepsInRegs;  // of V's columns, by 16, which spares shared memory's bandwidth
  using Config::Width;        // 64, 128 or 256: the columns of every tile
  using Job = BackwardJob<Config>;
  using Sums = QuerySums<Width>;

  static constexpr int threads = 384, resident = 1;
  static constexpr bool waits_itself = true, wide = Width == 256;
  static constexpr int tile_m = Sums::tile_m, tile_n = Sums::tile_n;
  // The queries whose statistics are held at once.
  static constexpr int part = Job::capped || (Job::drops && !same<typename Job::Mask, NoMask>) ? 16
                              : Job::drops                                                     ? 32
                                                                                               : 64;
  static constexpr int dk_columns = wide ? 128 : HeadDim, dv_columns = wide ? 128 : HeadDimV;

  using T = typename Job::T;
  using Keys = HeadTile<T, tile_n, Width>;     // K and V
  using Queries = HeadTile<T, tile_m, Width>;  // Q and dO
  using Scores = HeadTile<T, 128, tile_m>;     // dSᵀ, with 16 rows for each warp
  using Softmax = SoftmaxGradient<Job, tile_m, true>;
  using Statistic = ByColumn<part>;
  using QPipeline = Pipeline<Stages, 1>;
  using Single = Pipeline<1, 1>;

  // The named barriers. Each is one for each warpgroup, and the last is two, which take turns.
  enum : int { pingpong_barrier = 1, zeros_barrier = 3, sums_barrier = 5, scores_barrier = 7 };

  struct Params {
    TensorMap q, k, v, grad;
    Job job;
    MapStrides q_strides, k_strides, v_strides, grad_strides;
    typename Job::List list;
    i64 count;
    i64 paired_tiles;  // of a head's keys, if the list has only their first half
    BackwardState *state;
    f32 *sums;
    u32 *done;   // by batch and head of the list: twice the work tiles whose sums have been added
    u32 *turns;  // if Ordered: by query and warpgroup, how many tiles of keys have been added
  };

  struct WorkTile : BackwardTile {
    int m0, step, tiles;  // of queries; there are none after the last work tile
  };

  struct Shared {
    u8 k[Keys::bytes], v[Keys::bytes], q[Stages][Queries::bytes], grad[Stages][Queries::bytes], ds[2][Scores::bytes];
    f32 sums[2][StagedSums ? Sums::floats : 4], offsets[Stages][tile_m], deltas[Stages][tile_m];
    QPipeline q_pipeline;
    Single kv_pipeline;
    Mbarrier sums_read[2];
    WorkTile work_tiles[2];
  };

  __device__ static int first_head(const Job &job, const WorkTile &work) {
    return work.head * int(job.heads_per_split);
  }

  template <class Tile> __device__ static void load(u8 *to, const TensorMap &map, int row, int z, Mbarrier &mbar) {
#pragma unroll
    for (int i = 0; i < Tile::column_tiles; ++i) map.load(to + i * Tile::ColumnTile::bytes, 64 * i, row, z, mbar);
  }

  struct Producer {
    const Params &p;
    Shared &s;
    typename QPipeline::State state;
    u32 iteration = 0;

    __device__ void load_queries(int batch, int head, int m0) {
      Mbarrier &mbar = s.q_pipeline.producer_acquire(state, 2 * Queries::bytes + 2 * sizeof(s.offsets[0]));
      load<Queries>(s.q[state.stage], p.q, m0, p.q_strides.of(batch, head), mbar);
      load<Queries>(s.grad[state.stage], p.grad, m0, p.grad_strides.of(batch, head), mbar);
      i64 at = p.job.statistics_at(batch, head, m0);
      bulk_load(s.offsets[state.stage], p.job.offsets + at, sizeof(s.offsets[0]), mbar);
      bulk_load(s.deltas[state.stage], p.job.deltas + at, sizeof(s.deltas[0]), mbar);
      state.advance();
    }

    // The keys' memory is in use until the last product of the work tile before, so they wait in L2.
    __device__ void load_keys(const WorkTile &work) {
      int kv_head = p.job.splits.quotient(u32(work.head)), row = work.extent.keys_at + work.start;
      int k = p.k_strides.of(work.extent.batch, kv_head), v = p.v_strides.of(work.extent.batch, kv_head);
#pragma unroll
      for (int i = 0; i < Width; i += 64) p.k.prefetch(i, row, k), p.v.prefetch(i, row, v);
      free_slot() = work;
      Mbarrier &mbar = s.kv_pipeline.producer_acquire({0, iteration++ % 2}, 2 * Keys::bytes);
      load<Keys>(s.k, p.k, row, k, mbar), load<Keys>(s.v, p.v, row, v, mbar);
    }

    // A slot is free once the keys of the work tile before are.
    __device__ WorkTile &free_slot() {
      s.kv_pipeline.empty[0].wait(iteration % 2 ^ 1);
      return s.work_tiles[iteration % 2];
    }

    __device__ void take(const BackwardTile &tile, bool upwards) {
      const Extent &e = tile.extent;
      if (tile.start >= e.end_key()) return;
      int low = e.first_query(tile.start) & -tile_m,
          high = (e.end_query(min(tile.start + tile_n, e.end_key()) - 1) - 1) & -tile_m;
      WorkTile work = {tile, upwards ? low : high, upwards ? tile_m : -tile_m, (high - low) / tile_m + 1};
      int batch = e.batch, first = first_head(p.job, work), end = first + p.job.heads_per_split;
      load_queries(batch, first, work.m0), load_keys(work);
#pragma unroll 1
      for (int m0 = work.m0, head = first + 1, left = work.tiles; left > 0; --left, m0 += work.step, head = first) {
#pragma unroll 1
        for (; head < end; ++head) load_queries(batch, head, m0);
      }
    }

    // Every work tile is drawn from a counter, so an Ordered one waits only for blocks that are running.
    __device__ void run() {
#pragma unroll 1
      for (u32 index, half = 0;; half = p.paired_tiles && !half) {
        if (!half && (index = atomicAdd(&p.state->drawn, 1)) >= p.job.count(p.list, p.count)) break;
        BackwardTile tile = p.job.template locate<true>(p.list, index, tile_n);
        int mirrored = 2 * tile.extent.first_key() + (int(p.paired_tiles) - 1) * tile_n - tile.start;
        if (half && mirrored == tile.start) continue;
        if (half) tile.start = mirrored;
        take(tile, half);
      }
      free_slot().tiles = 0;
      s.kv_pipeline.full[0].arrive();
    }
  };

  __device__ static f32 *sums_at(const Params &p, int batch, int head, int m0, int warpgroup) {
    return p.sums + p.job.statistics_at(batch, head, m0) * Width + warpgroup * Sums::floats;
  }

  // By a spare warp for each warpgroup.
  __device__ static void add_sums(const Params &p, Shared &s, int warpgroup) {
#pragma unroll 1
    for (u32 iteration = 0;; ++iteration) {
      s.kv_pipeline.full[0].wait(iteration % 2);
      const WorkTile &work = s.work_tiles[iteration % 2];
      int left = work.tiles;
      if (left == 0) return;
      s.kv_pipeline.consumer_release_each_if(true, 0);
#pragma unroll 1
      for (int m0 = work.m0, stride = work.step; left > 0; --left, m0 += stride) {
#pragma unroll 1
        for (int i = 0; i < p.job.heads_per_split; ++i) {
          const Extent &e = work.extent;
          int head = first_head(p.job, work) + i, query = max(m0, e.first);
          u32 *turn = p.turns + 2 * p.job.statistics_at(e.batch, head, query) + warpgroup;
          u32 before = u32(work.start - e.first_key()) / tile_n - u32(e.visible.begin(query) - e.first_key()) / tile_n;
          f32 *to = sums_at(p, e.batch, head, m0, warpgroup);
          if (Ordered && elect_one()) await_turn(turn, before);
          __syncwarp();
          named_barrier_sync(sums_barrier + warpgroup, 160);
          if (elect_one()) {
            bulk_add(to, s.sums[warpgroup], sizeof(s.sums[0])), bulk_commit(), bulk_wait_read();
            s.sums_read[warpgroup].arrive();
            if (Ordered) count_reductions(turn);
          }
          __syncwarp();
        }
      }
      if (elect_one()) count_reductions(p.done + work.extent.batch * p.list.heads.value + work.head);
      __syncwarp();
    }
  }

  struct Consumer {
    const Params &p;
    Shared &s;
    const int warp;
    // As members, the arrays would take the whole struct to local memory.
    f32 (&dk)[dk_columns / 2], (&dv)[dv_columns / 2];
    Vec<u32, 4> (&v_fragments)[HeadDimV / 16];

    const Softmax softmax{p.job, __shfl_sync(~0u, p.state->has_bases, 0) != 0};
    typename QPipeline::State state;
    u32 iteration = 0, steps = 0;

    __device__ const WorkTile &work() const { return s.work_tiles[iteration % 2]; }
    __device__ int warpgroup() const { return warp / 4; }
    __device__ int first_row() const { return (wide ? warp % 4 : warp) * 16; }
    __device__ int column_tile() const { return wide ? 2 * warpgroup() : 0; }  // its first, of dK and dV
    __device__ static int uniform(int value) { return __shfl_sync(~0u, value, 0); }

    __device__ void pingpong_wait() const {
      if (Pingpong) named_barrier_sync(pingpong_barrier + warpgroup(), 256);
    }
    __device__ void pingpong_arrive() const {
      if (Pingpong) named_barrier_arrive(pingpong_barrier + 1 - warpgroup(), 256);
    }

    // A probability of zero would not cancel a NaN. Every warpgroup writes all the zeros, so that it waits for no
    // other.
    template <class Tile> __device__ void zero_rows(u8 *a, u8 *b, int from, int until) const {
#pragma unroll 1
      for (int line = from + threadIdx.x % 128 / 8; line < until; line += 16) {
#pragma unroll
        for (int i = 0; i < 2 * Tile::column_tiles; ++i)
          store_run(reinterpret_cast<u32 *>((i % 2 ? a : b) + i / 2 * Tile::ColumnTile::bytes + line * 128 +
                                            threadIdx.x % 8 * 16),
                    Vec<u32, 4>{});
      }
    }
    __device__ void finish_zeros() const {
      __syncwarp();
      fence_proxy_async(), named_barrier_sync(zeros_barrier + warpgroup(), 128);
    }

    // A packed tile's queries before `first` and from `end` on are other sequences'.
    __device__ void zero_other_queries(int first, int end) const {
      zero_rows<Queries>(s.q[state.stage], s.grad[state.stage], 0, first);
      zero_rows<Queries>(s.q[state.stage], s.grad[state.stage], end, tile_m);
      // In ping-pong the second warpgroup waits for the first before it reads these.
      if (int i = Pingpong ? threadIdx.x : threadIdx.x % 128; i < tile_m && (i < first || i >= end))
        s.offsets[state.stage][i] = s.deltas[state.stage][i] = 0;
      finish_zeros();
    }

    // Sᵀ = K Qᵀ, or dPᵀ = V dOᵀ.
    template <int Steps, int InRegs>
    __device__ void issue_scores(f32 (&acc)[tile_m / 2], const u8 *keys, const u8 *queries) const {
      using A = typename Keys::ColumnTile;
      using B = typename Queries::ColumnTile;
      u64 a = descriptor<A>(keys, wide ? 0 : warpgroup() * 64), b = descriptor<B>(queries);
#pragma unroll
      for (int i = 0; i < Steps; ++i) {
        u64 columns = b + i / 4 * (B::bytes / 16) + i % 4 * descriptor_step<B>;
        if (i < InRegs) Wgmma<tile_m>::template mma<T, B>(acc, v_fragments[i], columns, i > 0);
        else
          Wgmma<tile_m>::template mma<T, A, B>(acc, a + i / 4 * (A::bytes / 16) + i % 4 * descriptor_step<A>, columns,
                                               i > 0);
      }
      wgmma_commit();
    }

    // dV += Pᵀ dO, or dK += dSᵀ Q.
    template <int Count>
    __device__ void issue_sum(f32 (&acc)[Count], const Vec<u32, 4> (&a)[tile_m / 16], const u8 *queries) const {
      using B = typename Queries::Transposed;
      u64 b = descriptor<B>(queries + column_tile() * B::atom_bytes);
#pragma unroll
      for (int i = 0; i < tile_m / 16; ++i)
        Wgmma<2 * Count>::template mma<T, B>(acc, a[i], b + i * descriptor_step<B>, true);
    }

    __device__ void issue_dq(f32 (&dq)[Sums::columns / 2]) const {
      using A = typename Scores::Transposed;
      using B = typename Keys::Transposed;
      u64 a = descriptor<A>(s.ds[steps % 2] + (wide ? warpgroup() * 64 * 128 : 0), Sums::first_row(warpgroup()));
      u64 b = descriptor<B>(s.k, Sums::first_column(warpgroup()));
#pragma unroll
      for (int i = 0; i < tile_n / 16; ++i)
        Wgmma<Sums::columns>::template mma<T, A, B>(dq, a + i * descriptor_step<A>, b + i * descriptor_step<B>, i > 0);
      wgmma_commit();
    }

    // The warp's lines of the buffer that this step writes. Neither warpgroup still reads it.
    __device__ u8 *own_lines() const { return s.ds[steps % 2] + warp * 16 * 128; }

    __device__ void store_scores(const Vec<u32, 4> (&ds)[tile_m / 16]) const {
      u32 lane = threadIdx.x % 32, to = shared_address(own_lines()) + swizzled(lane % 16 * 128 + lane / 16 * 16);
#pragma unroll
      for (int i = 0; i < tile_m / 16; ++i) stmatrix((to ^ i % 4 * 32) + i / 4 * Scores::ColumnTile::bytes, ds[i]);
      fence_proxy_async();
    }

    __device__ void store_sums(const f32 (&dq)[Sums::columns / 2], int head, int m0) const {
      f32 *to = StagedSums ? s.sums[warpgroup()] : sums_at(p, work().extent.batch, head, m0, warpgroup());
#pragma unroll
      for (int i = 0; i < Sums::columns / 2; i += 4) {
        Vec<f32, 4> four = {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]};
        if constexpr (StagedSums) store_run(to + Sums::offset(i), four);
        else add_relaxed(to + Sums::offset(i), four);
      }
      if constexpr (StagedSums) fence_proxy_async(), named_barrier_arrive(sums_barrier + warpgroup(), 160);
    }

    // Calls visit with the first accumulator of each part of a fragment.
    template <int First> struct At {
      static constexpr int first = First;
    };
    template <int First = 0, class Visit> __device__ static void by_parts(Visit visit) {
      visit(At<First>{});
      if constexpr (2 * First + part < tile_m) by_parts<First + part / 2>(visit);
    }

    // From S and dP, whose wgmmas have been issued, to P and dS.
    __device__ void differentiate(f32 (&scores)[tile_m / 2], f32 (&dp)[tile_m / 2], const typename Softmax::Place &at) {
      const f32 *offsets = s.offsets[state.stage], *deltas = s.deltas[state.stage];
      if constexpr (Job::capped || (Job::drops && tile_m > 64)) {  // a part at a time, which takes fewer registers
        wgmma_wait<0>(), fence_operand(scores), fence_operand(dp);
        by_parts([&](auto i) {
          softmax.template apply<i.first, i.first + part / 2>(scores, dp, at, Statistic(offsets + 2 * i.first),
                                                              Statistic(deltas + 2 * i.first));
        });
      } else {
        Statistic ahead(offsets);
        wgmma_wait<1>(), fence_operand(scores);
        if (softmax.is_special(at)) {
          softmax.template shift<0, tile_m / 2>(scores, nullptr, at);
          ahead = Statistic(offsets);  // again, which left its registers free meanwhile
        }
        by_parts([&](auto i) {
          softmax.template probabilities<i.first, i.first + part / 2>(
              scores, i.first ? Statistic(offsets + 2 * i.first) : ahead);
        });
        fence_operand(scores), ahead = Statistic(deltas);
        // This returns at once, but its branch keeps ptxas from moving the next wait above the exponentials.
        s.q_pipeline.consumer_wait(state);
        wgmma_wait<0>(), fence_operand(dp);
        by_parts([&](auto i) {
          softmax.template gradients<i.first, i.first + part / 2>(scores, dp, nullptr, at,
                                                                  i.first ? Statistic(deltas + 2 * i.first) : ahead);
        });
      }
    }

    // One tile of one head's queries, of which those from `first` up to `end` are the sequence's.
    __device__ void step(typename Softmax::Place at, int first, int end, bool last) {
      f32 scores[tile_m / 2], dp[tile_m / 2], dq[Sums::columns / 2];
      Vec<u32, 4> probs[tile_m / 16], ds[tile_m / 16];
      const u8 *q = s.q[state.stage], *grad = s.grad[state.stage];
      bool shared_tile = Job::ragged && (first > 0 || end < tile_m);
      s.q_pipeline.consumer_wait(state);
      if (shared_tile) zero_other_queries(first, end);

      constexpr bool bits_first = Job::drops && same<typename Job::Mask, u8> && tile_m > 64;  // later they would spill
      if (bits_first) softmax.find_bits(at);
      pingpong_wait(), wgmma_fence();
      issue_scores<HeadDim / 16, 0>(scores, s.k, q), issue_scores<HeadDimV / 16, StepsInRegs>(dp, s.v, grad);
      pingpong_arrive();
      if (!bits_first) softmax.find_bits(at);
      differentiate(scores, dp, at);
#pragma unroll
      for (int i = 0; i < tile_m / 16; ++i) {
        ds[i] = OnlineSoftmax<tile_m>::template fragment<T>(dp, i);
        probs[i] = OnlineSoftmax<tile_m>::template fragment<T>(scores, i);
      }
      store_scores(ds);
      named_barrier_arrive(scores_barrier + steps % 2 * 2 + 1 - warpgroup(), 256);

      fence_operand(probs), fence_operand(ds);
      pingpong_wait(), wgmma_fence();
      issue_sum(dv, probs, grad);
      if (!EarlyDq) issue_sum(dk, ds, q);
      wgmma_commit();
      named_barrier_sync(scores_barrier + steps % 2 * 2 + warpgroup(), 256);
      if constexpr (wide) wgmma_wait<0>();  // which frees registers for dQ
      wgmma_fence(), issue_dq(dq);
      if (EarlyDq) issue_sum(dk, ds, q), wgmma_commit();
      pingpong_arrive();
      if (!EarlyDq) wgmma_wait<1>(), s.q_pipeline.consumer_release_each_if(true, state.stage);
      if constexpr (StagedSums) s.sums_read[warpgroup()].wait(steps % 2 ^ 1);
      wgmma_wait<EarlyDq>(), fence_operand(dq);
      s.kv_pipeline.consumer_release_each_if(last, 0);
      if (shared_tile) {  // or a NaN among the keys would reach the other sequences
        int upper = Sums::first_row(warpgroup()) + warp % 4 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
        for (int i = 0; i < Sums::columns / 2; ++i)
          dq[i] = select((upper + 8 * row_of(i) >= first) & (upper + 8 * row_of(i) < end), dq[i], 0.0f);
      }
      store_sums(dq, at.head, at.column);
      if (EarlyDq) wgmma_wait<0>(), s.q_pipeline.consumer_release_each_if(true, state.stage);
      fence_operand(dk), fence_operand(dv);
      ++steps, state.advance();
    }

    template <int Count>
    __device__ void store_keys(const f32 (&acc)[Count], f32 factor, const Heads<T> &whole, const Heads<f32> &partial,
                               int columns) const {
      const Extent &e = work().extent;
      int key = work().start + first_row(), rows = e.end_key() - key, column = 64 * column_tile(),
          batch = e.batch + e.keys_at;
      if (p.job.splits.value == 1)
        store_through(own_lines(), acc, factor, whole.at(batch, work().head, key) + column, whole.row, rows,
                      columns - column);
      else
        store_fragment(acc, factor, partial.at(batch, work().head, key) + column, partial.row, rows,
                       (columns + 3 & -4) - column);
    }

    __device__ void take_work_tile(int tiles) {
      const Extent &e = work().extent;
      int key = uniform(work().start) + first_row(), first = uniform(e.first), end = uniform(e.end);
      if (int valid = uniform(e.end_key() - work().start); valid < tile_n)
        zero_rows<Keys>(s.k, s.v, valid, tile_n), finish_zeros();
#pragma unroll
      for (int i = 0; i < StepsInRegs; ++i) v_fragments[i] = Keys::fragment(s.v, first_row(), 16 * i);
#pragma unroll
      for (f32 &sum : dk) sum = 0;
#pragma unroll
      for (f32 &sum : dv) sum = 0;
      Totals<f32, dk_columns / 2, PromotionInterval, true> dk_totals;
      Totals<f32, dv_columns / 2, PromotionInterval, true> dv_totals;

      // All the warp's keys are seen by the tiles of queries that start between these two.
      int unmasked_first = uniform(e.first_query(key + 15)), unmasked_last = uniform(e.end_query(key)) - tile_m;
      int m0 = uniform(work().m0), stride = uniform(work().step), head0 = uniform(first_head(p.job, work()));
      int heads = p.job.heads_per_split, head = 0;
#pragma unroll 1
      for (int left = tiles * heads; left > 0; --left) {
        step({e, head0 + head, key, m0, m0 < unmasked_first || m0 > unmasked_last}, first - m0, end - m0, left == 1);
        if (++head == heads) head = 0, m0 += stride;
        if (dk_totals.due(left)) dk_totals.promote(dk), dv_totals.promote(dv);
      }
      dk_totals.finish(dk), dv_totals.finish(dv);
      store_keys(dk, p.job.scale, p.job.dk, p.job.partial_dk, p.job.head_dim);
      store_keys(dv, p.job.gain(), p.job.dv, p.job.partial_dv, p.job.head_dim_v);
    }

    __device__ void run() {
      if (warpgroup() == 1) pingpong_arrive();
#pragma unroll 1
      for (;; ++iteration) {
        s.kv_pipeline.full[0].wait(iteration % 2);
        int tiles = uniform(work().tiles);
        if (tiles == 0) break;
        take_work_tile(tiles);
      }
      if (warpgroup() == 0) pingpong_wait();
    }
  };

  __device__ static void run(const Params &p) {
    Shared &s = *reinterpret_cast<Shared *>(aligned_shared());
    if (threadIdx.x == 0) {
      s.sums_read[0].init(1), s.sums_read[1].init(1);
      s.q_pipeline.init(256), s.kv_pipeline.init(256 + 64 * StagedSums);
    }
    if (threadIdx.x == 32) p.q.prefetch(), p.k.prefetch();
    if (threadIdx.x == 64) p.v.prefetch(), p.grad.prefetch();
    __syncthreads();
    await_previous_kernel();

    // The shuffle tells the compiler that the value is warp-uniform, which keeps descriptors in uniform registers.
    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp >= 8) {
      setmaxnreg_dec<24>();
      if (warp == 8) {
        if (elect_one()) Producer{p, s}.run();
      } else if (StagedSums && warp < 11) {
        add_sums(p, s, warp - 9);
      }
    } else {
      setmaxnreg_inc<240>();
      f32 dk[dk_columns / 2], dv[dv_columns / 2];
      Vec<u32, 4> v_fragments[HeadDimV / 16];
      Consumer{p, s, warp, dk, dv, v_fragments}.run();
    }
  }
};

}  // namespace gk
