// The online softmax of a warp's 16 rows of scores, which it holds as an accumulator fragment (common/mma.cuh).
#pragma once
#include "attention/ragged.cuh"
#include "common/panel.cuh"
#include "common/promotion.cuh"
#include "common/team.cuh"

namespace gk {

// A lane's accumulator i is in its upper (0) or lower (1) row, and so many columns to the right of its first.
__device__ constexpr int row_of(int i) { return i / 2 % 2; }
__device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
__device__ inline int first_column() { return threadIdx.x % 4 * 2; }

// As narrow_pair, which sm_75 lacks.
template <class T> __device__ inline u32 half_pair(f32 first, f32 second) {
  if constexpr (__CUDA_ARCH__ >= 800) return narrow_pair<T>(first, second);
  else return narrow<T>(first).bits | u32(narrow<T>(second).bits) << 16;
}

// Rows of q, k or v in shared memory, as K-major SharedTiles of 64 columns side by side.
template <class T, int Rows, int Columns> struct HeadTile {
  using ColumnTile = SharedTile<T, Rows, true>;
  static constexpr int column_tiles = (Columns + 63) / 64, bytes = column_tiles * ColumnTile::bytes;

  // The same memory as one MN-major SharedTile, whose rows are this one's columns. That is how P V reads v.
  struct Transposed : SharedTile<T, Columns, false> {
    static constexpr int atom_bytes = ColumnTile::bytes;
  };

  __device__ static Vec<u32, 4> fragment(const u8 *smem, int row, int column) {
    return ColumnTile::fragment(smem + column / 64 * ColumnTile::bytes, row, column % 64);
  }
  __device__ static Vec<u32, 4> transposed_fragment(const u8 *smem, int row, int column) {
    return Transposed::fragment(smem + column / 64 * ColumnTile::bytes, column % 64, row);
  }
};

// Probabilities are exp2(score * multiplier), with the softmax's scale and log2(e) folded into the multiplier. With a
// softcap, an additive mask, or a scale that is not positive or is extreme, the scores are `prescaled` instead.
struct Log2Scale {
  f32 multiplier, scale;
  bool prescaled;

  template <class Job> __device__ explicit Log2Scale(const Job &job) : scale(job.scale) {
    using Mask = typename Job::Mask;
    prescaled = !(same<Mask, NoMask> || same<Mask, u8>) || !(scale > 1e-30f && scale < 1e30f);
    if constexpr (Job::capped) prescaled = true;
    multiplier = (prescaled ? 1 : scale) * 1.44269504088896340736f;
  }

  // The row's maximum is subtracted as exp2((score - base) * multiplier - offset). The offset is free, as part of an
  // FMA, but it is rounded, and for a huge maximum by enough to overflow. The base is exact and costs a subtraction.
  struct Shift {
    f32 base, offset;
  };

  __device__ Shift shift(f32 row_max) const {
    f32 offset = product(row_max, multiplier);
    bool huge = !(fabs(offset) < 4096);
    return {select(huge & (row_max != -infinity<f32>()), row_max, 0.0f), select(huge, 0.0f, offset)};
  }

  // What has been subtracted from a row's scaled scores.
  __device__ f32 subtracted(f32 row_max) const {
    Shift by = shift(row_max);
    return fma(by.offset, 0.69314718055994530942f, by.base * (prescaled ? 1 : scale));
  }

  // The factor for earlier probabilities when the maximum rises.
  __device__ f32 rescale(f32 from, f32 to) const {
    Shift a = shift(from), b = shift(to);
    f32 power = fma(a.base - b.base, multiplier, a.offset - b.offset);
    return approximate_exp2(select(from == to, 0.0f, select(from == -infinity<f32>(), from, power)));
  }
};

// A lane's entries of the mask for TileN keys. PairedMask says that two neighbours are one aligned access.
template <class Job, int TileN, bool PairedMask> struct MaskFragment {
  using Mask = typename Job::Mask;
  static constexpr bool present = !same<Mask, NoMask>;
  static constexpr int vec = PairedMask ? 2 : 1;
  using Bits = pick<vec * sizeof(Mask) == 8, u64, u32>;
  Bits entries[TileN / 2 / vec];

  __device__ void load(const Job &job, const Mask *const (&rows)[2], int key) {
    using Stored = pick<vec * sizeof(Mask) == 1, u8, pick<vec * sizeof(Mask) == 2, u16, Bits>>;
    i64 step = PairedMask ? 1 : job.mask.column;
    int first = key + first_column(), remaining = job.keys - first;
#pragma unroll
    for (int i = 0; i < TileN / 2; i += vec) {
      auto from = reinterpret_cast<const Stored *>(rows[row_of(i)] + first * step + column_of(i) * step);
      entries[i / vec] = column_of(i) < remaining ? *from : 0;
    }
  }

  __device__ void apply(f32 (&scores)[TileN / 2]) const {
#pragma unroll
    for (int i = 0; i < TileN / 2; ++i)
      scores[i] = Job::masked(scores[i], bit_cast<Mask>(entries[i / vec] >> i % vec * 8 * sizeof(Mask)));
  }
};

// Turns a warp's products into softcap * tanh(product * scale / softcap), to about 1e-6 of that. tanh.approx has only
// 11 bits, and the softcap would multiply its error. Most scores are under half the softcap, where Taylor's series
// serves and spares the two special functions.
template <int Count> __device__ inline void cap_scores(f32 *s, f32 scale, f32 softcap) {
  f32 inner = divide(scale, softcap), x[Count], largest = 0;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    x[i] = s[i] * inner, largest = fmax(largest, fabs(x[i]));
    f32 square = x[i] * x[i], series = fma(square, -1382.0f / 155925 * softcap, 62.0f / 2835 * softcap);
    series = fma(square, fma(square, series, -17.0f / 315 * softcap), 2.0f / 15 * softcap);
    s[i] = product(x[i], fma(square, fma(square, series, -1.0f / 3 * softcap), softcap));
  }
  if (!__any_sync(~0u, largest > 0.5f)) return;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    f32 fraction = approximate_reciprocal(approximate_exp2(x[i] * 2.88539008177792681472f) + 1);
    s[i] = select(fabs(x[i]) > 0.5f, fma(fraction, -2 * softcap, softcap), s[i]);
  }
}

