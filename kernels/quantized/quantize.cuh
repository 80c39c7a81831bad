// Rounds a weight to codes, in two launches: one finds each group's scale and zero point, and one packs the codes.
// Every operation is rounded as on the CPU, so the two give the same bytes.
//
// Limited by instructions, mostly the divisions.
#pragma once
#include "common/kernel.cuh"
#include "common/team.cuh"
#include "quantized/weight.cuh"

namespace gk {

// A block writes one record. Eight lanes take two rows, whose zero points may share a byte.
template <class Config> struct QuantizeRecords {
  using W = QuantizedWeight<Config>;
  static constexpr int threads = 256, lanes = 8;
  using Params = ConversionParams<Config>;
  using T = typename W::Scale;
  using C = typename W::Product;
  using Bits = bits_t<T>;
  using Lanes = LaneReduction<lanes>;

  // The least positive value that is not below the step.
  __device__ static T scale_for(C step) {
    T nearest = convert<T>(step);
    return bit_cast<T>(Bits(bit_cast<Bits>(nearest) + (convert<C>(nearest) < step || convert<C>(nearest) == 0)));
  }

  __device__ static void run(const Params &p) {
    auto tile = p.tiles.locate(blockIdx.x);
    auto place = p.batch.locate(tile.matrix);
    u8 *record = p.w.slab(place.offset[0], tile.row) + p.w.record(tile.column);
    i64 begin = tile.column * p.w.group.value, end = min(begin + i64(p.w.group.value), p.w.k);
    int pair = threadIdx.x / lanes, zeros = 0;
    for (int i = 0; i < 2; ++i) {
      i64 row = i64(tile.row) * 64 + 2 * pair + i;
      C below = 0, above = 0, nan_if_not_finite = 0;
      for (i64 j = begin + threadIdx.x % lanes; j < end && row < p.w.n; j += lanes) {
        C value = convert<C>(p.dense.at(row, j)[place.offset[1]]);
        below = fmax(below, -value), above = fmax(above, value), nan_if_not_finite += value - value;
      }
      below = Lanes::max(below), above = Lanes::max(above), nan_if_not_finite = Lanes::sum(nan_if_not_finite);
      C step = W::fp8                 ? fmax(above, below) / largest_fp8<e4m3>()
               : W::zeros == no_zeros ? fmax(above, below) / (W::max_code / 2)
                                      : above / W::max_code + below / W::max_code;
      T scale = scale_for(above == 0 && below == 0 ? 1 : step);
      if (nan_if_not_finite == 0) zeros |= int(fmin(rint(below / convert<C>(scale)), C(W::max_code))) << i * W::bits;
      else scale = bit_cast<T>(Bits(Bits(~Bits(0)) >> 1));
      if (threadIdx.x % lanes == 0) reinterpret_cast<T *>(record)[2 * pair + i] = select(row < p.w.n, scale, T{});
    }
    if (W::zeros == packed_zeros && threadIdx.x % lanes == 0)
      reinterpret_cast<pick<W::bits == 4, u8, u16> *>(record + W::scale_bytes)[pair] = zeros;
  }
};

// A block writes one step of a slab, a word at a time in each thread.
template <class Config> struct QuantizeCodes {
  using W = QuantizedWeight<Config>;
  static constexpr int threads = 256, resident = 2;
  using Params = ConversionParams<Config>;
  using C = typename W::Product;

  __device__ static u32 code(const W &w, C value, const u8 *record, int row) {
    C scale = W::scale(record, row);
    if (scale != scale) return 0;
    if constexpr (W::fp8) {
      u32 nearest = saturate_fp8<e4m3>(f32(value / scale)).bits;
      return nearest - (fabs(convert<C>(w.value(nearest, record, row))) == infinity<C>());
    }
    int zero = w.zero(record, row), nearest = min(max(int(rint(value / scale)) + zero, 0), W::max_code);
    bool overflows = fabs(convert<C>(w.value(nearest, record, row))) == infinity<C>();
    return nearest + overflows * (nearest > zero ? -1 : 1);
  }

  __device__ static void run(const Params &p) {
    auto tile = p.tiles.locate(blockIdx.x);
    auto place = p.batch.locate(tile.matrix);
    u8 *slab = p.w.slab(place.offset[0], tile.row);
    for (int index = threadIdx.x; index < W::step_bytes / 4; index += threads) {
      u32 word = 0;
#pragma unroll 1
      for (int i = 0; i < 2 * W::pairs; ++i) {
        auto at = W::place(index, i);
        i64 row = i64(tile.row) * 64 + at.row, column = i64(tile.column) * 64 + at.column;
        if (row >= p.w.n || column >= p.w.k) continue;
        C value = convert<C>(p.dense.at(row, column)[place.offset[1]]);
        word |= code(p.w, value, slab + p.w.record(p.w.group.quotient(u64(column))), at.row) << i * W::bits;
      }
      reinterpret_cast<u32 *>(slab + i64(tile.column) * W::step_bytes)[index] = word;
    }
  }
};

}  // namespace gk
