package matmul

import (
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
)

// method is a way to multiply one block.
type method int

const (
	// byTiles packs both operands and keeps a tile of sums in registers. Arithmetic limits it.
	byTiles method = iota
	// The others are for so few rows that packing b would cost more than it saves. They read b once, as it lies.
	byDots
	byScaledRows
)

const (
	thinRows    = 4
	shortVector = 32 // a shorter run does not repay a call of its own

	// The terms of a step of k are summed from zero and then added to the total, which keeps long sums accurate.
	tileDepth = 256
	dotDepth  = 32 * tileDepth // vec.Dot has that many sums going

	stripRows     = 8 * vec.TileRows // of a, packed at once: whole tiles, and whole cache lines if a is transposed
	slabDepth     = 16               // the rows of memory that are read side by side in packing b
	stripElements = 2048             // that go through the epilogue at once, in the first-level cache
)

// blockShapes gives each method's largest block, the shortest side worth a core, and the blocks wanted for each core.
// With tiles, a step of b stays in the second-level cache. Scaled rows stream best when they are long.
var blockShapes = [...]struct{ rows, cols, least, perCore int64 }{
	byTiles:      {768, 384, 48, 2},
	byDots:       {thinRows, 256, 32, 2},
	byScaledRows: {thinRows, 4096, 256, 1},
}

func chooseMethod(j job) method {
	switch {
	case j.m() > thinRows:
		return byTiles
	case j.n() >= shortVector && (j.k() < shortVector || closerDown(j.b)):
		return byScaledRows
	}
	return byDots
}

func tileCols[T vec.Float]() int64 { return vec.TileBytes / int64(unsafe.Sizeof(T(0))) }

// buffer is memory that grows to the largest size asked of it.
type buffer[T vec.Float] []T

// take returns n elements of any content. They start on a cache line, which a vector load should not straddle.
func (b *buffer[T]) take(n int64) []T {
	if int64(len(*b)) < n {
		room := make([]T, n+tileCols[T]())
		*b = room[-uintptr(unsafe.Pointer(&room[0]))%vec.TileBytes/unsafe.Sizeof(room[0]):]
	}
	return (*b)[:n]
}

func (b *buffer[T]) zeros(n int64) []T {
	run := b.take(n)
	clear(run)
	return run
}

// worker is one goroutine's memory, of a few megabytes at most.
type worker[T vec.Float] struct {
	cpu.Porter[T]
	a, b, sums, spare buffer[T]
}

// multiply returns a bᵀ, row after row. It lasts until the next call.
func (w *worker[T]) multiply(how method, a, b cpu.Matrix) []T {
	pitch, height, depth, step := b.Rows, a.Rows, int64(tileDepth), (*worker[T]).addScaledRows
	switch how {
	case byTiles:
		pitch, height, step = wholeSteps(b.Rows, tileCols[T]()), wholeSteps(a.Rows, vec.TileRows), (*worker[T]).addTiles
	case byDots:
		depth, step = dotDepth, (*worker[T]).addDots
	}
	sums := w.sums.zeros(height * pitch)
	for start := int64(0); start < a.Cols; start += depth {
		step(w, sums, pitch, a.Part(0, start, a.Rows, depth), b.Part(0, start, b.Rows, depth))
	}
	for row := int64(1); row < a.Rows && pitch > b.Rows; row++ {
		copy(sums[row*b.Rows:], sums[row*pitch:][:b.Rows])
	}
	return sums[:a.Rows*b.Rows]
}

// addTiles computes whole tiles. What lies beyond the block's edges is never looked at.
func (w *worker[T]) addTiles(sums []T, pitch int64, a, b cpu.Matrix) {
	depth, cols, panels := a.Cols, tileCols[T](), w.pack(b.Transposed())
	for top := int64(0); top < a.Rows; top += stripRows {
		part := a.Part(top, 0, stripRows, depth)
		strip := w.a.take(wholeSteps(part.Rows, vec.TileRows) * depth)
		clear(strip[len(w.Load(strip, part)):]) // whatever is there might be subnormal, and so slow
		for row := int64(0); row < part.Rows; row += vec.TileRows {
			for col := int64(0); col < b.Rows; col += cols {
				tile, width := sums[(top+row)*pitch+col:], min(cols, b.Rows-col)
				vec.Product(tile, int(pitch), strip[row*depth:], panels[col*depth:], int(width), int(depth))
			}
		}
	}
}

