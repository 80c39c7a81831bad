// A quantised product in two launches, for split-K across blocks, and for an x whose scales or result's type the
// tensor cores' epilogue lacks. The first leaves unrounded sums in scratch. The second adds the splits in order, and
// applies x's scales and the epilogue.
//
// The second is limited by latency, or with many tokens by memory bandwidth.
#pragma once
#include "common/kernel.cuh"
#include "quantized/job.cuh"

namespace gk {

// The first launch's Job. Its `out` is the first split's sums, which are wider if T, the operands' type, has 16 bits.
template <class Config> struct QuantizedSumsJob : QuantizedJob<Config> {
  using Sum = compute_t<typename Config::Out>;
  i64 split_stride;

  __device__ Sum *sums(u32 matrix, i64 token, i64 output) const {
    return reinterpret_cast<Sum *>(this->out.data) + this->offset(matrix, this->of_out) + blockIdx.y * split_stride +
           token * this->out.row + output;
  }

  __device__ void store_one(u32 matrix, i64 token, i64 output, Sum sum) const {
    store_if(token < this->m && output < this->w.n, sums(matrix, token, output), sum);
  }

  // The sums' rows are padded to an even length.
  template <int Tokens> __device__ void store_tile(u32 matrix, int token, int output, const f32 *acc) const {
    token += threadIdx.x % 4 * 2, output += threadIdx.x % 32 / 4 * 2;
    f32 *to = sums(matrix, token, output);
    int valid = output < this->w.n ? int(this->m) - token : 0;
#pragma unroll
    for (int i = 0; i < Tokens / 4; ++i) {
      if (i / 2 * 8 + i % 2 < valid) store_aligned<2>(to, {acc[i / 2 * 4 + i % 2], acc[i / 2 * 4 + i % 2 + 2]});
      to += (i % 2 ? 7 : 1) * this->out.row;
      asm volatile("" : "+l"(to));  // or the compiler keeps every token's address, and spills
    }
  }
};

template <class Config> using JobOrSums = pick<Config::Sums, QuantizedSumsJob<Config>, QuantizedJob<Config>>;

// A block takes 64 outputs of 16 tokens. The job's x is the first split's sums.
template <class Config> struct QuantizedSums {
  using Job = QuantizedJob<Config>;
  using Sum = typename Config::X;
  static constexpr int threads = 256, tokens = 16, each = tokens * 64 / threads, batch = 8, resident = 2;

  struct Params {
    Job job;
    i64 splits, split_stride;
    Matrix<const typename Config::XScale> x_scales;
    i64 scaled;
    Divisor x_rows;
  };

  __device__ static void run(const Params &p) {
    const Job &job = p.job;
    auto tile = job.scheduler.locate(blockIdx.x);
    u32 first = tile.row * tokens + threadIdx.x / 64 * each, output = tile.column * 64 + threadIdx.x % 64;
    if (first >= job.m || output >= job.w.n) return;
    const Sum *from = job.x.at(first, output) + job.offset(tile.matrix, Job::of_x);
    Sum sums[each] = {};
#pragma unroll 1
    for (int split = 0; split < int(p.splits); split += batch) {
      Sum parts[batch][each];  // all the loads come before any use
#pragma unroll
      for (int j = 0; j < batch * each; ++j)
        parts[j / each][j % each] = from[min(split + j / each, int(p.splits) - 1) * p.split_stride +
                                         min(j % each, int(job.m - first) - 1) * job.x.row];
#pragma unroll
      for (int j = 0; j < batch * each; ++j)
        sums[j % each] += select(split + j / each < int(p.splits), parts[j / each][j % each], Sum(0));
    }
#pragma unroll
    for (u32 i = 0; i < each; ++i) {
      if (p.scaled && first + i < job.m)
        sums[i] = product(sums[i], convert<Sum>(p.x_scales.at(p.x_rows.quotient(first + i),
                                                              0)[job.offset(tile.matrix, Job::of_x_scales)]));
      job.store_one(tile.matrix, first + i, output, sums[i]);
    }
  }
};

}  // namespace gk
