// The products of x with several quantised weights of one format, in one launch of quantized/wgmma.cuh: side by side,
// or Gated, as Activation(x gateᵀ + bias) * (x upᵀ + bias).
//
// The kernel sees one weight with all their slabs. Side by side those are numbered in turn, so a tile may span two
// weights. A gated slab is 32 outputs: in each warp the first 16 lanes decode rows of the gate, and the others the same
// rows of up. So the mainloop does no more work, and the epilogue exchanges half of the accumulators by shuffles.
#pragma once
#include "common/layers.cuh"
#include "quantized/wgmma.cuh"

namespace gk {

template <class Config> struct QuantizedLayersJob : QuantizedJob<Config> {
  using Base = QuantizedJob<Config>;
  using typename Base::T, typename Base::Activation;
  static constexpr bool gated = Config::Gated;

  const u8 *weights[Config::Layers];
  i64 first_slab[Config::Layers];
  LinearLayers<T, Config::Layers> layers;

  __device__ int layer_of(u32 slab) const {
    int layer = 0;
#pragma unroll
    for (int i = 1; i < Config::Layers; ++i) layer += slab >= u32(first_slab[i]);
    return layer;
  }

  __device__ f32 bias_of(int layer, int output) const {
    return output < int(layers.biased[layer]) ? widen(layers.bias[layer][output]) : -0.0f;
  }

  // Stages hold a gate's stored slabs and up's alternately, so a tile of an odd number loads one more.
  template <int TileSlabs> struct Source {
    static constexpr int staged = TileSlabs + gated * (TileSlabs % 2);
    u32 first;
    int count;

    __device__ Source(const QuantizedLayersJob &job, TileScheduler::Tile tile)
        : first(tile.column * TileSlabs & ~u32(gated)), count(min(int(u32(job.w.n) / 64 - first), staged)) {}

    __device__ const u8 *slab(const QuantizedLayersJob &job, int i) const {
      int layer = gated ? i % 2 : job.layer_of(first + i);
      return job.weights[layer] +
             (gated ? first / 2 + i / 2 : first + i - u32(job.first_slab[layer])) * job.w.slab_stride;
    }

    struct Codes {
      int first;
      __device__ int slab(int i) const { return gated ? (first + i & ~1) + threadIdx.x / 16 % 2 : first + i; }
      __device__ u32 thread(int i) const {
        return gated ? (first + i & 1) * 64 + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16 : threadIdx.x % 128;
      }
    };
    __device__ static Codes codes(const QuantizedLayersJob &job, u32 index, int first) {
      return {first + (staged > TileSlabs ? int(job.scheduler.locate(index).column % 2) : 0)};
    }
  };

  // The epilogue of a whole warp's accumulators, for 16 rows of the one weight and so many Tokens.
  template <int Tokens> __device__ void store_tile(u32, int token, int row, const f32 *acc) const {
    int lane = threadIdx.x % 32, layer = gated ? lane / 16 : layer_of(row / 64);
    int output = gated ? row / 2 + lane % 16 / 4 * 2 : row - int(first_slab[layer]) * 64 + lane / 4 * 2;
    token += lane % 4 * 2 + gated * layer;  // of a quad's two, the gate's lane finishes the first and up's the second
    T *to = layers.out + token * layers.pitch + output + (gated ? 0 : layers.first[layer]);
    int valid = output < int(layers.outputs[layer]) ? int(this->m) - token : 0;
    f32 bias[] = {bias_of(layer, output), bias_of(layer, output + 1)};
#pragma unroll
    for (int later = 0; later < Tokens; later += 8, acc += 4) {
      f32 values[2][2];  // by token and output
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        f32 first = acc[2 * j] + bias[j], second = acc[2 * j + 1] + bias[j];
        if constexpr (gated) {
          f32 other = __shfl_xor_sync(~0u, select(layer, first, second), 16);
          first = Activation::apply(select(layer, other, first)) * select(layer, second, other);
        }
        values[0][j] = first, values[1][j] = second;
      }
#pragma unroll
      for (int i = 0; i < 2 - gated; ++i)
        store_if(later + i < valid, reinterpret_cast<u32 *>(to + i * layers.pitch),
                 narrow_pair<T>(values[i][0], values[i][1]));
      to += 8 * layers.pitch;
      asm volatile("" : "+l"(to));  // or the compiler keeps every token's address, and spills
    }
  }
};

template <class Config> using QuantizedLayersWgmma = QuantizedWgmma<Config, QuantizedLayersJob<Config>>;

}  // namespace gk
