// The work tiles of a ragged batch, which one small kernel lists for the kernel that follows it.
//
// The sequences with the most keys come first (LPT scheduling). Within one, the heads go in groups whose keys fit in
// L2, and in each group the longest causal tiles come first. No result depends on the order.
//
// Limited by latency.
#pragma once
#include "attention/ragged.cuh"
#include "common/kernel.cuh"

namespace gk {

struct RaggedTile {
  Sequence sequence;
  int tile, head;  // the tile of the sequence's rows
};

// A sequence has a slot for each tile of its rows, and a slot stands for as many work tiles as there are heads.
struct TileList {
  struct alignas(16) Slot {
    Sequence sequence;
    u32 first, tiles;  // the sequence's slots
    u32 heads_in_l2, unused;
  };

  u32 *counts;  // of the work tiles, and of those that persistent blocks have drawn
  Slot *slots;
  Divisor heads;

  __device__ u32 count() const { return counts[0]; }

  // A persistent block's work tile after so many.
  __device__ u32 next(u32 iteration) const { return iteration ? gridDim.x + atomicAdd(counts + 1, 1) : blockIdx.x; }

  __device__ RaggedTile operator[](u32 index) const {
    Slot slot = slots[heads.quotient(index)];
    u32 within = index - slot.first * u32(heads.value);
    u32 first_head = within / (slot.heads_in_l2 * slot.tiles) * slot.heads_in_l2;
    u32 together = min(slot.heads_in_l2, u32(heads.value) - first_head);
    within -= first_head * slot.tiles;
    return {slot.sequence, int(slot.tiles - 1 - within / together), int(first_head + within % together)};
  }
};

// Stands for the list in the parameters of a kernel on a dense batch, where the rows of each head are cut alike.
struct DenseTiles {
  Divisor tiles, heads;
};

// Block 0 sorts the sequences by counting, into four classes for each doubling of their keys. All blocks write the rows
// that are in no sequence.
template <class Config> struct AttentionSchedule {
  using Job = AttentionJob<Config>;
  static constexpr int threads = 256, classes = 128;

  struct Params {
    Job job;
    TileList list;
    Divisor tile_rows;
    i64 rows_per_query;
    i64 decode_queries;  // a sequence with no more is left to attention/stream_k.cuh
    i64 keys_in_l2;      // of one KV head
  };

  // Calls visit(sequence, its tiles, its keys, its class) on this thread's sequences.
  template <bool ByKeys, class Visit>
  __device__ static void for_each_sequence(const Params &p, int count, Visit visit) {
    for (int i = threadIdx.x; i < count; i += threads) {
      Sequence s = p.job.sequence(i);
      u32 keys = max(p.job.visible_keys(s), 1), rows = ByKeys ? keys : s.queries * p.rows_per_query;
      if (s.queries > p.decode_queries)
        visit(s, p.tile_rows.quotient(rows - 1) + 1, keys, (__float_as_uint(f32(keys)) - __float_as_uint(1.0f)) >> 21);
    }
  }

  // The tiles are of queries or, ByKeys, of the keys that they see.
  template <bool ByKeys = false> __device__ static void list_tiles(const Params &p, int count) {
    __shared__ u32 sizes[classes], next_slot[classes];
    if (threadIdx.x < classes) sizes[threadIdx.x] = 0;
    __syncthreads();
    for_each_sequence<ByKeys>(p, count,
                              [&](const Sequence &, u32 tiles, u32, u32 rank) { atomicAdd(sizes + rank, tiles); });
    __syncthreads();
    if (threadIdx.x < classes) {
      u32 before = 0;
#pragma unroll 16
      for (int rank = 0; rank < classes; ++rank) before += rank > threadIdx.x ? sizes[rank] : 0;
      next_slot[threadIdx.x] = before;
      if (threadIdx.x == 0) p.list.counts[0] = (before + sizes[0]) * u32(p.list.heads.value), p.list.counts[1] = 0;
    }
    __syncthreads();
    u32 kv_heads = p.job.kv_heads.value, sharing = p.job.kv_heads.quotient(u32(p.list.heads.value));
    for_each_sequence<ByKeys>(p, count, [&](const Sequence &s, u32 tiles, u32 keys, u32 rank) {
      u32 groups = (kv_heads - 1) / max(u32(p.keys_in_l2) / keys, 1u) + 1;
      TileList::Slot slot = {s, atomicAdd(next_slot + rank, tiles), tiles, ((kv_heads - 1) / groups + 1) * sharing};
      for (u32 i = 0; i < tiles; ++i) p.list.slots[slot.first + i] = slot;
    });
  }

  __device__ static void run(const Params &p) {
    int count = p.job.valid_sequences();
    if (blockIdx.x == 0) list_tiles(p, count);
    if (p.job.q_offsets.size) p.job.fill_other_rows(count);
  }
};

}  // namespace gk
