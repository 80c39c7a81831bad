// A weight-only quantised GEMM on mma.sync: out = x wᵀ + bias, for 16-bit x.
//
// A block has one slab of 64 outputs by Tokens. All threads fill a cp.async pipeline with codes, records and x. A warp
// dequantises and multiplies 16 outputs, and KSlices sets of four warps each take their own steps of a stage
// (sliced-K).
//
// Limited by memory bandwidth with few tokens, and by shared memory's with many.
#pragma once
#include "common/copy.cuh"
#include "common/mma.cuh"
#include "common/promotion.cuh"
#include "common/split_sums.cuh"
#include "quantized/stage.cuh"

namespace gk {

template <class Config> struct QuantizedMma : Config {
  using Config::GroupSize, Config::Tokens, Config::Steps, Config::Stages, Config::KSlices, Config::PromotionInterval;
  using Job = QuantizedJob<Config>;

  static constexpr int threads = 128 * KSlices;
  using Params = Job;
  using T = typename Job::T;
  using Stage = QuantizedStage<Job, 1, Tokens, Steps, GroupSize>;
  using X = typename Stage::X;

  template <int Most> __device__ static void copy(u8 (&to)[Most], const u8 *from, u32 bytes) {
#pragma unroll
    for (int i = 0; i < Most; i += threads * 16)
      if (u32 at = i + threadIdx.x * 16; at < bytes) cp_async_16(to + at, from + at);
  }

  __device__ static void run(const Job &job) {
    Stage *stages = reinterpret_cast<Stage *>(aligned_shared());
    auto tile = job.scheduler.locate(blockIdx.x);
    int token = tile.row * Tokens, tokens = min(int(job.m) - token, Tokens), k = job.w.k;
    const u8 *slab = job.w.slab(job.offset(tile.matrix, Job::of_weight), tile.column);
    const T *x = job.x.at(token, 0) + job.offset(tile.matrix, Job::of_x);
    auto load_stage = [&](Stage &stage, int column) {
      if (column < k) {
        typename Stage::Extent extent(job.w, column);
        copy(stage.codes[0], slab + extent.codes, extent.code_bytes);
        copy(stage.records[0], slab + extent.records, extent.record_bytes);
        int along = threadIdx.x % (8 * Steps) * 8;
        for (int row = threadIdx.x / (8 * Steps); row < tokens; row += threads / (8 * Steps))
          cp_async_16(stage.x[along / 64] + X::offset(row, along % 64), x + row * job.x.row + column + along,
                      min(max(k - column - along, 0), 8) * 2);
      }
      cp_async_commit();
    };
#pragma unroll 1
    for (int i = 0; i < Stages - 1; ++i) load_stage(stages[i], i * Stage::columns);

    f32 acc[Tokens / 2] = {};
    Totals<f32, Tokens / 2, PromotionInterval, true> totals;
#pragma unroll 1
    for (int column = 0, stage = 0; column < k; column += Stage::columns, stage = stage == Stages - 1 ? 0 : stage + 1) {
      cp_async_wait<Stages - 2>(), __syncthreads();
      load_stage(stages[stage == 0 ? Stages - 1 : stage - 1], column + (Stages - 1) * Stage::columns);
#pragma unroll
      for (int first = 0; first < Steps; first += KSlices) {
        int step = first + threadIdx.x / 128, remaining = k - column - 64 * step;
        typename Stage::Decoder decoder;
        Vec<u32, 4> fragments[4];
        stages[stage].template decode<true>(job.w, column, 0, step, decoder, fragments);
        if (remaining < 64) Stage::trim(fragments, remaining);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
#pragma unroll
          for (int j = 0; j < Tokens; j += 16)
            mma<T>(acc + j / 2, fragments[i], X::fragment(stages[stage].x[step], j, 16 * i));
        }
      }
      if (totals.due(column / Stage::columns + 1)) totals.promote(acc);
    }
    totals.finish(acc);

    int output = tile.column * 64 + threadIdx.x / 32 % 4 * 16;
    if constexpr (KSlices > 1)
      SplitKReduction<128, KSlices, 1, Tokens / 8>::reduce(stages, acc, [&](int quad, const f32 *values) {
        job.template store_tile<8>(tile.matrix, token + 8 * quad, output, values);
      });
    else job.template store_tile<Tokens>(tile.matrix, token, output, acc);
  }
};

}  // namespace gk
