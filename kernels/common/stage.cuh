// Moves consecutive elements between global and shared memory in aligned 16 bytes, wherever they start. In shared
// memory they keep their address modulo 16, so a buffer needs 16 bytes to spare.
//
// From Hopper on, one warp hands a buffer's work to the copy engine, which leaves the others' instructions for
// arithmetic.
#pragma once
#include "common/copy.cuh"
#include "common/kernel.cuh"

namespace gk {

// Where the element at `global` goes in a buffer.
template <class T> __device__ inline T *staged_at(u8 *buffer, const T *global) {
  return reinterpret_cast<T *>(buffer + reinterpret_cast<u64>(global) % 16);
}

// Of `count` elements, those in [head, tail) fill aligned 16 bytes.
template <class T> struct Pieces {
  static constexpr int width = 16 / sizeof(T);
  int head, tail, count;

  __device__ Pieces(const T *global, int count) : count(count) {
    head = min(int(-reinterpret_cast<u64>(global) % 16 / sizeof(T)), count);
    tail = head + u32(count - head) / width * width;
  }

  __device__ u32 bytes() const { return (tail - head) * sizeof(T); }

  // The other elements, one for each of the first threads.
  __device__ void copy_edges(int thread, T *to, const T *from) const {
    int edge = thread < head ? thread : thread - head + tail;
    if (edge < count) to[edge] = from[edge];
  }
};

// Copies into the block's buffer number Which, after so many earlier turns, each of 32 bytes or more. It is complete
// after await_staged.
template <int Threads, int Which, class T>
__device__ inline void stage_in(u8 *buffer, const T *from, int count, u32 turn = 0) {
  T *to = staged_at(buffer, from);
#if __CUDA_ARCH__ >= 900
  __shared__ Barrier landed;
  if (threadIdx.x / 32 != Which % (Threads / 32)) return;
  Pieces<T> pieces(from, count);
  bool leads = elected() && pieces.bytes() > 0;
  if (leads) {
    if (turn == 0) landed.init(1);
    publish_shared(), landed.arrive_expecting(pieces.bytes());
    bulk_load(to + pieces.head, from + pieces.head, pieces.bytes(), landed);
  }
  pieces.copy_edges(threadIdx.x % 32, to, from);
  if (leads) landed.wait(turn % 2);
  __syncwarp();
#else
  Pieces<T> pieces(from, count);
#pragma unroll 4
  for (int i = pieces.head + threadIdx.x * pieces.width; i < pieces.tail; i += Threads * pieces.width)
    copy_16(to + i, from + i);
  pieces.copy_edges(threadIdx.x, to, from);
#endif
}

__device__ inline void await_staged() {
#if __CUDA_ARCH__ < 900
  commit_copies(), await_copies();
#endif
  __syncthreads();
}

// Between the block's writes to its buffers and stage_out.
__device__ inline void seal_staged() {
#if __CUDA_ARCH__ >= 900
  publish_shared();
#endif
  __syncthreads();
}

template <int Threads, int Which, class T> __device__ inline void stage_out(T *to, u8 *buffer, int count) {
  const T *from = staged_at(buffer, to);
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x / 32 != Which % (Threads / 32)) return;
  Pieces<T> pieces(to, count);
  bool leads = elected() && pieces.bytes() > 0;
  if (leads) bulk_store(to + pieces.head, from + pieces.head, pieces.bytes()), commit_stores();
  pieces.copy_edges(threadIdx.x % 32, to, from);
  if (leads) await_stores();
  __syncwarp();
#else
  Pieces<T> pieces(to, count);
#pragma unroll 4
  for (int i = pieces.head + threadIdx.x * pieces.width; i < pieces.tail; i += Threads * pieces.width)
    store_unit<16>(to + i, load_run<4>(reinterpret_cast<const u32 *>(from + i)).at);
  pieces.copy_edges(threadIdx.x, to, from);
#endif
}

}  // namespace gk
