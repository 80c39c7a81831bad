// Ends a step. Posts each sequence's token to the host, and leaves the inputs as the next step of the same sequences
// needs them. A thread takes a sequence. Limited by latency.
#pragma once
#include "common/kernel.cuh"

namespace gk {

template <class Config> struct AdvanceSequences : Config {
  using Config::Threads;

  static constexpr int threads = Threads;

  struct Params {
    const i64 *drawn;
    const i32 *slots;
    const u64 *keys;
    i32 *outbox, *turns, *tokens, *last, *lengths;
    f64 *uniform;
    u32 *seen;
    i64 sequences, depth, pitch, words;
  };

  // As decoding.Mix in Go: SplitMix64.
  __device__ static u64 mix(u64 key, u64 counter) {
    u64 z = key + (counter + 1) * 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }

  __device__ static void run(const Params &p) {
    int i = blockIdx.x * Threads + threadIdx.x;
    if (i >= p.sequences) return;
    i32 slot = p.slots[i], drawn = p.drawn[i], turn = p.turns[i], length = p.lengths[i] + 1;
    u64 key = p.keys[i];
    if (slot < 0) return;
    i32 token = max(drawn, 0);  // the host refuses -1, but only after more steps have run
    p.outbox[turn * p.pitch + i] = drawn;
    p.turns[i] = turn + 1 == p.depth ? 0 : turn + 1;
    p.tokens[i] = p.last[slot] = token;
    p.lengths[i] = length;
    p.uniform[i] = f64(mix(key, length) >> 11) * 0x1p-53;
    if (p.words) p.seen[slot * p.words + token / 32] |= 1u << token % 32;
  }
};

}  // namespace gk
