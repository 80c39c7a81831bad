// A tensor-core operand's tile in shared memory, and the fragments of it that a warp loads into registers.
#pragma once
#include "common/barrier.cuh"
#include "common/kernel.cuh"

namespace gk {

// TMA's 128-byte swizzle. It permutes the 16-byte chunks of each 128-byte line, so that a column has no bank conflicts.
// The pattern starts at a multiple of 1024 bytes.
__device__ inline u32 swizzled(u32 offset) { return offset ^ (offset >> 3 & 0x70); }

// Dynamic shared memory from such a multiple on. A launch asks for 1024 bytes more than it uses.
__device__ inline u8 *aligned_shared() { return dynamic_shared + (-shared_address(dynamic_shared) & 1023); }

// Loads four matrices of 8 by 8. Each lane gives the address of eight elements.
__device__ inline Vec<u32, 4> ldmatrix(u32 from) {
  Vec<u32, 4> f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3])
               : "r"(from)
               : "memory");
  return f;
}

// Rows by tile_k elements, in swizzled lines of 128 bytes. If KMajor, a line is one row. Otherwise the tile is
// MN-major: a line is one k of tile_k rows, and it is a sequence of such square atoms.
template <class T, int Rows, bool KMajor> struct SharedTile {
  static constexpr bool k_major = KMajor;
  static constexpr int rows = Rows, tile_k = 128 / sizeof(T), atom_bytes = tile_k * 128;
  static constexpr int atoms = (Rows + tile_k - 1) / tile_k, bytes = KMajor ? Rows * 128 : atoms * atom_bytes;
  static constexpr int mma_k = 32 / sizeof(T);  // the k of one instruction

  __device__ static u32 offset(u32 row, u32 k) {
    return swizzled(KMajor ? row * 128 + k * sizeof(T)
                           : row / tile_k * atom_bytes + k * 128 + row % tile_k * sizeof(T));
  }

  // This lane's A fragment of 16 rows by mma_k: rows 0 to 7 and then 8 to 15 of the first half of k, and the same of
  // the second.
  __device__ static Vec<u32, 4> fragment(const u8 *smem, u32 row, u32 k) {
    u32 lane = threadIdx.x % 32;
    Vec<u32, 4> f;
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        f.at[i] = *reinterpret_cast<const u32 *>(smem + offset(row + lane / 4 + i % 2 * 8, k + lane % 4 + i / 2 * 4));
    } else if constexpr (KMajor) {
      f = ldmatrix(shared_address(smem) + offset(row + lane % 16, k + lane / 16 * 8));
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3])
                   : "r"(shared_address(smem) + offset(row + (lane & 8), k + lane / 16 * 8 + lane % 8))
                   : "memory");
    }
    return f;
  }
};

}  // namespace gk
