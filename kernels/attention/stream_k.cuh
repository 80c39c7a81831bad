// Decoding a ragged batch, by attention/mma.cuh's main loop and a stream-K schedule.
//
// The keys of all tiles of rows are laid end to end, and each worker takes an equal share, whatever the lengths are. A
// worker is one block for each KV head, and those read the same pages at about the same time. Each block works the
// shares out from the lengths, so no kernel has to run before this one. Only a share's first and last tiles can be
// split, and AttentionStreamKMerge merges their partial results in a fixed order.
//
// Limited by memory bandwidth.
#pragma once
#include "attention/ragged_mma.cuh"

namespace gk {

// The partial results in scratch. A worker has a place for a tile that it continues, and one for a tile that it begins.
struct SplitTiles {
  // The tile that a worker continues. It has no splits if there is none.
  struct Continued {
    int first_worker, splits;
    int first_query, m0, rows;
  };

  Continued *continued;  // by worker
  f32 *partials;         // by KV head, worker, place and row
  i64 workers, rows, pitch;

  __device__ f32 *partial(u32 kv_head, u32 worker, bool begins, u32 row) const {
    return partials + (((kv_head * workers + worker) * 2 + begins) * rows + row) * pitch;
  }
};

template <class Config> struct AttentionStreamK : AttentionRaggedMma<Config> {
  using Mma = AttentionRaggedMma<Config>;
  using Job = typename Mma::Job;
  using Mma::tile_rows;
  static constexpr int resident = Config::BlocksPerSM;
  static constexpr int step_keys = 16;  // work is counted in steps of so many keys

  struct Params {
    Job job;
    SplitTiles split;
    i64 decode_queries;  // a sequence with more is left to another kernel
    i64 prologue_steps;  // what it costs to begin and end a tile
    i64 least_share;
    i64 prefetch_keys;  // that a block prefetches to L2 before its PDL wait
  };

  __device__ static u32 steps_of_tile(const Params &p, const Sequence &s) {
    return p.prologue_steps + (p.job.visible_keys(s) + step_keys - 1) / step_keys;
  }

  __device__ static u64 steps_of(const Params &p, const Sequence &s) {
    u32 tiles = s.queries > p.decode_queries ? 0 : (s.queries * u32(p.job.group.value) + tile_rows - 1) / tile_rows;
    return u64(tiles) * steps_of_tile(p, s);
  }

  // A worker's steps from `at` up to `end`. The first lies in the sequence of that number, which begins at `start`, or
  // in one of the next few.
  struct Share {
    u64 size, at, end, start;
    int sequence;
  };

  // By the whole block, since each load that depends on another may wait behind a neighbour's copies.
  template <bool Early> __device__ static Share share_of(const Params &p, u32 worker) {
    constexpr int warps = Mma::threads / 32;
    u64 *totals = reinterpret_cast<u64 *>(dynamic_shared), *found = totals + warps;
    int count = p.job.template valid_sequences<Early>(), each = (count + Mma::threads - 1) / Mma::threads;
    int first = threadIdx.x * each, warp = threadIdx.x / 32;
    u64 own = 0, total = 0;
#pragma unroll 1
    for (int i = first; i < min(first + each, count); ++i) own += steps_of(p, p.job.template sequence<Early>(i));
    u64 through = LaneTeam<32>::scan(own);
    if (threadIdx.x % 32 == 31) totals[warp] = through;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < warps; ++i) total += totals[i], through += i < warp ? totals[i] : 0;
    Share share = {max((total + p.split.workers - 1) / p.split.workers, u64(p.least_share))};
    share.at = worker * share.size, share.end = min(share.at + share.size, total);
    if (through - own <= share.at && share.at < through) found[0] = through - own, found[1] = first;
    __syncthreads();
    if (share.at < share.end) share.start = found[0], share.sequence = found[1];
    __syncthreads();
    return share;
  }

  // The key at which step 0 of a sequence's tile would be.
  __device__ static int origin_of(const Params &p, const Sequence &s) {
    return p.job.template visible<int>(s).begin(0) - p.prologue_steps * step_keys;
  }

  // If the previous kernel has yet to write the indices, this only prefetches the wrong keys.
  __device__ static void prefetch(const Params &p, u32 worker, u32 kv_head) {
    const Job &job = p.job;
    Share share = share_of<true>(p, worker);
    if (share.at >= share.end) return;
    Sequence sequence = job.template sequence<true>(share.sequence);
#pragma unroll 1
    while (share.at >= share.start + steps_of(p, sequence)) {
      share.start += steps_of(p, sequence);
      if (++share.sequence == job.sequences) return;
      sequence = job.template sequence<true>(share.sequence);
    }
    u32 step = max(u32(share.at - share.start) % steps_of_tile(p, sequence), u32(p.prologue_steps));
    int begin = max(origin_of(p, sequence) + int(step) * step_keys, 0);
    for (int key = begin + threadIdx.x; key < min(sequence.keys, begin + int(p.prefetch_keys)); key += Mma::threads) {
      i64 batch = sequence.keys_at, row = key;
      if constexpr (Job::paged) {
        batch = job.template page_of<true>(sequence.keys_at, key), row = job.page_size.remainder(u32(key));
        if (!job.is_page(batch)) return;
      }
      Mma::template prefetch_row<Config::HeadDim>(job.k.at(batch, kv_head, row));
      Mma::template prefetch_row<Config::HeadDimV>(job.v.at(batch, kv_head, row));
    }
  }

