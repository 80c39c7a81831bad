// The driver calls of a stand-in libcuda.so.1. Device memory is host memory, copies happen at once, and
// launches are only logged. A call that is missing here answers that the driver is too old.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "state.h"

// Devices and contexts.

enum { SHARED_DEFAULT = 48 << 10, SHARED_OPT_IN = 227 << 10 };

int cuInit(unsigned flags) {
  ENTER(ANY_TIME);
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (forked) return NOT_INITIALIZED;
  if (!standin_gpus || (visible && !*visible)) return NO_DEVICE;
  initialised = 1;
  return SUCCESS;
}

int cuDriverGetVersion(int *version) {
  ENTER(ANY_TIME);
  *version = standin_version;
  return SUCCESS;
}

int cuGetErrorName(int status, const char **name) {
  static __thread char text[32];
  snprintf(text, sizeof text, "CUDA_ERROR_%d", status);
  *name = text;
  return SUCCESS;
}

int cuGetErrorString(int status, const char **meaning) {
  *meaning = "from the stand-in";
  return SUCCESS;
}

int cuDeviceGetCount(int *count) {
  ENTER(STARTED);
  *count = standin_gpus;
  return SUCCESS;
}

int cuDeviceGet(int *gpu, int ordinal) {
  ENTER(STARTED);
  REQUIRE(ordinal >= 0 && ordinal < standin_gpus, INVALID_DEVICE);
  *gpu = ordinal;
  return SUCCESS;
}

int cuDeviceGetName(char *name, int room, int gpu) {
  ENTER(STARTED);
  snprintf(name, room, "Stand-in %d", gpu);
  return SUCCESS;
}

int cuDeviceTotalMem_v2(size_t *bytes, int gpu) {
  ENTER(STARTED);
  *bytes = standin_memory;
  return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int gpu) {
  ENTER(STARTED);
  switch (attribute) {
    case 16: *value = standin_sms; break;  // multiprocessors
    case 36: *value = 2619000; break;      // the memory's clock in kHz
    case 37: *value = 5120; break;         // and its width in bits
    case 38: *value = 50 << 20; break;     // L2
    case 39: *value = 2048; break;         // threads on a multiprocessor
    case 75: *value = standin_arch / 10; break;
    case 76: *value = standin_arch % 10; break;
    case 97: *value = SHARED_OPT_IN; break;
    case 115: *value = standin_pools; break;
    default: return misuse(INVALID_VALUE, "an attribute that the stand-in lacks");
  }
  return SUCCESS;
}

int cuDevicePrimaryCtxRetain(long **context, int gpu) {
  ENTER(STARTED);
  REQUIRE(gpu >= 0 && gpu < standin_gpus, INVALID_DEVICE);
  *context = &contexts[gpu];
  return SUCCESS;
}

int cuCtxGetCurrent(long **context) {
  ENTER(STARTED);
  *context = depth ? stack[depth - 1] : NULL;
  return SUCCESS;
}

int cuCtxGetDevice(int *gpu) {
  ENTER(IN_CONTEXT);
  *gpu = standin_current();
  return SUCCESS;
}

int cuCtxPushCurrent_v2(long *context) {
  ENTER(STARTED);
  REQUIRE(context >= contexts && (context - contexts) % MAX_GPUS < standin_gpus && depth < MAX_DEPTH, INVALID_CONTEXT);
  stack[depth++] = context;
  return SUCCESS;
}

// Returns a GPU's green context with so many SMs or, with none, the program's own.
long *standin_context(int gpu, int sms) {
  long *context = &contexts[(sms ? 1 : 2) * MAX_GPUS + gpu];
  return *context = sms, context;
}

static long *current_green(void) { return depth && *stack[depth - 1] ? stack[depth - 1] : NULL; }

int cuStreamGetGreenCtx(uintptr_t stream, long **green) {
  ENTER(STARTED);
  REQUIRE(stream <= 2 ? depth : !!find(STREAM, stream), INVALID_HANDLE);
  *green = stream <= 2 ? current_green() : NULL;
  return SUCCESS;
}

