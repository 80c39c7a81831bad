package vec

import (
	"math"
	"math/bits"
	"sync"
	"unsafe"

	"github.com/x448/float16"

	"gokern/gokern/internal/tensor"
)

// Convert turns n elements of type from at src into elements of type to at dst.
//
// The same type is copied bit for bit. Integer to integer wraps. Float to integer rounds to nearest
// even and saturates, and NaN gives 0. Anything to a float is rounded once, to nearest even, keeping
// subnormals and overflowing to infinity, or to NaN in e4m3. Bools go only to int64, and any byte but zero gives 1.
func Convert(to tensor.DType, dst unsafe.Pointer, from tensor.DType, src unsafe.Pointer, n int) {
	if to == from {
		size := n * int(to.Size())
		copy(View[byte](dst, size), View[byte](src, size))
		return
	}
	if from == tensor.Bool {
		count(View[int64](dst, n), View[uint8](src, n))
		return
	}
	if max(from, to) < typeCount && simd.convert[from][to] != nil {
		done := simd.convert[from][to](dst, src, n)
		if done == n {
			return
		}
		dst, src, n = advance(dst, to, done), advance(src, from, done), n-done
	}
	switch {
	case isHalf(from) && to == tensor.Float32:
		widen(View[float32](dst, n), from, View[uint16](src, n))
	case isHalf(to) && from == tensor.Float32:
		narrow(to, View[uint16](dst, n), View[float32](src, n))
	case from.IsFloat8() && to == tensor.Float32:
		FP8Of(from).Widen(View[float32](dst, n), View[uint8](src, n))
	case to.IsFloat8() && from == tensor.Float32:
		FP8Of(to).narrow(View[uint8](dst, n), View[float32](src, n))
	case isHalf(from) || isHalf(to) || from.IsFloat8() || to.IsFloat8():
		convertThroughFloat32(to, dst, from, src, n)
	case from == tensor.Uint8:
		convertNative(to, dst, View[uint8](src, n))
	case from == tensor.Int32:
		convertNative(to, dst, View[int32](src, n))
	case from == tensor.Int64:
		convertNative(to, dst, View[int64](src, n))
	case from == tensor.Float32:
		convertNative(to, dst, View[float32](src, n))
	default:
		convertNative(to, dst, View[float64](src, n))
	}
}

func count(dst []int64, bools []uint8) {
	for i, x := range bools {
		dst[i] = int64(min(x, 1))
	}
}

func isHalf(t tensor.DType) bool { return t.Compute() != t }

func advance(p unsafe.Pointer, t tensor.DType, n int) unsafe.Pointer {
	return unsafe.Add(p, int64(n)*t.Size())
}

func convertNative[S Number](to tensor.DType, dst unsafe.Pointer, src []S) {
	switch n := len(src); to {
	case tensor.Uint8:
		toInteger(View[uint8](dst, n), src, 0, math.MaxUint8)
	case tensor.Int32:
		toInteger(View[int32](dst, n), src, math.MinInt32, math.MaxInt32)
	case tensor.Int64:
		toInteger(View[int64](dst, n), src, math.MinInt64, math.MaxInt64)
	case tensor.Float32:
		cast(View[float32](dst, n), src)
	default:
		cast(View[float64](dst, n), src)
	}
}

func cast[D, S Number](dst []D, src []S) {
	for i, x := range src[:len(dst)] {
		dst[i] = D(x)
	}
}

func toInteger[D Integer, S Number](dst []D, src []S, least, most D) {
	if !TypeOf[S]().IsFloat() {
		cast(dst, src)
		return
	}
	low, high := float64(least), float64(most)
	for i, x := range src[:len(dst)] {
		switch whole := math.RoundToEven(float64(x)); {
		case whole >= high:
			dst[i] = most
		case whole <= low:
			dst[i] = least
		case math.IsNaN(whole):
			dst[i] = 0
		default:
			dst[i] = D(whole)
		}
	}
}

func widen(dst []float32, from tensor.DType, src []uint16) {
	for i, x := range src[:len(dst)] {
		if from == tensor.Float16 {
			dst[i] = float16.Frombits(x).Float32()
		} else {
			dst[i] = math.Float32frombits(uint32(x) << 16)
		}
	}
}

func narrow(to tensor.DType, dst []uint16, src []float32) {
	const quiet = 0x40 // keeps a NaN whose payload is all in the dropped bits from becoming infinity
	for i, x := range src[:len(dst)] {
		switch word := math.Float32bits(x); {
		case to == tensor.Float16:
			dst[i] = float16.Fromfloat32(x).Bits()
		case math.IsNaN(float64(x)):
			dst[i] = uint16(word>>16) | quiet
		default:
			dst[i] = uint16((word + 0x7fff + word>>16&1) >> 16)
		}
	}
}

type relay [512]float32

var relays = sync.Pool{New: func() any { return new(relay) }}

// convertThroughFloat32 serves the pairs with a narrower float on one side and no float32 on the other.
// Sources that float32 cannot hold are rounded to odd, which makes the second rounding the only one.
func convertThroughFloat32(to tensor.DType, dst unsafe.Pointer, from tensor.DType, src unsafe.Pointer, n int) {
	buffer := relays.Get().(*relay)
	defer relays.Put(buffer)
	for done := 0; done < n; done += len(buffer) {
		part, source := buffer[:min(len(buffer), n-done)], advance(src, from, done)
		switch from {
		case tensor.Int32:
			integersToOdd(part, View[int32](source, len(part)))
		case tensor.Int64:
			integersToOdd(part, View[int64](source, len(part)))
		case tensor.Float64:
			floatsToOdd(part, View[float64](source, len(part)))
		default:
			Convert(tensor.Float32, address(part), from, source, len(part))
		}
		Convert(to, advance(dst, to, done), tensor.Float32, address(part), len(part))
	}
}

func integersToOdd[S Integer](dst []float32, src []S) {
	const precision = 24
	for i, element := range src[:len(dst)] {
		// In two's complement, clearing low bits rounds down whatever the sign, and setting the last
		// bit that is kept then picks the odd neighbour.
		x := int64(element)
		dropped := int64(1)<<max(bits.Len64(uint64(x^x>>63))-precision, 0) - 1
		dst[i] = float32((x | (x&dropped + dropped)) &^ dropped)
	}
}

func floatsToOdd(dst []float32, src []float64) {
	for i, x := range src[:len(dst)] {
		// The bits of non-negative floats order as their values do, so the sign of a difference
		// replaces a branch that no predictor could learn.
		near := float32(x)
		gap := int64(math.Float64bits(math.Abs(x)) - math.Float64bits(math.Abs(float64(near))))
		if math.IsNaN(x) {
			gap = 0
		}
		tooFar, inexact := uint32(uint64(gap)>>63), uint32(uint64(gap|-gap)>>63)
		dst[i] = math.Float32frombits((math.Float32bits(near) - tooFar) | inexact)
	}
}
