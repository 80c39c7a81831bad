// A grouped product on the CUDA cores, for any type, layout and quantisation.
//
// A block has 64 tokens by 64 outputs, and a thread 4 by 4 of them. Operands pass through shared memory, where a
// quantised weight is decoded. Limited by shared memory's bandwidth.
#pragma once
#include "common/promotion.cuh"
#include "experts/job.cuh"

namespace gk {

template <class Config> struct GroupedTiled : Config {
  using Config::Quantized;
  using Params = JobOf<Config>;
  using T = typename Config::Element;
  using C = compute_t<T>;
  using Line = C[68];  // one k of a tile's rows
  static constexpr int threads = 256, resident = 1, tile_k = 32, held = Quantized ? 64 : tile_k;

  struct Shared {
    Line w[held], x[tile_k];
    u32 tokens[64];
  };

  // Threads run along whichever axis of the matrix is contiguous.
  template <class Row, class Column>
  __device__ static void load(Line *to, const Matrix<const T> &from, int rows, int columns, Row row_of,
                              Column column_of) {
    bool along_k = from.row != 1;
#pragma unroll
    for (int i = threadIdx.x; i < 64 * tile_k + threadIdx.x; i += threads) {
      int row = along_k ? i / tile_k : i % 64, k = along_k ? i % tile_k : i / 64;
      to[k][row] = row < rows && k < columns ? convert<C>(*from.at(row_of(row), column_of(k))) : 0;
    }
  }

  __device__ static void run(const Params &job) {
    if (!job.has(blockIdx.x)) return;
    Shared &s = *reinterpret_cast<Shared *>(dynamic_shared);
    auto tile = job.template product<64>(blockIdx.x);
    if (threadIdx.x < tile.tokens) s.tokens[threadIdx.x] = tile.x.token(tile.first + threadIdx.x);
    int token = threadIdx.x / 16 * 4, output = threadIdx.x % 16 * 4;
    C acc[16] = {};
    Totals<C, 16, 1, false> totals;
    for (int first = 0; first < tile.depth; first += tile_k) {
      auto stored = [&](int k) { return first + k; };
      auto token_of = [&](int row) { return s.tokens[row]; };
      __syncthreads();
      if constexpr (Quantized) {
        auto hold = [&](auto at, auto value) { s.w[at.column][at.row] = convert<C>(convert<T>(value)); };
        if (first % held == 0) job.weights.w.template for_each_value<threads>(tile.w, first / held, hold);
        load(s.x, tile.x.x, tile.tokens, tile.depth - first, token_of,
             [&](int k) { return job.weights.order(stored(k), tile.depth); });
      } else {
        load(s.w, tile.w, tile.outputs, tile.depth - first, [](int row) { return row; }, stored);
        load(s.x, tile.x.x, tile.tokens, tile.depth - first, token_of, stored);
      }
      __syncthreads();
      if (token >= tile.tokens) continue;
#pragma unroll 8
      for (int k = 0; k < tile_k; ++k) {
        Vec<C, 4> x = load_run<4>(s.x[k] + token), w = load_run<4>(s.w[first % held + k] + output);
#pragma unroll
        for (int i = 0; i < 16; ++i) acc[i] = fma(x.at[i / 4], w.at[i % 4], acc[i]);
      }
      totals.promote(acc);
    }
    totals.finish(acc);
#pragma unroll
    for (int i = 0; i < 16; ++i)
      if (token + i / 4 < tile.tokens && output + i % 4 < tile.outputs)
        *tile.out.at(token + i / 4, output + i % 4) = convert<T>(acc[i] + tile.bias_of(output + i % 4));
  }
};

}  // namespace gk
