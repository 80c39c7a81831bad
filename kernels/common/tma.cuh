// Hopper's copies of boxes of a tensor, and the ring of stages through which they feed the tensor cores.
#pragma once
#include "common/copy.cuh"
#include "common/panel.cuh"

namespace gk {

// Describes a tensor of three axes and the box in which it moves. The driver encodes it, from ops.TensorMap.
// A load gives zeros outside the tensor, and a store leaves those places alone.
struct alignas(64) TensorMap {
  u64 opaque[16];

  __device__ void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  __device__ void load(void *to, int x, int y, int z, Barrier &landed) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
            "r"(shared_address(to)),
        "l"(this), "r"(x), "r"(y), "r"(z), "r"(shared_address(&landed))
        : "memory");
  }

  // To the same place, and counted by the same barrier, in each of the cluster's blocks that has a bit in the mask.
  __device__ void broadcast(void *to, int x, int y, int z, Barrier &landed, u16 blocks) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
        "l"(this), "r"(x), "r"(y), "r"(z), "r"(shared_address(&landed)), "h"(blocks)
        : "memory");
  }

  __device__ void prefetch(int x, int y, int z) const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(this), "r"(x), "r"(y), "r"(z));
  }

  __device__ void store(const void *from, int x, int y, int z) const {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(this), "r"(x),
                 "r"(y), "r"(z), "r"(shared_address(from))
                 : "memory");
  }

  // Visits the boxes of share number `share` of a Panel that Sharers blocks all need, with their offsets in it. A box
  // is that fraction of the panel if it is deep, and otherwise of each square.
  template <class P, int Sharers, class Visit>
  __device__ static void for_each_box(int row, int k, int share, Visit visit) {
    int line = share * ((P::deep ? P::rows : P::depth) / Sharers);
#pragma unroll
    for (int i = 0; i < (P::deep ? 1 : P::squares); ++i)
      visit(P::deep ? k : row + i * P::depth, (P::deep ? row : k) + line, i * P::square + line * 128);
  }

  template <class P, int Sharers>
  __device__ void load_panel(u8 *panel, int row, int k, int z, Barrier &landed, int share, u16 blocks) const {
    for_each_box<P, Sharers>(row, k, share, [&](int x, int y, int offset) {
      if constexpr (Sharers == 1) load(panel + offset, x, y, z, landed);
      else broadcast(panel + offset, x, y, z, landed, blocks);
    });
  }

  template <class P, int Sharers> __device__ void prefetch_panel(int row, int k, int z, int share) const {
    for_each_box<P, Sharers>(row, k, share, [&](int x, int y, int) { prefetch(x, y, z); });
  }
};

// One thread fills each stage, and warps drain it. Where Blocks of a cluster fill each other's stages, each filler
// waits for the warps of all.
template <int Stages, int Blocks> struct Ring {
  Barrier full[Stages], empty[Stages];

  struct Place {
    u32 stage = 0, parity = 0;

    __device__ void advance() {
      if (++stage == Stages) stage = 0, parity ^= 1;
    }
    __device__ void skip(u32 count) { parity ^= (stage + count) / Stages % 2, stage = (stage + count) % Stages; }
  };

  // By one thread, before a barrier of all the blocks.
  __device__ void init(int warps) {
#pragma unroll
    for (int i = 0; i < Stages; ++i) full[i].init(1), empty[i].init(warps * Blocks);
    Barrier::publish();
  }

  // Waits until the stage is free, and returns the barrier on which its bytes must land.
  __device__ Barrier &claim(Place at, u32 bytes) {
    empty[at.stage].wait(at.parity ^ 1);
    full[at.stage].arrive_expecting(bytes);
    return full[at.stage];
  }

  __device__ void await(Place at) { full[at.stage].wait(at.parity); }

  // By a whole warp.
  __device__ void release(u32 stage) {
    if (u32 lane = threadIdx.x % 32; lane < Blocks) Blocks == 1 ? empty[stage].arrive() : empty[stage].arrive_in(lane);
  }
};

}  // namespace gk
