// out[row] = weight[token] * scale. A negative token stands for last[-1 - token], which an earlier step has drawn.
//
// A thread takes one element. Limited by latency for the few rows at which it matters.
#pragma once
#include "common/kernel.cuh"

namespace gk {

template <class Config> struct EmbedTokens : Config {
  using Config::Threads;
  using T = typename Config::Element;

  static constexpr int threads = Threads;

  struct Params {
    T *out;
    const i32 *tokens, *last;
    const T *weight;
    i64 row_step, column_step, width;
    f64 scale;
  };

  __device__ static void run(const Params &p) {
    i64 row = blockIdx.x, column = blockIdx.y * Threads + threadIdx.x;
    if (column >= p.width) return;
    i32 token = p.tokens[row];
    if (token < 0) token = p.last[-1 - token];
    f32 value = convert<f32>(p.weight[token * p.row_step + column * p.column_step]);
    p.out[row * p.width + column] = convert<T>(value * f32(p.scale));
  }
};

}  // namespace gk
