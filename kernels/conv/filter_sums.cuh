// Adds up the partial sums of conv/filter_gradient.cuh in float64, in a fixed order, and rounds them into the gradients
// of the filter and the bias. A block takes 32 sums, and each warp some of their parts. Limited by latency.
#pragma once
#include "common/kernel.cuh"
#include "conv/job.cuh"

namespace gk {

template <class Config> struct ConvFilterSums : Config {
  using T = typename Config::Element;
  static constexpr int threads = 256, warps = threads / 32;

  struct Params {
    Images<T> filter;
    T *bias;
    const f32 *partials;
    i64 bias_step, has_filter, has_bias, parts, sums;
    Divisor channels;
  };

  __device__ static void run(const Params &p) {
    __shared__ f64 of_warps[warps][32];
    u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, index = blockIdx.x * 32 + lane;
    f64 sum = 0;
    if (index < p.sums) {
#pragma unroll 8
      for (i64 part = warp; part < p.parts; part += warps) sum += p.partials[part * p.sums + index];
    }
    of_warps[warp][lane] = sum;
    __syncthreads();
    if (warp > 0 || index >= p.sums) return;
#pragma unroll
    for (int i = 1; i < warps; ++i) sum += of_warps[i][lane];
    u32 channel = p.channels.remainder(index), tap = p.channels.quotient(index), width = p.filter.width;
    if (tap < p.filter.height * width) {
      if (p.has_filter) *p.filter.at(channel, 0, tap / width, tap % width) = convert<T>(sum);
    } else if (p.has_bias) {
      p.bias[channel * p.bias_step] = convert<T>(sum);
    }
  }
};

}  // namespace gk
