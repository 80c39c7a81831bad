package cpu

import (
	"slices"
	"unsafe"

	"gokern/gokern/internal/tensor"
)

// Line is elements of one type, complex ones too, that lie a fixed number of bytes apart.
type Line struct {
	Data   unsafe.Pointer
	Type   tensor.DType
	Stride int64
}

// From returns the line without its first elements.
func (l Line) From(first int) Line {
	return Line{unsafe.Add(l.Data, int64(first)*l.Stride), l.Type, l.Stride}
}

// LineConverter loads lines into runs of float64, in which a complex element takes two places. It serves one goroutine.
type LineConverter struct {
	converter
	buffer []uint64
}

// Load fills dst, which is not empty, from the start of a line.
func (c *LineConverter) Load(dst []float64, from Line) {
	span := c.cover(from, len(dst))
	c.load(tensor.Float64, unsafe.Pointer(&dst[0]), from.Type.Part(), span)
}

// cover makes the tile that many numbers of a line.
func (c *LineConverter) cover(l Line, numbers int) Span {
	c.buffer = slices.Grow(c.buffer[:0], numbers)
	c.raw = unsafe.Pointer(unsafe.SliceData(c.buffer))
	c.Cols = l.Type.Size() / l.Type.Part().Size()
	c.Rows = int64(numbers) / c.Cols
	return Span{l.Data, l.Stride, l.Type.Part().Size()}
}
