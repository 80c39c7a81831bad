// The rotary embedding. Whole rows whose halves are paired need only a formula, for elementwise/pair.cuh. RotaryRows
// serves rows of which only the first columns are rotated, and those whose pairs are Interleaved. The backward
// pass is Transposed: an element takes its partner's sine, with the other sign.
//
// There a thread takes one vector of the result, which lies within one half or in the rest. The vector of its partners
// is a neighbouring thread's own, so it comes from the same request or from L1.
//
// Limited by memory bandwidth.
#pragma once
#include "common/index.cuh"
#include "common/kernel.cuh"
#include "common/operand.cuh"

namespace gk {

// For an element of a row's first half and its partner in the second.
struct Rotary {
  template <class T> __device__ static Vec<T, 2> apply(T x0, T x1, T cos0, T cos1, T sin0, T sin1) {
    return {{fma(x0, cos0, -x1 * sin0), fma(x1, cos1, x0 * sin1)}};
  }
};

template <class Config, class = typename Config::Inputs> struct RotaryRows;

template <class Config, class X, class Cos, class Sin> struct RotaryRows<Config, InputList<X, Cos, Sin>> : Config {
  using Config::Threads, Config::VectorWidth, Config::Rank, Config::Interleaved, Config::Transposed;
  using typename Config::Compute, typename Config::Out, typename Config::Index;

  static constexpr int threads = Threads;
  static constexpr bool holds_partners = Interleaved && VectorWidth > 1;

  struct Params {
    Out *out;
    u64 in[3];
    Walk<Rank, 4> walk;  // whose innermost loop is a row. The output is array 0.
    i64 half;            // of the rotated columns
  };

  template <class In> __device__ static Vec<Compute, VectorWidth> read(const Params &p, i64 offset) {
    return evaluate<Identity, Compute, VectorWidth, In>(
        In::template fetch<VectorWidth>(p.in[In::slot], offset, p.walk.step[1 + In::slot]));
  }

  __device__ static void run(const Params &p) {
    for_each_tile<Threads, 1>(p.walk.iterations, [&](i64 vec) {
      auto place = p.walk.locate(Index(vec));
      i64 column = place.along[0] * VectorWidth;
      bool first = Interleaved ? column % 2 == 0 : column < p.half, rotated = column < 2 * p.half;
      // Beyond the rotated columns, load what is in bounds: a branch would keep the loads from overlapping.
      i64 apart = !rotated ? 0 : (first ? 1 : -1) * (Interleaved ? 1 : p.half), back = rotated ? 0 : column;
      auto x = read<X>(p, place.offset[1]), result = x;
      auto partners = holds_partners ? x : read<X>(p, place.offset[1] + apart * p.walk.step[1]);
      auto cos = read<Cos>(p, place.offset[2] - back * p.walk.step[2]);
      auto sin =
          read<Sin>(p, place.offset[3] + (Transposed && !holds_partners ? apart - back : -back) * p.walk.step[3]);
#pragma unroll
      for (int i = 0; i < VectorWidth; ++i) {
        Compute partner = partners.at[i ^ holds_partners];
        if ((holds_partners ? i % 2 == 0 : first) != Transposed) partner = -partner;
        if (rotated) result.at[i] = fma(x.at[i], cos.at[i], partner * sin.at[i ^ (Transposed && holds_partners)]);
      }
      store<aligned>(p.out + place.offset[0], result);
    });
  }
};

}  // namespace gk
