// How a design becomes a kernel.
//
// A design is a struct template with a `Params` type, a `threads` constant and `static void run(const Params &)`. Its
// one argument is a Config, whose members are its compile-time arguments. It inherits from that, and lists them in
// using-declarations. Go writes the rest (ops/source.go), such as:
//
//   struct Config {
//     using Element = bf16;
//     enum : int { Threads = 256 };
//   };
//   GK_KERNEL(example_bf16, 16, Example<Config>)
//   GK_FIELD(out, 0, 8);
//   GK_FIELD(count, 8, 8);
//
// An enumerator arrives as an int, so cast it where its type matters.
#pragma once
#include "common/types.cuh"

namespace gk {

extern __shared__ __align__(16) u8 dynamic_shared[];

// A design may say, as `resident`, how many of its blocks should fit an SM. Zero leaves that to the compiler.
template <class Design, class = int> constexpr int resident_blocks = 0;
template <class Design> constexpr int resident_blocks<Design, decltype(+Design::resident)> = Design::resident;

// A design that has work to do before it touches global memory says so, and calls await_previous_kernel itself.
template <class Design, class = const bool> constexpr bool waits_itself = false;
template <class Design> constexpr bool waits_itself<Design, decltype(Design::waits_itself)> = Design::waits_itself;

// Lets the next kernel start, up to its own wait. A kernel may do so before it waits itself: it cannot end before the
// one ahead of it does, so the next one's wait still covers both.
__device__ inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Under programmatic dependent launch (PDL) this kernel starts while the one ahead of it is still draining. Wait for
// that one's writes, then let the next one start in the same way. After a plain launch the wait returns at once.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  release_next_kernel();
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

// NVRTC has no offsetof, but its front end has this.
#define GK_OFFSETOF(type, field) gk::u64(__INTADDR__(&((type *)0)->field))

// Asserts where a field lies, for each that Go packs. If Go leaves one out, the first error names the field after it.
#define GK_FIELD(field, offset, bytes)                                                                         \
  static_assert(GK_OFFSETOF(Design::Params, field) == offset && sizeof(((Design::Params *)0)->field) == bytes, \
                "Go packs Params::" #field " differently")

// Fails unless these are as many as Params has.
#define GK_ALL_FIELDS(...) \
  __device__ inline void check_field_count(Design::Params &params) { [[maybe_unused]] auto &[__VA_ARGS__] = params; }
