// The arrays of a quantised linear layer, out = Activation(x wᵀ + bias) + residual. Go packs the struct in
// ops/quantized.
//
// Kernels on tensor cores compute the transpose, as Machete does: weights are dequantised in registers as operand A,
// and the rows of x, its tokens, are B. The layout gives a lane two neighbouring outputs of each token.
#pragma once
#include "common/activation.cuh"
#include "common/operand.cuh"
#include "quantized/weight.cuh"

namespace gk {

// narrow_pair, for sm_75 too.
template <class T> __device__ inline u32 rounded_pair(f32 first, f32 second) {
  if constexpr (__CUDA_ARCH__ >= 800) return narrow_pair<T>(first, second);
  else return narrow<T>(first).bits | u32(narrow<T>(second).bits) << 16;
}

template <class T, bool Present> struct QuantizedResidual {};
template <class T> struct QuantizedResidual<T, true> {
  Matrix<const T> residual;
};

// Adds the residual to a lane's two outputs of each of its tokens in turn. A store could alias the residual, and later
// loads cannot pass one, so it loads several tokens' at a time.
template <class T, bool Present, bool Paired, int Tokens> struct ResidualReader {
  static constexpr int ahead = Paired ? 8 : 4;
  const QuantizedResidual<T, Present> &of;
  const T *next;
  u32 pairs[ahead];

  __device__ ResidualReader(const QuantizedResidual<T, Present> &of, i64 offset, int token, int output) : of(of) {
    if constexpr (Present) next = of.residual.at(token, output) + offset;
  }

  // `valid` has each output's tokens that are in bounds, from the lane's first on.
  __device__ void add(int i, const int (&valid)[2], f32 (&values)[2]) {
    if constexpr (Present) {
#pragma unroll
      for (int j = 0; j < ahead; ++j) {
        if (i % ahead > 0 || i + j >= Tokens / 4) break;
        int later = (i + j) / 2 * 8 + j % 2;
        if constexpr (Paired) pairs[j] = load_if(later < valid[0], reinterpret_cast<const u32 *>(next));
        else pairs[j] = load_if(later < valid[0], next) | load_if(later < valid[1], next + of.residual.column) << 16;
        next += (j % 2 ? 7 : 1) * of.residual.row;
        asm volatile("" : "+l"(next));  // or the compiler keeps every token's address, and spills
      }
#pragma unroll
      for (int j = 0; j < 2; ++j) values[j] = rounded_sum(values[j], widen(T{u16(pairs[i % ahead] >> 16 * j)}));
    }
  }
};

template <class Config> struct QuantizedJob : QuantizedResidual<typename Config::Out, Config::HasResidual> {
  using Activation = typename Config::Activation;
  using X = typename Config::X;
  using T = typename Config::Out;
  using W = QuantizedWeight<Config>;
  enum { of_out, of_x, of_bias, of_weight, of_x_scales, of_residual };

  W w;
  Matrix<T> out;
  Matrix<const X> x;
  Matrix<const T> bias;
  i64 m, biased;
  Walk<Config::BatchRank, 5 + Config::HasResidual> batch;
  TileScheduler scheduler;  // of tokens by outputs

  __device__ i64 offset(u32 matrix, int of) const { return batch.locate(matrix).offset[of]; }

  // The slabs that a tile of so many loads, of which `count` are in bounds.
  template <int TileSlabs> struct Source {
    static constexpr int staged = TileSlabs;
    const u8 *first;
    int count;

    __device__ Source(const QuantizedJob &job, TileScheduler::Tile tile)
        : first(job.w.slab(job.offset(tile.matrix, of_weight), tile.column * TileSlabs)),
          count(min(int(u32(job.w.n + 63) / 64 - tile.column * TileSlabs), TileSlabs)) {}

    __device__ const u8 *slab(const QuantizedJob &job, int i) const { return first + i * job.w.slab_stride; }

    // Whose codes in a stage a thread decodes, as its warpgroup's slab i.
    struct Codes {
      int first;
      __device__ int slab(int i) const { return first + i; }
      __device__ u32 thread(int) const { return threadIdx.x % 128; }
    };
    __device__ static Codes codes(const QuantizedJob &, u32, int first) { return {first}; }
  };

  template <class C> __device__ void store_one(u32 matrix, i64 token, i64 output, C sum) const {
    bool inside = token < m && output < w.n;
    if (inside && biased) sum += convert<C>(bias.at(token, output)[offset(matrix, of_bias)]);
    sum = Activation::apply(sum);
    if constexpr (Config::HasResidual)
      if (inside) sum = rounded_sum(sum, convert<C>(this->residual.at(token, output)[offset(matrix, of_residual)]));
    store_if(inside, out.at(token, output) + offset(matrix, of_out), convert<T>(sum));
  }

  // The epilogue of a warp's accumulators for 16 outputs and so many Tokens. PairedOutputs says that each two outputs
  // are one aligned access, and that all tokens share any bias.
  template <int Tokens> __device__ void store_tile(u32 matrix, int token, int output, const f32 *acc) const {
    token += threadIdx.x % 4 * 2, output += threadIdx.x % 32 / 4 * 2;
    const T *from = bias.at(Config::PairedOutputs ? 0 : token, output) + offset(matrix, of_bias);
    T *to = out.at(token, output) + offset(matrix, of_out);
    int valid[] = {output < w.n ? int(m) - token : 0, output + 1 < w.n ? int(m) - token : 0};
    f32 added[2];
    ResidualReader<T, Config::HasResidual, Config::PairedOutputs, Tokens> residual(
        *this, offset(matrix, of_residual * Config::HasResidual), token, output);
#pragma unroll
    for (int i = 0; i < Tokens / 4; ++i) {
      int later = i / 2 * 8 + i % 2;
#pragma unroll
      for (int j = 0; j < 2; ++j)
        if (!Config::PairedOutputs || i == 0)
          added[j] = biased && later < valid[j] ? widen(from[j * bias.column]) : -0.0f;
      f32 values[] = {Activation::apply(acc[i / 2 * 4 + i % 2] + added[0]),
                      Activation::apply(acc[i / 2 * 4 + i % 2 + 2] + added[1])};
      residual.add(i, valid, values);
      u32 pair = rounded_pair<T>(values[0], values[1]);
      if constexpr (Config::PairedOutputs) store_if(later < valid[0], reinterpret_cast<u32 *>(to), pair);
      else
        store_if(later < valid[0], to, T{u16(pair)}), store_if(later < valid[1], to + out.column, T{u16(pair >> 16)});
      to += (i % 2 ? 7 : 1) * out.row, from += (i % 2 ? 7 : 1) * bias.row;
      asm volatile("" : "+l"(to));  // or the compiler keeps every token's address, and spills
    }
  }
};

}  // namespace gk
