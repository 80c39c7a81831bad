// What follows an FP8 product's scaled sums: the bias, the gate or the residual, and the store from registers.
#pragma once
#include "common/activation.cuh"
#include "common/layers.cuh"
#include "common/operand.cuh"
#include "common/tile_order.cuh"
#include "fp8/operands.cuh"

namespace gk {

template <class Config> struct ScaledJob {
  using T = typename Config::Out;

  ScaledOperands<Config> operands;
  LinearLayers<T, Config::Layers> layers;
  Matrix<const T> residual;
  TileScheduler scheduler;
};

// Of one strip, from a column of B on. A lane has two pairs of outputs in each 8 columns, or one once they are gated.
// Paired says that a pair is one aligned word of the result, the biases and the residual.
template <class Config> struct StripEpilogue {
  using T = typename Config::Out;
  using Operands = ScaledOperands<Config>;
  static constexpr bool swapped = Config::WeightIsA, gated = Config::Gated, paired = Config::Paired;
  static constexpr int pairs = gated ? 1 : 2, apart = swapped ? Operands::second_row : 1;

  const ScaledJob<Config> &job;
  int layer = 0, token, output;  // of the first pair, within the layer

  __device__ StripEpilogue(const ScaledJob<Config> &job, int m0, u32 strip, int column) : job(job) {
    int row = m0 + Operands::first_row(strip);
    column += threadIdx.x % 4 * 2;
    token = swapped ? column : row, output = swapped ? row : column;
    if constexpr (Operands::packed) {
      layer = job.operands.layer_of(row / 64), output = job.operands.own_number(row / 64) * 64 + row % 64;
      token += gated * layer;  // of a quad's two, the gate's lane finishes the first and up's the second
    }
  }

  // Where pair p of the 8 columns from j on is, from the first, and its values among the accumulators.
  __device__ static constexpr int tokens_on(int j, int p) { return swapped ? j + p : 8 * p; }
  __device__ static constexpr int outputs_on(int j) { return swapped ? 0 : j; }
  __device__ static constexpr int place(int j, int p, int i) { return j / 2 + (swapped ? p + 2 * i : 2 * p + i); }

  __device__ int tokens_left() const { return int(swapped ? job.operands.n : job.operands.m) - token; }
  __device__ int outputs_left() const { return int(job.layers.outputs[layer]) - output; }
  __device__ i64 column() const { return output + (gated ? 0 : job.layers.first[layer]); }

  // Loads a pair, of whose row `left` outputs are in bounds.
  __device__ static Vec<T, 2> load_pair(const T *from, int left) {
    if constexpr (paired) return bit_cast<Vec<T, 2>>(load_if(left > 0, reinterpret_cast<const u32 *>(from)));
    else return {bit_cast<T>(load_if(left > 0, from)), bit_cast<T>(load_if(left > apart, from + apart))};
  }

  // Visits each pair with its address in a matrix and the outputs that its row has from there on.
  template <int Columns, class U, class Visit> __device__ void for_each_pair(U *data, i64 pitch, Visit visit) const {
    U *rows[] = {data + token * pitch + column(), data + (token + tokens_on(0, 1)) * pitch + column()};
    int tokens = tokens_left(), outputs = outputs_left();
#pragma unroll
    for (int j = 0; j < Columns; j += 8) {
#pragma unroll
      for (int p = 0; p < pairs; ++p) {
        visit(j, p, rows[p] + outputs_on(j), tokens_on(j, p) < tokens ? outputs - outputs_on(j) : 0);
        if constexpr (swapped) {
          rows[p] += 8 * pitch;
          asm volatile("" : "+l"(rows[p]));  // or the compiler keeps every token's address, and spills
        }
      }
    }
  }

  template <int Columns> __device__ void finish(f32 *acc) const {
    if constexpr (Config::HasBias) {
      Vec<T, 2> bias[swapped ? 1 : Columns / 8];
#pragma unroll
      for (int j = 0; j < (swapped ? 8 : Columns); j += 8)
        bias[j / 8] = load_pair(job.layers.bias[layer] + output + j, int(job.layers.biased[layer]) - output - j);
#pragma unroll
      for (int i = 0; i < Columns / 2; ++i)
        acc[place(i / 4 * 8, i / 2 % 2, i % 2)] += convert<f32>(bias[swapped ? 0 : i / 4].at[i % 2]);
    }
    if constexpr (gated) {
#pragma unroll
      for (int i = 0; i < Columns / 2; i += 2) {
        f32 other = __shfl_xor_sync(~0u, select(layer, acc[i], acc[i + 1]), 16);
        acc[i] = Config::Activation::apply(select(layer, other, acc[i])) * select(layer, acc[i + 1], other);
      }
    }
    if constexpr (Config::HasResidual) {
      Vec<T, 2> added[Columns / 8][2];  // all the loads come before any use
      for_each_pair<Columns>(job.residual.data, job.residual.row,
                             [&](int j, int p, const T *from, int left) { added[j / 8][p] = load_pair(from, left); });
#pragma unroll
      for (int i = 0; i < Columns / 2; ++i)
        acc[place(i / 4 * 8, i / 2 % 2, i % 2)] += convert<f32>(added[i / 4][i / 2 % 2].at[i % 2]);
    }
  }

  __device__ static u32 narrowed(const f32 *acc, int j, int p) {
    f32 first = acc[place(j, p, 0)], second = acc[place(j, p, 1)];
    if constexpr (__CUDA_ARCH__ >= 800) return narrow_pair<T>(first, second);
    else return narrow<T>(first).bits | u32(narrow<T>(second).bits) << 16;
  }

  template <int Columns> __device__ void store(const f32 *acc) const {
    for_each_pair<Columns>(job.layers.out, job.layers.pitch, [&](int j, int p, T *to, int left) {
      if constexpr (paired) {
        store_if(left > 0, reinterpret_cast<u32 *>(to), narrowed(acc, j, p));
      } else {
        store_if(left > 0, to, convert<T>(acc[place(j, p, 0)]));
        store_if(left > apart, to + apart, convert<T>(acc[place(j, p, 1)]));
      }
    });
  }
};

}  // namespace gk
