package rows

import (
	"sync"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
)

// tinyRow is the length up to which rows fill so few vectors that many are taken side by side.
const tinyRow = 12

// tinyWorker is one goroutine's memory. It computes in float64.
type tinyWorker struct {
	cpu.Converter[float64]
	shifted, terms, folded cpu.Buffer[float64]
}

var tinyWorkers sync.Pool

// tinySoftmaxCPU is [softmaxCPU] for such rows. A line holds one element of each row.
func tinySoftmaxCPU(out, x cpu.Array, axis int, log bool) error {
	const mostElements = 1536 // keep the buffers in the first-level cache
	bands, height := cpu.NewBands(axis, out, x), mostElements/out.Shape[axis]&^15
	return cpu.Each(bands.Scope(), &tinyWorkers, bands.Count, bands.Grain(1), func(w *tinyWorker, band int64) {
		parts := bands.Tile(band, 0)
		for row := int64(0); row < parts[0].Rows; row += height {
			w.softmax(parts[0].Part(row, 0, height, tinyRow).Transposed(), parts[1].Part(row, 0, height, tinyRow).Transposed(), log)
		}
	})
}

func (w *tinyWorker) softmax(out, x cpu.Matrix, log bool) {
	lines, terms := w.Load(w.shifted.Take(x.Rows*x.Cols), x), w.terms.Take(x.Rows*x.Cols)
	folded := w.folded.Take((x.Rows + 1) / 2 * x.Cols)
	perRow := folded[:x.Cols]
	fold := func(op func(dst, a, b []float64), run []float64) {
		copy(perRow, vec.Halve(op, folded, run, int(x.Rows), len(perRow)))
	}
	apply := func(op func(dst, a, b []float64), run []float64) {
		for at := 0; at < len(run); at += len(perRow) {
			op(run[at:][:len(perRow)], run[at:], perRow)
		}
	}
	fold(vec.Maximum, lines)
	vec.Affine(perRow, perRow, 0, -1, 0)
	apply(vec.Add, lines)
	vec.Exp(terms, lines)
	if fold(vec.Add, terms); log {
		vec.Log(perRow, perRow)
		vec.Affine(perRow, perRow, 0, -1, 0)
		apply(vec.Add, lines)
		w.Store(out, lines)
		return
	}
	for row, sum := range perRow {
		perRow[row] = 1 / sum
	}
	apply(vec.Mul, terms)
	w.Store(out, terms)
}
