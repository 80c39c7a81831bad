// The output layer's product on Hopper, whose epilogue leaves exp(logit - reference) where the logits would be. Those
// are the logits' gradient but for a factor for each row, so nothing passes over them again. See loss/references.cuh.
//
// The target's logit is left out. Of the others, each row of a tile also leaves its maximum and its sum of
// exponentials.
//
// Limited by the tensor cores.
#pragma once
#include "common/team.cuh"
#include "matmul/wgmma.cuh"

namespace gk {

template <class Config> struct LogitExponentials : MatmulTiles<Config, LogitExponentials<Config>> {
  using Base = MatmulTiles<Config, LogitExponentials>;
  using Base::MmaM, Base::TileN, Base::Gradient;  // without a gradient, the exponentials are not stored
  using typename Base::Acc, typename Base::Job, typename Base::Stager, typename Base::Tile;

  struct Params {
    OperandMaps a, b;
    TensorMap out, out_rest;
    typename Job::Params job;
    TileScheduler scheduler;
    Walk<Job::rank, 3> map_offsets;
    const Vec<u32, 2> *references;  // for each row, the reference and the target
    Vec<f32, 2> *summaries;         // by row, and then by tile
    const u32 *overflowed;
    i64 again;  // the launch ends at once unless a row has overflowed
  };

  __device__ static int row_of(const Tile &tile, int mma_m, int half) {
    return tile.m0 + 64 * mma_m + 8 * half + threadIdx.x % 32 / 4;
  }

  __device__ static const Vec<u32, 2> *reference_of(const Params &p, int row) {
    return p.references + min(row, int(p.job.m) - 1);
  }

  __device__ static void prefetch_epilogue(const Params &p, const Tile &tile) {
    Base::prefetch_epilogue(p, tile);
#pragma unroll
    for (int i = 0; i < 2 * MmaM; ++i)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(reference_of(p, row_of(tile, i / 2, i % 2))));
  }

  __device__ static void store_tile(const Params &p, const Tile &tile, Acc &acc, Stager &stager) {
    constexpr int chunk = Stager::columns;
    static_assert(TileN % chunk == 0);
    int first = tile.n0 + threadIdx.x % 4 * 2, columns = int(p.job.n) - first;
#pragma unroll
    for (int i = 0; i < MmaM; ++i) {
      Vec<u32, 2> of_row[] = {load_run<2>(reference_of(p, row_of(tile, i, 0))->at),
                              load_run<2>(reference_of(p, row_of(tile, i, 1))->at)};
      int targets[] = {int(of_row[0].at[1]) - first, int(of_row[1].at[1]) - first};
      if (__any_sync(~0u, u32(targets[0]) < TileN || u32(targets[1]) < TileN || int(p.job.n) - tile.n0 < TileN)) {
#pragma unroll
        for (int e = 0; e < TileN / 2; ++e) {
          int column = e / 4 * 8 + e % 2;
          if (column == targets[e / 2 % 2] || column >= columns) acc[i][e] = -infinity<f32>();
        }
      }
      f32 top[] = {-infinity<f32>(), -infinity<f32>()}, sum[] = {0, 0};
#pragma unroll
      for (int j = 0; j < TileN; j += chunk) {
        f32 *values = acc[i] + j / 2;
        Base::warp_epilogue(p, tile, i).template apply<chunk>(j, values);
#pragma unroll
        for (int e = 0; e < chunk / 2; ++e) {
          int half = e / 2 % 2;
          top[half] = fmaxf(top[half], values[e]);
          sum[half] += values[e] = exponential<bf16>(values[e] - __uint_as_float(of_row[half].at[0]), 1.0f);
        }
        if constexpr (Gradient) stager.template store_tma<chunk>(values, p.out, tile.m0 + 64 * i, tile.n0 + j, 0);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Vec<f32, 2> summary = {LaneReduction<4>::max(top[half]), LaneReduction<4>::sum(sum[half])};
        int row = row_of(tile, i, half), tiles = u32(p.job.n + TileN - 1) / TileN;
        if (threadIdx.x % 4 == 0 && row < p.job.m && tile.n0 < p.job.n)
          store_aligned(p.summaries[i64(row) * tiles + u32(tile.n0) / TileN].at, summary);
      }
    }
  }

  __device__ static void run(const Params &p) {
    if (p.again) {
      await_previous_kernel();
      if (*p.overflowed == 0) return;
    }
    Base::run(p);
  }
};

}  // namespace gk
