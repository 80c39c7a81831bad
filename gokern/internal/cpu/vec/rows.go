package vec

import (
	"math"
	"unsafe"

	"gokern/gokern/internal/tensor"
)

// These take a run as rows of one length, with a number for each. Short rows share one call of assembly, which then
// costs little more than a long row of as many elements. A row's result does not depend on the others.

// ShortRow is the longest that counts as short.
const ShortRow = 64

// perRow is a number for each row, step bytes apart.
type perRow struct {
	first *float64
	step  int
}

// identity is the shift, factor and offset that change nothing.
var identity = [...]float64{0, 1, math.Copysign(0, -1)}

func eachOr(numbers []float64, rows int, absent *float64) perRow {
	if numbers == nil {
		return perRow{absent, 0}
	}
	return perRow{&numbers[:rows][0], 8}
}

func (p perRow) at(row int) float64 {
	return *(*float64)(unsafe.Add(unsafe.Pointer(p.first), row*p.step))
}

// MaxOfRows sets each of most to the [Max] of a row.
func MaxOfRows[T Float](most []float64, a []T, cols int) {
	a = a[:len(most)*cols]
	if routine := simd.maxOfRows[TypeOf[T]()]; routine != nil && cols <= ShortRow && len(a) > 0 {
		routine(address(a), len(most), cols, &most[0])
		return
	}
	for row := range most {
		most[row] = float64(Max(a[row*cols:][:cols]))
	}
}

// MomentsOfRows gives the [Moments] of each row, about zero if centres is nil. A short row's sums may not be
// compensated. A long one's are, or a norm of float64 with one outlier would be several times less accurate than torch's.
func MomentsOfRows[T Float](sums, squares []float64, a []T, cols int, centres []float64) {
	a, squares = a[:len(sums)*cols], squares[:len(sums)]
	if cols == 1 && centres == nil {
		Convert(tensor.Float64, address(sums), TypeOf[T](), address(a), len(a))
		Mul(squares, sums, sums)
		return
	}
	centre := eachOr(centres, len(sums), &identity[0])
	if routine := simd.momentsOfRows[TypeOf[T]()]; routine != nil && cols <= ShortRow && len(a) > 0 {
		routine(address(a), len(sums), cols, &sums[0], &squares[0], centre)
		return
	}
	for row := range sums {
		sums[row], squares[row] = Moments(a[row*cols:][:cols], centre.at(row))
	}
}

// AffineRows is [Affine] for each row. A step whose numbers are nil is left out.
func AffineRows[T Float](dst, a []T, cols int, shifts, factors, offsets []float64) {
	a, rows := a[:len(dst)], len(dst)/cols
	shift, factor, offset := eachOr(shifts, rows, &identity[0]), eachOr(factors, rows, &identity[1]), eachOr(offsets, rows, &identity[2])
	if routine := simd.affineRows[TypeOf[T]()]; routine != nil && cols <= ShortRow && rows > 0 {
		routine(address(a), rows, cols, address(dst), shift, factor, offset)
		return
	}
	for row := range rows {
		Affine(dst[row*cols:][:cols], a[row*cols:], shift.at(row), factor.at(row), offset.at(row))
	}
}

// InverseRoots sets each element to 1 / sqrt(element/divisor + offset), rounding every step.
func InverseRoots(a []float64, divisor, offset float64) {
	i := 0
	if simd.inverseRoots != nil {
		i = simd.inverseRoots(address(a), len(a), divisor, offset)
	}
	for ; i < len(a); i++ {
		a[i] = 1 / math.Sqrt(a[i]/divisor+offset)
	}
}
