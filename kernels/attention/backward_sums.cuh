// The float32 sums of dQ to which attention/backward_wgmma.cuh adds, and the kernel that rounds them. Hopper only.
//
// Limited by memory bandwidth.
#pragma once
#include "attention/backward_softmax.cuh"
#include "common/strip_store.cuh"

namespace gk {

// How the sums of dQ lie in memory: by tile of queries and warpgroup, in the order of the accumulators' registers.
template <int Width> struct QuerySums {
  static constexpr int tile_m = Width == 64 ? 128 : 64, tile_n = Width == 256 ? 64 : 128;
  static constexpr int columns = Width == 256 ? 128 : 64, floats = 64 * columns;

  __device__ static int first_row(int warpgroup) { return Width == 64 ? 64 * warpgroup : 0; }
  __device__ static int first_column(int warpgroup) { return Width == 64 ? 0 : columns * warpgroup; }

  // Where a thread's four accumulators from i on are, in its warpgroup's part.
  __device__ static int offset(int i) { return i * 128 + threadIdx.x % 128 * 4; }
};

__device__ inline void add_relaxed(f32 *to, const Vec<f32, 4> &four) {
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(four.at[0]), "f"(four.at[1]),
               "f"(four.at[2]), "f"(four.at[3])
               : "memory");
}

// A counter through which blocks learn that others' bulk reductions have been written.
__device__ inline bool has_reached(const u32 *counter, u32 count) {
  u32 seen;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  return seen == count;
}
__device__ inline void await_turn(const u32 *counter, u32 count) {
  while (!has_reached(counter, count)) continue;
  asm volatile("fence.proxy.async.global;" ::: "memory");
}
__device__ inline void count_reductions(u32 *counter) {
  bulk_wait();
  asm volatile("fence.proxy.async.global; red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// Stores a warp's accumulator fragment, times a factor, through 16 lines of shared memory and 16 bytes at a time.
template <class T, int Count>
__device__ inline void store_through(u8 *lines, const f32 (&acc)[Count], f32 factor, T *to, i64 pitch, int rows,
                                     int columns) {
  int lane = threadIdx.x % 32, row = lane / 8, column = lane % 8 * 8;
  to += row * pitch + column;
#pragma unroll
  for (int j = 0; j < 2 * Count; j += 64) {
#pragma unroll
    for (int n = j; n < min(j + 64, 2 * Count); n += 16) {
      f32 scaled[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) scaled[i] = acc[n / 2 + i] * factor;
      AccumulatorStore<T, 1>::stmatrix_x4(
          shared_address(lines) + swizzled(lane % 16 * 128 + (n - j) * 2 + lane / 16 * 16), scaled);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 16; i += 4)
      if (row + i < rows && j + column < columns)
        store_aligned(to + i * pitch + j,
                      load_run<8>(reinterpret_cast<const T *>(lines + swizzled((row + i) * 128 + column * 2))));
    __syncwarp();
  }
}

// Scales the sums of dQ and rounds them. A block takes a tile.
//
// If `early`, a block waits only for its own head's work tiles, so most run on the SMs that the last wave of those
// leaves idle. Otherwise the blocks go backwards, since the last sums are still in L2.
template <class Config> struct AttentionBackwardFinish {
  using Job = BackwardJob<Config>;
  using Sums = QuerySums<Config::Width>;
  static constexpr int threads = 256;
  static constexpr bool waits_itself = true;

  struct Params {
    Job job;
    DenseTiles list;
    const f32 *sums;
    const u32 *done;
    i64 early;
  };

  // The products' kernel has ended its own wait before any block starts, so all that came before it can be read. The
  // last block waits for its end too, on which the next kernel relies.
  __device__ static void await_head(const Params &p, u32 outer) {
    if constexpr (!Job::ragged) {
      Extent e = p.job.extent_of(p.list.heads.quotient(outer));
      u32 tiles = (max(e.end_key() - e.first_key(), 0) + Sums::tile_n - 1) / Sums::tile_n;
      if (threadIdx.x == 0) {
        while (!has_reached(p.done + outer / u32(p.job.heads_per_split), 2 * tiles)) __nanosleep(500);
      }
      __syncthreads();
    }
    if (blockIdx.x == gridDim.x - 1) await_previous_kernel();
    else release_next_kernel();
  }

  __device__ static void run(const Params &p) {
    __shared__ __align__(16) u8 lines[threads / 32][16 * 128];
    const Job &job = p.job;
    u32 index = p.early ? blockIdx.x : gridDim.x - 1 - blockIdx.x, outer = p.list.tiles.quotient(index);
    u32 warp = threadIdx.x / 32;
    if (p.early) await_head(p, outer);
    else await_previous_kernel();
    f32 dq[Sums::columns / 2];
#pragma unroll
    for (int i = 0; i < Sums::columns / 2; i += 4) {
      auto four = load_aligned<4>(p.sums + (2 * u64(index) + warp / 4) * Sums::floats + Sums::offset(i));
#pragma unroll
      for (int j = 0; j < 4; ++j) dq[i + j] = four.at[j];
    }
    int query = p.list.tiles.remainder(index) * Sums::tile_m + Sums::first_row(warp / 4) + warp % 4 * 16;
    int column = Sums::first_column(warp / 4);
    store_through(lines[warp], dq, job.scale,
                  job.dq.at(p.list.heads.quotient(outer), p.list.heads.remainder(outer), query) + column, job.dq.row,
                  int(job.queries) - query, int(job.head_dim) - column);
  }
};

}  // namespace gk
