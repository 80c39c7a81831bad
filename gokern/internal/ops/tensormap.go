package ops

import "gokern/gokern/internal/tensor"

// TensorMap describes a tensor of three axes to Hopper's copy engine, innermost first. The inner axis is dense.
// A map with an empty box is not encoded, and must not be used.
type TensorMap struct {
	Start   View     // whose address and type are the tensor's; aligned to 16 bytes
	Shape   [3]int64 // each at most 2^32
	Strides [2]int64 // of the outer axes: multiples of 16 bytes, below 2^40
	Box     [2]int64 // the inner a multiple of 16 bytes up to 128, at which it is swizzled

	// Pairs makes L2 fetch 256 bytes at a time rather than 128, which pays only if lines start on such a boundary.
	Pairs bool
}

// The values of CUtensorMapDataType. The tensor cores would truncate float32, so the copy engine rounds it to TF32.
var mapTypes = map[tensor.DType]int64{tensor.Float16: 6, tensor.BFloat16: 9, tensor.Float32: 11}

// TensorMapAlignment is that of a TensorMap in a kernel's parameters, and so divides their size.
const TensorMapAlignment = 64

// TensorMap appends the 128 bytes of a map. Maps must come first, and be counted in the launch's geometry, since the
// launch replaces what is written here, a tensor of driver/launch.c, by the driver's encoding.
func (p *Params) TensorMap(m TensorMap) *Params {
	swizzle := 3 * Bit(m.Box[0]*m.Start.Type.Size() == 128) // CUtensorMapSwizzle
	promotion := 2 + Bit(m.Pairs)                           // CUtensorMapL2promotion
	p.Address(m.Start).Int(m.Shape[:]...).Int(m.Strides[:]...).Int(m.Box[:]...).Int(mapTypes[m.Start.Type], swizzle, promotion)
	return p.Pad(128)
}

// Pad appends zeros up to a multiple of the given bytes.
func (p *Params) Pad(multiple int) *Params {
	p.fixed = append(p.fixed, make([]byte, -p.Size()&(multiple-1))...)
	return p
}
