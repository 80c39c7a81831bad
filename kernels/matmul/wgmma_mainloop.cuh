// The mainloop of a persistent, warp-specialised GEMM on Hopper's wgmma, for 16-bit types and TF32, after CUTLASS's
// cooperative and ping-pong kernels.
//
// One producer thread loads k-tiles of a and b by TMA, Stages ahead of the consumer warpgroups and on into the next
// tile. Each of those has MmaM times 64 rows by TileN columns of accumulators. They cooperate on one tile or, with
// Pingpong, take alternate tiles, so that one's epilogue overlaps the other's mainloop.
//
// A cluster has ClusterM by ClusterN neighbouring tiles, which multicast the operands that they share. It may also
// split k over ClusterK blocks, which reduce through distributed shared memory in a fixed order.
//
// Limited by the tensor cores and the power that they draw; with few rows, by memory bandwidth.
#pragma once
#include "common/promotion.cuh"
#include "common/split_sums.cuh"
#include "common/strip_store.cuh"
#include "common/wgmma.cuh"

namespace gk {

// How the epilogue stores: from registers, by TMA, by TMA into the transpose, or through shared memory by the warp
// itself.
enum StoreMethod { direct_store, tma_store, transposed_tma_store, staged_store };

// A block's place among those with which it shares a tile of an operand, and their mask.
struct MulticastGroup {
  int slice;
  u16 mask;
};

// Design inherits from this, and says where a tile's operands and results are. Its Params have a `scheduler` of
// clusters and a `job` with k.
template <class Config, class Design> struct WgmmaMainloop : Config {
  using Config::BlocksPerSM, Config::PromotionInterval;
  using Config::ClusterM, Config::ClusterN, Config::ClusterK;
  using Config::KMajorA, Config::KMajorB, Config::Stages, Config::Store, Config::EpilogueStages;
  using Config::Warpgroups, Config::MmaM, Config::TileN, Config::Pingpong;

  static constexpr int cooperating = Pingpong ? 1 : Warpgroups, tile_m = 64 * MmaM * cooperating;
  static constexpr int cluster_tiles = ClusterM * ClusterN, cluster = cluster_tiles * ClusterK;

  // setmaxnreg takes whole warpgroups, so where the consumers need the producer's registers, it is a warpgroup too.
  static constexpr bool moves_registers = Warpgroups > 1 && (MmaM * TileN) >= (Warpgroups == 2 ? 224 : 160);
  static constexpr int threads = 128 * Warpgroups + (moves_registers ? 128 : 32), resident = BlocksPerSM;
  static constexpr bool waits_itself = true;

  using T = typename Config::Element;
  using A = SharedTile<T, tile_m, KMajorA>;
  using B = SharedTile<T, TileN, KMajorB>;
  using Acc = f32[MmaM][TileN / 2];
  static constexpr int stage_bytes = A::bytes + B::bytes;
  static constexpr bool uses_tma_store = Store == tma_store || Store == transposed_tma_store;
  static constexpr bool a_in_regs = same<T, f32> && !KMajorA;  // wgmma cannot transpose TF32, so threads load A
  using Stager = AccumulatorStore<T, EpilogueStages, Store == transposed_tma_store>;
  using Mainloop = Pipeline<Stages, cluster_tiles, cluster>;
  using Reduction = SplitKReduction<Warpgroups * 128, 1, ClusterK, MmaM * TileN / 8, cluster_tiles>;

  struct Shared {
    u8 stages[Stages][stage_bytes];
    union {
      u8 epilogue[Store == direct_store ? 1024 : Warpgroups * 4 * EpilogueStages * Stager::bytes];
      DsmemExchange exchange;  // for split-K, which stores directly
    };
    Mainloop pipeline;
  };

  __device__ static u32 rank() { return blockIdx.x % cluster; }
  __device__ static u32 k_rank() { return rank() / cluster_tiles; }
  __device__ static u32 clusters() { return gridDim.x / cluster; }

  // The rows of A between two warpgroups' first, and between those of a warpgroup's wgmmas. Design may have others.
  static constexpr int warpgroup_stride = MmaM * 64, mma_stride = 64;

  // The block's own tile, counted in tiles.
  __device__ static TileScheduler::Tile own_tile(const TileScheduler &scheduler, u32 index) {
    auto tile = scheduler.locate(index);
    return {tile.matrix, tile.row * ClusterM + rank() % ClusterM,
            tile.column * ClusterN + rank() / ClusterM % ClusterN};
  }

  // The first k-tile of the blocks whose k_rank is i.
  template <class Params> __device__ static int first_k_tile(const Params &p, u32 i) {
    return u32(p.job.k + A::tile_k - 1) / A::tile_k * i / ClusterK;
  }

  template <class Params> __device__ static void produce(const Params &p, Shared &s) {
    typename Mainloop::State state;
    int begin = first_k_tile(p, k_rank()), end = first_k_tile(p, k_rank() + 1);
    int row = rank() % ClusterM, column = rank() / ClusterM % ClusterN;
    u16 a_mask = (1 | 1 << ClusterM) << (k_rank() * cluster_tiles + row),
        b_mask = 3 << (k_rank() * cluster_tiles + column * ClusterM);
    for (u32 index = blockIdx.x / cluster; index < p.scheduler.count; index += clusters()) {
      auto tile = Design::locate(p, index);
      auto a = Design::loader_of_a(p, tile, {column, a_mask});
      auto b = Design::loader_of_b(p, tile, {row, b_mask});
#pragma unroll 1
      for (int k = begin * A::tile_k; k < end * A::tile_k; k += A::tile_k, state.advance()) {
        Mbarrier &mbar = s.pipeline.producer_acquire(state, a.bytes + b.bytes);
        a.load(s.stages[state.stage], k, mbar), b.load(s.stages[state.stage] + A::bytes, k, mbar);
      }
    }
    if constexpr (cluster_tiles > 1) s.pipeline.producer_tail(state);
  }

  // Issues the wgmmas of one stage, for the rows from `row` on.
  __device__ static void mma(Acc &acc, const u8 *stage, int row, bool accumulate) {
    Vec<u32, 4> fragments[MmaM][4];
    if constexpr (a_in_regs) {
#pragma unroll
      for (int i = 0; i < MmaM * 4; ++i)
        fragments[i / 4][i % 4] =
            A::fragment(stage, row + i / 4 * Design::mma_stride + threadIdx.x / 32 % 4 * 16, i % 4 * A::mma_k);
    }
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      u64 b = descriptor<B>(stage + A::bytes) + step * descriptor_step<B>;
#pragma unroll
      for (int i = 0; i < MmaM; ++i) {
        if constexpr (a_in_regs)
          Wgmma<TileN>::template mma<T, B>(acc[i], fragments[i][step], b, accumulate || step > 0);
        else
          Wgmma<TileN>::template mma<T, A, B>(
              acc[i], descriptor<A>(stage, row + Design::mma_stride * i) + step * descriptor_step<A>, b,
              accumulate || step > 0);
      }
    }
    wgmma_commit();
    if constexpr (a_in_regs) wgmma_wait<0>();  // before the fragments' registers are used again
  }

