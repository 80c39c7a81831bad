// How projections/step.cuh loads a tile of a weight's rows into a pipeline stage, and reads it as A fragments.
//
// A stage has Steps of 64 columns. Each warp takes an equal run of them.
#pragma once
#include "common/tma.cuh"
#include "quantized/stage.cuh"

namespace gk {

// Each row is one bulk copy. A tile may have fewer than 16, so that the tiles go evenly into the SMs.
template <class Config> struct DenseTiles {
  using T = typename Config::Element;
  static constexpr int rows = Config::TileRows, columns = 64 * Config::Steps, producers = 4;

  const T *data[Config::Layers];
  i64 pitch[Config::Layers];

  struct Stage {
    alignas(16) T at[rows][columns + 8];  // padded against bank conflicts
  };
  struct Decoder {};

  // The tile's row in an accumulator fragment's upper or lower half.
  __device__ static int row_of(int half) { return threadIdx.x % 32 / 4 + 8 * half; }

  __device__ void prefetch_descriptors() const {}

  // By one thread of each producer warp, for the tile that starts at `row` of a layer's `outputs`.
  __device__ void load(Stage &stage, Mbarrier &full, int warp, int layer, int row, int outputs, int column) const {
    int valid = min(outputs - row, rows), bytes = 2 * min(Config::K - column, columns);
    full.arrive_expect_tx((valid + producers - 1 - warp) / producers * bytes);
#pragma unroll
    for (int first = 0; first < rows; first += producers)
      if (int i = first + warp; i < valid)
        bulk_load(stage.at[i], data[layer] + (row + i) * pitch[layer] + column, bytes, full, evict_first);
  }

  // Of a warp's step, which is the i-th from its first.
  __device__ void fragments(const Stage &stage, int, int first, int i, Decoder &, Vec<u32, 4> (&a)[4]) const {
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < 4; ++j)
      a[j] = ldmatrix(shared_address(&stage.at[min(lane % 16, rows - 1)][64 * (first + i) + 16 * j + lane / 16 * 8]));
  }
};

// A tile is a quarter of a slab, and so has 512 bytes of each piece, which a tensor map gathers. Records come whole.
// GroupSize divides a warp's columns, or is a multiple of a stage's. One for the whole row is rounded up to that.
template <class Config> struct QuantizedTiles {
  using T = typename Config::Element;
  using W = QuantizedWeight<Config>;
  static constexpr int rows = 16, columns = 64 * Config::Steps, group = Config::GroupSize, producers = 1;
  static constexpr int pieces = W::bits / 4, code_bytes = Config::K / 64 * W::step_bytes;

  TensorMap codes[Config::Layers];
  const u8 *data[Config::Layers];
  i64 pitch;  // of the slabs
  i64 common_zero;
  i64 padding[6 - Config::Layers];  // to the maps' alignment

  struct alignas(128) Stage {
    Vec<u32, 4> codes[Config::Steps * pieces][32];
    u8 records[(columns + group - 1) / group][W::record_bytes];
  };
  using Decoder = RowPairDecoder<T, W>;

  __device__ static int row_of(int half) { return threadIdx.x % 32 / 4 * 2 + half; }

  __device__ void prefetch_descriptors() const {
    if (threadIdx.x % 32 < Config::Layers) codes[threadIdx.x % 32].prefetch();
  }

  __device__ void load(Stage &stage, Mbarrier &full, int, int layer, int row, int, int column) const {
    u32 bytes = (min(Config::K - column, columns) + group - 1) / group * W::record_bytes;
    full.arrive_expect_tx(sizeof(stage.codes) + bytes);
    codes[layer].load(stage.codes, row % 64 * 16, column / 64 * pieces, row / 64, full, evict_first);
    bulk_load(stage.records, data[layer] + row / 64 * pitch + code_bytes + column / group * W::record_bytes, bytes,
              full);
  }

  __device__ void fragments(const Stage &stage, int row, int first, int i, Decoder &decoder,
                            Vec<u32, 4> (&a)[4]) const {
    Vec<u32, 4> words[pieces];
#pragma unroll
    for (int j = 0; j < pieces; ++j) words[j] = load_run<4>(stage.codes[(first + i) * pieces + j][threadIdx.x % 32].at);
#pragma unroll
    for (int pair = 0; pair < 16; ++pair) {
      if (int column = 64 * i + 4 * pair; column % group == 0)
        decoder.read(stage.records[64 * first / group + column / group], row % 64 / 2 + threadIdx.x % 32 / 4,
                     common_zero);
      a[pair / 4].at[pair % 4] = decoder.decode(words, pair);
    }
  }
};

}  // namespace gk
