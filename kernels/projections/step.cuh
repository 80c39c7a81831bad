// A linear layer of a decoding step, with what comes before and after it, for a few tokens of a 16-bit type:
//
//   x += rms_norm(delta)
//   out = rms_norm(x) wᵀ + bias + residual, or activation(gate) * up
//
// The aim is that the weights stream from memory across kernel boundaries. The kernel is persistent, leaves room on its
// SM for the next ones, and releases those at once. Its producer warps never wait for the previous kernel, so the
// pipeline is full by the time that x exists. Each block then normalises x for itself. The consumer warps split k, with
// the weights as mma.sync's operand A, and add their sums through shared memory.
//
// Limited by memory bandwidth.
#pragma once
#include "common/activation.cuh"
#include "common/layers.cuh"
#include "common/mma.cuh"
#include "common/operand.cuh"
#include "common/team.cuh"
#include "common/wgmma.cuh"
#include "projections/weight_tiles.cuh"

namespace gk {

template <class Config> struct StepLinear : Config {
  using Config::K, Config::Tokens, Config::Layers, Config::Gated, Config::Normed, Config::HasDelta, Config::HasResidual;
  using Config::Warps, Config::Stages, Config::Steps;
  using T = typename Config::Element;
  using Tiles = pick<Config::Quantized, QuantizedTiles<Config>, DenseTiles<Config>>;
  using Vector = Vec<T, 8>;
  using WeightPipeline = Pipeline<Stages, 1>;

  // `threads` only bounds the registers. A block has a warpgroup besides the consumers, which produces.
  static constexpr int consumers = 32 * Warps, threads = 65536 / Config::Registers / 128 * 128, resident = 1;
  static constexpr int passes = Gated ? 2 : 1, steps_per_warp = Steps / Warps;
  static constexpr int vectors = (K / 8 + consumers - 1) / consumers;  // that a thread has of each token
  static constexpr bool waits_itself = true;

  struct Norm {
    const T *weight;
    f64 eps, offset;
  };

  struct Params {
    Tiles weights;
    LinearLayers<T, Layers> layers;
    Matrix<const T> x, delta, residual;
    Matrix<T> sum;  // x + rms_norm(delta)
    Norm norm, delta_norm;
    i64 first_tile[Layers], tiles;
  };

  struct Shared {
    typename Tiles::Stage stages[Stages];
    alignas(16) T x[Tokens][K + 8];
    f32 sums[2][passes][Warps][Tokens][16];  // of two tiles in turn
    f32 squares[2][Tokens][Warps];
    WeightPipeline pipeline;
  };

  struct Tile {
    int layer, row, outputs;

    __device__ Tile(const Params &p, u32 number) : layer(0) {
#pragma unroll
      for (int i = 1; i < Layers && !Gated; ++i) layer += number >= u32(p.first_tile[i]);
      row = (number - p.first_tile[layer]) * Tiles::rows, outputs = p.layers.outputs[layer];
    }
  };

  // By one thread of each producer warp.
  __device__ static void produce(const Params &p, Shared &s, int warp) {
    typename WeightPipeline::State state;
#pragma unroll 1
    for (u32 number = blockIdx.x; number < u32(p.tiles); number += gridDim.x) {
      Tile tile(p, number);
#pragma unroll 1
      for (int layer = tile.layer; layer < tile.layer + passes; ++layer) {
#pragma unroll 1
        for (int column = 0; column < K; column += Tiles::columns, state.advance()) {
          s.pipeline.empty[state.stage].wait(state.phase ^ 1);
          p.weights.load(s.stages[state.stage], s.pipeline.full[state.stage], warp, layer, tile.row, tile.outputs,
                         column);
        }
      }
    }
  }

  // Calls visit(i, column) for this thread's vectors of a row.
  template <class Visit> __device__ static void for_each_vector(Visit visit) {
#pragma unroll
    for (int i = 0; i < vectors; ++i)
      if (int column = (i * consumers + threadIdx.x) * 8; (i + 1) * consumers * 8 <= K || column < K) visit(i, column);
  }

  __device__ static void sync_consumers() { named_barrier_sync(1, consumers); }

  // Calls take(token, column, values) with the normalised vectors of the rows that get(token, column) gives.
  template <class Get, class Take>
  __device__ static void normalize(const Norm &norm, const Vector (&weights)[vectors], f32 (&squares)[Tokens][Warps],
                                   Get get, Take take) {
#pragma unroll
    for (int token = 0; token < Tokens; ++token) {
      f32 sum = 0;
      for_each_vector([&](int, int column) {
        for (T element : get(token, column).at) sum = fma(widen(element), widen(element), sum);
      });
      sum = LaneReduction<32>::sum(sum);
      if (threadIdx.x % 32 == 0) squares[token][threadIdx.x / 32] = sum;
    }
    sync_consumers();
#pragma unroll(Tokens > 2 ? 1 : Tokens)
    for (int token = 0; token < Tokens; ++token) {
      f32 sum = 0;
#pragma unroll
      for (f32 part : squares[token]) sum += part;
      f32 factor = inverse_root(divide(sum, f32(K)) + f32(norm.eps));
      for_each_vector([&](int i, int column) {
        Vector run = get(token, column);
#pragma unroll
        for (int j = 0; j < 8; ++j)
          run.at[j] = convert<T>(product(widen(run.at[j]), factor) * (f32(norm.offset) + widen(weights[i].at[j])));
        take(token, column, run);
      });
    }
  }

  // Leaves the product's input in shared memory. Until the last barrier a thread touches only its own vectors of it.
  __device__ static void prepare_input(const Params &p, Shared &s) {
    Vector weights[vectors], delta_weights[vectors];
    for_each_vector([&](int i, int column) {
      if (Normed) weights[i] = load_aligned<8>(p.norm.weight + column);
      if (HasDelta) delta_weights[i] = load_aligned<8>(p.delta_norm.weight + column);
    });
    await_previous_kernel();
#pragma unroll
    for (int token = 0; token < Tokens; ++token)
      for_each_vector([&](int, int column) { cp_async_16(&s.x[token][column], p.x.at(token, 0) + column); });
    cp_async_commit();
    auto held = [&](int token, int column) { return load_run<8>(&s.x[token][column]); };
    auto hold = [&](int token, int column, const Vector &run) { store_run(&s.x[token][column], run); };
    if constexpr (HasDelta) {
      auto delta = [&](int token, int column) { return load_aligned<8>(p.delta.at(token, 0) + column); };
      normalize(p.delta_norm, delta_weights, s.squares[1], delta, [&](int token, int column, const Vector &added) {
        cp_async_wait();
        Vector run = held(token, column);
#pragma unroll
        for (int j = 0; j < 8; ++j) run.at[j] = convert<T>(widen(run.at[j]) + widen(added.at[j]));
        hold(token, column, run);
        if (blockIdx.x == 0) store_aligned(p.sum.at(token, 0) + column, run);
      });
    }
    cp_async_wait();
    if constexpr (Normed) normalize(p.norm, weights, s.squares[0], held, hold);
    sync_consumers();
  }

  // Multiplies the warp's part of k, and leaves the sums in shared memory.
  __device__ static void multiply(const Params &p, Shared &s, typename WeightPipeline::State &state, int row,
                                  f32 (&sums)[Tokens][16]) {
    int lane = threadIdx.x % 32, first = threadIdx.x / 32 * steps_per_warp;
    const T *x = &s.x[min(lane % 8, Tokens - 1)][64 * first + lane / 8 * 8];
    f32 acc[2][4] = {};  // two chains, for the tensor cores' latency
#pragma unroll 1
    for (int column = 0; column < K; column += Tiles::columns, state.advance()) {
      s.pipeline.consumer_wait(state);
      typename Tiles::Decoder decoder;
#pragma unroll
      for (int i = 0; i < steps_per_warp; ++i) {
        if (K % Tiles::columns && column + 64 * (first + i) >= K) break;
        Vec<u32, 4> a[4];
        p.weights.fragments(s.stages[state.stage], row, first, i, decoder, a);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          Vec<u32, 4> b = ldmatrix(shared_address(x + column + 64 * i + 32 * j));
          mma<T>(acc[0], a[2 * j], b.at[0], b.at[1]), mma<T>(acc[1], a[2 * j + 1], b.at[2], b.at[3]);
        }
      }
      s.pipeline.consumer_release_each_if(true, state.stage);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (int token = lane % 4 * 2 + i % 2; token < Tokens) sums[token][Tiles::row_of(i / 2)] = acc[0][i] + acc[1][i];
  }

  __device__ static void consume(const Params &p, Shared &s) {
    if (u32 number = blockIdx.x + threadIdx.x * gridDim.x; number < u32(p.tiles)) {
      if (Tile tile(p, number); p.layers.biased[tile.layer]) prefetch_line_to_l2(p.layers.bias[tile.layer] + tile.row);
    }
    prepare_input(p, s);
    typename WeightPipeline::State state;
    int token = threadIdx.x / 16, row = threadIdx.x % 16, turn = 0;
#pragma unroll 1
    for (u32 number = blockIdx.x; number < u32(p.tiles); number += gridDim.x, turn ^= 1) {
      Tile tile(p, number);
      int output = tile.row + row;
      bool stores = token < Tokens && row < Tiles::rows && output < tile.outputs;
      T bias[passes] = {}, residual = {};  // not widened yet, which would wait for the loads
#pragma unroll
      for (int pass = 0; pass < passes; ++pass)
        if (stores && p.layers.biased[tile.layer + pass]) bias[pass] = p.layers.bias[tile.layer + pass][output];
      if (HasResidual && stores) residual = *p.residual.at(token, output);
#pragma unroll 1
      for (int pass = 0; pass < passes; ++pass) multiply(p, s, state, tile.row, s.sums[turn][pass][threadIdx.x / 32]);
      sync_consumers();
      if (!stores) continue;
      f32 totals[passes] = {};
#pragma unroll
      for (int pass = 0; pass < passes; ++pass) {
#pragma unroll
        for (int warp = 0; warp < Warps; ++warp) totals[pass] += s.sums[turn][pass][warp][token][row];
        totals[pass] += widen(bias[pass]);
      }
      f32 result = Gated ? Config::Activation::apply(totals[0]) * totals[passes - 1] : totals[0] + widen(residual);
      p.layers.out[token * p.layers.pitch + p.layers.first[tile.layer] + output] = convert<T>(result);
    }
  }

  __device__ static void run(const Params &p) {
    Shared &s = *reinterpret_cast<Shared *>(dynamic_shared + (-shared_address(dynamic_shared) & 127));
    release_next_kernel();
    setmaxnreg_dec<Config::Registers>();  // which frees none, but makes ptxas claim them all
    if (threadIdx.x == 0) s.pipeline.init(consumers, Tiles::producers);
    if (threadIdx.x / 32 == Warps) p.weights.prefetch_descriptors();
    __syncthreads();
    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp < Warps) consume(p, s);
    else if (warp - Warps < Tiles::producers && elect_one()) produce(p, s, warp - Warps);
    __syncthreads();  // a warp that left early would give its registers to another block of this kernel
  }
};

}  // namespace gk
