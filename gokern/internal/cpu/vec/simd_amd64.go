//go:build !purego

package vec

import (
	"unsafe"

	"golang.org/x/sys/cpu"

	"gokern/gokern/internal/tensor"
)

func init() {
	if cpu.X86.HasAVX2 && cpu.X86.HasFMA && hasF16C() {
		simd = avx2
		if cpu.X86.HasAVX512F { // only the product is limited by arithmetic. Its bits stay the same.
			simd.product = [typeCount]productRoutine{tensor.Float32: wideProductF32, tensor.Float64: wideProductF64}
		}
	}
}

var avx2 = routines{
	add: [typeCount]binaryRoutine{
		tensor.Uint8: addU8, tensor.Int32: addI32, tensor.Int64: addI64,
		tensor.Float32: addF32, tensor.Float64: addF64,
	},
	mul:     [typeCount]binaryRoutine{tensor.Int32: mulI32, tensor.Float32: mulF32, tensor.Float64: mulF64},
	maximum: [typeCount]binaryRoutine{tensor.Float32: maximumF32, tensor.Float64: maximumF64},
	minimum: [typeCount]binaryRoutine{tensor.Float32: minimumF32, tensor.Float64: minimumF64},
	fma:     [typeCount]ternaryRoutine{tensor.Float32: fmaF32, tensor.Float64: fmaF64},
	mulAdd:  [typeCount]ternaryRoutine{tensor.Float64: mulAddF64},
	convert: [typeCount][typeCount]unaryRoutine{
		tensor.Uint8:    {tensor.Int32: u8ToI32, tensor.Float32: u8ToF32, tensor.Float64: u8ToF64},
		tensor.Int32:    {tensor.Float32: i32ToF32, tensor.Float64: i32ToF64},
		tensor.Float16:  {tensor.Float32: f16ToF32},
		tensor.BFloat16: {tensor.Float32: bf16ToF32},
		tensor.Float32: {
			tensor.Uint8: f32ToU8, tensor.Int32: f32ToI32, tensor.Float16: f32ToF16,
			tensor.BFloat16: f32ToBF16, tensor.Float64: f32ToF64,
		},
		tensor.Float64: {tensor.Uint8: f64ToU8, tensor.Float32: f64ToF32},
	},
	fill:        fill,
	mix:         mixPixels,
	affine:      [typeCount]affineRoutine{tensor.Float32: affineF32, tensor.Float64: affineF64},
	max:         [typeCount]reduceRoutine{tensor.Float32: maxF32, tensor.Float64: maxF64},
	sum:         [typeCount]reduceRoutine{tensor.Float32: sumF32, tensor.Float64: sumF64},
	greatest:    [typeCount]reduceRoutine{tensor.Float32: greatestF32, tensor.Float64: greatestF64},
	least:       [typeCount]reduceRoutine{tensor.Float32: leastF32, tensor.Float64: leastF64},
	moments:     momentsF32,
	compensated: compensatedMomentsF64,
	transpose:   [9]squaresRoutine{2: transpose16, 4: transpose32, 8: transpose64},
	dot:         [typeCount]dotRoutine{tensor.Float32: dotF32, tensor.Float64: dotF64},
	dots:        [typeCount]dotsRoutine{tensor.Float32: dotsF32, tensor.Float64: dotsF64},
	addScaled:   [typeCount]scaledRoutine{tensor.Float32: addScaledF32, tensor.Float64: addScaledF64},
	addTaps:     [typeCount]tapsRoutine{tensor.Float32: addTapsF32, tensor.Float64: addTapsF64},
	weightedSum: [typeCount]weightedSumRoutine{tensor.Float32: weightedSumF32, tensor.Float64: weightedSumF64},
	product:     [typeCount]productRoutine{tensor.Float32: productF32, tensor.Float64: productF64},
	small:       [typeCount]func(smallStrip){tensor.Float32: smallF32, tensor.Float64: smallF64},

	maxOfRows:     [typeCount]maxOfRowsRoutine{tensor.Float32: maxOfRowsF32, tensor.Float64: maxOfRowsF64},
	momentsOfRows: [typeCount]momentsOfRowsRoutine{tensor.Float32: momentsOfRowsF32, tensor.Float64: momentsOfRowsF64},
	affineRows:    [typeCount]affineRowsRoutine{tensor.Float32: affineRowsF32, tensor.Float64: affineRowsF64},
	inverseRoots:  inverseRoots,
	dequantize:    [typeCount]dequantizeRoutine{tensor.Float32: dequantizeF32, tensor.Float64: dequantizeF64},
	splitNibbles:  splitNibbles,

	butterflies: [6]passRoutine{0: radixOdd, 2: radix2, 3: radix3, 4: radix4, 5: radix5},
	mulComplex:  mulComplex,
	mixMirrored: mixMirrored,
	gather:      [typeCount]signalsRoutine{tensor.Float32: gatherF32, tensor.Float64: gatherF64},
	scatter:     [typeCount]signalsRoutine{tensor.Float32: scatterF32, tensor.Float64: scatterF64},

	exp:          [typeCount]unaryRoutine{tensor.Float32: expF32, tensor.Float64: expF64},
	log:          logF64,
	gelu:         [typeCount]unaryRoutine{tensor.Float32: geluF32, tensor.Float64: geluF64},
	geluTanh:     [typeCount]unaryRoutine{tensor.Float32: geluTanhF32, tensor.Float64: geluTanhF64},
	biasGelu:     [typeCount]binaryRoutine{tensor.Float32: biasGeluF32, tensor.Float64: biasGeluF64},
	biasGeluTanh: [typeCount]binaryRoutine{tensor.Float32: biasGeluTanhF32, tensor.Float64: biasGeluTanhF64},
	siluMul:      [typeCount]binaryRoutine{tensor.Float32: siluMulF32, tensor.Float64: siluMulF64},
}

