package vec

import (
	"math"

	"github.com/x448/float16"

	"gokern/gokern/internal/tensor"
)

// FP8 is one of the two 8-bit floating-point formats. Its conversions give the bits of kernels/common/fp8.cuh.
type FP8 struct {
	Values  [256]float32 // of each code
	Largest float32      // finite value

	dropped, bias uint32 // float32's mantissa bits that it lacks, and its exponent's bias
	overflow      uint32 // the code after Largest's: NaN or infinity
}

// The formats.
var (
	E4M3 = newFP8(FP8{Largest: 448, dropped: 20, bias: 7, overflow: fp8NaN})
	E5M2 = newFP8(FP8{Largest: 57344, dropped: 21, bias: 15, overflow: 0x7c})
)

const fp8NaN = 0x7f

// FP8Of returns the format of one of [tensor.Float8s].
func FP8Of(t tensor.DType) *FP8 {
	if t == tensor.Float8E4M3 {
		return E4M3
	}
	return E5M2
}

func newFP8(f FP8) *FP8 {
	for code := range uint16(fp8NaN + 1) {
		value := float16.Frombits(code<<(f.dropped-13)).Float32() * float32(uint32(1)<<(15-f.bias))
		if code == fp8NaN {
			value = float32(math.NaN())
		}
		f.Values[code], f.Values[code|0x80] = value, -value
	}
	return &f
}

// Widen sets dst to the values of codes.
func (f *FP8) Widen(dst []float32, codes []uint8) {
	for i, code := range codes[:len(dst)] {
		dst[i] = f.Values[code]
	}
}

// Saturate rounds to nearest even. Larger values and infinities become the largest finite one, and NaN becomes 0x7f.
func (f *FP8) Saturate(x float32) uint8 {
	if math.IsNaN(float64(x)) {
		return fp8NaN
	}
	return f.round(x, f.overflow-1)
}

// Narrow rounds as a cast does in torch: what overflows is NaN in e4m3 and infinite in e5m2. NaN keeps its sign.
func (f *FP8) Narrow(x float32) uint8 {
	if math.IsNaN(float64(x)) {
		return f.round(x, fp8NaN)
	}
	return f.round(x, f.overflow)
}

// round returns x's sign and the code of its magnitude, which is at most limit.
func (f *FP8) round(x float32, limit uint32) uint8 {
	word := math.Float32bits(x)
	size, leastNormal := word&math.MaxInt32, (128-f.bias)<<23
	code := (size - (127-f.bias)<<23 + 1<<(f.dropped-1) - 1 + size>>f.dropped&1) >> f.dropped
	if size < leastNormal {
		spacedAsSubnormals := leastNormal + f.dropped<<23
		code = math.Float32bits(math.Float32frombits(size)+math.Float32frombits(spacedAsSubnormals)) - spacedAsSubnormals
	}
	return uint8(min(code, limit) | word>>24&0x80)
}

func (f *FP8) narrow(codes []uint8, src []float32) {
	for i, x := range src[:len(codes)] {
		codes[i] = f.Narrow(x)
	}
}
