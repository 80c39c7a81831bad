package cpu

import (
	"unsafe"

	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/tensor"
)

// Matrix is a rectangle of an array's elements.
type Matrix struct {
	Span
	Type       tensor.DType
	Rows, Cols int64
}

// Part returns the rectangle that starts at an element and has at most the given size.
func (m Matrix) Part(row, col, rows, cols int64) Matrix {
	return Matrix{m.from(row, col), m.Type, min(rows, m.Rows-row), min(cols, m.Cols-col)}
}

// Transposed returns the same elements with rows and columns exchanged.
func (m Matrix) Transposed() Matrix { return Matrix{m.flipped(), m.Type, m.Cols, m.Rows} }

// Set copies another matrix of the same type and size to m, bit for bit.
func (m Matrix) Set(from Matrix) { move(m.Span, from.Span, m.Rows, m.Cols, m.Type.Size()) }

// Gather copies to each row of m that row of a table which its key names.
func (m Matrix) Gather(table Matrix, keys []int64) {
	size := m.Type.Size()
	for row, key := range keys {
		if m.Col == size && table.Col == size {
			copy(bytesAt(m.At(int64(row), 0), m.Cols*size), bytesAt(table.At(key, 0), m.Cols*size))
		} else {
			moveSingly(m.from(int64(row), 0), table.from(key, 0), 1, m.Cols, size)
		}
	}
}

// Pick names a column of a matrix, and how far its source lies from some origin.
type Pick struct{ Col, Offset int64 }

// SetColumns copies to some of m's columns, bit for bit. In the source their elements are step bytes apart.
func (m Matrix) SetColumns(picks []Pick, origin unsafe.Pointer, step int64) {
	switch size := m.Type.Size(); {
	case m.Row == size && step == size && m.Rows >= vec.Square:
		for _, p := range picks {
			copy(bytesAt(m.At(0, p.Col), m.Rows*size), bytesAt(unsafe.Add(origin, p.Offset), m.Rows*size))
		}
	case size == 1:
		pickElements[uint8](m, picks, origin, step)
	case size == 2:
		pickElements[uint16](m, picks, origin, step)
	case size == 4:
		pickElements[uint32](m, picks, origin, step)
	default:
		pickElements[uint64](m, picks, origin, step)
	}
}

func pickElements[T any](m Matrix, picks []Pick, origin unsafe.Pointer, step int64) {
	for row := range m.Rows {
		to, along, from := m.At(row, 0), m.Col, row*step
		for _, p := range picks {
			*(*T)(unsafe.Add(to, p.Col*along)) = *(*T)(unsafe.Add(origin, from+p.Offset))
		}
	}
}

// HasRuns reports whether a matrix's rows are runs of T.
func HasRuns[T vec.Number](m Matrix) bool {
	return m.Type == vec.TypeOf[T]() && (m.Cols == 1 || m.Col == int64(unsafe.Sizeof(T(0))))
}

// Converter moves matrices to and from runs of T, row after row, for an operation that cuts its own tiles. It serves one
// goroutine, and keeps a buffer as large as the largest matrix that it has converted.
type Converter[T vec.Number] struct {
	converter
	words []uint64 // behind raw
}

// Load copies m to the start of room, and returns that run.
func (p *Converter[T]) Load(buffer []T, m Matrix) []T {
	run := buffer[:m.Rows*m.Cols]
	p.load(p.prepare(m), unsafe.Pointer(&run[0]), m.Type, m.Span)
	return run
}

// LoadRow is [Converter.Load] for one row of any length.
func (p *Converter[T]) LoadRow(s *Scope, buffer []T, m Matrix) []T {
	for lo, hi := range Steps(s, m.Cols) {
		p.Load(buffer[lo:], m.Part(0, lo, 1, hi-lo))
	}
	return buffer[:m.Cols]
}

// Read is [Converter.Load], but returns m's own memory if that is already such a run.
func (p *Converter[T]) Read(buffer []T, m Matrix) []T {
	if m.Type == p.prepare(m) && p.contiguous(m.Span, m.Type) {
		return vec.View[T](m.Data, p.count())
	}
	return p.Load(buffer, m)
}

// Store rounds a run to m's elements.
func (p *Converter[T]) Store(m Matrix, run []T) {
	p.store(m.Type, m.Span, p.prepare(m), unsafe.Pointer(&run[:m.Rows*m.Cols][0]))
}

// prepare makes m the tile, and returns T's type.
func (p *Converter[T]) prepare(m Matrix) tensor.DType {
	p.Rows, p.Cols = m.Rows, m.Cols
	compute := vec.TypeOf[T]()
	if words := (p.count()*int(m.Type.Size()) + 7) / 8; m.Type != compute && words > len(p.words) {
		p.words = make([]uint64, words)
		p.raw = unsafe.Pointer(&p.words[0])
	}
	return compute
}
