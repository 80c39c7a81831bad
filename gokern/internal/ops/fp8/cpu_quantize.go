package fp8

import (
	"math"
	"sync"
	"sync/atomic"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
)

// The CPU goes through x twice, in tiles: for each block's largest magnitude, and then for the codes.

const (
	tileRows, tileColumns = 8, 8 * blockSide
	grainElements         = 1 << 15
)

// scaleOf returns that of a block whose largest magnitude has those bits, as kernels/fp8/quantizer.cuh does.
func scaleOf(f *vec.FP8, largest uint32) float32 {
	if largest >= 0x7f800000 {
		return float32(math.NaN())
	}
	return max(math.Float32frombits(largest)/f.Largest, 0x1p-126)
}

type quantizingWorker struct {
	cpu.Converter[float32]
	values [tileRows * tileColumns]float32
}

var quantizingWorkers sync.Pool

// run is the part of a row that lies in one tile and one block, and where it starts.
type run struct {
	values              []float32
	matrix, row, column int64
	block               [2]int64
}

// eachRun visits all of an arranged call's runs, on all cores.
func (q quantizing) eachRun(m ops.Memory, visit func(r run)) error {
	height, width := q.x.Shape[1], q.x.Shape[2]
	down, across, sides := ops.CeilDiv(height, tileRows), ops.CeilDiv(width, tileColumns), q.sides()
	grain := grainElements / (min(height, tileRows) * min(width, tileColumns))
	return cpu.Each(m.Scope, &quantizingWorkers, q.x.Shape[0]*down*across, grain, func(w *quantizingWorker, number int64) {
		matrix, top, left := number/across/down, number/across%down*tileRows, number%across*tileColumns
		tile := m.Matrix(q.x, matrix).Part(top, left, tileRows, tileColumns)
		values := w.Read(w.values[:], tile)
		for i := range tile.Rows {
			for j := int64(0); j < tile.Cols; j += sides[1] {
				part := values[i*tile.Cols+j:][:min(sides[1], tile.Cols-j)]
				visit(run{part, matrix, top + i, left + j, [2]int64{(top + i) / sides[0], (left + j) / sides[1]}})
			}
		}
	})
}

// sides returns an arranged call's block, with the lengths of any whole axes.
func (q quantizing) sides() [2]int64 {
	for i, side := range q.block {
		if side == wholeAxis {
			q.block[i] = q.x.Shape[1+i]
		}
	}
	return q.block
}

func (q quantizing) onCPU(m ops.Memory) error {
	c := &onCPU{Memory: m}
	a := &arranger{workspace: c}
	if q = q.unfused(c).arranged(a); c.err != nil {
		return c.err
	}
	format, sides, largest := vec.FP8Of(q.codes.Type), q.sides(), cpu.Make[atomic.Uint32](m.Scope, q.scales.Count())
	largestOf := func(r run) *atomic.Uint32 {
		return &largest[(r.matrix*q.scales.Shape[1]+r.block[0])*q.scales.Shape[2]+r.block[1]]
	}
	c.err = q.eachRun(c.Memory, func(r run) {
		var most uint32
		for _, x := range r.values {
			most = max(most, math.Float32bits(x)&math.MaxInt32)
		}
		for known := largestOf(r); ; {
			if before := known.Load(); before >= most || known.CompareAndSwap(before, most) {
				return
			}
		}
	})
	if c.err != nil {
		return c.err
	}
	c.err = q.eachRun(c.Memory, func(r run) {
		scale, codes := scaleOf(format, largestOf(r).Load()), c.Matrix(q.codes, r.matrix)
		if r.row%sides[0] == 0 && r.column%sides[1] == 0 {
			*(*float32)(c.Matrix(q.scales, r.matrix).At(r.block[0], r.block[1])) = scale
		}
		for j, x := range r.values {
			*(*uint8)(codes.At(r.row, r.column+int64(j))) = format.Saturate(x / scale)
		}
	})
	a.finish()
	return c.err
}
