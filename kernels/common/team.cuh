// Threads that reduce together, and the exchange of their results between the blocks of a cluster.
// Every order of combination is fixed, and every thread gets the same bits.
#pragma once
#include "common/math.cuh"
#include "common/vector.cuh"

namespace gk {

// Each aligned group of Lanes threads of a warp. The whole warp must call together.
template <int Lanes> struct LaneTeam {
  template <class T, class Combine> __device__ static T reduce(T x, Combine combine) {
#pragma unroll
    for (int step = Lanes / 2; step > 0; step /= 2) x = combine(x, __shfl_xor_sync(~0u, x, step));
    return x;
  }
  template <class T> __device__ static T sum(T x) {
    return reduce(x, [](T a, T b) { return rounded_sum(a, b); });
  }
  template <class T> __device__ static T max(T x) {
    return reduce(x, [](T a, T b) { return fmax(a, b); });
  }
};

__device__ inline u32 shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

#if __CUDA_ARCH__ >= 900

// Counts the bytes that the blocks of a cluster send to this one. It lives in shared memory, and is used once.
//
// No block may send before all have opened theirs. None needs to wait before it exits: what it has sent goes to
// blocks that are still waiting for it.
struct Mailbox {
  u64 barrier;

  // By all threads, as early as possible.
  __device__ void open(u32 bytes) {
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(this)) : "memory");
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                   : "memory");
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }

  // By all threads, before any send.
  __device__ void await_others() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

  // Writes to the place that `slot` has in the given block's shared memory.
  template <class T> __device__ void send(u32 block, T *slot, T value) {
    u32 to, counter;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(to) : "r"(shared_address(slot)), "r"(block));
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(counter) : "r"(shared_address(this)), "r"(block));
    auto words = bit_cast<Vec<u32, sizeof(T) / 4>>(value);
#pragma unroll
    for (int i = 0; i < sizeof(T) / 4; ++i)
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(to + 4 * i),
                   "r"(words.at[i]), "r"(counter)
                   : "memory");
  }

  __device__ void await_mail() {
    for (u32 done = 0; !done;)
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                   : "=r"(done)
                   : "r"(shared_address(this))
                   : "memory");
    __syncwarp();
  }
};

#else

// Older GPUs have no clusters. This only lets the code that would use them be parsed.
struct Mailbox;

#endif

}  // namespace gk
