// The product that gives the gradient of activation(gate) * up, whose epilogue turns it into those of gate and of up
// and, if Valued, gives that value again. Formula is the elementwise one, and gets the gradient rounded, as if it were
// stored.
//
// The epilogue moves five times the bytes of a plain one, so it is meant for ping-pong, which hides it. A warp packs
// its accumulators to 16 bits, which frees the registers to load gate and up a chunk ahead. Each chunk passes through
// shared memory, so that a lane has 16 bytes of a row. What is streamed is evicted first, to leave L2 to the operands.
//
// Limited by the tensor cores or, if k is under about 2,000, by memory bandwidth.
#pragma once
#include "elementwise/gelu_mul.cuh"
#include "matmul/wgmma.cuh"

namespace gk {

template <class Config> struct GatedBackward : MatmulTiles<Config, GatedBackward<Config>> {
  using Base = MatmulTiles<Config, GatedBackward>;
  using Base::MmaM, Base::TileN, Base::Valued, Base::Prefetches, Base::Streams;
  using typename Base::T, typename Base::Acc, typename Base::Formula, typename Base::Stager, typename Base::Tile;

  // A chunk is 16 rows of a warp's. A lane has a run of 8 elements in every fourth.
  static constexpr int width = Stager::columns, across = TileN / width, chunks = MmaM * across, runs = 4;
  static constexpr bool reuses_accumulators = true;
  using Run = Vec<u32, 4>;

  struct Params {
    OperandMaps a, b;
    TensorMap out, out_rest;
    typename Base::Job::Params job;
    TileScheduler scheduler;
    Walk<Base::Job::rank, 3> map_offsets;
    const T *gate, *up;
    T *results[3];  // as Formula has them
    i64 pitch;      // of all five
  };

  struct Factors {
    Run gate[runs], up[runs];
  };

  // Where a lane's first run in a chunk is, and how many rows from there on are in bounds.
  struct Place {
    i64 offset;
    int rows;
  };

  __device__ static Place place_of(const Params &p, const Tile &tile, u32 chunk) {
    int row = tile.m0 + chunk / across * 64 + threadIdx.x % 32 / 8,
        column = tile.n0 + chunk % across * width + threadIdx.x % 8 * 8;
    return {row * p.pitch + column, chunk < chunks && column < int(p.job.n) ? int(p.job.m) - row : 0};
  }

  __device__ static void read_if(bool wanted, Run &run, const T *from) {
#define GK_READ(hint)                                                                                        \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global" hint ".v4.b32 {%0, %1, %2, %3}, [%5]; }" \
               : "+r"(run.at[0]), "+r"(run.at[1]), "+r"(run.at[2]), "+r"(run.at[3])                          \
               : "r"(u32(wanted)), "l"(from)                                                                 \
               : "memory")
    if constexpr (Streams) GK_READ(".cs");
    else GK_READ("");
#undef GK_READ
  }

  __device__ static void write_if(bool wanted, T *to, const Run &run) {
#define GK_WRITE(hint)                                                                 \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global" hint               \
               ".v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(u32(wanted)),                 \
               "l"(to), "r"(run.at[0]), "r"(run.at[1]), "r"(run.at[2]), "r"(run.at[3]) \
               : "memory")
    if constexpr (Streams) GK_WRITE(".cs");
    else GK_WRITE("");
#undef GK_WRITE
  }

  // Leaves the runs that are out of bounds as they were.
  __device__ static void read(const Params &p, Place at, Factors &into) {
#pragma unroll
    for (int i = 0; i < runs; ++i, at.offset += 4 * p.pitch)
      read_if(4 * i < at.rows, into.gate[i], p.gate + at.offset),
          read_if(4 * i < at.rows, into.up[i], p.up + at.offset);
  }

  // Half a warp asks L2 for its rows of gate, and the other half for those of up.
  __device__ static void prefetch_epilogue(const Params &p, const Tile &tile) {
#pragma unroll
    for (int i = 0; Prefetches && i < MmaM * across; ++i) {
      int row = min(tile.m0 + i / across * 64 + int(threadIdx.x % 16), int(p.job.m) - 1),
          column = min(tile.n0 + i % across * width, int(p.job.n) - 1);
      prefetch_line_to_l2((threadIdx.x & 16 ? p.up : p.gate) + row * p.pitch + column);
    }
  }

  __device__ static void finish(const Params &p, bool wanted, i64 offset, Run grad, Run gate, Run up) {
    Run results[3];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      auto of = [&](int shift) {
        auto element = [&](const Run &run) { return widen(T{u16(run.at[i] >> shift)}); };
        return Formula::apply(element(grad), element(gate), element(up));
      };
      auto first = of(0), second = of(16);
#pragma unroll
      for (int r = 0; r < 2 + Valued; ++r) results[r].at[i] = narrow_pair<T>(first.at[r], second.at[r]);
    }
#pragma unroll
    for (int r = 0; r < 2 + Valued; ++r) write_if(wanted, p.results[r] + offset, results[r]);
  }

  __device__ static void stage(const Stager &stager, const Run (&chunk)[width / 16]) {
    u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < width; j += 16)
      stmatrix(shared_address(stager.buffers) + Stager::template offset<width>(lane % 16, j + lane / 16 * 8),
               chunk[j / 16]);
  }

  __device__ static void store_tile(const Params &p, const Tile &tile, Acc &acc, Stager &stager) {
    Run packed[chunks][width / 16];
#pragma unroll
    for (int i = 0; i < chunks * width / 4; ++i) {
      const f32 *pair = acc[i / (TileN / 4)] + i % (TileN / 4) * 2;
      packed[i / 16][i / 4 % 4].at[i % 4] = narrow_pair<T>(pair[0], pair[1]);
    }
#pragma unroll
    for (auto &chunk : packed) fence_operand(chunk);  // or the conversions sink into the loop
    Factors next = {};
    read(p, place_of(p, tile, 0), next);
    stage(stager, packed[0]);
    u32 lane = threadIdx.x % 32;
#pragma unroll 1
    for (u32 chunk = 0; chunk < chunks; ++chunk) {
      Factors now = next;
      read(p, place_of(p, tile, chunk + 1), next);
      __syncwarp();
      Place at = place_of(p, tile, chunk);
#pragma unroll
      for (int i = 0; i < runs; ++i, at.offset += 4 * p.pitch) {
        const u8 *grad = stager.buffers + Stager::template offset<width>(4 * i + lane / 8, lane % 8 * 8);
        finish(p, 4 * i < at.rows, at.offset, load_run<4>(reinterpret_cast<const u32 *>(grad)), now.gate[i], now.up[i]);
      }
      __syncwarp();
#pragma unroll
      for (int i = 1; i < chunks; ++i)  // registers cannot be indexed
        if (i == chunk + 1) stage(stager, packed[i]);
    }
  }
};

}  // namespace gk
