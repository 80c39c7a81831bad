package quantized

import (
	"encoding/binary"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// The CPU takes a slab a step of 64 columns at a time, as a panel: column after column, each with its 64 rows. That is
// how vec.Product wants an operand, and it lines a column up with its record.
//
// Seen as 16-bit units, a piece is 32 pairs of rows by 32 units. Transposed, a unit's place gives its column, and it has
// the pair's two codes there, followed at 4 bits by the two of the column 8 further on.

const (
	panelSize = stepColumns * slabRows
	pieceSide = 32

	grainWeights = 1 << 16 // fewer take about as long to decode as a thread to wake
)

// codePanel is a step's codes, as stored.
type codePanel [panelSize]uint8

func (p *codePanel) column(i int64) *[slabRows]uint8 { return (*[slabRows]uint8)(p[i*slabRows:]) }

// slab is the memory of one.
type slab struct {
	*format
	bytes, records []byte
	recordSize     int64
	scope          *cpu.Scope

	matrix      int64 // its number in the batch
	top, height int64 // its rows, without padding
}

// slab returns the slab with the given number, counting through the batch.
func (w *weight) slab(m ops.Memory, number int64) slab {
	matrix, place := number/w.slabs(), number%w.slabs()
	s := slab{format: &w.format, scope: m.Scope, matrix: matrix, top: place * slabRows, height: min(slabRows, w.n-place*slabRows)}
	if w.k > 0 {
		s.bytes = vec.View[byte](m.Matrix(w.packed, matrix).At(place, 0), int(w.slabBytes()))
		s.records, s.recordSize = s.bytes[w.codeBytes():], w.recordBytes()
	}
	return s
}

// eachSlab shares the slabs among the cores. begin is called for each goroutine, and returns what to do with its slabs.
func (w *weight) eachSlab(m ops.Memory, begin func() func(slab)) error {
	return w.eachSlabIn(0, m, begin)
}

// eachSlabIn is eachSlab for a begin that takes so many bytes.
func (w *weight) eachSlabIn(bytes int64, m ops.Memory, begin func() func(slab)) error {
	if columnStride(w.packed) != 1 {
		return errGaps
	}
	slabs := batch(w.packed).Count() * w.slabs()
	_, err := cpu.ParallelIn(bytes, slabs, grainWeights/(slabRows*w.k), begin, func(each func(slab), lo, hi int64) {
		for number := lo; number < hi; number++ {
			each(w.slab(m, number))
		}
	})
	return err
}

// part returns the slab's rows of an array that has a row for each of the weight's.
func (s slab) part(m ops.Memory, v ops.View) cpu.Matrix {
	return m.Matrix(v, s.matrix).Part(s.top, 0, slabRows, columns(v))
}

// columnsOf returns the weight's column for each stored one, or nil if they are the same.
func (w *weight) columnsOf(m ops.Memory) []int64 {
	if !present(w.order) {
		return nil
	}
	order := cpu.Make[int64](m.Scope, w.k)
	for lo, hi := range cpu.Steps(m.Scope, w.k) {
		for i := lo; i < hi; i++ {
			given := *(*int32)(unsafe.Add(m.Address(w.order), i*w.order.Strides[0]))
			order[i] = min(max(int64(given), 0), w.k-1)
		}
	}
	return order
}

// packer moves codes between slabs and panels. It serves one goroutine.
type packer struct {
	codes codePanel
	lines [2 * pieceBytes]byte // the same in the order of the units
}

func transposeUnits(to, from []byte) {
	if vec.Transpose(unsafe.Pointer(&to[0]), 2*pieceSide, unsafe.Pointer(&from[0]), 2*pieceSide, pieceSide, pieceSide, 2) {
		return
	}
	for i := range pieceSide * pieceSide {
		*(*[2]byte)(to[2*i:]) = [2]byte(from[2*(i%pieceSide*pieceSide+i/pieceSide):])
	}
}

// unitColumn returns the first column of the piece that a unit holds. The unit's bits are lane%4, word and half.
func unitColumn(bits, unit int64) int64 { return (unit&6)<<(4-bits/4) + unit/8*2 + unit&1 }

const firstNibbles, thirdNibbles = 0x000f_000f_000f_000f, 0x0f00_0f00_0f00_0f00

// read takes the step that starts at a column, or as much of it as the weight has. It returns where in h.lines each
// column's codes start.
func (h *packer) read(s slab, start int64) []int64 {
	s.scope.Check()
	bytes, low, high := s.bytes[start*slabRows*s.bits/8:], h.lines[:pieceBytes], h.lines[pieceBytes:]
	if transposeUnits(low, bytes[:pieceBytes]); s.bits == 4 {
		vec.SplitNibbles(low, high, low)
	} else if start+pieceSide < s.k {
		transposeUnits(high, bytes[pieceBytes:][:pieceBytes])
	}
	return lineStarts[s.bits/8][:min(stepColumns, s.k-start)]
}

// lineStarts has read's results for 4 bits and for 8.
var lineStarts = func() (starts [2][stepColumns]int64) {
	for i, later := range []int64{8, pieceSide} {
		for unit := range int64(pieceSide) {
			column := unitColumn(4<<i, unit)
			starts[i][column], starts[i][column+later] = unit*slabRows, pieceBytes+unit*slabRows
		}
	}
	return starts
}()

// readPanel is read, but puts the columns in order in h.codes.
func (h *packer) readPanel(s slab, start int64) {
	for column, first := range h.read(s, start) {
		*h.codes.column(int64(column)) = [slabRows]uint8(h.lines[first:])
	}
}

// write is the inverse of readPanel.
func (h *packer) write(s slab, start int64) {
	s.scope.Check()
	for first := int64(0); first < stepColumns; first += 256 / s.bits {
		for unit := range int64(pieceSide) {
			to, column := (*[slabRows]byte)(h.lines[unit*slabRows:]), first+unitColumn(s.bits, unit)
			near := h.codes.column(column)
			if s.bits == 8 {
				*to = *near
				continue
			}
			far := h.codes.column(column + 8)
			for i := 0; i <= slabRows-8; i += 8 {
				a, b := binary.LittleEndian.Uint64(near[i:i+8]), binary.LittleEndian.Uint64(far[i:i+8])
				binary.LittleEndian.PutUint64(to[i:i+8], a&firstNibbles|a&thirdNibbles>>4|b&firstNibbles<<8|b&thirdNibbles<<4)
			}
		}
		transposeUnits(s.bytes[(start+first)*slabRows*s.bits/8:][:pieceBytes], h.lines[:pieceBytes])
	}
}

// record is a group's scales and zero points.
type record struct {
	*format
	scaleBytes, zeroBytes []byte
}

func (s *slab) record(group int64) record {
	s.scope.Check()
	bytes, scales := s.records[group*s.recordSize:][:s.recordSize], slabRows*s.scales.Size()
	return record{s.format, bytes[:scales], bytes[scales:]}
}

// scaleColumn returns the scales of the first rows, as a matrix of one column.
func (r record) scaleColumn(height int64) cpu.Matrix {
	size := r.scales.Size()
	return cpu.Matrix{Span: cpu.Span{Data: unsafe.Pointer(&r.scaleBytes[0]), Row: size, Col: size}, Type: r.scales, Rows: height, Cols: 1}
}

var nibbles = func() (pairs [256][2]int32) {
	for pair := range pairs {
		pairs[pair] = [2]int32{int32(pair & 15), int32(pair >> 4)}
	}
	return pairs
}()

func (r *record) readZeros(to *[slabRows]int32) {
	switch {
	case r.zeros == noZeros:
		for row := range to {
			to[row] = int32(ops.Bit(r.signed) * r.middle())
		}
	case r.zeros == wideZeros:
		for row := range to {
			to[row] = int32(binary.LittleEndian.Uint32(r.zeroBytes[4*row:]))
		}
	case r.bits == 8:
		vec.Convert(tensor.Int32, unsafe.Pointer(to), tensor.Uint8, unsafe.Pointer(&r.zeroBytes[0]), slabRows)
	default:
		for i, pair := range (*[slabRows / 2]byte)(r.zeroBytes) {
			*(*[2]int32)(to[2*i:]) = nibbles[pair]
		}
	}
}

// setZero writes a zero point to a record that has been cleared.
func (r record) setZero(row int64, zero int32) {
	switch r.zeros {
	case packedZeros:
		r.zeroBytes[row*r.bits/8] |= byte(zero) << (row * r.bits % 8)
	case wideZeros:
		binary.LittleEndian.PutUint32(r.zeroBytes[4*row:], uint32(zero))
	}
}
