package quantized

import (
	"encoding/binary"
	"math"

	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
)

// FP8Slabs is a packed FP8 weight of two axes, for products that take its codes as they are.
type FP8Slabs struct {
	N, K, Group int64
	Bytes       ops.View // (slabs, bytes)
	CodeBytes   int64    // of a slab, before its scales

	weight weight
}

// ReadFP8 checks the three arguments that stand for a weight, and reports whether it is such a one, without an order.
func ReadFP8(q, order, format ops.Arg) (s FP8Slabs, ok bool, err error) {
	w, err := readWeight([]ops.Arg{q, order, format})
	if err != nil || !w.isFP8() || w.packed.Rank() != 2 || present(w.order) {
		return s, false, err
	}
	return FP8Slabs{w.n, w.k, w.group, w.packed, w.codeBytes(), w}, true, nil
}

// CheckAligned refuses bytes that a GPU cannot load 16 at a time.
func (s FP8Slabs) CheckAligned() error { return s.weight.checkAligned() }

func (s FP8Slabs) slab(m ops.Memory, number int64) []byte {
	return vec.View[byte](m.Address(s.Bytes.Moved(number*s.Bytes.Strides[0])), int(columns(s.Bytes)))
}

// Codes sets to, row after row, to a slab's 64 rows by so many columns from first on. Both are whole steps of 64.
func (s FP8Slabs) Codes(m ops.Memory, to []byte, slab, first, width int64) {
	from := s.slab(m, slab)[first*slabRows:][:width*slabRows]
	for word := range int64(len(from) / 4) {
		row, column := word/16%32*2, word/512*32+word%4*8+word/4%4*2
		at, codes := row*width+column, from[4*word:][:4]
		to[at], to[at+width], to[at+1], to[at+width+1] = codes[0], codes[1], codes[2], codes[3]
	}
}

// Scales sets to to those of a slab's first rows, at a column.
func (s FP8Slabs) Scales(m ops.Memory, to []float32, slab, column int64) {
	record := s.slab(m, slab)[s.CodeBytes+column/s.Group*s.weight.recordBytes():]
	for i := range to {
		to[i] = math.Float32frombits(binary.LittleEndian.Uint32(record[4*i:]))
	}
}
