// The gradient of a strided depthwise convolution's input, which is the job's `out`. Its `x` is the result's gradient.
//
// A thread has the filter of Channels channels in registers, and goes down TileW columns, TileH rows at a time. Those
// are multiples of the strides, so which taps reach which element is known here, and no product is with a zero between
// the gradient's elements. Neighbouring threads take neighbouring channels if those are innermost, and otherwise
// columns.
//
// Limited by memory bandwidth.
#pragma once
#include "common/held.cuh"
#include "common/kernel.cuh"
#include "conv/job.cuh"

namespace gk {

template <class Config> struct ConvTransposed : Config {
  using Config::Channels, Config::TileH, Config::TileW;
  using Config::PhaseH, Config::PhaseW;                          // the paddings, modulo the strides
  using Config::R, Config::S, Config::StrideH, Config::StrideW;  // the filter's height and width, and the strides
  using T = typename Config::Element;
  static constexpr int threads = 128;

  // The gradient's rows and columns that reach a tile, and how many of them lie before its own first.
  static constexpr int above = (R - 1 - PhaseH + StrideH) / StrideH - 1,
                       left = (S - 1 - PhaseW + StrideW) / StrideW - 1;
  static constexpr int patch_h = above + (TileH - 1 + PhaseH) / StrideH + 1,
                       patch_w = left + (TileW - 1 + PhaseW) / StrideW + 1;

  struct Params {
    ConvJob<T> job;
    i64 items, rows_per_thread;
    Divisor inner_vectors, tiles_w, tiles_h, outer_vectors;  // of channels, of which one is 1
  };

  __device__ static void run(const Params &p) {
    const ConvJob<T> &job = p.job;
    u32 item = blockIdx.x * threads + threadIdx.x;
    if (item >= p.items) return;
    u32 tile = p.inner_vectors.quotient(item), tile_row = p.tiles_w.quotient(tile),
        plane = p.tiles_h.quotient(tile_row);
    u32 channel = (p.inner_vectors.remainder(item) + p.outer_vectors.remainder(plane)) * Channels;
    u32 image = p.outer_vectors.quotient(plane);
    int h = p.tiles_h.remainder(tile_row) * u32(p.rows_per_thread), w = p.tiles_w.remainder(tile) * TileW;
    int end = min(h + int(p.rows_per_thread), int(job.out.height)), column = u32(w + job.padding[1]) / StrideW - left;

    PackedVec<T, Channels> filter[R * S];
#pragma unroll
    for (int tap = 0; tap < R * S; ++tap)
      filter[tap].set(load_run<Channels>(job.weight.at(channel, 0, tap / S, tap % S)));
#pragma unroll 1
    for (; h < end; h += TileH) {
      int row = u32(h + job.padding[0]) / StrideH - above;
      const T *from = job.x.at(image, channel, row, column);
      Vec<f32, Channels> acc[TileH][TileW] = {};
#pragma unroll
      for (int i = 0; i < patch_h; ++i, from += job.x.row) {
        u32 width = u32(row + i) < job.x.height ? job.x.width : 0;
#pragma unroll
        for (int j = 0; j < patch_w; ++j) {
          Vec<T, Channels> stored = {};
          if (u32(column + j) < width) stored = load_run<Channels>(from + j * job.x.column);
          PackedVec<T, Channels> grad;
          grad.set(stored);
#pragma unroll
          for (int k = 0; k < TileH * TileW * Channels; ++k) {
            int a = k / Channels / TileW, b = k / Channels % TileW, c = k % Channels;
            int r = a + PhaseH - (i - above) * StrideH, s = b + PhaseW - (j - left) * StrideW;
            if (r >= 0 && r < R && s >= 0 && s < S)
              acc[a][b].at[c] = fma(grad[c], filter[r * S + s][c], acc[a][b].at[c]);
          }
        }
      }
      T *to = job.out.at(image, channel, h, w);
#pragma unroll
      for (int a = 0; a < TileH; ++a, to += job.out.row) {
        int columns = h + a < end ? int(job.out.width) - w : 0;
#pragma unroll
        for (int b = 0; b < TileW; ++b)
          if (b < columns) store<aligned>(to + b * job.out.column, acc[a][b]);
      }
    }
  }
};

}  // namespace gk