// hasF16C asks the processor itself, because golang.org/x/sys/cpu does not report this feature.
func hasF16C() bool

func addU8(dst, a, b unsafe.Pointer, n int) int
func addI32(dst, a, b unsafe.Pointer, n int) int
func addI64(dst, a, b unsafe.Pointer, n int) int
func addF32(dst, a, b unsafe.Pointer, n int) int
func addF64(dst, a, b unsafe.Pointer, n int) int
func mulI32(dst, a, b unsafe.Pointer, n int) int
func mulF32(dst, a, b unsafe.Pointer, n int) int
func mulF64(dst, a, b unsafe.Pointer, n int) int
func maximumF32(dst, a, b unsafe.Pointer, n int) int
func maximumF64(dst, a, b unsafe.Pointer, n int) int
func minimumF32(dst, a, b unsafe.Pointer, n int) int
func minimumF64(dst, a, b unsafe.Pointer, n int) int

func fmaF32(dst, a, b, c unsafe.Pointer, n int) int
func fmaF64(dst, a, b, c unsafe.Pointer, n int) int
func mulAddF64(dst, a, b, c unsafe.Pointer, n int) int

func u8ToI32(dst, a unsafe.Pointer, n int) int
func u8ToF32(dst, a unsafe.Pointer, n int) int
func u8ToF64(dst, a unsafe.Pointer, n int) int
func i32ToF32(dst, a unsafe.Pointer, n int) int
func i32ToF64(dst, a unsafe.Pointer, n int) int
func f16ToF32(dst, a unsafe.Pointer, n int) int
func bf16ToF32(dst, a unsafe.Pointer, n int) int
func f32ToU8(dst, a unsafe.Pointer, n int) int
func f32ToI32(dst, a unsafe.Pointer, n int) int
func f32ToF16(dst, a unsafe.Pointer, n int) int
func f32ToBF16(dst, a unsafe.Pointer, n int) int
func f32ToF64(dst, a unsafe.Pointer, n int) int
func f64ToU8(dst, a unsafe.Pointer, n int) int
func f64ToF32(dst, a unsafe.Pointer, n int) int

func fill(dst unsafe.Pointer, bytes int, pattern uint64)

func mixPixels(dst, pixels unsafe.Pointer, n, step int, m *Mix) int

func affineF32(dst, a unsafe.Pointer, n int, shift, factor, offset float64) int
func affineF64(dst, a unsafe.Pointer, n int, shift, factor, offset float64) int
func maxF32(a unsafe.Pointer, n int) (done int, most float64)
func maxF64(a unsafe.Pointer, n int) (done int, most float64)
func sumF32(a unsafe.Pointer, n int) (done int, found float64)
func sumF64(a unsafe.Pointer, n int) (done int, found float64)
func greatestF32(a unsafe.Pointer, n int) (done int, found float64)
func greatestF64(a unsafe.Pointer, n int) (done int, found float64)
func leastF32(a unsafe.Pointer, n int) (done int, found float64)
func leastF64(a unsafe.Pointer, n int) (done int, found float64)
func momentsF32(a unsafe.Pointer, n int, centre float64) (done int, sum, squares float64)

// compensatedF64 sets each lane's sum, its squares, and what the two have lost.
//
//go:noescape
func compensatedF64(a unsafe.Pointer, n int, centre float64, lanes *[4][4]float64) int

func compensatedMomentsF64(a unsafe.Pointer, n int, centre float64) (done int, lanes [4][4]float64) {
	done = compensatedF64(a, n, centre, &lanes)
	return done, lanes
}

