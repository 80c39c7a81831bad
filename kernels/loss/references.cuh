// The work on each token before and after loss/exponentials.cuh, which needs a reference near the token's greatest
// logit before it knows any. bfloat16 has float32's range, so "near" is tens of nats, and the target's logit nearly
// always does:
//
//   guess   The target's logit, by a dot product, and the reference a little above it.
//   check   If another logit is too far above that, it becomes the reference, and the product runs again.
//   finish  The loss, the target's element of the gradient, and the factor that the row still lacks.
//
// A warp takes a token. Limited by latency.
#pragma once
#include "common/held.cuh"
#include "common/index.cuh"
#include "common/kernel.cuh"
#include "common/team.cuh"

namespace gk {

template <class Config> struct LossReferences : Config {
  using typename Config::Element, typename Config::Target;
  using Warp = LaneReduction<32>;
  static constexpr int threads = 128;
  enum Stage { guess, check, finish };

  // A row's sum then lies between exp(-margin) and classes * exp(headroom), which leaves range for x over that sum.
  static constexpr f32 margin = 20, headroom = 40;

  struct Params {
    Matrix<const Element> x, weight;  // aligned to 16 bytes
    Matrix<Element> gradient;
    const Element *bias;
    const Target *targets;
    const f32 *grads, *count;
    f32 *losses, *factors, *target_logits;
    Vec<u32, 2> *references;
    const Vec<f32, 2> *summaries;
    u32 *overflowed;
    i64 bias_step, target_step, grad_step, loss_step;
    i64 has_gradient, has_bias, has_grads, has_count, has_losses;
    i64 stage, tokens, inputs, classes, tiles, ignore_index;
  };

  __device__ static f32 logit(const Params &p, i64 token, i64 target) {
    const Element *x = p.x.at(token, 0), *weight = p.weight.at(target, 0);
    i64 lane = threadIdx.x % 32, whole = p.inputs / 8 * 8;
    f32 sum = whole + lane < p.inputs ? widen(x[whole + lane]) * widen(weight[whole + lane]) : 0;
#pragma unroll 4
    for (i64 k = lane * 8; k < whole; k += 32 * 8) {
      PackedVec<Element, 8> a, b;
      a.set(load_run<8>(x + k)), b.set(load_run<8>(weight + k));
      f32 part = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) part = fma(a[i], b[i], part);
      sum += part;
    }
    return Warp::sum(sum) + (p.has_bias ? widen(p.bias[target * p.bias_step]) : 0);
  }

  __device__ static void run(const Params &p) {
    i64 token = i64(blockIdx.x) * (threads / 32) + threadIdx.x / 32;
    if (token >= p.tokens) return;
    i64 target = p.targets[token * p.target_step];
    bool ignored = target == p.ignore_index, valid = !ignored && u64(target) < p.classes, leads = threadIdx.x % 32 == 0;
    if (p.stage == guess) {  // an infinite reference makes an ignored row zeros
      f32 own = valid ? logit(p, token, target) : ignored ? infinity<f32>() : infinity<f32>() - infinity<f32>();
      if (!leads) return;
      p.target_logits[token] = own, p.references[token] = {__float_as_uint(own + margin), valid ? u32(target) : ~0u};
      if (token == 0) *p.overflowed = 0;
      return;
    }

    f32 top = -infinity<f32>(), others = 0;
#pragma unroll 8
    for (i64 tile = threadIdx.x % 32; tile < p.tiles; tile += 32) {
      auto summary = load_run<2>(p.summaries[token * p.tiles + tile].at);
      top = fmaxf(top, summary.at[0]), others += summary.at[1];
    }
    top = Warp::max(top), others = Warp::sum(others);
    if (!leads) return;
    f32 reference = __uint_as_float(p.references[token].at[0]);
    if (p.stage == check) {
      if (top - reference > headroom) p.references[token].at[0] = __float_as_uint(top), atomicOr(p.overflowed, 1);
      return;
    }

    f32 below = reference - p.target_logits[token], own = expf(-below), sum = own + others;
    if (p.has_losses)
      p.losses[token * p.loss_step] = ignored ? 0 : others < own ? log1pf(others / own) : logf(sum) + below;
    if (!p.has_gradient) return;
    f32 factor = p.has_grads ? p.grads[token * p.grad_step] : 1;
    p.factors[token] = ignored ? 0 : (p.has_count ? factor / *p.count : factor) / sum;
    if (valid) *p.gradient.at(token, target) = narrow<Element>(-others);
  }
};

}  // namespace gk
