// Asynchronous copies between global and shared memory: cp.async, and Hopper's cp.async.bulk.
#pragma once
#include "common/barrier.cuh"

namespace gk {

// Hopper's cache policy for data that is read once, which L2 should evict first. It is what createpolicy gives.
enum : u64 { evict_first = 0x12f0000000000000 };

// Starts copying 16 aligned bytes, of which the first `valid` are read and the rest become zero. Before sm_80 it is
// an ordinary copy, and `valid` must be 16 or 0.
__device__ inline void cp_async_16(void *to, const void *from, u32 valid = 16) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(valid)
               : "memory");
#else
  *static_cast<uint4 *>(to) = valid ? *static_cast<const uint4 *>(from) : uint4{};
#endif
}

// The same for data that is read once, in a block of one dimension.
//
// If the destination is the sum of a register and a uniform one, ptxas gives an illegal instruction for a copy with a
// cache policy. The XOR with a zero that it cannot foresee keeps the address in one register.
__device__ inline void cp_async_16_once(void *to, const void *from, u32 valid) {
#if __CUDA_ARCH__ == 900
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(shared_address(to) ^ threadIdx.y),
      "l"(from), "r"(valid), "l"(u64(evict_first))
      : "memory");
#else
  cp_async_16(to, from, valid);
#endif
}

// The same for one element, or for zero unless `valid`. One that changes type is an ordinary copy.
template <class T, class From> __device__ inline void cp_async_element(T *to, const From *from, bool valid) {
  if constexpr (__CUDA_ARCH__ >= 800 && same<T, From>)
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from),
                 "n"(sizeof(T)), "r"(u32(valid ? sizeof(T) : 0))
                 : "memory");
  else *to = valid ? convert<T>(*from) : T(0);
}

// Commits this thread's copies so far as a group.
__device__ inline void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most Pending of this thread's groups are unfinished.
template <int Pending = 0> __device__ inline void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

#if __CUDA_ARCH__ >= 900

// Bulk copies, which the Tensor Memory Accelerator (TMA) makes. One thread issues a copy of any multiple of 16 aligned
// bytes.

// True in one thread of a converged warp, always the same. Behind any other test, the compiler wraps a TMA instruction
// in a loop over the active lanes.
__device__ inline bool elect_one() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// The state space of a copy to the block's own shared memory. With shared::cluster, sm_120 makes a call into the
// driver, which then reserves gigabytes. On Hopper either works, and compilers before CUDA 12.8 lack shared::cta.
#if __CUDA_ARCH__ >= 1000
#define GK_OWN_SHARED "shared::cta"
#else
#define GK_OWN_SHARED "shared::cluster"
#endif

__device__ inline void bulk_load(void *to, const void *from, u32 bytes, Mbarrier &mbar) {
  asm volatile("cp.async.bulk." GK_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
               "l"(from), "r"(bytes), "r"(shared_address(&mbar))
               : "memory");
}

// The same with a cache policy.
__device__ inline void bulk_load(void *to, const void *from, u32 bytes, Mbarrier &mbar, u64 policy) {
  asm volatile(
      "cp.async.bulk." GK_OWN_SHARED
      ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&mbar)), "l"(policy)
      : "memory");
}

__device__ inline void bulk_store(void *to, const void *from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(shared_address(from)),
               "r"(bytes)
               : "memory");
}

// The same, but each number is added atomically to what is there.
__device__ inline void bulk_add(f32 *to, const f32 *from, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
               "r"(shared_address(from)), "r"(bytes)
               : "memory");
}

__device__ inline void prefetch_to_l2(u64 address, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

// By each thread that has written shared memory which the async proxy (TMA or wgmma) will read, before the barrier.
__device__ inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Commits this thread's bulk stores so far as a group.
__device__ inline void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until at most Pending of this thread's groups have yet to read their shared memory.
template <int Pending = 0> __device__ inline void bulk_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// Waits until all of them have been written.
__device__ inline void bulk_wait() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

#endif

}  // namespace gk
