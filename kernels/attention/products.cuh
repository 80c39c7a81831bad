// The two products of attention/mma.cuh, S = Q Kᵀ and O += P V, for each type in which keys and values are stored.
//
// A warp has 16 rows, Keys keys of a tile and Columns of the result. Each kind orders the terms of its sums and the
// columns of its accumulators as suits its loads, and `store` puts the columns right.
#pragma once
#include "attention/softmax.cuh"
#include "common/tf32x3.cuh"

namespace gk {

// Rows of any type in shared memory. ldmatrix moves 16-bit units, so the tile counts its columns in those.
template <class T, int Rows, int Columns> using StoredTile = HeadTile<f16, Rows, Columns *int(sizeof(T)) / 2>;

// 16 by 16 by 16. sm_75 has only float16, and only m16n8k8.
template <class T> __device__ inline void mma_halves(f32 *acc, const Vec<u32, 4> &a, const Vec<u32, 4> &b) {
#if __CUDA_ARCH__ >= 800
  mma<T>(acc, a, b);
#else
  static_assert(same<T, f16>);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    f32 *sums = acc + i % 2 * 4;
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.at[i & 2]), "r"(a.at[i | 1]), "r"(b.at[i]));
  }
#endif
}

template <class Config> struct WarpProducts {
  using T = typename Config::Element;
  using Cache = typename Config::Cache;
  static constexpr int dim = Config::HeadDim, keys = Config::KeysPerWarp, columns = Config::HeadDimV / Config::WarpsV;
  using Q = StoredTile<T, 16 * Config::WarpsM, dim>;
  using K = StoredTile<Cache, keys * Config::WarpsN, dim>;
  using V = StoredTile<Cache, keys * Config::WarpsN, Config::HeadDimV>;
  using Scores = f32[keys / 2];
  using Acc = f32[columns / 2];

  // Shared memory has q, and then the stages, each of k and v.
  __device__ static u8 *stage_at(int stage) { return dynamic_shared + Q::bytes + stage * (K::bytes + V::bytes); }

  // From a column on that begins a line.
  __device__ static const u8 *values_at(int stage, int column) {
    if constexpr (Config::WarpsV == 1) return stage_at(stage) + K::bytes;
    else return stage_at(stage) + K::bytes + column * int(sizeof(Cache)) * V::ColumnTile::rows;
  }
};

// For 16-bit types.
template <class Config> struct HalfProducts : WarpProducts<Config> {
  using Base = WarpProducts<Config>;
  using Base::dim, Base::keys, Base::columns;
  using typename Base::T, typename Base::Q, typename Base::K, typename Base::V;
  static constexpr bool q_in_regs = dim + columns <= 256, prepares = q_in_regs;

  Vec<u32, 4> q_fragments[dim / 16];

  template <class Job> __device__ void prepare(const Job &, u32, int row) {
#pragma unroll
    for (int d = 0; d < dim; d += 16) q_fragments[d / 16] = Q::fragment(dynamic_shared, row, d);
  }

  __device__ void qk(typename Base::Scores &scores, int row, int stage, int key) const {
#pragma unroll
    for (int d = 0; d < dim; d += 16) {
      auto a = q_in_regs ? q_fragments[d / 16] : Q::fragment(dynamic_shared, row, d);
#pragma unroll
      for (int j = 0; j < keys; j += 16)
        mma_halves<T>(scores + j / 2, a, K::fragment(Base::stage_at(stage), key + j, d));
    }
  }

  __device__ static void pv(typename Base::Acc &acc, const typename Base::Scores &probs, int stage, int key,
                            int column) {
#pragma unroll
    for (int j = 0; j < keys; j += 16) {
      auto a = OnlineSoftmax<keys>::template fragment<T>(probs, j / 16);
#pragma unroll
      for (int d = 0; d < columns; d += 16)
        mma_halves<T>(acc + d / 2, a, V::transposed_fragment(Base::values_at(stage, column), key + j, d));
    }
  }

  // To the lane's upper row, and the one `below` it.
  template <class Job>
  __device__ static void store(const Job &, u32, f32 *to, int below, const typename Base::Acc &acc) {
#pragma unroll
    for (int i = 0; i < columns / 2; i += 2)
      store_run(to + row_of(i) * below + first_column() + column_of(i), Vec<f32, 2>{acc[i], acc[i + 1]});
  }
};

