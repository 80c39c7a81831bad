// A stable counting sort of the pairs of a token and one of its experts, by expert. Pairs with none, or with an invalid
// one, come last. It gives each expert's first row, the permutation both ways, and the first product's tile list.
//
// A block has a chunk of the pairs, and each of its warps a run of that. With several chunks, a launch that is Counting
// first leaves their histograms, which every block of the second then sums for itself. Limited by latency.
#pragma once
#include "common/kernel.cuh"
#include "experts/tile_list.cuh"

namespace gk {

template <class Config> struct SortByExpert : Config {
  using Config::Warps, Config::Counting;
  static constexpr int threads = 32 * Warps, unroll = 4;

  struct Params {
    Matrix<const typename Config::Key> keys;
    Divisor top_k;
    i64 pairs, experts, run;  // a warp's run is a multiple of 32 * unroll
    i32 *histograms, *offsets, *order, *positions;
    TileListWriter tiles;
  };

  // Calls visit(pair, bin) in order for the warp's run, 32 pairs at a time. Beyond the last pair the bin is -1.
  template <class Visit> __device__ static void for_each_pair(const Params &p, Visit visit) {
    u32 begin = (blockIdx.x * Warps + threadIdx.x / 32) * u32(p.run), end = min(begin + u32(p.run), u32(p.pairs));
#pragma unroll 1
    for (u32 first = begin; first < end; first += 32 * unroll) {
      i64 keys[unroll];
#pragma unroll
      for (int i = 0; i < unroll; ++i) {
        u32 pair = min(first + 32 * i + threadIdx.x % 32, end - 1);
        keys[i] = *p.keys.at(p.top_k.quotient(pair), p.top_k.remainder(pair));
      }
#pragma unroll
      for (int i = 0; i < unroll; ++i) {
        u32 pair = first + 32 * i + threadIdx.x % 32;
        visit(pair, pair < end ? int(min(u64(keys[i]), u64(p.experts))) : -1);
      }
    }
  }

  // Turns each warp's counts into the rows at which its pairs start.
  __device__ static void find_rows(const Params &p, i32 *counts, int bins) {
    RunningScan<threads> rows, listed;
#pragma unroll 1
    for (int bin = threadIdx.x; bin < bins + int(threadIdx.x); bin += threads) {
      int total = 0, earlier = 0;
      if (bin < bins && gridDim.x == 1) total = block_count(counts, bins, bin);
      if (bin < bins && gridDim.x > 1) {
#pragma unroll 16
        for (u32 chunk = 0; chunk < gridDim.x; ++chunk) {
          int count = p.histograms[chunk * bins + bin];
          total += count, earlier += chunk < blockIdx.x ? count : 0;
        }
      }
      int first = rows.next(total);
      if (blockIdx.x == 0) p.tiles.append(listed, bin, first, bin < p.experts ? total : 0);
      if (bin >= bins) continue;
      if (blockIdx.x == 0) p.offsets[bin] = first;
      first += earlier;
#pragma unroll
      for (int warp = 0; warp < Warps; ++warp) {
        int count = counts[warp * bins + bin];
        counts[warp * bins + bin] = first, first += count;
      }
    }
    if (blockIdx.x == 0) p.tiles.finish(listed);
  }

  __device__ static int block_count(const i32 *counts, int bins, int bin) {
    int total = 0;
#pragma unroll
    for (int warp = 0; warp < Warps; ++warp) total += counts[warp * bins + bin];
    return total;
  }

  __device__ static void run(const Params &p) {
    int bins = p.experts + 1, lane = threadIdx.x % 32;
    i32 *counts = reinterpret_cast<i32 *>(dynamic_shared), *own = counts + threadIdx.x / 32 * bins;
    for (int bin = lane; bin < bins; bin += 32) own[bin] = 0;
    __syncwarp();
    for_each_pair(p, [&](u32, int bin) {
      if (bin >= 0) atomicAdd(own + bin, 1);
    });
    __syncthreads();
    if constexpr (Counting) {
      for (int bin = threadIdx.x; bin < bins; bin += threads)
        p.histograms[blockIdx.x * bins + bin] = block_count(counts, bins, bin);
    } else {
      find_rows(p, counts, bins);
      __syncthreads();
      for_each_pair(p, [&](u32 pair, int bin) {
        u32 peers = __match_any_sync(~0u, bin);
        int row = bin < 0 ? 0 : own[bin] + __popc(peers & ((1u << lane) - 1));
        __syncwarp();
        if (bin >= 0 && peers >> lane == 1) own[bin] = row + 1;
        __syncwarp();
        if (bin >= 0) p.order[row] = pair, p.positions[pair] = row;
      });
    }
  }
};

}  // namespace gk
