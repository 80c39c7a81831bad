// Stands for <limits> and <type_traits>, by giving the toolkit's commonest cuda/std names to std.
#pragma once
#include <cuda/std/limits>
#include <cuda/std/type_traits>

namespace std {
using cuda::std::conditional, cuda::std::conditional_t, cuda::std::enable_if, cuda::std::enable_if_t;
using cuda::std::decay_t, cuda::std::remove_const_t, cuda::std::remove_cv_t, cuda::std::remove_reference_t;
using cuda::std::false_type, cuda::std::integral_constant, cuda::std::numeric_limits, cuda::std::true_type;
using cuda::std::is_floating_point, cuda::std::is_floating_point_v, cuda::std::is_integral, cuda::std::is_integral_v;
using cuda::std::is_same, cuda::std::is_same_v, cuda::std::is_signed, cuda::std::is_signed_v;
}  // namespace std
