// The part of NVRTC that gokern uses, opened at run time. Its ABI is the same in versions 12 and 13.
#pragma once
#include <dlfcn.h>
#include <stdlib.h>

typedef struct {
  int (*version)(int *major, int *minor);
  int (*count_archs)(int *count);
  int (*list_archs)(int *archs);
  int (*create)(void **program, const char *text, const char *name, int headers, char **texts, char **names);
  int (*compile)(void *program, int count, char **options);
  int (*destroy)(void **program);
  int (*size[3])(void *program, size_t *size);
  int (*get[3])(void *program, char *output);
  int (*add_name)(void *program, const char *expression);
  int (*lowered_name)(void *program, const char *expression, const char **symbol);
  const char *(*error)(int status);
} gk_nvrtc;

enum { GK_LOG, GK_CUBIN, GK_PTX };

// Returns the loader's complaint, or NULL.
static inline const char *gk_nvrtc_open(gk_nvrtc *n, const char *path) {
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) return dlerror();
#define FIND(field, name) \
  if (!(n->field = dlsym(library, name))) return dlerror()
  FIND(version, "nvrtcVersion");
  FIND(count_archs, "nvrtcGetNumSupportedArchs");
  FIND(list_archs, "nvrtcGetSupportedArchs");
  FIND(create, "nvrtcCreateProgram");
  FIND(compile, "nvrtcCompileProgram");
  FIND(destroy, "nvrtcDestroyProgram");
  FIND(size[GK_LOG], "nvrtcGetProgramLogSize");
  FIND(get[GK_LOG], "nvrtcGetProgramLog");
  FIND(size[GK_CUBIN], "nvrtcGetCUBINSize");
  FIND(get[GK_CUBIN], "nvrtcGetCUBIN");
  FIND(size[GK_PTX], "nvrtcGetPTXSize");
  FIND(get[GK_PTX], "nvrtcGetPTX");
  FIND(add_name, "nvrtcAddNameExpression");
  FIND(lowered_name, "nvrtcGetLoweredName");
  FIND(error, "nvrtcGetErrorString");
#undef FIND
  return NULL;
}

// Go cannot call through a C function pointer.
static inline int gk_nvrtc_version(gk_nvrtc *n, int *major, int *minor) { return n->version(major, minor); }
static inline int gk_nvrtc_count_archs(gk_nvrtc *n, int *count) { return n->count_archs(count); }
static inline int gk_nvrtc_list_archs(gk_nvrtc *n, int *archs) { return n->list_archs(archs); }
static inline int gk_nvrtc_create(gk_nvrtc *n, void **program, char *text, char *name, int headers, char **texts,
                                  char **names) {
  return n->create(program, text, name, headers, texts, names);
}
static inline int gk_nvrtc_compile(gk_nvrtc *n, void *program, int count, char **options) {
  return n->compile(program, count, options);
}
static inline void gk_nvrtc_destroy(gk_nvrtc *n, void *program) { n->destroy(&program); }
static inline int gk_nvrtc_size(gk_nvrtc *n, void *program, int output, size_t *size) {
  return n->size[output](program, size);
}
static inline int gk_nvrtc_get(gk_nvrtc *n, void *program, int output, void *to) { return n->get[output](program, to); }
static inline const char *gk_nvrtc_error(gk_nvrtc *n, int status) { return n->error(status); }
static inline int gk_nvrtc_add_name(gk_nvrtc *n, void *program, char *expression) {
  return n->add_name(program, expression);
}
static inline const char *gk_nvrtc_symbol(gk_nvrtc *n, void *program, char *expression) {
  const char *symbol = "";
  n->lowered_name(program, expression, &symbol);
  return symbol;
}
