// The activations' backward formulas. Each takes the result's gradient and the activation's input.
#pragma once
#include "common/activation.cuh"
#include "common/vector.cuh"

namespace gk {

// Taken from exp(-|y|), so that neither tail overflows or cancels.
template <class Stored, class T> struct Sigmoid {
  T value, derivative;
  __device__ explicit Sigmoid(T y) {
    T small = exponential<Stored>(fabs(y), T(-1)), large;
    if constexpr (is_half<Stored>) large = approximate_reciprocal(1 + small);
    else large = divide(T(1), 1 + small);
    value = y > 0 ? large : small * large, derivative = small * large * large;
  }
};

template <class Stored> struct ReluBackward {
  template <class T> __device__ static T apply(T grad, T x) { return x <= 0 ? 0 : grad; }
};

template <class Stored> struct GeluBackward {
  template <class T> __device__ static T apply(T grad, T x) {
    T density = exponential<Stored>(x * x, T(-0.5)) * T(0.39894228040143267794), cdf;
    if constexpr (is_half<Stored>) cdf = approximate_normal_cdf(x);
    else cdf = T(0.5) * (T(1) + erf(x * T(0.70710678118654752440)));
    return grad * fma(x, density, cdf);
  }
};

template <class Stored> struct GeluTanhBackward {
  template <class T> __device__ static T apply(T grad, T x) {
    using Form = GeluTanh<Stored>;
    Sigmoid<Stored, T> gate(x * (T(Form::linear) + T(Form::cubic) * x * x));
    T clamped = fmin(fmax(x, T(-30)), T(30));  // beyond, the derivative is zero and the cube could be infinite
    return grad *
           fma(clamped * (T(Form::linear) + T(3 * Form::cubic) * clamped * clamped), gate.derivative, gate.value);
  }
};

template <class Stored> struct SiluBackward {
  template <class T> __device__ static T apply(T grad, T x) {
    Sigmoid<Stored, T> gate(x);
    return grad * fma(x, gate.derivative, gate.value);
  }
};

template <class Backward> struct BiasedBackward {
  template <class T> __device__ static T apply(T grad, T x, T bias) { return Backward::apply(grad, x + bias); }
};

// The gradients of gate and of up.
template <class Stored> struct SiluMulBackward {
  template <class T> __device__ static Vec<T, 2> apply(T grad, T gate, T up) {
    Sigmoid<Stored, T> s(gate);
    return {{grad * up * fma(gate, s.derivative, s.value), grad * (gate * s.value)}};
  }
};

// A gate's two gradients, and then its value.
template <class Forward, class Backward> struct WithValue {
  template <class T> struct Results {
    T at[3];
  };
  template <class T> __device__ static Results<T> apply(T grad, T gate, T up) {
    auto gradients = Backward::apply(grad, gate, up);
    return {{gradients.at[0], gradients.at[1], Forward::apply(gate, up)}};
  }
};

}  // namespace gk
