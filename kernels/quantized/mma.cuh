// A weight-only quantised GEMM on mma.sync: out = x wᵀ + bias, for 16-bit x.
//
// A block has one slab of 64 outputs by Tokens, and a split of k. A warp dequantises and multiplies 16 outputs, and
// KSlices sets of four warps each take their own steps of a stage (sliced-K).
//
// Limited by memory bandwidth with few tokens, and by shared memory's with many.
#pragma once
#include "common/mma.cuh"
#include "common/promotion.cuh"
#include "common/split_sums.cuh"
#include "quantized/pipeline.cuh"
#include "quantized/sums.cuh"

namespace gk {

template <class Config> struct QuantizedMma : Config {
  using Config::GroupSize, Config::Tokens, Config::Steps, Config::Stages, Config::KSlices, Config::PromotionInterval;
  using Config::RaggedK;  // k ends inside a stage
  using Job = JobOrSums<Config>;

  static constexpr int threads = 128 * KSlices;
  using Params = Job;
  using T = typename Job::T;
  using Stage = QuantizedStage<Job, 1, Tokens, Steps, GroupSize>;
  using X = typename Stage::X;

  __device__ static u8 *place_of_x(Stage &stage, int row, int column) {
    return stage.x[column / 64] + X::offset(row, column % 64);
  }

  __device__ static void run(const Job &job) {
    Stage *stages = reinterpret_cast<Stage *>(aligned_shared());
    auto tile = job.scheduler.locate(blockIdx.x);
    f32 acc[Tokens / 2] = {};
    Totals<f32, Tokens / 2, PromotionInterval, true> totals;
    CopyPipeline<QuantizedMma, Job>(job, tile).run(stages, [&](const Stage &stage, int column, u32 number) {
#pragma unroll
      for (int first = 0; first < Steps; first += KSlices) {
        int step = first + threadIdx.x / 128, remaining = int(job.w.k) - column - 64 * step;
        typename Stage::Decoder decoder;
        Vec<u32, 4> fragments[4];
        stage.template decode<true>(job.w, column, 0, step, decoder, fragments);
        if (RaggedK && remaining < 64) Stage::trim(fragments, remaining);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
#pragma unroll
          for (int j = 0; j < Tokens; j += 16) mma<T>(acc + j / 2, fragments[i], X::fragment(stage.x[step], j, 16 * i));
        }
      }
      if (totals.due(number + 1)) totals.promote(acc);
    });
    totals.finish(acc);

    int token = tile.row * Tokens, output = tile.column * 64 + threadIdx.x / 32 % 4 * 16;
    if constexpr (KSlices > 1)
      SplitKReduction<128, KSlices, 1, Tokens / 8>::reduce(stages, acc, [&](int quad, const f32 *values) {
        job.template store_tile<8>(tile.matrix, token + 8 * quad, output, values);
      });
    else job.template store_tile<Tokens>(tile.matrix, token, output, acc);
  }
};

}  // namespace gk
