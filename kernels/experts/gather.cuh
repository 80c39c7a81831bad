// Gathers a tile's rows of x into the stages of a TMA pipeline, by cp.async, since Hopper's TMA cannot.
//
// Three warps take the stages in turn. Each waits for its own copies and then fences them for wgmma, so it holds up no
// other stage meanwhile. There must be as many stages as warps, or one could mistake an older phase for its own.
#pragma once
#include "common/tma.cuh"
#include "experts/job.cuh"

namespace gk {

constexpr int gather_warps = 3;

// A stage has Steps of K-major tiles of Rows. Its full mbarrier counts the 32 lanes. RaggedK says that k ends inside
// one.
template <class T, int Rows, int Steps, bool RaggedK, class Mainloop> struct RowGather {
  using Tile = SharedTile<T, Rows, true>;
  typename Mainloop::State state;
  int turn;  // the stages until this warp's next

  __device__ explicit RowGather(int warp) : turn(warp) {}

  // Loads all of k for `rows` from `first` on. tiles_of(stage) is where they go. Rows beyond hold anything.
  template <bool Sorted, class TilesOf>
  __device__ void load_tile(const Tokens<T, Sorted> &from, int first, int rows, int k, Mainloop &pipeline,
                            TilesOf tiles_of) {
    int lane = threadIdx.x % 32, along = lane % 8 * 8;
    // In 16 bytes, which leaves one instruction besides each copy. Go checks that they fit.
    u32 own[(Rows + 31) / 32] = {}, offsets[Rows / 4];
#pragma unroll
    for (int i = 0; i < Rows && rows > 0; i += 32) own[i / 32] = from.token(first + min(i + lane, rows - 1));
#pragma unroll
    for (int i = 0; i < Rows / 4; ++i)
      offsets[i] = __shfl_sync(~0u, own[i / 8] * u32(from.x.row / 8), i % 8 * 4 + lane / 8);
#pragma unroll 1
    for (int column = along; column - along < k; column += 64 * Steps, state.advance()) {
      if (turn-- > 0) continue;
      turn = gather_warps - 1;
      pipeline.empty[state.stage].wait(state.phase ^ 1);
      u32 places[] = {Tile::offset(lane / 8, along), Tile::offset(4 + lane / 8, along)};
      asm volatile("" : "+r"(places[0]), "+r"(places[1]));  // or the compiler keeps every line's, and spills
      u8 *to = tiles_of(state.stage);
      auto start = reinterpret_cast<const Vec<T, 8> *>(from.x.data + column);
#pragma unroll
      for (int line = 0; line < Rows; line += 4) {
        if ((line % 64 == 0 || line == 8 || line == 32) && line >= rows) break;
#pragma unroll
        for (int step = 0; step < Steps; ++step)
          cp_async_16(to + places[line / 4 % 2] + (step * Tile::bytes + line / 8 * 1024),
                      start + offsets[line / 4] + 8 * step, RaggedK ? min(max(k - column - 64 * step, 0), 8) * 2 : 16);
      }
      cp_async_commit(), cp_async_wait(), fence_proxy_async();
      pipeline.full[state.stage].arrive();
    }
  }
};

}  // namespace gk
