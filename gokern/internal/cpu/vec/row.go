package vec

import (
	"math"
	"slices"
	"unsafe"
)

// shortRun is the length below which calling assembly costs more than it saves.
const shortRun = 8

// Max returns the greatest element that is not NaN, or -Inf if there is none. The sign of a zero is
// not defined.
func Max[T Float](a []T) T {
	i, most := 0, math.Inf(-1)
	if len(a) >= shortRun {
		if routine := simd.max[TypeOf[T]()]; routine != nil {
			i, most = routine(address(a), len(a))
		}
	}
	for _, x := range a[i:] {
		if float64(x) > most {
			most = float64(x)
		}
	}
	return T(most)
}

// Sum returns the sum of the elements, added pairwise from chains of a few, in an order that depends only on the length.
// Integers wrap.
func Sum[T Number](a []T) (sum T) {
	i, routine, leaf := 0, simd.sum[TypeOf[T]()], 16
	if routine != nil {
		leaf *= TileBytes / int(unsafe.Sizeof(sum)) // a chain for each of the assembly's lanes
	}
	if len(a) > leaf && TypeOf[T]().IsFloat() {
		half := (len(a) + leaf) / (2 * leaf) * leaf
		return Sum(a[:half]) + Sum(a[half:])
	}
	if routine != nil && len(a) >= shortRun {
		done, bulk := routine(address(a), len(a))
		i, sum = done, T(bulk)
	}
	for _, x := range a[i:] {
		sum += x
	}
	return sum
}

// Halve combines the n lines of a run, each of the given width. It joins the later half to the earlier until one
// line is left, so a term of a sum meets only log n roundings.
func Halve[T Number](op func(dst, a, b []T), buffer, run []T, n, width int) []T {
	for n > 1 {
		half, rest := n/2*width, (n-n/2)*width
		op(buffer[:half], run, run[rest:])
		copy(buffer[half:rest], run[half:])
		run, n = buffer, n-n/2
	}
	return run[:width]
}

// Greatest returns the greatest element of a run that is not empty, or NaN if there is one. The sign of a zero is not defined.
func Greatest[T Number](a []T) T {
	if routine := simd.greatest[TypeOf[T]()]; routine != nil && len(a) >= shortRun {
		_, found := routine(address(a), len(a))
		return T(found)
	}
	return slices.Max(a)
}

// Least is [Greatest] for the least.
func Least[T Number](a []T) T {
	if routine := simd.least[TypeOf[T]()]; routine != nil && len(a) >= shortRun {
		_, found := routine(address(a), len(a))
		return T(found)
	}
	return slices.Min(a)
}

// Moments returns the sums of a[i] - centre and of its square, computed in float64 in an order that
// depends only on the length.
func Moments[T Float](a []T, centre float64) (sum, squares float64) {
	if unsafe.Sizeof(T(0)) == 8 {
		return compensatedMoments(a, centre)
	}
	i := 0
	if len(a) >= shortRun && simd.moments != nil {
		i, sum, squares = simd.moments(address(a), len(a), centre)
	}
	for _, x := range a[i:] {
		d := float64(x) - centre
		sum, squares = sum+d, squares+d*d
	}
	return sum, squares
}

// compensatedMoments serves float64, which has no wider type to absorb the roundings of a sum.
func compensatedMoments[T Float](a []T, centre float64) (sum, squares float64) {
	var sumLost, squaresLost float64
	if len(a) >= 2*shortRun && simd.compensated != nil {
		done, lanes := simd.compensated(address(a), len(a), centre)
		for i := range lanes {
			nextSum, first := twoSum(sum, lanes[0][i])
			nextSquares, second := twoSum(squares, lanes[1][i])
			sum, squares, sumLost, squaresLost = nextSum, nextSquares, sumLost+first+lanes[2][i], squaresLost+second+lanes[3][i]
		}
		a = a[done:]
	}
	for _, x := range a {
		d := float64(x) - centre
		nextSum, first := twoSum(sum, d)
		nextSquares, second := twoSum(squares, float64(d*d))
		sum, squares, sumLost, squaresLost = nextSum, nextSquares, sumLost+first, squaresLost+second
	}
	if !math.IsNaN(sumLost) {
		sum += sumLost
	}
	if !math.IsNaN(squaresLost) {
		squares += squaresLost
	}
	return sum, squares
}

// Affine sets dst[i] = (a[i] - shift)*factor + offset, with each step in float64.
func Affine[T Float](dst, a []T, shift, factor, offset float64) {
	i, a := 0, a[:len(dst)]
	if len(a) >= shortRun {
		if routine := simd.affine[TypeOf[T]()]; routine != nil {
			i = routine(address(dst), address(a), len(a), shift, factor, offset)
		}
	}
	for ; i < len(dst); i++ {
		dst[i] = T(float64((float64(a[i])-shift)*factor) + offset) // the conversion forbids fusing
	}
}
