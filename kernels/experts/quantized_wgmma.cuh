// A persistent grouped GEMM on Hopper's wgmma for quantised weights: the consumers of quantized/wgmma.cuh, behind a
// producer that follows the tile list and warps that gather the tokens.
//
// Limited by memory bandwidth and decoding with few tokens an expert, and by the tensor cores with many.
#pragma once
#include "experts/gather.cuh"
#include "quantized/wgmma.cuh"

namespace gk {

// What those consumers ask of a job. To them each tile is a matrix of its own.
template <class Config> struct TilesAsBatch {
  using T = typename Config::Element;
  using W = QuantizedWeight<Config>;
  static constexpr int outputs = 64 * Config::Warpgroups * Config::Slabs;

  const GroupedJob<Config> &grouped;
  const W &w;
  struct {
    u32 count;
    __device__ TileScheduler::Tile locate(u32 index) const { return {index, 0, 0}; }
  } scheduler;

  template <int TileSlabs> struct Source {
    static constexpr int staged = TileSlabs;
    struct Codes {
      int first;
      __device__ int slab(int i) const { return first + i; }
      __device__ u32 thread(int) const { return threadIdx.x % 128; }
    };
    __device__ static Codes codes(const TilesAsBatch &, u32, int first) { return {first}; }
  };

  template <int Tokens> __device__ void store_tile(u32 index, int, int output, const f32 *acc) const {
    grouped.template product<outputs>(index).template store<Tokens, true, Config::Paired>(output, acc);
  }
};

template <class Config> struct GroupedQuantizedWgmma : QuantizedWgmma<Config, TilesAsBatch<Config>> {
  using Job = TilesAsBatch<Config>;
  using Base = QuantizedWgmma<Config, Job>;
  using Base::Warpgroups, Base::Slabs, Base::Steps, Base::tile_slabs;
  using typename Base::T, typename Base::Shared, typename Base::Stage, typename Base::Mainloop;
  using Params = GroupedJob<Config>;
  static constexpr int threads = 128 * Warpgroups + 128;

  __device__ static void produce(const Params &p, Shared &s) {
    typename Mainloop::State state;
    for (u32 index = blockIdx.x, count = p.tiles.count(); index < count; index += gridDim.x) {
      auto tile = p.template product<Job::outputs>(index);
      int slabs = (tile.outputs + 63) / 64;
#pragma unroll 1
      for (int column = 0; column < tile.depth; column += Stage::columns, state.advance()) {
        typename Stage::Extent extent(p.weights.w, column);
        Stage &stage = s.stages[state.stage];
        Mbarrier &mbar = s.pipeline.producer_acquire(state, slabs * (extent.code_bytes + extent.record_bytes));
        const u8 *slab = tile.w;
#pragma unroll
        for (int i = 0; i < tile_slabs && i < slabs; ++i, slab += p.weights.w.slab_stride) {
          bulk_load(stage.codes[i], slab + extent.codes, extent.code_bytes, mbar);
          bulk_load(stage.records[i], slab + extent.records, extent.record_bytes, mbar);
        }
      }
    }
  }

  __device__ static void gather(const Params &p, Shared &s, int warp) {
    RowGather<T, Config::Tokens, Steps, Mainloop> rows(warp);
    for (u32 index = blockIdx.x, count = p.tiles.count(); index < count; index += gridDim.x) {
      GroupedTile tile = p.tiles.locate(index);
      rows.load_tile(p.tokens, tile.first_row, tile.rows, p.k, s.pipeline,
                     [&](u32 stage) { return s.stages[stage].x[0]; });
    }
  }

  __device__ static void run(const Params &p) {
    Shared &s = *reinterpret_cast<Shared *>(aligned_shared());
    if (threadIdx.x == 0) s.pipeline.init(128 * Warpgroups, 1 + 32);
    __syncthreads();
    await_previous_kernel();
    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), helper = warp - 4 * Warpgroups;
    if (helper >= 0) {
      if constexpr (Base::moves_registers) setmaxnreg_dec<Warpgroups == 2 ? 56 : 32>();
      if (helper == 0 && elect_one()) produce(p, s);
      if (helper > 0) gather(p, s, helper - 1);
    } else {
      if constexpr (Base::moves_registers) setmaxnreg_inc<Warpgroups == 2 ? 224 : 160>();
      Base::consume(Job{p, p.weights.w, {__shfl_sync(~0u, p.tiles.count(), 0)}}, s, warp / 4 * Slabs, 0);
    }
  }
};

}  // namespace gk
