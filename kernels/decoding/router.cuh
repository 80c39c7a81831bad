// All that comes before the experts of a decoding step, in one launch:
//
//   normed = rms_norm(x)
//   experts, weights = the choice among normed wᵀ + bias
//
// A cluster takes a token, and each of its blocks Rows of the experts. A thread has eight columns of x and of those
// rows, which it loads into registers before the PDL wait. Every block normalises x for itself. The first then reads
// the logits from distributed shared memory.
//
// Limited by latency.
#pragma once
#include "common/cluster.cuh"
#include "common/vector.cuh"
#include "decoding/choose.cuh"

namespace gk {

template <class Config> struct StepRouter : Config {
  using Config::K, Config::Experts, Config::Rows, Config::Blocks, Config::Biased;
  using T = typename Config::Element;
  using Vector = Vec<T, 8>;

  // `threads` only bounds the registers, so that a block fits on an SM beside one of the layer before it or after it.
  static constexpr int warps = (K + 255) / 256, threads = Config::MostThreads, resident = 1;
  static constexpr bool waits_itself = true;

  struct Params {
    ExpertChoice<Config> choice;
    T *normed;
    const T *x, *norm, *weight, *bias;
    i64 pitch;
    f64 eps, offset;
  };

  // Sums each of a lane's N values over the warp, halving their number at each exchange. Lane i gets the sum of the
  // value i / (32 / N).
  template <int N, int Step = 16> __device__ static f32 transposed_sum(f32 (&values)[Rows]) {
    if constexpr (N == 1) {
      return LaneReduction < Step ? 2 * Step : 1 > ::sum(values[0]);
    } else {
      bool upper = threadIdx.x & Step;
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        f32 low = values[i], high = values[i + N / 2];
        values[i] = select(upper, high, low) + __shfl_xor_sync(~0u, select(upper, low, high), Step);
      }
      return transposed_sum<N / 2, Step / 2>(values);
    }
  }

  __device__ static void run(const Params &p) {
    __shared__ f32 squares[warps], sums[warps][Rows], logits[Rows];
    release_next_kernel();
    Cluster cluster(Blocks);
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, column = min(int(threadIdx.x) * 8, K - 8);
    bool has_column = threadIdx.x * 8 < K;
    auto expert_in = [&](int row) { return min(int(cluster.rank) * Rows + row, Experts - 1); };
    Vector weights[Rows], scales = load_aligned<8>(p.norm + column);
#pragma unroll
    for (int row = 0; row < Rows; ++row) weights[row] = load_aligned<8>(p.weight + expert_in(row) * p.pitch + column);
    T bias = Biased ? p.bias[expert_in(threadIdx.x % Rows)] : T{};

    await_previous_kernel();
    i64 token = cluster.number();
    Vector x = load_aligned<8>(p.x + token * K + column);
    i32 end = p.choice.ends[token];
    f32 sum = 0;
#pragma unroll
    for (T element : x.at) sum = fma(widen(element), widen(element), sum);
    sum = LaneReduction<32>::sum(has_column ? sum : 0);
    if (lane == 0) squares[warp] = sum;
    __syncthreads();
    sum = 0;
#pragma unroll
    for (f32 part : squares) sum += part;
    f32 factor = inverse_root(divide(sum, f32(K)) + f32(p.eps));
#pragma unroll
    for (int i = 0; i < 8; ++i)
      x.at[i] = convert<T>(product(widen(x.at[i]), factor) * (f32(p.offset) + widen(scales.at[i])));
    if (has_column && cluster.rank == Blocks - 1) store_aligned(p.normed + token * K + column, x);

    f32 products[Rows] = {};
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
#pragma unroll
      for (int i = 0; i < 8; ++i) products[row] = fma(widen(x.at[i]), widen(weights[row].at[i]), products[row]);
      if (K % 256 && !has_column) products[row] = 0;
    }
    sum = transposed_sum<Rows>(products);
    if (lane % (32 / Rows) == 0) sums[warp][lane / (32 / Rows)] = sum;
    __syncthreads();
    if (threadIdx.x < Rows) {
      sum = widen(bias);
#pragma unroll
      for (int i = 0; i < warps; ++i) sum += sums[i][threadIdx.x];
      logits[threadIdx.x] = widen(convert<T>(sum));  // as a linear layer would round it
    }
    cluster.sync();
    if (cluster.rank == 0 && warp == 0)
      p.choice.choose(token, end, [&](int expert) { return cluster.read(expert / Rows, logits[expert % Rows]); });
    cluster.sync();  // no block may leave while its logits are being read
  }
};

}  // namespace gk
