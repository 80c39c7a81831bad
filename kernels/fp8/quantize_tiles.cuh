// Quantises to FP8 in blocks of any shape. A block of threads holds a tile of 128 by 128 in registers, a thread 8
// columns of 8 rows, and finds the largest magnitude along its rows if AcrossColumns, and down its columns if
// AcrossRows.
//
// Where a scale covers several tiles, one launch measures, by an atomic maximum in scratch, and a second one applies.
//
// Limited by memory bandwidth.
#pragma once
#include "common/tile_order.cuh"
#include "fp8/quantizer.cuh"

namespace gk {

enum Pass { only_pass, measuring, applying };

template <class Config> struct QuantizeTiles : Config {
  using Config::AcrossRows, Config::AcrossColumns, Config::Step, Config::Vectors;
  using typename Config::Element, typename Config::Fp8;

  static constexpr int threads = 256, side = 128;
  static constexpr int rows = AcrossRows ? 1 : 8, columns = AcrossColumns ? 1 : 8;  // of a thread's scales
  using Run = Runs<Vectors>;

  struct Params {
    Matrices<Fp8> codes;
    Matrices<f32> scales;  // here and in `largest`, a stride is zero along an axis that one block covers
    Matrices<u32> largest;
    Matrices<const Element> x;
    i64 m, k;
    TileScheduler tiles;
  };

  __device__ static void measure(const Vec<Element, 8> (&runs)[8], u32 (&largest)[rows][columns]) {
#pragma unroll
    for (int n = 0; n < 8 * columns; ++n) {
      int i = n / columns, j = n % columns;
      largest[i % rows][j] = max(largest[i % rows][j], AcrossColumns ? magnitude(runs[i]) : magnitude(runs[i].at[j]));
    }
    if constexpr (AcrossColumns) {
#pragma unroll
      for (auto &row : largest) row[0] = largest_among<16>(row[0]);
    }
    if constexpr (AcrossRows) {
      __shared__ u32 parts[columns][threads];
#pragma unroll
      for (int j = 0; j < columns; ++j) parts[j][threadIdx.x] = largest[0][j];
      __syncthreads();
#pragma unroll
      for (int n = 0; n < 16 * columns; ++n)
        largest[0][n / 16] = max(largest[0][n / 16], parts[n / 16][n % 16 * 16 + threadIdx.x % 16]);
    }
  }

  __device__ static void run(const Params &p) {
    auto tile = p.tiles.locate(blockIdx.x);
    u32 down = threadIdx.x / 16, along = threadIdx.x % 16 * 8;
    i64 row = i64(tile.row) * side + down, column = i64(tile.column) * side + along;
    int rows_left = min(p.m - row, i64(side)), columns_left = min(p.k - column, i64(8));
    auto left = [&](int i) { return 16 * i < rows_left ? columns_left : 0; };
    auto place = [&](const auto &array, int i, int j) {
      return array.at(tile.matrix, AcrossRows ? tile.row : row + 16 * i, AcrossColumns ? tile.column : column + j);
    };
    // Whether the tile leaves this scale to this thread.
    auto owns = [&](int i, int j) { return j < left(i) && !(AcrossRows && down) && !(AcrossColumns && along); };

    Vec<Element, 8> runs[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) runs[i] = Run::read(p.x.at(tile.matrix, row + 16 * i, column), p.x.column, left(i));
    u32 largest[rows][columns] = {};
    if constexpr (Step != applying) measure(runs, largest);
#pragma unroll
    for (int n = 0; n < rows * columns; ++n) {
      int i = n / columns, j = n % columns;
      if (Step == measuring && owns(i, j)) atomicMax(place(p.largest, i, j), largest[i][j]);
      if (Step == applying && j < left(i)) largest[i][j] = *place(p.largest, i, j);
    }
    if constexpr (Step != measuring) {
      bool first = !(tile.row && AcrossRows && !p.scales.row) && !(tile.column && AcrossColumns && !p.scales.column);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        Run::write_codes(p.codes.at(tile.matrix, row + 16 * i, column), p.codes.column, left(i), [&](int j) {
          Quantizer<Fp8> quantizer(largest[i % rows][j % columns]);
          if (i < rows && j < columns && first && owns(i, j)) *place(p.scales, i, j) = quantizer.scale;
          return quantizer.quotient(runs[i].at[j]);
        });
      }
    }
  }
};

}  // namespace gk
