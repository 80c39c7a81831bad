package reduce

import (
	"math"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/tensor"
)

const (
	shortRow = 128 // shorter rows of integers are combined side by side, since one alone would fill few vectors
	longRow  = 768 // a shorter row of floats does not repay being halved
)

// combination returns how a reduction joins two runs of its partial results.
func combination[T vec.Number](name string) func(dst, a, b []T) {
	switch name {
	case "amax":
		return vec.Maximum[T]
	case "amin":
		return vec.Minimum[T]
	}
	return vec.Add[T]
}

// combine sets each result to the sum or an extreme of a row of x, or of its products with y if there is one.
func (w *worker[T]) combine(name string, results []T, x, y cpu.Matrix, transposed bool) {
	op, length, sideBySide, floats := combination[T](name), int(x.Cols), 1, x.Type.IsFloat()
	if transposed = transposed || length == 1 || (length < shortRow && !floats); transposed {
		x, y, sideBySide = x.Transposed(), y.Transposed(), len(results)
	}
	if y.Type == tensor.Invalid && cpu.HasRuns[T](x) && x.Row != x.Cols*x.Type.Size() {
		if sideBySide > 1 {
			copy(results, halve(op, w.x[:], w.halveLines(op, x), length-length/2, sideBySide))
			return
		}
		if !transposed && length >= longRow {
			for row := range results {
				results[row] = halve(op, w.x[:], vec.View[T](x.At(int64(row), 0), length), length, 1)[0]
			}
			return
		}
	}
	run := w.converter.Read(w.x[:], x)
	if y.Type != tensor.Invalid {
		vec.Mul(w.x[:len(run)], run, w.converter.Read(w.y[:], y))
		run = w.x[:len(run)]
	}
	if floats && !transposed && length < longRow {
		if vec.TypeOf[T]() == tensor.Float32 {
			combineRows(name, viewAs[float32](results), viewAs[float32](run), viewAs[float32](w.y[:]), &w.numbers)
		} else {
			combineRows(name, viewAs[float64](results), viewAs[float64](run), viewAs[float64](w.y[:]), &w.numbers)
		}
		return
	}
	for first := 0; first < len(results); first += sideBySide {
		copy(results[first:], halve(op, w.y[:], run[first*length:], length, sideBySide))
	}
}

func viewAs[F vec.Float, T vec.Number](run []T) []F {
	return vec.View[F](unsafe.Pointer(&run[0]), len(run))
}

// combineRows is combine for rows of floats that follow one another.
func combineRows[T vec.Float](name string, results, run, spare []T, numbers *[2][cpu.BandRows]float64) {
	length, found, squares := len(run)/len(results), numbers[0][:len(results)], numbers[1][:len(results)]
	if vec.MomentsOfRows(found, squares, run, length, nil); name == "amax" || name == "amin" {
		sign := 1.0
		if name == "amin" {
			sign = -1
			vec.Affine(spare[:len(run)], run, 0, sign, 0)
			run = spare
		}
		vec.MaxOfRows(found, run, length)
		for row, square := range squares {
			if found[row] *= sign; math.IsNaN(square) { // which the maximum passes over
				found[row] = square
			}
		}
	}
	vec.Convert(vec.TypeOf[T](), unsafe.Pointer(&results[0]), tensor.Float64, unsafe.Pointer(&found[0]), len(found))
}

// halveLines takes the first step of [halve] from a matrix's rows, where they lie.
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
