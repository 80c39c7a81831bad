// A persistent, warp-specialised FP8 GEMM on Hopper's wgmma, with DeepGEMM's promotion: each k-tile's sums start from
// zero, and are added to float32 totals, times any scales that vary along k.
//
// One thread loads the codes by TMA, and one warp the scales by cp.async, whatever their strides. Scales that are the
// same along k come with the last k-tile. Each consumer warpgroup has 64 rows of A by Chunks times MmaN of B, and holds
// the sums of one chunk beside all the totals. It waits for them, so the other warpgroup keeps the tensor cores busy
// meanwhile. A is in registers if it is prepacked.
//
// A cluster either multicasts B to ClusterM tiles, or splits k over ClusterK blocks.
//
// Limited by the tensor cores and the power that they draw; with few tokens, by memory bandwidth.
#pragma once
#include "common/split_sums.cuh"
#include "fp8/tile_store.cuh"
#include "fp8/wgmma_instruction.cuh"

namespace gk {

template <class Config> struct ScaledWgmma : Config {
  using Config::BlockColumns;  // of B, that share a scale by_block
  using Config::ClusterM, Config::ClusterK, Config::BlocksPerSM;
  using Config::ReadOnce;     // of A, which L2 should then evict before what the next kernel prefetches
  using Config::ScaleStages;  // one will do if scales come once a tile, and a tile has at least Stages k-tiles
  using Config::ScalingA, Config::ScalingB, Config::Packed, Config::WeightIsA;
  using Config::Stages, Config::EpilogueStages;  // with none of those, the result is stored from registers
  using Config::Warpgroups, Config::Chunks, Config::MmaN, Config::TakesTurns;
  using typename Config::A, typename Config::B;

  static constexpr int tile_m = 64 * Warpgroups, tile_n = Chunks * MmaN, cluster = ClusterM * ClusterK;
  static constexpr bool moves_registers = Warpgroups > 1 && tile_n + MmaN >= 224, waits_itself = true;
  static constexpr int threads = 128 * Warpgroups + (moves_registers ? 128 : 64), resident = BlocksPerSM;

  using Operands = ScaledOperands<Config>;
  using Epilogue = StripEpilogue<Config>;
  using Store = TileStore<Config, tile_n>;
  using TileA = SharedTile<u8, tile_m, true>;
  using TileB = SharedTile<u8, tile_n, true>;
  using Mainloop = Pipeline<Stages, ClusterM, cluster>;
  using Reduction = SplitKReduction<Warpgroups * 128, 1, ClusterK, tile_n / 8>;
  using Totals = f32[Chunks][MmaN / 2];

  struct Params {
    OperandMaps a, b;
    TensorMap out, out_rest;
    ScaledJob<Config> job;  // whose scheduler is of clusters
    i64 prefetched;         // k-tiles of the weight that L2 is asked for before the PDL wait
  };

  struct StagedScales {
    f32 a[tile_m], b[tile_n];  // by_block, b has one for each BlockColumns
  };

  struct Shared {
    u8 stages[Stages][TileA::bytes + TileB::bytes];
    u8 epilogue[EpilogueStages * Store::bytes + (EpilogueStages ? 0 : 16)];
    StagedScales scales[ScaleStages];
    Mainloop pipeline;
    DsmemExchange exchange;
  };

  struct Tile {
    int m0, n0;
  };

  __device__ static Tile locate(const Params &p, u32 index) {
    auto tile = p.job.scheduler.locate(index);
    return {int(tile.row * ClusterM + blockIdx.x % ClusterM) * tile_m, int(tile.column) * tile_n};
  }

  // Visits the block's tiles with their range of k-tiles.
  template <class Visit> __device__ static void for_each_tile(const Params &p, Visit visit) {
    u32 k_tiles = p.job.operands.k_tiles(), part = blockIdx.x % ClusterK;
    for (u32 index = blockIdx.x / cluster; index < u32(p.job.scheduler.count); index += gridDim.x / cluster) {
      visit(index, int(k_tiles * part / ClusterK), int(k_tiles * (part + 1) / ClusterK));
      if (ClusterK > 1) return;
    }
  }

  // The codes of a tile's slabs, of which `count` are in bounds.
  struct Slabs {
    const u8 *first[Warpgroups];
    int count;

    __device__ Slabs(const Operands &operands, int m0) : count(min(max(int(operands.m) - m0, 0) / 64, +Warpgroups)) {
#pragma unroll
      for (int i = 0; i < Warpgroups; ++i) first[i] = operands.slab(m0 / 64 + i);
    }

    template <class Visit> __device__ void for_each(int k_tile, Visit visit) const {
#pragma unroll
      for (int i = 0; i < Warpgroups; ++i)
        if (i < count) visit(i, first[i] + i64(k_tile) * Operands::slab_bytes);
    }
  };

  // Safe before the PDL wait: L2 is coherent with any later write.
  __device__ static void prefetch_weight(const Params &p) {
    const Operands &operands = p.job.operands;
    int m0 = locate(p, blockIdx.x / cluster).m0, begin = operands.k_tiles() * (blockIdx.x % ClusterK) / ClusterK;
#pragma unroll 1
    for (int k_tile = begin; k_tile < min(begin + int(p.prefetched), operands.k_tiles()); ++k_tile) {
      if constexpr (Packed)
        Slabs(operands, m0).for_each(k_tile, [&](int, const u8 *codes) {
          prefetch_to_l2(reinterpret_cast<u64>(codes), operands.bytes_in(k_tile));
        });
      else if (m0 + tile_m <= operands.m) p.a.whole.prefetch(k_tile * Operands::tile_k, m0, 0);
    }
  }

  __device__ static void produce_codes(const Params &p, Shared &s) {
    const Operands &operands = p.job.operands;
    typename Mainloop::State state;
    for_each_tile(p, [&](u32 index, int begin, int end) {
      Tile tile = locate(p, index);
      TileLoader<TileA, 1> a(p.a, tile.m0, operands.m, 0, 0, 0);
      TileLoader<TileB, ClusterM> b(p.b, tile.n0, operands.n, 0, blockIdx.x % ClusterM, 3);
      Slabs slabs(operands, tile.m0);
#pragma unroll 1
      for (int k_tile = begin; k_tile < end; ++k_tile, state.advance()) {
        u8 *stage = s.stages[state.stage];
        u32 bytes = operands.bytes_in(k_tile);
        Mbarrier &mbar = s.pipeline.producer_acquire(state, (Packed ? slabs.count * bytes : a.bytes) + b.bytes);
        auto load_a = [&](auto... policy) {
          if constexpr (Packed)
            slabs.for_each(k_tile, [&](int i, const u8 *codes) {
              bulk_load(stage + i * Operands::slab_bytes, codes, bytes, mbar, policy...);
            });
          else if (a.boxes) a.map->load(stage, k_tile * Operands::tile_k, tile.m0, 0, mbar, policy...);
        };
        if constexpr (ReadOnce) load_a(u64(evict_first));
        else load_a();
        b.load(stage + TileA::bytes, k_tile * Operands::tile_k, mbar);
      }
    });
    if constexpr (ClusterM > 1) s.pipeline.producer_tail(state);
  }

  // By a warp, for each 128 bytes of a tile's residual.
  __device__ static void prefetch_residual(const Params &p, Tile tile) {
    constexpr int width = 128 / sizeof(typename Config::Out), tokens = WeightIsA ? tile_n : tile_m;
    constexpr int lines = ((WeightIsA ? tile_m : tile_n) + width - 1) / width;
#pragma unroll 1
    for (int i = threadIdx.x % 32; i < tokens * lines; i += 32) {
      int token = (WeightIsA ? tile.n0 : tile.m0) + i / lines,
          output = (WeightIsA ? tile.m0 : tile.n0) + i % lines * width;
      if (token < int(WeightIsA ? p.job.operands.n : p.job.operands.m) && output < int(p.job.layers.outputs[0]))
        prefetch_line_to_l2(p.job.residual.at(token, output));
    }
  }

  // A lane's share of a tile's Count scales. Finding them takes the warp longer than a k-tile's wgmmas, so it does that
  // once a tile.
  template <int Count> struct ScaleCopies {
    const f32 *first[(Count + 31) / 32];

    template <class Find> __device__ explicit ScaleCopies(Find find) {
#pragma unroll
      for (int i = 0; i < Count; i += 32) first[i / 32] = find(i + threadIdx.x % 32);
    }

    __device__ void copy(f32 *to, i64 offset) const {
      u32 lane = threadIdx.x % 32;
#pragma unroll
      for (int i = 0; i < Count; i += 32)
        if (i + 32 <= Count || i + lane < Count) cp_async_element(to + i + lane, first[i / 32] + offset, true);
    }
  };

  __device__ static void produce_scales(const Params &p, Shared &s) {
    const Operands &operands = p.job.operands;
    constexpr int sharing = ScalingB == by_block ? BlockColumns : 1;
    typename Mainloop::State state;
    for_each_tile(p, [&](u32 index, int begin, int end) {
      Tile tile = locate(p, index);
      ScaleCopies<tile_m> a([&](int i) { return operands.a_scale(tile.m0 + i, 0); });
      ScaleCopies<tile_n / sharing> b([&](int i) { return operands.b_scale(tile.n0 + i * sharing, 0); });
#pragma unroll 1
      for (int k_tile = begin; k_tile < end; ++k_tile, state.advance()) {
        StagedScales &to = s.scales[ScaleStages > 1 ? state.stage : 0];
        s.pipeline.empty[state.stage].wait(state.phase ^ 1);
        if (ScalingA != at_end) a.copy(to.a, k_tile * operands.a_scales.column);
        if (ScalingB != at_end) b.copy(to.b, k_tile * operands.b_scales.column);
        if (ScalingA == at_end && k_tile == end - 1) a.copy(to.a, 0);
        if (ScalingB == at_end && k_tile == end - 1) b.copy(to.b, 0);
        asm volatile(
            "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&s.pipeline.full[state.stage]))
            : "memory");
        if (Config::HasResidual && k_tile == max(end - Stages, begin)) prefetch_residual(p, tile);
      }
    });
    cp_async_commit(), cp_async_wait();
  }

  // Each thread has read its own block's scales and fragments. The other block writes only B, which wgmma reads, so one
  // message to it from each warp will do.
  __device__ static void release_if(bool wanted, Shared &s, u32 stage) {
    __syncwarp();
    s.pipeline.empty[stage].arrive_if(wanted);
    if constexpr (ClusterM > 1)
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(
                       map_shared_rank(blockIdx.x % 2 ^ 1, &s.pipeline.empty[stage])),
                   "r"(u32(wanted && threadIdx.x % 32 == 0))
                   : "memory");
  }