int cuCtxFromGreenCtx(long **context, long *green) {
  ENTER(STARTED);
  *context = green;
  return SUCCESS;
}

int cuGreenCtxGetDevResource(long *green, unsigned *resource, int type) {
  ENTER(STARTED);
  resource[24] = *green;
  return SUCCESS;
}

static int largest_cluster(void) { return current_green() ? *current_green() : standin_sms; }

int cuOccupancyMaxPotentialClusterSize(int *blocks, uintptr_t function, const void *config) {
  ENTER(IN_CONTEXT);
  REQUIRE(find(FUNCTION, function), INVALID_HANDLE);
  *blocks = largest_cluster();
  return SUCCESS;
}

// Neither this nor the next can fail in the real driver, so they are not logged and take no injected error.
int cuCtxPopCurrent_v2(long **context) {
  if (!depth) abort();
  *context = stack[--depth];
  return SUCCESS;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
  int old = capture_mode;
  capture_mode = *mode, *mode = old;
  return SUCCESS;
}

// Pools keep what is freed, until the host synchronises in any way. Then they keep no more than their threshold.
static long pool_threshold;

static int trim_pools(void) {
  if (standin_pool_idle > pool_threshold) standin_pool_idle = pool_threshold;
  return SUCCESS;
}

int cuCtxSynchronize(void) {
  ENTER(BLOCKING);
  return trim_pools();
}

// Streams and events.

static int release(kind kind, uintptr_t handle) {
  note("handle", handle);
  object *live = find(kind, handle);
  REQUIRE(live, INVALID_HANDLE);
  destroy(live);
  return SUCCESS;
}

int cuStreamCreate(object **stream, unsigned flags) {
  ENTER(IN_CONTEXT);
  *stream = create(STREAM, standin_current(), 0);
  (*stream)->blocking = !(flags & 1);
  return SUCCESS;
}

int cuStreamDestroy_v2(uintptr_t stream) {
  ENTER(IN_CONTEXT);
  return release(STREAM, stream);
}

int cuStreamSynchronize(uintptr_t stream) {
  ENTER(BLOCKING);
  USE_STREAM(stream);
  REQUIRE(!is_capturing(stream), CAPTURE_UNSUPPORTED);
  return trim_pools();
}

int cuStreamGetCtx(uintptr_t handle, long **context) {
  ENTER(STICKY);
  object *stream = find(STREAM, handle);
  REQUIRE(stream, INVALID_HANDLE);
  *context = &contexts[stream->gpu];
  return SUCCESS;
}

int cuStreamIsCapturing(uintptr_t stream, int *state) {
  ENTER(IN_CONTEXT);
  if (is_capturing(stream) < 0) return CAPTURE_IMPLICIT;  // asking does the capture no harm
  USE_STREAM(stream);
  *state = is_capturing(stream);
  return SUCCESS;
}

int cuStreamWaitEvent(uintptr_t stream, uintptr_t handle, unsigned flags) {
  ENTER(IN_CONTEXT);
  USE_STREAM(stream);
  object *event = find(EVENT, handle);
  REQUIRE(event, INVALID_HANDLE);
  if (standin_forks && is_capturing(event->recorded_on) > 0) find(STREAM, stream)->capturing = 1;
  REQUIRE(is_capturing(stream) == is_capturing(event->recorded_on), CAPTURE_ISOLATION);
  note("behind", event->recorded_on);
  return SUCCESS;
}

int cuEventCreate(object **event, unsigned flags) {
  ENTER(IN_CONTEXT);
  *event = create(EVENT, standin_current(), 0);
  return SUCCESS;
}

int cuEventDestroy_v2(uintptr_t event) {
  ENTER(IN_CONTEXT);
  return release(EVENT, event);
}

