package cpu

import (
	"sync"
	"unsafe"

	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/tensor"
)

// Block is a rectangle of neighbouring rows that [Rows] hands to a [RowKernel]. Its methods take an
// array's place in the list given to Rows, and give the rectangle as one run of T, row after row.
type Block[T vec.Float] struct {
	// Whole says that the block spans its rows. Finish then comes straight after Reduce, and finds
	// the scratch as Reduce left it.
	Whole bool
	// First says that the block starts its rows.
	First bool

	converter
	compute   tensor.DType
	types     [1 + MaxInputs]tensor.DType
	cached    [1 + MaxInputs]content
	workspace *workspace
}

// Row returns one row of a run.
func (b *Block[T]) Row(run []T, row int) []T { return run[row*int(b.Cols):][:b.Cols] }

// Load returns an array's elements, which must not be changed. They are valid until that array's
// memory is written.
func (b *Block[T]) Load(array int) []T {
	span := b.Spans[array]
	if b.direct(array) {
		return vec.View[T](span.Data, b.count())
	}
	run := b.buffer(array)
	if wanted := (content{span.Data, b.Rows, b.Cols}); b.cached[array] != wanted {
		b.cached[array] = wanted
		b.load(b.compute, run, b.types[array], span)
	}
	return vec.View[T](run, b.count())
}

// Store calls fill to compute an array's elements, and rounds them to the array's type. dst may be
// the run that Load gave for an array in the same memory.
func (b *Block[T]) Store(array int, fill func(dst []T)) {
	span := b.Spans[array]
	if b.direct(array) {
		fill(vec.View[T](span.Data, b.count()))
		return
	}
	run := b.buffer(array)
	b.cached[array] = content{}
	fill(vec.View[T](run, b.count()))
	b.store(b.types[array], span, b.compute, run)
}

// Scratch returns a run for the kernel's own use.
func (b *Block[T]) Scratch() []T { return vec.View[T](b.buffer(scratchBuffer), b.count()) }

// Numbers returns three runs for the kernel's own use, with a number for each row.
func (b *Block[T]) Numbers() (p, q, r []float64) {
	all := &b.workspace.numbers
	return all[0][:b.Rows], all[1][:b.Rows], all[2][:b.Rows]
}

// direct reports whether an array's memory can serve as its run.
func (b *Block[T]) direct(array int) bool {
	return b.types[array] == b.compute && b.contiguous(b.Spans[array], b.compute)
}

func (b *Block[T]) buffer(i int) unsafe.Pointer { return b.workspace.buffer(i) }

// The buffers of a workspace that follow the arrays' own.
const (
	scratchBuffer = 1 + MaxInputs + iota
	rawBuffer
	bufferCount
)

// workspace is one goroutine's buffers. Each is made at its first use, since most calls need few.
type workspace struct {
	buffers [bufferCount][]uint64
	numbers [3][mostRows]float64
	words   int64 // the least length of a buffer
}

var workspaces = sync.Pool{New: func() any { return new(workspace) }}

func (r *workspace) buffer(i int) unsafe.Pointer {
	if int64(len(r.buffers[i])) < r.words {
		r.buffers[i] = make([]uint64, r.words)
	}
	return unsafe.Pointer(&r.buffers[i][0])
}
