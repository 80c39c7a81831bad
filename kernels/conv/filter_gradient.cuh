// The gradients of a depthwise convolution's filter and bias, as partial sums for conv/filter_sums.cuh:
//
//   filter[c, r, s] = sum of grad[n, c, p, q] x[n, c, p StrideH + r - padding, q StrideW + s - padding]
//
// A thread has Channels channels of TileW columns of grad, and slides down with their sums in registers. A step reads
// StrideH rows of x and one of grad, PrefetchRows steps before they are needed, and multiplies the first by all the
// rows of grad whose windows cover them. The steps of all images are shared out evenly, so that the blocks fill whole
// waves. Lanes neighbouring threads take neighbouring channels. A block adds up its threads' sums in a fixed order.
//
// Limited by memory bandwidth, or with large filters by the FMAs.
#pragma once
#include "common/kernel.cuh"
#include "common/team.cuh"
#include "conv/job.cuh"
#include "conv/row_patch.cuh"

namespace gk {

template <class Config> struct ConvFilterGradient : Config {
  using Config::Channels, Config::TileW, Config::PrefetchRows, Config::Lanes, Config::BlocksPerSM;
  using Config::R, Config::S, Config::StrideH, Config::StrideW;  // the filter's height and width, and the strides
  using Config::RunOfX, Config::RunOfGrad, Config::Skew;
  using Config::StaticStride;  // between columns of x and of grad, or zero
  using T = typename Config::Element;

  static constexpr int threads = 128, resident = BlocksPerSM;
  static constexpr int open_rows = (R + StrideH - 1) / StrideH, terms = R * S + 1;  // the last is the bias
  using GradRow = RowPatch<T, TileW, Channels, RunOfGrad, 0>;
  using Sums = f32[terms][Channels];
  using Window = f32[open_rows][TileW][Channels];  // the latest row first

  struct Step {
    RowPatch<T, (TileW - 1) * StrideW + S, Channels, RunOfX, Skew> x[StrideH];
    GradRow grad;
  };

  struct Params {
    Images<const T> x, grad;
    f32 *partials;  // by block of items, term and channel
    i64 padding[2], channels, first_step, all_steps, steps_per_thread;
    Divisor channel_blocks, tiles_w, steps;  // the last in an image
  };

  __device__ static void push(Window &window, const GradRow &row) {
#pragma unroll
    for (int a = open_rows - 1; a >= 0; --a) {
#pragma unroll
      for (int i = 0; i < TileW * Channels; ++i)
        window[a][i / Channels][i % Channels] =
            a ? window[a - 1][i / Channels][i % Channels] : row.at(i / Channels, i % Channels);
    }
  }

  __device__ static void add_to_bias(Sums &sums, const Window &window) {
#pragma unroll
    for (int i = 0; i < TileW * Channels; ++i) sums[R * S][i % Channels] += window[0][i / Channels][i % Channels];
  }

  __device__ static void multiply(Sums &sums, const Window &window, const Step &step) {
#pragma unroll
    for (int i = 0; i < TileW * Channels; ++i) {
#pragma unroll
      for (int tap = 0; tap < R * S; ++tap) {
        int j = i / Channels, c = i % Channels, r = tap / S;
        sums[tap][c] = fma(step.x[r % StrideH].at(j * StrideW + tap % S, c), window[r / StrideH][j][c], sums[tap][c]);
      }
    }
  }

  // The steps [begin, end) of one image. Step t has row t of grad.
  __device__ static void slide(const Params &p, Sums &sums, u32 image, u32 channel, int w0, int begin, int end) {
    int t = begin - (open_rows - 1), h = begin * StrideH - int(p.padding[0]), w = w0 * StrideW - int(p.padding[1]);
    u32 end_t = min(end, int(p.grad.height)), end_h = max(min(end * StrideH - int(p.padding[0]), int(p.x.height)), 0);
    const T *x = p.x.at(image, channel, h, w), *grad = p.grad.at(image, channel, t, w0);
    auto fetch_grad = [&](GradRow &row) {
      row.load(grad, StaticStride ? StaticStride : p.grad.column, w0, u32(t) < end_t ? p.grad.width : 0);
      ++t, grad += p.grad.row;
    };
    auto fetch = [&](Step &step) {
      fetch_grad(step.grad);
#pragma unroll
      for (int u = 0; u < StrideH; ++u, ++h, x += p.x.row)
        step.x[u].load(x, StaticStride ? StaticStride : p.x.column, w, u32(h) < end_h ? p.x.width : 0);
    };

    GradRow earlier[open_rows];
    Step steps[PrefetchRows];
    Window window = {};
#pragma unroll
    for (int a = 1; a < open_rows; ++a) fetch_grad(earlier[a]);
#pragma unroll
    for (int i = 0; i < PrefetchRows; ++i) fetch(steps[i]);
#pragma unroll
    for (int a = 1; a < open_rows; ++a) {
      push(window, earlier[a]);
      if (begin == p.first_step) add_to_bias(sums, window);  // the steps before that have only padding of x
    }
#pragma unroll 1
    while (t - PrefetchRows < end) {
#pragma unroll
      for (int i = 0; i < PrefetchRows; ++i) {
        push(window, steps[i].grad), add_to_bias(sums, window), multiply(sums, window, steps[i]);
        fetch(steps[i]);
      }
    }
  }

  __device__ static void run(const Params &p) {
    constexpr int block_channels = Lanes * Channels;
    u32 first = p.channel_blocks.remainder(blockIdx.x) * block_channels, block = p.channel_blocks.quotient(blockIdx.x);
    u32 channel = first + threadIdx.x % Lanes * Channels, item = block * (threads / Lanes) + threadIdx.x / Lanes;
    u32 step = p.tiles_w.quotient(item) * u32(p.steps_per_thread);
    u32 end = channel < p.channels ? min(step + u32(p.steps_per_thread), u32(p.all_steps)) : 0;
    Sums sums = {};
#pragma unroll 1
    while (step < end) {
      u32 within = p.steps.remainder(step), count = min(end - step, u32(p.steps.value) - within);
      int begin = within + p.first_step;
      slide(p, sums, p.steps.quotient(step), channel, p.tiles_w.remainder(item) * TileW, begin, begin + count);
      step += count;
    }

    constexpr int warps = threads / 32, batch = terms < 2048 / block_channels ? terms : 2048 / block_channels;
    __shared__ f32 of_warps[warps][batch * block_channels];
#pragma unroll
    for (int done = 0; done < terms; done += batch) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < batch * Channels; ++i) {
        if (done + i / Channels >= terms) continue;
        f32 sum = LaneReduction<32 / Lanes, Lanes>::sum(sums[done + i / Channels][i % Channels]);
        if (threadIdx.x % 32 < Lanes)
          of_warps[threadIdx.x / 32][(i / Channels * Lanes + threadIdx.x % 32) * Channels + i % Channels] = sum;
      }
      __syncthreads();
      for (int i = threadIdx.x; i < min(batch, terms - done) * block_channels; i += threads) {
        u32 own = first + i % block_channels;
        if (own < p.channels)
          p.partials[(i64(block) * terms + done + i / block_channels) * p.channels + own] =
              (of_warps[0][i] + of_warps[1][i]) + (of_warps[2][i] + of_warps[3][i]);
      }
    }
  }
};

}  // namespace gk
