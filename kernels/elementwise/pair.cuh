// (first[index], others[index]...) = Formula(in[index]...) for any strides: a pair of results, or more, from one
// reading of the inputs.
//
// A thread takes one vector, to which all outputs are aligned.
//
// Limited by memory bandwidth.
#pragma once
#include "common/index.cuh"
#include "common/kernel.cuh"
#include "common/operand.cuh"

namespace gk {

template <class Config, class = typename Config::Inputs> struct ElementwisePair;

template <class Config, class... In> struct ElementwisePair<Config, InputList<In...>> : Config {
  using Config::Threads, Config::VectorWidth, Config::Rank, Config::Results;
  using typename Config::Formula, typename Config::Compute, typename Config::Out;
  using typename Config::Index;

  static constexpr int threads = Threads;

  struct Params {
    Out *first;
    u64 in[sizeof...(In)];
    Out *others[Results - 1];
    Walk<Rank, Results + sizeof...(In)> walk;  // the outputs are the first arrays
  };

  template <class Place>
  __device__ static void finish(const Params &p, const Place &place,
                                const typename In::template Vector<VectorWidth> &...vectors) {
    Vec<Compute, VectorWidth> results[Results];
#pragma unroll
    for (int i = 0; i < VectorWidth; ++i) {
      auto all = Formula::apply(In::template value<Compute>(vectors.at[i])...);
#pragma unroll
      for (int r = 0; r < Results; ++r) results[r].at[i] = all.at[r];
    }
    store<aligned>(p.first + place.offset[0], results[0]);
#pragma unroll
    for (int r = 1; r < Results; ++r) store<aligned>(p.others[r - 1] + place.offset[r], results[r]);
  }

  __device__ static void run(const Params &p) {
    for_each_tile<Threads, 1>(p.walk.iterations, [&](i64 vec) {
      auto place = p.walk.locate(Index(vec));
      finish(p, place,
             In::template fetch<VectorWidth>(p.in[In::slot], place.offset[Results + In::slot],
                                             p.walk.step[Results + In::slot])...);
    });
  }
};

}  // namespace gk
