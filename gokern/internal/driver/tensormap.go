package driver

// #include <string.h>
// #include "calls.h"
// static CUresult gk_encode_tiled(void *to, int type, unsigned rank, uintptr_t address, cuuint64_t *shape, cuuint64_t *strides,
//                                 cuuint32_t *box, int swizzle) {
//   _Alignas(128) CUtensorMap map;
//   cuuint32_t ones[] = {1, 1, 1, 1, 1};
//   CUresult status = cuTensorMapEncodeTiled(&map, type, rank, (void *)address, shape, strides, box, ones,
//                                            CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
//                                            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
//   memcpy(to, &map, sizeof map);
//   return status;
// }
import "C"

import (
	"unsafe"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/sim"
)

// EncodeTiled returns the CUtensorMap of a tiled map, for the current context's GPU. Its steps are all one.
func EncodeTiled(m sim.TensorMap) ([]byte, error) {
	encoded := make([]byte, sim.TensorMapBytes)
	if simulating() != nil {
		m.Steps = [5]uint8{1, 1, 1, 1, 1}
		if err := m.Encode(encoded); err != nil {
			return nil, fault.New(fault.Value, "a tensor map cannot be encoded: %v", err)
		}
		return encoded, nil
	}
	var box [5]C.cuuint32_t
	for i, side := range m.Box {
		box[i] = C.cuuint32_t(side)
	}
	status := C.gk_encode_tiled(unsafe.Pointer(&encoded[0]), C.int(m.Type), C.uint(m.Rank), C.uintptr_t(m.Address),
		(*C.cuuint64_t)(&m.Shape[0]), (*C.cuuint64_t)(&m.Strides[0]), &box[0], C.int(m.Swizzle))
	return encoded, check("encoding a tensor map", status)
}
