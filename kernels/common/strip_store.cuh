// Takes a Strip of a 16-bit result to memory through shared memory, where its rows become consecutive. Hopper only.
#pragma once
#include "common/strip.cuh"
#include "common/tma.cuh"

namespace gk {

// Each warp has two buffers of 16 rows by Chunk columns, so it waits for no other, and seldom for its own last store.
template <class T, int Chunk> struct StripStore {
  static constexpr int line = Chunk * sizeof(T), bytes = 16 * line;
  u8 *buffers;
  u32 turn = 0;

  __device__ explicit StripStore(u8 *all) : buffers(all + threadIdx.x / 32 * 2 * bytes) {}

  __device__ u8 *write(const f32 *sums) {
    u8 *buffer = buffers + (turn ^= bytes);
    u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < Chunk; j += 16) {
      const f32 *s = sums + j / 2;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       shared_address(buffer) + swizzled<line>(lane % 16 * line + (j + lane / 16 * 8) * sizeof(T))),
                   "r"(narrow_pair<T>(s[0], s[1])), "r"(narrow_pair<T>(s[2], s[3])), "r"(narrow_pair<T>(s[4], s[5])),
                   "r"(narrow_pair<T>(s[6], s[7]))
                   : "memory");
    }
    return buffer;
  }

  // By the copy engine, which goes on while the warp starts its next tile. Call drain before the block ends.
  __device__ void send(const f32 *sums, const TensorMap &map, int top, int left, int z) {
    await_stores<1>(), __syncwarp();
    u8 *buffer = write(sums);
    publish_shared(), __syncwarp();
    if (elected()) map.store(buffer, left, top, z), commit_stores();
  }

  __device__ void drain() { await_stores(); }

  // By the warp, 32 neighbours at a time: for rows that the copy engine cannot reach. `rows` by `columns` are inside.
  __device__ void scatter(const f32 *sums, T *to, i64 pitch, int rows, int columns) {
    const u8 *buffer = write(sums);
    __syncwarp();
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < Chunk; j += 32) {
      T values[16];
#pragma unroll
      for (int i = 0; i < 16; ++i)
        values[i] = *reinterpret_cast<const T *>(buffer + swizzled<line>(i * line + (j + lane) * sizeof(T)));
      int live = j + lane < columns ? rows : 0;
      T *next = to + lane + j;
#pragma unroll
      for (int i = 0; i < 16; ++i, next += pitch) {
        asm volatile("" : "+l"(next));  // or the compiler keeps every row's offset, and spills
        store_if(i < live, next, values[i]);
      }
    }
  }
};

}  // namespace gk
