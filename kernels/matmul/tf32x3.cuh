// A float32 GEMM from three TF32 products (common/tf32x3.cuh) on Hopper's wgmma, persistent and warp-specialised as
// matmul/wgmma_mainloop.cuh is.
//
// wgmma reads b from shared memory, so MatmulSplitOperand splits it beforehand. It can take a from registers, so the
// consumers split that as they load it, whichever way it lies. Each k-tile is summed from zero and then added to the
// accumulators. With Pingpong the two warpgroups issue their wgmmas in turn, so that one splits and adds while the
// other's run.
//
// Limited by the tensor cores.
#pragma once
#include "common/tf32x3.cuh"
#include "matmul/wgmma.cuh"

namespace gk {

template <class Config> struct MatmulTf32x3 : Config {
  using Config::TileN, Config::KMajorA, Config::Stages, Config::ClusterM, Config::Pingpong, Config::PromotionInterval;
  using Job = MatmulJob<Config>;

  static constexpr int tile_m = 128, consumers = 256, threads = consumers + 128, resident = 1;
  static constexpr bool waits_itself = true;
  using A = SharedTile<f32, tile_m, KMajorA>;
  using B = SharedTile<f32, TileN, true>;
  using Mainloop = Pipeline<Stages, ClusterM>;

  struct Params {
    OperandMaps a, b;  // a row of b has each k-tile's big parts and then its small ones
    typename Job::Params job;
    TileScheduler scheduler;         // of clusters
    Walk<Job::rank, 2> map_offsets;  // the batch, as the third coordinate of each map
  };

  struct Shared {
    struct {
      u8 a[A::bytes], big[B::bytes], small[B::bytes];
    } stages[Stages];
    Mainloop pipeline;
  };

  // Calls visit(matrix, m0, n0) for each of the block's tiles.
  template <class Visit> __device__ static void each_tile(const Params &p, Visit visit) {
    for (u32 index = blockIdx.x / ClusterM; index < p.scheduler.count; index += gridDim.x / ClusterM) {
      auto tile = p.scheduler.locate(index);
      visit(tile.matrix, int(tile.row * ClusterM + blockIdx.x % ClusterM) * tile_m, int(tile.column) * TileN);
    }
  }

  template <class JobParams>
  __device__ static auto loader_of_a(const OperandMaps &maps, const JobParams &job, u32 matrix, int m0, int z) {
    if constexpr (Job::is_im2col)
      return Im2colTileLoader<A>{maps.whole, job.im2col, job.im2col.pixel(m0), job.im2col.image(m0), matrix};
    else return TileLoader<A, 1>(maps, m0, job.m, z, 0, 0);
  }

  __device__ static void produce(const Params &p, Shared &s) {
    typename Mainloop::State state;
    each_tile(p, [&](u32 matrix, int m0, int n0) {
      auto z = p.map_offsets.locate(matrix);
      auto a = loader_of_a(p.a, p.job, matrix, m0, z.offset[0]);
      TileLoader<B, ClusterM> b(p.b, n0, p.job.n, z.offset[1], blockIdx.x % ClusterM, (1 << ClusterM) - 1);
#pragma unroll 1
      for (int k = 0; k < int(p.job.k); k += A::tile_k, state.advance()) {
        Mbarrier &mbar = s.pipeline.producer_acquire(state, a.bytes + 2 * b.bytes);
        auto &stage = s.stages[state.stage];
        a.load(stage.a, k, mbar), b.load(stage.big, 2 * k, mbar), b.load(stage.small, 2 * k + B::tile_k, mbar);
      }
    });
    if constexpr (ClusterM > 1) s.pipeline.producer_tail(state);
  }

  __device__ static void consume(const Params &p, Shared &s, int warp) {
    typename Mainloop::State state;
    int warpgroup = warp / 4;
    if (Pingpong && warpgroup == 1) named_barrier_arrive(1, consumers);
    each_tile(p, [&](u32 matrix, int m0, int n0) {
      f32 acc[TileN / 2] = {};
      Totals<f32, TileN / 2, PromotionInterval, true> totals;
      int k = 0;
#pragma unroll 1
      do {
        s.pipeline.consumer_wait(state);
        auto &stage = s.stages[state.stage];
        Vec<u32, 4> big[4], small[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          auto parts = split_tf32(A::fragment(stage.a, 16 * warp, i * A::mma_k));
          big[i] = parts.big, small[i] = parts.small;
        }
        fence_operand(big), fence_operand(small);

        f32 recent[TileN / 2];
        auto mma = [&](const Vec<u32, 4> &a, const u8 *b, int step, bool accumulate) {
          Wgmma<TileN>::template mma<f32, B>(recent, a, descriptor<B>(b) + step * descriptor_step<B>, accumulate);
        };
        if (Pingpong) named_barrier_sync(1 + warpgroup, consumers);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; ++i) mma(small[i], stage.big, i, i > 0), mma(big[i], stage.small, i, true);
        if (Pingpong) named_barrier_arrive(2 - warpgroup, consumers);  // early, since the other takes a while to start
#pragma unroll
        for (int i = 0; i < 4; ++i) mma(big[i], stage.big, i, true);
        wgmma_commit();
        wgmma_wait<0>(), fence_operand(recent);
        s.pipeline.consumer_release_each_if(true, state.stage), state.advance();
#pragma unroll
        for (int i = 0; i < TileN / 2; ++i) acc[i] += recent[i];
        k += A::tile_k;
        if (totals.due(k / A::tile_k)) totals.promote(acc);
      } while (k < int(p.job.k));
      totals.finish(acc);
      WarpEpilogue<Job>(p.job, p.job.matrices(matrix), m0 + 16 * warp, n0).template apply_and_store<TileN>(acc);
    });
    if (Pingpong && warpgroup == 0) named_barrier_sync(1, consumers);  // for the other's last arrival
  }

