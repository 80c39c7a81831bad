// How a design becomes a kernel.
//
// A design is a struct with a `Params` type, a `threads` constant and `static void run(const Params &)`.
// Go names the kernel, fills in the design's template arguments and packs Params.
#pragma once
#include "common/types.cuh"

namespace gk {

extern __shared__ __align__(16) u8 dynamic_shared[];

// A design may say how many of its blocks should fit a multiprocessor. Zero leaves it to the compiler.
template <class Design, class = int> constexpr int resident_blocks = 0;
template <class Design> constexpr int resident_blocks<Design, decltype(+Design::resident)> = Design::resident;

// A design that has work to do before it touches global memory says so, and calls await_previous_kernel itself.
template <class Design, class = const bool> constexpr bool waits_itself = false;
template <class Design> constexpr bool waits_itself<Design, decltype(Design::waits_itself)> = Design::waits_itself;

// Under a dependent launch this kernel starts while the one ahead of it is still draining. Wait for that
// one's writes, then let the next one start in the same way. After a plain launch the wait returns at once.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace gk

#define GK_KERNEL(name, param_bytes, ...)                                                    \
  using Design = __VA_ARGS__;                                                                \
  static_assert(sizeof(Design::Params) == param_bytes, "Go packs Params differently");       \
  extern "C" __global__ void __launch_bounds__(Design::threads, gk::resident_blocks<Design>) \
      name(const __grid_constant__ Design::Params params) {                                  \
    if (!gk::waits_itself<Design>) gk::await_previous_kernel();                              \
    Design::run(params);                                                                     \
  }
