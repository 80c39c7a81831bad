// The list of a grouped product's row tiles, which one kernel writes and the product's tile scheduler reads. Only the
// device knows how many rows each expert has, so a launch is sized for the most tiles that there could be.
#pragma once
#include "common/index.cuh"
#include "common/team.cuh"

namespace gk {

// Up to group_m neighbouring row tiles of one expert. Each of them has a copy.
struct alignas(16) TileGroup {
  i32 expert, first_row, rows, first_tile;
};

struct TileList {
  static constexpr int products = 2;

  i32 row_tiles;
  u32 drawn[products];  // the counters of dynamic tile schedulers
  TileGroup groups[1];  // by row tile
};

// Exclusive prefix sums over a block's threads, and on through its later calls.
template <int Threads> struct RunningScan {
  i32 total = 0;

  __device__ i32 next(i32 value) {
    __shared__ i32 of_warps[Threads / 32];
    i32 inclusive = LaneTeam<32>::scan(value), before = total + inclusive - value;
    __syncthreads();
    if (threadIdx.x % 32 == 31) of_warps[threadIdx.x / 32] = inclusive;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < Threads / 32; ++warp)
      before += warp < threadIdx.x / 32 ? of_warps[warp] : 0, total += of_warps[warp];
    return before;
  }
};

// One block writes the list, with a thread for each expert.
struct TileListWriter {
  TileList *list;
  Divisor tile_rows, group_m;

  template <int Threads> __device__ void append(RunningScan<Threads> &listed, int expert, int first, int rows) const {
    int height = tile_rows.value, tiles = tile_rows.quotient(u32(rows + height - 1)), first_tile = listed.next(tiles);
    TileGroup *to = list->groups + first_tile;
#pragma unroll 1
    for (int i = 0; i < tiles; ++i) {
      int lead = i - group_m.remainder(u32(i));
      to[i] = {expert, first + lead * height, min(rows - lead * height, int(group_m.value) * height),
               first_tile + lead};
    }
  }

  template <int Threads> __device__ void finish(const RunningScan<Threads> &listed) const {
    if (threadIdx.x == 0) list->row_tiles = listed.total;
    if (threadIdx.x < TileList::products) list->drawn[threadIdx.x] = 0;
  }
};

// Some of an expert's rows, by the column of tiles of that number.
struct alignas(16) GroupedTile {
  i32 expert, first_row, rows, column;
};

// Visits a TileGroup a column at a time, so that the tiles in flight share their weights and rows in L2. A thread that
// is Early has skipped the PDL wait, and could find an earlier call's list in L1.
template <int TileRows> struct GroupedScheduler {
  TileList *list;
  Divisor columns;

  template <bool Early = false> __device__ u32 count() const {
    return (Early ? __ldcg(&list->row_tiles) : list->row_tiles) * u32(columns.value);
  }

  template <bool Early = false> __device__ GroupedTile locate(u32 index) const {
    const TileGroup *own = list->groups + columns.quotient(index);
    TileGroup group = Early ? bit_cast<TileGroup>(__ldcg(reinterpret_cast<const int4 *>(own))) : *own;
    u32 within = index - group.first_tile * u32(columns.value), height = u32(group.rows + TileRows - 1) / TileRows;
    int column = within / height, row = (within - column * height) * TileRows;
    return {group.expert, group.first_row + row, min(group.rows - row, TileRows), column};
  }
};

}  // namespace gk
