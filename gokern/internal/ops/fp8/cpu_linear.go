package fp8

import (
	"sync"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/tensor"
)

// One goroutine computes a block of the result: some rows by a slab's outputs. As on a GPU, each k-tile's sums start from zero,
// and are scaled as they are added to the totals.

const (
	slabRows      = 64
	blockRows     = 32 * vec.TileRows
	leafTiles     = 32      // the k-tiles that are added one after another. Those sums are added as a tree.
	grainProducts = 1 << 21 // fewer take about as long as waking a thread
)

type productWorker struct {
	cpu.Multiplier[float32]
	totals  [2]cpu.Tree[float32] // the second is for up
	spare   cpu.Buffer[float32]
	codes   [slabRows * blockSide]uint8
	xScales [blockRows]float32
	scales  [slabRows]float32
}

var productWorkers sync.Pool

// readScales sets to to those of an arranged operand's rows from first on, at a column.
func (o operand) readScales(m ops.Memory, to []float32, first, column int64) {
	strides := o.scales.Strides
	for i := range to {
		row := first + int64(i)
		offset := row/o.height*strides[0] + row%o.height>>o.shift*strides[1] + column/blockSide*strides[2]
		to[i] = *(*float32)(unsafe.Add(m.Address(o.scales), offset))
	}
}

// kTile returns a slab's codes from a column on, and leaves their scales in the worker.
func (w *productWorker) kTile(m ops.Memory, l *layer, slab, column, width int64) cpu.Matrix {
	outputs := min(l.n-slab*slabRows, slabRows)
	if !l.packed() {
		l.readScales(m, w.scales[:outputs], slab*slabRows, column)
		return m.Matrix(l.codes, 0).Part(slab*slabRows, column, outputs, width)
	}
	pitch := ops.RoundUp(width, blockSide/2)
	l.slabs.Codes(m, w.codes[:], slab, column, pitch)
	l.slabs.Scales(m, w.scales[:outputs], slab, column)
	return cpu.Matrix{Span: cpu.Span{Data: unsafe.Pointer(&w.codes), Row: pitch, Col: 1}, Type: tensor.Float8E4M3, Rows: outputs, Cols: width}
}

// block returns a layer's results, with its bias, for a slab and x's rows from top on.
func (w *productWorker) block(m ops.Memory, p *product, number int, top, slab int64) []float32 {
	l, x := &p.layers[number], m.Matrix(p.x.codes, 0).Part(top, 0, blockRows, p.k())
	outputs := min(l.n-slab*slabRows, slabRows)
	totals := w.totals[number%2].Sum(x.Rows*outputs, p.k(), leafTiles*blockSide, func(totals []float32, lo, hi int64) {
		for column := lo; column < hi; column += blockSide {
			a := x.Part(0, column, x.Rows, blockSide)
			b := w.kTile(m, l, slab, column, a.Cols)
			p.x.readScales(m, w.xScales[:x.Rows], top, column)
			sums := w.Multiply(m.Scope, cpu.ChooseMethod(p.x.codes.Shape[0], b), a, b)
			for i, xScale := range w.xScales[:x.Rows] {
				row, from := totals[int64(i)*outputs:][:outputs], sums[int64(i)*outputs:][:outputs]
				for j, scale := range w.scales[:outputs] {
					row[j] += from[j] * xScale * scale
				}
			}
		}
	})
	if l.bias.Present() {
		bias := w.Read(w.spare.Take(outputs), m.Matrix(l.bias, 0).Part(0, slab*slabRows, 1, outputs))
		for i := range x.Rows {
			vec.Add(totals[i*outputs:][:outputs], totals[i*outputs:], bias)
		}
	}
	return totals
}

func (p product) onCPU(m ops.Memory) error {
	c := &onCPU{Memory: m}
	a := &arranger{workspace: c}
	p = p.arranged(a)
	rows, first := p.out.Shape[0], int64(0)
	for number := 0; number < len(p.layers)>>ops.Bit(p.gated) && c.err == nil; number++ {
		n := p.layers[number].n
		slabs, cost := ops.CeilDiv(n, slabRows), (min(rows, blockRows)+16)*slabRows*(p.k()+1)
		c.err = cpu.Each(m.Scope, &productWorkers, ops.CeilDiv(rows, blockRows)*slabs, grainProducts/cost, func(w *productWorker, task int64) {
			top, slab := task/slabs*blockRows, task%slabs
			part := func(v ops.View) cpu.Matrix {
				return c.Matrix(v, 0).Part(top, first, blockRows, n).Part(0, slab*slabRows, blockRows, slabRows)
			}
			values := w.block(c.Memory, &p, number, top, slab)
			if p.gated {
				matmul.Activate(p.activation, values, w.spare.Take(int64(len(values))))
				vec.Mul(values, values, w.block(c.Memory, &p, 1, top, slab))
			}
			if p.residual.Present() {
				vec.Add(values, values, w.Read(w.spare.Take(int64(len(values))), part(p.residual)))
			}
			w.Store(part(p.out), values)
		})
		first += n
	}
	a.finish()
	return c.err
}
