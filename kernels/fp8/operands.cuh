// The operands of an FP8 product, a bᵀ, and their scales. Go packs the structs in ops/fp8.
//
// Either x or the weight may be A. Prepacked weights always are: their slabs of 64 rows are numbered in turn or, of a
// gate and up, alternately. A k-tile is 128 columns, and a strip is the 16 rows of A that go in one warp's fragment.
#pragma once
#include "common/index.cuh"
#include "common/panel.cuh"

// Expands an instruction for the types A and B, whose names it takes first.
#define GK_BY_FP8_TYPES(instruction, ...)                                              \
  if constexpr (same<A, e4m3> && same<B, e4m3>) instruction("e4m3.e4m3", __VA_ARGS__); \
  else if constexpr (same<A, e4m3>) instruction("e4m3.e5m2", __VA_ARGS__);             \
  else if constexpr (same<B, e4m3>) instruction("e5m2.e4m3", __VA_ARGS__);             \
  else instruction("e5m2.e5m2", __VA_ARGS__)

namespace gk {

// When an operand's scales are applied: once if they are the same along k, and otherwise to each k-tile's sums, by row
// or by one number for all the columns of an instruction.
enum Scaling { at_end, by_row, by_block };

// The scales of an operand whose rows are those of several matrices. A stride is zero along an axis that shares one.
struct Scales {
  const f32 *data;
  i64 matrix, row, column, shift;  // 2^shift rows are a block
  Divisor rows;                    // of a matrix

  __device__ const f32 *at(u32 i, int k_tile) const {
    return data + rows.quotient(i) * matrix + (rows.remainder(i) >> int(shift)) * row + k_tile * column;
  }
};

template <class Config> struct ScaledOperands {
  static constexpr bool packed = Config::Packed, gated = Config::Gated;
  static constexpr int tile_k = 128, slab_bytes = 64 * tile_k;  // of a k-tile
  static constexpr int second_row = packed ? 1 : 8;             // of a lane's two, from its first

  i64 m, n, k;
  Scales a_scales, b_scales;  // of prepacked weights, only `column` counts
  const u8 *weights[Config::Layers];
  i64 first_slab[Config::Layers];
  i64 slab_stride, code_bytes;

  __device__ int k_tiles() const { return u32(k + tile_k - 1) / tile_k; }

  __device__ int layer_of(u32 slab) const {
    if (gated) return slab % 2;
    int layer = 0;
#pragma unroll
    for (int i = 1; i < Config::Layers; ++i) layer += slab >= u32(first_slab[i]);
    return layer;
  }

  // A slab's number within its own weight.
  __device__ u32 own_number(u32 slab) const { return gated ? slab / 2 : slab - u32(first_slab[layer_of(slab)]); }

  __device__ const u8 *slab(u32 number) const { return weights[layer_of(number)] + own_number(number) * slab_stride; }

  // The bytes that a slab has of a k-tile. It may end after the first half.
  __device__ u32 bytes_in(int k_tile) const { return int(k) - k_tile * tile_k > 64 ? slab_bytes : slab_bytes / 2; }

  // A row beyond the operand gets the last one's.
  __device__ const f32 *a_scale(int row, int k_tile) const {
    u32 i = min(row, int(m) - 1);
    if constexpr (!packed) return a_scales.at(i, k_tile);
    else return reinterpret_cast<const f32 *>(slab(i / 64) + code_bytes) + k_tile * a_scales.column + i % 64;
  }
  __device__ const f32 *b_scale(int row, int k_tile) const { return b_scales.at(min(row, int(n) - 1), k_tile); }

  // The row of a tile that is first for this lane in a strip. The first 16 lanes have a gate's rows, and the others the
  // same of up.
  __device__ static u32 first_row(u32 strip) {
    u32 quad = threadIdx.x % 32 / 4;
    if (gated) return strip / 8 * 128 + quad / 4 * 64 + strip % 8 * 8 + quad % 4 * 2;
    return strip * 16 + quad * (packed ? 2 : 1);
  }

  // A fragment of a strip's step, 32 columns, is read from a tile in shared memory, and then arranged.
  //
  // The packing suits 16-bit fragments: a word has two columns of two rows, and a lane's four words are 8 columns
  // apart. So a lane takes two words from each of two lanes' places. Quads do that in different orders, which keeps
  // them off each other's banks.
  __device__ static Vec<u32, 4> read_fragment(const u8 *tile, u32 strip, int step) {
    if constexpr (!packed) return SharedTile<u16, 16, true>::fragment(tile, strip * 16, step * 16);
    u32 lane = threadIdx.x % 32, row = first_row(strip);
    u32 first = row / 64 * slab_bytes + row % 64 * 32 + lane % 2 * 32 + (lane & 2) * 2 + (lane & 8) * 2 + lane / 16 * 8;
    Vec<u32, 4> words;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      words.at[i] = *reinterpret_cast<const u32 *>(tile + (first ^ i % 2 * 16 + i / 2 * 8) + step * 2048);
    return words;
  }

  __device__ void arrange_fragment(Vec<u32, 4> &f, int k_tile, int step) const {
    if constexpr (packed) {
      u32 even = threadIdx.x & 8 ? 0x2064 : 0x6420;
      Vec<u32, 4> rows;
#pragma unroll
      for (int i = 0; i < 4; ++i) rows.at[i] = __byte_perm(f.at[i & 2], f.at[i | 1], even + i % 2 * 0x1111);
      // b is zero beyond k, but that would not cancel a stale NaN.
      bool absent = Config::HalfKTile && step >= 2 && bytes_in(k_tile) < slab_bytes;
#pragma unroll
      for (int i = 0; i < 4; ++i) f.at[i] = select(absent, 0u, select(threadIdx.x & 16, rows.at[i ^ 2], rows.at[i]));
    }
  }
};

}  // namespace gk
