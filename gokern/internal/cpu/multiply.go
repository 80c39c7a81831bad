package cpu

import (
	"unsafe"

	"gokern/gokern/internal/cpu/vec"
)

// Method is a way to multiply one block.
type Method int

const (
	// ByMicrokernel is Goto's algorithm, as in BLIS: it packs both operands, and keeps a tile of accumulators in registers.
	ByMicrokernel Method = iota
	// The others are for so few rows that packing b would cost more than it saves. They read b once, as it lies.
	ByDot
	ByAxpy
	// ByStrips keeps four rows of 64 bytes in registers. It suits results too narrow for an axpy, and very few terms.
	ByStrips
)

const (
	SkinnyRows = 4   // the most that are multiplied without packing
	ShortDot   = 8   // a shorter one fills no vector
	shortAxpy  = 128 // a shorter run does not repay a call of its own

	// Long sums stay accurate because each step of k is summed from zero, the steps of a leaf are added one after
	// another, and the leaves as a tree.
	tileK     = 256
	dotK      = 32 * tileK // vec.Dot has up to that many chains going
	leafSteps = 8

	packedRows    = 8 * vec.TileRows // of a, packed at once: whole tiles, and whole cache lines if a is transposed
	packStreams   = 16               // the rows of memory that are read side by side in packing b
	groupElements = 2048             // of b, converted at once, in the first-level cache
)

// ChooseMethod returns the way to compute a bᵀ, for an a of so many rows.
func ChooseMethod(rows int64, b Matrix) Method {
	switch {
	case rows > SkinnyRows:
		return ByMicrokernel
	case b.Rows == 1 || (b.Cols >= ShortDot && abs(b.Row) >= abs(b.Col)):
		return ByDot
	case b.Rows < shortAxpy:
		return ByStrips
	}
	return ByAxpy
}

// ChooseForBlock is [ChooseMethod] for a product that is one block, whose packing no other shares.
func ChooseForBlock(rows int64, b Matrix) Method {
	const fewForDots, fewForStrips, widestStrips = 12, 24, 256
	method, size := ChooseMethod(rows, b), b.Type.Size()
	switch {
	case method == ByMicrokernel && b.Col == size && b.Cols >= ShortDot && min(rows, b.Rows) <= fewForDots:
		return ByDot
	case b.Row == size && b.Rows > 1 && b.Rows*min(b.Cols, tileK) <= widestStrips*tileK && min(rows, b.Cols) <= fewForStrips:
		return ByStrips
	}
	return method
}

// TileCols returns the width of the tiles of [ByMicrokernel].
func TileCols[T vec.Float]() int64 { return vec.TileBytes / int64(unsafe.Sizeof(T(0))) }

// Buffer is memory that grows to the largest size asked of it.
type Buffer[T vec.Float] []T

// Take returns n elements of any content. They start on a cache line, which a vector load should not straddle.
func (b *Buffer[T]) Take(n int64) []T {
	if int64(len(*b)) < n {
		buffer := make([]T, n+TileCols[T]())
		*b = buffer[-uintptr(unsafe.Pointer(&buffer[0]))%vec.TileBytes/unsafe.Sizeof(buffer[0]):]
	}
	return (*b)[:n]
}

// Zeros returns n zeros, which start on a cache line.
func (b *Buffer[T]) Zeros(n int64) []T {
	run := b.Take(n)
	clear(run)
	return run
}

// Multiplier multiplies blocks. It serves one goroutine, and keeps a few megabytes at most.
type Multiplier[T vec.Float] struct {
	Converter[T]
	a, b, spare, all Buffer[T]
	acc              Tree[T]
}

