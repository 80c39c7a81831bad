// The pipeline of the quantised products that have no TMA. All threads load stages of one slab and of some rows of x.
//
// From sm_80 on they use cp.async. Before, the next stage waits in registers while the last is multiplied.
#pragma once
#include "common/copy.cuh"
#include "quantized/stage.cuh"

namespace gk {

// A Design has `threads`, Tokens, Stages, a Stage, and place_of_x(stage, row, column). The grid's y splits k.
template <class Design, class Job> struct CopyPipeline {
  using Stage = typename Design::Stage;
  using X = typename Job::X;
  static constexpr int threads = Design::threads, vector = 16 / sizeof(X), across = Stage::columns / vector;
  static constexpr int passes(int bytes) { return (bytes / 16 + threads - 1) / threads; }
  static constexpr int of_codes = passes(sizeof(Stage::codes)), of_records = passes(sizeof(Stage::records)),
                       of_x = passes(Design::Tokens * across * 16);

  const Job &job;
  const u8 *slab;
  const X *x;
  int tokens, begin, end;

  __device__ CopyPipeline(const Job &job, TileScheduler::Tile tile)
      : job(job),
        slab(job.w.slab(job.offset(tile.matrix, Job::of_weight), tile.column)),
        x(job.x.at(tile.row * Design::Tokens, 0) + job.offset(tile.matrix, Job::of_x)),
        tokens(min(int(job.m - tile.row * Design::Tokens), int(Design::Tokens))),
        begin(first_column(blockIdx.y)),
        end(first_column(blockIdx.y + 1)) {}

  __device__ int first_column(u32 split) const {
    return u32(job.w.k + Stage::columns - 1) / Stage::columns * split / gridDim.y * Stage::columns;
  }

  // Calls copy(number, to, from, valid bytes) for this thread's vectors of the stage that starts at a column.
  template <class Copy> __device__ void for_each_vector(Stage &stage, int column, Copy copy) const {
    if (column >= end) return;
    typename Stage::Extent extent(job.w, column);
#pragma unroll
    for (int i = 0; i < of_codes; ++i)
      if (u32 at = (i * threads + threadIdx.x) * 16; at < extent.code_bytes)
        copy(i, stage.codes[0] + at, slab + extent.codes + at, 16);
#pragma unroll
    for (int i = 0; i < of_records; ++i)
      if (u32 at = (i * threads + threadIdx.x) * 16; at < extent.record_bytes)
        copy(of_codes + i, stage.records[0] + at, slab + extent.records + at, 16);
    int along = threadIdx.x % across * vector, valid = min(max(int(job.w.k) - column - along, 0), vector) * sizeof(X);
#pragma unroll
    for (int i = 0; i < of_x; ++i)
      if (int row = (i * threads + threadIdx.x) / across; row < tokens)
        copy(of_codes + of_records + i, Design::place_of_x(stage, row, along), x + row * job.x.row + column + along,
             valid);
  }

  // Calls multiply(stage, its first column, how many came before it) for each of the block's stages.
  template <class Multiply> __device__ void run(Stage *stages, Multiply multiply) const {
#if __CUDA_ARCH__ >= 800
    constexpr int count = Design::Stages;
    auto load = [&](Stage &stage, int column) {
      for_each_vector(stage, column, [](int, u8 *to, const void *from, u32 valid) { cp_async_16(to, from, valid); });
      cp_async_commit();
    };
#pragma unroll 1
    for (int i = 0; i < count - 1; ++i) load(stages[i], begin + i * Stage::columns);
#pragma unroll 1
    for (int column = begin, i = 0; column < end; column += Stage::columns, i = i == count - 1 ? 0 : i + 1) {
      cp_async_wait<count - 2>(), __syncthreads();
      load(stages[i == 0 ? count - 1 : i - 1], column + (count - 1) * Stage::columns);
      multiply(stages[i], column, u32(column - begin) / Stage::columns);
    }
#else
    Vec<u32, 4> held[of_codes + of_records + of_x] = {};
    auto load = [&](int i, u8 *, const void *from, u32 valid) {  // x's rows are padded to whole vectors
      held[i] = {};
      if (valid) held[i] = load_aligned<4>(static_cast<const u32 *>(from));
    };
    for_each_vector(stages[0], begin, load);
#pragma unroll 1
    for (int column = begin, i = 0; column < end; column += Stage::columns, i ^= 1) {
      for_each_vector(stages[i], column,
                      [&](int j, u8 *to, const void *, u32) { store_run(reinterpret_cast<u32 *>(to), held[j]); });
      __syncthreads();
      for_each_vector(stages[i ^ 1], column + Stage::columns, load);
      multiply(stages[i], column, u32(column - begin) / Stage::columns);
    }
#endif
  }
};

}  // namespace gk