  __device__ static void run(const Params &p) {
    Shared &s = *reinterpret_cast<Shared *>(aligned_shared());
    if (threadIdx.x == 0) s.pipeline.init(consumers);
    __syncthreads();
    if constexpr (ClusterM > 1) cluster_arrive(), cluster_wait();
    await_previous_kernel();

    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // which the compiler then knows to be uniform
    if (warp >= consumers / 32) {
      setmaxnreg_dec<40>();
      if (warp == consumers / 32 && elect_one()) produce(p, s);
    } else {
      setmaxnreg_inc<232>();
      consume(p, s, warp);
    }
  }
};

// Splits b, of any strides, for that kernel. A block takes 32 rows of one k-tile, through shared memory so that it can
// read along either axis. What lies beyond k becomes zero.
//
// Limited by memory bandwidth.
template <class Config> struct MatmulSplitOperand {
  static constexpr int side = 32, threads = 256, lines = threads / side;

  struct Params {
    Matrix<f32> to;
    Matrix<const f32> from;
    i64 n, k, k_major;
    Walk<Config::BatchRank, 2> batch;
    TileScheduler scheduler;
  };

  __device__ static void run(const Params &p) {
    __shared__ f32 values[side][side + 1];
    auto tile = p.scheduler.locate(blockIdx.x);
    auto place = p.batch.locate(tile.matrix);
    i64 n0 = i64(tile.row) * side, k0 = i64(tile.column) * side;
    int lane = threadIdx.x % side, first = threadIdx.x / side;
#pragma unroll
    for (int line = first, i = 0; i < side / lines; ++i, line += lines) {
      int row = p.k_major ? line : lane, k = p.k_major ? lane : line;
      values[row][k] = n0 + row < p.n && k0 + k < p.k ? p.from.at(n0 + row, k0 + k)[place.offset[1]] : 0;
    }
    __syncthreads();
#pragma unroll
    for (int row = first, i = 0; i < side / lines; ++i, row += lines) {
      auto parts = split_tf32(values[row][lane]);
      f32 *to = p.to.data + place.offset[0] + (n0 + row) * p.to.row + 2 * k0 + lane;
      if (n0 + row < p.n) to[0] = parts.big, to[side] = parts.small;
    }
  }
};

}  // namespace gk
