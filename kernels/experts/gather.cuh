// Gathers a tile's rows of x into the stages of a TMA pipeline, by cp.async, since Hopper's TMA cannot.
//
// Three warps take the stages in turn. Each waits for its own copies and then fences them for wgmma, so it holds up no
// other stage meanwhile. There must be as many stages as warps, or one could mistake an older phase for its own.
#pragma once
#include "common/tma.cuh"
#include "experts/job.cuh"

namespace gk {

constexpr int gather_warps = 3;

// A stage has Steps of K-major tiles of Rows. Its full mbarrier counts the 32 lanes.
template <class T, int Rows, int Steps, class Mainloop> struct RowGather {
  using Tile = SharedTile<T, Rows, true>;
  typename Mainloop::State state;
  int turn;  // the stages until this warp's next

  __device__ explicit RowGather(int warp) : turn(warp) {}

  // Loads all of k for `rows` from `first` on. tiles_of(stage) is where they go. Rows beyond hold anything.
  template <bool Sorted, class TilesOf>
  __device__ void load_tile(const Tokens<T, Sorted> &from, int first, int rows, int k, Mainloop &pipeline,
                            TilesOf tiles_of) {
    int lane = threadIdx.x % 32, along = lane % 8 * 8;
    u32 tokens[(Rows + 31) / 32];
#pragma unroll
    for (int i = 0; i < sizeof(tokens) / 4; ++i)
      tokens[i] = 32 * i + lane < rows ? from.token(first + 32 * i + lane) : 0;
#pragma unroll 1
    for (int column = along; column - along < k; column += 64 * Steps, state.advance()) {
      if (turn-- > 0) continue;
      turn = gather_warps - 1;
      pipeline.empty[state.stage].wait(state.phase ^ 1);
      __syncwarp();
      u8 *to = tiles_of(state.stage);
#pragma unroll
      for (int line = 0; line < Rows; line += 4) {
        if (line % 16 == 0 && line >= rows) break;
        const T *row = from.x.data + __shfl_sync(~0u, tokens[line / 32], line % 32 + lane / 8) * from.x.row + column;
#pragma unroll
        for (int step = 0; step < Steps; ++step)
          cp_async_16(to + step * Tile::bytes + Tile::offset(line % 8 + lane / 8, along) + line / 8 * 1024,
                      row + 64 * step, min(max(k - column - 64 * step, 0), 8) * 2);
      }
      cp_async_commit(), cp_async_wait(), fence_proxy_async();
      pipeline.full[state.stage].arrive();
    }
  }
};

}  // namespace gk
