package reduce

import (
	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/tensor"
)

// shortRow is the length below which rows are summed side by side, since one alone would fill few vectors.
const shortRow = 128

// combine sets each result to the sum, or another combination, of a row of x, or of its products with y if there is one.
func (w *worker[T]) combine(op func(dst, a, b []T), results []partial[T], x, y cpu.Matrix, transposed bool) {
	length, sideBySide := int(x.Cols), 1
	if transposed || length < shortRow {
		x, y, sideBySide = x.Transposed(), y.Transposed(), len(results)
	}
	run := w.converter.Read(w.x[:], x)
	if y.Type != tensor.Invalid {
		vec.Mul(w.x[:len(run)], run, w.converter.Read(w.y[:], y))
		run = w.x[:len(run)]
	}
	for first := 0; first < len(results); first += sideBySide {
		for i, sum := range halve(op, w.y[:], run[first*length:], length, sideBySide) {
			results[first+i].value = sum
		}
	}
}

// halve combines the n lines of a run, each of the given width. It joins the later half to the earlier until one
// line is left, so a term of a sum meets only log n roundings.
func halve[T vec.Number](op func(dst, a, b []T), buffer, run []T, n, width int) []T {
	for n > 1 {
		half, rest := n/2*width, (n-n/2)*width
		op(buffer[:half], run, run[rest:])
		copy(buffer[half:rest], run[half:])
		run, n = buffer, n-n/2
	}
	return run[:width]
}
