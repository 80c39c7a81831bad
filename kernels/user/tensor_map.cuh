// The one type of cuda.h that device code uses. gk.tensor_map makes its value.
#pragma once

struct alignas(64) CUtensorMap_st {
  unsigned long long opaque[16];
};
typedef CUtensorMap_st CUtensorMap;
