// Barriers for parts of a block, Hopper's barriers that count bytes too, and the blocks of a cluster.
#pragma once
#include "common/vector.cuh"

namespace gk {

__device__ inline u32 shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

// A barrier for some of a block's warps, by a number from 1 to 15. Threads that pass count, but do not wait.
__device__ inline void sync_threads(u32 number, u32 count) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(count) : "memory");
}
__device__ inline void pass_threads(u32 number, u32 count) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(count) : "memory");
}

#if __CUDA_ARCH__ >= 900

// Where a place in this block's shared memory is in another block of the cluster.
__device__ inline u32 address_in(u32 block, const void *pointer) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(block));
  return address;
}

// A barrier for all threads of a cluster, in two halves. Whole warps call each. It orders no memory: that
// would take a fence as slow as one for the whole GPU.
__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// A phase ends once enough threads have arrived and all the bytes that they announced have landed. Phases alternate in
// parity, starting from zero.
struct Barrier {
  u64 state;

  __device__ void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  // After the inits, before the copy engine or another block may use them.
  __device__ static void publish() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ void arrive_if(bool wanted) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
                     shared_address(this)),
                 "r"(u32(wanted))
                 : "memory");
  }

  // At this barrier's twin in a block of the cluster.
  __device__ void arrive_in(u32 block) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(block, this)) : "memory");
  }

  __device__ void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // For the end of the phase with this parity. On a new barrier, waiting for parity 1 returns at once.
  __device__ void wait(u32 parity) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                     shared_address(this)),
                 "r"(parity)
                 : "memory");
  }
};

// Collects values that the blocks of a cluster send to this one. It is used once.
//
// No block may send before all have opened theirs. None needs to wait before it exits: what it has sent goes to
// blocks that are still waiting for it.
struct Mailbox {
  Barrier barrier;

  // Each by one thread. Mail may arrive between the two.
  __device__ void init() { barrier.init(1), Barrier::publish(); }
  __device__ void expect(u32 bytes) { barrier.arrive_expecting(bytes); }

  // Both of those, by all threads and as early as possible.
  __device__ void open(u32 bytes) {
    if (threadIdx.x == 0) init(), expect(bytes);
    __syncwarp();
    cluster_arrive();
  }

  // By all threads, before any send.
  __device__ void await_others() { cluster_wait(); }

  // After init, in place of those two, if the mail goes to memory that has had another use until now.
  __device__ void await_room() { cluster_arrive(), await_others(); }

  // Writes to the place that `slot` has in the given block's shared memory.
  template <class T> __device__ void send(u32 block, T *slot, T value) {
    u32 to = address_in(block, slot), counter = address_in(block, &barrier);
    auto words = bit_cast<Vec<u32, sizeof(T) / 4>>(value);
#pragma unroll
    for (int i = 0; i < sizeof(T) / 4; ++i)
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(to + 4 * i),
                   "r"(words.at[i]), "r"(counter)
                   : "memory");
  }

  // The same in one piece, to a slot that is aligned to its size.
  __device__ void send(u32 block, Vec<f32, 4> *slot, Vec<f32, 4> value) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
            address_in(block, slot)),
        "f"(value.at[0]), "f"(value.at[1]), "f"(value.at[2]), "f"(value.at[3]), "r"(address_in(block, &barrier))
        : "memory");
  }

  __device__ void await_mail() {
    barrier.wait(0);
    __syncwarp();
  }
};

#else

// Older GPUs have no clusters. This only lets the code that would use them be parsed.
struct Mailbox;

#endif

}  // namespace gk
