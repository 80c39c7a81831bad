// Late binding of the CUDA driver. Each driver symbol is defined here as a hidden jump through a slot,
// so the library links and loads with no libcuda, and never shadows the real one for other libraries.
// cuda.h is left out on purpose: its macros would rename the symbols.
#include <dlfcn.h>
#include <stddef.h>

// CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER
static int missing(void) { return 36; }

// The init function of gorgonia.org/cu exits the process unless cuInit succeeds.
static int succeed(void) { return 0; }

#if defined(__x86_64__)
#define JUMP(slot) "jmp *" slot "(%rip)\n"
#elif defined(__aarch64__)
#define JUMP(slot) "adrp x16, " slot "\nldr x16, [x16, :lo12:" slot "]\nbr x16\n"
#else
#error "gokern builds for x86-64 and AArch64"
#endif

#define SLOT(name)                                                                                                  \
  __attribute__((visibility("hidden"), used)) void *gk_slot_##name = missing;                                       \
  __asm__(".pushsection .text\n.p2align 2\n.globl " #name "\n.hidden " #name "\n.type " #name ", %function\n" #name \
          ":\n" JUMP("gk_slot_" #name) ".popsection\n");
#include "symbols.h"
#undef SLOT

// Runs before the Go runtime's constructor, which has no priority.
__attribute__((constructor(101))) static void defer_init(void) { gk_slot_cuInit = succeed; }

const char *gk_bind_driver(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) return dlerror();
  void *found;
#define SLOT(name) gk_slot_##name = (found = dlsym(library, #name)) ? found : (void *)missing;
#include "symbols.h"
#undef SLOT
  return NULL;
}