int cuEventRecord(uintptr_t handle, uintptr_t stream) {
  ENTER(IN_CONTEXT);
  USE_STREAM(stream);
  object *event = find(EVENT, handle);
  REQUIRE(event && event->gpu == standin_current(), INVALID_HANDLE);
  event->recorded_on = stream;
  return SUCCESS;
}

int cuEventQuery(uintptr_t handle) {
  ENTER(UNSAFE);
  REQUIRE(find(EVENT, handle), INVALID_HANDLE);
  return standin_busy || standin_stuck ? NOT_READY : SUCCESS;
}

int cuEventSynchronize(uintptr_t handle) {
  ENTER(BLOCKING);
  REQUIRE(find(EVENT, handle), INVALID_HANDLE);
  return trim_pools();
}

int cuEventElapsedTime(float *ms, uintptr_t start, uintptr_t end) {
  ENTER(IN_CONTEXT);
  REQUIRE(find(EVENT, start) && find(EVENT, end), INVALID_HANDLE);
  *ms = 1;
  return SUCCESS;
}

// Graphs, which hold nothing.

int cuStreamBeginCapture_v2(uintptr_t stream, int mode) {
  ENTER(IN_CONTEXT);
  USE_STREAM(stream);
  REQUIRE(find(STREAM, stream) && !is_capturing(stream), CAPTURE_UNSUPPORTED);
  find(STREAM, stream)->capturing = 1;
  return SUCCESS;
}

int cuStreamEndCapture(uintptr_t stream, object **graph) {
  ENTER(IN_CONTEXT);
  USE_STREAM(stream);
  REQUIRE(is_capturing(stream) > 0, INVALID_VALUE);
  find(STREAM, stream)->capturing = 0;
  *graph = create(GRAPH, standin_current(), 0);
  return SUCCESS;
}

int cuGraphInstantiateWithFlags(object **executable, uintptr_t graph, unsigned long long flags) {
  ENTER(IN_CONTEXT);
  REQUIRE(find(GRAPH, graph), INVALID_VALUE);
  *executable = create(EXECUTABLE, standin_current(), 0);
  return SUCCESS;
}

int cuGraphLaunch(uintptr_t executable, uintptr_t stream) {
  ENTER(IN_CONTEXT);
  USE_STREAM(stream);
  REQUIRE(find(EXECUTABLE, executable), INVALID_VALUE);
  return SUCCESS;
}

int cuGraphDestroy(uintptr_t graph) {
  ENTER(IN_CONTEXT);
  return release(GRAPH, graph);
}

int cuGraphExecDestroy(uintptr_t executable) {
  ENTER(IN_CONTEXT);
  return release(EXECUTABLE, executable);
}

// Memory. standin_memory bounds each kind, over all GPUs.

static int allocate(char **address, kind kind, size_t bytes) {
  note("bytes", bytes);
  REQUIRE(bytes > 0, INVALID_VALUE);
  if (bytes + standin_live_bytes(kind) > (size_t)standin_memory) return OUT_OF_MEMORY;
  *address = create(kind, standin_current(), bytes)->data;
  return SUCCESS;
}

int cuMemAlloc_v2(char **address, size_t bytes) {
  ENTER(UNSAFE);
  return allocate(address, DEVICE, bytes);
}

// Managed memory counts as device memory, as it does once it has migrated.
int cuMemAllocManaged(char **address, size_t bytes, unsigned flags) {
  ENTER(UNSAFE);
  REQUIRE(flags == 1, INVALID_VALUE);  // for any stream
  return allocate(address, DEVICE, bytes);
}

int cuMemGetInfo_v2(size_t *available, size_t *total) {
  ENTER(IN_CONTEXT);
  *total = standin_memory, *available = standin_memory - standin_live_bytes(DEVICE) - standin_pool_idle;
  return SUCCESS;
}

int cuMemFree_v2(uintptr_t address) {
  ENTER(BLOCKING);
  return release(DEVICE, address);
}

int cuMemHostAlloc(char **address, size_t bytes, unsigned flags) {
  ENTER(UNSAFE);
  return allocate(address, PINNED, bytes);
}

