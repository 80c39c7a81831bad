// Any convolution on the CUDA cores, in any layout, for groups that are too narrow for a matrix product.
//
// A thread has a strip of Length results in a row, for some outputs. A strip's results lie as far apart as makes their
// windows overlap, so dilation costs nothing. A step loads what the strip needs of one row of x, for Taps taps and
// Channels channels, and uses each value for every tap and output that meets it. Neighbouring threads take neighbours
// in memory, and L1 serves what they share: the planner exchanges height and width if that suits the layout.
//
// Lanes neighbouring threads, times Slices parts of a block, share the steps of a strip and add their sums in a fixed
// order.
//
// Limited by L1's bandwidth and by instruction issue.
#pragma once
#include "common/kernel.cuh"
#include "common/promotion.cuh"
#include "common/team.cuh"
#include "conv/job.cuh"
#include "conv/row_patch.cuh"

namespace gk {

template <class Config> struct ConvStrips : Config {
  using Config::Groups, Config::Outputs, Config::Channels;  // a thread's groups, and its outputs and channels of each
  using Config::Lanes, Config::Slices, Config::Threads, Config::BlocksPerSM, Config::PromotionInterval;
  using Config::Length, Config::Stride;  // between the windows of a strip, in taps
  using Config::StripsFirst;             // neighbouring threads take strips of one row, and not one column of strips
  using Config::Taps, Config::LastTaps;  // of a step, and of the last in a row of the filter
  using Config::TapStep, Config::ChannelStep;  // between the weights
  using Config::VectorStore;
  using T = typename Config::Element;
  using C = compute_t<T>;

  static constexpr int threads = Threads, resident = BlocksPerSM;
  static constexpr int width = Groups * Outputs, sums = Length * width, slice_threads = Threads / Slices;
  static_assert(Groups == 1 || Channels == 1);

  struct Params {
    ConvJob<T> job;                       // the weights of a thread's outputs are a vector
    i64 items, steps, channels, vectors;  // the last two of a group, and of all the outputs
    i64 column_step, x_step;              // x's bytes to the next column, and to the next tap
    i64 out_step;                         // the result's along a strip
    Divisor inner_vectors, outer_vectors, rows, strips, spacing, outputs, channel_steps, tap_steps;
  };

  // One instruction. In C++ the compiler would share out the products among several of 64 bits.
  template <class U> __device__ static U *moved(U *from, int count, i64 bytes) {
    u64 to;
    asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(to) : "r"(count), "r"(int(bytes)), "l"(__cvta_generic_to_global(from)));
    return static_cast<U *>(__cvta_global_to_generic(to));
  }