template <int TileN> struct OnlineSoftmax {
  // Conditional rescaling, as in FlashAttention-4: a row keeps its old maximum until a probability would exceed 2 to
  // this power, so most tiles rescale nothing.
  static constexpr f32 rescale_threshold = 6;
  using Scores = f32[TileN / 2];

  f32 row_max[2], offset[2], row_sum[2];  // row_sum covers only this lane's columns
  bool has_base;                          // some row of the warp has a base

  __device__ void reset() {
    row_max[0] = row_max[1] = -infinity<f32>(), offset[0] = offset[1] = row_sum[0] = row_sum[1] = 0, has_base = false;
  }

  template <class Job> __device__ static void prescale(Scores &s, const Job &job, const Log2Scale &factor) {
    if (!factor.prescaled) return;
    if constexpr (Job::capped && !is_half<typename Job::T>) {
#pragma unroll
      for (f32 &score : s) score = job.scaled(score);
    } else if constexpr (Job::capped) {
      constexpr int together = TileN % 32 ? 8 : 16;
#pragma unroll
      for (int i = 0; i < TileN / 2; i += together) cap_scores<together>(s + i, factor.scale, job.softcap);
    } else {
#pragma unroll
      for (int i = 0; i < TileN / 2; ++i) s[i] = product(s[i], factor.scale);
    }
  }

  // Masks each row's columns from a limit on or, if Before, up to it.
  template <bool Before> __device__ static void mask_columns(Scores &s, int upper, int lower) {
    int limits[] = {upper - first_column(), lower - first_column()};
#pragma unroll
    for (int i = 0; i < TileN / 2; ++i) s[i] = (column_of(i) < limits[row_of(i)]) == Before ? -infinity<f32>() : s[i];
  }

  // Turns scores into probabilities in place. Returns whether the accumulators must be multiplied by `rescales`.
  __device__ bool update(Scores &s, const Log2Scale &factor, f32 (&rescales)[2]) {
    f32 maxima[4] = {s[0], s[1], s[2], s[3]};
#pragma unroll
    for (int i = 4; i < TileN / 2; ++i) maxima[i % 4] = fmax(maxima[i % 4], s[i]);
    f32 tile_max[] = {fmax(maxima[0], maxima[1]), fmax(maxima[2], maxima[3])};
    bool rescaled = __any_sync(
        ~0u, fmax(tile_max[0] - row_max[0], tile_max[1] - row_max[1]) * factor.multiplier > rescale_threshold);
    if (rescaled || has_base) {
      f32 base[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        f32 found = LaneReduction<4>::max(tile_max[row]),
            kept = (found - row_max[row]) * factor.multiplier > rescale_threshold ? found : row_max[row];
        rescales[row] = factor.rescale(row_max[row], kept), row_sum[row] *= rescales[row], row_max[row] = kept;
        base[row] = factor.shift(kept).base, offset[row] = factor.shift(kept).offset;
      }
      has_base = __any_sync(~0u, base[0] != 0 || base[1] != 0);
      if (has_base) {
#pragma unroll
        for (int i = 0; i < TileN / 2; ++i) s[i] -= base[row_of(i)];
      }
    }
    f32 added[2];
#pragma unroll
    for (int i = 0; i < TileN / 2; ++i) {
      s[i] = approximate_exp2(fma(s[i], factor.multiplier, -offset[row_of(i)]));
      added[row_of(i)] = column_of(i) == 0 ? s[i] : added[row_of(i)] + s[i];
    }
    row_sum[0] += added[0], row_sum[1] += added[1];
    return rescaled;
  }

  // The probabilities of 16 keys, as the A fragment of P V.
  template <class T> __device__ static Vec<u32, 4> fragment(const Scores &s, int step) {
    Vec<u32, 4> f;
#pragma unroll
    for (int i = 0; i < 4; ++i) f.at[i] = half_pair<T>(s[8 * step + 2 * i], s[8 * step + 2 * i + 1]);
    return f;
  }
};

template <int Count> __device__ inline void scale_rows(f32 (&acc)[Count], const f32 (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) acc[i] *= factors[row_of(i)];
}

template <int Columns, int PromotionInterval>
using AccTotals = RescaledTotals<f32, Columns / 2, 2, PromotionInterval, row_of>;

}  // namespace gk
