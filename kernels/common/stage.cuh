// Moves consecutive elements between global and shared memory 16 bytes at a time, wherever they start. In shared
// memory they keep their address modulo 16, so a buffer needs 16 bytes to spare.
#pragma once
#include "common/kernel.cuh"
#include "common/team.cuh"

namespace gk {

// Where the element at `global` goes in a buffer.
template <class T> __device__ inline T *staged_at(u8 *buffer, const T *global) {
  return reinterpret_cast<T *>(buffer + reinterpret_cast<u64>(global) % 16);
}

// The block visits each aligned 16 bytes, and each element outside those.
template <int Threads, class T, class Whole, class Single>
__device__ inline void for_each_piece(const T *global, int count, Whole whole, Single single) {
  constexpr int width = 16 / sizeof(T);
  int head = min(int(-reinterpret_cast<u64>(global) % 16 / sizeof(T)), count);
  int tail = head + (count - head) / width * width;
#pragma unroll 4
  for (int i = head + threadIdx.x * width; i < tail; i += Threads * width) whole(i);
  int edge = threadIdx.x < head ? threadIdx.x : threadIdx.x - head + tail;
  if (edge < count) single(edge);
}

// Starts a copy in. It is complete after await_staged.
template <int Threads, class T> __device__ inline void stage_in(u8 *buffer, const T *from, int count) {
  T *to = staged_at(buffer, from);
  auto whole = [&](int i) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to + i)), "l"(from + i) : "memory");
#else
    *reinterpret_cast<uint4 *>(to + i) = *reinterpret_cast<const uint4 *>(from + i);
#endif
  };
  for_each_piece<Threads>(from, count, whole, [&](int i) { to[i] = from[i]; });
}

__device__ inline void await_staged() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

// Copies out what the block has written since its last barrier.
template <int Threads, class T> __device__ inline void stage_out(T *to, u8 *buffer, int count) {
  const T *from = staged_at(buffer, to);
  auto whole = [&](int i) {
    uint4 piece = *reinterpret_cast<const uint4 *>(from + i);
    u32 words[] = {piece.x, piece.y, piece.z, piece.w};
    store_unit<16>(to + i, words);
  };
  for_each_piece<Threads>(to, count, whole, [&](int i) { to[i] = from[i]; });
}

}  // namespace gk
