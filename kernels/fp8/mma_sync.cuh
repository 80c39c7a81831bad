// An FP8 GEMM on mma.sync, for every GPU. From sm_89 on the tensor cores take the codes. Before that, fragments are
// widened to f16 in registers, which is exact. Each k-tile's sums are scaled and added to float32 totals.
//
// All threads fill a cp.async pipeline. The four warps are WarpsM along A, and each has Strips strips by Columns of B.
//
// Limited by the tensor cores, or by the widening; with few tokens, by memory latency, since k is not split.
#pragma once
#include "common/copy.cuh"
#include "common/mma.cuh"
#include "fp8/epilogue.cuh"

namespace gk {

#define GK_FP8_MMA(types, b0, b1)                                            \
  asm("mma.sync.aligned.m16n8k32.row.col.f32." types                         \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])               \
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))

// 16 by 8 by 32. Widened, both operands have their columns in the same other order.
template <class A, class B> __device__ inline void fp8_mma(f32 *acc, const Vec<u32, 4> &a, u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204
  GK_BY_FP8_TYPES(GK_FP8_MMA, b0, b1);
#else
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Vec<u32, 4> wide_a;
#pragma unroll
    for (int i = 0; i < 4; ++i) wide_a.at[i] = widen_fp8_pair<f16, A>(a.at[2 * half + i % 2] >> i / 2 * 16);
    u32 wide_b[] = {widen_fp8_pair<f16, B>(half ? b1 : b0), widen_fp8_pair<f16, B>((half ? b1 : b0) >> 16)};
#if __CUDA_ARCH__ >= 800
    mma<f16>(acc, wide_a, wide_b[0], wide_b[1]);
#else
#pragma unroll
    for (int i = 0; i < 2; ++i)
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
          : "r"(wide_a.at[2 * i]), "r"(wide_a.at[2 * i + 1]), "r"(wide_b[i]));
#endif
  }
#endif
}

