// The last part of a router: each token's TopK experts, and their weights. Those are the softmax of all the logits or,
// if they are Normalized, of the chosen ones alone. Of equal logits the first wins, and NaN beats any number. A row
// that ends at 0 is padding, and gets no expert, so that no weights are read for it.
//
// A warp takes a token, and finds the greatest logit TopK times. Limited by latency.
#pragma once
#include "common/kernel.cuh"
#include "common/ordered.cuh"
#include "common/team.cuh"

namespace gk {

template <class Config> struct ExpertChoice {
  static constexpr int Experts = Config::Experts, TopK = Config::TopK, per_lane = (Experts + 31) / 32;

  i32 *experts;
  f32 *weights;
  const i32 *ends;

  __device__ static u32 greatest(u32 x) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(~0u, x);
#else
    return LaneReduction<32>::reduce(x, [](u32 a, u32 b) { return max(a, b); });
#endif
  }

  // By a whole warp, which has read the row's end.
  template <class Logit> __device__ void choose(i64 row, i32 end, Logit logit_of) const {
    int lane = threadIdx.x % 32;
    f32 logits[per_lane];
    u32 keys[per_lane];  // zero, which is below every float's, once an expert is out of the running
#pragma unroll
    for (int i = 0; i < per_lane; ++i) logits[i] = logit_of(min(32 * i + lane, Experts - 1));
#pragma unroll
    for (int i = 0; i < per_lane; ++i) keys[i] = 32 * i + lane < Experts ? ordered<f32>(bit_cast<u32>(logits[i])) : 0;

    u32 own_key = 0, own_expert = 0;  // lane i keeps the i-th choice
#pragma unroll 1
    for (int choice = 0; choice < TopK; ++choice) {
      u32 key = 0, expert = 0;
#pragma unroll
      for (int i = 0; i < per_lane; ++i)
        if (keys[i] > key) key = keys[i], expert = 32 * i + lane;
      u32 best = greatest(key), winner = ~greatest(key == best ? ~expert : 0);
#pragma unroll
      for (int i = 0; i < per_lane; ++i)
        if (winner == 32 * i + lane) keys[i] = 0;
      if (lane == choice) own_key = best, own_expert = winner;
    }

    f32 own = bit_cast<f32>(from_ordered<f32>(own_key)), top = __shfl_sync(~0u, own, 0);
    f32 weight = lane < TopK ? expf(own - top) : 0, total = Config::Normalized ? weight : 0;
#pragma unroll
    for (int i = 0; i < per_lane && !Config::Normalized; ++i)
      if (32 * i + lane < Experts) total += expf(logits[i] - top);
    total = LaneReduction<32>::sum(total);
    if (lane >= TopK) return;
    experts[row * TopK + lane] = end ? own_expert : Experts;
    weights[row * TopK + lane] = end ? divide(weight, total) : 0;
  }
};

template <class Config> struct ChooseExperts : Config {
  using T = typename Config::Element;

  static constexpr int threads = Config::Threads;

  struct Params {
    ExpertChoice<Config> choice;
    const T *logits;
    i64 pitch, rows;
  };

  __device__ static void run(const Params &p) {
    i64 row = blockIdx.x * (threads / 32) + threadIdx.x / 32;
    if (row >= p.rows) return;
    p.choice.choose(row, p.choice.ends[row],
                    [&](int expert) { return convert<f32>(p.logits[row * p.pitch + expert]); });
  }
};

}  // namespace gk
