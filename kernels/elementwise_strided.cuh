// out[index] = Formula(in[index]...) for any strides: broadcast, transposed, stepped or reversed.
//
// The loops follow the output's order in memory. A thread takes Unroll runs of Width elements of the
// innermost one, and finds each by a division per axis.
//
// Limited by memory bandwidth, of which gathered runs waste a part.
#pragma once
#include "common/index.cuh"
#include "common/kernel.cuh"
#include "common/operand.cuh"

namespace gk {

template <class Formula, class Compute, class Out, int Threads, int Width, int Unroll, bool GridStride, int Rank,
          class Index, Access Storing, class... In>
struct ElementwiseStrided {
  static constexpr int threads = Threads;
  using Loops = Walk<Rank, 1 + sizeof...(In)>;  // the output is array 0

  struct Params {
    Out *out;
    u64 in[sizeof...(In)];
    Loops walk;
  };

  __device__ static void run(const Params &p) {
    for_each_tile<Threads, Unroll, GridStride>(p.walk.runs, [&](i64 first) {
      Vec<Compute, Width> results[Unroll];
      i64 offsets[Unroll];
      int counts[Unroll];
#pragma unroll
      for (int u = 0; u < Unroll; ++u) {
        // Past the end, load the first run again: a branch here would keep the loads from overlapping.
        auto place = p.walk.locate(Index(first + u * Threads < p.walk.runs ? first + u * Threads : first));
        offsets[u] = place.offset[0];
        counts[u] = Storing == aligned ? Width : p.walk.template count<Width>(place);
        results[u] = evaluate<Formula, Compute, Width, In...>(In::template fetch<Width>(
            p.in[In::slot], place.offset[1 + In::slot], p.walk.step[1 + In::slot], counts[u])...);
      }
#pragma unroll
      for (int u = 0; u < Unroll; ++u)
        if (first + u * Threads < p.walk.runs)
          store<Storing>(p.out + offsets[u], results[u], p.walk.step[0], counts[u]);
    });
  }
};

}  // namespace gk
