package reduce

import (
	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/tensor"
)

// shortRow is the length below which rows are combined side by side, since one alone would fill few vectors.
const shortRow = 16

// combination returns how a reduction joins two runs of partial results, and how it reduces one run.
func combination[T vec.Number](name string) (join func(dst, a, b []T), reduce func([]T) T) {
	switch name {
	case "amax":
		return vec.Maximum[T], vec.Greatest[T]
	case "amin":
		return vec.Minimum[T], vec.Least[T]
	}
	return vec.Add[T], vec.Sum[T]
}

// combine sets each result to the sum or an extreme of a row of x, or of its products with y if there is one.
func (p *pass[T]) combine(w *worker[T], results []T, x, y cpu.Matrix) {
	length := int(x.Cols)
	sideBySide := p.bands.Transposed || length < shortRow
	if sideBySide {
		x, y = x.Transposed(), y.Transposed()
	}
	inPlace := y.Type == tensor.Invalid && cpu.HasRuns[T](x)
	if inPlace && sideBySide && x.Row != x.Cols*x.Type.Size() {
		copy(results, vec.Halve(p.join, w.x[:], w.halveLines(p.join, x), length-length/2, len(results)))
		return
	}
	if inPlace && !sideBySide {
		for row := range results {
			results[row] = p.reduce(vec.View[T](x.At(int64(row), 0), length))
		}
		return
	}
	run := w.converter.Read(w.x[:], x)
	if y.Type != tensor.Invalid {
		vec.Mul(w.x[:len(run)], run, w.converter.Read(w.y[:], y))
		run = w.x[:len(run)]
	}
	if sideBySide {
		copy(results, vec.Halve(p.join, w.y[:], run, length, len(results)))
		return
	}
	for row := range results {
		results[row] = p.reduce(run[row*length:][:length])
	}
}

// halveLines takes the first step of [vec.Halve] from a matrix's rows, where they lie.
func (w *worker[T]) halveLines(op func(dst, a, b []T), m cpu.Matrix) []T {
	line := func(i int64) []T { return vec.View[T](m.At(i, 0), int(m.Cols)) }
	half, rest := m.Rows/2, m.Rows-m.Rows/2
	for i := range half {
		op(w.x[i*m.Cols:][:m.Cols], line(i), line(i+rest))
	}
	if half < rest {
		copy(w.x[half*m.Cols:], line(half))
	}
	return w.x[:]
}
