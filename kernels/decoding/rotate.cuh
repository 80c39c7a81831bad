// Takes rows of queries, keys and values. Normalises each head of the first two if there are weights for that, rotates
// it by its position and rounds it once. The queries go to `q`, and the keys and values to their slots of the caches.
//
// A team of Lanes takes a head in vectors. A vector's partners in the other half are another lane's, and so come from
// the same request or from L1.
//
// Limited by memory bandwidth.
#pragma once
#include "common/kernel.cuh"
#include "common/math.cuh"
#include "common/team.cuh"
#include "common/vector.cuh"

namespace gk {

template <class Config> struct RotateAndCache : Config {
  using Config::Threads, Config::Lanes, Config::VectorWidth, Config::Dim, Config::Half, Config::Normed;
  using T = typename Config::Element;
  using Run = Vec<f32, VectorWidth>;

  static constexpr int threads = Threads;

  struct Norm {
    const T *weight;
    f64 eps, offset;
  };

  struct Params {
    T *q, *k_cache, *v_cache;
    const T *qkv;
    const f32 *cos, *sin;
    const i32 *table, *ends, *owners;
    Norm q_norm, k_norm;
    i64 cos_step, sin_step, heads, kv_heads, page_size, most_pages, has_owners;
  };

  template <class From> __device__ static Run read(const From *from) {
    auto run = load_aligned<VectorWidth>(from);
    Run wide;
#pragma unroll
    for (int i = 0; i < VectorWidth; ++i) wide.at[i] = convert<f32>(run.at[i]);
    return wide;
  }

  __device__ static f32 sum_of_squares(const T *head, int first) {
    f32 sum = 0;
    for (int column = first; column < Dim; column += Lanes * VectorWidth) {
      Run x = read(head + column);
#pragma unroll
      for (int i = 0; i < VectorWidth; ++i) sum = fma(x.at[i], x.at[i], sum);
    }
    return LaneReduction<Lanes>::reduce(sum, [](f32 a, f32 b) { return a + b; });
  }

  __device__ static void run(const Params &p) {
    i64 row = blockIdx.x;
    int heads = p.heads, kv_heads = p.kv_heads, all = heads + 2 * kv_heads;
    int head = (blockIdx.y * Threads + threadIdx.x) / Lanes, first = threadIdx.x % Lanes * VectorWidth;
    bool is_query = head < heads, is_value = head >= heads + kv_heads;
    const T *from = p.qkv + (row * all + min(head, all - 1)) * Dim;
    const T *weight = is_query ? p.q_norm.weight : p.k_norm.weight;
    i32 end = p.ends[row];
    f32 factor = 1, offset = is_query ? p.q_norm.offset : p.k_norm.offset;
    if constexpr (Normed)
      factor = inverse_root(sum_of_squares(from, first) / int(Dim) + f32(is_query ? p.q_norm.eps : p.k_norm.eps));
    if (head >= all || (end == 0 && !is_query)) return;

    u32 position = max(end - 1, 0), page_size = p.page_size;
    T *to = p.q + (row * heads + head) * Dim;
    if (!is_query) {
      i64 page = p.table[(p.has_owners ? p.owners[row] : row) * p.most_pages + position / page_size];
      i64 kv_head = head - heads - (is_value ? kv_heads : 0);
      to = (is_value ? p.v_cache : p.k_cache) + ((page * page_size + position % page_size) * kv_heads + kv_head) * Dim;
    }
    auto normed = [&](int column) {
      Run x = read(from + column);
      if (Normed && !is_value) {
        Run scales = read(weight + column);
#pragma unroll
        for (int i = 0; i < VectorWidth; ++i) x.at[i] *= factor * (scales.at[i] + offset);
      }
      return x;
    };
    for (int column = first; column < Dim; column += Lanes * VectorWidth) {
      Run x = normed(column);
      if (!is_value && column < 2 * Half) {
        bool low = column < Half;
        int pair = low ? column : column - Half;
        Run partner = normed(low ? column + Half : pair);
        Run cos = read(p.cos + position * p.cos_step + pair), sin = read(p.sin + position * p.sin_step + pair);
#pragma unroll
        for (int i = 0; i < VectorWidth; ++i)
          x.at[i] = fma(x.at[i], cos.at[i], (low ? -partner.at[i] : partner.at[i]) * sin.at[i]);
      }
      store<aligned>(to + column, x);
    }
  }
};

}  // namespace gk
