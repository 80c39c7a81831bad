// attention/mma.cuh on a ragged batch. A block takes one work tile of the list, if the list has so many.
#pragma once
#include "attention/mma.cuh"
#include "attention/tile_list.cuh"

namespace gk {

template <class Config> struct AttentionRaggedMma : AttentionMma<Config> {
  using Mma = AttentionMma<Config>;
  using Job = typename Mma::Job;
  using T = typename Mma::T;
  using Page = typename Job::Page;
  using Mma::threads, Mma::tile_rows, Mma::tile_keys;

  struct Params {
    Job job;
    TileList list;
  };

  // The keys and values of one KV head of a sequence, in pages. A thread's loads return in order, so a look-up would
  // wait behind the copies in flight. The table is therefore read a chunk ahead, into a ring in shared memory.
  struct PagedKeys {
    static constexpr int per_thread = (tile_keys + threads - 1) / threads, chunk = per_thread * threads;
    int table_row;
    u32 kv_head, filled;  // the ring has the entries before this one
    bool invalid = false;
    Vec<Page, per_thread> next;

    __device__ static u32 &ring(u32 entry) {
      return reinterpret_cast<u32 *>(Mma::stage_at(Config::Stages))[entry % (2 * chunk)];
    }

    __device__ void look_up(const Job &job, int end) {
#pragma unroll
      for (int i = 0; i < per_thread; ++i)
        next.at[i] =
            *job.table.at(table_row, min(filled + i * threads + threadIdx.x, job.page_size.quotient(end - 1u)));
    }

    __device__ void refill(const Job &job, int end) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < per_thread; ++i) {
        bool found = job.is_page(next.at[i]);
        ring(filled + i * threads + threadIdx.x) = found ? next.at[i] : 0, invalid |= !found;
      }
      filled += chunk;
      if (filled <= job.page_size.quotient(end - 1u)) look_up(job, end);
      __syncthreads();
    }

    __device__ void load(const Job &job, u8 *stage, int key, int end) {
      if (job.page_size.quotient(min(key + tile_keys, end) - 1u) >= filled) refill(job, end);
      constexpr int rows_per_pass = threads / 8, passes = (tile_keys + rows_per_pass - 1) / rows_per_pass;
      u32 pages[passes], slots[passes];
#pragma unroll
      for (int pass = 0; pass < passes; ++pass) {
        u32 at = min(key + min(pass * rows_per_pass + int(threadIdx.x / 8), tile_keys - 1), end - 1);
        pages[pass] = ring(job.page_size.quotient(at)), slots[pass] = job.page_size.remainder(at);
      }
      Mma::copy_stage(
          job, stage, end - key, [&](int, int pass) { return job.k.at(pages[pass], kv_head, slots[pass]); },
          [&](int, int pass) { return job.v.at(pages[pass], kv_head, slots[pass]); });
    }
  };

  __device__ static int valid_rows(const Job &job, const Sequence &sequence, int m0) {
    return min(sequence.queries * int(job.group.value) - m0, tile_rows);
  }

  // Takes a tile of a sequence's rows through those of the keys from `begin` up to `end` that it sees. Then calls
  // take(row, column, partial) for every four columns.
  template <class Take>
  __device__ static void attend_tile(const PackedHeads<Job> &rows, const Sequence &sequence, int m0, int begin, int end,
                                     Take take) {
    const Job &job = rows.job;
    int valid = valid_rows(job, sequence, m0);
    auto visible = job.template visible<int>(sequence);
    begin = max(begin, visible.begin(rows.query(m0))), end = min(end, visible.end(rows.query(m0 + valid - 1)));
    pick<Job::paged, PagedKeys, typename Mma::StridedKeys> keys;
    if constexpr (Job::paged) {
      keys.table_row = sequence.keys_at, keys.kv_head = rows.kv_head;
      if (begin < end) keys.filled = job.page_size.quotient(u32(begin)), keys.look_up(job, end);
    } else {
      keys = {job.row_of(job.k, sequence, rows.kv_head, 0), job.row_of(job.v, sequence, rows.kv_head, 0),
              sequence.invalid()};
    }
    Mma::copy_queries(rows, m0, valid);
    Mma::attend(rows, m0, valid, visible, begin, end, keys,
                [&](const Log2Scale &log2_scale) { Mma::merge_warps(log2_scale, valid, take); });
  }

  __device__ static void run(const Params &p) {
    await_previous_kernel();
    if (blockIdx.x >= p.list.count()) return;
    RaggedTile work = p.list[blockIdx.x];
    PackedHeads<Job> rows(p.job, work.sequence.first_query, work.head);
    int m0 = work.tile * tile_rows;
    attend_tile(rows, work.sequence, m0, 0, work.sequence.keys, [&](int row, int column, const Partial &partial) {
      if (column < p.job.head_dim_v) rows.store(m0 + row, column, partial);
    });
  }
};

}  // namespace gk
