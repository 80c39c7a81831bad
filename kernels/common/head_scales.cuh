// The scales of an FP8 cache.
#pragma once
#include "common/fp8.cuh"

namespace gk {

// A number that came with the launch, or an array with one for each KV head. ops.Params.HeadScales packs it.
struct HeadScales {
  const f32 *data;
  i64 step, is_array;
  f64 number;

  __device__ f32 of(i64 head) const { return is_array ? data[head * step] : f32(number); }
};

}  // namespace gk
