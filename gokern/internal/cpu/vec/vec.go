// Package vec holds the CPU back end's primitives: arithmetic, conversion, reductions, products,
// exponentials and the passes of Fourier transforms on contiguous runs.
//
// The Go compiler does not vectorise, so a primitive hands the bulk of a run to assembly where the
// processor has some, and finishes in portable Go. Both give the same bits, except for the sign and
// payload of a NaN that arithmetic produces, and where a primitive states only its accuracy. On one
// processor, no result depends on a run's address. The purego build tag leaves the assembly out.
//
// A destination may be the very same memory as a source, but must not overlap one in any other way.
// Sources must be at least as long as the destination.
package vec

import (
	"unsafe"

	"gokern/gokern/internal/tensor"
)

// Integer is an integer element type.
type Integer interface{ uint8 | int32 | int64 }

// Float is a floating-point type in which arithmetic is done.
type Float interface{ float32 | float64 }

// Number is a type in which arithmetic is done.
type Number interface{ Integer | Float }

// TypeOf returns the element type that T stands for.
func TypeOf[T Number]() tensor.DType {
	switch any(T(0)).(type) {
	case uint8:
		return tensor.Uint8
	case int32:
		return tensor.Int32
	case int64:
		return tensor.Int64
	case float32:
		return tensor.Float32
	}
	return tensor.Float64
}

// View returns the n elements at p as a slice.
func View[T any](p unsafe.Pointer, n int) []T { return unsafe.Slice((*T)(p), n) }

func address[T any](s []T) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(s)) }

const typeCount = tensor.Float64 + 1

// An assembly routine handles as many of the first n elements as fill whole vectors, and returns
// that number.
type (
	unaryRoutine   func(dst, a unsafe.Pointer, n int) int
	binaryRoutine  func(dst, a, b unsafe.Pointer, n int) int
	ternaryRoutine func(dst, a, b, c unsafe.Pointer, n int) int
	affineRoutine  func(dst, a unsafe.Pointer, n int, shift, factor, offset float64) int
	reduceRoutine  func(a unsafe.Pointer, n int) (done int, found float64)
	momentsRoutine func(a unsafe.Pointer, n int, centre float64) (done int, sum, squares float64)
	squaresRoutine func(dst, src unsafe.Pointer, n, dstPitch, srcPitch, dstStep, srcStep int64) int64
	dotRoutine     func(a, b unsafe.Pointer, n int) (done int, sum float64)
	scaledRoutine  func(dst, a, b, c, d unsafe.Pointer, n int, p, q, r, s float64) int
	productRoutine func(c unsafe.Pointer, cPitch int, a, b unsafe.Pointer, bPitch, depth int) (columns int)
	tapsRoutine    func(dst, src, starts, factors unsafe.Pointer, taps, bytes int)
	passRoutine    func(dst, src, twiddles unsafe.Pointer, groups, bytes int, roots unsafe.Pointer, radix int)
	signalsRoutine func(block, signals unsafe.Pointer, line int64, loops *[2]loop, re, im float64)
)

// These handle all that they are given.
type (
	maxOfRowsRoutine     func(a unsafe.Pointer, rows, cols int, most *float64)
	momentsOfRowsRoutine func(a unsafe.Pointer, rows, cols int, sums, squares *float64, centre perRow)
	affineRowsRoutine    func(a unsafe.Pointer, rows, cols int, dst unsafe.Pointer, shift, factor, offset perRow)
	dequantizeRoutine    func(dst, codes, zeros, scales, starts unsafe.Pointer, lines int)
	weightedSumRoutine   func(dst, base, runs, weights unsafe.Pointer, count, pitch, bytes int, shift int64)
	dotsRoutine          func(dst, a, b unsafe.Pointer, pitch, rows, bytes int, mask *int32)
)

// routines is the assembly for one instruction set, by element type. Any entry may be nil.
type routines struct {
	add, mul             [typeCount]binaryRoutine
	maximum              [typeCount]binaryRoutine
	minimum              [typeCount]binaryRoutine
	fma, mulAdd          [typeCount]ternaryRoutine
	convert              [typeCount][typeCount]unaryRoutine // by source type, then destination type
	fill                 func(dst unsafe.Pointer, bytes int, pattern uint64)
	mix                  func(dst, pixels unsafe.Pointer, n, step int, m *Mix) int
	affine               [typeCount]affineRoutine
	max                  [typeCount]reduceRoutine
	sum, greatest, least [typeCount]reduceRoutine
	moments              momentsRoutine // for float32
	compensated          func(a unsafe.Pointer, n int, centre float64) (done int, lanes [4][4]float64)
	transpose            [9]squaresRoutine // by the element's size
	dot                  [typeCount]dotRoutine
	dots                 [typeCount]dotsRoutine
	addScaled            [typeCount]scaledRoutine
	addTaps              [typeCount]tapsRoutine
	weightedSum          [typeCount]weightedSumRoutine
	product              [typeCount]productRoutine
	small                [typeCount]func(smallStrip)

	maxOfRows     [typeCount]maxOfRowsRoutine
	momentsOfRows [typeCount]momentsOfRowsRoutine
	affineRows    [typeCount]affineRowsRoutine
	inverseRoots  func(a unsafe.Pointer, n int, divisor, offset float64) int
	dequantize    [typeCount]dequantizeRoutine
	splitNibbles  binaryRoutine

	butterflies     [6]passRoutine // by radix; the first takes any odd one
	mulComplex      func(dst, a, b unsafe.Pointer, n int, sign float64) int
	mixMirrored     func(upper, lower, factors unsafe.Pointer, rows, bytes int, scale float64) int
	gather, scatter [typeCount]signalsRoutine // by the type of the signals' parts

	// These approximate, and so handle all n elements: otherwise a result would depend on its place
	// in the run.
	exp, gelu, geluTanh             [typeCount]unaryRoutine
	log                             unaryRoutine
	biasGelu, biasGeluTanh, siluMul [typeCount]binaryRoutine
}

// simd is filled at start-up if the processor qualifies.
var simd routines
