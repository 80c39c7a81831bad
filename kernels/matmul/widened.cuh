// A float32 GEMM on the float64 tensor cores. On an H100 they have the rate of the float32 CUDA cores, and leave the
// issue slots, of which those run short, for gathering a convolution's patches.
//
// Tiles are loaded as in matmul/mma.cuh, and stay float32 up to the registers. Each product is exact, and the sum is
// rounded to float32 at the end. Both operands are K-major.
//
// Limited by the tensor cores.
#pragma once
#include "matmul/mma.cuh"

namespace gk {

template <class Config> struct MatmulWidened : MatmulMma<Config> {
  using Base = MatmulMma<Config>;
  using Base::TileM, Base::TileN, Base::Stages, Base::warp_m, Base::warp_n;
  using typename Base::A, typename Base::B, typename Base::Job, typename Base::Params;

  static constexpr int resident = Config::BlocksPerSM, down = warp_m / 16, across = warp_n / 16;

  // To ldmatrix, a float32 is two neighbouring elements, which gives the layout of float64's fragments.
  __device__ static Vec<f64, 4> fragment(const u8 *tile, u32 row, u32 k) {
    u32 lane = threadIdx.x % 32;
    auto words = ldmatrix(shared_address(tile) + row * 128 + A::offset(lane % 16, k + lane / 16 * 4));
    Vec<f64, 4> f;
#pragma unroll
    for (int i = 0; i < 4; ++i) f.at[i] = __uint_as_float(words.at[i]);
    return f;
  }

  __device__ static void run(const Params &p) {
    auto tile = p.scheduler.locate(blockIdx.x);
    u32 m0 = tile.row * TileM, n0 = tile.column * TileN;
    auto all = p.job.matrices(tile.matrix);
    auto stage_smem = [](u32 k_tile) { return dynamic_shared + k_tile % Stages * (A::bytes + B::bytes); };
    auto load_stage = [&](u32 k_tile) {
      int k = k_tile * A::tile_k;
      Base::load_im2col(p.job, stage_smem(k_tile), all.a.data, m0, k);
      Base::template copy<B, false>(stage_smem(k_tile) + A::bytes, all.b.at(n0, k), all.b.row, int(p.job.n) - n0,
                                    int(p.job.k) - k);
      cp_async_commit();
    };
#pragma unroll 1
    for (u32 k_tile = 0; k_tile < Stages - 1; ++k_tile) load_stage(k_tile);

    u32 row = threadIdx.x / 64 * warp_m, column = threadIdx.x / 32 % 2 * warp_n;
    f64 acc[down][warp_n / 2] = {};
#pragma unroll 1
    for (u32 k_tile = 0; k_tile * A::tile_k < u32(p.job.k); ++k_tile) {
      cp_async_wait<Stages - 2>(), __syncthreads();
      const u8 *a = stage_smem(k_tile), *b = a + A::bytes;
#pragma unroll
      for (int k = 0; k < A::tile_k; k += 8) {
        Vec<f64, 4> as[down];
#pragma unroll
        for (int i = 0; i < down; ++i) as[i] = fragment(a, row + 16 * i, k);
#pragma unroll
        for (int j = 0; j < across; ++j) {
          auto bs = fragment(b, column + 16 * j, k);
#pragma unroll
          for (int i = 0; i < down; ++i) mma<f64>(acc[i] + 8 * j, as[i], bs);
        }
        if (k == 0) load_stage(k_tile + Stages - 1);
      }
    }
    cp_async_wait();  // for the zeros beyond k

#pragma unroll
    for (int i = 0; i < down; ++i) {
      f32 sums[warp_n / 2];
#pragma unroll
      for (int j = 0; j < warp_n / 2; ++j) sums[j] = acc[i][j];
      WarpEpilogue<Job>(p.job, all, m0 + row + 16 * i, n0 + column).template apply_and_store<warp_n>(sums);
    }
  }
};

}  // namespace gk
