// Copies x and the weights, of any strides, to dense channels last in one launch. Zeros pad each group's channels.
//
// A thread writes a unit of 16 bytes. Neighbouring threads take `lanes` units of a pixel, and then those of the next
// pixels, so that whole sectors move both ways whichever axis is contiguous.
//
// Limited by latency, or by memory bandwidth.
#pragma once
#include "common/kernel.cuh"
#include "conv/job.cuh"

namespace gk {

template <class Config> struct ConvPack {
  using T = typename Config::Element;
  static constexpr int threads = 256, unit = 16 / sizeof(T), tile_pixels = 64;

  struct Array {
    T *to;
    Images<const T> from;
    i64 channels, pixels, units;  // of a group in `from`; in all; of a pixel in `to`
    Divisor lanes, runs;          // a pixel's units are so many runs of `lanes`
    Divisor group_units, columns, rows;
  };

  struct Params {
    Array first, second;
    i64 first_blocks;
  };

  __device__ static void copy(const Array &a, u32 block) {
    u32 index = block * threads + threadIdx.x, slot = a.lanes.quotient(index), tile = slot / tile_pixels;
    u32 pixel = a.runs.quotient(tile) * tile_pixels + slot % tile_pixels;
    u32 own = a.runs.remainder(tile) * u32(a.lanes.value) + a.lanes.remainder(index);
    if (pixel >= a.pixels || own >= a.units) return;
    u32 line = a.columns.quotient(pixel), channel = a.group_units.remainder(own) * unit;
    const T *from = a.from.at(a.rows.quotient(line), a.group_units.quotient(own) * a.channels + channel,
                              a.rows.remainder(line), a.columns.remainder(pixel));
    store_aligned(a.to + (pixel * a.units + own) * unit,
                  load<gathered, unit>(from, a.from.channel, int(a.channels) - int(channel)));
  }

  __device__ static void run(const Params &p) {
    if (blockIdx.x < p.first_blocks) copy(p.first, blockIdx.x);
    else copy(p.second, blockIdx.x - p.first_blocks);
  }
};

}  // namespace gk
