// A persistent grouped GEMM on Hopper's wgmma for quantised weights: the consumers of quantized/wgmma.cuh, behind a
// producer that follows the tile list and warps that gather the tokens.
//
// If Gated, the epilogue applies the gate. Interleaved, a lane's two rows are a gate and its up. Otherwise a stage has
// their slabs alternately, and half of each warp decodes either, as in quantized/layers.cuh.
//
// Limited by memory bandwidth and decoding with few tokens an expert, and by the tensor cores with many.
#pragma once
#include "experts/gate.cuh"
#include "experts/gather.cuh"
#include "quantized/wgmma.cuh"

namespace gk {

// What those consumers ask of a job. To them each tile is a matrix of its own.
template <class Config> struct TilesAsBatch {
  using T = typename Config::Element;
  using W = QuantizedWeight<Config>;
  static constexpr int parts = Config::Gated && !Config::Interleaved ? 2 : 1;
  static constexpr int outputs = 64 * Config::Warpgroups * Config::Slabs >> Config::Gated;

  const GroupedJob<Config> &grouped;
  const Gate<Config> &gate;
  const W &w;
  struct {
    u32 count;
    __device__ TileScheduler::Tile locate(u32 index) const { return {index, 0, 0}; }
  } scheduler;

  template <int TileSlabs> struct Source {
    static constexpr int staged = TileSlabs;
    struct Codes {
      int first;
      __device__ int slab(int i) const { return (first + i) / parts * parts + threadIdx.x / 16 % parts; }
      __device__ u32 thread(int i) const {
        return (first + i) % parts * 64 + threadIdx.x % 128 / 32 * (32 / parts) + threadIdx.x % (32 / parts);
      }
    };
    __device__ static Codes codes(const TilesAsBatch &, u32, int first) { return {first}; }
  };

  // Each of these takes a warp's accumulators for 16 of the tile's rows of the weight, from `row` on.
  template <int Tokens> __device__ void store_tile(u32 index, int, int row, const f32 *acc) const {
    if constexpr (Config::Gated) store_gated<Tokens>(grouped.tiles.locate(index), row, acc);
    else grouped.template product<outputs>(index).template store<Tokens, true, Config::Paired>(row, acc);
  }

  template <int Tokens> __device__ void store_gated(const GroupedTile &tile, int row, const f32 *acc) const {
    int lane = threadIdx.x % 32, up = lane / 16 % parts, n = grouped.n;
    int output = tile.column * outputs + row / 2 + lane % (32 / parts) / 4 * parts, token = lane % 4 * 2 + up;
    int valid = output < n ? tile.rows - token : 0;
    f32 bias[2];  // of the lane's two rows
#pragma unroll
    for (int j = 0; j < 2; ++j)
      bias[j] = widen(T{u16(load_if(grouped.biased && output < n,
                                    grouped.bias.at(tile.expert, (parts == 2 ? up * n + output : 2 * output) + j)))});
    T *to = grouped.out.data + (tile.first_row + token) * grouped.out.row + output;
#pragma unroll
    for (int later = 0; later < Tokens; later += 8, acc += 4, to += 8 * grouped.out.row) {
      asm volatile("" : "+l"(to));  // or the compiler keeps every token's address, and spills
      f32 values[2];                // of two tokens if interleaved, and else of two outputs
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        if constexpr (parts == 1) {
          values[j] = gate(acc[j] + bias[0], acc[2 + j] + bias[1]);
          store_if(later + j < valid, to + j * grouped.out.row, narrow<T>(values[j]));
        } else {  // the gate's lane finishes the first of a pair of tokens, and up's the second
          f32 own = select(up, acc[2 * j + 1], acc[2 * j]) + bias[j],
              other = __shfl_xor_sync(~0u, select(up, acc[2 * j], acc[2 * j + 1]) + bias[j], 16);
          values[j] = gate(select(up, other, own), select(up, own, other));
        }
      }
      if constexpr (parts == 2)
        store_if(later < valid, reinterpret_cast<u32 *>(to), narrow_pair<T>(values[0], values[1]));
    }
  }
};

template <class Config> struct GroupedQuantizedWgmma : QuantizedWgmma<Config, TilesAsBatch<Config>> {
  using Job = TilesAsBatch<Config>;
  using Base = QuantizedWgmma<Config, Job>;
  using Base::Warpgroups, Base::Slabs, Base::Steps, Base::tile_slabs;
  using typename Base::T, typename Base::Shared, typename Base::Stage, typename Base::Mainloop;
  static constexpr int threads = 128 * Warpgroups + 128, parts = Job::parts;
  static_assert(Warpgroups == 2 || !Base::moves_registers);

  struct Params {
    GroupedJob<Config> job;  // whose n is that of the result
    Gate<Config> gate;
  };

  __device__ static void produce(const GroupedJob<Config> &p, Shared &s) {
    typename Mainloop::State state;
    int part_slabs = ((int(p.n) << Config::Gated) / parts + 63) / 64;
    for (u32 index = blockIdx.x, count = p.tiles.count(); index < count; index += gridDim.x) {
      GroupedTile tile = p.tiles.locate(index);
      int first = tile.column * (tile_slabs / parts), slabs = min((part_slabs - first) * parts, tile_slabs);
#pragma unroll 1
      for (int column = 0; column < int(p.k); column += Stage::columns, state.advance()) {
        typename Stage::Extent extent(p.weights.w, column);
        Stage &stage = s.stages[state.stage];
        Mbarrier &mbar = s.pipeline.producer_acquire(state, slabs * (extent.code_bytes + extent.record_bytes));
#pragma unroll
        for (int i = 0; i < tile_slabs && i < slabs; ++i) {
          const u8 *slab = p.weights.from(tile.expert, 64 * (first + i / parts + i % parts * part_slabs));
          bulk_load(stage.codes[i], slab + extent.codes, extent.code_bytes, mbar);
          bulk_load(stage.records[i], slab + extent.records, extent.record_bytes, mbar);
        }
      }
    }
  }

  __device__ static void gather(const GroupedJob<Config> &p, Shared &s, int warp) {
    RowGather<T, Config::Tokens, Steps, Config::RaggedK, Mainloop> rows(warp);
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
      if constexpr (Base::moves_registers) setmaxnreg_dec<72>();
      if (helper == 0 && elect_one()) produce(p.job, s);
      if (helper > 0) gather(p.job, s, helper - 1);
    } else {
      if constexpr (Base::moves_registers) setmaxnreg_inc<216>();
      Base::consume(Job{p.job, p.gate, p.job.weights.w, {__shfl_sync(~0u, p.job.tiles.count(), 0)}}, s,
                    warp / 4 * Slabs, 0);
    }
  }
};

}  // namespace gk
