// Writes a quantised weight's values: (code - zero) * scale.
//
// A block decodes one step of a slab into shared memory, and writes it a row at a time. Limited by instructions.
#pragma once
#include "common/kernel.cuh"
#include "quantized/weight.cuh"

namespace gk {

template <class Config> struct Dequantize {
  using W = QuantizedWeight<Config>;
  static constexpr int threads = 256;
  using T = typename Config::Dense;
  using Params = ConversionParams<Config>;

  __device__ static void run(const Params &p) {
    __shared__ T values[64][68];
    auto tile = p.tiles.locate(blockIdx.x);
    auto place = p.batch.locate(tile.matrix);
    p.w.template for_each_value<threads>(p.w.slab(place.offset[0], tile.row), tile.column,
                                         [&](auto at, auto value) { values[at.row][at.column] = convert<T>(value); });
    __syncthreads();
    i64 first_row = i64(tile.row) * 64, stored = i64(tile.column) * 64 + threadIdx.x % 64;
    if (stored >= p.w.k) return;
    T *to = p.dense.at(first_row, p.order(stored, p.w.k)) + place.offset[1];
    int rows = min(p.w.n - first_row, i64(64));
#pragma unroll 4
    for (int row = threadIdx.x / 64; row < rows; row += threads / 64)
      to[row * p.dense.row] = values[row][threadIdx.x % 64];
  }
};

}  // namespace gk
