// A mixture of experts for the few tokens of a decoding step, in two launches with no sort. The first is the gate and
// up. The second, Down, also sums each token's experts and adds the residual.
//
// It follows projections/step.cuh: a persistent block streams tiles of 16 rows as mma.sync's operand A, its warps split
// k, and the tokens are the columns of B. Each block finds the distinct experts for itself, and reads each of them once
// for all the tokens. The first launch waits for the router before it releases the second, which can therefore read the
// routing and load its weights while the first still runs.
//
// Limited by memory bandwidth.
#pragma once
#include "common/mma.cuh"
#include "common/wgmma.cuh"
#include "experts/gate.cuh"
#include "projections/weight_tiles.cuh"

namespace gk {

// Before its PDL wait, a kernel could find an earlier step's values in L1.
template <class T> __device__ inline T load_past_l1(const T *from) {
  return bit_cast<T>(__ldcg(reinterpret_cast<const bits_t<T> *>(from)));
}

// A pair is a token and one of its choices, and a slot is a distinct expert. If a token names an expert twice, the
// first of those pairs stands for both.
template <int Tokens, int TopK> struct StepRouting {
  static constexpr u32 choices = u32((1ull << TopK) - 1);

  int slots, experts[32];
  u32 pairs[32];      // by slot, as a mask
  u32 used, invalid;  // pairs, likewise
  f32 weights[32];    // by pair

  // By one warp, with a lane for each pair.
  template <class Key, class Weight>
  __device__ void find(const Matrix<const Key> &keys, const Matrix<const Weight> &of_pairs, int count) {
    int lane = threadIdx.x, token = min(lane / TopK, Tokens - 1);
    i64 key = load_past_l1(keys.at(token, lane % TopK));
    f32 weight = convert<f32>(load_past_l1(of_pairs.at(token, lane % TopK))), total = 0;
    bool present = lane < Tokens * TopK && key != count, valid = present && u64(key) < u64(count);
    u32 peers = __match_any_sync(~0u, valid ? int(key) : -1), earlier = (1u << lane) - 1;
#pragma unroll
    for (int choice = 0; choice < TopK; ++choice)
      total += select(peers >> token * TopK + choice & 1, __shfl_sync(~0u, weight, token * TopK + choice), 0.0f);
    bool leads = valid && !(peers & earlier);
    u32 leaders = __ballot_sync(~0u, leads), firsts = __ballot_sync(~0u, valid && !((peers & earlier) >> token * TopK));
    if (int slot = __popc(leaders & earlier); leads) experts[slot] = key, pairs[slot] = peers;
    u32 wrong = __ballot_sync(~0u, present && !valid);
    weights[lane] = total;
    if (lane == 0) slots = __popc(leaders), used = firsts, invalid = wrong;
  }

  // A token's pair in a slot, or -1.
  __device__ int pair_of(int slot, int token) const {
    u32 own = token < Tokens ? pairs[slot] >> token * TopK & choices : 0;
    return own ? token * TopK + __ffs(own) - 1 : -1;
  }
};

template <class Config> struct StepExperts : Config {
  using Config::K, Config::Tokens, Config::TopK, Config::Down, Config::Interleaved, Config::Biased;
  using Config::Warps, Config::Stages, Config::Steps;
  using T = typename Config::Element;
  using Tiles = pick<Config::Quantized, QuantizedTiles<Config>, DenseTiles<Config>>;
  using WeightPipeline = Pipeline<Stages, 1>;
  using State = typename WeightPipeline::State;

  // `threads` only bounds the registers. A block has eight warps, of which Warps multiply, and four that produce.
  static constexpr int consumers = 32 * Warps, threads = 65536 / Config::Registers / 128 * 128, resident = 1;
  static constexpr int passes = Down || Interleaved ? 1 : 2, inputs = Down ? Tokens * TopK : Tokens;
  static constexpr bool waits_itself = true;

  struct Params {
    Tiles weights;  // all the experts', end to end
    Matrix<const T> x, bias, residual;
    Matrix<T> out;  // whose rows are pairs, as are those of x for Down
    Matrix<const typename Config::Key> keys;
    Matrix<const typename Config::Weight> routing_weights;
    i64 experts, expert_rows;  // the rows from one expert to the next
    i64 rows;                  // that a pass takes of each
    Divisor tiles;             // in those
    Gate<Config> gate;
  };

  struct Shared {
    typename Tiles::Stage stages[Stages];
    alignas(16) T x[inputs][K + 8];
    f32 sums[2][passes][Warps][Tokens][16];  // of two tiles in turn
    StepRouting<Tokens, TopK> routing;
    WeightPipeline pipeline;
  };

  // Down has a task for each tile, which takes every slot. Otherwise each slot's tiles are tasks.
  __device__ static u32 tasks(const Params &p, const Shared &s) { return p.tiles.value * (Down ? 1 : s.routing.slots); }
  __device__ static int first_row(const Params &p, u32 task) { return p.tiles.remainder(task) * Tiles::rows; }

  // Calls visit(part, first) for the parts of a task, which are slots or passes, with the first row of all their tiles.
  template <class Visit> __device__ static void for_each_part(const Params &p, const Shared &s, u32 task, Visit visit) {
#pragma unroll 1
    for (int part = 0; part < (Down ? s.routing.slots : passes); ++part)
      visit(part, s.routing.experts[Down ? part : p.tiles.quotient(task)] * int(p.expert_rows) +
                      (Down ? 0 : part * int(p.rows)));
  }

  // By one thread of each producer warp.
  __device__ static void produce(const Params &p, Shared &s, int warp) {
    State state;
#pragma unroll 1
    for (u32 task = blockIdx.x; task < tasks(p, s); task += gridDim.x)
      for_each_part(p, s, task, [&](int, int first) {
#pragma unroll 1
        for (int column = 0; column < K; column += Tiles::columns, state.advance()) {
          s.pipeline.empty[state.stage].wait(state.phase ^ 1);
          p.weights.load(s.stages[state.stage], s.pipeline.full[state.stage], warp, 0, first + first_row(p, task),
                         first + p.rows, column);
        }
      });
  }

  // Brings to L2 the first task's weights that the pipeline has no room for, so that memory is busy until Down starts.
  __device__ static void prefetch(const Params &p, const Shared &s) {
    constexpr int staged = Stages / ((K + Tiles::columns - 1) / Tiles::columns);
    int slot = staged + threadIdx.x / Tiles::rows, row = first_row(p, blockIdx.x) + threadIdx.x % Tiles::rows;
    if (slot < s.routing.slots && row < p.rows)
      prefetch_to_l2(reinterpret_cast<u64>(p.weights.data[0] +
                                           (s.routing.experts[slot] * p.expert_rows + row) * p.weights.pitch[0]),
                     2 * K);
  }

  __device__ static void load_inputs(const Params &p, Shared &s) {
    u32 wanted = Down ? s.routing.used : ~0u;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < inputs * K / 8; i += consumers)
      if (u32 row = i / (K / 8), column = i % (K / 8) * 8; wanted >> row & 1)
        cp_async_16(&s.x[row][column], p.x.data + row * p.x.row + column);
    cp_async_commit(), cp_async_wait(), named_barrier_sync(1, consumers);
  }