int cuMemFreeHost(uintptr_t address) {
  ENTER(BLOCKING);
  return release(PINNED, address);
}

typedef struct {
  int type, handle_types, location_type, gpu;
} pool_properties;

int cuMemPoolCreate(object **pool, const pool_properties *properties) {
  ENTER(UNSAFE);
  REQUIRE(standin_pools && properties->type == 1 && properties->location_type == 1, INVALID_VALUE);
  *pool = create(POOL, properties->gpu, 0);
  return SUCCESS;
}

int cuMemPoolDestroy(uintptr_t pool) {
  ENTER(UNSAFE);
  return release(POOL, pool);
}

// What is in use counts in neither the reserved bytes (5) nor the used ones (7).
int cuMemPoolGetAttribute(uintptr_t pool, int attribute, void *value) {
  ENTER(STICKY);
  REQUIRE(find(POOL, pool) && (attribute == 5 || attribute == 7), INVALID_HANDLE);
  *(long *)value = attribute == 5 ? standin_pool_idle : 0;
  return SUCCESS;
}

int cuMemPoolSetAttribute(uintptr_t pool, int attribute, void *value) {
  ENTER(STICKY);
  REQUIRE(find(POOL, pool) && attribute == 4, INVALID_HANDLE);
  pool_threshold = *(long *)value;
  return SUCCESS;
}

// In a capture this and the next become nodes of the graph, which may free only what it has allocated.
int cuMemAllocFromPoolAsync(char **address, size_t bytes, uintptr_t handle, uintptr_t stream) {
  ENTER(UNSAFE);
  USE_STREAM(stream);
  object *pool = find(POOL, handle);
  REQUIRE(pool && pool->gpu == standin_current(), INVALID_VALUE);
  standin_pool_idle -= bytes < (size_t)standin_pool_idle ? bytes : standin_pool_idle;
  int status = allocate(address, DEVICE, bytes);
  if (!status) find(DEVICE, (uintptr_t)*address)->capturing = is_capturing(stream);
  return status;
}

int cuMemFreeAsync(uintptr_t address, uintptr_t stream) {
  ENTER(UNSAFE);
  USE_STREAM(stream);
  object *memory = find(DEVICE, address);
  REQUIRE(standin_pools && memory && memory->capturing == is_capturing(stream), INVALID_VALUE);
  standin_pool_idle += memory->bytes;
  return release(DEVICE, address);
}

// The GPU whose own memory an address is in, or -1.
static int gpu_of(uintptr_t address) {
  object *memory = find_memory(address, 1);
  return memory && memory->kind == DEVICE ? memory->gpu : -1;
}

static int copy(uintptr_t to, uintptr_t from, size_t bytes, uintptr_t stream) {
  USE_STREAM(stream);
  note("bytes", bytes);
  note("pageable", !find_memory(to, 1) || !find_memory(from, 1));
  REQUIRE(find_memory(to, 1) == find_memory(to, bytes), INVALID_VALUE);
  REQUIRE(find_memory(from, 1) == find_memory(from, bytes), INVALID_VALUE);
  memmove((void *)to, (void *)from, bytes);
  return SUCCESS;
}

// Between GPUs that have no access to each other, the real one copies only what cuMemAlloc gave. With pageable memory
// it waits for the stream, unless it only reads a little.
int cuMemcpyAsync(uintptr_t to, uintptr_t from, size_t bytes, uintptr_t stream) {
  if (is_pageable(to) || (bytes > 64 << 10 && is_pageable(from))) stall();
  ENTER(IN_CONTEXT);
  REQUIRE(gpu_of(to) < 0 || gpu_of(from) < 0 || gpu_of(to) == gpu_of(from), INVALID_VALUE);
  return copy(to, from, bytes, stream);
}

