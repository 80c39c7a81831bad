// Readies x for a quantised product: puts its columns in the order in which the weight stores its own, converts it, and
// multiplies it by its scales. A thread moves one element. Rows are padded with zeros, as in common/pack.cuh.
#pragma once
#include "common/kernel.cuh"
#include "quantized/weight.cuh"

namespace gk {

template <class Scale, bool Present> struct GatheredScales {};
template <class Scale> struct GatheredScales<Scale, true> {
  const Scale *scales;  // the walk's third array, which stays in its first column
  i64 scale_step;
  Divisor group;
};

template <class Config> struct QuantizedGather : Config {
  using Config::Rank, Config::Scaled;
  using typename Config::From, typename Config::Index;
  using T = typename Config::Element;

  static constexpr int threads = 256;

  struct Params : GatheredScales<typename Config::XScale, Scaled> {
    T *to;
    const From *from;
    ColumnOrder order;
    i64 columns;
    Walk<Rank, 2 + Scaled> walk;
  };

  __device__ static void run(const Params &p) {
    for_each_tile<threads, 1>(p.walk.iterations, [&](i64 index) {
      auto place = p.walk.locate(Index(index));
      T value = {};
      if (i64 stored = place.along[0]; stored < p.columns) {
        i64 column = p.order(stored, p.columns);
        value = convert<T>(p.from[place.offset[1] + (column - stored) * p.walk.step[1]]);
        if constexpr (Scaled)
          value *= convert<T>(p.scales[place.offset[2] + i64(p.group.quotient(Index(column))) * p.scale_step]);
      }
      p.to[place.offset[0]] = value;
    });
  }
};

}  // namespace gk
