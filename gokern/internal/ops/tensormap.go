package ops

import "gokern/gokern/internal/tensor"

// TensorMap describes a tensor of three axes to TMA, innermost first. The inner axis is dense. A map with an empty box is not
// encoded, and must not be used.
type TensorMap struct {
	Start   View     // whose address and type are the tensor's; aligned to 16 bytes
	Shape   [3]int64 // each at most 2^32
	Strides [2]int64 // of the outer axes: multiples of 16 bytes, below 2^40
	Box     [2]int64 // up to 256 each. The inner is a multiple of 16 bytes, and at 128 it is swizzled.

	// Promote256 sets the L2 promotion to 256 bytes rather than 128, which pays only if rows start on such a boundary.
	Promote256 bool
}

// The values of CUtensorMapDataType. The tensor cores would truncate float32, so TMA rounds it to TF32.
var mapTypes = map[tensor.DType]int64{tensor.Float16: 6, tensor.BFloat16: 9, tensor.Float32: 11, tensor.Int32: 3}

// Unrounded returns a view of float32 whose map copies its bits as they are.
func Unrounded(v View) View {
	v.Type = tensor.Int32
	return v
}

// tensorMapAlignment is that of a TensorMap in a kernel's parameters, and so divides their size.
const tensorMapAlignment = 64

// TensorMap appends a map. Maps must come first, since the launch replaces what is written here, a tensor of
// driver/launch.h, by the driver's encoding.
func (p *Params) TensorMap(name string, m TensorMap) *Params {
	p.Address(name, m.Start).Int(name, m.Shape[0], m.Shape[1], m.Shape[2], 0, m.Strides[0], m.Strides[1], 0)
	return p.box(name, m.Start.Type, m.Box, m.Promote256).Int(name, 0, 0, 0)
}

func (p *Params) box(name string, t tensor.DType, box [2]int64, promote256 bool) *Params {
	swizzle := 3 * Bit(box[0]*t.Size() == 128) // CUtensorMapSwizzle
	promotion := 2 + Bit(promote256)           // CUtensorMapL2promotion
	p.tensorMaps++
	return p.Int(name, box[0], box[1], mapTypes[t], swizzle, promotion)
}

// Im2colMap describes images whose channels are dense, for TMA's im2col mode. Pairs of numbers are by height and width.
type Im2colMap struct {
	Images View     // (n, channels, h, w), with strides as a TensorMap's
	Box    [2]int64 // channels and pixels

	// A box's pixels run, Steps apart, from Lower to the last row and column plus Upper. The corners are from -128 to 127,
	// and the steps at most 8.
	Lower, Upper, Steps [2]int64
}

// Im2colMap appends a map, as [Params.TensorMap] does.
func (p *Params) Im2colMap(name string, m Im2colMap) *Params {
	shape, strides := m.Images.Shape, m.Images.Strides
	p.Address(name, m.Images).Int(name, shape[1], shape[3], shape[2], shape[0], strides[3], strides[2], strides[0])
	p.box(name, m.Images.Type, m.Box, strides[3]%256 == 0)
	for _, pair := range [][2]int64{m.Lower, m.Upper, m.Steps} {
		p.Int(name, pair[0]<<32|int64(uint32(pair[1])))
	}
	return p
}