int cuMemcpyPeerAsync(uintptr_t to, long *to_context, uintptr_t from, long *from_context, size_t bytes,
                      uintptr_t stream) {
  ENTER(IN_CONTEXT);
  REQUIRE(gpu_of(to) == to_context - contexts && gpu_of(from) == from_context - contexts, INVALID_VALUE);
  return copy(to, from, bytes, stream);
}

int cuPointerGetAttributes(unsigned count, const int *attributes, int **values, uintptr_t address) {
  ENTER(STICKY);
  REQUIRE(count == 2 && attributes[0] == 2 && attributes[1] == 9, INVALID_VALUE);  // the kind of memory, and its GPU
  object *memory = find_memory(address, 1);
  *values[0] = memory ? 2 : 0, *values[1] = memory ? memory->gpu : -2;
  return SUCCESS;
}

// Checks what the driver's manual asks of a tiled map, and encodes nothing.
int cuTensorMapEncodeTiled(void *map, int type, unsigned rank, uintptr_t address, const uint64_t *shape,
                           const uint64_t *strides, const unsigned *box, const unsigned *steps, int interleave,
                           int swizzle) {
  ENTER(IN_CONTEXT);
  REQUIRE((uintptr_t)map % 64 == 0 && address % 16 == 0 && rank - 1 < 5 && !interleave, INVALID_VALUE);
  unsigned line = box[0] * (type == 6 || type == 9 ? 2 : 4);
  REQUIRE(line % 16 == 0 && (!swizzle || line <= 16u << swizzle), INVALID_VALUE);
  for (unsigned i = 0; i < rank; ++i) {
    REQUIRE(shape[i] - 1 < 1ull << 32 && box[i] - 1 < 256 && steps[i] == 1, INVALID_VALUE);
    REQUIRE(i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] < 1ull << 40), INVALID_VALUE);
  }
  memset(map, 0, 128);
  return SUCCESS;
}

int cuTensorMapEncodeIm2col(void *map, int type, unsigned rank, uintptr_t address, const uint64_t *shape,
                            const uint64_t *strides, const int *lower, const int *upper, unsigned channels,
                            unsigned pixels, const unsigned *steps) {
  ENTER(IN_CONTEXT);
  REQUIRE((uintptr_t)map % 64 == 0 && address % 16 == 0 && rank == 4 && channels - 1 < 256 && pixels - 1 < 1024,
          INVALID_VALUE);
  for (unsigned i = 0; i < rank; ++i) {
    REQUIRE(shape[i] - 1 < 1ull << 32 && steps[i] - 1 < 8, INVALID_VALUE);
    REQUIRE(i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] < 1ull << 40), INVALID_VALUE);
  }
  for (int i = 0; i < 2; ++i)
    REQUIRE(lower[i] + 128u < 256 && upper[i] + 128u < 256 && (int64_t)shape[1 + i] + upper[i] > lower[i],
            INVALID_VALUE);
  memset(map, 0, 128);
  return SUCCESS;
}

// Kernels.

// Takes a real cubin, or what the stand-in for NVRTC makes, which it checks for completeness.
int cuModuleLoadData(object **module, const char *image) {
  ENTER(UNSAFE);
  REQUIRE(!strncmp(image, "\177ELF", 4) || !strncmp(image, ".version", 8) || strstr(image, "<end of cubin>"),
          INVALID_IMAGE);
  *module = create(MODULE, standin_current(), 0);
  return SUCCESS;
}

int cuModuleUnload(uintptr_t module) {
  ENTER(UNSAFE);
  return release(MODULE, module);
}

int cuModuleGetFunction(object **function, uintptr_t module, const char *name) {
  ENTER(IN_CONTEXT);
  REQUIRE(find(MODULE, module), INVALID_HANDLE);
  *function = create(FUNCTION, standin_current(), strlen(name));
  strcpy((*function)->data, name);
  (*function)->shared_limit = SHARED_DEFAULT;
  return SUCCESS;
}

int cuFuncGetAttribute(int *value, int attribute, uintptr_t function) {
  ENTER(IN_CONTEXT);
  REQUIRE(find(FUNCTION, function), INVALID_HANDLE);
  *value = attribute == 0 ? 1024 : attribute == 4 ? 32 : 0;  // threads in a block, and registers
  return SUCCESS;
}

