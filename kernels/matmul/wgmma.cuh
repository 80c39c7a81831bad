// A GEMM on Hopper's wgmma, for a batch of matrices or a convolution's im2col: matmul/wgmma_mainloop.cuh with the
// epilogue of matmul/job.cuh.
#pragma once
#include "matmul/epilogue.cuh"
#include "matmul/wgmma_mainloop.cuh"

namespace gk {

// Loads tiles of A by TMA's im2col mode. The channels of a tap are a multiple of tile_k.
template <class SharedA> struct Im2colTileLoader {
  static constexpr u32 bytes = SharedA::bytes;
  const TensorMap &map;
  const Im2col &im2col;
  Im2col::Point corner;
  u32 image, group;

  __device__ void load(u8 *smem, u32 k, Mbarrier &mbar) const {
    auto tap = im2col.tap(k);
    int channel = group * u32(im2col.channels.value) + im2col.channels.remainder(k);
    map.load_im2col(smem, channel, corner.w, corner.h, image, tap.w, tap.h, mbar);
  }
};

// Design's Params begin as MatmulWgmma's do.
template <class Config, class Design> struct MatmulTiles : WgmmaMainloop<Config, Design> {
  using Base = WgmmaMainloop<Config, Design>;
  using Base::ClusterM, Base::ClusterN, Base::KMajorA, Base::KMajorB, Base::Store;
  using Base::Warpgroups, Base::MmaM, Base::TileN, Base::tile_m, Base::uses_tma_store;
  using typename Base::A, typename Base::B, typename Base::Acc;
  using typename Base::Shared, typename Base::Stager, typename Base::Reduction;
  using Job = MatmulJob<Config>;

  struct Tile {
    u32 matrix;
    int m0, n0;
  };

  template <class Params> __device__ static Tile locate(const Params &p, u32 index) {
    auto tile = Base::own_tile(p.scheduler, index);
    return {tile.matrix, int(tile.row) * tile_m, int(tile.column) * TileN};
  }

  template <class Params> __device__ static void prefetch_maps(const Params &p) {
    if (threadIdx.x == 128 * Warpgroups)
      (p.job.m < tile_m / ClusterN && KMajorA && !Job::is_im2col ? p.a.edge : p.a.whole).prefetch();
    if (threadIdx.x == 96) (p.job.n < TileN / ClusterM && KMajorB ? p.b.edge : p.b.whole).prefetch();
    if (threadIdx.x == 32 && uses_tma_store && TileN >= Stager::columns) p.out.prefetch();
    if (threadIdx.x == 64 && uses_tma_store && TileN % Stager::columns) p.out_rest.prefetch();
  }

  template <class Params> __device__ static auto loader_of_a(const Params &p, const Tile &tile, MulticastGroup group) {
    if constexpr (Job::is_im2col)
      return Im2colTileLoader<A>{p.a.whole, p.job.im2col, p.job.im2col.pixel(tile.m0), p.job.im2col.image(tile.m0),
                                 tile.matrix};
    else
      return TileLoader<A, ClusterN>(p.a, tile.m0, p.job.m, p.map_offsets.locate(tile.matrix).offset[0], group.slice,
                                     group.mask);
  }

  template <class Params> __device__ static auto loader_of_b(const Params &p, const Tile &tile, MulticastGroup group) {
    return TileLoader<B, ClusterM>(p.b, tile.n0, p.job.n, p.map_offsets.locate(tile.matrix).offset[1], group.slice,
                                   group.mask);
  }

  template <class Params> __device__ static void prefetch_epilogue(const Params &p, const Tile &tile) {
#pragma unroll
    for (int i = 0; i < MmaM; ++i) warp_epilogue(p, tile, i).template prefetch<TileN>();
  }

  template <class Params>
  __device__ static WarpEpilogue<Job> warp_epilogue(const Params &p, const Tile &tile, int mma_m, int column = 0) {
    return WarpEpilogue<Job>(p.job, p.job.matrices(tile.matrix), tile.m0 + 64 * mma_m, tile.n0 + column);
  }

  template <class Params>
  __device__ static void store_tile(const Params &p, const Tile &tile, Acc &acc, Stager &stager) {
#pragma unroll
    for (int i = 0; i < MmaM; ++i) {
      if constexpr (Store == direct_store) {
        warp_epilogue(p, tile, i).template apply_and_store<TileN>(acc[i]);
      } else {
        constexpr int chunk = Stager::columns, rest = TileN % chunk, whole = TileN - rest;
#pragma unroll
        for (int j = 0; j < whole; j += chunk) store_chunk<chunk>(p, tile, i, j, acc[i] + j / 2, stager, p.out);
        if constexpr (rest > 0) store_chunk<rest>(p, tile, i, whole, acc[i] + whole / 2, stager, p.out_rest);
      }
    }
  }

  template <int Chunk, class Params>
  __device__ static void store_chunk(const Params &p, const Tile &tile, int mma_m, int j, f32 *acc, Stager &stager,
                                     const TensorMap &map) {
    warp_epilogue(p, tile, mma_m).template apply<Chunk>(j, acc);
    int m0 = tile.m0 + 64 * mma_m, n0 = tile.n0 + j;
    if constexpr (uses_tma_store) {
      stager.template store_tma<Chunk>(acc, map, m0, n0, p.map_offsets.locate(tile.matrix).offset[2]);
    } else {
      auto out = p.job.matrices(tile.matrix).out;
      stager.template store_coalesced<Chunk>(acc, out.data + m0 * out.row + n0, out.row, int(p.job.m) - m0,
                                             int(p.job.n) - n0);
    }
  }

  template <class Params>
  __device__ static void reduce_split_k(const Params &p, Shared &s, const Tile &tile, Acc &acc) {
    constexpr int per_mma_m = TileN / 8;
    auto store_tile = [&](int quad, f32 *values) {
      warp_epilogue(p, tile, quad / per_mma_m, quad % per_mma_m * 8).template apply_and_store<8>(values);
    };
    Reduction::reduce(s.stages, acc[0], store_tile, &s.exchange);
  }
};

template <class Config> struct MatmulWgmma : MatmulTiles<Config, MatmulWgmma<Config>> {
  using Job = MatmulJob<Config>;

  struct Params {
    OperandMaps a, b;
    TensorMap out, out_rest;  // the last for a tile's columns beyond its whole chunks
    typename Job::Params job;
    TileScheduler scheduler;         // of clusters
    Walk<Job::rank, 3> map_offsets;  // the batch, as the third coordinate of each map
  };
};

}  // namespace gk
