// The driver calls that gorgonia.org/cu lacks, and those that take a stream. Handles cross into Go as
// integers: the per-thread stream's is 2, which Go would reject as a pointer.
#pragma once
#include <cuda.h>
#include <stdint.h>
#include <string.h>

// Opens libcuda.so.1 and fills the slots. Returns the loader's complaint, or NULL.
const char *gk_bind_driver(void);

typedef struct {
  unsigned grid[3], block[3], shared, dependent, cooperative, cluster, tensor_maps;
} gk_geometry;

// What ops.TensorMap writes in the place of a CUtensorMap.
typedef struct {
  void *address;
  cuuint64_t shape[3], strides[2], box[2], type, swizzle;
} gk_tensor;

static inline CUresult gk_encode_tensor_map(char *place) {
  gk_tensor t;
  _Alignas(128) CUtensorMap map;
  memcpy(&t, place, sizeof t);
  cuuint32_t box[] = {t.box[0], t.box[1], 1}, steps[] = {1, 1, 1};
  CUresult status =
      cuTensorMapEncodeTiled(&map, t.type, 3, t.address, t.shape, t.strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                             t.swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  memcpy(place, &map, sizeof map);
  return status;
}

// Launches in the given context and leaves the thread's own as it was, in one crossing from Go.
static inline CUresult gk_launch(uintptr_t context, uintptr_t function, uintptr_t stream, const gk_geometry *g,
                                 char *params, size_t size) {
  CUlaunchAttribute attributes[2];
  CUlaunchConfig config = {g->grid[0],  g->grid[1], g->grid[2],       g->block[0], g->block[1],
                           g->block[2], g->shared,  (CUstream)stream, attributes,  0};
  if (g->cooperative)
    attributes[config.numAttrs++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value.cooperative = 1};
  else if (g->dependent)
    attributes[config.numAttrs++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                                        .value.programmaticStreamSerializationAllowed = 1};
  if (g->cluster > 1)
    attributes[config.numAttrs++] =
        (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {g->cluster, 1, 1}};
  void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, params, CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_END};
  CUcontext current = NULL;
  CUresult status = cuCtxGetCurrent(&current);
  int foreign = current != (CUcontext)context;
  if (!status && foreign) status = cuCtxPushCurrent((CUcontext)context);
  if (status) return status;
  for (unsigned i = 0; !status && i < g->tensor_maps; ++i)
    status = gk_encode_tensor_map(params + i * sizeof(CUtensorMap));
  if (!status) status = cuLaunchKernelEx(&config, (CUfunction)function, NULL, size ? extra : NULL);
  if (foreign) cuCtxPopCurrent(&current);
  return status;
}

static inline CUresult gk_allow_shared(uintptr_t function, int bytes) {
  return cuFuncSetAttribute((CUfunction)function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes);
}

static inline CUresult gk_stream_create(uintptr_t *stream) {
  return cuStreamCreate((CUstream *)stream, CU_STREAM_NON_BLOCKING);
}
static inline CUresult gk_stream_synchronize(uintptr_t stream) { return cuStreamSynchronize((CUstream)stream); }
static inline CUresult gk_stream_wait(uintptr_t stream, uintptr_t event) {
  return cuStreamWaitEvent((CUstream)stream, (CUevent)event, 0);
}
static inline CUresult gk_stream_capturing(uintptr_t stream, CUstreamCaptureStatus *status) {
  return cuStreamIsCapturing((CUstream)stream, status);
}
static inline CUresult gk_event_record(uintptr_t event, uintptr_t stream) {
  return cuEventRecord((CUevent)event, (CUstream)stream);
}
static inline CUresult gk_copy(CUdeviceptr to, CUdeviceptr from, size_t bytes, uintptr_t stream) {
  return cuMemcpyAsync(to, from, bytes, (CUstream)stream);
}

// The plural call succeeds on an unknown address, where the singular's error would show in compute-sanitizer.
static inline CUresult gk_owner(int *ordinal, CUdeviceptr address) {
  CUpointer_attribute wanted[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  unsigned type = 0;
  void *found[] = {&type, ordinal};
  CUresult status = cuPointerGetAttributes(2, wanted, found, address);
  if (!type) *ordinal = -1;
  return status;
}

static inline CUresult gk_pool_create(uintptr_t *pool, int device, cuuint64_t keep) {
  CUmemPoolProps props = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                          .location = {CU_MEM_LOCATION_TYPE_DEVICE, device}};
  CUresult status = cuMemPoolCreate((CUmemoryPool *)pool, &props);
  if (status) return status;
  status = cuMemPoolSetAttribute((CUmemoryPool)*pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep);
  if (status) cuMemPoolDestroy((CUmemoryPool)*pool);
  return status;
}
static inline CUresult gk_pool_allocate(CUdeviceptr *address, size_t bytes, uintptr_t pool, uintptr_t stream) {
  return cuMemAllocFromPoolAsync(address, bytes, (CUmemoryPool)pool, (CUstream)stream);
}
static inline CUresult gk_pool_free(CUdeviceptr address, uintptr_t stream) {
  return cuMemFreeAsync(address, (CUstream)stream);
}
