package cpu

import (
	"math"
	"unsafe"

	"gokern/gokern/internal/cpu/vec"
)

// shortLoop is the count below which a loop, or a call of memmove, costs more to start than to run.
const shortLoop = 12

// strideRun is the most strided elements to move before turning to the next row, which may share their
// cache lines.
const strideRun = 128

// move copies a rectangle of elements of the given size, bit for bit.
func move(dst, src Span, rows, cols, size int64) {
	if dst.Row == cols*dst.Col && src.Row == cols*src.Col { // the rows are one
		rows, cols = 1, rows*cols
	}
	if dst.Col == size && cols >= shortLoop {
		switch src.Col {
		case size:
			for row := range rows {
				copy(bytesAt(dst.At(row, 0), cols*size), bytesAt(src.At(row, 0), cols*size))
			}
			return
		case 0:
			for row := range rows {
				vec.Fill(bytesAt(dst.At(row, 0), cols*size), src.At(row, 0), size)
			}
			return
		}
	}
	if min(rows, cols) >= vec.Square {
		if src.Col == size && dst.Row == size {
			transpose(dst, src, rows, cols, size)
			return
		}
		if src.Row == size && dst.Col == size {
			transpose(dst.flipped(), src.flipped(), cols, rows, size)
			return
		}
	}
	moveSingly(dst, src, rows, cols, size)
}

// SetEach is [Matrix.Set] for count pairs of matrices, each of which lies so many bytes after the last.
func (m Matrix) SetEach(from Matrix, count, next, fromNext int64) {
	size := m.Type.Size()
	type side struct{ count, to, from int64 }
	// The loop here takes the shortest side, except one whose neighbours are worth moving together.
	cost := func(s side) int64 {
		if s.count >= vec.Square && (s.to == size || s.from == size) {
			return math.MaxInt64
		}
		return s.count
	}
	outer, rows, cols := side{count, next, fromNext}, side{m.Rows, m.Row, from.Row}, side{m.Cols, m.Col, from.Col}
	if cost(rows) < cost(outer) {
		outer, rows = rows, outer
	}
	if cost(cols) < cost(outer) {
		outer, cols = cols, outer
	}
	for i := range outer.count {
		move(Span{unsafe.Add(m.Data, i*outer.to), rows.to, cols.to}, Span{unsafe.Add(from.Data, i*outer.from), rows.from, cols.from}, rows.count, cols.count, size)
	}
}

func (s Span) flipped() Span { return Span{s.Data, s.Col, s.Row} }

func (s Span) from(row, col int64) Span { return Span{s.At(row, col), s.Row, s.Col} }

// transpose is [move] from packed rows to packed columns.
func transpose(dst, src Span, rows, cols, size int64) {
	high, wide := rows&^(vec.Square-1), cols&^(vec.Square-1)
	if !vec.Transpose(dst.Data, dst.Col, src.Data, src.Row, high, wide, size) {
		moveSingly(dst, src, rows, cols, size)
		return
	}
	if wide < cols {
		moveSingly(dst.from(0, wide), src.from(0, wide), high, cols-wide, size)
	}
	if high < rows {
		moveSingly(dst.from(high, 0), src.from(high, 0), rows-high, cols, size)
	}
}

// moveSingly is [move], an element at a time.
func moveSingly(dst, src Span, rows, cols, size int64) {
	if prefersColumns(dst, src, rows, cols) {
		dst, src, rows, cols = dst.flipped(), src.flipped(), cols, rows
	}
	switch size {
	case 1:
		moveElements[uint8](dst, src, rows, cols)
	case 2:
		moveElements[uint16](dst, src, rows, cols)
	case 4:
		moveElements[uint32](dst, src, rows, cols)
	default:
		moveElements[uint64](dst, src, rows, cols)
	}
}

// prefersColumns reports whether the inner loop should run down a column: because the rows are too
// short, or because it then takes shorter strides.
func prefersColumns(dst, src Span, rows, cols int64) bool {
	if min(rows, cols) < shortLoop {
		return rows > cols
	}
	return max(abs(dst.Row), abs(src.Row)) < max(abs(dst.Col), abs(src.Col))
}

func moveElements[T any](dst, src Span, rows, cols int64) {
	for col := int64(0); col < cols; col += strideRun {
		for row := range rows {
			moveRun[T](dst.At(row, col), dst.Col, src.At(row, col), src.Col, min(strideRun, cols-col))
		}
	}
}

// moveRun keeps offsets and not pointers, because the collector rejects a pointer that has stepped
// off the end of its array.
func moveRun[T any](dst unsafe.Pointer, dstStep int64, src unsafe.Pointer, srcStep, n int64) {
	var to, from int64
	for ; n >= 2; n -= 2 {
		*(*T)(unsafe.Add(dst, to)) = *(*T)(unsafe.Add(src, from))
		*(*T)(unsafe.Add(dst, to+dstStep)) = *(*T)(unsafe.Add(src, from+srcStep))
		to, from = to+2*dstStep, from+2*srcStep
	}
	if n > 0 {
		*(*T)(unsafe.Add(dst, to)) = *(*T)(unsafe.Add(src, from))
	}
}

func bytesAt(p unsafe.Pointer, n int64) []byte { return vec.View[byte](p, int(n)) }
