// A GEMM on mma.sync, for 16-bit types, TF32, 3xTF32 and float64, with the multistage mainloop of CUTLASS's sm_80
// kernels.
//
// WarpsM by 2 warps share a tile. All threads fill a cp.async pipeline, and load fragments from it, by ldmatrix for 16
// bits. The operands' leading dimensions must be aligned to 16 bytes, unless they are Gathered an element at a time.
//
// Exact float32 is Widened to float64 in the registers, and its sums are rounded at the end. An H100's float64 tensor
// cores have the float32 rate of its CUDA cores, and leave the issue slots, of which those run short.
//
// Limited by the tensor cores, which on Hopper this older instruction can fill only with float64.
#pragma once
#include "common/copy.cuh"
#include "common/mma.cuh"
#include "common/panel.cuh"
#include "common/promotion.cuh"
#include "common/tf32x3.cuh"
#include "matmul/epilogue.cuh"

namespace gk {

template <class Config> struct MatmulMma : Config {
  using Config::KMajorA, Config::KMajorB, Config::Gathered, Config::Tf32x3, Config::Widened;
  using Config::TileM, Config::TileN, Config::WarpsM, Config::Stages, Config::PromotionInterval;
  using Config::WholeVectors;  // no 16 bytes of an operand are partly in bounds, which makes a copy much cheaper
  using Job = MatmulJob<Config>;

  static constexpr int threads = 64 * WarpsM, warp_m = TileM / WarpsM, warp_n = TileN / 2;
  static constexpr int resident = Config::BlocksPerSM;
  using Params = pick<Config::Ragged, RaggedParams<Job>, TiledParams<Job>>;
  using T = typename Job::Element;
  using Sum = pick<Widened, f64, typename Job::Compute>;
  using A = SharedTile<T, TileM, KMajorA>;
  using B = SharedTile<T, TileN, KMajorB>;
  static constexpr int width = 16 / sizeof(T), mma_k = is_half<T> ? 16 : 8;

  // With float64 and 3xTF32 an SM has too few warps to hide each other's loads. So fragments are double-buffered, and
  // the mainloop has no branch, which lets the compiler put its other instructions between the products.
  static constexpr bool prefetches = same<Sum, f64> || Tf32x3;

  // Copies 16 bytes, of which `count` elements are in bounds. Without cp.async, a part goes an element at a time.
  __device__ static void copy_vector(u8 *to, const T *from, int count) {
    if (__CUDA_ARCH__ >= 800 || count == width) cp_async_16(to, from, count * sizeof(T));
    else store_run(reinterpret_cast<T *>(to), load<gathered, width>(from, 1, count));
  }

  // Copies a tile whose corner is at `from`, of which `rows` by `valid_k` are in bounds. The rest becomes zero.
  template <class Tile, bool Full>
  __device__ static void copy(u8 *smem, const T *from, i64 pitch, int rows, int valid_k) {
    constexpr int lines = threads / 8;
    int along = threadIdx.x % 8 * width, line = threadIdx.x / 8;
    if constexpr (!Tile::k_major && lines > Tile::tile_k)
      along += line / Tile::tile_k * Tile::tile_k, line %= Tile::tile_k;
    from += line * pitch + along;
#pragma unroll
    for (int i = 0; i < Tile::bytes / 128; i += lines) {
      int outer = Tile::k_major ? i : i % Tile::tile_k, inner = Tile::k_major ? 0 : i / Tile::tile_k * Tile::tile_k;
      int count =
          line + outer < (Tile::k_major ? rows : valid_k) ? (Tile::k_major ? valid_k : rows) - inner - along : 0;
      u8 *to = smem + swizzled(threadIdx.x * 16) + i * 128;
      if constexpr (WholeVectors && !Full) cp_async_16(to, from + outer * pitch + inner, count > 0 ? 16 : 0);
      else copy_vector(to, from + outer * pitch + inner, Full ? width : min(max(count, 0), width));
    }
  }

  // The same for any strides.
  template <class Tile>
  __device__ static void gather(u8 *smem, const Matrix<const T> &from, i64 m0, i64 k0, int rows, int valid_k) {
    constexpr int side = Tile::k_major ? Tile::tile_k : Tile::rows, lines = threads / side;
    int along = threadIdx.x % side, line = threadIdx.x / side;
    int row = Tile::k_major ? line : along, k = Tile::k_major ? along : line;
    const T *next = from.at(m0 + row, k0 + k);
#pragma unroll
    for (int i = 0; i < Tile::rows * Tile::tile_k / threads; ++i) {
      cp_async_element(reinterpret_cast<T *>(smem + Tile::offset(row, k)), next, row < rows && k < valid_k);
      (Tile::k_major ? row : k) += lines, next += lines * (Tile::k_major ? from.row : from.column);
    }
  }

  template <class Tile>
  __device__ static void load_tile(u8 *smem, const Matrix<const T> &all, i64 m0, i64 k, int rows, int valid_k) {
    const T *from = all.at(m0, k);
    i64 pitch = Tile::k_major ? all.row : all.column;
    if constexpr (Gathered) gather<Tile>(smem, all, m0, k, rows, valid_k);
    else if constexpr (prefetches) copy<Tile, false>(smem, from, pitch, rows, valid_k);
    else if (rows == Tile::rows && valid_k == Tile::tile_k) copy<Tile, true>(smem, from, pitch, rows, valid_k);
    else if (valid_k > 0) copy<Tile, false>(smem, from, pitch, rows, valid_k);
  }

  template <class JobParams>
  __device__ static void load_im2col(const JobParams &job, u8 *smem, const T *from, u32 m0, u32 k) {
    constexpr int lines = threads / 8;
    Im2col::Rows<TileM / lines, lines>(job.im2col, m0 + threadIdx.x / 8, job.m)
        .visit(job.im2col, k + threadIdx.x % 8 * width, job.k, [&](int row, i64 offset, bool inside) {
          cp_async_16(smem + swizzled(threadIdx.x * 16) + row * 128, from + offset, 16 * inside);
        });
  }

  template <class Tile> __device__ static auto fragment(const u8 *smem, int row, int k) {
    if constexpr (same<T, f64>) {
      // A sum may take k in any order. In this one, half a warp's loads have no bank conflict, whichever way a tile
      // lies.
      u32 lane = threadIdx.x % 32, t = lane % 4;
      Vec<f64, 4> f;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        u32 permuted = t / 2 * 8 + (t ^ (k / 4 + i / 2)) * 2 + t % 2;
        f.at[i] = *reinterpret_cast<const f64 *>(smem + row * 128 + Tile::offset(lane / 4 + i % 2 * 8, permuted));
      }
      return f;
    } else if constexpr (Widened) {
      // To ldmatrix, a float32 is two neighbouring elements, which gives the layout of float64's fragments.
      u32 lane = threadIdx.x % 32;
      auto words = Tile::k_major
                       ? ldmatrix(shared_address(smem) + row * 128 + Tile::offset(lane % 16, k + lane / 16 * 4))
                       : Tile::fragment(smem, row, k);
      Vec<f64, 4> f;
#pragma unroll
      for (int i = 0; i < 4; ++i) f.at[i] = __uint_as_float(words.at[i]);
      return f;
    } else if constexpr (Tf32x3) {
      return split_tf32(Tile::fragment(smem, row, k));
    } else {
      auto f = Tile::fragment(smem, row, k);
      if constexpr (same<T, f32>) {
#pragma unroll
        for (u32 &word : f.at) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
      }
      return f;
    }
  }