// Multiply returns a bᵀ, row after row. It lasts until the next call.
func (w *Multiplier[T]) Multiply(s *Scope, how Method, a, b Matrix) []T {
	pitch, height, k, step := b.Rows, a.Rows, int64(tileK), (*Multiplier[T]).addAxpys
	switch how {
	case ByMicrokernel:
		pitch, height, step = roundUp(b.Rows, TileCols[T]()), roundUp(a.Rows, vec.TileRows), (*Multiplier[T]).addTiles
	case ByDot:
		k, step = dotK, (*Multiplier[T]).addDots
	case ByStrips:
		step = (*Multiplier[T]).addStrips
	}
	acc := w.acc.Sum(height*pitch, a.Cols, leafSteps*k, func(acc []T, lo, hi int64) {
		for start := lo; start < hi; start += k {
			s.Check()
			step(w, acc, pitch, a.Part(0, start, a.Rows, k), b.Part(0, start, b.Rows, k))
		}
	})
	for row := int64(1); row < a.Rows && pitch > b.Rows; row++ {
		copy(acc[row*b.Rows:], acc[row*pitch:][:b.Rows])
	}
	return acc[:a.Rows*b.Rows]
}

// MultiplyEach is Multiply for count products, whose results follow one another. a holds the first operands one below the
// other, and each b lies next bytes after the last.
func (w *Multiplier[T]) MultiplyEach(s *Scope, how Method, a, b Matrix, count, next int64) []T {
	if count == 1 {
		return w.Multiply(s, how, a, b)
	}
	height, size, k := a.Rows/count, int64(unsafe.Sizeof(T(0))), a.Cols
	all := w.all.Take(a.Rows*b.Rows + vec.SmallStripBytes)[:a.Rows*b.Rows]
	switch {
	case k > 0 && how == ByDot && HasRuns[T](b) && k <= dotK:
		clear(all)
		rows := w.withRuns(&w.a, a)
		for i := range count {
			for row := i * height; row < (i+1)*height; row++ {
				vec.AddDots(all[row*b.Rows:][:b.Rows], vec.View[T](rows.At(row, 0), int(k)), unsafe.Add(b.Data, i*next), int(b.Row))
			}
		}
	case k > 0 && how == ByStrips && HasRuns[T](a) && HasRuns[T](b.Transposed()) && k <= vec.SmallDepth:
		vec.SmallProducts[T](vec.Batch{Data: unsafe.Pointer(&all[0]), Next: height * b.Rows * size, Row: b.Rows * size},
			vec.Batch{Data: a.Data, Next: height * a.Row, Row: a.Row, Col: size}, vec.Batch{Data: b.Data, Next: next, Row: b.Col},
			count, height, b.Rows, k)
	default:
		for i, first := int64(0), b.Data; i < count; i++ {
			b.Data = unsafe.Add(first, i*next)
			copy(all[i*height*b.Rows:], w.Multiply(s, how, a.Part(i*height, 0, height, k), b))
		}
	}
	return all
}

// addTiles computes whole tiles. What lies beyond the block's edges is never looked at.
func (w *Multiplier[T]) addTiles(acc []T, pitch int64, a, b Matrix) {
	k, cols, panels := a.Cols, TileCols[T](), w.pack(b.Transposed())
	for first := int64(0); first < a.Rows; first += packedRows {
		part := a.Part(first, 0, packedRows, k)
		packedA := w.a.Take(roundUp(part.Rows, vec.TileRows) * k)
		clear(packedA[len(w.Load(packedA, part)):]) // whatever is there might be subnormal, and so slow
		for row := int64(0); row < part.Rows; row += vec.TileRows {
			for col := int64(0); col < b.Rows; col += cols {
				tile, width := acc[(first+row)*pitch+col:], min(cols, b.Rows-col)
				vec.Product(tile, int(pitch), packedA[row*k:], panels[col*k:], int(width), int(k))
			}
		}
	}
}

