// The arrays of the two grouped products, which Go packs in ops/experts, and what one tile of either multiplies.
#pragma once
#include "experts/offsets.cuh"
#include "quantized/weight.cuh"

namespace gk {

// The rows of x that a grouped product takes. If Sorted, its row i is the token of the pair order[i].
template <class T, bool Sorted> struct Tokens {
  Matrix<const T> x;
  const i32 *order;
  Divisor top_k;

  __device__ u32 token(u32 row) const { return Sorted ? top_k.quotient(u32(order[row])) : row; }
};

template <class T> struct DenseExperts {
  Matrix<const T> first;
  i64 stride;

  __device__ Matrix<const T> from(int expert, int output) const {
    return {first.at(output, 0) + expert * stride, first.row, first.column};
  }
};

template <class Config> struct PackedExperts {
  QuantizedWeight<Config> w;
  ColumnOrder order;
  i64 stride;

  __device__ const u8 *from(int expert, int output) const { return w.slab(expert * stride, u32(output) / 64); }
};

// out = x wᵀ + bias, for `tokens` of x's rows from `first` on and `outputs` of w's, summed over `depth`. w is a matrix
// or the first of its slabs. Without a bias, `constant` is added.
template <class T, bool Sorted, class Weights> struct TileProduct {
  Tokens<T, Sorted> x;
  Weights w;
  Matrix<T> out;
  Matrix<const T> bias;
  f32 constant;
  int first, tokens, outputs, depth;

  __device__ compute_t<T> bias_of(int output) const {
    return bias.data && output < outputs ? convert<compute_t<T>>(*bias.at(0, output)) : constant;
  }

  // Stores a warp's accumulator fragment of the transpose: 16 outputs from `output` on, by so many tokens. A lane's two
  // outputs are 8 apart, or neighbours if they come from a quantised weight. Those are one access if Paired.
  template <int Count, bool Neighbours, bool Paired> __device__ void store(int output, const f32 *acc) const {
    constexpr int apart = Neighbours ? 1 : 8;
    int token = threadIdx.x % 4 * 2;
    output += threadIdx.x % 32 / 4 * (1 + Neighbours);
    f32 added[] = {bias_of(output), bias_of(output + apart)};
    int valid[] = {output < outputs ? tokens - token : 0, output + apart < outputs ? tokens - token : 0};
    T *to = out.at(token, output);
#pragma unroll
    for (int later = 0; later < Count; later += later % 2 ? 7 : 1) {
      const f32 *own = acc + later / 8 * 4 + later % 2;
      u32 pair = narrow_pair<T>(own[0] + added[0], own[2] + added[1]);
      if constexpr (Paired) store_if(later < valid[0], reinterpret_cast<u32 *>(to), pair);
      else
        store_if(later < valid[0], to, T{u16(pair)}),
            store_if(later < valid[1], to + apart * out.column, T{u16(pair >> 16)});
      to += (later % 2 ? 7 : 1) * out.row;
      asm volatile("" : "+l"(to));  // or the compiler keeps every token's address, and spills
    }
  }
};

// out[rows of e] = x[rows of e] weights[e]ᵀ + bias[e]
template <class Config> struct GroupedJob {
  using T = typename Config::Element;

  pick<Config::Quantized, PackedExperts<Config>, DenseExperts<T>> weights;
  Tokens<T, Config::Sorted> tokens;
  Matrix<T> out;
  Matrix<const T> bias;
  i64 biased, n, k;
  GroupedScheduler<Config::TileRows> tiles;

  __device__ bool has(u32 index) const { return index < tiles.count(); }

  template <int Outputs> __device__ auto product(u32 index) const {
    GroupedTile tile = tiles.locate(index);
    int output = tile.column * Outputs;
    auto w = weights.from(tile.expert, output);
    return TileProduct<T, Config::Sorted, decltype(w)>{
        tokens,
        w,
        {out.at(tile.first_row, output), out.row, out.column},
        {biased ? bias.at(tile.expert, output) : nullptr, 0, bias.column},
        -0.0f,
        tile.first_row,
        tile.rows,
        min(int(n) - output, Outputs),
        int(k)};
  }
};

// out[e] = grad[rows of e]ᵀ x[rows of e], which is zero if there are none and NaN if their offsets are invalid. A tile
// takes the columns of grad as its tokens, and those of x as its weights.
template <class Config> struct WeightGradientJob {
  using T = typename Config::Element;

  Matrix<const T> grad, x;
  Matrix<T> out;
  i64 stride, n, k;
  Offsets<typename Config::Key> offsets;
  TileScheduler tiles;

  struct Rows {
    int first, count;
    bool valid;
  };

  __device__ Rows rows_of(int expert) const {
    if (!offsets.spans(expert)) return {};
    return {int(offsets[expert]), int(offsets[expert + 1] - offsets[expert]), true};
  }

  __device__ bool has(u32) const { return true; }

  template <int Outputs> __device__ auto product(u32 index) const {
    auto tile = tiles.locate(index);
    Rows rows = rows_of(tile.matrix);
    int token = tile.row * Config::TileRows, output = tile.column * Outputs;
    return TileProduct<T, false, Matrix<const T>>{{{grad.at(rows.first, 0), grad.column, grad.row}},
                                                  {x.at(rows.first, output), x.column, x.row},
                                                  {out.at(token, output) + tile.matrix * stride, out.row, out.column},
                                                  {},
                                                  rows.valid ? -0.0f : __int_as_float(0x7fffffff),
                                                  token,
                                                  min(int(n) - token, int(Config::TileRows)),
                                                  min(int(k) - output, Outputs),
                                                  rows.count};
  }
};

template <class Config> using JobOf = pick<Config::WeightGradient, WeightGradientJob<Config>, GroupedJob<Config>>;

}  // namespace gk
