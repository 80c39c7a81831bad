// The products of x with several 16-bit weights in one launch of matmul/wgmma_mainloop.cuh: side by side, or Gated, as
// Activation(x gateᵀ + bias) * (x upᵀ + bias). The weights are operand B or, if Swapped, A.
//
// Side by side, each weight has its own tiles and tensor maps, and a cluster may span two. A gated tile's first half is
// rows of the gate and its second the same rows of up, so one thread holds both accumulators of an output: half a tile
// apart along N, or in its warpgroup's two wgmmas along M.
#pragma once
#include "common/activation.cuh"
#include "common/layers.cuh"
#include "common/operand.cuh"
#include "common/tile_order.cuh"
#include "matmul/wgmma_mainloop.cuh"

namespace gk {

// Loads Rows of each of two weights, one after the other. If two blocks multicast, each loads one weight's.
template <class T, int Rows, int Multicast> struct GatedTileLoader {
  using Half = SharedTile<T, Rows, true>;
  TileLoader<Half, 1> gate;
  MulticastGroup group;
  u32 bytes;

  __device__ GatedTileLoader(const OperandMaps (&maps)[2], int row, int rows, MulticastGroup group)
      : gate(maps[0], row, rows, 0, 0, 0), group(group), bytes(2 * gate.bytes) {}

  __device__ void load(u8 *smem, int k, Mbarrier &mbar) const {
    constexpr int apart = sizeof(OperandMaps) / sizeof(TensorMap);
    if (!gate.boxes) return;
    if constexpr (Multicast == 1)
      gate.map->load(smem, k, gate.row, 0, mbar), gate.map[apart].load(smem + Half::bytes, k, gate.row, 0, mbar);
    else
      gate.map[group.slice * apart].load_multicast(smem + group.slice * Half::bytes, k, gate.row, 0, mbar, group.mask);
  }
};

template <class Config> struct LayersWgmma : WgmmaMainloop<Config, LayersWgmma<Config>> {
  using Base = WgmmaMainloop<Config, LayersWgmma>;
  using Base::ClusterM, Base::ClusterN, Base::Warpgroups, Base::MmaM, Base::TileN, Base::tile_m, Base::uses_tma_store;
  using Base::Layers, Base::Gated, Base::Swapped, Base::Biased;
  using typename Base::Shared, typename Base::Stager, typename Base::Reduction;
  using typename Base::T, typename Base::A, typename Base::B, typename Base::Acc, typename Base::Activation;

  // A tile of the result, and the wgmmas of which a warpgroup stores the accumulators.
  static constexpr bool gated_m = Gated && Swapped, gated_n = Gated && !Swapped;
  static constexpr int out_m = tile_m >> gated_m, out_n = TileN >> gated_n, stored = MmaM >> gated_m;
  static constexpr int warpgroup_stride = 64 * stored, mma_stride = gated_m ? out_m : 64, results = Gated ? 1 : Layers;
  static_assert(!gated_m || MmaM == 2);

  struct Params {
    OperandMaps x;
    struct {
      OperandMaps at[Layers];
    } weights;
    TensorMap out[results][2];  // for a tile's whole chunks, and for its other columns
    struct {
      i64 tokens, k;
    } job;
    LinearLayers<T, Layers> layers;
    TileScheduler scheduler;
  };

  struct Tile {
    int layer, m0, n0;  // within that layer's product

    __device__ int output() const { return Swapped ? m0 : n0; }
    __device__ int token() const { return Swapped ? n0 : m0; }
    __device__ Tile moved(int rows, int columns) const { return {layer, m0 + rows, n0 + columns}; }

    // From a warp's first accumulator to this lane's.
    __device__ Tile of_lane() const { return moved(threadIdx.x % 32 / 4, threadIdx.x % 4 * 2); }
  };

  __device__ static Tile locate(const Params &p, u32 index) {
    auto tile = Base::own_tile(p.scheduler, index);
    u32 &along = Swapped ? tile.row : tile.column;
    int layer = Gated ? 0 : p.layers.layer_of(along);
    if (!Gated) along -= p.layers.first[layer];
    return {layer, int(tile.row) * out_m, int(tile.column) * out_n};
  }

  __device__ static void prefetch_maps(const Params &p) {
    constexpr int tokens = Swapped ? TileN / ClusterM : tile_m / ClusterN;
    constexpr int outputs = Swapped ? out_m / (Gated ? 1 : ClusterN) : out_n / (Gated ? 1 : ClusterM);
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    if (threadIdx.x == 128 * Warpgroups) (p.job.tokens < tokens ? p.x.edge : p.x.whole).prefetch();
    if (warp == 3 && lane < Layers)
      (p.layers.outputs[lane] < outputs ? p.weights.at[lane].edge : p.weights.at[lane].whole).prefetch();
    if (warp == 1 && lane < results && uses_tma_store && out_n >= Stager::columns) p.out[lane][0].prefetch();
    if (warp == 2 && lane < results && uses_tma_store && out_n % Stager::columns) p.out[lane][1].prefetch();
  }

  template <bool OfWeights, class Operand, int Multicast>
  __device__ static auto loader(const Params &p, const Tile &tile, MulticastGroup group) {
    int outputs = p.layers.outputs[tile.layer];
    if constexpr (!OfWeights)
      return TileLoader<Operand, Multicast>(p.x, tile.token(), p.job.tokens, 0, group.slice, group.mask);
    else if constexpr (Gated)
      return GatedTileLoader<T, Operand::rows / 2, Multicast>(p.weights.at, tile.output(), outputs, group);
    else
      return TileLoader<Operand, Multicast>(p.weights.at[tile.layer], tile.output(), outputs, 0, group.slice,
                                            group.mask);
  }

  __device__ static auto loader_of_a(const Params &p, const Tile &tile, MulticastGroup group) {
    return loader<Swapped, A, ClusterN>(p, tile, group);
  }

  __device__ static auto loader_of_b(const Params &p, const Tile &tile, MulticastGroup group) {
    return loader<!Swapped, B, ClusterM>(p, tile, group);
  }

  // A lane for each 64 outputs, of the gate or of up.
  __device__ static void prefetch_epilogue(const Params &p, const Tile &tile) {
    int layer = Gated ? threadIdx.x % 2 : tile.layer, further = threadIdx.x % 32 / 2 * 64,
        output = tile.output() + further;
    if (Biased && further < (Swapped ? 64 * stored : out_n) && output < int(p.layers.biased[layer]))
      asm volatile("prefetch.global.L1 [%0];" ::"l"(p.layers.bias[layer] + output));
  }

  // The biases of the two outputs in a quad of accumulators.
  __device__ static Vec<f32, 2> read_bias(const Params &p, int layer, int output) {
    if constexpr (Swapped) return {p.layers.bias_of(layer, output), p.layers.bias_of(layer, output + 8)};
    u32 pair = 0x80008000;  // negative zeros
    if (output < int(p.layers.biased[layer])) pair = *reinterpret_cast<const u32 *>(p.layers.bias[layer] + output);
    return {widen(T{u16(pair)}), widen(T{u16(pair >> 16)})};
  }

  // Turns a warp's accumulators for so many Columns into results. `up` has the same outputs' of the second layer.
  template <int Columns> __device__ static void apply(const Params &p, const Tile &at, f32 *acc, const f32 *up) {
    Vec<f32, 2> bias, up_bias;
#pragma unroll
    for (int i = 0; i < Columns / 2; ++i) {
      if (Biased && (Swapped ? i : i % 4) == 0) {
        int output = at.of_lane().moved(0, 2 * i).output();
        bias = read_bias(p, at.layer, output);
        if constexpr (Gated) up_bias = read_bias(p, 1, output);
      }
      int which = Swapped ? i / 2 % 2 : i % 2;
      if constexpr (Biased) acc[i] += bias.at[which];
      if constexpr (Gated) acc[i] = Activation::apply(acc[i]) * (Biased ? up[i] + up_bias.at[which] : up[i]);
    }
  }

  // Stores so many Pairs of a warp's results from its registers. Two are a quad.
  template <int Pairs> __device__ static void store_directly(const Params &p, const Tile &at, const f32 *acc) {
    int outputs = p.layers.outputs[at.layer], tokens = p.job.tokens;
#pragma unroll
    for (int i = 0; i < Pairs; ++i) {
      Tile place = at.of_lane().moved(i % 2 * 8, i / 2 * 8);
      T *to = p.layers.out[at.layer] + place.token() * p.layers.pitch + place.output();
      int valid = place.output() < outputs ? tokens - place.token() : 0;
      u32 pair = narrow_pair<T>(acc[2 * i], acc[2 * i + 1]);
      if constexpr (Swapped)
        store_if(valid > 0, to, T{u16(pair)}), store_if(valid > 1, to + p.layers.pitch, T{u16(pair >> 16)});
      else store_if(valid > 0, reinterpret_cast<u32 *>(to), pair);
    }
  }

  // The accumulators of up that go with those of the gate from i and j on.
  __device__ static const f32 *up_of(const Acc &acc, int i, int j) {
    return acc[i + gated_m] + j + gated_n * out_n / 2;
  }

  template <int Chunk>
  __device__ static void store_chunk(const Params &p, const Tile &tile, Acc &acc, int i, int column, Stager &stager) {
    Tile at = tile.moved(64 * i, column);
    f32 *values = acc[i] + column / 2;
    apply<Chunk>(p, at, values, up_of(acc, i, column / 2));
    if constexpr (uses_tma_store)
      stager.template store_tma<Chunk>(values, p.out[at.layer][Chunk < Stager::columns], at.m0, at.n0, 0);
    else store_directly<Chunk / 4>(p, at, values);
  }

  __device__ static void store_tile(const Params &p, const Tile &tile, Acc &acc, Stager &stager) {
    constexpr int chunk = Stager::columns, rest = out_n % chunk, whole = out_n - rest;
#pragma unroll
    for (int i = 0; i < stored; ++i) {
#pragma unroll
      for (int j = 0; j < whole; j += chunk) store_chunk<chunk>(p, tile, acc, i, j, stager);
      if constexpr (rest > 0) store_chunk<rest>(p, tile, acc, i, whole, stager);
    }
  }

  // One block adds up each quad, so a gated one is made of a pair of the gate's accumulators and that of up's.
  __device__ static void reduce_split_k(const Params &p, Shared &s, const Tile &tile, Acc &acc) {
    constexpr int per_mma_m = out_n / 8;
    f32 quads[MmaM * TileN / 2];
#pragma unroll
    for (int i = 0; i < stored * out_n / 2; ++i) {
      int row = i / (out_n / 2), j = i % (out_n / 2);
      if constexpr (Gated) quads[2 * i - i % 2] = acc[row][j], quads[2 * i - i % 2 + 2] = *up_of(acc, row, j);
      else quads[i] = acc[row][j];
    }
    auto finish = [&](int number, f32 *values) {
      int quad = number >> Gated;
      Tile at = tile.moved(quad / per_mma_m * 64 + Gated * (number % 2) * 8, quad % per_mma_m * 8);
      apply<Gated ? 4 : 8>(p, at, values, values + 2), store_directly<Gated ? 1 : 2>(p, at, values);
    };
    Reduction::reduce(s.stages, quads, finish, &s.exchange);
  }
};

}  // namespace gk