  template <class Params> __device__ static void consume(const Params &p, Shared &s, int warpgroup) {
    typename Mainloop::State state;
    Stager stager(s.epilogue);
    int k_tiles = first_k_tile(p, k_rank() + 1) - first_k_tile(p, k_rank()),
        row = Pingpong ? 0 : warpgroup * Design::warpgroup_stride;
    u32 first = blockIdx.x / cluster;
    if (Pingpong) state.skip(warpgroup * k_tiles);
    for (u32 index = first + Pingpong * warpgroup * clusters(); index < p.scheduler.count;
         index += (1 + Pingpong) * clusters()) {
      auto tile = Design::locate(p, index);
      tile.m0 += row + threadIdx.x / 32 % 4 * 16;
      Design::prefetch_epilogue(p, tile);
      if (Pingpong && index != first) named_barrier_sync(1 + warpgroup, 256);

      Acc acc;
      define_operand(acc);
      Totals<f32, MmaM * TileN / 2, PromotionInterval, true> totals;
      u32 last = 0;
      int k_tile = 0;
#pragma unroll 1
      do {  // a branch that skips the loop would make ptxas serialise the wgmmas
        s.pipeline.consumer_wait(state);
        mma(acc, s.stages[state.stage], row, k_tile > 0);
        wgmma_wait<1>();
        if constexpr (a_in_regs) s.pipeline.consumer_release_each_if(true, state.stage);
        else if (k_tile > 0) s.pipeline.consumer_release(last);
        last = state.stage, state.advance();
        if (totals.due(k_tile + 1)) wgmma_wait<0>(), fence_operand(acc), totals.promote(acc[0]), fence_operand(acc);
      } while (++k_tile < k_tiles);
      if (Pingpong && index + clusters() < p.scheduler.count) named_barrier_arrive(2 - warpgroup, 256);
      wgmma_wait<0>();
      if constexpr (!a_in_regs) s.pipeline.consumer_release(last);
      if (Pingpong) state.skip(k_tiles);
      fence_operand(acc), totals.finish(acc[0]);

      // The pipeline's stages are free by now, so the reduction uses them.
      static_assert(ClusterK == 1 || Reduction::bytes <= sizeof(s.stages));
      if constexpr (ClusterK > 1) Design::reduce_split_k(p, s, tile, acc);
      else Design::store_tile(p, tile, acc, stager);
    }
    if (uses_tma_store) stager.drain();
  }

  template <class Params> __device__ static void run(const Params &p) {
    Shared &s = *reinterpret_cast<Shared *>(aligned_shared());
    if (threadIdx.x == 0) s.pipeline.init((a_in_regs ? 128 : 4) * cooperating), Reduction::expect(s.exchange);
    Design::prefetch_maps(p);
    __syncthreads();
    if constexpr (cluster_tiles > 1) cluster_arrive(), cluster_wait();
    await_previous_kernel();

    // The shuffle tells the compiler that the value is warp-uniform, which keeps descriptors in uniform registers.
    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warpgroup = warp / 4;
    if (warpgroup == Warpgroups) {
      if constexpr (moves_registers) setmaxnreg_dec<Warpgroups == 2 ? 40 : 32>();
      if (warp == 4 * Warpgroups && elect_one()) produce(p, s);
      __syncwarp();
      if constexpr (ClusterK > 1) s.exchange.sync_peers();
    } else {
      if constexpr (moves_registers) setmaxnreg_inc<Warpgroups == 2 ? 232 : 160>();
      consume(p, s, warpgroup);
    }
  }
};

}  // namespace gk
