// wgmma, Hopper's asynchronous tensor-core instruction: m64nNk16, or k8 for TF32. A warpgroup of four warps issues it.
// Each warp holds 16 rows of the accumulator, laid out as common/mma.cuh describes.
#pragma once
#include "common/panel.cuh"

namespace gk {

// The matrix descriptor of a SharedTile's rows from a multiple of 64 on, at k = 0.
template <class Tile> __device__ inline u64 descriptor(const u8 *smem, u32 row = 0) {
  constexpr u64 leading_offset = Tile::k_major ? 1 : Tile::atom_bytes / 16, stride_offset = 1024 / 16, swizzle_128 = 1;
  u32 address = shared_address(smem) + (Tile::k_major ? row * 128 : row / Tile::tile_k * Tile::atom_bytes);
  return swizzle_128 << 62 | stride_offset << 32 | leading_offset << 16 | (address & 0x3ffff) / 16;
}

// What to add to a descriptor to move it on by one instruction's k.
template <class Tile> constexpr u64 descriptor_step = (Tile::k_major ? 32 : Tile::mma_k * 128) / 16;

// Before the first wgmma of a group, so that they see the registers as they now are.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most Pending groups are unfinished.
template <int Pending> __device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving a use of the accumulators above wgmma_wait, as CUTLASS's warpgroup_fence_operand.
template <int Count> __device__ inline void fence_operand(f32 (&acc)[Count]) {
#pragma unroll
  for (f32 &value : acc) asm volatile("" : "+f"(value)::"memory");
}

template <int Rows, int Count> __device__ inline void fence_operand(f32 (&acc)[Rows][Count]) {
#pragma unroll
  for (auto &row : acc) fence_operand(row);
}

// The same for A fragments, whose last changes must come before wgmma_fence.
template <int Count> __device__ inline void fence_operand(Vec<u32, 4> (&fragments)[Count]) {
#pragma unroll
  for (int i = 0; i < 4 * Count; ++i) asm volatile("" : "+r"(fragments[i / 4].at[i % 4])::"memory");
}

// For accumulators that their first wgmma overwrites. Before CUDA 12.9, ptxas gives an undefined register a definition
// among the wgmmas, and then serialises them because of it.
template <int Count> __device__ inline void define_operand(f32 (&acc)[Count]) {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1209
#pragma unroll
  for (f32 &value : acc) value = 0;
  fence_operand(acc);
#endif
}

template <int Rows, int Count> __device__ inline void define_operand(f32 (&acc)[Rows][Count]) {
#pragma unroll
  for (auto &row : acc) define_operand(row);
}

// A warpgroup releases registers to the block's pool, or takes them from it, to have Count a thread.
template <int Count> __device__ inline void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count> __device__ inline void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// mma() takes A by descriptor (SS) or as a fragment in registers (RS), and B by descriptor. TF32 tiles must be K-major.
// Unless `accumulate`, it overwrites the accumulators.
template <int N> struct Wgmma;

// PTX names every register, so each N needs a text of its own. The last arguments number the operands after `acc`.
// clang-format off
#define GK_WGMMA_TEXT(n, shape, type, scale_d) \
  "{ .reg .pred p; setp.ne.b32 p, %" #scale_d ", 0; wgmma.mma_async.sync.aligned.m64n" #n shape ".f32." type "." type \
  " {" GK_NAMES_##n "}, "
#define GK_WGMMA_SS(n, shape, type, scale_d, o1, o2, rest) \
  asm volatile(GK_WGMMA_TEXT(n, shape, type, scale_d) "%" #o1 ", %" #o2 ", p, 1, 1" rest "; }" \
               : GK_ACC_##n : "r"(accumulate), "l"(a), "l"(b), "n"(int(!A::k_major)), "n"(int(!B::k_major)))
#define GK_WGMMA_RS(n, shape, type, scale_d, o1, o2, o3, o4, o5, rest) \
  asm volatile(GK_WGMMA_TEXT(n, shape, type, scale_d) \
               "{%" #o1 ", %" #o2 ", %" #o3 ", %" #o4 "}, %" #o5 ", p, 1, 1" rest "; }" \
               : GK_ACC_##n \
               : "r"(accumulate), "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b), "n"(int(!B::k_major)))
#define GK_WGMMA(n, o0, o1, o2, o3, o4, o5, o6) \
  template <> struct Wgmma<n> { \
    template <class T, class A, class B> __device__ static void mma(f32 (&acc)[n / 2], u64 a, u64 b, int accumulate) { \
      if constexpr (same<T, f16>) GK_WGMMA_SS(n, "k16", "f16", o0, o1, o2, ", %" #o3 ", %" #o4); \
      else if constexpr (same<T, bf16>) GK_WGMMA_SS(n, "k16", "bf16", o0, o1, o2, ", %" #o3 ", %" #o4); \
      else GK_WGMMA_SS(n, "k8", "tf32", o0, o1, o2, ""); \
    } \
    template <class T, class B> __device__ static void mma(f32 (&acc)[n / 2], const Vec<u32, 4> &a, u64 b, int accumulate) { \
      if constexpr (same<T, f16>) GK_WGMMA_RS(n, "k16", "f16", o0, o1, o2, o3, o4, o5, ", %" #o6); \
      else if constexpr (same<T, bf16>) GK_WGMMA_RS(n, "k16", "bf16", o0, o1, o2, o3, o4, o5, ", %" #o6); \
      else GK_WGMMA_RS(n, "k8", "tf32", o0, o1, o2, o3, o4, o5, ""); \
    } \
  };

#define GK_FOUR(i) "+f"(acc[i]), "+f"(acc[i + 1]), "+f"(acc[i + 2]), "+f"(acc[i + 3])

#define GK_ACC_8 GK_FOUR(0)
#define GK_ACC_16 GK_ACC_8, GK_FOUR(4)
#define GK_ACC_24 GK_ACC_16, GK_FOUR(8)
#define GK_ACC_32 GK_ACC_24, GK_FOUR(12)
#define GK_ACC_40 GK_ACC_32, GK_FOUR(16)
#define GK_ACC_48 GK_ACC_40, GK_FOUR(20)
#define GK_ACC_56 GK_ACC_48, GK_FOUR(24)
#define GK_ACC_64 GK_ACC_56, GK_FOUR(28)
#define GK_ACC_72 GK_ACC_64, GK_FOUR(32)
#define GK_ACC_80 GK_ACC_72, GK_FOUR(36)
#define GK_ACC_88 GK_ACC_80, GK_FOUR(40)
#define GK_ACC_96 GK_ACC_88, GK_FOUR(44)
#define GK_ACC_104 GK_ACC_96, GK_FOUR(48)
#define GK_ACC_112 GK_ACC_104, GK_FOUR(52)
#define GK_ACC_120 GK_ACC_112, GK_FOUR(56)
#define GK_ACC_128 GK_ACC_120, GK_FOUR(60)
#define GK_ACC_136 GK_ACC_128, GK_FOUR(64)
#define GK_ACC_144 GK_ACC_136, GK_FOUR(68)
#define GK_ACC_152 GK_ACC_144, GK_FOUR(72)
#define GK_ACC_160 GK_ACC_152, GK_FOUR(76)
#define GK_ACC_168 GK_ACC_160, GK_FOUR(80)
#define GK_ACC_176 GK_ACC_168, GK_FOUR(84)
#define GK_ACC_184 GK_ACC_176, GK_FOUR(88)
#define GK_ACC_192 GK_ACC_184, GK_FOUR(92)
#define GK_ACC_200 GK_ACC_192, GK_FOUR(96)
#define GK_ACC_208 GK_ACC_200, GK_FOUR(100)
#define GK_ACC_216 GK_ACC_208, GK_FOUR(104)
#define GK_ACC_224 GK_ACC_216, GK_FOUR(108)
#define GK_ACC_232 GK_ACC_224, GK_FOUR(112)
#define GK_ACC_240 GK_ACC_232, GK_FOUR(116)
#define GK_ACC_248 GK_ACC_240, GK_FOUR(120)
#define GK_ACC_256 GK_ACC_248, GK_FOUR(124)

#define GK_NAMES_8 "%0, %1, %2, %3"
#define GK_NAMES_16 GK_NAMES_8 ", %4, %5, %6, %7"
#define GK_NAMES_24 GK_NAMES_16 ", %8, %9, %10, %11"
#define GK_NAMES_32 GK_NAMES_24 ", %12, %13, %14, %15"
#define GK_NAMES_40 GK_NAMES_32 ", %16, %17, %18, %19"
#define GK_NAMES_48 GK_NAMES_40 ", %20, %21, %22, %23"
#define GK_NAMES_56 GK_NAMES_48 ", %24, %25, %26, %27"
#define GK_NAMES_64 GK_NAMES_56 ", %28, %29, %30, %31"
#define GK_NAMES_72 GK_NAMES_64 ", %32, %33, %34, %35"
#define GK_NAMES_80 GK_NAMES_72 ", %36, %37, %38, %39"
#define GK_NAMES_88 GK_NAMES_80 ", %40, %41, %42, %43"
#define GK_NAMES_96 GK_NAMES_88 ", %44, %45, %46, %47"
#define GK_NAMES_104 GK_NAMES_96 ", %48, %49, %50, %51"
#define GK_NAMES_112 GK_NAMES_104 ", %52, %53, %54, %55"
#define GK_NAMES_120 GK_NAMES_112 ", %56, %57, %58, %59"
#define GK_NAMES_128 GK_NAMES_120 ", %60, %61, %62, %63"
#define GK_NAMES_136 GK_NAMES_128 ", %64, %65, %66, %67"
#define GK_NAMES_144 GK_NAMES_136 ", %68, %69, %70, %71"
#define GK_NAMES_152 GK_NAMES_144 ", %72, %73, %74, %75"
#define GK_NAMES_160 GK_NAMES_152 ", %76, %77, %78, %79"
#define GK_NAMES_168 GK_NAMES_160 ", %80, %81, %82, %83"
#define GK_NAMES_176 GK_NAMES_168 ", %84, %85, %86, %87"
#define GK_NAMES_184 GK_NAMES_176 ", %88, %89, %90, %91"
#define GK_NAMES_192 GK_NAMES_184 ", %92, %93, %94, %95"
#define GK_NAMES_200 GK_NAMES_192 ", %96, %97, %98, %99"
#define GK_NAMES_208 GK_NAMES_200 ", %100, %101, %102, %103"
#define GK_NAMES_216 GK_NAMES_208 ", %104, %105, %106, %107"
#define GK_NAMES_224 GK_NAMES_216 ", %108, %109, %110, %111"
#define GK_NAMES_232 GK_NAMES_224 ", %112, %113, %114, %115"
#define GK_NAMES_240 GK_NAMES_232 ", %116, %117, %118, %119"
#define GK_NAMES_248 GK_NAMES_240 ", %120, %121, %122, %123"
#define GK_NAMES_256 GK_NAMES_248 ", %124, %125, %126, %127"

GK_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
GK_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
GK_WGMMA(24, 12, 13, 14, 15, 16, 17, 18)
GK_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
GK_WGMMA(40, 20, 21, 22, 23, 24, 25, 26)
GK_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
GK_WGMMA(56, 28, 29, 30, 31, 32, 33, 34)
GK_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
GK_WGMMA(72, 36, 37, 38, 39, 40, 41, 42)
GK_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
GK_WGMMA(88, 44, 45, 46, 47, 48, 49, 50)
GK_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
GK_WGMMA(104, 52, 53, 54, 55, 56, 57, 58)
GK_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
GK_WGMMA(120, 60, 61, 62, 63, 64, 65, 66)
GK_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
GK_WGMMA(136, 68, 69, 70, 71, 72, 73, 74)
GK_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
GK_WGMMA(152, 76, 77, 78, 79, 80, 81, 82)
GK_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
GK_WGMMA(168, 84, 85, 86, 87, 88, 89, 90)
GK_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
GK_WGMMA(184, 92, 93, 94, 95, 96, 97, 98)
GK_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
GK_WGMMA(200, 100, 101, 102, 103, 104, 105, 106)
GK_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
GK_WGMMA(216, 108, 109, 110, 111, 112, 113, 114)
GK_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
GK_WGMMA(232, 116, 117, 118, 119, 120, 121, 122)
GK_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
GK_WGMMA(248, 124, 125, 126, 127, 128, 129, 130)
GK_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace gk