  template <int N> __device__ static Vec<C, N> widened(const T *from) {
    Vec<C, N> values;
    PackedVec<T, N % 2 ? 1 : N> part;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (N % 2 || i == 0) part.set(load_run<N % 2 ? 1 : N>(from + i));
      values.at[i] = part[N % 2 ? 0 : i];
    }
    return values;
  }

  // Adds Count taps. What lies outside the columns [0, end) is zero.
  template <int Count>
  __device__ static void add_taps(const Params &p, C (&acc)[sums], const T *x, const T *weight, int column, u32 end) {
    constexpr int pitch = Stride < Count ? Stride : Count, patch = (Length - 1) * pitch + Count;
    RowPatch<T, 1, Groups * Channels, 1, 0> inputs[patch];
#pragma unroll
    for (int i = 0; i < patch; ++i) {
      int tap = Stride < Count ? i : i / Count * Stride + i % Count;
      inputs[i].load(moved(x, tap, p.x_step), 0, column + tap * u32(p.job.dilation[1]), end);
    }
#pragma unroll
    for (int c = 0; c < Channels; ++c) {
#pragma unroll
      for (int tap = 0; tap < Count; ++tap) {
        auto weights = widened<width>(weight + c * ChannelStep + tap * TapStep);
#pragma unroll
        for (int i = 0; i < sums; ++i)
          acc[i] = fma(inputs[i / width * pitch + tap].at(0, i % width / Outputs + c), weights.at[i % width], acc[i]);
      }
    }
  }

  // Leaves the whole sums in the first slice.
  __device__ static void add_parts(C (&acc)[sums]) {
#pragma unroll
    for (C &sum : acc) sum = LaneReduction<Lanes>::sum(sum);
    if constexpr (Slices > 1) {
      __shared__ C of_slices[sums][Threads / Lanes];
#pragma unroll
      for (int i = 0; i < sums; ++i)
        if (threadIdx.x % Lanes == 0) of_slices[i][threadIdx.x / Lanes] = acc[i];
      __syncthreads();
      if (threadIdx.x >= slice_threads) return;
#pragma unroll 1
      for (int other = slice_threads; other < Threads; other += slice_threads) {
#pragma unroll
        for (int i = 0; i < sums; ++i) acc[i] += of_slices[i][(other + threadIdx.x) / Lanes];
      }
    }
  }

  __device__ static void run(const Params &p) {
    const ConvJob<T> &job = p.job;
    u32 item = blockIdx.x * (slice_threads / Lanes) + threadIdx.x % slice_threads / Lanes, rest = item;
    auto take = [&](const Divisor &size) {
      u32 index = size.remainder(rest);
      return rest = size.quotient(rest), index;
    };
    u32 vector = take(p.inner_vectors), row, strip;
    if constexpr (StripsFirst) strip = take(p.strips), row = take(p.rows);
    else row = take(p.rows), strip = take(p.strips);
    vector += take(p.outer_vectors) * u32(p.inner_vectors.value);
    u32 image = rest, output = vector * width, spacing = p.spacing.value;
    u32 column = p.spacing.quotient(strip) * spacing * Length + p.spacing.remainder(strip);
    bool valid = item < u32(p.items) && vector < u32(p.vectors) && column < u32(job.out.width);

    int h = row * u32(job.stride[0]) - u32(job.padding[0]), w = column * u32(job.stride[1]) - u32(job.padding[1]);
    const T *x = job.x.at(image, p.outputs.quotient(output) * u32(p.channels)), *weight = job.weight.at(output, 0);
    u32 part = threadIdx.x / slice_threads * Lanes + threadIdx.x % Lanes, done = 0;
    C acc[sums] = {};
    Totals<C, sums, PromotionInterval, false> totals;
#pragma unroll 1
    for (u32 step = valid ? part : p.steps; step < u32(p.steps); step += Lanes * Slices) {
      rest = step;
      int channel = take(p.channel_steps) * Channels, s = take(p.tap_steps) * Taps, r = rest;
      int down = h + r * int(job.dilation[0]), along = w + s * int(job.dilation[1]);
      const T *from = moved(x + i64(channel) * int(job.x.channel) + i64(down) * int(job.x.row), along, p.column_step);
      const T *taps = weight + (channel * ChannelStep + s * TapStep + r * int(job.weight.row));
      u32 end = u32(down) < u32(job.x.height) ? job.x.width : 0;
      if (LastTaps == Taps || s + Taps <= int(job.weight.width)) add_taps<Taps>(p, acc, from, taps, along, end);
      else add_taps<LastTaps>(p, acc, from, taps, along, end);
      if (totals.due(++done)) totals.promote(acc);
    }
    totals.finish(acc);
    add_parts(acc);
    if (!valid || part > 0) return;

    C bias[width];
#pragma unroll
    for (int o = 0; o < width; ++o) bias[o] = job.bias_of(output + o);
    T *to = job.out.at(image, output, row, column);
#pragma unroll
    for (int i = 0; i < Length; ++i) {
      Vec<C, width> results;
#pragma unroll
      for (int o = 0; o < width; ++o) results.at[o] = acc[i * width + o] + bias[o];
      if (column + i * spacing < u32(job.out.width))
        store<VectorStore ? aligned : gathered>(moved(to, i, p.out_step), results, job.out.channel);
    }
  }
};

}  // namespace gk
