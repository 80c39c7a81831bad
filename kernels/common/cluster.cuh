// The blocks of a thread-block cluster, which read each other's shared memory between barriers. Before Hopper, and in a
// launch without clusters, a block is a cluster of one.
#pragma once
#include "common/barrier.cuh"

namespace gk {

struct Cluster {
  static constexpr int most_blocks = __CUDA_ARCH__ >= 900 ? 8 : 1;

  u32 blocks, rank;

  // The size is a power of two.
  __device__ explicit Cluster(u32 size) : blocks(most_blocks > 1 ? size : 1), rank(blockIdx.x & blocks - 1) {}

  __device__ u32 number() const { return blockIdx.x >> __ffs(blocks) - 1; }

  // Reads a shared variable of the block of that rank.
  template <class T> __device__ T read(u32 block, const T &variable) const {
#if __CUDA_ARCH__ >= 900
    const T *remote;
    asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(&variable), "r"(block));
    return *remote;
#else
    return variable;
#endif
  }

  // Where a shared variable is in the block of that rank, for stores and atomics. sync_writes publishes those.
  template <class T> __device__ T *address(u32 block, T *variable) const {
#if __CUDA_ARCH__ >= 900
    asm("mapa.u64 %0, %0, %1;" : "+l"(variable) : "r"(block));
#endif
    return variable;
  }

  // The halves of a barrier, by all threads. It publishes what each block wrote to its own shared memory. A fence for
  // that alone is as cheap as one within the block, and the compiler has it from CUDA 12.8 on.
  __device__ void arrive() const {
#if __CUDA_ARCH__ >= 900
    if (blocks == 1) return;
    __syncwarp();
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    cluster_arrive();
#else
    asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory");
#endif
#endif
  }

  __device__ void wait() const {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) __syncwarp(), cluster_wait();
#endif
  }

  __device__ void sync() const {
    if (blocks == 1) __syncthreads();
    else arrive(), wait();
  }

  // A barrier with the slower fence that also covers writes to other blocks.
  __device__ void sync_writes() const {
    if (blocks == 1) return __syncthreads();
#if __CUDA_ARCH__ >= 900
    __syncwarp();
    asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory");
    cluster_wait();
#endif
  }
};

}  // namespace gk
