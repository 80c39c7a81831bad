// The gated product of matmul/layers.cuh for a pass that is differentiated: it also stores gate and up. Their product
// is that of their rounded values, which the backward pass can make again.
//
// Limited by the tensor cores.
#pragma once
#include "matmul/layers.cuh"

namespace gk {

template <class Config> struct GatedForward : LayersWgmma<Config> {
  using Base = LayersWgmma<Config>;
  using Base::Biased, Base::MmaM, Base::out_n;
  using typename Base::T, typename Base::Acc, typename Base::Activation, typename Base::Stager, typename Base::Tile;
  static_assert(Base::gated_n && Base::Store == tma_store);

  struct Params {
    OperandMaps x;
    WeightMaps weights[2];
    TensorMap out, out_rest;
    TensorMap factors[2][2];  // the same for gate and for up
    decltype(Base::Params::job) job;
    LinearLayers<T, 2> layers;
    TileScheduler scheduler;
  };

  template <int Columns> __device__ static void add_bias(const Params &p, const Tile &at, f32 *acc, bool up) {
#pragma unroll
    for (int i = 0; Biased && i < Columns / 2; i += 4) {
      Vec<f32, 2> bias = Base::read_bias(p, at.of_lane().moved(0, 2 * i).output(), up);
#pragma unroll
      for (int e = 0; e < 4; ++e) acc[i + e] += bias.at[e % 2];
    }
  }

  template <int Chunk>
  __device__ static void store_chunk(const Params &p, const Tile &tile, Acc &acc, int column, Stager &stager) {
    constexpr bool rest = Chunk < Stager::columns;
#pragma unroll
    for (int i = 0; i < MmaM; ++i) {
      Tile at = tile.moved(64 * i, column);
      // As in LayersWgmma, this branch is the same for the whole block, and keeps ptxas from spilling.
      if (at.n0 >= int(p.job.outputs) || at.block_m0 + 64 * i >= int(p.job.tokens)) continue;
      f32 *gate = acc[i] + column / 2, *up = gate + out_n / 2;
      add_bias<Chunk>(p, at, gate, false);
      stager.template store_tma<Chunk>(gate, p.factors[0][rest], at.m0, at.n0, 0);
      add_bias<Chunk>(p, at, up, true);
      stager.template store_tma<Chunk>(up, p.factors[1][rest], at.m0, at.n0, 0);
#pragma unroll
      for (int j = 0; j < Chunk / 2; j += 2) {
        u32 gates = narrow_pair<T>(gate[j], gate[j + 1]), ups = narrow_pair<T>(up[j], up[j + 1]);
#pragma unroll
        for (int e = 0; e < 2; ++e)
          gate[j + e] = Activation::apply(widen(T{u16(gates >> 16 * e)})) * widen(T{u16(ups >> 16 * e)});
      }
      stager.template store_tma<Chunk>(gate, rest ? p.out_rest : p.out, at.m0, at.n0, 0);
    }
  }

  __device__ static void store_tile(const Params &p, const Tile &tile, Acc &acc, Stager &stager) {
    constexpr int chunk = Stager::columns, rest = out_n % chunk, whole = out_n - rest;
#pragma unroll
    for (int j = 0; j < whole; j += chunk) store_chunk<chunk>(p, tile, acc, j, stager);
    if constexpr (rest > 0) store_chunk<rest>(p, tile, acc, whole, stager);
  }

  __device__ static void run(const Params &p) { WgmmaMainloop<Config, GatedForward>::run(p); }
};

}  // namespace gk
