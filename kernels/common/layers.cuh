// The linear layers that one launch multiplies an input by, each in memory of its own. Go packs the struct in
// ops/matmul/layers.go.
#pragma once
#include "common/types.cuh"

namespace gk {

// The layers' results lie side by side in rows of `pitch`, unless they are a gate and up, which share one. Each has an
// even number of outputs, and its result and bias are dense and aligned to pairs.
template <class T, int Count> struct LinearLayers {
  T *out;
  const T *bias[Count];
  i64 outputs[Count];
  i64 biased[Count];  // the outputs that have a bias: all or none
  i64 first[Count];   // a layer's first output in the result
  i64 pitch;

  __device__ int end(int layer) const { return int(first[layer]) + int(outputs[layer]); }

  __device__ int layer_of(int output) const {
    int layer = 0;
#pragma unroll
    for (int i = 1; i < Count; ++i) layer += output >= int(first[i]);
    return layer;
  }
};

}  // namespace gk
