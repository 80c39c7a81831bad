package vec

import "unsafe"

// Square is the side of the squares in which [Transpose] works.
const Square = 8

// Transpose copies the matrix of rows by cols elements at src to its transpose at dst, bit for bit.
// Elements are size bytes long and adjacent within a row, and a pitch is the bytes from row to row.
// rows and cols are multiples of [Square], and the matrices do not overlap.
//
// It has no portable form: where there is no assembly for the size it does nothing and returns false.
func Transpose(dst unsafe.Pointer, dstPitch int64, src unsafe.Pointer, srcPitch, rows, cols, size int64) bool {
	routine := simd.transpose[size]
	if routine == nil {
		return false
	}
	// Strips run along the shorter side, so that the short rows' cache lines are used up in one visit.
	if cols <= rows {
		for row := int64(0); row < rows; row += Square {
			to, from := unsafe.Add(dst, row*size), unsafe.Add(src, row*srcPitch)
			routine(to, from, cols, dstPitch, srcPitch, Square*dstPitch, Square*size)
		}
		return true
	}
	for col := int64(0); col < cols; col += Square {
		to, from := unsafe.Add(dst, col*dstPitch), unsafe.Add(src, col*size)
		routine(to, from, rows, dstPitch, srcPitch, Square*size, Square*srcPitch)
	}
	return true
}