  // The warpgroups' chunks alternate, or else both may finish together, and then promote together.
  __device__ static void await_turn(int warp) {
    if constexpr (TakesTurns) named_barrier_sync(3 + warp / 4, 256);
  }
  __device__ static void pass_turn(int warp) {
    if constexpr (TakesTurns) named_barrier_arrive(4 - warp / 4, 256);
  }

  // Issues the wgmmas of one chunk of a k-tile.
  __device__ static void mma(const Operands &operands, f32 (&sums)[MmaN / 2], Vec<u32, 4> (&fragments)[4],
                             const u8 *stage, int warpgroup, int k_tile, int chunk) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      bool arranges = Packed && chunk == 0 && step < 2;  // the first fragment, and then the rest behind its wgmma
#pragma unroll
      for (int i = step; arranges && i < 1 + 3 * step; ++i) {
        operands.arrange_fragment(fragments[i], k_tile, i);
#pragma unroll
        for (u32 &word : fragments[i].at) asm volatile("" : "+r"(word)::"memory");
      }
      if (step == 0 || arranges) wgmma_fence();
      u64 b = descriptor<TileB>(stage + TileA::bytes) + chunk * MmaN * 128 / 16 + step * descriptor_step<TileB>;
      if constexpr (Packed) Fp8Wgmma<MmaN>::template mma<A, B>(sums, fragments[step], b, step > 0);
      else
        Fp8Wgmma<MmaN>::template mma<A, B>(
            sums, descriptor<TileA>(stage, 64 * warpgroup) + step * descriptor_step<TileA>, b, step > 0);
    }
    wgmma_commit();
  }

  __device__ static Vec<f32, 2> row_scales(const StagedScales &scales, u32 strip) {
    const f32 *first = scales.a + Operands::first_row(strip);
    if constexpr (Packed) return load_run<2>(first);
    else return {first[0], first[Operands::second_row]};
  }

  __device__ static Vec<f32, 2> column_scales(const StagedScales &scales, int column) {
    return load_run<2>(scales.b + column + threadIdx.x % 4 * 2);
  }

  // What a chunk's sums are multiplied by in each of a lane's rows, but for B's scales by_row.
  struct Factors {
    static constexpr int columns = ScalingB == by_block ? BlockColumns : MmaN;
    Vec<f32, 2> of[MmaN / columns];

    __device__ Factors(const StagedScales &scales, u32 strip, int chunk) {
      Vec<f32, 2> rows = ScalingA == at_end ? Vec<f32, 2>{1, 1} : row_scales(scales, strip);
#pragma unroll
      for (int i = 0; i < MmaN / columns; ++i) {
        f32 block = ScalingB == by_block ? scales.b[chunk * MmaN / columns + i] : 1;
        of[i] = {rows.at[0] * block, rows.at[1] * block};
      }
    }
  };

  __device__ static void promote(f32 (&totals)[MmaN / 2], const f32 (&sums)[MmaN / 2], const Factors &factors,
                                 const StagedScales &scales, int chunk) {
#pragma unroll
    for (int j = 0; j < MmaN; j += 8) {
      Vec<f32, 2> columns = ScalingB == by_row ? column_scales(scales, chunk * MmaN + j) : Vec<f32, 2>{1, 1};
      Vec<f32, 2> rows = factors.of[j / Factors::columns];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        f32 &total = totals[j / 2 + i], sum = sums[j / 2 + i];
        if constexpr (ScalingA == at_end && ScalingB == at_end) total += sum;
        else total = fma(sum, rows.at[i / 2] * columns.at[i % 2], total);
      }
    }
    fence_operand(totals);  // or the next chunk's sums would need registers of their own
  }

  // Leaves `state` at the last k-tile, which it has not released.
  //
  // From a chunk's end to the next one's start there is only the other warpgroup's chunk to hide behind. So the next
  // stage is awaited beforehand, and with no branch in the way its fragments load during the promotion.
  __device__ static void sum(const Operands &operands, Shared &s, typename Mainloop::State &state, Totals &totals,
                             int warp, int k_tile, int end) {
    Vec<u32, 4> fragments[4];
    auto read_fragments = [&] {
#pragma unroll
      for (int step = 0; step < 4 * Packed; ++step)
        fragments[step] = Operands::read_fragment(s.stages[state.stage], warp, step);
    };
    s.pipeline.consumer_wait(state), read_fragments();
#pragma unroll 1
    do {
      u32 stage = state.stage;
      const StagedScales &scales = s.scales[ScaleStages > 1 ? stage : 0];
#pragma unroll
      for (int chunk = 0; chunk < Chunks; ++chunk) {
        f32 sums[MmaN / 2];
        await_turn(warp);
        mma(operands, sums, fragments, s.stages[stage], warp / 4, k_tile, chunk);
        pass_turn(warp);
        Factors factors(scales, warp, chunk);
        bool last = chunk == Chunks - 1, more = k_tile + 1 < end;
        if (last && more) state.advance();
        if (last) s.pipeline.consumer_wait(state);
        wgmma_wait<0>(), fence_operand(sums);
        if (last && ScalingB != by_row) release_if(more, s, stage);
        if (last) read_fragments();
        promote(totals[chunk], sums, factors, scales, chunk);
        if (last && ScalingB == by_row) release_if(more, s, stage);
      }
    } while (++k_tile < end);
  }

  __device__ static void apply_last_scales(f32 *totals, const StagedScales &scales, u32 strip) {
    Vec<f32, 2> rows = ScalingA == at_end ? row_scales(scales, strip) : Vec<f32, 2>{1, 1};
#pragma unroll
    for (int j = 0; j < tile_n; j += 8) {
      Vec<f32, 2> columns = ScalingB == at_end ? column_scales(scales, j) : Vec<f32, 2>{1, 1};
#pragma unroll
      for (int i = 0; i < 4; ++i) totals[j / 2 + i] = product(totals[j / 2 + i] * rows.at[i / 2], columns.at[i % 2]);
    }
  }

  __device__ static void consume(const Params &p, Shared &s, int warp) {
    typename Mainloop::State state;
    if (warp >= 4) pass_turn(warp);
    for_each_tile(p, [&](u32 index, int begin, int end) {
      Totals totals = {};
      sum(p.job.operands, s, state, totals, warp, begin, end);
      if constexpr (ScalingA == at_end || ScalingB == at_end)
        apply_last_scales(totals[0], s.scales[ScaleStages > 1 ? state.stage : 0], warp);
      release_if(true, s, state.stage), state.advance();

      Tile tile = locate(p, index);
      if constexpr (ClusterK > 1) {
        static_assert(Reduction::bytes <= sizeof(s.stages));
        auto store_quad = [&](int quad, f32 *values) {
          Epilogue epilogue(p.job, tile.m0, warp, tile.n0 + 8 * quad);
          epilogue.template finish<8>(values), epilogue.template store<8>(values);
        };
        Reduction::reduce(s.stages, totals[0], store_quad, &s.exchange);
      } else {
        // Unless it comes in pairs, a whole chunk's residual would not fit the registers.
        constexpr bool roomy = Config::Paired || !Config::HasResidual || tile_n * BlocksPerSM * BlocksPerSM <= 128;
        constexpr int width = roomy ? MmaN : MmaN % 16 ? 8 : 16;
#pragma unroll
        for (int j = 0; j < tile_n; j += width) {
          Epilogue epilogue(p.job, tile.m0, warp, tile.n0 + j);
          epilogue.template finish<width>(totals[0] + j / 2);
          if constexpr (EpilogueStages == 0) epilogue.template store<width>(totals[0] + j / 2);
        }
        if constexpr (EpilogueStages > 0)
          Store::store(s.epilogue, totals[0], p.out, p.out_rest, tile.m0, tile.n0, warp);
      }
    });
    if (warp < 4) await_turn(warp);
    if (EpilogueStages > 0) bulk_wait_read();
  }

  __device__ static void run(const Params &p) {
    Shared &s = *reinterpret_cast<Shared *>(aligned_shared());
    const Operands &operands = p.job.operands;
    if (threadIdx.x == 0)
      s.pipeline.init((128 + 4 * (ClusterM - 1)) * Warpgroups / ClusterM, 1 + 32), Reduction::expect(s.exchange);
    if (threadIdx.x == 32 && !Packed) (operands.m < tile_m ? p.a.edge : p.a.whole).prefetch();
    if (threadIdx.x == 64) (operands.n < tile_n / ClusterM ? p.b.edge : p.b.whole).prefetch();
    if (threadIdx.x == 96 && EpilogueStages > 0) p.out.prefetch();
    __syncthreads();
    if constexpr (ClusterM > 1) cluster_arrive(), cluster_wait();
    // The shuffle tells the compiler that the value is warp-uniform, which keeps descriptors in uniform registers.
    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (WeightIsA && warp == 0 && elect_one()) prefetch_weight(p);
    __syncwarp();
    await_previous_kernel();

    if (warp / 4 == Warpgroups) {
      if constexpr (moves_registers) setmaxnreg_dec<40>();
      if (warp % 4 == 1) produce_scales(p, s);
      else if (warp % 4 == 0 && elect_one()) produce_codes(p, s);
      __syncwarp();
      if constexpr (ClusterK > 1) s.exchange.sync_peers();
    } else {
      if constexpr (moves_registers) setmaxnreg_inc<232>();
      consume(p, s, warp);
    }
  }
};

}  // namespace gk
