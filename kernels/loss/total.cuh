// The number of targets that are not ignored or, given the rows' losses, their sum or mean. One block adds them in
// float64, in a fixed order. Limited by latency.
#pragma once
#include "common/index.cuh"
#include "common/kernel.cuh"
#include "common/team.cuh"

namespace gk {

template <class Config> struct LossTotal : Config {
  using Config::Rank;
  using typename Config::Element, typename Config::Target;
  static constexpr int threads = 1024;

  struct Params {
    Element *out;
    const Target *targets;
    const Element *losses;
    i64 has_losses, mean, rows, ignore_index;
    Walk<Rank, 2> walk;
  };

  __device__ static void run(const Params &p) {
    __shared__ f64 sums[32];
    __shared__ u32 counts[32];
    auto add = [](u32 a, u32 b) { return a + b; };
    f64 sum = 0;
    u32 count = 0, lane = threadIdx.x % 32;
#pragma unroll 4
    for (u32 row = threadIdx.x; row < p.rows; row += threads) {
      auto place = p.walk.locate(row);
      count += p.targets[place.offset[0]] != p.ignore_index;
      if (p.has_losses) sum += p.losses[place.offset[1]];
    }
    sum = LaneReduction<32>::sum(sum), count = LaneReduction<32>::reduce(count, add);
    if (lane == 0) sums[threadIdx.x / 32] = sum, counts[threadIdx.x / 32] = count;
    __syncthreads();
    sum = LaneReduction<32>::sum(sums[lane]), count = LaneReduction<32>::reduce(counts[lane], add);
    if (threadIdx.x == 0) *p.out = !p.has_losses ? count : p.mean ? sum / count : sum;
  }
};

}  // namespace gk
