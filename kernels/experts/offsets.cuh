// Lists the tiles of rows that are already grouped, from offsets that may hold anything, and fills the rows of the
// result that no tile will write.
//
// An offset is valid if it is from 0 to the number of rows, and in order with every other that is. An expert needs both
// of its own. If all are valid, the rows outside them become zeros. If not, all rows become NaN, and the product then
// overwrites those of the valid experts.
#pragma once
#include "common/kernel.cuh"
#include "experts/tile_list.cuh"

namespace gk {

template <class Key> struct Offsets {
  const Key *data;
  i64 step, experts, rows;

  __device__ i64 operator[](int i) const { return data[i * step]; }
  __device__ bool inside(i64 offset) const { return u64(offset) <= u64(rows); }

  // Whether an expert's own two are inside and in order, which is all that safe reading needs.
  __device__ bool spans(int expert) const {
    i64 first = (*this)[expert], end = (*this)[expert + 1];
    return inside(first) && inside(end) && first <= end;
  }

  __device__ bool valid(int i) const {
    i64 own = (*this)[i];
    bool ordered = inside(own);
#pragma unroll 1
    for (int j = 0; ordered && j <= experts; ++j)
      if (i64 other = (*this)[j]; inside(other)) ordered = j < i ? other <= own : other >= own;
    return ordered;
  }
};

template <class Config> struct ListTiles {
  using T = typename Config::Element;
  static constexpr int threads = 256;

  struct Params {
    Offsets<typename Config::Key> offsets;
    TileListWriter tiles;
    Matrix<T> out;
    i64 width;
  };

  __device__ static void fill(const Params &p, i64 first, i64 end, f32 value) {
    for (i64 row = first + (blockIdx.x * threads + threadIdx.x) / 32; row < end; row += gridDim.x * threads / 32)
      for (i64 column = threadIdx.x % 32; column < p.width; column += 32) *p.out.at(row, column) = convert<T>(value);
  }

  __device__ static void run(const Params &p) {
    const auto &offsets = p.offsets;
    int experts = offsets.experts;
    bool sound = offsets.inside(offsets[0]);
    for (int expert = threadIdx.x; expert < experts; expert += threads) sound &= offsets.spans(expert);
    sound = __syncthreads_and(sound);
    if (blockIdx.x == 0) {
      RunningScan<threads> listed;
#pragma unroll 1
      for (int expert = threadIdx.x; expert < experts + int(threadIdx.x); expert += threads) {
        bool valid = expert < experts && (sound || (offsets.valid(expert) && offsets.valid(expert + 1)));
        int first = valid ? offsets[expert] : 0, end = valid ? offsets[expert + 1] : 0;
        p.tiles.append(listed, expert, first, end - first);
      }
      p.tiles.finish(listed);
    }
    if (sound) fill(p, 0, offsets[0], 0), fill(p, offsets[experts], offsets.rows, 0);
    else fill(p, 0, offsets.rows, __int_as_float(0x7fffffff));
  }
};

}  // namespace gk