// pack copies a matrix of k by n to panels one tile wide. The last may be narrower, so a tile's width of zeros follows.
func (w *worker[T]) pack(m cpu.Matrix) []T {
	cols, slab := tileCols[T](), m.Rows
	if m.Col == m.Type.Size() && m.Cols > cols {
		slab = slabDepth
	}
	panels := w.b.take(m.Rows*m.Cols + cols)
	for row := int64(0); row < m.Rows; row += slab {
		for col := int64(0); col < m.Cols; col += cols {
			part := m.Part(row, col, slab, cols)
			w.Load(panels[col*m.Rows+row*part.Cols:], part)
		}
	}
	clear(panels[m.Rows*m.Cols:])
	return panels
}

func (w *worker[T]) addDots(sums []T, pitch int64, a, b cpu.Matrix) {
	depth := a.Cols
	rows, group := w.Read(w.a.take(a.Rows*depth), a), max(stripElements/depth, 1)
	if depth >= 4*shortVector && b.Col == b.Type.Size() {
		group = 1 // a single row is read in place whatever the pitch
	}
	room := w.b.take(group * depth)
	for first := int64(0); first < b.Rows; first += group {
		part := b.Part(first, 0, group, depth)
		run := w.Read(room, part)
		for col := range part.Rows {
			for row := range a.Rows {
				sums[row*pitch+first+col] += vec.Dot(rows[row*depth:][:depth], run[col*depth:])
			}
		}
	}
}

func (w *worker[T]) addScaledRows(sums []T, pitch int64, a, b cpu.Matrix) {
	depth, m := a.Cols, b.Transposed()
	rows, room := w.Read(w.a.take(a.Rows*depth), a), w.b.take(vec.ScaledRuns*pitch)
	step := w.spare.zeros(a.Rows * pitch)
	for first := int64(0); first < depth; first += vec.ScaledRuns {
		var runs [vec.ScaledRuns][]T
		var factors [vec.ScaledRuns]T
		for i := range int64(vec.ScaledRuns) {
			if runs[i] = room[i*pitch:][:pitch]; first+i < depth {
				runs[i] = w.Read(runs[i], m.Part(first+i, 0, 1, pitch))
			} else {
				clear(runs[i])
			}
		}
		for row := range a.Rows {
			copy(factors[:], rows[row*depth+first:(row+1)*depth])
			vec.AddScaled(step[row*pitch:][:pitch], runs, factors)
		}
	}
	vec.Add(sums, sums, step)
}

// finish applies the epilogue to a block's sums, and rounds them to the result.
func (w *worker[T]) finish(b *piece, activation string, sums []T) {
	cols := b.out.Cols
	height := max(stripElements/cols, 1)
	for row := int64(0); row < b.out.Rows; row += height {
		out := b.out.Part(row, 0, height, cols)
		run, room := sums[row*cols:][:out.Rows*cols], w.spare.take(out.Rows*cols)
		if b.bias.Cols > 0 {
			vec.Add(run, run, w.Read(room, b.bias.Part(row, 0, height, cols)))
		}
		activate(activation, run, room)
		if b.residual.Cols > 0 {
			vec.Add(run, run, w.Read(room, b.residual.Part(row, 0, height, cols)))
		}
		w.Store(out, run)
	}
}

func activate[T vec.Float](activation string, run, room []T) {
	switch activation {
	case "relu":
		for i, x := range run {
			run[i] = max(x, 0) // which keeps NaN
		}
	case "gelu":
		vec.Gelu(run, run, nil)
	case "gelu_tanh":
		vec.GeluTanh(run, run, nil)
	case "silu":
		for i := range room {
			room[i] = 1
		}
		vec.SiluMul(run, run, room)
	}
}
