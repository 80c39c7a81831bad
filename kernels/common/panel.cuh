// An operand of the tensor cores in shared memory, and the fragments of it that a warp holds in registers.
#pragma once
#include "common/barrier.cuh"
#include "common/kernel.cuh"

namespace gk {

// Permutes the 16-byte pieces of each line of 128 bytes as the copy engine does, which puts a column on separate
// banks. The pattern starts at a multiple of 1024 bytes.
__device__ inline u32 swizzled(u32 offset) { return offset ^ (offset >> 3 & 0x70); }

// Dynamic shared memory from such a multiple on. A launch asks for 1024 bytes more than it uses.
__device__ inline u8 *aligned_shared() { return dynamic_shared + (-shared_address(dynamic_shared) & 1023); }

// Rows by `depth` elements, in swizzled lines of 128 bytes. If Deep, a line is one row. Otherwise it is one k of
// `depth` rows, and those squares follow each other.
template <class T, int Rows, bool Deep> struct Panel {
  static constexpr bool deep = Deep;
  static constexpr int rows = Rows, depth = 128 / sizeof(T), square = depth * 128;
  static constexpr int squares = (Rows + depth - 1) / depth, bytes = Deep ? Rows * 128 : squares * square;
  static constexpr int step = 32 / sizeof(T);  // the k of one instruction

  __device__ static u32 offset(u32 row, u32 k) {
    return swizzled(Deep ? row * 128 + k * sizeof(T) : row / depth * square + k * 128 + row % depth * sizeof(T));
  }

  // This lane's share of 16 rows by one step, as an instruction's first operand: rows 0 to 7 and then 8 to 15 of the
  // first half of k, and the same of the second.
  __device__ static Vec<u32, 4> fragment(const u8 *panel, u32 row, u32 k) {
    u32 lane = threadIdx.x % 32;
    Vec<u32, 4> f;
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        f.at[i] = *reinterpret_cast<const u32 *>(panel + offset(row + lane / 4 + i % 2 * 8, k + lane % 4 + i / 2 * 4));
    } else if constexpr (Deep) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3])
                   : "r"(shared_address(panel) + offset(row + lane % 16, k + lane / 16 * 8))
                   : "memory");
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3])
                   : "r"(shared_address(panel) + offset(row + (lane & 8), k + lane / 16 * 8 + lane % 8))
                   : "memory");
    }
    return f;
  }
};

}  // namespace gk
