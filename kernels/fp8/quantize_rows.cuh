// Quantises rows to FP8, with a scale for each or, if Grouped, for each 128 of one. The values are x, or
// Activation(x) * other, or the RMS norm of x or of sum = x + other. They are rounded to x's type, as they would be
// stored.
//
// A team of threads holds a row in registers, Unroll runs each. A team is the block, or part of a warp.
//
// Limited by memory bandwidth.
#pragma once
#include "common/activation.cuh"
#include "common/operand.cuh"
#include "fp8/quantizer.cuh"

namespace gk {

enum Source { plain, gate, rms };

template <class Config> struct QuantizeRows : Config {
  using Config::From, Config::HasOther, Config::HasWeight, Config::Grouped;
  using Config::Threads, Config::Team, Config::Unroll, Config::Vectors;
  using typename Config::Element, typename Config::Other, typename Config::Weight, typename Config::Fp8;

  static constexpr int threads = Threads, lanes = Team < 32 ? Team : 32, warps = Team / lanes;
  using Run = Runs<Vectors>;
  using Values = Vec<Element, 8>[Unroll];

  struct Params {
    Matrices<Fp8> codes;
    Matrices<f32> scales;
    Matrices<Other> sum;
    Matrices<const Element> x;
    Matrices<const Other> other;
    Matrices<const Weight> weight;
    u64 eps, offset;  // f32
    i64 count, width;
    Divisor rows;  // of a matrix
  };

  // A thread's part of its row. Beyond the last row it has nothing, but still takes part in shuffles.
  struct Place {
    u32 matrix, row;
    int first, width;

    __device__ int column(int u) const { return first + u * Team * 8; }
    __device__ int left(int u) const { return width - column(u); }
    template <class T> __device__ T *in(const Matrices<T> &array, int u) const {
      return array.at(matrix, row, 0) + column(u) * (Vectors ? 1 : array.column);
    }
    template <class T> __device__ void read(Vec<T, 8> (&runs)[Unroll], const Matrices<const T> &array) const {
#pragma unroll
      for (int u = 0; u < Unroll; ++u) runs[u] = Run::read(in(array, u), array.column, left(u));
    }
  };

  // Each use has a Combine, and so shared memory, of its own.
  template <class T, class Combine> __device__ static T over_team(T x, Combine combine) {
    x = LaneReduction<lanes>::reduce(x, combine);
    if constexpr (warps > 1) {
      __shared__ T parts[warps];
      if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = x;
      __syncthreads();
      x = LaneReduction<32>::reduce(threadIdx.x % 32 < warps ? parts[threadIdx.x % 32] : 0, combine);
    }
    return x;
  }

  template <class T>
  __device__ static void normalize(const Params &p, Place at, const Vec<T, 8> (&from)[Unroll], Values &to) {
    Vec<Weight, 8> weights[Unroll];
    if constexpr (HasWeight) at.read(weights, p.weight);
    f32 squares = 0;
#pragma unroll
    for (int i = 0; i < Unroll * 8; ++i) {
      f32 x = convert<f32>(from[i / 8].at[i % 8]);
      squares = fma(x, x, squares);
    }
    squares = over_team(squares, [](f32 a, f32 b) { return rounded_sum(a, b); });
    f32 factor = inverse_root(divide(squares, f32(p.width)) + bit_cast<f32>(p.eps));
#pragma unroll
    for (int u = 0; u < Unroll; ++u) {
      Vec<f32, 8> run;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        run.at[i] = product(convert<f32>(from[u].at[i]), factor);
        if constexpr (HasWeight) run.at[i] *= rounded_sum(convert<f32>(weights[u].at[i]), bit_cast<f32>(p.offset));
      }
      to[u] = rounded<Element>(run);
    }
  }

  template <class T> __device__ static Vec<T, 8> rounded(const Vec<f32, 8> &run) {
    Vec<T, 8> narrow;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      Vec<T, 2> pair = {convert<T>(run.at[i]), convert<T>(run.at[i + 1])};
      if constexpr (is_half<T> && __CUDA_ARCH__ >= 800)
        pair = bit_cast<Vec<T, 2>>(narrow_pair<T>(run.at[i], run.at[i + 1]));
      narrow.at[i] = pair.at[0], narrow.at[i + 1] = pair.at[1];
    }
    return narrow;
  }

  __device__ static void compute(const Params &p, Place at, Values &values) {
    at.read(values, p.x);
    if constexpr (HasOther) {
      Vec<Other, 8> others[Unroll];
      at.read(others, p.other);
#pragma unroll
      for (int u = 0; u < Unroll; ++u) {
        Vec<f32, 8> run;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          f32 x = convert<f32>(values[u].at[i]), other = convert<f32>(others[u].at[i]);
          run.at[i] = From == gate ? Config::Activation::apply(x) * other : x + other;
        }
        others[u] = rounded<Other>(run);
        if constexpr (From == gate) values[u] = others[u];
        else Run::write(at.in(p.sum, u), others[u], p.sum.column, at.left(u));
      }
      if constexpr (From == rms) normalize(p, at, others, values);
    } else if constexpr (From == rms) {
      normalize(p, at, values, values);
    }
  }

  __device__ static void run(const Params &p) {
    u32 index = blockIdx.x * (Threads / Team) + threadIdx.x / Team;
    Place at = {p.rows.quotient(index), p.rows.remainder(index), int(threadIdx.x % Team * 8),
                index < p.count ? int(p.width) : 0};
    Values values;
    compute(p, at, values);
    u32 largest[Unroll], of_row = 0;
#pragma unroll
    for (int u = 0; u < Unroll; ++u) of_row = max(of_row, largest[u] = magnitude(values[u]));
    if constexpr (!Grouped) of_row = over_team(of_row, [](u32 a, u32 b) { return max(a, b); });
#pragma unroll
    for (int u = 0; u < Unroll; ++u) {
      Quantizer<Fp8> quantizer(Grouped ? largest_among<16>(largest[u]) : of_row);
      if ((Grouped ? at.first % 128 : at.column(u)) == 0 && at.left(u) > 0)
        *p.scales.at(at.matrix, at.row, at.column(u) / 128) = quantizer.scale;
      Run::write_codes(at.in(p.codes, u), p.codes.column, at.left(u),
                       [&](int i) { return quantizer.quotient(values[u].at[i]); });
    }
  }
};

}  // namespace gk
