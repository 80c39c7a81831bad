// Turns logits into float32 scores: the softcap, then the repetition penalty, then no stop token for a sequence that is
// too short. A row whose slot is negative is padding, or in the middle of a prompt.
//
// A block takes Threads * Unroll tokens of a row. Limited by memory bandwidth.
#pragma once
#include "common/kernel.cuh"
#include "common/math.cuh"

namespace gk {

template <class Config> struct AdjustLogits : Config {
  using Config::Threads, Config::Unroll, Config::Capped, Config::Penalized, Config::Scatters;
  using T = typename Config::Element;

  static constexpr int threads = Threads;

  struct Params {
    f32 *scores;
    const T *logits;
    const i32 *slots;
    const u32 *seen;
    const f32 *penalties;
    const i32 *lengths, *min_lengths, *stops;
    i64 pitch, vocabulary, words, most_stops;
    f64 softcap;
  };

  __device__ static void run(const Params &p) {
    i64 row = blockIdx.x, slot = p.slots[row];
    int first = blockIdx.y * Threads * Unroll + threadIdx.x, last = p.vocabulary - 1;
    if (Scatters && slot < 0) return;
    int stops = p.most_stops && p.lengths[row] < p.min_lengths[row] ? p.most_stops : 0;
    f32 x[Unroll], cap = p.softcap;
#pragma unroll
    for (int i = 0; i < Unroll; ++i) x[i] = convert<f32>(p.logits[row * p.pitch + min(first + i * Threads, last)]);
#pragma unroll
    for (int i = 0; i < Unroll; ++i) {
      int token = min(first + i * Threads, last);
      if constexpr (Capped) x[i] = cap * tanhf(x[i] / cap);
      if (Penalized && slot >= 0 && p.seen[slot * p.words + token / 32] >> token % 32 & 1)
        x[i] = x[i] < 0 ? x[i] * p.penalties[row] : x[i] / p.penalties[row];
    }
    for (int j = 0; j < stops; ++j) {
      i32 stop = p.stops[row * p.most_stops + j];
#pragma unroll
      for (int i = 0; i < Unroll; ++i)
        if (first + i * Threads == stop) x[i] = -infinity<f32>();
    }
#pragma unroll
    for (int i = 0; i < Unroll; ++i)
      if (first + i * Threads <= last) p.scores[(Scatters ? slot : row) * p.vocabulary + first + i * Threads] = x[i];
  }
};

}  // namespace gk
