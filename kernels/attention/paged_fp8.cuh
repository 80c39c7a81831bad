// The producer of attention/wgmma.cuh for an FP8 cache. wgmma reads keys and values from shared memory in q's type, so
// a whole warpgroup widens them on the way, exactly. The consumers apply the scales.
//
// A thread copies its share of a tile by cp.async to a staging buffer, from which it alone reads, so no barrier lies
// between the copy and the conversion. The lanes that share a row each look up one of their rows' pages, as in
// FlashAttention-3. So pages may have any size.
#pragma once
#include "common/fp8.cuh"
#include "common/tma.cuh"

namespace gk {

template <class Kernel> struct Fp8Producer {
  using Params = typename Kernel::Params;
  using Shared = typename Kernel::Shared;
  using Job = typename Kernel::Job;
  using Cache = typename Job::Cache;
  static constexpr int TileN = Kernel::TileN, buffers = Kernel::Fp8Stages, threads = 128;
  static constexpr int columns = sizeof(Shared::stages[0]) / (2 * TileN), lanes = columns > 64 ? 8 : 4;
  static constexpr int rows_per_pass = threads / lanes, passes = TileN / rows_per_pass, span = 16 * lanes;
  static constexpr int spans = (columns + span - 1) / span, buffer_bytes = passes * spans * threads * 16;

  Shared &s;
  typename Kernel::KVPipeline::State state;
  u32 next_buffer = 0, in_flight = 0;

  __device__ static int thread() { return threadIdx.x % threads; }
  __device__ static int column() { return threadIdx.x % lanes * 16; }

  // The buffers follow the kernel's Shared.
  __device__ u8 *staged(u32 buffer) const {
    return reinterpret_cast<u8 *>(&s) + (sizeof(Shared) + 127) / 128 * 128 + buffer * buffer_bytes + thread() * 16;
  }

  // Widens the oldest tile in flight, which has arrived, into the pipeline's next stage.
  __device__ void widen_oldest() {
    const u8 *from = staged((next_buffer + buffers - in_flight) % buffers);
    // Lanes take the halves of their 16 codes in such an order that neither loads nor stores have bank conflicts.
    u32 first = (threadIdx.x / 8 ^ (lanes == 8 ? threadIdx.x / 4 : 0)) % 2;
    u8 *stage = s.stages[state.stage] + column() / 64 * TileN * 128;
    s.kv_pipeline.empty[state.stage].wait(state.phase ^ 1);
#pragma unroll 1
    for (u32 half = first, turn = 0; turn < 2; ++turn, half ^= 1) {
      u8 *to = stage + swizzled(thread() / lanes * 128 + column() % 64 * 2 + half * 16);
#pragma unroll
      for (int j = 0; j < spans; ++j) {
        if (columns % span && j * span + column() >= columns) break;
        Vec<u32, 2> codes[passes];
#pragma unroll
        for (int i = 0; i < passes; ++i)
          codes[i] = load_run<2>(reinterpret_cast<const u32 *>(from + (i * spans + j) * threads * 16 + half * 8));
#pragma unroll
        for (int i = 0; i < passes; ++i) {
          Vec<u32, 4> wide;
#pragma unroll
          for (int n = 0; n < 4; ++n)
            wide.at[n] = widen_fp8_pair<typename Job::T, Cache>(codes[i].at[n / 2] >> n % 2 * 16);
          store_run(reinterpret_cast<u32 *>(to + (2 * j * TileN + i * rows_per_pass) * 128), wide);
        }
      }
    }
    fence_proxy_async(), s.kv_pipeline.full[state.stage].arrive();
    state.advance(), --in_flight;
  }

  // Starts copying a tile. The i-th lane of a row has the address of pass i's, or null for zeros.
  __device__ void copy(const Cache *row, int width, const Cache *anywhere) {
    u8 *to = staged(next_buffer);
#pragma unroll
    for (int i = 0; i < passes; ++i) {
      auto from = reinterpret_cast<const Cache *>(__shfl_sync(~0u, reinterpret_cast<u64>(row), i, lanes));
#pragma unroll
      for (int j = 0; j < spans; ++j) {
        int bytes = from ? min(max(width - j * span - column(), 0), 16) : 0;
        cp_async_16(to + (i * spans + j) * threads * 16, (from ? from : anywhere) + column() + j * span, bytes);
      }
    }
    cp_async_commit();
    next_buffer = next_buffer == buffers - 1 ? 0 : next_buffer + 1;
    if (++in_flight == buffers) cp_async_wait<buffers - 1>(), widen_oldest();
  }

  __device__ void flush() {
    cp_async_wait();
#pragma unroll 1
    while (in_flight) widen_oldest();
  }

  __device__ void produce(const Params &p) {
    const Job &job = p.job;
    typename Kernel::QPipeline::State q_state;
    const Cache *values = nullptr;  // v follows k by one tile
    bool has_values = false;
    u32 iteration = 0;
    for (;; ++iteration, q_state.advance()) {
      auto &work = s.work_tiles[iteration % Kernel::work_slots];
      if (thread() == 0) {
        u32 index = s.drawn[iteration % 2] = p.scheduler.next(iteration);
        if (index < Kernel::work_tiles(p)) work = Kernel::locate(p, index);
      }
      flush();  // the consumers need those keys before they release the queries' stage
      named_barrier_sync(1 + 2 * Kernel::Warpgroups, threads);
      if (s.drawn[iteration % 2] >= Kernel::work_tiles(p)) break;
      int key = work.begin + threadIdx.x % lanes * rows_per_pass + thread() / lanes;
      int end = threadIdx.x % lanes < passes ? min(work.visible.end(work.queries - 1), work.end) : 0;
      auto look_up = [&](int at) { return at < end ? job.page_of(work.keys_at, at) : -1; };
      auto next = look_up(key);
      if (thread() < 32 && elect_one()) Kernel::load_queries(p, s, q_state, work);
      __syncwarp();
      u32 kv = job.group.quotient(u32(work.head));
#pragma unroll 1
      for (int tiles = (work.end - work.begin) / TileN; tiles > 0; --tiles, key += TileN) {
        bool found = job.is_page(next);
        u32 page = next, slot = job.page_size.remainder(u32(key));
        next = look_up(key + TileN);
        if (key < end && !found) atomicOr(&work.invalid, 1);
        copy(found ? job.k.at(page, kv, slot) : nullptr, job.head_dim, job.k.data);
        if (has_values) copy(values, job.head_dim_v, job.v.data);
        values = found ? job.v.at(page, kv, slot) : nullptr, has_values = true;
      }
    }
    copy(values, job.head_dim_v, job.v.data), flush();
    if (thread() == 0) Kernel::end_work(s, q_state, iteration);
  }
};

}  // namespace gk
