// A warp-specialised, weight-only quantised GEMM on Hopper's wgmma, for 16-bit x. Its Job has one weight or
// several, and the epilogue.
//
// One producer thread loads stages of codes, records and x by TMA. Each consumer warpgroup has Slabs times 64 outputs
// by Tokens, and dequantises one step of a slab while the tensor cores multiply the last.
//
// With few tiles, k is split: among KSlices sets of Warpgroups, which take alternate stages, and over a cluster of
// ClusterK blocks. Otherwise the kernel is persistent.
//
// Limited by memory bandwidth with few tokens, and by the tensor cores with many.
#pragma once
#include "common/promotion.cuh"
#include "common/split_sums.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "quantized/stage.cuh"
#include "quantized/sums.cuh"

namespace gk {

template <class Config, class Job = QuantizedJob<Config>> struct QuantizedWgmma : Config {
  using Config::GroupSize;
  using Config::KSlices, Config::ClusterK, Config::BlocksPerSM, Config::PromotionInterval;
  using Config::RaggedK;  // k ends inside a stage
  using Config::Warpgroups, Config::Slabs, Config::Tokens, Config::Steps, Config::Stages;

  static constexpr int tile_slabs = Warpgroups * Slabs, consumers = Warpgroups * KSlices, resident = BlocksPerSM;
  static constexpr bool moves_registers = consumers > 1 && (Slabs * Tokens) > (consumers == 2 ? 192 : 128),
                        waits_itself = true;
  static constexpr int threads = 128 * consumers + (moves_registers ? 128 : 32);
  static_assert(Stages % KSlices == 0 && Steps * Slabs % 2 == 0);

  using T = typename Job::T;
  using Source = typename Job::template Source<tile_slabs>;
  using Stage = QuantizedStage<Job, Source::staged, Tokens, Steps, GroupSize>;
  using X = typename Stage::X;
  using Mainloop = Pipeline<Stages, 1>;
  using Reduction = SplitKReduction<Warpgroups * 128, KSlices, ClusterK, Slabs * Tokens / 8>;

  struct Params {
    OperandMaps x;
    Job job;              // whose offsets of x are along its maps' third axis
    i64 prefetch_stages;  // of the weight, which are prefetched to L2 before the PDL wait
  };

  struct Shared {
    Stage stages[Stages];
    Mainloop pipeline;
    DsmemExchange exchange;
  };

  // The first column of the cluster's block i.
  __device__ static u32 first_column(const Job &job, u32 i) {
    return u32(job.w.k + Stage::columns - 1) / Stage::columns * i / ClusterK * Stage::columns;
  }

  // Safe before the PDL wait: L2 is coherent with any later write.
  __device__ static void prefetch(const Params &p) {
    const Job &job = p.job;
    Source source(job, job.scheduler.locate(blockIdx.x / ClusterK));
    u32 begin = first_column(job, blockIdx.x % ClusterK), end = first_column(job, blockIdx.x % ClusterK + 1);
    for (u32 column = begin; column < min(end, begin + u32(p.prefetch_stages) * Stage::columns);
         column += Stage::columns) {
      typename Stage::Extent extent(job.w, column);
      for (int i = 0; i < source.count; ++i) {
        u64 slab = reinterpret_cast<u64>(source.slab(job, i));
        prefetch_to_l2(slab + extent.codes, extent.code_bytes),
            prefetch_to_l2(slab + extent.records, extent.record_bytes);
      }
    }
  }

  __device__ static void produce(const Params &p, Shared &s) {
    const Job &job = p.job;
    typename Mainloop::State state;
    u32 begin = first_column(job, blockIdx.x % ClusterK), end = first_column(job, blockIdx.x % ClusterK + 1);
    for (u32 index = blockIdx.x / ClusterK; index < job.scheduler.count; index += gridDim.x / ClusterK) {
      auto tile = job.scheduler.locate(index);
      TileLoader<X, 1> x(p.x, tile.row * Tokens, job.m, job.offset(tile.matrix, Job::of_x), 0, 0);
      Source source(job, tile);
#pragma unroll 1
      for (u32 column = begin; column < end; column += Stage::columns, state.advance()) {
        typename Stage::Extent extent(job.w, column);
        Stage &stage = s.stages[state.stage];
        Mbarrier &mbar = s.pipeline.producer_acquire(
            state, Steps * x.bytes + source.count * (extent.code_bytes + extent.record_bytes));
#pragma unroll
        for (int i = 0; i < Source::staged; ++i) {
          const u8 *slab = source.slab(job, i);
          if (i >= source.count) break;
          bulk_load(stage.codes[i], slab + extent.codes, extent.code_bytes, mbar);
          bulk_load(stage.records[i], slab + extent.records, extent.record_bytes, mbar);
        }
#pragma unroll
        for (int step = 0; step < Steps; ++step) x.load(stage.x[step], column + 64 * step, mbar);
      }
    }
  }

  __device__ static void consume(const Job &job, Shared &s, int slab, int k_slice) {
    typename Mainloop::State state;
    state.skip(k_slice);
    int begin = first_column(job, blockIdx.x % ClusterK) + k_slice * Stage::columns,
        end = first_column(job, blockIdx.x % ClusterK + 1);
    for (u32 index = blockIdx.x / ClusterK; index < job.scheduler.count; index += gridDim.x / ClusterK) {
      f32 acc[Slabs][Tokens / 2];
      define_operand(acc);
      Totals<f32, Slabs * Tokens / 2, PromotionInterval, true> totals;
      Vec<u32, 4> fragments[2][4];
      typename Stage::Decoder decoders[Slabs];
      auto codes = Source::codes(job, index, slab);
      u32 last = 0;
      int column = begin;
#pragma unroll 1
      do {  // a branch that skips the loop would make ptxas serialise the wgmmas
        s.pipeline.consumer_wait(state);
        const Stage &stage = s.stages[state.stage];
#pragma unroll
        for (int n = 0; n < Steps * Slabs; ++n) {
          int step = n / Slabs, i = n % Slabs, remaining = int(job.w.k) - column - 64 * step;
          wgmma_wait<1>();
          if (n == 1) s.pipeline.consumer_release_each_if(column != begin, last);
          stage.decode(job.w, column, codes.slab(i), step, decoders[i], fragments[n % 2], codes.thread(i));
          if (RaggedK && remaining < 64) Stage::trim(fragments[n % 2], remaining);
          fence_operand(fragments[n % 2]), wgmma_fence();
#pragma unroll
          for (int j = 0; j < 4; ++j)
            Wgmma<Tokens>::template mma<T, X>(acc[i], fragments[n % 2][j],
                                              descriptor<X>(stage.x[step]) + j * descriptor_step<X>,
                                              column != begin || step > 0 || j > 0);
          wgmma_commit();
        }
        last = state.stage, state.skip(KSlices);
        if (totals.due(column / (KSlices * Stage::columns) + 1))
          wgmma_wait<0>(), fence_operand(acc), totals.promote(acc[0]), fence_operand(acc);
      } while ((column += KSlices * Stage::columns) < end);
      wgmma_wait<0>();
      s.pipeline.consumer_release_each_if(true, last);
      fence_operand(acc), totals.finish(acc[0]);

      auto tile = job.scheduler.locate(index);
      int token = tile.row * Tokens, output = (tile.column * tile_slabs + slab) * 64 + threadIdx.x / 32 % 4 * 16;
      if constexpr (KSlices * ClusterK > 1) {
        static_assert(Reduction::bytes <= sizeof(s.stages));
        auto store_quad = [&](int quad, const f32 *values) {
          job.template store_tile<8>(tile.matrix, token + quad % (Tokens / 8) * 8, output + quad / (Tokens / 8) * 64,
                                     values);
        };
        Reduction::reduce(s.stages, acc[0], store_quad, &s.exchange);
        return;
      } else {
#pragma unroll
        for (int i = 0; i < Slabs; ++i) job.template store_tile<Tokens>(tile.matrix, token, output + 64 * i, acc[i]);
      }
    }
  }

  __device__ static void run(const Params &p) {
    Shared &s = *reinterpret_cast<Shared *>(aligned_shared());
    if (threadIdx.x == 0) s.pipeline.init(128 * Warpgroups);
    if (threadIdx.x == 64) Reduction::expect(s.exchange);
    if (threadIdx.x == 32) (p.job.m < Tokens ? p.x.edge : p.x.whole).prefetch();
    __syncthreads();
    // The shuffle tells the compiler that the value is warp-uniform, which keeps descriptors in uniform registers.
    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp == 0 && elect_one()) prefetch(p);
    __syncwarp();
    await_previous_kernel();

    if (warp / 4 == consumers) {
      if constexpr (moves_registers) setmaxnreg_dec<consumers == 2 ? 40 : 32>();
      if (warp == 4 * consumers && elect_one()) produce(p, s);
      __syncwarp();
      if constexpr (ClusterK > 1) s.exchange.sync_peers();
    } else {
      if constexpr (moves_registers) setmaxnreg_inc<consumers == 2 ? 232 : 160>();
      consume(p.job, s, warp / 4 % Warpgroups * Slabs, warp / 4 / Warpgroups);
    }
  }
};

template <class Config> using QuantizedSumsWgmma = QuantizedWgmma<Config, QuantizedSumsJob<Config>>;

}  // namespace gk
