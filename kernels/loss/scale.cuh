// out = gradient * factor, for dense arrays and a factor in memory. In place, a factor of 1 costs no traffic, and that
// is what a loss that nobody scales gets. Otherwise limited by memory bandwidth.
#pragma once
#include "common/kernel.cuh"
#include "common/vector.cuh"

namespace gk {

template <class Config> struct ScaleGradient : Config {
  using Config::Threads, Config::VectorWidth;
  using typename Config::Element, typename Config::Out;
  using T = compute_t<Element>;
  static constexpr int threads = Threads;

  struct Params {
    Out *out;
    const Element *gradient;
    const T *factor;
    i64 vectors;
  };

  __device__ static void run(const Params &p) {
    T factor = *p.factor;
    if (factor == 1 && static_cast<const void *>(p.out) == p.gradient) return;
    for (i64 i = i64(blockIdx.x) * Threads + threadIdx.x; i < p.vectors; i += i64(gridDim.x) * Threads) {
      auto run = load_aligned<VectorWidth>(p.gradient + i * VectorWidth);
      Vec<T, VectorWidth> values;
#pragma unroll
      for (int j = 0; j < VectorWidth; ++j) values.at[j] = convert<T>(run.at[j]) * factor;
      store<aligned>(p.out + i * VectorWidth, values);
    }
  }
};

}  // namespace gk
