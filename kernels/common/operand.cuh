// The inputs and formulas of elementwise kernels.
#pragma once
#include "common/fp8.cuh"
#include "common/vector.cuh"

namespace gk {

// Input number Slot of a formula. Its 8 bytes among the parameters are an address, or the value itself.
// Each element is converted to Via and then to the type of the arithmetic.
template <int Slot, class T, class Via, Access How> struct Input {
  static constexpr int slot = Slot;
  static constexpr Access access = How;
  template <int N> using Vector = Vec<T, N>;

  template <int N, Access As = How>
  __device__ static Vector<N> fetch(u64 handle, i64 offset, i64 step = 1, int count = N) {
    if constexpr (How == immediate) {
      T value = bit_cast<T>(handle);
      return load<repeated, N>(&value);
    } else {
      return load<As, N>(reinterpret_cast<const T *>(handle) + offset, step, count);
    }
  }

  template <class Compute> __device__ static Compute value(T x) { return convert<Compute>(convert<Via>(x)); }
};

// A kernel's Inputs, as one type.
template <class... In> struct InputList;

// Applies Formula, a struct with a static `apply`, to vectors of the inputs.
template <class Formula, class Compute, int N, class... In>
__device__ inline Vec<Compute, N> evaluate(const typename In::template Vector<N> &...vectors) {
  Vec<Compute, N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result.at[i] = Formula::apply(In::template value<Compute>(vectors.at[i])...);
  return result;
}

struct Identity {
  template <class T> __device__ static T apply(T x) { return x; }
};

struct Add {
  template <class T> __device__ static T apply(T a, T b) { return wrapping_t<T>(a) + wrapping_t<T>(b); }
};

struct Mul {
  template <class T> __device__ static T apply(T a, T b) { return wrapping_t<T>(a) * wrapping_t<T>(b); }
};

struct Widen {
  template <class T> __device__ static Vec<T, 2> apply(T x, T scale) { return {{x * scale, 0}}; }
};

struct Saxpy {
  template <class T> __device__ static T apply(T alpha, T x, T y) { return fma(alpha, x, y); }
};

}  // namespace gk