// pack copies a matrix of k by n to panels one tile wide. The last may be narrower, so a tile's width of zeros follows.
func (w *Multiplier[T]) pack(m Matrix) []T {
	cols, streams := TileCols[T](), m.Rows
	if m.Col == m.Type.Size() && m.Cols > cols {
		streams = packStreams
	}
	panels := w.b.Take(m.Rows*m.Cols + cols)
	for row := int64(0); row < m.Rows; row += streams {
		for col := int64(0); col < m.Cols; col += cols {
			part := m.Part(row, col, streams, cols)
			w.Load(panels[col*m.Rows+row*part.Cols:], part)
		}
	}
	clear(panels[m.Rows*m.Cols:])
	return panels
}

// withRuns returns a matrix whose rows are runs of T: m itself if it can.
func (w *Multiplier[T]) withRuns(buffer *Buffer[T], m Matrix) Span {
	if HasRuns[T](m) {
		return m.Span
	}
	size := int64(unsafe.Sizeof(T(0)))
	return Span{unsafe.Pointer(&w.Load(buffer.Take(m.Rows*m.Cols), m)[0]), m.Cols * size, size}
}

func (w *Multiplier[T]) addDots(acc []T, pitch int64, a, b Matrix) {
	k := a.Cols
	rows, group := w.withRuns(&w.a, a), max(groupElements/k, 1)
	if group > 1 {
		group = roundUp(group, 4)
	}
	for first := int64(0); first < b.Rows; first += group {
		part := b.Part(first, 0, group, k)
		runs := w.withRuns(&w.b, part)
		for row := range a.Rows {
			vec.AddDots(acc[row*pitch+first:][:part.Rows], vec.View[T](rows.At(row, 0), int(k)), runs.Data, int(runs.Row))
		}
	}
}

func (w *Multiplier[T]) addStrips(acc []T, pitch int64, a, b Matrix) {
	size, count := int64(unsafe.Sizeof(T(0))), int64(len(acc))
	left, right := a.Span, w.withRuns(&w.b, b.Transposed())
	if a.Type != vec.TypeOf[T]() {
		left = w.withRuns(&w.a, a)
	}
	room := w.spare.Take(2 * (count + vec.SmallStripBytes))
	step, chain := room[:count], room[count+vec.SmallStripBytes:][:count]
	for first, sums := int64(0), step; first < a.Cols; first, sums = first+vec.SmallDepth, chain {
		vec.SmallProducts[T](vec.Batch{Data: unsafe.Pointer(&sums[0]), Row: pitch * size},
			vec.Batch{Data: left.At(0, first), Row: left.Row, Col: left.Col}, vec.Batch{Data: right.At(first, 0), Row: right.Row},
			1, a.Rows, pitch, min(a.Cols-first, vec.SmallDepth))
		if first > 0 {
			vec.Add(step, step, chain)
		}
	}
	vec.Add(acc, acc, step)
}

func (w *Multiplier[T]) addAxpys(acc []T, pitch int64, a, b Matrix) {
	k, m := a.Cols, b.Transposed()
	rows, buffer := w.Read(w.a.Take(a.Rows*k), a), w.b.Take(vec.ScaledRuns*pitch)
	step, inPlace := w.spare.Zeros(a.Rows*pitch), m.Type == vec.TypeOf[T]() && m.Col == m.Type.Size()
	for first := int64(0); first < k; first += vec.ScaledRuns {
		var runs [vec.ScaledRuns][]T
		var factors [vec.ScaledRuns]T
		for i := range int64(vec.ScaledRuns) {
			switch runs[i] = buffer[i*pitch:][:pitch]; {
			case first+i >= k:
				clear(runs[i])
			case inPlace: // as Read would find, at more than the cost of a short row
				runs[i] = vec.View[T](m.At(first+i, 0), int(pitch))
			default:
				w.Load(runs[i], m.Part(first+i, 0, 1, pitch))
			}
		}
		for row := range a.Rows {
			copy(factors[:], rows[row*k+first:(row+1)*k])
			vec.AddScaled(step[row*pitch:][:pitch], runs, factors)
		}
	}
	vec.Add(acc, acc, step)
}

func roundUp(n, step int64) int64 { return (n + step - 1) / step * step }