int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, uintptr_t function, int threads, size_t shared) {
  ENTER(IN_CONTEXT);
  REQUIRE(find(FUNCTION, function) && threads > 0, INVALID_HANDLE);
  *blocks = threads < 64 ? 32 : 2048 / threads;
  return SUCCESS;
}

int cuFuncSetAttribute(uintptr_t handle, int attribute, int value) {
  ENTER(IN_CONTEXT);
  object *function = find(FUNCTION, handle);
  REQUIRE(function && attribute == 8 && value <= SHARED_OPT_IN, INVALID_VALUE);  // dynamic shared memory
  function->shared_limit = value;
  return SUCCESS;
}

typedef struct {
  int id, padding, value[16];
} launch_attribute;

typedef struct {
  unsigned grid[3], block[3], shared;
  uintptr_t stream;
  launch_attribute *attributes;
  unsigned count;
} launch_config;

// As if the SMs were all in one GPC.
int cuOccupancyMaxActiveClusters(int *clusters, uintptr_t handle, const launch_config *c) {
  ENTER(IN_CONTEXT);
  object *function = find(FUNCTION, handle);
  REQUIRE(function && c->shared <= function->shared_limit && c->count == 1 && c->attributes->id == 4, INVALID_VALUE);
  *clusters = standin_sms / c->attributes->value[0];
  return SUCCESS;
}

const char *standin_last_kernel;

static int launch(const launch_config *c, uintptr_t handle, const unsigned char *params, size_t size) {
  __attribute__((cleanup(leave))) int entered = enter("cuLaunchKernelEx", IN_CONTEXT);
  if (entered) return entered;
  USE_STREAM(c->stream);
  object *function = find(FUNCTION, handle);
  REQUIRE(function && function->gpu == standin_current(), INVALID_HANDLE);
  REQUIRE(c->grid[0] - 1 < 0x7fffffff && c->grid[1] - 1 < 0xffff && c->grid[2] - 1 < 0xffff, INVALID_VALUE);
  REQUIRE(c->block[0] * c->block[1] * c->block[2] - 1 < 1024, INVALID_VALUE);
  REQUIRE(c->shared <= (unsigned)function->shared_limit && size <= 4096 && c->count <= 16, INVALID_VALUE);
  note_json("kernel", "\"%s\"", standin_last_kernel = function->data);
  note_json("grid", "[%u,%u,%u]", c->grid[0], c->grid[1], c->grid[2]);
  note_json("block", "[%u,%u,%u]", c->block[0], c->block[1], c->block[2]);
  note("shared", c->shared);

  char text[2 * 4096 + 1] = "", *end = text;
  for (unsigned i = 0; i < c->count; ++i) {
    REQUIRE(c->attributes[i].id != 4 || c->attributes[i].value[0] <= largest_cluster(), INVALID_VALUE);
    end += sprintf(end, "%s[%d,%d]", i ? "," : "", c->attributes[i].id, c->attributes[i].value[0]);
  }
  note_json("attributes", "[%s]", text);
  *text = 0;
  for (size_t i = 0; i < size; ++i) sprintf(text + 2 * i, "%02x", params[i]);
  note_json("params", "\"%s\"", text);
  return SUCCESS;
}

// A test may set this to play the kernel's part. It runs without the lock.
void (*standin_kernel)(const void *params, size_t size);

int cuLaunchKernelEx(const launch_config *config, uintptr_t function, void **separate, void **extra) {
  // The real driver knows each parameter's size. gokern's lie in one buffer, and its list goes on to their end.
  unsigned char *params = separate ? *separate : NULL;
  size_t size = 0;
  for (; separate && *separate; ++separate) size = (unsigned char *)*separate - params;
  int status = launch(config, function, params, size);
  if (!status && standin_kernel) standin_kernel(params, size);
  return status;
}
