#include "launch.h"

#include <cuda.h>
#include <string.h>

#include "context.h"

static CUresult encode_tensor_map(char *place) {
  gk_tensor t;
  _Alignas(128) CUtensorMap map;
  memcpy(&t, place, sizeof t);
  if (!t.box[0] || !t.box[1]) return CUDA_SUCCESS;
  cuuint32_t box[] = {t.box[0], t.box[1], 1}, ones[] = {1, 1, 1}, steps[] = {1, t.steps[0], t.steps[1], 1};
  void *address = (void *)t.address;
  CUresult status = t.steps[0] ? cuTensorMapEncodeIm2col(&map, t.type, 4, address, t.shape, t.strides, t.lower, t.upper,
                                                         box[0], box[1], steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                                         t.swizzle, t.promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
                               : cuTensorMapEncodeTiled(&map, t.type, 3, address, t.shape, t.strides, box, ones,
                                                        CU_TENSOR_MAP_INTERLEAVE_NONE, t.swizzle, t.promotion,
                                                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  memcpy(place, &map, sizeof map);
  return status;
}

__attribute__((visibility("hidden"))) int gk_driver_version;

// Before CUDA 12.3 a graph has no edge for a dependent launch.
static int may_be_dependent(CUstream stream) {
  CUstreamCaptureStatus state;
  return gk_driver_version >= 12030 || (!cuStreamIsCapturing(stream, &state) && state == CU_STREAM_CAPTURE_STATUS_NONE);
}

static CUresult launch(gk_launch *l) {
  CUlaunchAttribute attributes[2];
  CUlaunchConfig config = {l->grid[0],  l->grid[1], l->grid[2],          l->block[0], l->block[1],
                           l->block[2], l->shared,  (CUstream)l->stream, attributes,  0};
  if (l->cooperative)
    attributes[config.numAttrs++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value.cooperative = 1};
  else if (l->dependent && may_be_dependent(config.hStream))
    attributes[config.numAttrs++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                                        .value.programmaticStreamSerializationAllowed = 1};
  if (l->cluster > 1)
    attributes[config.numAttrs++] = (CUlaunchAttribute){
        .id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
        .value.clusterDim = {l->cluster & 255, 1 + (l->cluster >> 8 & 255), 1 + (l->cluster >> 16)}};

  // One packed buffer will not do: the GPU puts a parameter aligned beyond 16 bytes at another offset than C would.
  // The driver reads as many pointers as the kernel has parameters. The two after them tell a stand-in the size.
  char *params = (char *)l->params;
  void *each[GK_MAX_PARAMS + 2];
  for (unsigned i = 0; i <= l->count; ++i) each[i] = params + l->starts[i];
  each[l->count + 1] = NULL;

  CUresult status = CUDA_SUCCESS;
  for (unsigned i = 0; !status && i < l->tensor_maps; ++i) status = encode_tensor_map(params + i * sizeof(CUtensorMap));
  return status ? status : cuLaunchKernelEx(&config, (CUfunction)l->function, l->count ? each : NULL, NULL);
}

__attribute__((visibility("hidden"))) int gk_run_launch(gk_launch *l) {
  CUcontext current = NULL;
  int status = cuCtxGetCurrent(&current);
  if (status) return status;
  if (current == (CUcontext)l->context || (current && gk_green_context(l->context, l->gpu, 0))) return launch(l);
  gk_caller caller;
  if ((status = gk_enter(l->context, l->gpu, &caller))) return status;
  status = launch(l);
  int left = gk_leave(caller);
  return status ? status : left;
}
