// The gradient of a grouped product's weights on Hopper's wgmma: out[e] = grad[rows of e]ᵀ x[rows of e]. It has the
// stages and instructions of matmul/wgmma_mainloop.cuh, with both operands MN-major and a k that differs by expert.
//
// TMA loads whole k-tiles, so the consumers clear the part of the last that belongs to later experts. An expert with no
// rows has one k-tile, which is cleared whole, or filled with NaN if its offsets are invalid.
//
// Limited by the tensor cores, and with few rows an expert by writing the result.
#pragma once
#include "experts/job.cuh"
#include "matmul/wgmma_mainloop.cuh"

namespace gk {

template <class Config> struct WeightGradientWgmma : WgmmaMainloop<Config, WeightGradientWgmma<Config>> {
  using Base = WgmmaMainloop<Config, WeightGradientWgmma>;
  using Base::Warpgroups, Base::TileN, Base::PromotionInterval, Base::tile_m, Base::stage_bytes;
  using typename Base::A, typename Base::B, typename Base::Acc;
  using typename Base::Mainloop, typename Base::Stager, typename Base::Shared;
  static constexpr int consumers = 128 * Warpgroups;

  struct Params {
    OperandMaps grad, x;
    TensorMap out;
    WeightGradientJob<Config> job;
  };

  __device__ static void produce(const Params &p, Shared &s) {
    typename Mainloop::State state;
    for (u32 index = blockIdx.x; index < p.job.tiles.count; index += gridDim.x) {
      auto tile = p.job.tiles.locate(index);
      auto rows = p.job.rows_of(tile.matrix);
      TileLoader<A, 1> a(p.grad, tile.row * tile_m, p.job.n, 0, 0, 0);
      TileLoader<B, 1> b(p.x, tile.column * TileN, p.job.k, 0, 0, 0);
#pragma unroll 1
      for (int k = 0; k < max(rows.count, 1); k += A::tile_k, state.advance()) {
        Mbarrier &mbar = s.pipeline.producer_acquire(state, rows.count ? a.bytes + b.bytes : 0);
        u8 *stage = s.stages[state.stage];
        if (rows.count) a.load(stage, rows.first + k, mbar), b.load(stage + A::bytes, rows.first + k, mbar);
      }
    }
  }

  // Sets each atom's lines from `first` on.
  __device__ static void fill(u8 *stage, int first, u32 pair) {
#pragma unroll
    for (int at = 0; at < stage_bytes; at += 16 * consumers)
      if (u32 own = at + 16 * threadIdx.x; own / 128 % A::tile_k >= first)
        store_run(reinterpret_cast<u32 *>(stage + own), Vec<u32, 4>{pair, pair, pair, pair});
    fence_proxy_async(), named_barrier_sync(1, consumers);
  }

  __device__ static void consume(const Params &p, Shared &s, int warp) {
    typename Mainloop::State state;
    Stager stager(s.epilogue);
    for (u32 index = blockIdx.x; index < p.job.tiles.count; index += gridDim.x) {
      auto tile = p.job.tiles.locate(index);
      auto rows = p.job.rows_of(tile.matrix);
      Acc acc;
      define_operand(acc);
      Totals<f32, TileN / 2, PromotionInterval, true> totals;
      int count = __shfl_sync(~0u, rows.count, 0), done = 0;
      u32 last = 0;
#pragma unroll 1
      do {
        s.pipeline.consumer_wait(state);
        if (count - done < A::tile_k) fill(s.stages[state.stage], count - done, rows.valid ? 0 : 0x7fff7fff);
        Base::mma(acc, s.stages[state.stage], warp / 4 * 64, done > 0);
        wgmma_wait<1>();
        if (done > 0) s.pipeline.consumer_release(last);
        last = state.stage, state.advance(), done += A::tile_k;
        if (totals.due(done / A::tile_k))
          wgmma_wait<0>(), fence_operand(acc), totals.promote(acc[0]), fence_operand(acc);
      } while (done < count);
      wgmma_wait<0>();
      s.pipeline.consumer_release(last);
      fence_operand(acc), totals.finish(acc[0]);
#pragma unroll
      for (int j = 0; j < TileN; j += Stager::columns)
        stager.template store_tma<Stager::columns>(acc[0] + j / 2, p.out, tile.row * tile_m + 16 * warp,
                                                   tile.column * TileN + j, tile.matrix);
    }
    stager.drain();
  }

  __device__ static void run(const Params &p) {
    Shared &s = *reinterpret_cast<Shared *>(aligned_shared());
    if (threadIdx.x == 0) s.pipeline.init(4 * Warpgroups);
    __syncthreads();
    await_previous_kernel();
    if (int warp = __shfl_sync(~0u, threadIdx.x / 32, 0); warp < 4 * Warpgroups) {
      if constexpr (Base::moves_registers) setmaxnreg_inc<232>();
      consume(p, s, warp);
    } else {
      if constexpr (Base::moves_registers) setmaxnreg_dec<40>();
      if (warp == 4 * Warpgroups && elect_one()) produce(p, s);
    }
  }
};

}  // namespace gk
