// Hopper's Tensor Memory Accelerator (TMA), and the mbarrier pipeline through which it feeds the tensor cores.
#pragma once
#include "common/copy.cuh"
#include "common/panel.cuh"

namespace gk {

// A CUtensorMap: a tensor of three axes and the box in which it is copied. The driver encodes it, from ops.TensorMap. A
// load gives zeros out of bounds, and a store skips those elements.
struct alignas(64) TensorMap {
  u64 opaque[16];

  __device__ void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  // Brings a box to L2.
  __device__ void prefetch(int x, int y, int z) const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(this), "r"(x), "r"(y), "r"(z));
  }

  __device__ void load(void *to, int x, int y, int z, Mbarrier &mbar) const {
    asm volatile("cp.async.bulk.tensor.3d." GK_OWN_SHARED
                 ".global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to)),
                 "l"(this), "r"(x), "r"(y), "r"(z), "r"(shared_address(&mbar))
                 : "memory");
  }

  // The same with a cache policy.
  __device__ void load(void *to, int x, int y, int z, Mbarrier &mbar, u64 policy) const {
    asm volatile("cp.async.bulk.tensor.3d." GK_OWN_SHARED
                 ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(
                     shared_address(to)),
                 "l"(this), "r"(x), "r"(y), "r"(z), "r"(shared_address(&mbar)), "l"(policy)
                 : "memory");
  }

  // To the same offset, and signalling the same mbarrier, in each of the cluster's blocks that has a bit in the mask.
  __device__ void load_multicast(void *to, int x, int y, int z, Mbarrier &mbar, u16 block_mask) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
        "l"(this), "r"(x), "r"(y), "r"(z), "r"(shared_address(&mbar)), "h"(block_mask)
        : "memory");
  }

  // From a map of ops.Im2colMap: a box's pixels from (w, h) on, each offset by a filter tap.
  __device__ void load_im2col(void *to, int channel, int w, int h, int image, u16 tap_w, u16 tap_h,
                              Mbarrier &mbar) const {
    asm volatile("cp.async.bulk.tensor.4d." GK_OWN_SHARED
                 ".global.im2col.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};" ::"r"(shared_address(to)),
                 "l"(this), "r"(channel), "r"(w), "r"(h), "r"(image), "r"(shared_address(&mbar)), "h"(tap_w), "h"(tap_h)
                 : "memory");
  }

  __device__ void store(const void *from, int x, int y, int z) const {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(this), "r"(x),
                 "r"(y), "r"(z), "r"(shared_address(from))
                 : "memory");
  }
};

// The maps of an operand. A box is a block's slice of a K-major SharedTile, or else of each atom of an MN-major one.
struct OperandMaps {
  TensorMap whole, edge;  // the edge's box ends at the last row
};

// Loads SharedTiles from `row` on, in an operand of `rows`. Each of Multicast blocks loads one slice, for all of them.
//
// TMA takes several times as long to fill an out-of-bounds row with zeros as to load one. So those rows are left as
// they were, which spoils only accumulators that lie beyond the result.
template <class Tile, int Multicast> struct TileLoader {
  static constexpr int lines = (Tile::k_major ? Tile::rows : Tile::tile_k) / Multicast;
  const TensorMap *map;
  int row, line, z, boxes;
  u32 bytes;  // that land in each block
  u16 block_mask;

  __device__ TileLoader(const OperandMaps &maps, int row, int rows, int z, int slice, u16 block_mask)
      : row(row), line(slice * lines), z(z), block_mask(block_mask) {
    int inside = min(max(rows - row, 0), Tile::rows);
    map = Tile::k_major && inside < line + lines ? &maps.edge : &maps.whole;
    boxes = Tile::k_major ? inside > line : (inside + Tile::tile_k - 1) / Tile::tile_k;
    bytes = Tile::k_major ? inside * 128 : boxes * Tile::atom_bytes;
  }

  __device__ void load(u8 *smem, int k, Mbarrier &mbar) const {
#pragma unroll
    for (int i = 0; i < (Tile::k_major ? 1 : Tile::atoms) && i < boxes; ++i) {
      int x = Tile::k_major ? k : row + i * Tile::tile_k, y = (Tile::k_major ? row : k) + line;
      if constexpr (Multicast == 1) map->load(smem + i * Tile::atom_bytes, x, y, z, mbar);
      else map->load_multicast(smem + i * Tile::atom_bytes + line * 128, x, y, z, mbar, block_mask);
    }
  }
};

// A producer-consumer pipeline with a full and an empty mbarrier for each stage, as CUTLASS's PipelineTmaAsync. One
// thread is the producer. Where each Blocks neighbours in a Cluster multicast to each other, each producer waits for
// the consumers of all.
template <int Stages, int Blocks, int Cluster = Blocks> struct Pipeline {
  Mbarrier full[Stages], empty[Stages];

  struct State {
    u32 stage = 0, phase = 0;

    __device__ void advance() {
      if (++stage == Stages) stage = 0, phase ^= 1;
    }
    __device__ void skip(u32 count) { phase ^= (stage + count) / Stages % 2, stage = (stage + count) % Stages; }
  };

  // By one thread, before a barrier of all the blocks. `consumers` counts a block's warps or, for
  // consumer_release_each_if, its threads.
  __device__ void init(int consumers, int producers = 1) {
#pragma unroll
    for (int i = 0; i < Stages; ++i) full[i].init(producers), empty[i].init(consumers * Blocks);
    Mbarrier::fence_init();
  }

  // Waits until the stage is empty, and returns the mbarrier that its loads must signal.
  __device__ Mbarrier &producer_acquire(State state, u32 bytes) {
    empty[state.stage].wait(state.phase ^ 1);
    full[state.stage].arrive_expect_tx(bytes);
    return full[state.stage];
  }

  // By the producer after its last stage. Its block must not exit while others still arrive at its mbarriers.
  __device__ void producer_tail(State state) {
#pragma unroll 1
    for (int i = 0; i < Stages; ++i, state.advance()) empty[state.stage].wait(state.phase ^ 1);
  }

  __device__ void consumer_wait(State state) { full[state.stage].wait(state.phase); }

  __device__ static u32 first_block() { return blockIdx.x % Cluster / Blocks * Blocks; }

  // By a whole warp, if only its wgmmas have read the stage.
  __device__ void consumer_release(u32 stage) {
    u32 lane = threadIdx.x % 32;
    if (lane < Blocks) Blocks == 1 ? empty[stage].arrive() : empty[stage].arrive_remote(first_block() + lane);
  }

  // Where threads read a stage themselves, each arrives: one lane's arrival would not order the others' reads. It is
  // predicated because, after a branch, ptxas would assume that the warp has diverged and give up its uniform
  // registers.
  __device__ void consumer_release_each_if(bool wanted, u32 stage) {
    __syncwarp();
    if constexpr (Blocks == 1) return empty[stage].arrive_if(wanted);
#pragma unroll
    for (int i = 0; i < Blocks; ++i)
      if (wanted) empty[stage].arrive_remote(first_block() + i);
  }
};

}  // namespace gk