func maxOfRowsF32(a unsafe.Pointer, rows, cols int, most *float64)
func maxOfRowsF64(a unsafe.Pointer, rows, cols int, most *float64)
func momentsOfRowsF32(a unsafe.Pointer, rows, cols int, sums, squares *float64, centre perRow)
func momentsOfRowsF64(a unsafe.Pointer, rows, cols int, sums, squares *float64, centre perRow)
func affineRowsF32(a unsafe.Pointer, rows, cols int, dst unsafe.Pointer, shift, factor, offset perRow)
func affineRowsF64(a unsafe.Pointer, rows, cols int, dst unsafe.Pointer, shift, factor, offset perRow)
func inverseRoots(a unsafe.Pointer, n int, divisor, offset float64) int

func dequantizeF32(dst, codes, zeros, scales, starts unsafe.Pointer, lines int)
func dequantizeF64(dst, codes, zeros, scales, starts unsafe.Pointer, lines int)
func splitNibbles(even, odd, src unsafe.Pointer, n int) int

func transpose16(dst, src unsafe.Pointer, n, dstPitch, srcPitch, dstStep, srcStep int64) int64
func transpose32(dst, src unsafe.Pointer, n, dstPitch, srcPitch, dstStep, srcStep int64) int64
func transpose64(dst, src unsafe.Pointer, n, dstPitch, srcPitch, dstStep, srcStep int64) int64

func dotF32(a, b unsafe.Pointer, n int) (done int, sum float64)
func dotF64(a, b unsafe.Pointer, n int) (done int, sum float64)
func dotsF32(dst, a, b unsafe.Pointer, pitch, rows, bytes int, mask *int32)
func dotsF64(dst, a, b unsafe.Pointer, pitch, rows, bytes int, mask *int32)
func addScaledF32(dst, a, b, c, d unsafe.Pointer, n int, p, q, r, s float64) int
func addScaledF64(dst, a, b, c, d unsafe.Pointer, n int, p, q, r, s float64) int
func addTapsF32(dst, src, starts, factors unsafe.Pointer, taps, bytes int)
func addTapsF64(dst, src, starts, factors unsafe.Pointer, taps, bytes int)
func weightedSumF32(dst, base, runs, weights unsafe.Pointer, count, pitch, bytes int, shift int64)
func weightedSumF64(dst, base, runs, weights unsafe.Pointer, count, pitch, bytes int, shift int64)
func productF32(c unsafe.Pointer, cPitch int, a, b unsafe.Pointer, bPitch, depth int) (columns int)
func productF64(c unsafe.Pointer, cPitch int, a, b unsafe.Pointer, bPitch, depth int) (columns int)
func smallF32(strip smallStrip)
func smallF64(strip smallStrip)
func wideProductF32(c unsafe.Pointer, cPitch int, a, b unsafe.Pointer, bPitch, depth int) (columns int)
func wideProductF64(c unsafe.Pointer, cPitch int, a, b unsafe.Pointer, bPitch, depth int) (columns int)

func expF32(dst, a unsafe.Pointer, n int) int
func expF64(dst, a unsafe.Pointer, n int) int
func logF64(dst, a unsafe.Pointer, n int) int
func geluF32(dst, a unsafe.Pointer, n int) int
func geluF64(dst, a unsafe.Pointer, n int) int
func geluTanhF32(dst, a unsafe.Pointer, n int) int
func geluTanhF64(dst, a unsafe.Pointer, n int) int
func biasGeluF32(dst, a, b unsafe.Pointer, n int) int
func biasGeluF64(dst, a, b unsafe.Pointer, n int) int
func biasGeluTanhF32(dst, a, b unsafe.Pointer, n int) int
func biasGeluTanhF64(dst, a, b unsafe.Pointer, n int) int
func siluMulF32(dst, a, b unsafe.Pointer, n int) int
func siluMulF64(dst, a, b unsafe.Pointer, n int) int

func radix2(dst, src, twiddles unsafe.Pointer, groups, bytes int, roots unsafe.Pointer, radix int)
func radix3(dst, src, twiddles unsafe.Pointer, groups, bytes int, roots unsafe.Pointer, radix int)
func radix4(dst, src, twiddles unsafe.Pointer, groups, bytes int, roots unsafe.Pointer, radix int)
func radix5(dst, src, twiddles unsafe.Pointer, groups, bytes int, roots unsafe.Pointer, radix int)
func radixOdd(dst, src, twiddles unsafe.Pointer, groups, bytes int, roots unsafe.Pointer, radix int)
func mulComplex(dst, a, b unsafe.Pointer, n int, sign float64) int
func mixMirrored(upper, lower, factors unsafe.Pointer, rows, bytes int, scale float64) int
func gatherF32(block, signals unsafe.Pointer, line int64, loops *[2]loop, re, im float64)
func gatherF64(block, signals unsafe.Pointer, line int64, loops *[2]loop, re, im float64)
func scatterF32(block, signals unsafe.Pointer, line int64, loops *[2]loop, re, im float64)
func scatterF64(block, signals unsafe.Pointer, line int64, loops *[2]loop, re, im float64)
