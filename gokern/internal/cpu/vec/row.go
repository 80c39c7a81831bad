package vec

import (
	"math"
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

// Moments returns the sums of a[i] - centre and of its square, computed in float64 in an order that
// depends only on the length.
func Moments[T Float](a []T, centre float64) (sum, squares float64) {
	if unsafe.Sizeof(T(0)) == 8 {
		return compensatedMoments(a, centre)
	}
	return plainMoments(a, centre)
}

func plainMoments[T Float](a []T, centre float64) (sum, squares float64) {
	i := 0
	if routine := simd.moments[TypeOf[T]()]; routine != nil && len(a) >= shortRun {
		i, sum, squares = routine(address(a), len(a), centre)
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