  // Adds a product of 16 by 16.
  template <class Fragment> __device__ static void multiply(Sum *acc, const Fragment &a, const Fragment &b) {
    if constexpr (Tf32x3) {
      f32 recent[8] = {};
      mma_tf32x3(recent, a, b);
#pragma unroll
      for (int i = 0; i < 8; ++i) acc[i] += recent[i];
    } else {
      mma<T>(acc, a, b);
    }
  }

  __device__ static void run(const Params &p) {
    auto tile = p.scheduler.locate(blockIdx.x);
    i64 m0 = i64(tile.row) * TileM, n0 = i64(tile.column) * TileN;
    auto a = p.job.matrices(tile.matrix).a, b = p.job.matrices(tile.matrix).b;
    int rows = min(p.job.m - m0, i64(TileM)), columns = min(p.job.n - n0, i64(TileN));
    auto stage_smem = [](int stage) { return dynamic_shared + stage * (A::bytes + B::bytes); };
    auto load_a = [&](int stage, i64 k) {
      int valid_k = min(p.k_of(tile.matrix) - k, i64(A::tile_k));
      if constexpr (Job::is_im2col) load_im2col(p.job, stage_smem(stage), a.data, m0, k);
      else load_tile<A>(stage_smem(stage), a, m0, k, rows, valid_k);
    };
    auto load_b = [&](int stage, i64 k) {
      int valid_k = min(p.k_of(tile.matrix) - k, i64(A::tile_k));
      load_tile<B>(stage_smem(stage) + A::bytes, b, n0, k, columns, valid_k), cp_async_commit();
    };
#pragma unroll 1
    for (int stage = 0; stage < Stages - 1; ++stage) load_a(stage, stage * A::tile_k), load_b(stage, stage * A::tile_k);

    constexpr int down = warp_m / 16, across = warp_n / 16, steps = A::tile_k / mma_k * across;
    int row = threadIdx.x / 64 * warp_m, column = threadIdx.x / 32 % 2 * warp_n, stage = 0;
    Sum acc[down][warp_n / 2] = {};
    Totals<Sum, warp_m * warp_n / 32, PromotionInterval, true> totals;

    // A step multiplies all of the warp's rows by 16 of its columns.
    decltype(fragment<A>(nullptr, 0, 0)) as[2][down], bs[2];
    auto load_fragments = [&](int step) {
      int d = step / across * mma_k;
#pragma unroll
      for (int i = 0; i < down && step % across == 0; ++i)
        as[step / across % 2][i] = fragment<A>(stage_smem(stage), row + 16 * i, d);
      bs[step % 2] = fragment<B>(stage_smem(stage) + A::bytes, column + step % across * 16, d);
    };
    auto await_stage = [] { cp_async_wait<Stages - 2>(), __syncthreads(); };
    auto advance = [&] { stage = stage == Stages - 1 ? 0 : stage + 1; };
    if (prefetches) await_stage(), load_fragments(0);
#pragma unroll 1
    for (i64 k = 0; k < p.k_of(tile.matrix); k += A::tile_k) {
      int spent = stage == 0 ? Stages - 1 : stage - 1;
      i64 ahead = k + (Stages - 1) * A::tile_k;
      if (!prefetches) await_stage();
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        if (prefetches && step == steps - 1) await_stage(), advance();
        load_fragments((step + prefetches) % steps);
#pragma unroll
        for (int i = 0; i < down; ++i) multiply(acc[i] + step % across * 8, as[step / across % 2][i], bs[step % 2]);
        if (step == (prefetches ? 0 : across - 1)) load_a(spent, ahead);
        if (step == across - 1) load_b(spent, ahead);
      }
      if (totals.due(k / A::tile_k + 1)) totals.promote(acc[0]);
      if (!prefetches) advance();
    }
    if (prefetches) cp_async_wait();  // for the zeros beyond k
    totals.finish(acc[0]);

    auto all = p.job.matrices(tile.matrix);
#pragma unroll
    for (int i = 0; i < down; ++i) {
      typename Job::Compute sums[warp_n / 2];
#pragma unroll
      for (int j = 0; j < warp_n / 2; ++j) sums[j] = acc[i][j];
      WarpEpilogue<Job>(p.job, all, m0 + row + 16 * i, n0 + column).template apply_and_store<warp_n>(sums);
    }
  }
};

}  // namespace gk
