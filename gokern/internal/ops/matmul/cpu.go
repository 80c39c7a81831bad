package matmul

import (
	"sync"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// The CPU cuts the result into blocks, and one goroutine computes a block from start to finish. The order in which an
// element's terms are summed depends on the method and on the splits of k, and those on the shapes and strides alone. So
// blocks may be sized for the cores at hand without changing a bit.

const (
	grainProducts   = 1 << 21 // fewer take about as long as waking a thread
	productsPerLoad = 16      // that could be done in the time that an operand's element takes to arrive

	// A result of up to smallResult elements cannot occupy many cores, so it takes split-K too.
	smallResult   = 1 << 14
	shortestSplit = 1 << 13
	maxSplits     = 64
)

func (j job) onCPU(m ops.Memory) error {
	if j.out.Type == tensor.Float64 {
		return runIn[float64](j, m, &workers64)
	}
	return runIn[float32](j, m, &workers32)
}

func runIn[T vec.Float](j job, m ops.Memory, workers *sync.Pool) error {
	if j.isSmall() {
		return runSmall[T](j, m, workers)
	}
	return newProduct[T](j, m).run(workers)
}

// product is a job on its way through the CPU, computed in T.
type product[T vec.Float] struct {
	job
	memory ops.Memory
	method cpu.Method

	matrices       int64 // in the batch
	height, width  int64 // of a block
	down, across   int64 // the blocks in a matrix
	splits, length int64 // of k
}

func newProduct[T vec.Float](j job, m ops.Memory) *product[T] {
	// A skinny side becomes the rows. Otherwise a row of the result should be contiguous.
	if skinny := min(j.m(), j.n()) <= cpu.SkinnyRows; (skinny && j.n() < j.m()) || (!skinny && columnMajor(j.out)) {
		j = j.transposed()
	}
	b := cpu.Matrix{Span: cpu.Span{Row: rowStride(j.b), Col: columnStride(j.b)}, Rows: j.n(), Cols: j.k()}
	p := &product[T]{job: j, memory: m, method: cpu.ChooseMethod(j.m(), b), matrices: batch(j.out).Count()}
	p.length = max(j.k(), 1)
	if j.out.Count() <= smallResult {
		p.length = max(shortestSplit, roundUp(ops.CeilDiv(j.k(), maxSplits), shortestSplit))
	}
	p.splits = max(ops.CeilDiv(j.k(), p.length), 1)

	shape, cores := blockShapes[p.method], cpu.Workers()
	p.down, p.across = ops.CeilDiv(j.m(), shape.rows), ops.CeilDiv(j.n(), shape.cols)
	for {
		p.height = roundUp(ops.CeilDiv(j.m(), p.down), vec.TileRows)
		p.width = roundUp(ops.CeilDiv(j.n(), p.across), cpu.TileCols[T]())
		if cores == 1 || p.blocks()*p.splits >= shape.perCore*cores || p.cost() < 2*grainProducts ||
			max(p.height, p.width) < 2*shape.least {
			break
		}
		if p.height > p.width {
			p.down *= 2
		} else {
			p.across *= 2
		}
	}
	p.down, p.across = ops.CeilDiv(j.m(), p.height), ops.CeilDiv(j.n(), p.width)
	return p
}

func (p *product[T]) blocks() int64 { return p.matrices * p.down * p.across }

// cost estimates one split of one block, in products.
func (p *product[T]) cost() int64 {
	rows, cols, depth := min(p.height, p.m()), min(p.width, p.n()), min(p.length, p.k())
	const start = 1 << 12
	return start + rows*cols*depth + productsPerLoad*((rows+cols)*depth+rows*cols)
}

// Idle workers, by the type that they compute in.
var workers32, workers64 sync.Pool

func (p *product[T]) run(workers *sync.Pool) error {
	grain := grainProducts / p.cost()
	if p.splits == 1 {
		return cpu.Each(p.memory.Scope, workers, p.blocks(), grain, func(w *worker[T], number int64) {
			b := p.block(number)
			w.finish(&b, p.activation, w.Multiply(p.memory.Scope, p.method, b.a, b.b))
		})
	}
	partials := make([][]T, p.blocks()*p.splits)
	err := cpu.Each(p.memory.Scope, workers, int64(len(partials)), grain, func(w *worker[T], number int64) {
		b, start := p.block(number/p.splits), number%p.splits*p.length
		acc := w.Multiply(p.memory.Scope, p.method, b.a.Part(0, start, b.a.Rows, p.length), b.b.Part(0, start, b.b.Rows, p.length))
		partials[number] = append([]T(nil), acc...)
	})
	if err != nil {
		return err
	}
	return cpu.Each(p.memory.Scope, workers, p.blocks(), grain, func(w *worker[T], number int64) {
		b, splits := p.block(number), partials[number*p.splits:][:p.splits]
		w.finish(&b, p.activation, w.splits.Sum(int64(len(splits[0])), p.splits, 1, func(acc []T, part, _ int64) { copy(acc, splits[part]) }))
	})
}

// outputBlock is a block of one result, and what it is computed from. A matrix that the call lacks has no columns.
type outputBlock struct{ out, a, b, bias, residual cpu.Matrix }

func (p *product[T]) block(number int64) outputBlock {
	index, row, col := number/p.across/p.down, number/p.across%p.down*p.height, number%p.across*p.width
	part := func(v *ops.View, row, col, height, width int64) cpu.Matrix {
		if v.Type == tensor.Invalid || columns(*v) == 0 {
			return cpu.Matrix{Rows: min(height, rows(*v)-row)}
		}
		return p.memory.Matrix(*v, index).Part(row, col, height, width)
	}
	return outputBlock{
		out:      part(&p.out, row, col, p.height, p.width),
		a:        part(&p.a, row, 0, p.height, p.k()),
		b:        part(&p.b, col, 0, p.width, p.k()),
		bias:     part(&p.bias, row, col, p.height, p.width),
		residual: part(&p.residual, row, col, p.height, p.width),
	}
}

// columnMajor reports whether a view's elements are closer together down a column than along a row.
func columnMajor(v ops.View) bool {
	return max(rowStride(v), -rowStride(v)) < max(columnStride(v), -columnStride(v))
}

func roundUp(n, step int64) int64 { return ops.CeilDiv(n, step) * step }