  __device__ static void run(const Params &p) {
    const Job &job = p.job;
    u32 worker = job.kv_heads.quotient(blockIdx.x), kv_head = job.kv_heads.remainder(blockIdx.x);
    if (p.prefetch_keys) prefetch(p, worker, kv_head);
    await_previous_kernel();
    Share share = share_of<false>(p, worker);
    bool reports = kv_head == 0 && threadIdx.x == 0;
    if (reports) p.split.continued[worker] = {};
#pragma unroll 1
    while (share.at < share.end) {
      Sequence sequence = job.sequence(share.sequence);
      if (u64 next = share.start + steps_of(p, sequence); share.at >= next) {
        share.start = next, ++share.sequence;
        continue;
      }
      u32 steps = steps_of_tile(p, sequence), tile = (share.at - share.start) / steps;
      u64 tile_start = share.start + u64(tile) * steps;
      int from = share.at - tile_start, to = min(share.end - tile_start, u64(steps)), m0 = tile * tile_rows;
      if (reports && from > 0) {
        int first = tile_start / share.size, last = (tile_start + steps - 1) / share.size;
        p.split.continued[worker] = {first, last - first + 1, sequence.first_query, m0,
                                     Mma::valid_rows(job, sequence, m0)};
      }
      share.at = tile_start + to;

      PackedHeads<Job> rows(job, sequence.first_query, kv_head);
      int origin = origin_of(p, sequence);
      bool begins = from == 0, whole = begins && to == steps;
      Mma::attend_tile(rows, sequence, m0, origin + from * step_keys, origin + to * step_keys,
                       [&](int row, int column, const Partial &partial) {
                         if (!whole) Mma::store_partial(p.split.partial(kv_head, worker, begins, row), column, partial);
                         else if (column < job.head_dim_v) rows.store(m0 + row, column, partial);
                       });
      __syncthreads();
    }
  }
};

// The blocks of the workers that continued a tile share its rows' columns, so the more splits, the more blocks merge
// them. A group of lanes takes four columns, and each lane reads four splits at once. Limited by latency.
template <class Config> struct AttentionStreamKMerge {
  using Job = AttentionJob<Config>;
  static constexpr int threads = Config::Threads, batch = 4;

  struct Params {
    Job job;
    SplitTiles split;
    Divisor vectors;  // in a row
    i64 fills;        // it also writes the rows that are in no sequence
  };

  __device__ static void merge(const Params &p, u32 worker, u32 kv_head, const SplitTiles::Continued &tile) {
    int lane_bits = min(32 - __clz((tile.splits - 1) / batch), 5), lanes = 1 << lane_bits, lane = threadIdx.x % lanes;
    u32 items = tile.rows * p.vectors.value, per_block = threads >> lane_bits;
    auto across_lanes = [&](f32 x, auto combine) {
      for (int step = lanes / 2; step > 0; step /= 2) x = combine(x, __shfl_xor_sync(~0u, x, step));
      return x;
    };
    auto sum = [](f32 a, f32 b) { return rounded_sum(a, b); };
    Log2Scale log2_scale(p.job);
    for (u32 next = (worker - tile.first_worker - 1) * per_block; next < items; next += (tile.splits - 1) * per_block) {
      u32 wanted = next + (threadIdx.x >> lane_bits), item = min(wanted, items - 1);
      u32 row = p.vectors.quotient(item), column = p.vectors.remainder(item) * 4;
      Partial mine = Partial::empty();
      for (int first = lane; first < tile.splits; first += lanes * batch) {
        mine = Partial::merge<batch + 1>(log2_scale, [&](int i) {
          int split = first + i * lanes;
          if (i == batch) return mine;
          const f32 *partial = p.split.partial(kv_head, tile.first_worker + split, split == 0, row);
          return split < tile.splits ? Partial::read(partial + column, partial + p.split.pitch - 4) : Partial::empty();
        });
      }
      Partial all = {{}, across_lanes(mine.row_max, [](f32 a, f32 b) { return fmax(a, b); }), 0};
      all.add(mine, log2_scale);
      all.row_sum = across_lanes(all.row_sum, sum);
#pragma unroll
      for (f32 &value : all.acc.at) value = across_lanes(value, sum);
      if (wanted == item && lane == 0)
        PackedHeads<Job>(p.job, tile.first_query, kv_head).store(tile.m0 + row, column, all);
    }
  }

  __device__ static void run(const Params &p) {
    u32 worker = p.job.kv_heads.quotient(blockIdx.x);
    SplitTiles::Continued tile = p.split.continued[worker];
    if (tile.splits) merge(p, worker, p.job.kv_heads.remainder(blockIdx.x), tile);
    if (p.fills) p.job.fill_other_rows(p.job.valid_sequences());
  }
};

}  // namespace gk
