// The store of an FP8 product's finished tile, as a 16-bit type, through shared memory and by TMA. It leaves in parts
// of 64 columns of B, each through one of EpilogueStages buffers, and TMA goes on while the next tile starts.
#pragma once
#include "common/strip_store.cuh"
#include "fp8/epilogue.cuh"

namespace gk {

template <class Config, int Columns> struct TileStore {
  using T = typename Config::Out;
  using Epilogue = StripEpilogue<Config>;
  static constexpr int stages = Config::EpilogueStages;
  static constexpr int warps = Config::Gated ? 8 : 4;  // that have 64 outputs between them, if the weight is A
  static constexpr int part_bytes = 64 * 128, bytes = Config::Warpgroups * 4 / warps * part_bytes;  // of a stage

  // With x as A, each warp stores its own strip.
  template <int Width>
  __device__ static void store_strip(u8 *buffer, const f32 *acc, const TensorMap &map, int m0, int n0, int warp) {
    u8 *strip = AccumulatorStore<T, 1>(buffer).template to_shared<Width>(acc);
    fence_proxy_async(), __syncwarp();
    if (elect_one()) map.store(strip, n0, m0 + 16 * warp, 0), bulk_commit();
  }

  // With a prepacked weight, several warps fill a swizzled line of 64 outputs for each token. A box is 16 tokens.
  template <int Width>
  __device__ static void store_lines(u8 *buffer, const f32 *acc, const TensorMap &map, int m0, int n0, int warp,
                                     bool waited) {
    u32 team = warp / warps, lane = threadIdx.x % 32, token = lane % 4 * 2 + Config::Gated * (lane / 16);
    u32 output = ScaledOperands<Config>::first_row(warp) % 64;
    buffer += team * part_bytes;
    if (waited) named_barrier_sync(1 + team, 32 * warps);
#pragma unroll
    for (int p = 0; p < Epilogue::pairs; ++p) {
      u8 *first = buffer + swizzled((token + p) * 128 + output * 2);
#pragma unroll
      for (int j = 0; j < Width; j += 8) *reinterpret_cast<u32 *>(first + j * 128) = Epilogue::narrowed(acc, j, p);
    }
    fence_proxy_async(), named_barrier_sync(1 + team, 32 * warps);
    if (warp % warps == 0 && elect_one()) {
#pragma unroll
      for (int j = 0; j < Width; j += 16) map.store(buffer + j * 128, (m0 >> Config::Gated) + 64 * team, n0 + j, 0);
      bulk_commit();
    }
    __syncwarp();
  }

  template <int First = 0>
  __device__ static void store(u8 *buffers, const f32 *acc, const TensorMap &whole, const TensorMap &rest, int m0,
                               int n0, int warp) {
    if constexpr (First < Columns) {
      constexpr int part = First / 64, width = Columns - First < 64 ? Columns - First : 64;
      constexpr bool waits = part == 0 || part >= stages;
      if constexpr (waits) bulk_wait_read<part == 0 ? 0 : stages - 1>();
      u8 *buffer = buffers + part % stages * bytes;
      if constexpr (Config::Packed) store_lines<width>(buffer, acc + First / 2, whole, m0, n0 + First, warp, waits);
      else store_strip<width>(buffer, acc + First / 2, width == 64 ? whole : rest, m0, n0 + First, warp);
      store<First + 64>(buffers, acc, whole, rest, m0, n0, warp);
    }
  }
};

}  // namespace gk
