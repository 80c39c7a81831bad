// The epilogue's store of a warp's accumulator fragment (16 rows) as a 16-bit type: by stmatrix to shared memory, and
// from there by TMA or by coalesced stores. Hopper only.
#pragma once
#include "common/tma.cuh"

namespace gk {

// Stores four matrices of 8 by 8. Each lane gives the address of eight elements.
__device__ inline void stmatrix(u32 to, const Vec<u32, 4> &pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(pairs.at[0]),
               "r"(pairs.at[1]), "r"(pairs.at[2]), "r"(pairs.at[3])
               : "memory");
}

// Each warp has Stages buffers of 16 rows by 64 columns, so it waits for no other warp, and with two seldom for its own
// last store. A fragment leaves in chunks of 64 columns, and a last one of any multiple of 8, which is not swizzled.
//
// If Transposed, it is the columns that become contiguous, in lines of 32 bytes, and the map is of the transpose.
template <class T, int Stages, bool Transposed = false> struct AccumulatorStore {
  static constexpr int columns = 64, bytes = 16 * columns * sizeof(T);
  u8 *buffers;
  u32 stage_offset = 0;

  __device__ explicit AccumulatorStore(u8 *all) : buffers(all + threadIdx.x / 32 * Stages * bytes) {}

  template <int Chunk> __device__ static u32 offset(u32 row, u32 column) {
    u32 plain = (row * Chunk + column) * sizeof(T);
    return Chunk == columns ? swizzled(plain) : plain;
  }

  // Sixteen columns, and below eight. Each lane gives the address of eight elements; for x2, the first 16 lanes do.
  __device__ static void stmatrix_x4(u32 to, const f32 *acc) {
    u32 pairs[] = {narrow_pair<T>(acc[0], acc[1]), narrow_pair<T>(acc[2], acc[3]), narrow_pair<T>(acc[4], acc[5]),
                   narrow_pair<T>(acc[6], acc[7])};
    if constexpr (Transposed)
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(pairs[0]),
                   "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                   : "memory");
    else stmatrix(to, {pairs[0], pairs[1], pairs[2], pairs[3]});
  }

  __device__ static void stmatrix_x2(u32 to, const f32 *acc) {
    u32 pairs[] = {narrow_pair<T>(acc[0], acc[1]), narrow_pair<T>(acc[2], acc[3])};
    if constexpr (Transposed)
      asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(to), "r"(pairs[0]),
                   "r"(pairs[1])
                   : "memory");
    else
      asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(to), "r"(pairs[0]), "r"(pairs[1])
                   : "memory");
  }

  template <int Chunk> __device__ u8 *to_shared(const f32 *acc) {
    __syncwarp();
    u8 *buffer = buffers + (stage_offset ^= (Stages - 1) * bytes);
    u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < Chunk; j += 16) {
      u32 column = j + lane / 16 * 8,
          place = Transposed ? offset<16>(column + lane % 8, lane & 8) : offset<Chunk>(lane % 16, column);
      if (j + 8 < Chunk) stmatrix_x4(shared_address(buffer) + place, acc + j / 2);
      else stmatrix_x2(shared_address(buffer) + place, acc + j / 2);
    }
    return buffer;
  }

  // By TMA, which goes on while the warp starts its next tile. Call drain before the block ends.
  template <int Chunk> __device__ void store_tma(const f32 *acc, const TensorMap &map, int row, int column, int z) {
    bulk_wait_read<Stages - 1>();
    u8 *buffer = to_shared<Chunk>(acc);
    fence_proxy_async(), __syncwarp();
    if (elect_one()) map.store(buffer, Transposed ? row : column, Transposed ? column : row, z), bulk_commit();
  }

  __device__ void drain() { bulk_wait_read(); }

  // By the warp, 32 neighbours at a time, for rows that are not aligned for TMA. `rows` by `width` are in bounds.
  template <int Chunk> __device__ void store_coalesced(const f32 *acc, T *to, i64 pitch, int rows, int width) {
    const u8 *buffer = to_shared<Chunk>(acc);
    __syncwarp();
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < Chunk; j += 32) {
      T values[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) values[i] = *reinterpret_cast<const T *>(buffer + offset<Chunk>(i, j + lane));
      int valid = j + lane < min(width, Chunk) ? rows : 0;
      T *next = to + lane + j;
#pragma unroll
      for (int i = 0; i < 16; ++i, next += pitch) {
        asm volatile("" : "+l"(next));  // or the compiler keeps every row's offset, and spills
        store_if(i < valid, next, values[i]);
      }
    }
  }
};

}  // namespace gk
