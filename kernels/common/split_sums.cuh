// How the sums of a product whose k is split meet again.
#pragma once
#include "common/barrier.cuh"

namespace gk {

// Totals the sums of Ways sets of Threads in each of Blocks that lie Apart in a cluster, in a fixed order. Sums come in
// Pieces of four a thread. Each piece is sent to one set, which totals and finishes it.
//
// Sending needs no fence, and no block has to outlive another. Reading across the cluster would need both.
template <int Threads, int Ways, int Blocks, int Pieces, int Apart = 1> struct SplitSums {
  static constexpr int parts = Ways * Blocks, piece_bytes = Threads * sizeof(Vec<f32, 4>);
  static constexpr int bytes = (Pieces + Blocks - 1) / Blocks * parts * piece_bytes;  // of the room that they meet in

  __device__ static u32 block() { return blockIdx.x / Apart % Blocks; }

  // A cluster needs a Mailbox in each block. One thread readies it as the kernel starts.
  template <class Box> __device__ static void expect(Box &box) {
    if constexpr (Blocks > 1) box.init(), box.expect((Pieces + Blocks - 1 - block()) / Blocks * parts * piece_bytes);
  }

  // Each thread must have done with `room`. A cluster's other threads call the box's await_room.
  template <class Finish, class Box = void>
  __device__ static void total(void *room, const f32 *sums, Finish finish, Box *box = nullptr) {
    int way = Ways > 1 ? threadIdx.x / Threads : 0;
    auto place = [&](int piece, int part) {
      return static_cast<Vec<f32, 4> *>(room) + (piece / Blocks * parts + part - way) * Threads + int(threadIdx.x);
    };
    sync_threads(1, Threads * Ways);
    if constexpr (Blocks > 1) box->await_room();
#pragma unroll
    for (int i = 0; i < Pieces; ++i) {
      Vec<f32, 4> four{sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]},
          *to = place(i, block() * Ways + way);
      if constexpr (Blocks > 1) box->send(i % Blocks * Apart + blockIdx.x % Apart, to, four);
      else store_run(to->at, four);
    }
    if constexpr (Blocks > 1) box->await_mail();
    else sync_threads(1, Threads * Ways);
#pragma unroll
    for (int first = 0; first < Pieces; first += parts) {
      int piece = first + way * Blocks + block();
      if (piece >= Pieces) break;
      Vec<f32, 4> total = load_run<4>(place(first + way * Blocks, 0)->at);
#pragma unroll
      for (int i = 1; i < parts; ++i) {
        Vec<f32, 4> part = load_run<4>(place(first + way * Blocks, i)->at);
#pragma unroll
        for (int j = 0; j < 4; ++j) total.at[j] += part.at[j];
      }
      finish(piece, total.at);
    }
  }
};

}  // namespace gk
