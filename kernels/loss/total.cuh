// The number of targets that are not ignored or, given the rows' losses, their sum or mean. One block adds them in
// float64, in a fixed order, or adds the totals that an earlier launch has of many rows. Limited by latency.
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

  __device__ static void add_rows(const Params &p, u32 first, u32 step, f64 &sum, u32 &count) {
#pragma unroll 4
    for (u32 row = first; row < p.rows; row += step) {
      auto place = p.walk.locate(row);
      count += p.targets[place.offset[0]] != p.ignore_index;
      if (p.has_losses) sum += p.losses[place.offset[1]];
    }
  }

  __device__ static void add_threads(u32 lane, f64 &sum, u32 &count) {
    __shared__ f64 sums[32];
    __shared__ u32 counts[32];
    auto add = [](u32 a, u32 b) { return a + b; };
    sum = LaneReduction<32>::sum(sum), count = LaneReduction<32>::reduce(count, add);
    if (lane == 0) sums[threadIdx.x / 32] = sum, counts[threadIdx.x / 32] = count;
    __syncthreads();
    sum = LaneReduction<32>::sum(sums[lane]), count = LaneReduction<32>::reduce(counts[lane], add);
  }

  __device__ static void finish(const Params &p, f64 sum, u32 count) {
    if (threadIdx.x == 0) *p.out = !p.has_losses ? count : p.mean ? sum / count : sum;
  }

  __device__ static void run(const Params &p) {
    f64 sum = 0;
    u32 count = 0, lane = threadIdx.x % 32;
    add_rows(p, threadIdx.x, threads, sum, count), add_threads(lane, sum, count), finish(p, sum, count);
  }
};

// Each block of the first launch leaves a sum and a count in scratch, for a thread of the last.
template <class Config> struct LossTotalInParts : LossTotal<Config> {
  using Base = LossTotal<Config>;

  struct Params {
    typename Base::Params all;
    Vec<f64, 2> *totals;
    i64 parts, last;
  };

  __device__ static void run(const Params &p) {
    f64 sum = 0;
    u32 count = 0;
    if (!p.last) Base::add_rows(p.all, blockIdx.x * Base::threads + threadIdx.x, p.parts * Base::threads, sum, count);
    else if (threadIdx.x < p.parts) sum = p.totals[threadIdx.x].at[0], count = p.totals[threadIdx.x].at[1];
    Base::add_threads(threadIdx.x % 32, sum, count);
    if (p.last) Base::finish(p.all, sum, count);
    else if (threadIdx.x == 0) p.totals[blockIdx.x] = {sum, f64(count)};
  }
};

}  // namespace gk
