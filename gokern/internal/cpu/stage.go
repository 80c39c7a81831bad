package cpu

import (
	"sync"
	"unsafe"

	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/tensor"
)

// buffer holds one tile of any type. The padding keeps neighbours from lying a multiple of 4 KiB
// apart, where they would compete for the same cache sets.
type buffer [tileElements + 40]uint64

// stage is where one goroutine turns the spans of a tile into contiguous runs, and back.
type stage struct {
	operands [1 + MaxInputs]buffer
	raw      buffer // a run of an array's own type, on its way to or from a conversion
	Tile
}

var stages = sync.Pool{New: func() any { return new(stage) }}

func acquireStage() *stage { return stages.Get().(*stage) }

func (s *stage) release() {
	s.Tile = Tile{} // the caller may free its memory, and the collector must not find it here
	stages.Put(s)
}

// count returns the number of elements in the tile.
func (s *stage) count() int { return int(s.Rows * s.Cols) }

// contiguous reports whether a span of type t is already a run.
func (s *stage) contiguous(span Span, t tensor.DType) bool {
	return (s.Cols == 1 || span.Col == t.Size()) && (s.Rows == 1 || span.Row == s.Cols*t.Size())
}

// spanOf describes a run of type t as a span.
func (s *stage) spanOf(run unsafe.Pointer, t tensor.DType) Span {
	return Span{run, s.Cols * t.Size(), t.Size()}
}

// gather returns a span of type t as a run: itself if it is one, or else a copy in s.raw.
func (s *stage) gather(span Span, t tensor.DType) unsafe.Pointer {
	if s.contiguous(span, t) {
		return span.Data
	}
	raw := unsafe.Pointer(&s.raw)
	move(s.spanOf(raw, t), span, s.Rows, s.Cols, t.Size())
	return raw
}

// load converts a span of type from into a run of type to.
func (s *stage) load(to tensor.DType, run unsafe.Pointer, from tensor.DType, span Span) {
	if to == from {
		move(s.spanOf(run, to), span, s.Rows, s.Cols, to.Size())
		return
	}
	vec.Convert(to, run, from, s.gather(span, from), s.count())
}

// store converts a run of type from into a span of type to.
func (s *stage) store(to tensor.DType, span Span, from tensor.DType, run unsafe.Pointer) {
	if s.contiguous(span, to) {
		vec.Convert(to, span.Data, from, run, s.count())
		return
	}
	if to != from {
		raw := unsafe.Pointer(&s.raw)
		vec.Convert(to, raw, from, run, s.count())
		run = raw
	}
	move(span, s.spanOf(run, to), s.Rows, s.Cols, to.Size())
}
