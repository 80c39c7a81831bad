// Dual numbers, which differentiate a user's elementwise formula in forward mode.
//
// The formula is evaluated once for each operand that needs a gradient, with that operand alone as a Dual, and the
// compiler merges the evaluations. No Dual converts to a float, so a function that is missing here fails to compile
// and cannot drop a derivative.
#pragma once
#include "common/constants.cuh"
#include "common/vector.cuh"

namespace gk::dual {

template <bool Condition> struct Require {};
template <> struct Require<true> {
  using type = int;
};
template <bool Condition> using require = typename Require<Condition>::type;

template <class T> struct Dual;
template <class T> constexpr bool is_dual = false;
template <class T> constexpr bool is_dual<Dual<T>> = true;
template <class... T> using any_dual = require<(is_dual<T> || ...)>;

template <class T> struct Dual {
  T value, tangent;

  __device__ Dual(T value, T tangent) : value(value), tangent(tangent) {}
  template <class U, require<!is_dual<U>> = 0> __device__ Dual(U constant) : value(constant), tangent(0) {}

  // Only widening is implicit, so that the branches of a conditional have a common type.
  template <class U, require<(sizeof(U) < sizeof(T))> = 0>
  __device__ Dual(Dual<U> x) : value(x.value), tangent(x.tangent) {}
  template <class U, require<(sizeof(U) > sizeof(T))> = 0>
  __device__ explicit Dual(Dual<U> x) : value(x.value), tangent(x.tangent) {}

  // An integer is constant between its steps.
  template <class U, require<!is_float<U> && !is_dual<U>> = 0> __device__ explicit operator U() const {
    return U(value);
  }
};

template <class T> __device__ T value_of(T x) { return x; }
template <class T> __device__ T value_of(Dual<T> x) { return x.value; }

// One term of the chain rule. What is constant adds nothing, even where the slope is infinite or NaN.
template <class R, class T> __device__ R term(T, R) { return R(-0.0); }
template <class R, class T> __device__ R term(Dual<T> x, R slope) {
  return x.tangent == 0 ? R(0) : R(x.tangent) * slope;
}

template <class T> __device__ Dual<T> variable(T x) { return {x, T(1)}; }

// Returns the gradient of the variable, given the formula's value and that value's gradient.
template <class T, class Result> __device__ T gradient(T grad, Result result) {
  return is_dual<Result> ? term<T>(result, grad) : T(0);
}

template <class T> __device__ Dual<T> operator+(Dual<T> x) { return x; }
template <class T> __device__ Dual<T> operator-(Dual<T> x) { return {-x.value, -x.tangent}; }

}  // namespace gk::dual

// The functions are global, as CUDA's are. In a slope, x or a and b are the arguments and y is the value, all of type
// R.

#define GK_UNARY(name, slope)                                     \
  template <class T> __device__ auto name(gk::dual::Dual<T> in) { \
    using R = decltype(name(in.value));                           \
    [[maybe_unused]] R x = in.value, y = name(in.value);          \
    return gk::dual::Dual<R>(y, gk::dual::term<R>(in, slope));    \
  }

#define GK_BINARY(name, formula, by_a, by_b)                                                              \
  template <class A, class B, gk::dual::any_dual<A, B> = 0> __device__ auto name(A left, B right) {       \
    auto y = [](auto a, auto b) { return formula; }(gk::dual::value_of(left), gk::dual::value_of(right)); \
    using R = decltype(y);                                                                                \
    [[maybe_unused]] R a = gk::dual::value_of(left), b = gk::dual::value_of(right);                       \
    return gk::dual::Dual<R>(y, gk::dual::term<R>(left, by_a) + gk::dual::term<R>(right, by_b));          \
  }

