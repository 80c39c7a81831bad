// Adds up each token's rows in the order of its experts: out = Σ weight * rows[position] + residual.
//
// A thread has a vector of the result, and Unroll rows of it in flight. Limited by memory bandwidth.
#pragma once
#include "common/index.cuh"
#include "common/kernel.cuh"

namespace gk {

template <class Config> struct Combine : Config {
  using Config::Width, Config::Unroll, Config::Weighted, Config::HasResidual;
  using T = typename Config::Element;
  using C = compute_t<T>;
  static constexpr int threads = 128;

  struct Params {
    Matrix<T> out;
    Matrix<const T> rows, residual;
    Matrix<const typename Config::Key> keys;
    Matrix<const i32> positions;
    Matrix<const typename Config::Weight> weights;
    i64 tokens, top_k, experts;
    Divisor vectors;
  };

  __device__ static void run(const Params &p) {
    auto index = typename Config::Index(blockIdx.x) * threads + threadIdx.x;
    i64 token = p.vectors.quotient(index), column = p.vectors.remainder(index) * Width;
    if (token >= p.tokens) return;
    Vec<C, Width> sums = {};
    Vec<T, Width> residual = {};
    if constexpr (HasResidual) residual = load_aligned<Width>(p.residual.at(token, column));
#pragma unroll 1
    for (int first = 0; first < p.top_k; first += Unroll) {
      int positions[Unroll];  // negative where there is nothing to read
      C weights[Unroll];
#pragma unroll
      for (int j = 0; j < Unroll; ++j) {
        int choice = min(first + j, int(p.top_k) - 1), position = *p.positions.at(token, choice);
        i64 key = *p.keys.at(token, choice);
        C weight = Weighted ? convert<C>(*p.weights.at(token, choice)) : 1;
        bool none = choice < first + j || key == p.experts,
             valid = u64(key) < u64(p.experts) && u32(position) < u32(p.tokens * p.top_k);
        positions[j] = valid && !none ? position : -1;
        weights[j] = none ? 0 : valid ? weight : C(__int_as_float(0x7fffffff));
      }
      Vec<T, Width> runs[Unroll] = {};
#pragma unroll
      for (int j = 0; j < Unroll; ++j)
        if (positions[j] >= 0) runs[j] = load_aligned<Width>(p.rows.at(positions[j], column));
#pragma unroll
      for (int j = 0; j < Unroll; ++j) {
#pragma unroll
        for (int i = 0; i < Width; ++i) sums.at[i] = fma(weights[j], convert<C>(runs[j].at[i]), sums.at[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < Width && HasResidual; ++i) sums.at[i] += convert<C>(residual.at[i]);
    store<aligned>(p.out.at(token, column), sums);
  }
};

}  // namespace gk
