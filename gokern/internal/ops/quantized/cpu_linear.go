package quantized

import (
	"sync"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/tensor"
)

// One goroutine multiplies a block of x's rows by a slab, decoding a step of it at a time. A step's terms are summed from
// zero, the steps of a leaf one after another and the leaves as a tree, whatever the rows. So a row's bits do not depend on
// its batch.

const (
	maxBlockRows  = 32 * vec.TileRows // enough to hide the decoding
	blockElements = 1 << 22           // of x, unless one tile's rows have more
	leafColumns   = 32 * stepColumns
	looseRows     = 3 // after the last whole tile are multiplied singly, with the same bits

	rowsPerDecode = 32 // that can be multiplied by a weight in the time that it takes to decode
)

// Idle workers, by the type that they compute in.
var workers32, workers64 sync.Pool

func (j job) onCPU(m ops.Memory) error {
	if j.out.Type == tensor.Float64 {
		return multiply[float64](&j, m, &workers64)
	}
	return multiply[float32](&j, m, &workers32)
}

func wholeTiles(rows int64) int64 { return ops.CeilDiv(rows, vec.TileRows) * vec.TileRows }

func multiply[T vec.Float](j *job, m ops.Memory, workers *sync.Pool) error {
	k, slabs, order := j.w.k, j.w.slabs(), j.w.columnsOf(m)
	height := min(maxBlockRows, max(blockElements/max(k, 1), 1))
	height = wholeTiles(ops.CeilDiv(j.m(), ops.CeilDiv(j.m(), height)))
	down, cost := ops.CeilDiv(j.m(), height), slabRows*(k+1)*(1+height/rowsPerDecode)
	types := []tensor.DType{vec.TypeOf[T]()}
	if j.x.Type.IsFloat() {
		types = []tensor.DType{j.x.Type, types[0]}
	}
	work := func(w *worker[T], lo, hi int64) {
		d := j.w.newDecoder(types...)
		for number := lo; number < hi; number++ {
			m.Scope.Check()
			matrix, top := number/slabs/down, number/slabs%down*height
			out := m.Matrix(j.out, matrix).Part(top, number%slabs*slabRows, height, slabRows)
			if k > 0 && (number == lo || number%slabs == 0) {
				w.loadBlock(j, m, order, matrix, top, out.Rows)
			}
			s := j.w.slab(m, matrix*slabs+number%slabs)
			acc := w.multiply(d, s, out.Rows)
			spare := w.spare.Take(int64(len(acc)))
			add := func(v ops.View) {
				if present(v) {
					vec.Add(acc, acc, w.Read(spare, m.Matrix(v, matrix).Part(top, s.top, height, slabRows)))
				}
			}
			add(j.bias)
			matmul.Activate(j.activation, acc, spare)
			add(j.residual)
			w.Store(out, acc)
		}
	}
	tasks, grain := batch(j.out).Count()*down*slabs, grainWeights/cost
	if k*vec.TileRows > blockElements { // too much for a worker that is kept
		spare := k + columns(j.xScales)
		_, err := cpu.ParallelIn((height*k+spare)*vec.TypeOf[T]().Size(), tasks, grain, func() *worker[T] {
			return &worker[T]{rows: cpu.Make[T](m.Scope, height*k), spare: cpu.Make[T](m.Scope, spare)}
		}, work)
		return err
	}
	return cpu.Parallel(tasks, grain, func(lo, hi int64) {
		w, ok := workers.Get().(*worker[T])
		if !ok {
			w = new(worker[T])
		}
		defer workers.Put(w)
		work(w, lo, hi)
	})
}

// worker is one goroutine's memory.
type worker[T vec.Float] struct {
	cpu.Converter[T]
	block              []T // of x: step after step, each with whole tiles of rows
	rows, panel, spare cpu.Buffer[T]
	acc                cpu.Tree[T]
}

// loadBlock takes rows of x in the order of the stored columns.
func (w *worker[T]) loadBlock(j *job, m ops.Memory, order []int64, matrix, top, height int64) {
	k, padded := j.w.k, wholeTiles(height)
	w.block = w.rows.Take(padded * k)
	cpu.Clear(m.Scope, w.block)
	if order == nil && !present(j.xScales) && j.x.Type.IsFloat() {
		x := m.Matrix(j.x, matrix)
		for start := int64(0); start < k; start += stepColumns {
			m.Scope.Check()
			w.Load(w.block[start*padded:], x.Part(top, start, height, stepColumns))
		}
		return
	}
	for i := range height {
		row := w.loadRow(j, m, matrix, top+i)
		for start := int64(0); start < k; start += stepColumns {
			m.Scope.Check()
			depth := min(stepColumns, k-start)
			to := w.block[start*padded+i*depth:][:depth]
			if order == nil {
				copy(to, row[start:])
				continue
			}
			for stored := range to {
				to[stored] = row[order[start+int64(stored)]]
			}
		}
	}
}

// loadRow returns a row of x, times its scales.
func (w *worker[T]) loadRow(j *job, m ops.Memory, matrix, number int64) []T {
	k := j.w.k
	buffer := w.spare.Take(k + columns(j.xScales))
	x, row := m.Matrix(j.x, matrix).Part(number, 0, 1, k), buffer[:k]
	var scales []T
	if present(j.xScales) {
		scales = w.LoadRow(m.Scope, buffer[k:], m.Matrix(j.xScales, matrix).Part(number/j.xRows, 0, 1, k))
	}
	for lo, hi := range cpu.Steps(m.Scope, k) {
		if x.Type == tensor.Int8 {
			for column := lo; column < hi; column++ {
				row[column] = T(*(*int8)(x.At(0, column)))
			}
		} else {
			w.Load(row[lo:], x.Part(0, lo, 1, hi-lo))
		}
		for column := lo; column < hi && len(scales) > 0; {
			group := column / j.xGroup
			for scale, end := scales[group], min((group+1)*j.xGroup, hi); column < end; column++ {
				row[column] *= scale
			}
		}
	}
	return row
}

// columnStarts are those of a panel.
var columnStarts = func() (starts [stepColumns]int64) {
	for column := range starts {
		starts[column] = int64(column) * slabRows
	}
	return starts
}()

// multiply returns the block times the slab's transpose, row after row. It lasts until the next call.
func (w *worker[T]) multiply(d decoder, s slab, height int64) []T {
	padded, tileColumns, panel := wholeTiles(height), cpu.TileCols[T](), w.panel.Take(panelSize)
	tiled := wholeTiles(max(height-looseRows, 0))
	acc := w.acc.Sum(padded*slabRows, s.k, leafColumns, func(acc []T, lo, hi int64) {
		for start := lo; start < hi; start += stepColumns {
			d.decode(unsafe.Pointer(&panel[0]), s, start)
			depth := min(stepColumns, s.k-start)
			for row := tiled; row < height; row++ {
				vec.AddTaps(acc[row*slabRows:][:slabRows], panel, columnStarts[:depth], columnStarts[depth-1], w.block[start*padded+row*depth:])
			}
			for row := int64(0); row < tiled; row += vec.TileRows {
				for column := int64(0); column < s.height; column += tileColumns {
					vec.Product(acc[row*slabRows+column:], slabRows, w.block[start*padded+row*depth:], panel[column:], slabRows, int(depth))
				}
			}
		}
	})
	for row := int64(1); row < height && s.height < slabRows; row++ {
		copy(acc[row*s.height:], acc[row*slabRows:][:s.height])
	}
	return acc[:height*s.height]
}
