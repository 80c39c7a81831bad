// Part of a row of images in registers, with zeros for the padding.
#pragma once
#include "common/held.cuh"

namespace gk {

// Columns elements of a row, for each of Channels. One load takes those channels or else Run columns, of which the
// first vector has Skew before the ones wanted.
template <class T, int Columns, int Channels, int Run, int Skew> struct RowPatch {
  static constexpr int loads = (Skew + Columns + Run - 1) / Run, width = Run * Channels;
  static_assert(Run == 1 || Channels == 1);
  pick<width == 1, Vec<pick<is_half<T>, u32, T>, 1>, PackedVec<T, width>> vectors[loads];

  // What is outside the columns [0, end) reads as zero. A lone element is widened only when it is used, since that
  // waits.
  __device__ void load(const T *from, i64 step, int column, u32 end) {
#pragma unroll
    for (int i = 0; i < loads; ++i) {
      const T *at = from + (i * Run - Skew) * step;
      vectors[i] = {};
      if (u32(column + i * Run - Skew) >= end) continue;
      if constexpr (width > 1) vectors[i].set(load_run<width>(at));
      else if constexpr (is_half<T>) vectors[i].at[0] = at->bits;
      else vectors[i].at[0] = *at;
    }
  }

  __device__ compute_t<T> at(int column, int channel) const {
    if constexpr (width > 1) return vectors[(column + Skew) / Run][(column + Skew) % Run + channel];
    else return convert<compute_t<T>>(bit_cast<T>(vectors[column].at[0]));
  }
};

}  // namespace gk
