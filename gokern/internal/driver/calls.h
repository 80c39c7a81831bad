// The driver calls that gorgonia.org/cu lacks, and those that take a stream. Handles cross into Go as
// integers: the per-thread stream's is 2, which Go would reject as a pointer.
#pragma once
#include <cuda.h>
#include <stdint.h>

// Opens libcuda.so.1 and fills the slots. Returns the loader's complaint, or NULL.
const char *gk_bind_driver(void);

// As cuDriverGetVersion gives it. Launches read it.
extern int gk_driver_version;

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
static inline CUresult gk_stream_gpu(int *ordinal, uintptr_t stream) {
  CUcontext context = NULL;
  int special = stream <= (uintptr_t)CU_STREAM_PER_THREAD;
  CUresult status = special ? cuCtxGetCurrent(&context) : cuStreamGetCtx((CUstream)stream, &context);
  if (status || !context || (status = cuCtxPushCurrent(context))) return status;
  status = cuCtxGetDevice(ordinal);
  cuCtxPopCurrent(&context);
  return status;
}
static inline CUresult gk_event_record(uintptr_t event, uintptr_t stream) {
  return cuEventRecord((CUevent)event, (CUstream)stream);
}
static inline CUresult gk_copy(CUdeviceptr to, CUdeviceptr from, size_t bytes, uintptr_t stream) {
  return cuMemcpyAsync(to, from, bytes, (CUstream)stream);
}
static inline CUresult gk_copy_between(CUdeviceptr to, uintptr_t to_context, CUdeviceptr from, uintptr_t from_context,
                                       size_t bytes, uintptr_t stream) {
  return cuMemcpyPeerAsync(to, (CUcontext)to_context, from, (CUcontext)from_context, bytes, (CUstream)stream);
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
static inline CUresult gk_pool_bytes(cuuint64_t *reserved, cuuint64_t *used, uintptr_t pool) {
  CUresult status = cuMemPoolGetAttribute((CUmemoryPool)pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, reserved);
  return status ? status : cuMemPoolGetAttribute((CUmemoryPool)pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, used);
}
static inline CUresult gk_pool_allocate(CUdeviceptr *address, size_t bytes, uintptr_t pool, uintptr_t stream) {
  return cuMemAllocFromPoolAsync(address, bytes, (CUmemoryPool)pool, (CUstream)stream);
}
static inline CUresult gk_pool_free(CUdeviceptr address, uintptr_t stream) {
  return cuMemFreeAsync(address, (CUstream)stream);
}

static inline CUresult gk_capture_begin(uintptr_t stream) {
  return cuStreamBeginCapture((CUstream)stream, CU_STREAM_CAPTURE_MODE_RELAXED);
}
static inline CUresult gk_capture_end(uintptr_t *executable, uintptr_t stream, int wanted) {
  CUgraph graph = NULL;
  CUresult status = cuStreamEndCapture((CUstream)stream, &graph);
  if (!status && wanted) status = cuGraphInstantiateWithFlags((CUgraphExec *)executable, graph, 0);
  if (graph) cuGraphDestroy(graph);
  return status;
}
static inline CUresult gk_graph_launch(uintptr_t executable, uintptr_t stream) {
  return cuGraphLaunch((CUgraphExec)executable, (CUstream)stream);
}
static inline CUresult gk_graph_destroy(uintptr_t executable) { return cuGraphExecDestroy((CUgraphExec)executable); }
