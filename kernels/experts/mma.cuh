// A grouped product on mma.sync, for 16-bit x and dense or quantised weights, and the weights' gradient.
//
// It computes the transpose, so that an expert's few tokens lie along the instruction's N. A block has Slabs times 64
// outputs by TileRows tokens, and each of its four warps 16 outputs of every slab. All threads fill a cp.async
// pipeline, which gathers the tokens.
//
// Limited by memory bandwidth with few tokens an expert, and by shared memory's with many.
#pragma once
#include "common/copy.cuh"
#include "common/mma.cuh"
#include "common/promotion.cuh"
#include "experts/job.cuh"
#include "quantized/stage.cuh"

namespace gk {

// Loads SharedTiles of a matrix by a block of 128 threads. k is padded with zeros. Rows beyond the last are left as
// they were, which spoils only accumulators that lie beyond the result.
template <class T, class Tile> struct AsyncTileLoader {
  static constexpr int passes = Tile::k_major ? Tile::rows / 16 : 4 * Tile::atoms;
  const T *data;
  i64 pitch;
  int rows, depth;
  u32 sources[Tile::k_major ? passes : 1];  // the thread's rows of the matrix, or the tile's first

  template <class Source>
  __device__ AsyncTileLoader(const Matrix<const T> &m, int rows, int depth, Source source)
      : data(m.data), pitch(Tile::k_major ? m.row : m.column), rows(rows), depth(depth) {
#pragma unroll
    for (int i = 0; i < sizeof(sources) / 4; ++i)
      sources[i] = source(Tile::k_major ? min(16 * i + int(threadIdx.x / 8), rows - 1) : 0);
  }

  __device__ void load(u8 *to, int k) const {
    int line = threadIdx.x / 8, along = threadIdx.x % 8 * 8;
#pragma unroll
    for (int i = 0; i < passes; ++i) {
      if constexpr (Tile::k_major) {
        if (16 * i + line < rows)
          cp_async_16(to + Tile::offset(16 * i + line, along), data + sources[i] * pitch + k + along,
                      min(max(depth - k - along, 0), 8) * 2);
      } else {
        int row = i / 4 * 64 + along, later = i % 4 * 16 + line;
        cp_async_16(to + Tile::offset(row, later), data + min(k + later, depth - 1) * pitch + sources[0] + row,
                    k + later < depth ? min(max(rows - row, 0), 8) * 2 : 0);
      }
    }
  }
};

template <class Config> struct GroupedMma : Config {
  using Config::Quantized, Config::Slabs, Config::TileRows, Config::Steps, Config::Stages, Config::PromotionInterval;
  using Params = JobOf<Config>;
  using T = typename Config::Element;
  using X = SharedTile<T, TileRows, !Config::WeightGradient>;
  using W = SharedTile<T, 64 * Slabs, Config::KMajor>;
  static constexpr int threads = 128, columns = 64 * Steps;

  struct DenseStage {
    u8 x[Steps][X::bytes], w[Steps][W::bytes];
  };
  struct Packed {
    using T = typename Config::Element;
    using W = QuantizedWeight<Config>;
  };
  using Stage = pick<Quantized, QuantizedStage<Packed, Slabs, TileRows, Steps, Config::GroupSize>, DenseStage>;

  __device__ static void copy(u8 *to, const u8 *from, u32 bytes) {
    for (u32 at = threadIdx.x * 16; at < bytes; at += threads * 16) cp_async_16(to + at, from + at);
  }

  // Returns a function that starts loading the weights of a stage.
  template <class Tile> __device__ static auto weight_loader(const Params &job, const Tile &tile) {
    if constexpr (Quantized) {
      return [&](Stage &stage, int column) {
        typename Stage::Extent extent(job.weights.w, column);
#pragma unroll
        for (int i = 0; i < Slabs; ++i) {
          const u8 *slab = tile.w + i * job.weights.w.slab_stride;
          if (64 * i >= tile.outputs) break;
          copy(stage.codes[i], slab + extent.codes, extent.code_bytes);
          copy(stage.records[i], slab + extent.records, extent.record_bytes);
        }
      };
    } else {
      AsyncTileLoader<T, W> w(tile.w, tile.outputs, tile.depth, [](int row) { return row; });
      return [w](Stage &stage, int column) {
#pragma unroll
        for (int step = 0; step < Steps; ++step) w.load(stage.w[step], column + 64 * step);
      };
    }
  }

  __device__ static void fragments(const Params &job, const Stage &stage, int column, int slab, int step,
                                   Vec<u32, 4> (&a)[4]) {
    if constexpr (Quantized) {
      typename Stage::Decoder decoder;
      stage.template decode<true>(job.weights.w, column, slab, step, decoder, a);
      if (int remaining = int(job.k) - column - 64 * step; remaining < 64) Stage::trim(a, remaining);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = W::fragment(stage.w[step], 64 * slab + threadIdx.x / 32 * 16, 16 * i);
    }
  }

  __device__ static void run(const Params &job) {
    if (!job.has(blockIdx.x)) return;
    Stage *stages = reinterpret_cast<Stage *>(aligned_shared());
    auto tile = job.template product<64 * Slabs>(blockIdx.x);
    AsyncTileLoader<T, X> x(tile.x.x, tile.tokens, tile.depth, [&](int row) { return tile.x.token(tile.first + row); });
    auto load_weights = weight_loader(job, tile);
    auto load = [&](int number) {
      if (int column = number * columns; column < tile.depth) {
        Stage &stage = stages[u32(number) % Stages];
        load_weights(stage, column);
#pragma unroll
        for (int step = 0; step < Steps; ++step) x.load(stage.x[step], column + 64 * step);
      }
      cp_async_commit();
    };
#pragma unroll 1
    for (int i = 0; i < Stages - 1; ++i) load(i);

    f32 acc[Slabs][TileRows / 2] = {};
    Totals<f32, Slabs * TileRows / 2, PromotionInterval, true> totals;
#pragma unroll 1
    for (int number = 0; number * columns < tile.depth; ++number) {
      cp_async_wait<Stages - 2>(), __syncthreads();
      load(number + Stages - 1);
      const Stage &stage = stages[u32(number) % Stages];
#pragma unroll
      for (int step = 0; step < Steps; ++step) {
        Vec<u32, 4> a[Slabs][4];
#pragma unroll
        for (int slab = 0; slab < Slabs; ++slab) fragments(job, stage, number * columns, slab, step, a[slab]);
#pragma unroll
        for (int i = 0; i < 4 * TileRows / 16; ++i) {
          int k = i / (TileRows / 16), token = i % (TileRows / 16) * 16;
          Vec<u32, 4> b = X::fragment(stage.x[step], token, 16 * k);
#pragma unroll
          for (int slab = 0; slab < Slabs; ++slab) mma<T>(acc[slab] + token / 2, a[slab][k], b);
        }
      }
      if (totals.due(number + 1)) totals.promote(acc[0]);
    }
    totals.finish(acc[0]);
#pragma unroll
    for (int slab = 0; slab < Slabs; ++slab)
      tile.template store<TileRows, Quantized, Config::Paired>(64 * slab + threadIdx.x / 32 * 16, acc[slab]);
  }
};

}  // namespace gk