// For an FP8 cache. Codes are widened in registers, to float16 whatever q's type is, since that takes a quarter of the
// instructions that bfloat16 would. So a row of bfloat16 is first brought into float16's range by a power of two.
//
// ldmatrix gives a lane four neighbouring codes of a key, so it takes the same four columns of q. Transposed, it gives
// two neighbouring columns of two values, so even and odd columns have accumulators of their own.
template <class Config> struct Fp8Products : WarpProducts<Config> {
  using Base = WarpProducts<Config>;
  using Base::dim, Base::keys, Base::columns;
  using typename Base::T, typename Base::Cache, typename Base::Q, typename Base::K, typename Base::V;
  static constexpr bool q_in_regs = dim + columns <= 256, prepares = true;
  static constexpr f32 p_gain = 512;  // probabilities reach 2^6, and small ones would be subnormal

  Vec<u32, 4> q_fragments[dim / 16];
  f32 q_gains[2], score_factors[2];

  __device__ static Vec<T, 4> load_q(int row, int half, int d) {
    using Tile = typename Q::ColumnTile;
    u32 offset = Tile::offset(row + half * 8 + threadIdx.x % 32 / 4, d % 64 + threadIdx.x % 4 * 4);
    return load_run<4>(reinterpret_cast<const T *>(dynamic_shared + d / 64 * Tile::bytes + offset));
  }

  __device__ Vec<u32, 4> q_fragment(int row, int d) const {
    Vec<u32, 4> f;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Vec<T, 4> q = load_q(row, half, d);
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        if constexpr (same<T, f16>) f.at[half + i] = bit_cast<Vec<u32, 2>>(q).at[i / 2];
        else f.at[half + i] = narrow_pair<f16>(widen(q.at[i]) * q_gains[half], widen(q.at[i + 1]) * q_gains[half]);
      }
    }
    return f;
  }

  template <class Job> __device__ void prepare(const Job &job, u32 kv_head, int row) {
    f32 k_scale = job.k_scale.of(kv_head);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      score_factors[half] = k_scale;
      if constexpr (same<T, bf16>) {
        f32 largest = 0;
#pragma unroll
        for (int d = 0; d < dim; d += 16) {
          Vec<T, 4> q = load_q(row, half, d);
#pragma unroll
          for (T x : q.at) largest = fmax(largest, fabs(widen(x)));
        }
        // The largest comes to lie from 2^14 up to 2^15.
        u32 inverse = max(__float_as_uint(LaneReduction<4>::max(largest)) >> 23, 15u) - 14;
        q_gains[half] = __uint_as_float(254 - inverse << 23), score_factors[half] *= __uint_as_float(inverse << 23);
      }
    }
#pragma unroll
    for (int d = 0; d < dim * q_in_regs; d += 16) q_fragments[d / 16] = q_fragment(row, d);
  }

  // The B fragments of 16 by 16, from two words of which the low halves give one register and the high ones the next.
  __device__ static Vec<u32, 4> widened(u32 first, u32 second) {
    return {widen_fp8_pair<f16, Cache>(first), widen_fp8_pair<f16, Cache>(second),
            widen_fp8_pair<f16, Cache>(first >> 16), widen_fp8_pair<f16, Cache>(second >> 16)};
  }

  __device__ void qk(typename Base::Scores &scores, int row, int stage, int key) const {
#pragma unroll
    for (int d = 0; d < dim; d += 32) {
      Vec<u32, 4> a[] = {q_in_regs ? q_fragments[d / 16] : q_fragment(row, d),
                         q_in_regs ? q_fragments[d / 16 + 1] : q_fragment(row, d + 16)};
#pragma unroll
      for (int j = 0; j < keys; j += 16) {
        auto codes = K::fragment(Base::stage_at(stage), key + j, d / 2);
#pragma unroll
        for (int i = 0; i < 2; ++i)
          mma_halves<f16>(scores + j / 2, a[i], widened(codes.at[2 * i], codes.at[2 * i + 1]));
      }
    }
    scale_rows(scores, score_factors);
  }

  __device__ static void pv(typename Base::Acc &acc, typename Base::Scores &probs, int stage, int key, int column) {
    scale_rows(probs, {p_gain, p_gain});
#pragma unroll
    for (int j = 0; j < keys; j += 16) {
      auto a = OnlineSoftmax<keys>::template fragment<f16>(probs, j / 16);
#pragma unroll
      for (int d = 0; d < columns; d += 32) {
        auto codes = V::transposed_fragment(Base::values_at(stage, column), key + j, d / 2);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          auto b = widened(__byte_perm(codes.at[i], 0, 0x3120), __byte_perm(codes.at[i + 2], 0, 0x3120));
          mma_halves<f16>(acc + d / 2 + 8 * i, a, Vec<u32, 4>{b.at[0], b.at[2], b.at[1], b.at[3]});
        }
      }
    }
  }

  template <class Job>
  __device__ static void store(const Job &job, u32 kv_head, f32 *to, int below, const typename Base::Acc &acc) {
    f32 factor = job.v_scale.of(kv_head) * (1 / p_gain);
#pragma unroll
    for (int n = 0; n < columns / 8; ++n) {
      int i = n / 2 * 8 + n % 2 * 2;
      store_run(to + n % 2 * below + n / 2 * 16 + 2 * first_column(),
                Vec<f32, 4>{acc[i] * factor, acc[i + 4] * factor, acc[i + 1] * factor, acc[i + 5] * factor});
    }
  }
};

