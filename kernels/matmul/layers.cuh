// The products of x with several 16-bit weights in one launch of matmul/wgmma_mainloop.cuh: side by side, or Gated, as
// Activation(x gateᵀ + bias) * (x upᵀ + bias). The weights are operand B or, if Swapped, A.
//
// Side by side, the tiles are those of the weights joined, and one that spans two is loaded from both. A gated tile's
// first half is rows of the gate and its second the same rows of up, so one thread holds both accumulators of an
// output: half a tile apart along N, or in its warpgroup's two wgmmas along M.
#pragma once
#include "common/activation.cuh"
#include "common/layers.cuh"
#include "common/operand.cuh"
#include "common/tile_order.cuh"
#include "matmul/wgmma_mainloop.cuh"

namespace gk {

// The maps of a weight, whose boxes are slices of tiles. The head's has its rows in a slice that an earlier weight
// starts.
struct WeightMaps : OperandMaps {
  TensorMap head;
};

// Loads Tiles of weights that lie end to end, from `row` on. Each of Multicast blocks loads one slice, for all of them.
template <class Tile, int Multicast, class T, int Count> struct JoinedTileLoader {
  static constexpr int lines = Tile::rows / Multicast;
  const WeightMaps *maps;
  const LinearLayers<T, Count> &layers;
  MulticastGroup group;
  int first, layer, rows;  // the slice's first row, the weight that has it, and the rows from there to that one's end
  u32 bytes;

  __device__ JoinedTileLoader(const WeightMaps *maps, const LinearLayers<T, Count> &layers, int row,
                              MulticastGroup group)
      : maps(maps),
        layers(layers),
        group(group),
        first(row + (Multicast > 1) * group.slice * lines),
        layer(layers.layer_of(first)),
        rows(layers.end(layer) - first),
        bytes(min(max(layers.end(Count - 1) - row, 0), Tile::rows) * 128) {}

  __device__ void load_box(const TensorMap &map, u8 *to, int k, int row, Mbarrier &mbar) const {
    if constexpr (Multicast == 1) map.load(to, k, row, 0, mbar);
    else map.load_multicast(to + group.slice * lines * 128, k, row, 0, mbar, group.mask);
  }

  __device__ void load(u8 *smem, int k, Mbarrier &mbar) const {
    if (rows <= 0) return;
    load_box(rows < lines ? maps[layer].edge : maps[layer].whole, smem, k, first - int(layers.first[layer]), mbar);
#pragma unroll 1
    for (int next = layer + 1, line = rows; line < lines && next < Count; line += int(layers.outputs[next++]))
      load_box(maps[next].head, smem + line * 128, k, 0, mbar);
  }
};

// Loads Rows of each of two weights, one after the other. If two blocks multicast, each loads one weight's.
template <class T, int Rows, int Multicast> struct GatedTileLoader {
  using Half = SharedTile<T, Rows, true>;
  TileLoader<Half, 1> gate;
  MulticastGroup group;
  u32 bytes;

  __device__ GatedTileLoader(const WeightMaps *maps, int row, int rows, MulticastGroup group)
      : gate(maps[0], row, rows, 0, 0, 0), group(group), bytes(2 * gate.bytes) {}

  __device__ void load(u8 *smem, int k, Mbarrier &mbar) const {
    constexpr int apart = sizeof(WeightMaps) / sizeof(TensorMap);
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
  static constexpr int warpgroup_stride = 64 * stored, mma_stride = gated_m ? out_m : 64;
  static_assert(!gated_m || MmaM == 2);

  // Functions that take a P also serve the Params of matmul/gated_forward.cuh.
  struct Params {
    OperandMaps x;
    WeightMaps weights[Layers];
    TensorMap out, out_rest;  // the last for a tile's columns beyond its whole chunks
    struct {
      i64 tokens, outputs, k;
    } job;
    LinearLayers<T, Layers> layers;
    TileScheduler scheduler;
  };

  // A place in the result, or in its transpose if Swapped.
  struct Tile {
    int m0, n0;
    int block_m0 = m0;  // which stays when m0 moves to a warp's rows

    __device__ int output() const { return Swapped ? m0 : n0; }
    __device__ int token() const { return Swapped ? n0 : m0; }
    __device__ Tile moved(int rows, int columns) const { return {m0 + rows, n0 + columns, block_m0}; }

    // From a warp's first accumulator to this lane's.
    __device__ Tile of_lane() const { return moved(threadIdx.x % 32 / 4, threadIdx.x % 4 * 2); }
  };

  template <class P> __device__ static Tile locate(const P &p, u32 index) {
    auto tile = Base::own_tile(p.scheduler, index);
    return {int(tile.row) * out_m, int(tile.column) * out_n};
  }

  // A map whose box would not fit its array is not encoded.
  template <class P> __device__ static void prefetch_maps(const P &p) {
    constexpr int tokens = Swapped ? TileN / ClusterM : tile_m / ClusterN;
    constexpr int outputs = Swapped ? out_m / (Gated ? 1 : ClusterN) : out_n / (Gated ? 1 : ClusterM);
    if (threadIdx.x == 128 * Warpgroups) (p.job.tokens < tokens ? p.x.edge : p.x.whole).prefetch();
#pragma unroll
    for (int i = 0; i < Layers; ++i)
      if (threadIdx.x == 96 && p.layers.outputs[i] >= outputs) p.weights[i].whole.prefetch();
    if (threadIdx.x == 32 && uses_tma_store && out_n >= Stager::columns) p.out.prefetch();
    if (threadIdx.x == 64 && uses_tma_store && out_n % Stager::columns) p.out_rest.prefetch();
  }

  template <bool OfWeights, class Operand, int Multicast, class P>
  __device__ static auto loader(const P &p, const Tile &tile, MulticastGroup group) {
    if constexpr (!OfWeights)
      return TileLoader<Operand, Multicast>(p.x, tile.token(), p.job.tokens, 0, group.slice, group.mask);
    else if constexpr (Gated)
      return GatedTileLoader<T, Operand::rows / 2, Multicast>(p.weights, tile.output(), p.job.outputs, group);
    else return JoinedTileLoader<Operand, Multicast, T, Layers>(p.weights, p.layers, tile.output(), group);
  }

  template <class P> __device__ static auto loader_of_a(const P &p, const Tile &tile, MulticastGroup group) {
    return loader<Swapped, A, ClusterN>(p, tile, group);
  }

  template <class P> __device__ static auto loader_of_b(const P &p, const Tile &tile, MulticastGroup group) {
    return loader<!Swapped, B, ClusterM>(p, tile, group);
  }

  // The bias of one of the result's outputs, or null. `up` asks for a gated one's second.
  template <class P> __device__ static const T *bias_at(const P &p, int output, bool up) {
    int layer = Gated ? up : p.layers.layer_of(output);
    if (!Gated) output -= int(p.layers.first[layer]);
    return output < int(p.layers.biased[layer]) ? p.layers.bias[layer] + output : nullptr;
  }

  // Two lanes for each 64 outputs.
  template <class P> __device__ static void prefetch_epilogue(const P &p, const Tile &tile) {
    int further = threadIdx.x % 32 / 2 * 64;
    const T *bias = bias_at(p, tile.output() + further, threadIdx.x % 2);
    if (Biased && further < (Swapped ? 64 * stored : out_n) && bias)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(bias));
  }

  // The biases of the two outputs in a quad of accumulators. One that is lacking is a negative zero.
  template <class P> __device__ static Vec<f32, 2> read_bias(const P &p, int output, bool up) {
    const T *first = bias_at(p, output, up), *second = bias_at(p, output + 8, up);
    if constexpr (Swapped) return {first ? widen(*first) : -0.0f, second ? widen(*second) : -0.0f};
    u32 pair = first ? *reinterpret_cast<const u32 *>(first) : 0x80008000;
    return {widen(T{u16(pair)}), widen(T{u16(pair >> 16)})};
  }

  // Turns a warp's accumulators for so many Columns into results. `up` has the same outputs' of the second layer.
  template <int Columns> __device__ static void apply(const Params &p, const Tile &at, f32 *acc, const f32 *up) {
    Vec<f32, 2> bias, up_bias;
#pragma unroll
    for (int i = 0; i < Columns / 2; ++i) {
      if (Biased && (Swapped ? i : i % 4) == 0) {
        int output = at.of_lane().moved(0, 2 * i).output();
        bias = read_bias(p, output, false);
        if constexpr (Gated) up_bias = read_bias(p, output, true);
      }
      int which = Swapped ? i / 2 % 2 : i % 2;
      if constexpr (Biased) acc[i] += bias.at[which];
      if constexpr (Gated) acc[i] = Activation::apply(acc[i]) * (Biased ? up[i] + up_bias.at[which] : up[i]);
    }
  }

  // Stores so many Pairs of a warp's results from its registers. Two are a quad.
  template <int Pairs> __device__ static void store_directly(const Params &p, const Tile &at, const f32 *acc) {
    int outputs = p.job.outputs, tokens = p.job.tokens;
#pragma unroll
    for (int i = 0; i < Pairs; ++i) {
      Tile place = at.of_lane().moved(i % 2 * 8, i / 2 * 8);
      T *to = p.layers.out + place.token() * p.layers.pitch + place.output();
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

  // Takes all the rows of so many columns in turn, or the compiler would keep each bias's address for the later ones,
  // and spill.
  template <int Chunk>
  __device__ static void store_chunk(const Params &p, const Tile &tile, Acc &acc, int column, Stager &stager,
                                     const TensorMap &map) {
#pragma unroll
    for (int i = 0; i < stored; ++i) {
      Tile at = tile.moved(64 * i, column);
      // The branch also keeps ptxas from starting every chunk's activations at once, for which it would spill. It is
      // the same for the whole block, or the mainloop would lose its uniform registers.
      Tile corner = Tile{at.block_m0 + 64 * i, at.n0};
      if (Gated && (corner.output() >= int(p.job.outputs) || corner.token() >= int(p.job.tokens))) continue;
      f32 *values = acc[i] + column / 2;
      apply<Chunk>(p, at, values, up_of(acc, i, column / 2));
      if constexpr (uses_tma_store) stager.template store_tma<Chunk>(values, map, at.m0, at.n0, 0);
      else store_directly<Chunk / 4>(p, at, values);
    }
  }

  __device__ static void store_tile(const Params &p, const Tile &tile, Acc &acc, Stager &stager) {
    constexpr int chunk = Stager::columns, rest = out_n % chunk, whole = out_n - rest;
#pragma unroll
    for (int j = 0; j < whole; j += chunk) store_chunk<chunk>(p, tile, acc, j, stager, p.out);
    if constexpr (rest > 0) store_chunk<rest>(p, tile, acc, whole, stager, p.out_rest);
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
