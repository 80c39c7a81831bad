// A pipeline stage of a quantised weight in shared memory, and its dequantisation into A fragments.
#pragma once
#include "common/panel.cuh"
#include "quantized/job.cuh"

namespace gk {

// a * b + c on pairs of a 16-bit type.
template <class T> __device__ inline u32 pair_fma(u32 a, u32 b, u32 c) {
  if constexpr (same<T, f16>) asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  else asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// Turns pairs of codes of one row and group into values of T. Every step is exact but the last product.
template <class T, class W> struct RowDecoder {
  static constexpr bool native = same<typename W::Scale, T> && same<typename W::Value, T>;
  static constexpr u32 both = 0x10001, signs = 0x8000 * both, one = (same<T, f16> ? 0x3c00 : 0x3f80) * both;
  u32 shift, scale;

  // (word & Mask) ^ Flip in one instruction. The compiler would spend one on each constant.
  template <u32 Mask, u32 Flip> __device__ static u32 lop3(u32 word) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "n"(Mask * both), "n"(Flip * both));
    return word;
  }

  // The low code of each half, as a float with a bias added, by the magic-number conversion of FasterTransformer and
  // Marlin: the code goes in the mantissa of 1024 or 128, whose last place is 1. A bfloat16 has room for seven bits, so
  // the eighth chooses between adding -256 and -128.
  __device__ static u32 to_biased_float(u32 word) {
    if constexpr (same<T, f16>) return lop3<W::max_code, 0x6400>(word);
    else if constexpr (W::bits == 4) return lop3<15, 0x4300>(word);
    else return pair_fma<T>(lop3<127, 0x4300>(word), one, lop3<128, 0xc380>(word));
  }

  __device__ u32 decode(u32 word) const {
    u32 difference = pair_fma<T>(shift, one ^ signs, to_biased_float(word));
    if constexpr (native) return pair_fma<T>(difference, scale, signs);
    auto value = [&](u16 bits) {
      f32 exact = product(widen(T{bits}), __uint_as_float(scale));
      return same<typename W::Value, T> ? exact : convert<f32>(convert<typename W::Value>(exact));
    };
    return narrow_pair<T>(value(difference), value(difference >> 16));
  }
};

// The same for a lane's two rows.
template <class T, class W> struct RowPairDecoder {
  using Row = RowDecoder<T, W>;
  Row rows[2];

  __device__ void read(const u8 *record, int pair, u32 common_zero) {
    auto scales = load_run<2>(reinterpret_cast<const typename W::Scale *>(record) + 2 * pair);
    u32 zeros = common_zero * (1 + (1 << W::bits));
    if constexpr (W::zeros == packed_zeros)
      zeros = reinterpret_cast<const pick<W::bits == 4, u8, u16> *>(record + W::scale_bytes)[pair];
    zeros *= Row::both;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rows[i].shift = Row::to_biased_float(zeros >> i * W::bits);
      if constexpr (Row::native) rows[i].scale = __byte_perm(bit_cast<u32>(scales), 0, i ? 0x3232 : 0x1010);
      else rows[i].scale = __float_as_uint(convert<f32>(scales.at[i]));
    }
  }

  // One of the 16 pairs of codes that a lane has of a step.
  __device__ u32 decode(const Vec<u32, 4> (&words)[W::bits / 4], int pair) const {
    return rows[pair % 2].decode(words[pair / W::pairs / 4].at[pair / W::pairs % 4] >> pair % W::pairs * W::bits);
  }
};

// Steps of Slabs slabs and of Tokens rows of x, in shared memory. GroupSize is no more than the stage's columns.
template <class Job, int Slabs, int Tokens, int Steps, int GroupSize> struct alignas(1024) QuantizedStage {
  using T = typename Job::T;
  using W = typename Job::W;
  using X = SharedTile<T, Tokens, true>;
  static constexpr int columns = 64 * Steps, groups = columns / GroupSize;

  u8 x[Steps][X::bytes];
  u8 codes[Slabs][Steps * W::step_bytes];
  u8 records[Slabs][groups * W::record_bytes];

  // The bytes of a slab that belong to the stage which starts at a column.
  struct Extent {
    i64 codes, records;  // where they start
    u32 code_bytes, record_bytes;

    __device__ Extent(const W &w, u32 column) {
      u32 group = w.group.quotient(column);
      codes = i64(column / 64) * W::step_bytes, records = w.record(group);
      code_bytes = min((u32(w.k) + 63 - column) / 64, u32(Steps)) * W::step_bytes;
      record_bytes = min(u32(w.groups) - group, u32(groups)) * W::record_bytes;
    }
  };

  using Decoder = RowPairDecoder<T, W>;

  // The four fragments of a step, for a lane that has decoded the stage's earlier steps, or none if Fresh. `thread` is
  // the one of a warpgroup whose codes it takes.
  template <bool Fresh = false>
  __device__ void decode(const W &w, int slab, int step, Decoder &decoder, Vec<u32, 4> (&fragments)[4],
                         u32 thread = threadIdx.x % 128) const {
    Vec<u32, 4> words[W::bits / 4];
#pragma unroll
    for (int i = 0; i < W::bits / 4; ++i)
      words[i] = load_run<4>(reinterpret_cast<const u32 *>(codes[slab] + step * W::step_bytes + i * 2048) + thread * 4);
#pragma unroll
    for (int pair = 0; pair < 16; ++pair) {
      if (int column = 64 * step + 4 * pair; Fresh ? 4 * pair % GroupSize == 0 : column % GroupSize == 0)
        decoder.read(records[slab] + column / GroupSize * W::record_bytes, thread / 4, w.common_zero);
      fragments[pair / 4].at[pair % 4] = decoder.decode(words, pair);
    }
  }

  // Zeroes a step's columns from `remaining` on. x is zero there, but that would not cancel a NaN.
  __device__ static void trim(Vec<u32, 4> (&fragments)[4], int remaining) {
    remaining -= threadIdx.x % 4 * 2;
#pragma unroll
    for (int pair = 0; pair < 16; ++pair)
      fragments[pair / 4].at[pair % 4] &=
          select(pair / 2 * 8 + 1 < remaining, ~0u, select(pair / 2 * 8 < remaining, 0xffffu, 0u));
  }
};

}  // namespace gk