// For float32, from three TF32 products, as common/tf32x3.cuh describes. Here each warp splits every key and value, so
// the split is a cheaper one that ignores infinities. The two small products have accumulators of their own instead,
// which are dropped unless finite: the big product then has the right infinity or NaN.
//
// P's accumulators serve as A fragments if the keys of a step go even ones first. A lane loads four neighbouring
// columns of v, which so go to four mmas.
template <class Config> struct Tf32x3Products : WarpProducts<Config> {
  using Base = WarpProducts<Config>;
  using Base::dim, Base::keys, Base::columns;
  using typename Base::Q, typename Base::K, typename Base::V;
  using Fragment = Vec<u32, 4>;
  static constexpr bool prepares = false;

  using Split = Tf32Pair<Fragment>;

  __device__ static Split split(const Fragment &f) {
    // gridDim.z is 1. If ptxas knew the mask it would pass the loaded registers instead, and move them into pairs.
    u32 mask = 0xffffdfff + gridDim.z;
    Split parts;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      parts.big.at[i] = f.at[i] & mask;
      f32 rest = rounded_sum(__uint_as_float(f.at[i]), -__uint_as_float(parts.big.at[i]));
      parts.small.at[i] = __float_as_uint(product(rest, 1 + 0x1p-11f));
    }
    return parts;
  }

  __device__ static f32 joined(f32 big, f32 small) { return fabs(small) < infinity<f32>() ? big + small : big; }

  __device__ static void qk(typename Base::Scores &scores, int row, int stage, int key) {
    typename Base::Scores small = {};
#pragma unroll
    for (int slice = 0; slice < dim; slice += 32) {
      typename Base::Scores big = {};
#pragma unroll
      for (int d = slice; d < slice + 32; d += 8) {
        Split a = split(Q::fragment(dynamic_shared, row, 2 * d));
#pragma unroll
        for (int j = 0; j < keys; j += 16) {
          Split b = split(K::fragment(Base::stage_at(stage), key + j, 2 * d));
          mma<f32>(small + j / 2, a.small, b.big), mma<f32>(big + j / 2, a.big, b.big);
          mma<f32>(small + j / 2, a.big, b.small);
        }
      }
#pragma unroll
      for (int i = 0; i < keys / 2; ++i) scores[i] = slice ? scores[i] + big[i] : big[i];
    }
#pragma unroll
    for (int i = 0; i < keys / 2; ++i) scores[i] = joined(scores[i], small[i]);
  }

  __device__ static void pv(typename Base::Acc &acc, const typename Base::Scores &probs, int stage, int key,
                            int column) {
    using Tile = typename V::ColumnTile;
    Split a[keys / 8];
#pragma unroll
    for (int j = 0; j < keys / 8; ++j)
      a[j] = split(bit_cast<Fragment>(Vec<f32, 4>{probs[4 * j], probs[4 * j + 2], probs[4 * j + 1], probs[4 * j + 3]}));
#pragma unroll
    for (int d = 0; d < columns; d += 32) {
      f32 big[16] = {}, small[16] = {};
#pragma unroll
      for (int j = 0; j < keys / 8; ++j) {
        auto load = [&](int odd) {
          u32 offset = Tile::offset(key + first_column() + odd, threadIdx.x % 32 / 4 * 8) + j * 8 * 128;
          return load_run<4>(
              reinterpret_cast<const u32 *>(Base::values_at(stage, column) + d / 32 * Tile::bytes + offset));
        };
        Split even = split(load(0)), odd = split(load(1));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          mma<f32>(small + 4 * i, a[j].small, even.big.at[i], odd.big.at[i]);
          mma<f32>(big + 4 * i, a[j].big, even.big.at[i], odd.big.at[i]);
          mma<f32>(small + 4 * i, a[j].big, even.small.at[i], odd.small.at[i]);
        }
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) acc[d / 2 + i] += joined(big[i], small[i]);
    }
  }

  template <class Job>
  __device__ static void store(const Job &, u32, f32 *to, int below, const typename Base::Acc &acc) {
#pragma unroll
    for (int n = 0; n < columns / 8; ++n) {
      int i = n / 4 * 16 + n % 4;
      store_run(to + row_of(i) * below + n / 4 * 32 + 4 * first_column() + i % 2 * 4,
                Vec<f32, 4>{acc[i], acc[i + 4], acc[i + 8], acc[i + 12]});
    }
  }
};

template <class Config, class Cache = typename Config::Cache>
using ProductsFor =
    pick<is_fp8<Cache>, Fp8Products<Config>, pick<same<Cache, f32>, Tf32x3Products<Config>, HalfProducts<Config>>>;

}  // namespace gk
