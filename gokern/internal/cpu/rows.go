package cpu

import (
	"cmp"
	"math/bits"

	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/tensor"
)

const (
	blockCols       = 4096    // results depend on it, because it decides the order of summation
	blockRows       = 16      // the rows of a block whose rows are long and interleaved in memory
	mostRows        = 256     // of any block, whose statistics stay in the first-level cache
	rowGrain        = 1 << 15 // the least number of elements worth a goroutine
	bandsPerWorker  = 4       // with fewer, the cores share each band
	segmentsPerBand = 64      // the most parts in which they do so
)

// RowKernel is an operation whose results depend on statistics S of their whole row.
// Several goroutines call its methods at once.
type RowKernel[T vec.Float, S any] interface {
	// Reduce sets stats to the statistics of each row's part in the block.
	Reduce(b *Block[T], stats []S)
	// Merge returns the statistics of two neighbouring parts of a row together.
	Merge(left, right S) S
	// Finish writes the block's results, given the statistics of its whole rows.
	Finish(b *Block[T], stats []S)
}

// Rows runs kernel, on all cores, over the rows that lie along axis. There are at most 1+[MaxInputs]
// arrays. All broadcast to the shape of the first; one with nil Data only keeps its place in the list.
//
// Each element is reduced once, and finished once after all of its row is reduced. Where a row is
// cut, and in which order its parts are merged, depends on its length alone.
func Rows[T vec.Float, S any](arrays []Array, axis int, kernel RowKernel[T, S]) error {
	p := &rowPass[T, S]{grid: newRowGrid(arrays, axis), kernel: kernel}
	for i, a := range arrays {
		p.types[i] = a.Type
	}
	p.blocks, p.height = p.inner().steps, p.loops[p.rowLoop].extent
	bands := p.count() / p.blocks
	if p.blocks > 1 && bands < bandsPerWorker*Workers() {
		return p.splitBands(bands)
	}
	return p.each(bands, p.blocks, (*rowWorker[T, S]).band)
}

// newRowGrid returns a grid whose innermost loop is axis. It always has a row loop.
func newRowGrid(arrays []Array, axis int) *grid {
	g := &grid{}
	cols := loop{size: arrays[0].Shape[axis]}
	starts := make([]Array, len(arrays))
	for i, a := range arrays {
		g.data, g.scope = append(g.data, a.Data), cmp.Or(g.scope, a.Scope)
		if a.Data == nil {
			starts[i].Type = arrays[0].Type
			continue
		}
		a.Layout = a.BroadcastTo(arrays[0].Shape)
		cols.strides[i], starts[i] = a.Strides[axis], a.Select(axis, 0)
	}
	g.addWalk(starts[0], starts[1:])
	cols.cut(blockCols)
	g.loops = append(g.loops, cols)
	height := min(max(tileElements/cols.extent, 1), mostRows)
	if g.rowLoop = g.transposedLoop(); g.rowLoop >= 0 {
		height = (height + blockRows - 1) / blockRows * blockRows
	} else {
		g.rowLoop = g.longLoop()
	}
	g.loops[g.rowLoop].cut(height)
	return g
}

// rowPass is one call of Rows. A band is the blocks that cover the same rows; they are numbered
// consecutively.
type rowPass[T vec.Float, S any] struct {
	*grid
	kernel RowKernel[T, S]
	types  [1 + MaxInputs]tensor.DType
	blocks int64 // in a band
	height int64 // the most rows in a band
}

// bandStats holds the statistics of each row in a band of several blocks.
type bandStats[S any] struct {
	rows  int
	stats [blockRows]S
}

// each shares n tasks, of the given number of blocks each, among the cores.
func (p *rowPass[T, S]) each(n, blocks int64, task func(w *rowWorker[T, S], number int64)) error {
	elements := p.height * p.inner().extent
	return Parallel(n, rowGrain/(elements*blocks), func(lo, hi int64) {
		r := workspaces.Get().(*workspace)
		defer workspaces.Put(r)
		w := &rowWorker[T, S]{rowPass: p, stats: make([]S, p.height)}
		w.block = Block[T]{Whole: p.blocks == 1, compute: vec.TypeOf[T](), types: p.types, workspace: r}
		r.words = (elements*w.block.compute.Size() + 7) / 8
		w.block.raw = r.buffer(rawBuffer)
		for number := lo; number < hi; number++ {
			task(w, number)
		}
	})
}

// splitBands serves bands that are too few to occupy the cores. A segment is a power of two of
// blocks, and so a subtree of the merges that one goroutine would make.
func (p *rowPass[T, S]) splitBands(bands int64) error {
	length := int64(1) << bits.Len64(uint64((p.blocks-1)/segmentsPerBand))
	segments := (p.blocks + length - 1) / length
	parts := make([]bandStats[S], bands*segments)
	err := p.each(bands*segments, length, func(w *rowWorker[T, S], number int64) {
		band, start := number/segments, number%segments*length
		parts[number] = p.fold(band*p.blocks+start, min(length, p.blocks-start), w.reduce)
	})
	if err != nil {
		return err
	}
	for band := range bands {
		parts[band*segments] = p.fold(band*segments, segments, func(i int64) bandStats[S] { return parts[i] })
	}
	return p.each(bands*p.blocks, 1, func(w *rowWorker[T, S], number int64) {
		w.finish(number, &parts[number/p.blocks*segments])
	})
}

// fold merges the n parts from first on pairwise, splitting at the greatest power of two below n.
func (p *rowPass[T, S]) fold(first, n int64, part func(number int64) bandStats[S]) bandStats[S] {
	if n == 1 {
		return part(first)
	}
	half := int64(1) << (bits.Len64(uint64(n-1)) - 1)
	left, right := p.fold(first, half, part), p.fold(first+half, n-half, part)
	for row := range left.rows {
		left.stats[row] = p.kernel.Merge(left.stats[row], right.stats[row])
	}
	return left
}

// rowWorker is one goroutine's state.
type rowWorker[T vec.Float, S any] struct {
	*rowPass[T, S]
	block Block[T]
	stats []S
}

// visit moves to a block and returns room for its rows' statistics.
func (w *rowWorker[T, S]) visit(number int64) []S {
	w.locate(number, &w.block.Tile)
	w.block.First = number%w.blocks == 0
	return w.stats[:w.block.Rows]
}

// band does all the work of one band.
func (w *rowWorker[T, S]) band(number int64) {
	if w.block.Whole {
		stats := w.visit(number)
		w.kernel.Reduce(&w.block, stats)
		w.kernel.Finish(&w.block, stats)
		return
	}
	total := w.fold(number*w.blocks, w.blocks, w.reduce)
	for i := range w.blocks {
		w.finish(number*w.blocks+i, &total)
	}
}

func (w *rowWorker[T, S]) reduce(number int64) (part bandStats[S]) {
	stats := w.visit(number)
	w.kernel.Reduce(&w.block, stats)
	part.rows = copy(part.stats[:], stats)
	return part
}

func (w *rowWorker[T, S]) finish(number int64, total *bandStats[S]) {
	stats := w.visit(number)
	copy(stats, total.stats[:])
	w.kernel.Finish(&w.block, stats)
}
