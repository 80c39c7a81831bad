// The producer of attention/wgmma.cuh for keys and values that lie in pages.
//
// A tile arrives by TMA as several boxes, each of which lies in one page. Up to four producer warps share them, so that
// no warp scheduler issues them all.
#pragma once
#include "common/tma.cuh"

namespace gk {

template <class Kernel> struct PagedProducer {
  using Params = typename Kernel::Params;
  using Shared = typename Kernel::Shared;
  using KVState = typename Kernel::KVPipeline::State;
  using QState = typename Kernel::QPipeline::State;
  static constexpr int BoxRows = Kernel::BoxRows, TileN = Kernel::TileN, Warpgroups = Kernel::Warpgroups;
  static constexpr int boxes = TileN / BoxRows, producer_warps = Kernel::ProducerWarps, work_slots = Kernel::work_slots;

  // By a warp, in which lane i knows where box i is. One thread issues the warp's share: if each lane issued its own,
  // they would take turns in a loop that waits out every instruction.
  template <class S>
  __device__ static void load_boxes(Shared &s, KVState &state, const TensorMap &map, int warp, int x, int y, int z) {
    // More at a time would spill.
    constexpr int share = boxes / producer_warps, most = S::column_tiles <= 2 && Warpgroups <= 2 ? 4 : 2;
    constexpr int together = share % most == 0 ? most : 2 - share % 2;
    Mbarrier &full = s.kv_pipeline.full[state.stage];
    s.kv_pipeline.empty[state.stage].wait(state.phase ^ 1);
    if (warp == 0 && elect_one()) full.arrive_expect_tx(S::bytes);
#pragma unroll 1
    for (int done = 0; done < share; done += together) {
      int first = warp * share + done, ys[together], zs[together];
#pragma unroll
      for (int i = 0; i < together; ++i) ys[i] = __shfl_sync(~0u, y, first + i), zs[i] = __shfl_sync(~0u, z, first + i);
      if (!elect_one()) continue;
#pragma unroll
      for (int i = 0; i < together; ++i) {
#pragma unroll
        for (int j = 0; j < S::column_tiles; ++j)
          map.load(s.stages[state.stage] + j * S::ColumnTile::bytes + (first + i) * BoxRows * 128, x + 64 * j, ys[i],
                   zs[i], full);
      }
    }
    state.advance();
  }

  // Pages are looked up a tile ahead. A box past the sequence's last key repeats the last one,
  // and one that has no page lies outside the map, and so is zeros.
  __device__ static void produce(const Params &p, Shared &s, int warp) {
    const auto &job = p.job;
    KVState state;
    QState q_state;
    int pending_x = 0, pending_y = -1, pending_z = 0, lane = threadIdx.x % 32;
    u32 iteration = 0;
    for (;; ++iteration, q_state.advance()) {
      if (warp == 0 && lane == 0) s.drawn[iteration % 2] = p.scheduler.next(iteration);
      named_barrier_sync(1 + 2 * Warpgroups, 32 * producer_warps);
      u32 index = __shfl_sync(~0u, s.drawn[iteration % 2], 0);
      if (index >= Kernel::work_tiles(p)) break;
      auto work = Kernel::locate(p, index);
      int last = work.visible.end(work.queries - 1) - 1;
      if (last < max(work.begin, work.visible.begin(0))) last = -1;
      auto box_at = [&](int key) -> u32 { return min(key + lane % boxes * BoxRows, last) & -BoxRows; };
      auto look_up = [&](int key) { return last >= 0 ? job.page_of(work.keys_at, box_at(key)) : -1; };
      auto next = look_up(work.begin);
      if (warp == 0 && elect_one())
        s.work_tiles[iteration % work_slots] = work, Kernel::load_queries(p, s, q_state, work);
      u32 kv = job.group.quotient(u32(work.head));
#pragma unroll 1
      for (int key = work.begin; key < work.end; key += TileN) {
        bool found = job.is_page(next);
        u32 page = next;
        int y = found ? job.page_size.remainder(box_at(key)) : 0;
        next = look_up(key + TileN);
        if (warp == 0 && __any_sync(~0u, last >= 0 && !found) && elect_one())
          s.work_tiles[iteration % work_slots].invalid = true;
        load_boxes<typename Kernel::K>(s, state, p.k, warp, 0, y, found ? p.k_strides.of(page, kv) : -1);
        if (pending_y >= 0) load_boxes<typename Kernel::V>(s, state, p.v, warp, pending_x, pending_y, pending_z);
        pending_x = Kernel::chunk_start(work), pending_y = y, pending_z = found ? p.v_strides.of(page, kv) : -1;
      }
    }
    load_boxes<typename Kernel::V>(s, state, p.v, warp, pending_x, pending_y, pending_z);
    if (warp == 0 && elect_one()) Kernel::end_work(s, q_state, iteration);
  }
};

}  // namespace gk
