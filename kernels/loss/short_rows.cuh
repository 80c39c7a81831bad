// The pass of loss/rows.cuh for many rows of few classes, where blocks could not start quickly enough for each to have
// one.
//
// Lanes neighbouring threads take turns along a row. For the gradient they read it again, from L1.
//
// Limited by memory bandwidth, or by instruction issue.
#pragma once
#include "loss/rows.cuh"

namespace gk {

template <class Config> struct CrossEntropyShortRows : CrossEntropyRows<Config> {
  using Base = CrossEntropyRows<Config>;
  using Base::Capped, Base::Gradient, Base::Lanes, Base::Threads, Base::Unroll;
  using typename Base::Cap, typename Base::Element, typename Base::Params, typename Base::Summary, typename Base::T;
  using Team = LaneReduction<Lanes>;

  __device__ static void run(const Params &p) {
    u32 number = blockIdx.x * (Threads / Lanes) + threadIdx.x / Lanes;
    bool present = number < p.rows.iterations;
    auto place = p.rows.locate(present ? number : 0);
    int classes = present ? p.classes : 0, lane = threadIdx.x % Lanes;
    auto batch_from = [&](int first) {
      return load<gathered, Unroll>(p.logits + place.offset[0] + first * p.logits_step, Lanes * p.logits_step,
                                    (classes - first + Lanes - 1) / Lanes);
    };
    i64 target = p.targets[place.offset[2]];
    bool ignored = target == p.ignore_index, valid = u64(target) < classes;
    int marked = valid ? target : -1;

    Cap cap = {T(p.softcap), Capped ? divide(T(1), T(p.softcap)) : 0};
    Summary row = {-infinity<T>(), 0, 0};
    T of_target = 0;
#pragma unroll 1
    for (int first = lane; first < classes; first += Lanes * Unroll) {
      auto logits = batch_from(first);
      T z[Unroll], top = -infinity<T>();
#pragma unroll
      for (int i = 0; i < Unroll; ++i) {
        z[i] = cap(convert<T>(logits.at[i]));
        if (first + i * Lanes < classes) top = fmax(top, z[i]);
        if (first + i * Lanes == marked) of_target = z[i];
      }
      row.raise(top);
      Summary batch = {row.max, 0, 0};
#pragma unroll
      for (int i = 0; i < Unroll; ++i)
        if (first + i * Lanes < classes) batch.add(z[i]);
      row.sum += batch.sum, row.total += batch.total;
    }
    row.raise(Team::max(row.max));
    row.sum = Team::sum(row.sum), row.total = Team::sum(row.total), of_target = Team::sum(of_target);

    T smoothing = p.smoothing, share = smoothing * T(p.inverse_classes), nan = infinity<T>() - infinity<T>();
    if (present && lane == 0 && p.has_losses)
      p.losses[place.offset[3]] = ignored ? 0
                                  : valid ? Base::below_max(p, row, of_target, smoothing) + log(row.sum)
                                          : nan;
    if constexpr (Gradient) {
      T factor = valid ? Base::factor_of(p, place.offset[4]) : nan, weight = divide(factor, row.sum);
#pragma unroll 1
      for (int first = lane; first < classes; first += Lanes * Unroll) {
        auto logits = batch_from(first);
#pragma unroll
        for (int i = 0, column = first; i < Unroll; ++i, column += Lanes) {
          T logit = convert<T>(logits.at[i]), wanted = factor * (column == marked ? 1 - smoothing + share : share);
          T slope = fma(exponential<Element>(cap(logit) - row.max, T(1)), weight, -wanted) * cap.slope(logit);
          if (column < classes)
            p.gradient[place.offset[1] + column * p.gradient_step] = convert<Element>(ignored ? 0 : slope);
        }
      }
    }
  }
};

}  // namespace gk
