// A prepacked weight, in the layout that Go's package ops/quantized describes. A slab is 64 rows, a step is a k-tile of
// 64 columns of one, and a record is its scales and zero points for one group.
#pragma once
#include "common/fp8.cuh"
#include "common/math.cuh"
#include "common/tile_order.cuh"

namespace gk {

enum Zeros { no_zeros, packed_zeros, wide_zeros };

// MXFP4's scale: 2^(exponent - 127), or NaN for 255. It is exact in bfloat16 too.
__device__ inline f32 widen_e8m0(u32 exponent) {
  return __uint_as_float(max(exponent << 23, 1u << 22) | (exponent + 1 & 256) << 14);
}

// The product copies a code to the sign's place and to the exponent's last bits, where it is 2^126 times too small.
__device__ inline f32 widen_e2m1(u32 code) { return __uint_as_float(code * 0x10400000 & 0x81c00000) * 0x1p126f; }

// Scale is the type of the scales, and Value that of the dequantised weight. Floating codes are e4m3 or e2m1.
template <class Config> struct QuantizedWeight {
  using Scale = typename Config::Scale;
  using Value = typename Config::Value;
  static constexpr Zeros zeros = Zeros(Config::ZeroPoints);
  static constexpr int bits = Config::Bits, max_code = (1 << bits) - 1, pairs = 16 / bits;
  static constexpr bool floating = Config::Floating, fp8 = floating && bits == 8, mxfp4 = floating && bits == 4;
  static constexpr int step_bytes = 64 * 64 * bits / 8, scale_bytes = 64 * sizeof(Scale);
  static constexpr int record_bytes = scale_bytes + (zeros == no_zeros ? 0 : zeros == packed_zeros ? 8 * bits : 256);
  using Product = pick<same<Scale, f64> || same<Value, f64>, f64, f32>;

  u8 *data;
  i64 slab_stride, code_bytes, n, k, groups, common_zero;
  Divisor group;

  __device__ u8 *slab(i64 matrix_offset, i64 number) const { return data + matrix_offset + number * slab_stride; }
  __device__ i64 record(i64 number) const { return code_bytes + number * record_bytes; }

  struct Place {
    int row, column;
  };

  // The row and column in a step of a word's code that starts at bit `bits * i`.
  __device__ static Place place(int word, int i) {
    int lane = word / 4 % 32, pair = (word / 512 * 4 + word % 4) * pairs + i % pairs;
    return {word / 128 % 4 * 16 + lane / 4 * 2 + pair % 2, pair / 2 * 8 + lane % 4 * 2 + i / pairs};
  }

  __device__ static Product widened(Scale stored) {
    if constexpr (mxfp4) return widen_e8m0(stored);
    else return convert<Product>(stored);
  }

  __device__ static Product scale(const u8 *record, int row) {
    return widened(reinterpret_cast<const Scale *>(record)[row]);
  }

  __device__ int zero(const u8 *record, int row) const {
    if constexpr (zeros == no_zeros) return common_zero;
    else if constexpr (zeros == wide_zeros) return reinterpret_cast<const i32 *>(record + scale_bytes)[row];
    else return record[scale_bytes + row * bits / 8] >> row * bits % 8 & max_code;
  }

  // What the scale multiplies.
  __device__ static Product unscaled(int code, int zero) {
    if constexpr (fp8) return widen_fp8(e4m3{u8(code)});
    else if constexpr (mxfp4) return widen_e2m1(code);
    else return Product(pick<zeros == wide_zeros, i64, int>(code) - zero);
  }

  __device__ static Value scaled(int code, int zero, Product scale) {
    return convert<Value>(product(unscaled(code, zero), scale));
  }

  __device__ Value value(int code, const u8 *record, int row) const {
    return scaled(code, zero(record, row), scale(record, row));
  }

  // A block of Threads visits each place of a step with its value, which is zero beyond the last column.
  template <int Threads, class Visit> __device__ void for_each_value(const u8 *slab, i64 step, Visit visit) const {
    int columns = min(k - step * 64, i64(64));
    u64 first = k >> 31 ? group.quotient(u64(step * 64)) : group.quotient(u32(step * 64));
    i64 into = step * 64 - first * group.value;
    int to_next = min(i64(group.value) - into, i64(64));
#pragma unroll
    for (int first_word = 0; first_word < step_bytes / 4; first_word += Threads) {
      u32 word = reinterpret_cast<const u32 *>(slab + step * step_bytes)[first_word + threadIdx.x];
#pragma unroll
      for (int i = 0; i < 2 * pairs; ++i) {
        Place at = place(first_word + threadIdx.x, i);
        int column = min(at.column, columns - 1);
        u32 later = group.value >= 64 ? column >= to_next : group.quotient(u32(into + column));
        Value found = value(word >> bits * i & max_code, slab + record(first + later), at.row);
        visit(at, select(at.column < columns, found, Value{}));
      }
    }
  }
};

// The permutation of act-order (GPTQ's g_idx): the weight's column that is stored at place j.
struct ColumnOrder {
  const i32 *order;
  i64 step, present;

  __device__ i64 operator()(i64 j, i64 k) const { return present ? min(i64(max(order[j * step], 0)), k - 1) : j; }
};

// Of a kernel that packs or unpacks a weight.
template <class Config> struct ConversionParams {
  using W = QuantizedWeight<Config>;

  W w;
  Matrix<typename Config::Dense> dense;
  Walk<Config::BatchRank, 2> batch;
  TileScheduler tiles;
  ColumnOrder order;
};

}  // namespace gk
