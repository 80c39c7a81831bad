// An implicit GEMM on mma.sync for narrow groups, whose outputs would leave most of a matmul's tile empty.
//
// A block takes a box of pixels for Groups groups. It copies their filters to shared memory, and the box's input with
// its halo, once. A tap is then only an offset to the addresses that ldmatrix gets. A warp takes TilesM times 16 pixels
// of one group, so no instruction mixes groups or windows, and a NaN stays in its own.
//
// x and the weights are channels last, in units of 8 channels. Limited by memory bandwidth, or by ldmatrix.
#pragma once
#include "common/copy.cuh"
#include "common/mma.cuh"
#include "common/panel.cuh"
#include "conv/job.cuh"

namespace gk {

template <class Config> struct ConvHalo : Config {
  using Config::Groups, Config::Units, Config::Taps;  // of a block; of a group's channels; of the filter
  using Config::TilesM, Config::TilesN, Config::PairedStore;
  using T = typename Config::Element;

  static constexpr int threads = 256, resident = 2, pixels = threads / 32 / Groups * TilesM * 16;
  // In units. An odd pitch spreads eight rows over all the banks.
  static constexpr int depth = Taps * Units, filter_pitch = depth | 1, pixel_pitch = Groups * Units | 1;
  static constexpr int filter_rows = Groups * TilesN * 8;

  struct Shared {
    uint4 filters[filter_rows * filter_pitch];
    i64 results[pixels];  // each pixel's offset in the result
    u32 windows[pixels];  // and that of its window in the patch, in bytes, or `outside`
  };
  static constexpr u32 outside = ~0u;

  struct Params {
    ConvJob<T> job;
    i64 images, groups, outputs, box_images, patch_pixels;  // the outputs are a group's
    Divisor group_blocks, boxes_w, boxes_h, box_columns, box_rows, patch_columns, patch_rows, filter_width;
  };

  __device__ static void run(const Params &p) {
    const ConvJob<T> &job = p.job;
    Shared &shared = *reinterpret_cast<Shared *>(dynamic_shared);
    uint4 *patch = reinterpret_cast<uint4 *>(&shared + 1);
    u32 box = p.group_blocks.quotient(blockIdx.x), box_row = p.boxes_w.quotient(box);
    u32 group0 = p.group_blocks.remainder(blockIdx.x) * Groups, groups = min(u32(p.groups) - group0, u32(Groups));
    u32 image0 = p.boxes_h.quotient(box_row) * u32(p.box_images), images = min(p.images - image0, p.box_images);
    u32 row0 = p.boxes_h.remainder(box_row) * u32(p.box_rows.value),
        column0 = p.boxes_w.remainder(box) * u32(p.box_columns.value);

    int h0 = row0 * u32(job.stride[0]) - u32(job.padding[0]), w0 = column0 * u32(job.stride[1]) - u32(job.padding[1]);
    const T *x = job.x.data + image0 * job.x.image + group0 * (Units * 8);
#pragma unroll 2
    for (u32 i = threadIdx.x; i < u32(p.patch_pixels) * (Groups * Units); i += threads) {
      u32 pixel = i / (Groups * Units), unit = i % (Groups * Units), line = p.patch_columns.quotient(pixel);
      u32 image = p.patch_rows.quotient(line), h = h0 + p.patch_rows.remainder(line),
          w = w0 + p.patch_columns.remainder(pixel);
      bool inside = image < images & h < u32(job.x.height) & w < u32(job.x.width) & unit < groups * Units;
      cp_async_16(patch + pixel * pixel_pitch + unit,
                  x + (inside ? image * job.x.image + h * job.x.row + w * job.x.column + unit * 8 : 0), 16 * inside);
    }
#pragma unroll 2
    for (u32 i = threadIdx.x; i < filter_rows * depth; i += threads) {
      u32 row = i / depth, group = row / (TilesN * 8), output = row % (TilesN * 8);
      bool inside = group < groups & output < u32(p.outputs);
      u32 filter = inside ? (group0 + group) * u32(p.outputs) + output : 0;
      cp_async_16(shared.filters + row * filter_pitch + i % depth,
                  job.weight.data + (i64(filter) * depth + i % depth) * 8, 16 * inside);
    }
    cp_async_commit();
    for (u32 i = threadIdx.x; i < pixels; i += threads) {
      u32 line = p.box_columns.quotient(i), image = p.box_rows.quotient(line);
      u32 row = p.box_rows.remainder(line), column = p.box_columns.remainder(i);
      bool inside = image < images & row0 + row < u32(job.out.height) & column0 + column < u32(job.out.width);
      u32 corner = (image * u32(p.patch_rows.value) + row * u32(job.stride[0])) * u32(p.patch_columns.value) +
                   column * u32(job.stride[1]);
      shared.windows[i] = inside ? corner * (pixel_pitch * 16) : outside;
      shared.results[i] = job.out.at(image0 + image, 0, row0 + row, column0 + column) - job.out.data;
    }
    cp_async_wait(), __syncthreads();

    u32 lane = threadIdx.x % 32, group = threadIdx.x / 32 % Groups, first = threadIdx.x / 32 / Groups * (TilesM * 16);
    if (group >= groups) return;
    u32 windows[TilesM];
#pragma unroll
    for (int i = 0; i < TilesM; ++i) {
      u32 window = shared.windows[first + 16 * i + lane % 16];
      windows[i] = shared_address(patch + group * Units) + (window == outside ? 0 : window);
    }
    auto filters =
        reinterpret_cast<const u32 *>(shared.filters + (group * TilesN * 8 + lane / 4) * filter_pitch) + lane % 4;
    f32 acc[TilesM][TilesN][4] = {};
    // An instruction takes two units. If there is only one, zeros stand for the other on both sides.
    auto multiply = [&](u32 unit, bool both) {
      u32 own = unit + (both ? lane / 16 : 0), tap = own / Units;
      u32 pixel = p.filter_width.quotient(tap) * u32(job.dilation[0] * p.patch_columns.value) +
                  p.filter_width.remainder(tap) * u32(job.dilation[1]);
      u32 offset = (pixel * pixel_pitch + own % Units) * 16, b[TilesN][2];
#pragma unroll
      for (int j = 0; j < TilesN; ++j) {
        const u32 *from = filters + (j * 8 * filter_pitch + unit) * 4;
        b[j][0] = from[0], b[j][1] = both ? from[4] : 0;
      }
#pragma unroll
      for (int i = 0; i < TilesM; ++i) {
        Vec<u32, 4> a = ldmatrix(windows[i] + offset);
        if (!both) a.at[2] = a.at[3] = 0;
#pragma unroll
        for (int j = 0; j < TilesN; ++j) mma<T>(acc[i][j], a, b[j][0], b[j][1]);
      }
    };
#pragma unroll 2
    for (u32 unit = 0; unit + 1 < depth; unit += 2) multiply(unit, true);
    if constexpr (depth % 2) multiply(depth - 1, false);

    u32 output = (group0 + group) * u32(p.outputs) + lane % 4 * 2;
    int outputs = int(p.outputs) - lane % 4 * 2;
    f32 bias[TilesN][2];
#pragma unroll
    for (int j = 0; j < 2 * TilesN; ++j)
      bias[j / 2][j % 2] = j / 2 * 8 + j % 2 < outputs ? job.bias_of(output + j / 2 * 8 + j % 2) : 0;
#pragma unroll
    for (int i = 0; i < 2 * TilesM; ++i) {
      u32 pixel = first + 8 * i + lane / 4;
      int count = shared.windows[pixel] == outside ? 0 : outputs;
      T *to = job.out.at(0, output) + shared.results[pixel];
#pragma unroll
      for (int j = 0; j < TilesN; ++j) {
        u32 pair = narrow_pair<T>(acc[i / 2][j][i % 2 * 2] + bias[j][0], acc[i / 2][j][i % 2 * 2 + 1] + bias[j][1]);
        if constexpr (PairedStore) {
          store_if(8 * j < count, reinterpret_cast<u32 *>(to + 8 * j), pair);
        } else {
          store_if(8 * j < count, to + 8 * j * job.out.channel, T{u16(pair)});
          store_if(8 * j + 1 < count, to + (8 * j + 1) * job.out.channel, T{u16(pair >> 16)});
        }
      }
    }
  }
};

}  // namespace gk
