// Vectors of elements in registers, and the widest loads and stores that move them. In names, a `run` is such a vector.
#pragma once
#include "common/types.cuh"

namespace gk {

template <class T, int N> struct Vec {
  T at[N];
};

// The unit of a vector of so many bytes: the widest access, up to 16 bytes, that divides it.
__device__ constexpr int unit_of(int bytes) { return bytes % 16 == 0 ? 16 : bytes & -bytes; }

// One access to global memory of 4, 8 or 16 bytes. They are PTX because the compiler splits a wide access
// whenever it loses track of the alignment.
template <int Unit> __device__ inline void load_unit(u32 *w, const void *from) {
  if constexpr (Unit == 16)
    asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(from));
  else if constexpr (Unit == 8) asm volatile("ld.global.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from));
  else asm volatile("ld.global.b32 %0, [%1];" : "=r"(w[0]) : "l"(from));
}

template <int Unit> __device__ inline void store_unit(void *to, const u32 *w) {
  if constexpr (Unit == 16)
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
                 : "memory");
  else if constexpr (Unit == 8)
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(w[0]), "r"(w[1]) : "memory");
  else asm volatile("st.global.b32 [%0], %1;" ::"l"(to), "r"(w[0]) : "memory");
}

template <int Unit, int Bytes> __device__ inline Vec<u32, Bytes / 4> load_words(const void *from) {
  Vec<u32, Bytes / 4> words;
#pragma unroll
  for (int i = 0; i < Bytes; i += Unit) load_unit<Unit>(words.at + i / 4, static_cast<const u8 *>(from) + i);
  return words;
}

// `from` is aligned to the vector's unit.
template <int N, class T> __device__ inline Vec<T, N> load_aligned(const T *from) {
  constexpr int bytes = N * sizeof(T), unit = unit_of(bytes);
  if constexpr (N == 1 || unit < 4) return *reinterpret_cast<const Vec<T, N> *>(from);
  else return bit_cast<Vec<T, N>>(load_words<unit, bytes>(from));
}

// `to` is aligned to the vector's unit.
template <int N, class T> __device__ inline void store_aligned(T *to, const Vec<T, N> &run) {
  constexpr int bytes = N * sizeof(T), unit = unit_of(bytes);
  if constexpr (N == 1 || unit < 4) {
    *reinterpret_cast<Vec<T, N> *>(to) = run;
  } else {
    auto words = bit_cast<Vec<u32, bytes / 4>>(run);
#pragma unroll
    for (int i = 0; i < bytes; i += unit) store_unit<unit>(reinterpret_cast<u8 *>(to) + i, words.at + i / 4);
  }
}

// A predicated load from global memory of 1, 2 or 4 bytes, which gives their bits or zero.
template <class T> __device__ inline u32 load_if(bool wanted, const T *from) {
  u32 bits = 0;
  if constexpr (sizeof(T) == 1)
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.u8 %0, [%2]; }"
                 : "+r"(bits)
                 : "r"(u32(wanted)), "l"(from)
                 : "memory");
  else if constexpr (sizeof(T) == 2)
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.u16 %0, [%2]; }"
                 : "+r"(bits)
                 : "r"(u32(wanted)), "l"(from)
                 : "memory");
  else
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.b32 %0, [%2]; }"
                 : "+r"(bits)
                 : "r"(u32(wanted)), "l"(from)
                 : "memory");
  return bits;
}

// A predicated store to global memory. The compiler would branch round the store and all that only it needs.
template <class T> __device__ inline void store_if(bool wanted, T *to, T value) {
  if constexpr (sizeof(T) == 2)
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(u32(wanted)), "l"(to),
                 "h"(bit_cast<u16>(value))
                 : "memory");
  else if constexpr (sizeof(T) == 4)
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(u32(wanted)), "l"(to),
                 "r"(bit_cast<u32>(value))
                 : "memory");
  else if (wanted) *to = value;
}

// A vector aligned to its unit, in any memory. The compiler may move, merge or split these accesses.
template <class T, int N> struct alignas(unit_of(N * sizeof(T))) AlignedRun {
  Vec<T, N> run;
};

