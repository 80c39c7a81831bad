package vec

import "math"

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
// depends only on the length. The error grows with the length, so a long run of float64 is best
// summed in parts.
func Moments[T Float](a []T, centre float64) (sum, squares float64) {
	if len(a) >= shortRun {
		if routine := simd.moments[TypeOf[T]()]; routine != nil {
			var done int
			done, sum, squares = routine(address(a), len(a), centre)
			a = a[done:]
		}
	}
	// Halving keeps the chains of additions about as short as those of the assembly's many lanes.
	const longestChain = 64
	if half := len(a) / 2; len(a) > longestChain {
		sum, squares = Moments(a[:half], centre)
		moreSum, moreSquares := Moments(a[half:], centre)
		return sum + moreSum, squares + moreSquares
	}
	for _, x := range a {
		d := float64(x) - centre
		sum, squares = sum+d, squares+d*d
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