template <class Config> struct ScaledMma : Config {
  using Config::ScalingA, Config::ScalingB, Config::Packed;
  using Config::WarpsM, Config::Strips, Config::Columns, Config::Stages;
  using typename Config::A, typename Config::B;

  static constexpr int threads = 128, tile_m = 16 * Strips * WarpsM, tile_n = Columns * (4 / WarpsM);
  static constexpr int stage_bytes = (tile_m + tile_n) * 128;
  using Operands = ScaledOperands<Config>;
  using Sums = f32[Strips][Columns / 2];

  struct Params {
    Matrix<const u8> a, b;  // with rows that are aligned to 16 bytes
    ScaledJob<Config> job;
  };

  // Copies a k-tile of Rows, of which `rows` by `columns` are in bounds. The rest becomes zero.
  template <int Rows> __device__ static void copy_rows(u8 *tile, const u8 *from, i64 pitch, int rows, int columns) {
    int along = threadIdx.x % 8 * 16, line = threadIdx.x / 8, bytes = min(max(columns - along, 0), 16);
    from += line * pitch + along;
#pragma unroll
    for (int i = 0; i < Rows; i += 16, from += 16 * pitch) {
      u8 *to = tile + swizzled(threadIdx.x * 16) + i * 128;
      int valid = line + i < rows ? bytes : 0;
      if (__CUDA_ARCH__ < 800 && valid % 16) store_run(to, load<gathered, 16>(from, 1, valid));
      else cp_async_16(to, from, valid);
    }
  }

  __device__ static void load_stage(const Params &p, int m0, int n0, int k_tile) {
    const Operands &operands = p.job.operands;
    u8 *stage = dynamic_shared + k_tile % Stages * stage_bytes;
    int k = k_tile * Operands::tile_k, columns = int(operands.k) - k;
    if (columns > 0) {
      if constexpr (Packed) {
#pragma unroll
        for (int i = 0; i < tile_m / 64; ++i) {
          const u8 *codes = operands.slab(m0 / 64 + i) + i64(k_tile) * Operands::slab_bytes;
          u32 bytes = m0 + 64 * i < operands.m ? operands.bytes_in(k_tile) : 0;
#pragma unroll
          for (int j = 0; j < Operands::slab_bytes; j += 16 * threads)
            cp_async_16(stage + i * Operands::slab_bytes + j + threadIdx.x * 16, codes + j + threadIdx.x * 16,
                        j < bytes ? 16 : 0);
        }
      } else {
        copy_rows<tile_m>(stage, p.a.at(m0, k), p.a.row, int(operands.m) - m0, columns);
      }
      copy_rows<tile_n>(stage + tile_m * 128, p.b.at(n0, k), p.b.row, int(operands.n) - n0, columns);
    }
    cp_async_commit();
  }

  // A lane's scales of a k-tile: those that vary along k, or with AtEnd the others.
  template <bool AtEnd> struct LaneScales {
    f32 rows[Strips][2], columns[Columns / 8][2];

    __device__ LaneScales(const Operands &operands, int m0, u32 strip, int column, int k_tile) {
#pragma unroll
      for (int i = 0; i < 2 * Strips; ++i) {
        int row = m0 + Operands::first_row(strip + i / 2) + i % 2 * Operands::second_row;
        rows[i / 2][i % 2] = (ScalingA == at_end) == AtEnd ? *operands.a_scale(row, k_tile) : 1;
      }
#pragma unroll
      for (int j = 0; j < Columns / 4; ++j) {
        int row = column + j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2;
        columns[j / 2][j % 2] = (ScalingB == at_end) == AtEnd ? *operands.b_scale(row, k_tile) : 1;
      }
    }

    __device__ void apply(Sums &totals, const Sums &sums) const {
#pragma unroll
      for (int n = 0; n < Strips * Columns / 2; ++n) {
        int i = n / (Columns / 2), j = n % (Columns / 2);
        f32 row = rows[i][j / 2 % 2], column = columns[j / 4][j % 2];
        totals[i][j] = AtEnd ? product(sums[i][j] * row, column) : fma(sums[i][j], row * column, totals[i][j]);
      }
    }
  };

  __device__ static void run(const Params &p) {
    const Operands &operands = p.job.operands;
    auto tile = p.job.scheduler.locate(blockIdx.x);
    int m0 = tile.row * tile_m, n0 = tile.column * tile_n;
#pragma unroll 1
    for (int k_tile = 0; k_tile < Stages - 1; ++k_tile) load_stage(p, m0, n0, k_tile);

    u32 strip = threadIdx.x / 32 % WarpsM * Strips, column = threadIdx.x / 32 / WarpsM * Columns;
    Sums totals = {};
#pragma unroll 1
    for (int k_tile = 0; k_tile < operands.k_tiles(); ++k_tile) {
      cp_async_wait<Stages - 2>(), __syncthreads();
      load_stage(p, m0, n0, k_tile + Stages - 1);
      LaneScales<false> scales(operands, m0, strip, n0 + column, k_tile);
      const u8 *stage = dynamic_shared + k_tile % Stages * stage_bytes;
      Sums sums = {};
#pragma unroll 1
      for (int step = 0; step < 4; ++step) {
        Vec<u32, 4> a[Strips];
#pragma unroll
        for (int i = 0; i < Strips; ++i)
          a[i] = Operands::read_fragment(stage, strip + i, step), operands.arrange_fragment(a[i], k_tile, step);
#pragma unroll
        for (int j = 0; j < Columns; j += 16) {
          auto b = SharedTile<u16, tile_n, true>::fragment(stage + tile_m * 128, column + j, step * 16);
#pragma unroll
          for (int i = 0; i < Strips; ++i) {
            fp8_mma<A, B>(sums[i] + j / 2, a[i], b.at[0], b.at[2]);
            fp8_mma<A, B>(sums[i] + j / 2 + 4, a[i], b.at[1], b.at[3]);
          }
        }
      }
      scales.apply(totals, sums);
    }
    if (operands.k > 0) LaneScales<true>(operands, m0, strip, n0 + column, 0).apply(totals, totals);

#pragma unroll
    for (int i = 0; i < Strips; ++i) {
      StripEpilogue<Config> epilogue(p.job, m0, strip + i, n0 + column);
      epilogue.template finish<Columns>(totals[i]), epilogue.template store<Columns>(totals[i]);
    }
  }
};

}  // namespace gk
