// The first k of a stable sort of each row, for a k of up to some thousands, with keys and indices of 32 bits.
//
// Each thread splits its elements into groups, whose maxima give a close bound even if k is as many as the cluster's
// threads. The candidates that reach it are dealt out to the blocks in turn, wherever in the row they lie. A warp sorts
// 32 by counting, a block merges its warps' runs, and then the blocks merge theirs. An entry's place in a merge is the
// sum of its places in all the runs, which binary searches find.
//
// Limited by the instructions of the searches, and by the cluster's barriers.
#pragma once
#include "sorting/topk.cuh"

namespace gk {

template <class Config> struct TopKMerged : TopK<Config> {
  using Base = TopK<Config>;
  using Base::Threads, Base::Slice;  // the most candidates that a block takes
  using typename Base::Select, typename Base::Row, typename Base::Bits, typename Base::Params;

  static constexpr int groups = 8, length = Row::length;

  // The better of two entries is the greater. One whose index would be 2^31 or more is padding.
  __device__ static u64 entry(u32 key, u32 index) { return u64(key) << 32 | ~index; }

  // A key that at least k elements reach.
  __device__ static u32 lower_bound(Select &select, u32 k) {
    const Row &row = select.row;
    u32 all = select.cluster.blocks * Threads, maxima[groups];
    typename Select::template Range<u32> range = {k <= all ? select.least : Row::key(Row::worst), select.top, 0, ~0u};
    if (k > all * groups) return range.lo;
    typename Row::Best best[groups];
#pragma unroll 1
    for (u32 first = threadIdx.x; first < row.vectors; first += groups * Threads) {
#pragma unroll
      for (int i = 0; i < groups; ++i)
        if (first + i * Threads < row.vectors) best[i].add(row.vector(first + i * Threads));
    }
#pragma unroll
    for (int i = 0; i < groups; ++i) maxima[i] = best[i].found();
    select.template narrow<false>(range, k, k + k / 8, [&](auto add) {
#pragma unroll
      for (u32 key : maxima) add(key, 1);
    });
    return range.lo;
  }

  __device__ static void deal(const Cluster &cluster, u64 *slice, u32 slot, Bits bits, u32 index) {
    u32 place = slot >> __ffs(cluster.blocks) - 1;
    if (place < Slice) *cluster.address(slot & cluster.blocks - 1, slice + place) = entry(Row::key(bits), index);
  }

  // Deals out the elements that reach a key, in any order. The first block counts them.
  __device__ static void collect(Select &select, u32 bound, u64 *slice) {
    constexpr int batch = 32 / length;  // vectors, with a bit for each element
    const Row &row = select.row;
#pragma unroll 1
    for (u32 first = threadIdx.x; first - select.lane < row.vectors; first += batch * Threads) {
      u32 chosen = 0;
#pragma unroll
      for (int u = 0; u < batch; ++u) {
        auto run = row.vector(min(first + u * Threads, row.vectors - 1));
#pragma unroll
        for (int i = 0; i < length; ++i)
          if (Row::key(run.at[i]) >= bound & first + u * Threads < row.vectors) chosen |= 1u << u * length + i;
      }
      auto place = [&](u32 bits) {
        return (first + (__ffs(bits) - 1u) / length * Threads) * length + (__ffs(bits) - 1u) % length;
      };
      if (bound <= Row::key(Row::worst)) {  // which the padding reaches too
        for (u32 left = chosen; left; left &= left - 1)
          if (row.start + place(left) >= row.width) chosen ^= left & -left;
      }
      u32 own = __popc(chosen), through = LaneTeam<32>::scan(own), slot = 0;
      if (select.lane == 31 && through) slot = atomicAdd(select.cluster.address(0, &select.s.candidates), through);
      slot = __shfl_sync(~0u, slot, 31) + through - own;
      if (slot >= Slice * select.cluster.blocks) chosen = 0;
#pragma unroll 1
      for (; chosen; chosen &= chosen - 1)
        deal(select.cluster, slice, slot++, row.element(place(chosen)), row.start + place(chosen));
    }
  }

  // Counts the entries that are ahead of one, in sorted runs of one size. Batch of them are searched at once.
  template <int Batch> __device__ static u32 count_ahead(u64 own, const u64 *sorted, u32 runs, u32 size) {
    auto is_ahead = [&](u32 at) {
      return *reinterpret_cast<const u64 *>(reinterpret_cast<const u8 *>(sorted) + at) > own;
    };
    u32 ahead = 0;
#pragma unroll 1
    for (u32 first = 0; first < runs; first += Batch) {
      u32 at[Batch];  // in bytes, which spares an instruction in each step
#pragma unroll
      for (int i = 0; i < Batch; ++i) at[i] = min(first + i, runs - 1) * size * 8;
#pragma unroll 1
      for (u32 left = size; left > 1; left -= left / 2) {
#pragma unroll
        for (int i = 0; i < Batch; ++i) at[i] = select(is_ahead(at[i] + left / 2 * 8), at[i] + left / 2 * 8, at[i]);
      }
#pragma unroll
      for (int i = 0; i < Batch; ++i)
        ahead += select(first + i < runs, at[i] / 8 - (first + i) * size + is_ahead(at[i]), 0u);
    }
    return ahead;
  }

  // Sorts a block's `count` entries, padded to a multiple of 32.
  __device__ static void sort_slice(u64 *slice, u32 count, u32 padded, u64 *spare) {
#pragma unroll 1
    for (u32 at = threadIdx.x; at < padded; at += Threads) {
      if (at >= count) slice[at] = at;
      __syncwarp();
      u64 own = slice[at];
      u32 ahead = 0;
#pragma unroll
      for (int i = 0; i < 32; i += 2) {
        auto others = load_run<2>(slice + at / 32 * 32 + i);
        ahead += (others.at[0] > own) + (others.at[1] > own);
      }
      spare[at / 32 * 32 + ahead] = own;
    }
    __syncthreads();
#pragma unroll 1
    for (u32 at = threadIdx.x; at < padded; at += Threads)
      slice[count_ahead<4>(spare[at], spare, padded / 32, 32)] = spare[at];
  }

  __device__ static void run(const Params &p) {
    __shared__ typename Select::Shared shared;
    __shared__ alignas(16) u64 slice[Slice];
    Cluster cluster(p.shape.cluster);
    auto place = p.rows.locate(cluster.number());
    Select select(shared, cluster, p.x + place.offset[2], p.shape);
    u32 k = p.k, shift = __ffs(cluster.blocks) - 1;

    select.share_maxima();
    u32 bound = lower_bound(select, k);
    collect(select, bound, slice);
    cluster.sync_writes();
    u32 count = cluster.read(0, shared.candidates);
    if (count > Slice << shift) {
      Base::compact(select, select.threshold(k, bound), count = k,
                    [&](u32 slot, Bits bits, u32 index) { deal(cluster, slice, slot, bits, index); });
      cluster.sync_writes();
    }

    u64 *spare = reinterpret_cast<u64 *>(dynamic_shared);  // in place of the row
    u32 own = count + cluster.blocks - 1 - cluster.rank >> shift, padded = ((count - 1 >> shift) / 32 + 1) * 32;
    sort_slice(slice, own, padded, spare);
    cluster.sync();
#pragma unroll 1
    for (u32 at = 2 * threadIdx.x; at < padded; at += 2 * Threads) {
      AlignedRun<u64, 2> pairs[Cluster::most_blocks] = {};
#pragma unroll
      for (int block = 0; block < Cluster::most_blocks; ++block)
        if (block < cluster.blocks)
          pairs[block] = cluster.read(block, *reinterpret_cast<AlignedRun<u64, 2> *>(slice + at));
#pragma unroll
      for (int block = 0; block < Cluster::most_blocks; ++block)
        if (block < cluster.blocks) store_run(spare + block * padded + at, pairs[block].run);
    }
    __syncthreads();
    cluster.arrive();
#pragma unroll 1
    for (u32 at = threadIdx.x; at < own; at += Threads) {
      u32 index = ~u32(slice[at]);
      // A key has lost a zero's sign and a NaN's payload. A plain load would sink below the search.
      Bits bits = load_if(true, select.row.x + i64(index) * select.row.step);
      u32 rank = count_ahead<Cluster::most_blocks>(slice[at], spare, cluster.blocks, padded);
      if (rank >= k) continue;
      p.values[place.offset[0] + i64(rank) * p.values_step] = bits;
      p.indices[place.offset[1] + i64(rank) * p.indices_step] = index;
    }
    cluster.wait();  // for the peers that read this block's shared memory
  }
};

}  // namespace gk
