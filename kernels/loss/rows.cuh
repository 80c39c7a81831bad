// The cross entropy of each row of logits, and its gradient, which may take the logits' place:
//
//   loss = log(sum(exp(z))) - (1 - smoothing) z[target] - smoothing mean(z)
//   gradient = factor (softmax(z) - (1 - smoothing) onehot(target) - smoothing / classes)
//
// If Capped, z is softcap tanh(logits / softcap). A cluster takes a row, and each thread holds a batch of Unroll
// vectors in registers, so that the row is read once. Of a longer row, all batches but the last are read again, the
// latest first.
//
// Limited by memory bandwidth.
#pragma once
#include "common/cluster.cuh"
#include "common/index.cuh"
#include "common/kernel.cuh"
#include "common/team.cuh"
#include "common/vector.cuh"

namespace gk {

template <class Config> struct CrossEntropyRows : Config {
  using Config::Capped, Config::Gradient, Config::Rank, Config::Resident, Config::Threads, Config::Unroll;
  using Config::VectorWidth;  // above 1, a row is dense, and its gradient is aligned as it is
  using typename Config::Element, typename Config::Target;
  using T = compute_t<Element>;
  static constexpr bool paired = is_half<Element> && VectorWidth > 1;
  using Run = pick<paired, Vec<u32, (VectorWidth + 1) / 2>, Vec<Element, VectorWidth>>;
  using Warp = LaneReduction<32>;
  static constexpr int threads = Threads, resident = Resident;  // a launch may have fewer threads

  struct Params {
    const Element *logits;
    Element *gradient;
    const Target *targets;
    T *losses;
    const T *grads, *count;  // factor = scale * grad / count
    i64 has_losses, has_grads, has_count;
    i64 classes, logits_step, gradient_step, ignore_index, cluster;
    f64 scale, smoothing, softcap, inverse_classes;
    Walk<Rank, 5> rows;  // of the first five
  };

  // Of some logits: the greatest, the sum of exp(z - max), and the sum of z.
  struct alignas(16) Summary {
    T max, sum, total;

    __device__ T shift() const { return max == -infinity<T>() ? 0 : max; }
    __device__ void raise(T to) {
      T before = max;
      max = fmax(max, to), sum *= exponential<Element>(before - shift(), T(1));
    }
    __device__ void add(T z) { sum += exponential<Element>(z - shift(), T(1)), total += z; }
    __device__ void merge_in_warp() { raise(Warp::max(max)), sum = Warp::sum(sum), total = Warp::sum(total); }
  };

  struct Cap {
    T limit, inverse;

    __device__ T operator()(T logit) const { return Capped ? product(limit, tanh(logit * inverse)) : logit; }
    __device__ T slope(T logit) const {
      T t = tanh(logit * inverse);
      return Capped ? fma(-t, t, T(1)) : 1;
    }
  };

  __device__ static T factor_of(const Params &p, i64 offset) {
    T factor = p.has_grads ? p.grads[offset] * T(p.scale) : T(p.scale);
    if (p.has_count) factor = divide(factor, *p.count);
    return factor;
  }

  // The loss, less log(row.sum).
  __device__ static T below_max(const Params &p, const Summary &row, T of_target, T smoothing) {
    T loss = row.max - of_target;
    if (smoothing != 0) loss = (1 - smoothing) * loss + smoothing * (row.max - row.total * T(p.inverse_classes));
    return loss;
  }

  // The blocks of a cluster must meet again before any ends.
  __device__ static Summary merge_in_row(Summary mine, const Cluster &cluster) {
    __shared__ Summary of_warps[Threads / 32];
    u32 lane = threadIdx.x % 32, warps = blockDim.x / 32;
    mine.merge_in_warp();
    if (lane == 0) of_warps[threadIdx.x / 32] = mine;
    cluster.sync();
    Summary row = {-infinity<T>(), 0, 0};
#pragma unroll 1
    for (u32 i = lane; i < warps * cluster.blocks; i += 32) {
      const Summary &own = of_warps[i >> __ffs(cluster.blocks) - 1];
      Summary part = cluster.blocks > 1 ? cluster.read(i & cluster.blocks - 1, own) : own;
      row.raise(part.max), part.raise(row.max);
      row.sum += part.sum, row.total += part.total;
    }
    row.merge_in_warp();
    return row;
  }

  __device__ static void run(const Params &p) {
    Cluster cluster(p.cluster);
    auto place = p.rows.locate(cluster.number());
    const Element *logits = p.logits + place.offset[0];
    Element *gradient = p.gradient + place.offset[1];
    i64 from_step = VectorWidth > 1 ? 1 : p.logits_step, to_step = VectorWidth > 1 ? 1 : p.gradient_step;

    // A warp's vectors are neighbours. The elements before the first aligned one and after the last go to a thread
    // each.
    int classes = p.classes, thread = cluster.rank * blockDim.x + threadIdx.x;
    int head = min(int(-(reinterpret_cast<u64>(logits) / sizeof(Element)) % VectorWidth), classes);
    int end = classes - (classes - head) % VectorWidth, loose = thread < head ? thread : end + thread - head;
    constexpr int apart = 32 * VectorWidth;
    int first = head + thread / 32 * Unroll * apart + thread % 32 * VectorWidth;
    int stride = cluster.blocks * blockDim.x * Unroll * VectorWidth;

    Run held[Unroll];
    auto load_batch = [&](int column) {
#pragma unroll
      for (int i = 0; i < Unroll; ++i)
        if (column + i * apart < end)
          held[i] = bit_cast<Run>(load_aligned<VectorWidth>(logits + (i64(column) + i * apart) * from_step));
    };
    load_batch(first);
    T loose_logit = loose < classes ? convert<T>(logits[loose * from_step]) : 0;
    i64 target = p.targets[place.offset[2]];
    bool ignored = target == p.ignore_index, valid = u64(target) < classes;
    T target_logit = valid ? convert<T>(logits[target * from_step]) : 0;
    T factor = factor_of(p, place.offset[4]);

    Cap cap = {T(p.softcap), Capped ? divide(T(1), T(p.softcap)) : 0};
    Summary mine = {-infinity<T>(), 0, 0};
    if (loose < classes) mine.raise(cap(loose_logit)), mine.add(cap(loose_logit));
    int column = first;
#pragma unroll 1
    for (;; load_batch(column += stride)) {
      T top = -infinity<T>();
#pragma unroll
      for (int i = 0; i < Unroll; ++i)
        if (column + i * apart < end) each(held[i], [&](int, T logit) { top = fmax(top, logit); });
      if (column < end) mine.raise(cap(top));
      Summary batch = {mine.max, 0, 0};
#pragma unroll
      for (int i = 0; i < Unroll; ++i)
        if (column + i * apart < end) each(held[i], [&](int, T logit) { batch.add(cap(logit)); });
      mine.sum += batch.sum, mine.total += batch.total;
      if (end - column <= stride) break;
    }
    Summary row = merge_in_row(mine, cluster);
    cluster.arrive();

    T smoothing = p.smoothing, nan = infinity<T>() - infinity<T>();
    if (thread == 0 && p.has_losses) {
      T loss = below_max(p, row, cap(target_logit), smoothing);
      p.losses[place.offset[3]] = ignored ? 0 : valid ? loss + log(row.sum) : nan;
    }
    if constexpr (Gradient) {
      if (!valid) factor = nan;
      T weight = divide(factor, row.sum), level = factor * smoothing * T(p.inverse_classes);
      auto derivative = [&](T logit, T wanted) {
        return ignored ? 0 : fma(exponential<Element>(cap(logit) - row.max, T(1)), weight, -wanted) * cap.slope(logit);
      };
      int marked = valid ? target : -1;
      Element of_target = convert<Element>(derivative(target_logit, fma(factor, 1 - smoothing, level)));
      if (loose < classes)
        gradient[loose * to_step] = loose == marked ? of_target : convert<Element>(derivative(loose_logit, level));
#pragma unroll 1
      for (;; load_batch(column -= stride)) {
#pragma unroll
        for (int i = 0; i < Unroll; ++i) {
          if (column + i * apart >= end) continue;
          Vec<T, VectorWidth> values;
          each(held[i], [&](int j, T logit) { values.at[j] = derivative(logit, level); });
          store<aligned>(gradient + (i64(column) + i * apart) * to_step, values);
        }
        u32 beyond = marked - column;
        if (beyond < Unroll * apart && beyond % apart < VectorWidth && marked < end)
          gradient[marked * to_step] = of_target;
        if (column == first) break;
      }
    }
    cluster.wait();
  }

  // Visits a vector's elements. They are widened anew each time, or they would take twice the registers.
  template <class Visit> __device__ static void each(const Run &run, Visit visit) {
    if constexpr (paired) {
#pragma unroll
      for (int j = 0; j < VectorWidth; j += 2) {
        u32 word = run.at[j / 2];
        asm volatile("" : "+r"(word));
        visit(j, widen(Element{u16(word)}));
        visit(j + 1, same<Element, bf16> ? __uint_as_float(word & 0xffff0000) : widen(Element{u16(word >> 16)}));
      }
    } else {
#pragma unroll
      for (int j = 0; j < VectorWidth; ++j) visit(j, convert<T>(run.at[j]));
    }
  }
};

}  // namespace gk
