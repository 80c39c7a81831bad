// A row operation that holds each row in registers between reducing it and mapping it.
//
// Short rows share a block, and long ones are spread over a cluster. Each warp summarises what it holds, and the
// summaries meet once, in shared memory. A row too long for that is cut into parts and read twice: one launch writes
// each part's summary, and a second merges them and maps the row.
//
// Limited by memory bandwidth.
#pragma once
#include "common/kernel.cuh"
#include "common/row_tile.cuh"

namespace gk {

enum Phase { whole, summarising, mapping };

// Resident is how many blocks a multiprocessor should hold, which bounds the registers.
template <class Job, int Threads, int RowThreads, int Width, int Runs, int Sure, Route How, int Spread, int Pack,
          Access Weights, int Cluster, Phase When, int Resident>
struct RowsOnChip {
  static constexpr int threads = Threads, resident = Resident;
  using Tile = RowTile<Job, Threads, RowThreads, Width, Runs, Sure, How, Spread, Pack, Weights>;
  using Formula = typename Job::Formula;
  using Summary = typename Formula::Summary;
  using T = typename Job::Compute;

  static constexpr int lanes = How == across ? 1 : RowThreads < 32 ? RowThreads : 32;
  static constexpr int teams = RowThreads / lanes;  // of a row, in one block
  using Team = LaneTeam<lanes>;

  struct Params {
    typename Job::Params job;
    i64 parts, share;    // blocks to a row, and the columns of each
    Summary *summaries;  // by row and part, unless the phase is whole
    i64 few_rows, ahead;
  };

  __device__ static Summary summarise(const Params &p, Tile &tile) {
    return Formula::template summarise<Team, Tile &>(Team(), tile, tile.template team_count<lanes>(),
                                                     bit_cast<T>(p.job.number));
  }

  // Every team merges all of its row's summaries, which saves a second barrier. Count is zero if it is not known.
  template <int Count> __device__ static Summary merge(const Tile &tile, const Summary *all, int count, int stride) {
    constexpr int sharing = Count > 0 && Count < lanes ? Count : lanes;
    auto each = [&](auto visit) {
      if constexpr (Count > 0 && Count <= lanes) {
        visit(all[tile.thread % sharing * stride]);
      } else {
#pragma unroll 1
        for (int i = tile.thread % lanes; i < count; i += lanes) visit(all[i * stride]);
      }
    };
    return Formula::merge(LaneTeam<sharing>(), each, bit_cast<T>(tile.p.number));
  }

  __device__ static Summary merge_in_block(const Tile &tile, Summary mine) {
    if constexpr (teams == 1) return mine;
    __shared__ Summary all[teams][Tile::rows];
    if (tile.thread % lanes == 0) all[tile.thread / lanes][tile.slot] = mine;
    __syncthreads();
    return merge<teams>(tile, &all[0][tile.slot], teams, Tile::rows);
  }

  template <class Box> __device__ static Summary merge_in_cluster(const Tile &tile, Summary mine, int part, Box &box) {
    __shared__ Summary all[Cluster * teams];
    box.await_others();
    if (tile.thread % lanes < Cluster) box.send(tile.thread % lanes, &all[part * teams + tile.thread / lanes], mine);
    box.await_mail();
    return merge<Cluster * teams>(tile, all, Cluster * teams, 1);
  }

  __device__ static void run(const Params &p) {
    u32 parts = When == whole ? Cluster : p.parts, part = blockIdx.x % parts;
    Tile tile(p.job, blockIdx.x / parts);
    i64 begin = part * p.share, end = min(begin + p.share, p.job.width);
    auto map = [&](Summary row) { return typename Formula::Map(row, p.job.width, bit_cast<T>(p.job.number)); };

    if constexpr (When == whole) {
      if (p.few_rows) tile.prefetch_weights(begin, end);
      if (p.ahead) tile.prefetch_later_rows(begin, end, p.ahead);
      if constexpr (Cluster == 1) {
        tile.fetch(0, p.job.width);
        tile.finish(map(merge_in_block(tile, summarise(p, tile))));
      } else {
        __shared__ pick<(Cluster > 1), Mailbox, void> box;
        box.open(Cluster * teams * sizeof(Summary));
        tile.fetch(begin, end);
        tile.finish(map(merge_in_cluster(tile, summarise(p, tile), part, box)));
      }
    } else if constexpr (When == summarising) {
      Summary so_far;
      for (i64 from = begin; from < end; from += Tile::columns) {
        tile.fetch(from, end);
        Summary next = summarise(p, tile);
        so_far = from == begin
                     ? next
                     : Formula::merge(
                           LaneTeam<1>(), [&](auto visit) { visit(so_far), visit(next); }, bit_cast<T>(p.job.number));
      }
      so_far = merge_in_block(tile, so_far);
      if (tile.thread == 0 && tile.live()) p.summaries[tile.index * parts + part] = so_far;
    } else {
      auto row = map(merge<0>(tile, p.summaries + tile.index * parts, parts, 1));
      for (i64 from = begin; from < end; from += Tile::columns) {
        if constexpr (How == staged) __syncthreads();  // the last tile has left the buffers
        tile.fetch(from, end);
        tile.finish(row);
      }
    }
  }
};

}  // namespace gk
