package reduce

import (
	"slices"
	"sync"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

const (
	leastTasks = 64 // fewer bands than this are cut into segments, however many cores there are
	longLoop   = 64 // a shorter loop does not repay tiles of its own
)

func (j job) onCPU(m ops.Memory) error {
	var y cpu.Array
	if j.name == "dot" {
		y = m.Array(j.y)
	}
	return reduceCPU(j.name, m.Array(j.out), m.Array(j.x), y, j.reduced)
}

func reduceCPU(name string, out, x, y cpu.Array, reduced []bool) error {
	switch {
	case x.Count() == 0, name == "argmax" && x.Count() == out.Count():
		return cpu.Convert(out, cpu.Array{Data: unsafe.Pointer(new(uint64)), Layout: tensor.Layout{Type: out.Type}})
	case !x.Type.IsFloat():
		return newPass[int64](name, out, x, y, reduced).run()
	case x.Type == tensor.Float64:
		return newPass[float64](name, out, x, y, reduced).run()
	}
	return newPass[float32](name, out, x, y, reduced).run()
}

// partial is the result for part of a row. Only an extreme has an index.
type partial[T vec.Number] struct {
	value T
	index int64
}

// partials has one for each row of a band. The indices mean nothing unless they were asked for.
type partials[T vec.Number] struct {
	values  []T
	indices []int64
}

// pass is one call, computed in T. One of the loops over the reduced axes makes the rows of the bands. A band's tiles
// are then numbered through the other loops too, and merged pairwise, in an order that depends on the layouts alone.
type pass[T vec.Number] struct {
	name   string
	floats bool
	join   func(dst, a, b []T)
	reduce func([]T) T
	bands  *cpu.Bands  // of x, y and out
	outer  tensor.Walk // the other loops, with the strides of x and of argmax's index
	step   int64       // of that index along a row
	tiles  int64       // in a band, through all loops
}

func newPass[T vec.Number](name string, out, x, y cpu.Array, reduced []bool) *pass[T] {
	folded := x.Layout
	for axis, isReduced := range slices.Backward(reduced) {
		if isReduced {
			out, x = out.Select(axis, 0), x.Select(axis, 0)
		} else {
			folded = folded.Without(axis)
		}
	}
	index := tensor.Layout{Type: tensor.Uint8}.BroadcastTo(folded.Shape)
	if name == "argmax" {
		index = tensor.Dense(tensor.Uint8, folded.Shape, nil)
	}
	walk := tensor.NewWalk(folded, index)
	if walk.Width() < longLoop {
		walk = walk.WithInnermost(slices.Index(walk.Shape, slices.Max(walk.Shape)))
	}
	x.Shape, x.Strides = append(slices.Clip(x.Shape), walk.Width()), append(slices.Clip(x.Strides), walk.Inner(0))
	out.Shape, out.Strides = append(slices.Clip(out.Shape), 1), append(slices.Clip(out.Strides), 0)
	p := &pass[T]{name: name, floats: x.Type.IsFloat(), bands: cpu.NewBands(x.Rank()-1, x, y, out), outer: walk, step: walk.Inner(1)}
	p.join, p.reduce = combination[T](name)
	p.outer.Shape = walk.Shape[:walk.Rank()-1]
	p.tiles = p.bands.Tiles * p.outer.Shape.Count()
	return p
}

func (p *pass[T]) adds() bool { return p.name == "sum" || p.name == "dot" }

// worker is one goroutine's memory.
type worker[T vec.Number] struct {
	converter cpu.Converter[T]
	x, y      [cpu.BandTileElements]T
	indexer   cpu.Converter[int64]
	levels    []partials[T] // for each depth of the merges
}

var workers sync.Pool

func (w *worker[T]) level(depth int) partials[T] {
	for len(w.levels) <= depth {
		w.levels = append(w.levels, partials[T]{make([]T, cpu.BandRows), make([]int64, cpu.BandRows)})
	}
	return w.levels[depth]
}

func (p *pass[T]) run() error {
	b := p.bands
	length := max(ops.CeilDiv(p.tiles, ops.CeilDiv(leastTasks, b.Count)), min(b.Grain(1), p.tiles))
	segments := ops.CeilDiv(p.tiles, length)
	segment := func(w *worker[T], band, number int64) partials[T] {
		fold := func(indexed bool) partials[T] {
			return p.fold(w, 0, number*length, min(length, p.tiles-number*length), indexed,
				func(buffer partials[T], tile int64) partials[T] { return p.reduceTile(w, buffer, band, tile, indexed) })
		}
		// Only among zeros and NaNs does it show which of several equal extremes was the first.
		results := fold(p.name == "argmax")
		if p.floats && (p.name == "amax" || p.name == "amin") && mayHoldZeroOrNaN(results.values, w.x[:]) {
			return fold(true)
		}
		return results
	}
	if segments == 1 {
		return cpu.Each(b.Scope(), &workers, b.Count, b.Grain(length), func(w *worker[T], band int64) {
			p.store(w, band, segment(w, band, 0))
		})
	}
	parts := make([]partials[T], b.Count*segments)
	err := cpu.Each(b.Scope(), &workers, b.Count*segments, b.Grain(length), func(w *worker[T], task int64) {
		own := segment(w, task/segments, task%segments)
		parts[task] = partials[T]{slices.Clone(own.values), slices.Clone(own.indices)}
	})
	if err != nil {
		return err
	}
	return cpu.Each(b.Scope(), &workers, b.Count, b.Count, func(w *worker[T], band int64) {
		p.store(w, band, p.fold(w, 0, band*segments, segments, !p.adds(), func(_ partials[T], task int64) partials[T] { return parts[task] }))
	})
}

// fold merges the n parts from first on pairwise. It may change what part returns.
func (p *pass[T]) fold(w *worker[T], depth int, first, n int64, indexed bool, part func(buffer partials[T], number int64) partials[T]) partials[T] {
	if n == 1 {
		return part(w.level(depth), first)
	}
	left, right := p.fold(w, depth, first, n/2, indexed, part), p.fold(w, depth+1, first+n/2, n-n/2, indexed, part)
	if !indexed {
		p.join(left.values, left.values, right.values)
		return left
	}
	least := p.name == "amin"
	for row, value := range right.values {
		if other := (partial[T]{value, right.indices[row]}); other.beats(partial[T]{left.values[row], left.indices[row]}, least) {
			left.values[row], left.indices[row] = value, other.index
		}
	}
	return left
}

// reduceTile returns the partial result of each row of a tile.
func (p *pass[T]) reduceTile(w *worker[T], buffer partials[T], band, tile int64, indexed bool) partials[T] {
	parts := p.bands.Tile(band, tile%p.bands.Tiles)
	x, first := parts[0], tile%p.bands.Tiles*p.bands.Width*p.step
	tile /= p.bands.Tiles
	for axis, size := range slices.Backward(p.outer.Shape) {
		x.Data = unsafe.Add(x.Data, tile%size*p.outer.Strides[0][axis])
		first += tile % size * p.outer.Strides[1][axis]
		tile /= size
	}
	values, indices := buffer.values[:x.Rows], buffer.indices[:x.Rows]
	if !indexed {
		p.combine(w, values, x, parts[1])
		return partials[T]{values, indices}
	}
	run := w.converter.Read(w.x[:], x)
	for row := range values {
		own := run[int64(row)*x.Cols:][:x.Cols]
		at := extreme(own, p.name == "amin")
		values[row], indices[row] = own[at], first+int64(at)*p.step
	}
	return partials[T]{values, indices}
}

func (p *pass[T]) store(w *worker[T], band int64, results partials[T]) {
	out := p.bands.Tile(band, 0)[2]
	if out.Cols = 1; p.name == "argmax" {
		w.indexer.Store(out, results.indices)
		return
	}
	if p.adds() { // a sum starts from +0, so it is never -0
		clear(w.x[:len(results.values)])
		vec.Add(results.values, results.values, w.x[:])
	}
	w.converter.Store(out, results.values)
}