#define GK_UNARIES(name, slope) GK_UNARY(name, slope) GK_UNARY(name##f, slope)
#define GK_BINARIES(name, by_a, by_b) \
  GK_BINARY(name, name(a, b), by_a, by_b) GK_BINARY(name##f, name##f(a, b), by_a, by_b)

#define GK_COMPARISON(sign)                                                                           \
  template <class A, class B, gk::dual::any_dual<A, B> = 0> __device__ bool operator sign(A a, B b) { \
    return gk::dual::value_of(a) sign gk::dual::value_of(b);                                          \
  }

#define GK_PREDICATE(name) \
  template <class T> __device__ auto name(gk::dual::Dual<T> x) { return name(x.value); }

namespace gk::dual {
GK_BINARY(operator+, a + b, 1, 1)
GK_BINARY(operator-, a - b, 1, -1)
GK_BINARY(operator*, (a * b), b, a)
GK_BINARY(operator/, a / b, 1 / b, -y / b)
GK_COMPARISON(<)
GK_COMPARISON(<=)
GK_COMPARISON(>)
GK_COMPARISON(>=)
GK_COMPARISON(==)
GK_COMPARISON(!=)
}  // namespace gk::dual

GK_PREDICATE(isnan)
GK_PREDICATE(isinf)
GK_PREDICATE(isfinite)
GK_PREDICATE(signbit)

GK_UNARIES(exp, y)
GK_UNARIES(exp2, R(M_LN2) * y)
GK_UNARIES(exp10, R(M_LN10) * y)
GK_UNARIES(expm1, exp(x))
GK_UNARIES(log, 1 / x)
GK_UNARIES(log2, R(M_LOG2E) / x)
GK_UNARIES(log10, R(1 / M_LN10) / x)
GK_UNARIES(log1p, 1 / (1 + x))
GK_UNARIES(sqrt, R(0.5) / y)
GK_UNARIES(rsqrt, R(-0.5) * y * y * y)
GK_UNARIES(cbrt, 1 / (3 * y * y))
GK_UNARIES(rcbrt, -y / (3 * x))
GK_UNARIES(sin, cos(x))
GK_UNARIES(cos, -sin(x))
GK_UNARIES(tan, 1 + y * y)
GK_UNARIES(sinpi, R(M_PI) * cospi(x))
GK_UNARIES(cospi, R(-M_PI) * sinpi(x))
GK_UNARIES(asin, rsqrt((1 - x) * (1 + x)))
GK_UNARIES(acos, -rsqrt((1 - x) * (1 + x)))
GK_UNARIES(atan, 1 / (1 + x * x))
GK_UNARIES(sinh, cosh(x))
GK_UNARIES(cosh, sinh(x))
GK_UNARIES(tanh, 1 - y * y)
GK_UNARIES(asinh, rsqrt(x *x + 1))
GK_UNARIES(acosh, rsqrt((x - 1) * (x + 1)))
GK_UNARIES(atanh, 1 / ((1 - x) * (1 + x)))
GK_UNARIES(erf, R(M_2_SQRTPI) * exp(-x * x))
GK_UNARIES(erfc, R(-M_2_SQRTPI) * exp(-x * x))
GK_UNARIES(erfinv, R(1 / M_2_SQRTPI) * exp(y * y))
GK_UNARIES(normcdf, R(M_2_SQRTPI *M_SQRT1_2 / 2) * exp(-x * x / 2))
GK_UNARIES(fabs, (x > 0) - (x < 0))
GK_UNARY(abs, (x > 0) - (x < 0))
GK_UNARIES(floor, 0)
GK_UNARIES(ceil, 0)
GK_UNARIES(trunc, 0)
GK_UNARIES(round, 0)
GK_UNARIES(rint, 0)
GK_UNARIES(nearbyint, 0)
GK_UNARY(__expf, y)
GK_UNARY(__logf, 1 / x)
GK_UNARY(__log2f, R(M_LOG2E) / x)
GK_UNARY(__sinf, __cosf(x))
GK_UNARY(__cosf, -__sinf(x))
GK_UNARY(__saturatef, x == y)

// A tie goes to the first argument, as in torch.fmax.
GK_BINARIES(fmax, y == a, y != a)
GK_BINARIES(fmin, y == a, y != a)
GK_BINARY(max, max(a, b), y == a, y != a)
GK_BINARY(min, min(a, b), y == a, y != a)
GK_BINARIES(pow, b == 0 ? 0 : b * pow(a, b - 1), a == 0 && b >= 0 ? 0 : y * log(a))
GK_BINARIES(atan2, b / (a * a + b * b), -a / (a * a + b * b))
GK_BINARIES(hypot, a / y, b / y)
GK_BINARIES(fmod, 1, -trunc(a / b))
GK_BINARIES(fdim, a > b, -(a > b))
GK_BINARIES(copysign, a == 0 ? 0 : y == a ? 1 : -1, 0)
GK_BINARY(__powf, __powf(a, b), b == 0 ? 0 : b * __powf(a, b - 1), a == 0 && b >= 0 ? 0 : y * __logf(a))
GK_BINARY(__fdividef, __fdividef(a, b), __fdividef(1, b), -__fdividef(y, b))

#define GK_FMA(name)                                                                                          \
  template <class A, class B, class C, gk::dual::any_dual<A, B, C> = 0> __device__ auto name(A a, B b, C c) { \
    using gk::dual::term, gk::dual::value_of;                                                                 \
    auto y = name(value_of(a), value_of(b), value_of(c));                                                     \
    using R = decltype(y);                                                                                    \
    return gk::dual::Dual<R>(y, term<R>(a, value_of(b)) + term<R>(b, value_of(a)) + term<R>(c, 1));           \
  }
GK_FMA(fma)
GK_FMA(fmaf)

#undef GK_UNARY
#undef GK_UNARIES
#undef GK_BINARY
#undef GK_BINARIES
#undef GK_COMPARISON
#undef GK_PREDICATE
#undef GK_FMA
