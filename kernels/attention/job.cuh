// The arrays of an attention call and the keys that each query sees, which every attention kernel takes alike.
// Go packs these structs in ops/attention.
#pragma once
#include "attention/dropout.cuh"
#include "common/head_scales.cuh"
#include "common/index.cuh"
#include "common/math.cuh"

namespace gk {

template <class T> struct Heads {
  T *data;
  i64 batch, head, row, column;  // strides, in elements

  __device__ T *at(i64 b, i64 h, i64 i, i64 j = 0) const { return data + b * batch + h * head + i * row + j * column; }
};

// Gives a head's coordinate along its tensor map's third axis.
struct MapStrides {
  i64 batch, head;

  __device__ int of(u32 b, u32 h) const { return b * u32(batch) + h * u32(head); }
};

// In one sequence, query i sees the keys from begin(i) up to end(i). Both rise with i, and end may be below begin.
// Under a causal mask query 0 sees `diagonal` keys.
template <class Index> struct VisibleRange {
  Index valid, diagonal, window;

  __device__ Index begin(Index i) const { return max(i + diagonal - window, Index(0)); }
  __device__ Index end(Index i) const { return min(i + diagonal, valid); }

  // Rounds a key down to where dropout's draws begin.
  __device__ Index on_draws(Index key) const { return begin(0) + (key - begin(0) & -16); }
};

template <class T> __device__ inline T not_a_number() { return __int_as_float(0x7fffffff); }

// The inverse of `exponential`.
template <class Stored, class T> __device__ inline T logarithm(T x) {
  if constexpr (is_half<Stored>) return __logf(x);
  else return log(x);
}

struct NoMask {};
enum Alignment { every_key, bottom_right, top_left };

// Each form of call adds to the one before it, and a kernel has no code for the later ones.
enum JobForm { plain_job, extended_job, packed_job, paged_job };

// out = softmax(scale q kᵀ + mask) v. A Mask of u8 is boolean.
template <class Config> struct PlainJob {
  using T = typename Config::Element;
  using Cache = typename Config::Cache;  // the type of k and v: T, or in pages FP8
  using Mask = typename Config::Mask;
  enum : bool {
    capped = Config::Capped,
    extended = JobForm(Config::Form) >= extended_job,
    ragged = JobForm(Config::Form) >= packed_job,
    paged = JobForm(Config::Form) == paged_job,
    drops = false
  };

  Heads<T> out;
  Heads<const T> q;
  Heads<const Cache> k, v;
  Heads<const Mask> mask;
  const u8 *lengths;
  i64 length_step, length_size;  // in bytes; the size is zero if there are none
  i64 queries, keys, head_dim, head_dim_v, alignment, window;
  Divisor group, kv_heads;  // `group` query heads share each KV head
  f64 scale;

  // The length's load is volatile and so bypasses L1: a kernel may read it before its PDL wait, and still see a later
  // write.
  template <class Index> __device__ VisibleRange<Index> visible(i64 batch) const {
    const u8 *length = lengths + batch * length_step;
    i64 given = keys;
    if (length_size == 4) given = *reinterpret_cast<const volatile i32 *>(length);
    if (length_size == 8) given = *reinterpret_cast<const volatile i64 *>(length);
    i64 valid = min(max(given, i64(0)), keys);
    i64 diagonal = alignment == top_left ? 1 : alignment == bottom_right ? valid - queries + 1 : valid;
    return {Index(valid), Index(diagonal), Index(window)};
  }

  template <class C> __device__ static C masked(C score, Mask entry) {
    if constexpr (same<Mask, u8>) return entry ? score : -infinity<C>();
    else return score + convert<C>(entry);
  }

  template <class C> __device__ C scaled(C product) const { return product * C(scale); }
};

// A job that may have a softcap, sinks and a log-sum-exp.
template <class Config> struct ExtendedJob : PlainJob<Config> {
  using T = typename Config::Element;

  f64 softcap;
  const u8 *sinks;
  i64 sink_step, sink_size;  // in bytes; the size is zero if there are none
  Heads<f32> lse;
  i64 has_lse;

  template <class C> __device__ C scaled(C product) const {
    C score = product * C(this->scale);
    return Config::Capped ? C(softcap) * tanh(divide(score, C(softcap))) : score;
  }

  // Returns what a row's accumulators are divided by, given its sum of exp(score - shift), or zero if it has seen no
  // key. A thread that `stores` also writes the row's log-sum-exp.
  template <class C> __device__ C finish_row(C shift, C row_sum, i64 batch, i64 head, i64 i, bool stores) const {
    C sink = -infinity<C>(), denominator = row_sum;
    if (sink_size) {
      const u8 *at = sinks + head * sink_step;
      sink = sink_size == sizeof(T) ? convert<C>(*reinterpret_cast<const T *>(at)) : *reinterpret_cast<const f32 *>(at);
      denominator = select(row_sum == 0, row_sum, row_sum + exponential<T>(sink - shift, C(1)));
    }
    if (has_lse) {
      shift = select(row_sum == 0, -infinity<C>(), shift);
      C top = fmax(shift, sink);
      top = select(top == -infinity<C>(), C(0), top);
      C below = select(sink == top, C(0), sink - top);  // both may be infinite
      C total = row_sum * exponential<T>(shift - top, C(1)) + exponential<T>(below, C(1));
      store_if(stores, lse.at(batch, head, i), f32(top + logarithm<T>(total)));
    }
    return denominator;
  }
};

template <class Config> struct RaggedJob;  // in attention/ragged.cuh

// A job whose keys and values are FP8 codes times their scales.
template <class Config> struct ScaledJob : RaggedJob<Config> {
  HeadScales k_scale, v_scale;
};

template <class Config>
using JobOfForm =
    pick<PlainJob<Config>::ragged, pick<is_fp8<typename Config::Cache>, ScaledJob<Config>, RaggedJob<Config>>,
         pick<PlainJob<Config>::extended, ExtendedJob<Config>, PlainJob<Config>>>;

template <class Config> using AttentionJob = pick<Config::Drops, DropoutJob<JobOfForm<Config>>, JobOfForm<Config>>;

// exp(score - row_max), which is zero while no key has been seen.
template <class C> __device__ inline C exp_below(C row_max, C score) {
  return exp(score - (row_max == -infinity<C>() ? 0 : row_max));
}

}  // namespace gk
