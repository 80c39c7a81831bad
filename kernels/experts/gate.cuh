// The gate between an expert's two layers, as a formula and as kernels of its own, which are limited by memory
// bandwidth.
#pragma once
#include "common/index.cuh"
#include "common/kernel.cuh"
#include "common/operand.cuh"
#include "common/team.cuh"
#include "elementwise/activation_backward.cuh"

namespace gk {

// Activation(gate) * up or, if Oai, gpt-oss's gate * sigmoid(alpha * gate) * (up + 1). If Clamped, the gate is first
// held below limit, and up within it. NaN passes the clamps.
template <class Config> struct Gate {
  using T = typename Config::Element;
  using C = compute_t<T>;
  u64 alpha, limit;  // the bits of a C

  __device__ void clamp(C &gate, C &up) const {
    C most = bit_cast<C>(limit);
    if constexpr (Config::Clamped)
      gate = gate > most ? most : gate, up = up < -most ? -most : up, up = up > most ? most : up;
    if constexpr (Config::Oai) up += 1;
  }

  __device__ C activate(C gate) const {
    if constexpr (Config::Oai) return gated<T>(gate, gate * bit_cast<C>(alpha));
    else return Config::Activation::apply(gate);
  }

  __device__ C operator()(C gate, C up) const { return clamp(gate, up), activate(gate) * up; }

  // Returns the value, and replaces the inputs by their gradients.
  template <class Backward> __device__ C differentiate(C grad, C &gate, C &up) const {
    bool gate_held = Config::Clamped && gate > bit_cast<C>(limit),
         up_held = Config::Clamped && fabs(up) > bit_cast<C>(limit);
    clamp(gate, up);
    C activated = activate(gate), value = activated * up;
    gate = gate_held ? 0 : Backward::apply(grad * up, Config::Oai ? gate * bit_cast<C>(alpha) : gate);
    up = up_held ? 0 : grad * activated;
    return value;
  }
};

// Width neighbouring gates and their ups, in a row of twice `width`.
template <class Config> struct GateInputs {
  static constexpr int count = Config::Width;
  using T = typename Config::Element;
  Vec<compute_t<T>, count> halves[2];

  __device__ static i64 start(int half, i64 column, i64 width) {
    return Config::Interleaved ? 2 * column + half * count : column + half * width;
  }

  __device__ GateInputs(const Matrix<const T> &from, i64 row, i64 column, i64 width) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto run = load_aligned<count>(from.at(row, start(half, column, width)));
#pragma unroll
      for (int i = 0; i < count; ++i) halves[half].at[i] = convert<compute_t<T>>(run.at[i]);
    }
  }

  __device__ auto &at(int up, int i) {
    return Config::Interleaved ? halves[(2 * i + up) / count].at[(2 * i + up) % count] : halves[up].at[i];
  }
};

// A thread has a vector of the result.
template <class Config> struct ApplyGate : Config {
  using Config::Width;
  using T = typename Config::Element;
  static constexpr int threads = 256;

  struct Params {
    Matrix<T> out;
    Matrix<const T> gate_up;
    const i32 *rows;  // that have an expert
    Divisor vectors;
    Gate<Config> gate;
  };

  __device__ static void run(const Params &p) {
    auto index = typename Config::Index(blockIdx.x) * threads + threadIdx.x;
    i64 row = p.vectors.quotient(index), column = p.vectors.remainder(index) * Width;
    if (row >= *p.rows) return;
    GateInputs<Config> in(p.gate_up, row, column, p.vectors.value * Width);
    Vec<compute_t<T>, Width> values;
#pragma unroll
    for (int i = 0; i < Width; ++i) values.at[i] = p.gate(in.at(0, i), in.at(1, i));
    store<aligned>(p.out.at(row, column), values);
  }
};

// The backward pass of weight * gate(gate_up), with its value. A warp has a row, and sums its weight's gradient.
template <class Config> struct GateBackward : Config {
  using Config::Width;
  using T = typename Config::Element;
  using C = compute_t<T>;
  static constexpr int threads = 256;

  struct Params {
    Matrix<T> gate_up_grad, hidden;
    Matrix<C> weight_grad;
    Matrix<const T> grad, gate_up;
    Matrix<const typename Config::Weight> weights;
    i64 rows, width;
    Gate<Config> gate;
  };

  __device__ static void run(const Params &p) {
    i64 row = blockIdx.x * (threads / 32) + threadIdx.x / 32;
    if (row >= p.rows) return;
    C weight = convert<C>(*p.weights.at(row, 0)), sum = 0;
    for (i64 column = threadIdx.x % 32 * Width; column < p.width; column += 32 * Width) {
      auto grads = load_aligned<Width>(p.grad.at(row, column));
      GateInputs<Config> in(p.gate_up, row, column, p.width);
      Vec<C, Width> weighted;
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        C grad = convert<C>(grads.at[i]),
          value = p.gate.template differentiate<typename Config::Backward>(grad * weight, in.at(0, i), in.at(1, i));
        sum = fma(grad, value, sum), weighted.at[i] = weight * value;
      }
      store<aligned>(p.hidden.at(row, column), weighted);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        store<aligned>(p.gate_up_grad.at(row, in.start(half, column, p.width)), in.halves[half]);
    }
    sum = LaneReduction<32>::sum(sum);
    if (threadIdx.x % 32 == 0) *p.weight_grad.at(row, 0) = sum;
  }
};

}  // namespace gk
