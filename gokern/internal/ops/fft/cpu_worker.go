package fft

import (
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// A worker interleaves signals, so that a vector instruction works on several. Its block should fit the first-level cache, or
// else the second. A signal that is longer than that allows is taken alone, and split into blocks by the four-step algorithm.
const (
	blockPoints        = 1 << 9
	longestInterleaved = 1 << 12
	widestBlock        = 32
)

// shape is what a worker's buffers and tables depend on.
type shape struct {
	n      int
	isReal bool
	lines  int // that it holds at once
}

// complexPoints returns the length of the complex transform that does the work.
func (s shape) complexPoints() int {
	if s.halved() {
		return s.n / 2
	}
	return s.n
}

func (s shape) halved() bool { return s.isReal && s.n%2 == 0 }

// interleaved reports whether the lines are one block, or else each is its own. That alone decides a result's bits.
func (s shape) interleaved() bool {
	if n := s.complexPoints(); !isSmooth(n) {
		return chirpLength(n) <= 2*longestInterleaved
	}
	return s.complexPoints() <= longestInterleaved
}

// newShape returns the shape for so many lines. If they are each other's neighbours in memory, it takes whole cache lines.
func newShape(n int, isReal bool, lines int64, sideBySide bool) shape {
	s, most := shape{n: n, isReal: isReal}, 1
	if sideBySide && n <= 1<<17 {
		most = 8 << ops.Bit(isReal)
	}
	if s.lines = int(min(int64(most), lines)); s.interleaved() {
		most = max(most, min(blockPoints/s.complexPoints(), widestBlock), 2)
		s.lines = int(max(min(ops.PowerOfTwo(int64(most)+1)/2, ops.PowerOfTwo(lines)), 2))
	}
	return s
}

// bytes returns about the most that a worker takes, with its tables.
func (s shape) bytes() int64 {
	each, more := int64(280), int64(16)
	if isSmooth(s.n) {
		each = 80
	}
	if s.interleaved() {
		more = each / 2
	}
	return int64(s.n) * (each + more*int64(s.lines-1))
}

// worker transforms lines of one length, on one goroutine at a time.
type worker struct {
	shape
	cpu.LineConverter
	width, rows int // of a block, which has a spare row
	blocks      []complex128
	transform   dft
	untangling  untangling
	staged      []float64 // part of a line, on its way from another type
	part        vec.Signals
}

func newWorker(s *cpu.Scope, shape shape) *worker {
	w := &worker{shape: shape, width: 1, rows: shape.complexPoints() + 1}
	if w.interleaved() {
		w.width = w.lines
	}
	w.blocks, w.transform = points(s, w.rows, w.lines), newDFT(s, w.rows-1, w.width)
	if w.halved() {
		w.untangling = newUntangling(s, w.n)
	}
	return w
}

// lines are some signals of an array.
type lines struct {
	cpu.Line
	apart         int64 // bytes
	count, length int
}

// signals returns the lines as complex ones, from a point on. If they are real, a point may be a pair of samples.
func (l lines) signals(line, point int, paired bool) vec.Signals {
	s := vec.Signals{Point: l.Stride, Line: l.apart}
	if l.Type.IsComplex() {
		s.Part = l.Type.Part().Size()
	} else if paired {
		s.Point, s.Part = 2*l.Stride, l.Stride
	}
	s.Data = unsafe.Add(l.Data, int64(line)*s.Line+int64(point)*s.Point)
	return s
}

// run transforms the lines, which are at most the worker's. An inverse transform is the forward one, conjugated on either side.
func (w *worker) run(s *cpu.Scope, f fourier, to, from lines, scale float64) {
	sign, read := float64(1-2*ops.Bit(f.inverse)), w.rows-1
	if f.kind == ops.ComplexToReal {
		read = w.n/2 + 1
	}
	w.load(s, from, read, w.halved() && f.kind == ops.RealToComplex, sign)
	for first := 0; first < from.count; first += w.width {
		z := w.blocks[first*w.rows:][:w.rows*w.width]
		switch {
		case f.kind != ops.ComplexToReal:
		case w.halved():
			w.untangling.inverse(s, z, w.width)
		default:
			mirror(s, z[:w.n*w.width], w.width)
		}
		z = w.transform(s, z[:len(z)-w.width])
		switch {
		case f.kind != ops.RealToComplex:
		case w.halved():
			z = w.untangling.forward(s, z, w.width)
		default:
			dropImaginary(z[:w.width])
		}
		if w.width > 1 {
			w.store(s, to, z, scale, sign*scale)
			return
		}
	}
	w.store(s, to, w.blocks, scale, sign*scale) // the transforms of single signals work in place
}

// stagedPoints are moved at a time, so that the cache lines of an array last for all the lines.
const stagedPoints = 1 << 10

// load fills so many rows from the lines, which it cuts or pads with zeros.
func (w *worker) load(s *cpu.Scope, from lines, rows int, paired bool, sign float64) {
	samples := 1 + int(ops.Bit(paired))
	whole := min(from.length/samples, rows)
	// Assembly takes only float32 and float64, and to it a stride of zero between paired samples would mean that there is one.
	direct := (from.Type.Part() == tensor.Float32 || from.Type.Part() == tensor.Float64) && from.Stride != 0
	for point := 0; point < whole; point += stagedPoints {
		s.Check()
		count, each := min(stagedPoints, whole-point), w.width
		if !direct {
			each = 1
		}
		for line := 0; line < from.count; line += each {
			block, gather := w.blocks[w.place(line, point):], vec.Gather[float64]
			if w.part = from.signals(line, point, paired); !direct {
				w.stage(from, line, point*samples, count*samples, paired)
			} else if from.Type.Part() == tensor.Float32 {
				gather = vec.Gather[float32]
			}
			gather(block, w.width, &w.part, count, min(each, from.count), 1, sign)
		}
	}
	for line := 0; line < from.count; line += w.width {
		cpu.Clear(s, w.blocks[w.place(line, whole):w.place(line, rows)])
	}
	for line := 0; line < from.count && whole < rows && whole*samples < from.length; line++ { // half a pair
		w.stage(from, line, from.length-1, 1, false)
		w.blocks[w.place(line, whole)] = complex(w.staged[0], 0)
	}
}

// place returns where the blocks hold a line's point.
func (w *worker) place(line, point int) int {
	return line/w.width*w.rows + point*w.width + line%w.width
}

// stage converts elements of a line to float64, and makes those the part.
func (w *worker) stage(from lines, line, first, count int, paired bool) {
	if w.staged == nil {
		w.staged = make([]float64, 2*min(stagedPoints, w.rows))
	}
	staged := lines{Line: cpu.Line{Data: unsafe.Pointer(&w.staged[0]), Type: tensor.Float64, Stride: 8}}
	if from.Type.IsComplex() {
		staged.Type, staged.Stride, count = tensor.Complex128, 16, 2*count
	}
	from.Data = unsafe.Add(from.Data, int64(line)*from.apart)
	w.Load(w.staged[:count], from.From(first))
	w.part = staged.signals(0, 0, paired)
}

// store writes the lines from z, which is laid out as the blocks are, with its parts multiplied by re and im.
func (w *worker) store(s *cpu.Scope, to lines, z []complex128, re, im float64) {
	paired, scatter := w.halved() && !to.Type.IsComplex(), vec.Scatter[float64]
	if to.Type.Part() == tensor.Float32 {
		scatter = vec.Scatter[float32]
	}
	rows := to.length >> ops.Bit(paired)
	for point := 0; point < rows; point += stagedPoints {
		s.Check()
		for line := 0; line < to.count; line += w.width {
			w.part = to.signals(line, point, paired)
			scatter(z[w.place(line, point):], w.width, &w.part, min(stagedPoints, rows-point), min(w.width, to.count), re, im)
		}
	}
}
