// A SIMT GEMM on the CUDA cores, in full float32 or float64: a thread keeps ThreadM by ThreadN accumulators, so that a
// number from shared memory serves many FMAs.
//
// A warp is 4 by 8 threads. Operands arrive TileK at a time through a cp.async pipeline, and lie MN-major in shared
// memory, so that a thread reads 16 bytes at a time.
//
// Limited by instruction issue.
#pragma once
#include "common/copy.cuh"
#include "common/kernel.cuh"
#include "common/promotion.cuh"
#include "matmul/job.cuh"

namespace gk {

// Loads Rows rows of an operand into shared memory. Vectorized says that it is MN-major and aligned to 16 bytes.
template <class From, class T, int Rows, int TileK, int Threads, bool Vectorized> struct CpAsyncLoader {
  static constexpr int width = 16 / sizeof(T),
                       pitch = Rows + width;  // the padding spreads a transposing write over the banks
  static constexpr int vec = Vectorized ? width : 1, k_per_pass = Vectorized ? Threads * vec / Rows : 8,
                       rows_per_pass = Threads * vec / k_per_pass;
  static_assert(TileK % k_per_pass == 0 && Rows % rows_per_pass == 0);

  const From *next;
  i64 row_step, k_step;
  int row, k, rows;  // this thread's first element, and the tile's rows that are in bounds

  __device__ CpAsyncLoader(const Matrix<const From> &from, i64 m0, i64 end) : row_step(from.row), k_step(from.column) {
    row = Vectorized ? threadIdx.x * vec % Rows : threadIdx.x / k_per_pass,
    k = Vectorized ? threadIdx.x * vec / Rows : threadIdx.x % k_per_pass;
    next = from.at(m0 + row, k), rows = min(end - m0, i64(Rows));
  }

  template <bool Full> __device__ void copy(T *smem, int valid_k) const {
#pragma unroll
    for (int d = 0; d < TileK; d += k_per_pass) {
      const From *from = next + d * k_step;
#pragma unroll
      for (int i = 0; i < Rows; i += rows_per_pass, from += rows_per_pass * row_step) {
        int count = Full ? vec : k + d < valid_k ? min(max(rows - row - i, 0), vec) : 0;
        T *to = smem + (k + d) * pitch + row + i;
        if constexpr (Vectorized) cp_async_16(to, from, count * sizeof(T));
        else cp_async_element(to, from, count);
      }
    }
  }

  // `k_left` is what remains of k. Whatever lies outside the operand becomes zero.
  __device__ void load_stage(T *smem, i64 k_left) {
    if (rows == Rows && k_left >= TileK) copy<true>(smem, TileK);
    else if (k_left > 0) copy<false>(smem, min(k_left, i64(TileK)));
    next += TileK * k_step;
  }
};

// The same for an Im2col.
template <class Job, int Rows, int TileK, int Threads> struct Im2colLoader {
  using T = typename Job::Compute;
  static constexpr int width = 16 / sizeof(T), pitch = Rows + width, k_per_pass = 8,
                       rows_per_pass = Threads / k_per_pass;

  const typename Job::Params &job;
  const typename Job::Element *data;
  Im2col::Rows<Rows / rows_per_pass, rows_per_pass> rows;

  __device__ void load_stage(T *smem, i64 k_left) const {
#pragma unroll
    for (int d = threadIdx.x % k_per_pass, i = 0; i < TileK; d += k_per_pass, i += k_per_pass)
      rows.visit(job.im2col, job.k - k_left + d, job.k, [&](int row, i64 offset, bool inside) {
        cp_async_element(smem + d * pitch + threadIdx.x / k_per_pass + row, data + offset, inside);
      });
  }
};

template <class Config> struct MatmulRegisterTiled : Config {
  using Config::TileM, Config::TileN, Config::TileK, Config::ThreadM, Config::ThreadN, Config::Stages;
  using Config::VectorizedA, Config::VectorizedB, Config::BlocksPerSM, Config::PromotionInterval;
  using Job = MatmulJob<Config>;

  static constexpr int threads = TileM / ThreadM * (TileN / ThreadN), resident = BlocksPerSM;
  using Params = pick<Config::Ragged, RaggedParams<Job>, TiledParams<Job>>;
  using T = typename Job::Compute;
  using LoaderA = CpAsyncLoader<typename Job::Element, T, TileM, TileK, threads, VectorizedA>;
  using LoaderB = CpAsyncLoader<typename Job::Element, T, TileN, TileK, threads, VectorizedB>;
  static constexpr int width = LoaderA::width, a_size = TileK * LoaderA::pitch;
  static constexpr int stage_size = a_size + TileK * LoaderB::pitch;

  // A thread's rows and columns come in vectors, with those of its Lanes neighbours between them.
  template <int Lanes, int Count> __device__ static void read(Vec<T, width> (&vectors)[Count], const T *from) {
#pragma unroll
    for (int i = 0; i < Count; ++i) vectors[i] = load_run<width>(from + i * Lanes * width);
  }

  __device__ static void run(const Params &p) {
    auto tile = p.scheduler.locate(blockIdx.x);
    i64 m0 = i64(tile.row) * TileM, n0 = i64(tile.column) * TileN;
    auto a = [&](Matrix<const typename Job::Element> from) {
      if constexpr (!Job::is_im2col) return LoaderA(from, m0, p.job.m);
      else
        return Im2colLoader<Job, TileM, TileK, threads>{
            p.job, from.data, {p.job.im2col, u32(m0 + threadIdx.x / 8), u32(p.job.m)}};
    }(p.job.matrices(tile.matrix).a);
    LoaderB b(p.job.matrices(tile.matrix).b, n0, p.job.n);
    T *stages = reinterpret_cast<T *>(dynamic_shared);
    auto load_stage = [&](int stage, i64 k_left) {
      a.load_stage(stages + stage * stage_size, k_left), b.load_stage(stages + stage * stage_size + a_size, k_left);
      cp_async_commit();
    };
#pragma unroll 1
    for (int stage = 0; stage < Stages - 1; ++stage) load_stage(stage, p.k_of(tile.matrix) - stage * TileK);

    constexpr int warps_across = TileN / (8 * ThreadN);
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    int row = warp / warps_across * 4 * ThreadM + lane / 8 * width;
    int column = warp % warps_across * 8 * ThreadN + lane % 8 * width;
    Vec<T, width> acc[ThreadM][ThreadN / width] = {}, as[2][ThreadM / width], bs[2][ThreadN / width];
    auto load_fragments = [&](int stage, int d) {
      read<4>(as[d % 2], stages + stage * stage_size + d * LoaderA::pitch + row);
      read<8>(bs[d % 2], stages + stage * stage_size + a_size + d * LoaderB::pitch + column);
    };
    cp_async_wait<Stages - 2>(), __syncthreads();
    load_fragments(0, 0);

    Totals<T, ThreadM * ThreadN, PromotionInterval, (ThreadM * ThreadN > 16)> totals;
    int stage = 0;
    i64 k_left = p.k_of(tile.matrix);
    // Were the accumulators used after the loop, ptxas would put most operands of an FMA in one register bank.
#pragma unroll 1
    do {
#pragma unroll 1
      for (i64 stop = PromotionInterval ? max(k_left - PromotionInterval * TileK, i64(0)) : 0; k_left > stop;
           k_left -= TileK) {
        load_stage(stage == 0 ? Stages - 1 : stage - 1, k_left - (Stages - 1) * TileK);
#pragma unroll
        for (int d = 0; d < TileK; ++d) {
          // Fragments are double-buffered: the next are loaded before these are used, also across the barrier.
          if (d == TileK - 1) cp_async_wait<Stages - 2>(), __syncthreads(), stage = stage == Stages - 1 ? 0 : stage + 1;
          load_fragments(stage, (d + 1) % TileK);
#pragma unroll
          for (int n = 0; n < ThreadM * ThreadN; ++n) {
            // In serpentine order along the shorter side, so that each FMA reuses an operand of the last.
            constexpr int side = ThreadN <= ThreadM ? ThreadN : ThreadM;
            int outer = n / side, inner = outer % 2 ? side - 1 - n % side : n % side;
            int i = side == ThreadN ? outer : inner, j = side == ThreadN ? inner : outer;
            T &sum = acc[i][j / width].at[j % width];
            sum = fma(as[d % 2][i / width].at[i % width], bs[d % 2][j / width].at[j % width], sum);
          }
        }
      }
      totals.promote(acc[0][0].at);
    } while (PromotionInterval && k_left > 0);
    totals.read(acc[0][0].at);

    auto all = p.job.matrices(tile.matrix);
#pragma unroll
    for (int i = 0; i < ThreadM; ++i) {
      typename Job::Row to(p.job, all, m0 + row + i / width * 4 * width + i % width, n0 + column);
#pragma unroll
      for (int j = 0; j < ThreadN / width; ++j) {
        // A vector store needs aligned registers. Adding zero moves the values there, which leaves ptxas free to keep
        // the accumulators out of their operands' register banks.
#pragma unroll
        for (T &sum : acc[i][j].at) sum = rounded_sum(sum, T(0));
        acc[i][j] = to.apply(j * 8 * width, acc[i][j]);
      }
#pragma unroll
      for (int j = 0; j < ThreadN / width; ++j) to.store_vector(j * 8 * width, acc[i][j]);
    }
  }
};

}  // namespace gk
