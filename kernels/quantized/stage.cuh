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
  static constexpr bool native = W::mxfp4 ? same<T, bf16> && !same<typename W::Value, f16>
                                          : same<typename W::Scale, T> && same<typename W::Value, T>;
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

  // Two values through float32, from what the scale multiplies.
  __device__ u32 scaled(f32 first, f32 second) const {
    auto value = [&](f32 unscaled) {
      f32 exact = product(unscaled, __uint_as_float(scale));
      return same<typename W::Value, T> ? exact : convert<f32>(convert<typename W::Value>(exact));
    };
    return rounded_pair<T>(value(first), value(second));
  }

  __device__ u32 decode(u32 word, int pair) const {
    if constexpr (W::fp8) {
      float2 codes = widen_fp8_pair_f32<e4m3>(__byte_perm(word, 0, pair ? 0x31 : 0x20));
      return scaled(codes.x, codes.y);
    } else if constexpr (W::mxfp4 && native) {  // as widen_e2m1 does. 2^126 times the scale could overflow.
      u32 copies = (word >> pair / 2 * 8 & 15 * both << pair % 2 * 4) * (0x1040 >> pair % 2 * 4);
      return pair_fma<T>(pair_fma<T>(copies & 0x81c0 * both, 0x7e80 * both, signs), scale, signs);
    } else if constexpr (W::mxfp4) {
      return scaled(widen_e2m1(word >> 4 * pair & 15), widen_e2m1(word >> 4 * pair + 16 & 15));
    } else {
      u32 difference = pair_fma<T>(shift, one ^ signs, to_biased_float(word >> pair * W::bits));
      if constexpr (native) return pair_fma<T>(difference, scale, signs);
      else return scaled(widen(T{u16(difference)}), widen(T{u16(difference >> 16)}));
    }
  }
};

// The same for a lane's two rows.
template <class T, class W> struct RowPairDecoder {
  using Row = RowDecoder<T, W>;
  Row rows[2];

  // Two scales as a pair of T. MXFP4's are moved to the exponents' places, where 0 and 255 need mending.
  __device__ static u32 native_pair(Vec<typename W::Scale, 2> scales) {
    if constexpr (W::mxfp4) {
      u32 powers = __byte_perm(bit_cast<u16>(scales), 0, 0x4140) << 7;
      asm("max.bf16x2 %0, %0, %1;" : "+r"(powers) : "r"(0x0040 * Row::both));
      return pair_fma<T>(powers, 0, powers);
    } else {
      return bit_cast<u32>(scales);
    }
  }

  __device__ void read(const u8 *record, int pair, u32 common_zero) {
    auto scales = load_run<2>(reinterpret_cast<const typename W::Scale *>(record) + 2 * pair);
    u32 zeros = common_zero * (1 + (1 << W::bits));
    if constexpr (W::zeros == packed_zeros)
      zeros = reinterpret_cast<const pick<W::bits == 4, u8, u16> *>(record + W::scale_bytes)[pair];
    zeros *= Row::both;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rows[i].shift = Row::to_biased_float(zeros >> i * W::bits);
      if constexpr (Row::native) rows[i].scale = __byte_perm(native_pair(scales), 0, i ? 0x3232 : 0x1010);
      else rows[i].scale = __float_as_uint(W::widened(scales.at[i]));
    }
  }

  // One of the 16 pairs of codes that a lane has of a step.
  __device__ u32 decode(const Vec<u32, 4> (&words)[W::bits / 4], int pair) const {
    return rows[pair % 2].decode(words[pair / W::pairs / 4].at[pair / W::pairs % 4], pair % W::pairs);
  }
};

// The groups that a stage of so many Columns meets. GroupSize is a multiple of 16. If stages do not start with groups,
// then which record a column has is known only at run time.
template <int Columns, int GroupSize> struct StagedGroups {
  static constexpr bool regular = Columns % GroupSize == 0;
  static constexpr int lowest_bit = (Columns | GroupSize) & -(Columns | GroupSize);
  static constexpr int granule = regular ? GroupSize : lowest_bit;  // columns that always share a record
  static constexpr int most = (GroupSize - granule + Columns - 1) / GroupSize + 1;

  // Of a column of the stage that starts at the weight's column `start`.
  __device__ static int record(u32 start, int column) {
    return regular ? column / GroupSize : (start % GroupSize + column) / GroupSize;
  }
};

// Steps of Slabs slabs and of Tokens rows of x, in shared memory.
template <class Job, int Slabs, int Tokens, int Steps, int GroupSize> struct alignas(1024) QuantizedStage {
  using T = typename Job::T;
  using W = typename Job::W;
  using X = SharedTile<T, Tokens, true>;
  using Groups = StagedGroups<64 * Steps, GroupSize>;
  static constexpr int columns = 64 * Steps, groups = Groups::most;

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

  __device__ void read_codes(int slab, int step, u32 thread, Vec<u32, 4> (&words)[W::bits / 4]) const {
#pragma unroll
    for (int i = 0; i < W::bits / 4; ++i)
      words[i] = load_run<4>(reinterpret_cast<const u32 *>(codes[slab] + step * W::step_bytes + i * 2048) + thread * 4);
  }

  using Decoder = RowPairDecoder<T, W>;

  // The four fragments of a step, for a lane that has decoded the stage's earlier steps, or none if Fresh. The stage
  // starts at the weight's column `start`. `thread` is the one of a warpgroup whose codes the lane takes.
  template <bool Fresh = false>
  __device__ void decode(const W &w, int start, int slab, int step, Decoder &decoder, Vec<u32, 4> (&fragments)[4],
                         u32 thread = threadIdx.x % 128) const {
    Vec<u32, 4> words[W::bits / 4];
    read_codes(slab, step, thread, words);
#pragma unroll
    for (int pair = 0; pair < 16; ++pair) {
      if (int column = 64 * step + 4 * pair; (Fresh ? 4 * pair : column) % Groups::granule == 0)
        decoder.read(records[slab] + Groups::record(start, column) * W::record_bytes, thread / 4, w.common_zero);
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
