// The parts of a decoupled look-back (Merrill and Garland), in which a launch's tiles publish results for later ones
// through zeroed scratch.
#pragma once
#include "common/vector.cuh"

namespace gk {

// Returns the block's tile, numbered in the order in which blocks start. A block that waits only for earlier tiles then
// waits only for blocks that are running, however the GPU schedules them.
__device__ inline u32 claim_tile(u32 *counter) {
  __shared__ u32 tile;
  if (threadIdx.x == 0) tile = atomicAdd(counter, 1);
  __syncthreads();
  return tile;
}

// Prefetches to L2 the first `count`, up to Most, elements of a later block's tile. A look-back waits for the slowest
// load of all earlier tiles, so this removes the stragglers.
template <int Threads, int Most, class T> __device__ inline void prefetch_tile(const T *from, i64 count) {
  constexpr int line = 128 / sizeof(T);
#pragma unroll
  for (int i = 0; i < Most; i += Threads * line)
    if (int at = i + threadIdx.x * line; at < Most && at < count) prefetch_line_to_l2(from + at);
}

// A status word holds both its flag and its value, so relaxed accesses need no fence.
template <class Word> __device__ inline void store_relaxed(Word *to, Word word) {
  if constexpr (sizeof(Word) == 4) asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
  else asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(to), "l"(word) : "memory");
}

template <class Word> __device__ inline Word load_relaxed(const Word *from) {
  Word word;
  if constexpr (sizeof(Word) == 4)
    asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
  else asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(word) : "l"(from) : "memory");
  return word;
}

// A tile's published value, of any bits. Each 32 of them share a word with a valid flag.
template <class T> struct TileStatus {
  static constexpr int count = sizeof(T) / 4;
  u64 words[count];

  __device__ void publish(T value) {
    auto halves = bit_cast<Vec<u32, count>>(value);
#pragma unroll
    for (int i = 0; i < count; ++i) store_relaxed(words + i, 1ull << 32 | halves.at[i]);
  }

  __device__ T wait() const {
    Vec<u32, count> halves;
    for (bool written = false; !written;) {
      written = true;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        u64 word = load_relaxed(words + i);
        halves.at[i] = word, written &= word >> 32;
      }
    }
    return bit_cast<T>(halves);
  }
};

}  // namespace gk
