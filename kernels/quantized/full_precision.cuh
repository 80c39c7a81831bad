// A quantised linear layer for a float32 or float64 x: out = x wᵀ + bias.
//
// A block has one slab of 64 outputs by Tokens, and a split of k. A lane decodes its codes in registers, where they lie
// as for the tensor cores: two rows, and a quarter of the columns. OnTensorCores, those are multiplied as float64. On
// the CUDA cores, which suit only a few tokens, the four lanes of those rows add their sums last.
//
// Limited by instructions, or with many tokens by the tensor cores.
#pragma once
#include "common/mma.cuh"
#include "common/promotion.cuh"
#include "common/team.cuh"
#include "quantized/pipeline.cuh"
#include "quantized/sums.cuh"

namespace gk {

template <class Config> struct QuantizedFullPrecision : Config {
  using Config::GroupSize, Config::Tokens, Config::Steps, Config::Stages, Config::PromotionInterval,
      Config::OnTensorCores;
  using Config::RaggedK;          // k ends inside a step, beyond which x is zero, but would not cancel a NaN
  using typename Config::Factor;  // to which weights are rounded
  using Job = JobOrSums<Config>;

  static constexpr int threads = 128, sums = OnTensorCores ? Tokens / 2 : 2 * Tokens;  // of a lane
  using Params = Job;
  using W = typename Job::W;
  using X = typename Job::X;
  using Stage = QuantizedStage<Job, 1, sizeof(X) / 2 * Tokens, Steps, GroupSize>;  // which counts 16-bit tokens
  using Groups = typename Stage::Groups;
  using Sum = pick<OnTensorCores, f64, X>;

  // In a step of x. The swizzle keeps a fragment's rows off each other's banks.
  __device__ static int index_of_x(int row, int column) { return row * 64 + (column ^ row % 4 * 8 * OnTensorCores); }

  __device__ static u8 *place_of_x(Stage &stage, int row, int column) {
    return stage.x[column / 64] + index_of_x(row, column % 64) * sizeof(X);
  }

  // A lane's 16 pairs of a step of the stage that starts at the weight's column `start`.
  __device__ static void decode(const W &w, const Stage &stage, int start, int step, X (&values)[16][2]) {
    Vec<u32, 4> words[W::bits / 4];
    stage.read_codes(0, step, threadIdx.x, words);
    typename W::Product scales[2];
    int zeros[2];
#pragma unroll
    for (int pair = 0; pair < 16; ++pair) {
      if (4 * (pair & ~1) % Groups::granule == 0) {
        const u8 *record = stage.records[0] + Groups::record(start, 64 * step + 4 * (pair & ~1)) * W::record_bytes;
        int row = threadIdx.x / 4 * 2 + pair % 2;
        scales[pair % 2] = W::scale(record, row), zeros[pair % 2] = w.zero(record, row);
      }
      u32 word = words[pair / W::pairs / 4].at[pair / W::pairs % 4] >> pair % W::pairs * W::bits;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        auto value = W::scaled(word >> 16 * j & W::max_code, zeros[pair % 2], scales[pair % 2]);
        values[pair][j] = convert<X>(convert<Factor>(value));
      }
    }
    if (int remaining = int(w.k) - start - 64 * step; RaggedK && remaining < 64) {
#pragma unroll
      for (int i = 0; i < 32; ++i)
        if (int(i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2) >= remaining) values[i / 2][i % 2] = 0;
    }
  }

  // Adds a step's products. A sum may take a lane's two neighbouring columns in place of the two that mma names.
  __device__ static void multiply(Sum (&acc)[sums], const X (&values)[16][2], const X *x) {
#pragma unroll
    for (int pair = 0; pair < 16; pair += 2) {
      int column = 4 * pair + threadIdx.x % 4 * 2;
      if constexpr (OnTensorCores) {
        Vec<f64, 4> a = {values[pair][0], values[pair + 1][0], values[pair][1], values[pair + 1][1]};
#pragma unroll
        for (int token = 0; token < Tokens; token += 8) {
          Vec<X, 2> two = load_run<2>(x + token * 64 + index_of_x(threadIdx.x % 32 / 4, column));
          mma<f64>(acc + token / 2, a, f64(two.at[0]), f64(two.at[1]));
        }
      } else {
#pragma unroll
        for (int token = 0; token < Tokens; ++token) {
          Vec<X, 2> two = load_run<2>(x + index_of_x(token, column));
#pragma unroll
          for (int i = 0; i < 4; ++i)
            acc[2 * token + i % 2] = fma(two.at[i / 2], values[pair + i % 2][i / 2], acc[2 * token + i % 2]);
        }
      }
    }
  }

  __device__ static void store(const Job &job, TileScheduler::Tile tile, const Sum (&acc)[sums]) {
    auto store_one = [&](int token, int output, X sum) {
      job.store_one(tile.matrix, tile.row * Tokens + token, tile.column * 64 + threadIdx.x / 4 * 2 + output, sum);
    };
    if constexpr (OnTensorCores) {
#pragma unroll
      for (int i = 0; i < sums; ++i) store_one(i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, i / 2 % 2, acc[i]);
    } else {
      X own[(sums + 3) / 4] = {};  // the four lanes take turns at the results
#pragma unroll
      for (int i = 0; i < sums; ++i)
        own[i / 4] = select(threadIdx.x % 4 == i % 4, LaneReduction<4>::sum(acc[i]), own[i / 4]);
#pragma unroll
      for (int i = 0; i < sums; i += 4)
        if (int token = (i + threadIdx.x % 4) / 2; token < Tokens) store_one(token, threadIdx.x % 2, own[i / 4]);
    }
  }

  __device__ static void run(const Job &job) {
    auto tile = job.scheduler.locate(blockIdx.x);
    Sum acc[sums] = {};
    Totals<Sum, sums, same<Sum, X> ? PromotionInterval : 0, false> totals;
    auto take_stage = [&](Stage &stage, int start, u32 number) {
#pragma unroll 1
      for (int step = 0; step < Steps && start + 64 * step < int(job.w.k); ++step) {
        X values[16][2];
        decode(job.w, stage, start, step, values);
        multiply(acc, values, reinterpret_cast<const X *>(stage.x[step]));
      }
      if (totals.due(number + 1)) totals.promote(acc);
    };
    CopyPipeline<QuantizedFullPrecision, Job>(job, tile).run(reinterpret_cast<Stage *>(aligned_shared()), take_stage);
    totals.finish(acc);
    store(job, tile, acc);
  }
};

}  // namespace gk
