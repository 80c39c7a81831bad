// A persistent grouped GEMM on Hopper's wgmma, for dense 16-bit weights of either major, after SonicMoE. It has the
// stages and instructions of matmul/wgmma_mainloop.cuh.
//
// The producer draws tiles from a counter, since their costs differ, and passes them to the other warps. It loads the
// weights by TMA, and the rows too unless they are Gathered. A warpgroup whose 64 rows lie beyond the expert's last
// leaves the tensor cores to the other. A cluster of ClusterM blocks shares the weights, and takes its tiles in a fixed
// order.
//
// If Early, the list and the weights were written before the previous kernel started, and the producer does not wait
// for that one. So the weights stream across the boundary.
//
// If Gated, the epilogue applies the gate. A tile has the same rows of the gate and of up, one half after the other, or
// Interleaved as they lie.
//
// Limited by memory bandwidth with few rows an expert, and by the tensor cores with many.
#pragma once
#include "experts/gate.cuh"
#include "experts/gather.cuh"
#include "matmul/wgmma_mainloop.cuh"

namespace gk {

template <class Config> struct GroupedWgmma : WgmmaMainloop<Config, GroupedWgmma<Config>> {
  using Base = WgmmaMainloop<Config, GroupedWgmma>;
  using Base::Gated, Base::Interleaved, Base::Gathered, Base::Biased, Base::KMajorB;
  using Base::Warpgroups, Base::TileN, Base::ClusterM, Base::PromotionInterval, Base::tile_m;
  using typename Base::Mainloop, typename Base::Stager;
  using typename Base::T, typename Base::A, typename Base::B, typename Base::Acc;

  static constexpr int threads = 128 * Warpgroups + 128, parts = Gated && !Interleaved ? 2 : 1, out_n = TileN >> Gated;
  static_assert(!Config::Early || (Gathered && !Base::moves_registers));
  using Part = SharedTile<T, TileN / parts, KMajorB>;
  using TileQueue = Pipeline<2, 1>;

  struct Params {
    OperandMaps weights, up;  // the last if there are two parts
    TensorMap x, out;
    GroupedJob<Config> job;  // whose n is that of the result, and whose weights' stride is along their maps' third axis
    Gate<Config> gate;
    i64 counter;
  };

  struct Shared : Base::Shared {
    GroupedTile tiles[2];
    TileQueue queue;
  };

  // The block's share of a cluster's tile. Each has a warpgroup's rows before any has two.
  __device__ static GroupedTile own_tile(const Params &p, u32 index) {
    GroupedTile tile = p.job.tiles.template locate<Config::Early>(index);
    if constexpr (ClusterM > 1) {
      int share = tile.rows <= 64 * ClusterM ? 64 : tile_m, before = Base::rank() * share;
      tile.first_row += before, tile.rows = min(max(tile.rows - before, 0), share);
    }
    return tile;
  }

  __device__ static void produce(const Params &p, Shared &s) {
    typename Mainloop::State state;
    typename TileQueue::State slot;
    auto announce = [&](const GroupedTile &tile) {
      s.queue.empty[slot.stage].wait(slot.phase ^ 1);
      s.tiles[slot.stage] = tile, s.queue.full[slot.stage].arrive(), slot.advance();
    };
    u32 *drawn = p.job.tiles.list->drawn + p.counter, count = p.job.tiles.template count<Config::Early>();
    for (u32 index = blockIdx.x / ClusterM; index < count;
         index = Base::clusters() + (ClusterM > 1 ? index : atomicAdd(drawn, 1))) {
      GroupedTile tile = own_tile(p, index);
      announce(tile);
      TileLoader<Part, ClusterM> w(p.weights, tile.column * Part::rows, int(p.job.n) << (Gated && Interleaved),
                                   tile.expert * int(p.job.weights.stride), Base::rank(), 3),
          up = w;
      up.map += sizeof(OperandMaps) / sizeof(TensorMap);
      int boxes = Gathered ? 0 : (tile.rows + 63) / 64;
#pragma unroll 1
      for (int k = 0; k < int(p.job.k); k += A::tile_k, state.advance()) {
        Mbarrier &mbar = s.pipeline.producer_acquire(state, parts * w.bytes + boxes * A::atom_bytes);
        u8 *stage = s.stages[state.stage];
        w.load(stage + A::bytes, k, mbar);
        if constexpr (parts == 2) up.load(stage + A::bytes + Part::bytes, k, mbar);
#pragma unroll
        for (int i = 0; i < Warpgroups; ++i)
          if (i < boxes) p.x.load(stage + i * A::atom_bytes, k, tile.first_row + 64 * i, 0, mbar);
      }
    }
    announce({-1});
    if constexpr (ClusterM > 1) s.pipeline.producer_tail(state);
  }

  // Calls visit with each tile that the producer announces, by a whole warp. The shuffles tell the compiler that a tile
  // is warp-uniform.
  template <class Visit> __device__ static void for_each_announced(Shared &s, Visit visit) {
    for (typename TileQueue::State slot;; slot.advance()) {
      s.queue.consumer_wait(slot);
      GroupedTile tile = s.tiles[slot.stage];
      s.queue.consumer_release_each_if(true, slot.stage);
      auto uniform = [](int value) { return __shfl_sync(~0u, value, 0); };
      if (uniform(tile.expert) < 0) return;
      visit(GroupedTile{tile.expert, uniform(tile.first_row), uniform(tile.rows), uniform(tile.column)});
    }
  }

  __device__ static void gather(const Params &p, Shared &s, int warp) {
    RowGather<T, tile_m, 1, Config::RaggedK, Mainloop> rows(warp);
    for_each_announced(s, [&](const GroupedTile &tile) {
      rows.load_tile(p.job.tokens, tile.first_row, tile.rows, p.job.k, s.pipeline,
                     [&](u32 stage) { return s.stages[stage]; });
    });
  }

  // A lane's two accumulators from `i` on, with the biases from `bias` on if those are inside.
  __device__ static Vec<f32, 2> biased_pair(const f32 *acc, int i, const T *bias, bool inside) {
    if constexpr (!Biased) return {acc[i], acc[i + 1]};
    u32 pair = load_if(inside, reinterpret_cast<const u32 *>(bias) + threadIdx.x % 4);
    return {acc[i] + widen(T{u16(pair)}), acc[i + 1] + widen(T{u16(pair >> 16)})};
  }

  // A lane's two results in the upper or lower half of a fragment, among the eight from the tile's column j on.
  __device__ static Vec<f32, 2> results(const Params &p, const GroupedTile &tile, const f32 *acc, int j, int half) {
    int output = tile.column * out_n + j;
    const T *bias = p.job.bias.data + tile.expert * p.job.bias.row;
    bool inside = output < int(p.job.n);
    if constexpr (!Gated) {
      return biased_pair(acc, j / 2 + 2 * half, bias + output, inside);
    } else if constexpr (!Interleaved) {
      auto gate = biased_pair(acc, j / 2 + 2 * half, bias + output, inside),
           up = biased_pair(acc, (out_n + j) / 2 + 2 * half, bias + p.job.n + output, inside);
      return {p.gate(gate.at[0], up.at[0]), p.gate(gate.at[1], up.at[1])};
    } else {
      // Lane q of a quad has the results q and 4 + q, and stores 2q and 2q + 1.
      auto left = biased_pair(acc, j + 2 * half, bias + 2 * output, inside),
           right = biased_pair(acc, j + 4 + 2 * half, bias + 2 * output + 8, inside);
      f32 low = p.gate(left.at[0], left.at[1]), high = p.gate(right.at[0], right.at[1]);
      u32 q = threadIdx.x % 4, source = (2 * q + q / 2) % 4;
      f32 a = __shfl_sync(~0u, select(q % 2, high, low), source, 4),
          b = __shfl_sync(~0u, select(q % 2, low, high), source ^ 1, 4);
      return {select(q < 2, a, b), select(q < 2, b, a)};
    }
  }

  // TMA would write into the next expert's rows, so the warp stores the last few of an expert itself.
  __device__ static void store_rows(const Params &p, Stager &stager, const f32 *values, int row, int rows, int output) {
    stager.drain();
    const u8 *buffer = stager.template to_shared<Stager::columns>(values);
    __syncwarp();
    int line = threadIdx.x % 32 / 8, along = threadIdx.x % 8 * 8;
#pragma unroll 1
    for (int first = 0; first < rows; first += 4)
      if (int i = first + line; i < rows && output + along < int(p.job.n))
        store_aligned(p.job.out.data + (row + i) * p.job.out.row + output + along,
                      load_run<8>(reinterpret_cast<const T *>(buffer + Stager::template offset<64>(i, along))));
    __syncwarp();
  }

  __device__ static void store_tile(const Params &p, const GroupedTile &tile, int row, const f32 *acc, Stager &stager) {
#pragma unroll
    for (int chunk = 0; chunk < out_n; chunk += Stager::columns) {
      int output = tile.column * out_n + chunk, rows = tile.rows - row;
      if (rows <= 0 || output >= int(p.job.n)) return;
      f32 values[Stager::columns / 2];
#pragma unroll
      for (int i = 0; i < Stager::columns / 4; ++i) {
        Vec<f32, 2> pair = results(p, tile, acc, chunk + i / 2 * 8, i % 2);
        values[2 * i] = pair.at[0], values[2 * i + 1] = pair.at[1];
      }
      if (rows >= 16) stager.template store_tma<Stager::columns>(values, p.out, tile.first_row + row, output, 0);
      else store_rows(p, stager, values, tile.first_row + row, rows, output);
    }
  }

  // Two lanes for each 64 rows of the weights.
  __device__ static void prefetch_bias(const Params &p, const GroupedTile &tile) {
    int lane = threadIdx.x % 32, row = tile.column * Part::rows + lane / 2 * 64;
    if (lane / 2 * 64 < Part::rows && row < int(p.job.n) << (Gated && Interleaved))
      asm volatile("prefetch.global.L1 [%0];" ::"l"(p.job.bias.at(tile.expert, row + lane % parts * p.job.n)));
  }

  __device__ static void consume(const Params &p, Shared &s, int warp) {
    typename Mainloop::State state;
    Stager stager(s.epilogue);
    int k_tiles = u32(p.job.k + A::tile_k - 1) / A::tile_k, row = warp / 4 * 64;
    for_each_announced(s, [&](const GroupedTile &tile) {
      if (row >= tile.rows) {
#pragma unroll 1
        for (int i = 0; i < k_tiles; ++i, state.advance())
          s.pipeline.consumer_wait(state), __syncwarp(), s.pipeline.consumer_release(state.stage);
        return;
      }
      if constexpr (Biased) prefetch_bias(p, tile);
      Acc acc;
      define_operand(acc);
      Totals<f32, TileN / 2, PromotionInterval, true> totals;
      u32 last = 0;
      int k_tile = 0;
#pragma unroll 1
      do {
        s.pipeline.consumer_wait(state);
        Base::mma(acc, s.stages[state.stage], row, k_tile > 0);
        wgmma_wait<1>();
        if (k_tile > 0) s.pipeline.consumer_release(last);
        last = state.stage, state.advance();
        if (totals.due(k_tile + 1)) wgmma_wait<0>(), fence_operand(acc), totals.promote(acc[0]), fence_operand(acc);
      } while (++k_tile < k_tiles);
      wgmma_wait<0>();
      s.pipeline.consumer_release(last);
      fence_operand(acc), totals.finish(acc[0]);
      store_tile(p, tile, 16 * warp, acc[0], stager);
    });
    stager.drain();
  }

  __device__ static void run(const Params &p) {
    Shared &s = *reinterpret_cast<Shared *>(aligned_shared());
    if (threadIdx.x == 0) s.pipeline.init(4 * Warpgroups, 1 + 32 * Gathered);
    if (threadIdx.x == 32) s.queue.init(128 * Warpgroups + 32 * gather_warps * Gathered), p.out.prefetch();
    if (threadIdx.x == 64 && !Gathered) p.x.prefetch();
    if (threadIdx.x == 96 && p.job.n >= Part::rows) p.weights.whole.prefetch(), p.up.whole.prefetch();
    __syncthreads();
    if constexpr (ClusterM > 1) cluster_arrive(), cluster_wait();

    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), helper = warp - 4 * Warpgroups;
    if (Config::Early && helper == 0) release_next_kernel();
    else await_previous_kernel();
    if (helper >= 0) {
      if constexpr (Base::moves_registers) setmaxnreg_dec<72>();
      if (helper == 0 && elect_one()) produce(p, s);
      if (helper > 0 && Gathered) gather(p, s, helper - 1);
    } else {
      if constexpr (Base::moves_registers) setmaxnreg_inc<216>();
      consume(p, s, warp);
    }
  }
};

}  // namespace gk