template <int N, class T> __device__ inline Vec<T, N> load_run(const T *from) {
  constexpr int bytes = N * sizeof(T);
  if constexpr (N == 1 || bytes % 4 != 0) return *reinterpret_cast<const Vec<T, N> *>(from);
  else return bit_cast<Vec<T, N>>(*reinterpret_cast<const AlignedRun<u32, bytes / 4> *>(from));
}

template <int N, class T> __device__ inline void store_run(T *to, const Vec<T, N> &run) {
  constexpr int bytes = N * sizeof(T);
  if constexpr (N == 1 || bytes % 4 != 0) *reinterpret_cast<Vec<T, N> *>(to) = run;
  else *reinterpret_cast<AlignedRun<u32, bytes / 4> *>(to) = {bit_cast<Vec<u32, bytes / 4>>(run)};
}

// `?:` on values. Between two elements of an array it may become a choice of address, and send the array to local
// memory.
template <class T> __device__ inline T select(bool first, T a, T b) { return first ? a : b; }

// Drops the first `bytes` of `words`, fewer than Unit. Registers cannot be indexed, so whole words move by
// selects and the rest by a funnel shift.
template <int Unit, int Grain, int N> __device__ inline void drop_bytes(Vec<u32, N> &words, u32 bytes) {
#pragma unroll
  for (int step = Unit / 8; step >= 1 && 4 * step >= Grain; step /= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (i + step < N) words.at[i] = select(bytes & 4 * step, words.at[i + step], words.at[i]);
  }
  if constexpr (Grain < 4) {
#pragma unroll
    for (int i = 0; i + 1 < N; ++i) words.at[i] = __funnelshift_r(words.at[i], words.at[i + 1], 8 * bytes);
  }
}

// A vectorised load from a misaligned address, which reads the aligned units round the vector and shifts them. Up to
// one unit before and after it must be readable.
template <int N, class T> __device__ inline Vec<T, N> load_shifted(const T *from) {
  constexpr int bytes = N * sizeof(T), unit = unit_of(bytes);
  if constexpr (unit < 4) {
    return *reinterpret_cast<const Vec<T, N> *>(from);
  } else {
    u32 shift = reinterpret_cast<u64>(from) % unit;
    auto words = load_words<unit, bytes + unit>(reinterpret_cast<const u8 *>(from) - shift);
    drop_bytes<unit, sizeof(T)>(words, shift);
    return bit_cast<Vec<T, N>>(words);
  }
}

// How a thread accesses a vector of an array. ops.Access in Go chooses among them.
enum Access {
  aligned,   // contiguous, and aligned to the vector's unit
  on_chip,   // the same, in shared memory
  shifted,   // contiguous, at any address
  gathered,  // strided
  periodic,  // a row that starts again after its last element; only the flat elementwise kernel takes one
  repeated,  // broadcast from one element
  immediate  // no array: the value came with the launch
};

// Loads the first `count` elements of a vector. Only a gathered one may be short.
template <Access How, int N, class T> __device__ inline Vec<T, N> load(const T *from, i64 step = 1, int count = N) {
  if constexpr (How == aligned) return load_aligned<N>(from);
  else if constexpr (How == on_chip) return load_run<N>(from);
  else if constexpr (How == shifted) return load_shifted<N>(from);
  else {
    Vec<T, N> run = {};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (How == repeated) run.at[i] = *from;
      else if (i < count) run.at[i] = from[i * step];
    }
    return run;
  }
}

// Converts a vector to the array's type and stores its first `count` elements. Only a gathered one may be short.
template <Access How, int N, class T, class From>
__device__ inline void store(T *to, const Vec<From, N> &values, i64 step = 1, int count = N) {
  Vec<T, N> run;
#pragma unroll
  for (int i = 0; i < N; ++i) run.at[i] = convert<T>(values.at[i]);
  if constexpr (How == aligned) {
    store_aligned(to, run);
  } else if constexpr (How == on_chip) {
    store_run(to, run);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (i < count) to[i * step] = run.at[i];
  }
}

__device__ inline void prefetch_line_to_l2(const void *address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace gk