  // The warp's part of k, of the next tile in the pipeline. `input` is the row of x for the column lane % 8.
  __device__ static Vec<f32, 4> multiply(const Params &p, Shared &s, State &state, int row, int input) {
    constexpr int steps = Steps / Warps;
    int first = threadIdx.x / 32 * steps;
    u32 x = shared_address(&s.x[input][64 * first + threadIdx.x % 32 / 8 * 8]);
    f32 even[4] = {}, odd[4] = {};  // two chains, for the tensor cores' latency
#pragma unroll 1
    for (int column = 0; column < K; column += Tiles::columns, state.advance()) {
      typename Tiles::Decoder decoder;
      s.pipeline.consumer_wait(state);
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        if (K % Tiles::columns && column + 64 * (first + step) >= K) break;
        Vec<u32, 4> a[4];
        p.weights.fragments(s.stages[state.stage], row, first, step, decoder, a);
#pragma unroll
        for (int k = 0; k < 4; k += 2) {
          Vec<u32, 4> b = ldmatrix(x + 2 * (column + 64 * step + 16 * k));
          mma<T>(even, a[k], b.at[0], b.at[1]), mma<T>(odd, a[k + 1], b.at[2], b.at[3]);
        }
      }
      s.pipeline.consumer_release_each_if(true, state.stage);
    }
    return {even[0] + odd[0], even[1] + odd[1], even[2] + odd[2], even[3] + odd[3]};
  }

  using Sums = f32[Warps][Tokens][16];

  __device__ static void share(Sums &sums, const Vec<f32, 4> &acc) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (int token = threadIdx.x % 4 * 2 + i % 2; token < Tokens)
        sums[threadIdx.x / 32][token][Tiles::row_of(i / 2)] = acc.at[i];
  }

  __device__ static f32 total(const Sums &sums, int token, int row) {
    f32 sum = 0;
#pragma unroll
    for (int warp = 0; warp < Warps; ++warp) sum += sums[warp][token][row];
    return sum;
  }

  // In both, a thread finishes one of a tile's rows for one token.
  __device__ static void gate_and_up(const Params &p, Shared &s, State &state, u32 task, Sums (&sums)[passes]) {
    int token = threadIdx.x / 16, row = threadIdx.x % 16, output = first_row(p, task) + row;
    int slot = p.tiles.quotient(task), pair = s.routing.pair_of(slot, token);
    bool stores = pair >= 0 && row < Tiles::rows && output < p.rows && !(Interleaved && row % 2);
    T bias[2] = {};  // not widened yet, which would wait for the loads
#pragma unroll
    for (int up = 0; up < 2 && Biased; ++up)
      if (stores) bias[up] = *p.bias.at(s.routing.experts[slot], output + up * (Interleaved ? 1 : p.rows));
    for_each_part(p, s, task, [&](int pass, int first) {
      share(sums[pass], multiply(p, s, state, first + first_row(p, task), min(int(threadIdx.x % 8), Tokens - 1)));
    });
    named_barrier_sync(1, consumers);
    if (stores)
      *p.out.at(pair, output >> Interleaved) =
          convert<T>(p.gate(total(sums[0], token, row) + widen(bias[0]),
                            total(sums[passes - 1], token, row + Interleaved) + widen(bias[1])));
  }

  __device__ static void down(const Params &p, Shared &s, State &state, u32 task, Sums &sums) {
    const auto &routing = s.routing;
    int token = threadIdx.x / 16, row = threadIdx.x % 16, output = first_row(p, task) + row;
    bool stores = token < Tokens && row < Tiles::rows && output < p.rows;
    T residual = Config::HasResidual && stores ? *p.residual.at(token, output) : T{};
    Vec<f32, 4> acc = {};
    for_each_part(p, s, task, [&](int slot, int first) {
      int input = routing.pair_of(slot, threadIdx.x % 8), start = first_row(p, task);
      // The first warp adds the biases.
      T bias[2] = {};
#pragma unroll
      for (int half = 0; half < 2 && Biased; ++half)
        if (int own = start + Tiles::row_of(half); threadIdx.x < 32 && own < p.rows)
          bias[half] = *p.bias.at(routing.experts[slot], own);
      auto part = multiply(p, s, state, first + start, input < 0 ? __ffs(routing.pairs[slot]) - 1 : input);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (int pair = routing.pair_of(slot, threadIdx.x % 4 * 2 + i % 2); pair >= 0)
          acc.at[i] = fma(routing.weights[pair], Biased ? part.at[i] + widen(bias[i / 2]) : part.at[i], acc.at[i]);
    });
    share(sums, acc), named_barrier_sync(1, consumers);
    if (!stores) return;
    bool invalid = routing.invalid >> token * TopK & routing.choices;
    *p.out.at(token, output) =
        convert<T>(invalid ? __int_as_float(0x7fffffff) : total(sums, token, row) + widen(residual));
  }

  // Each slot's biases for the first task, which would otherwise be a miss apiece.
  __device__ static void prefetch_biases(const Params &p, const Shared &s) {
    if (threadIdx.x < s.routing.slots)
      asm volatile(
          "prefetch.global.L1 [%0];" ::"l"(p.bias.at(s.routing.experts[threadIdx.x], first_row(p, blockIdx.x))));
  }

  __device__ static void consume(const Params &p, Shared &s) {
    if constexpr (Down && Biased) prefetch_biases(p, s);
    if constexpr (Config::Prefetches) prefetch(p, s);
    if constexpr (Down) await_previous_kernel();
    load_inputs(p, s);
    State state;
#pragma unroll 1
    for (u32 task = blockIdx.x, turn = 0; task < tasks(p, s); task += gridDim.x, turn ^= 1) {
      if constexpr (Down) down(p, s, state, task, s.sums[turn][0]);
      else gate_and_up(p, s, state, task, s.sums[turn]);
    }
  }

  __device__ static void run(const Params &p) {
    Shared &s = *reinterpret_cast<Shared *>(dynamic_shared + (-shared_address(dynamic_shared) & 127));
    setmaxnreg_dec<Config::Registers>();  // which frees none, but makes ptxas claim them all
    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), producer = warp - 8;
    if (threadIdx.x == 32) s.pipeline.init(consumers, Tiles::producers);
    if (producer == 0) p.weights.prefetch_descriptors();
    if constexpr (Down) release_next_kernel();
    else await_previous_kernel();
    if (warp == 0) s.routing.find(p.keys, p.routing_weights, p.experts);
    __syncthreads();
    if (warp < Warps) consume(p, s);
    else if (u32(producer) < Tiles::producers && elect_one()) produce(p, s, producer);
    __syncthreads();  // a warp that left early would give its registers to another block of this kernel
  }
};

}  // namespace gk
