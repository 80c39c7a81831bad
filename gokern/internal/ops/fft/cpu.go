package fft

import (
	"math"
	"slices"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// grainPoints take about as long to transform as a thread does to wake.
const grainPoints = 1 << 15

// runCPU transforms one axis at a time, in float64. The first pass goes from x to out, and a second stays there.
func (j job) runCPU(out, x cpu.Array) error {
	axes := j.axes
	if len(axes) == 2 { // a transform of one point changes nothing
		if i := slices.IndexFunc(axes, func(axis int) bool { return j.lengths[axis] == 1 && x.Shape[axis] == 1 }); i >= 0 && j.kind == ops.ComplexToComplex {
			axes = axes[1-i:][:1]
		}
	}
	for i, axis := range axes {
		to, from := out, x
		for _, later := range axes[i+1:] { // its padding is left to its own pass
			kept := min(x.Shape[later], out.Shape[later])
			to, from = to.Slice(later, 0, kept), from.Slice(later, 0, kept)
		}
		if err := j.pass(to, from, axis); err != nil {
			return err
		}
		x = to
	}
	return nil
}

// pass transforms each line along an axis, on all cores. The arrays' other axes have the same lengths.
func (j job) pass(out, x cpu.Array, axis int) error {
	n, s, walk := j.lengths[axis], out.Scope, tensor.NewWalk(out.Without(axis), x.Without(axis))
	if walk.Shape.Count() == 0 {
		return nil
	}
	// A task takes a few lines along the walk's innermost loop.
	row, apart := int64(1), [2]int64{}
	if inner := len(walk.Shape) - 1; inner >= 0 {
		row, apart = walk.Shape[inner], [2]int64{walk.Strides[0][inner], walk.Strides[1][inner]}
	}
	near := func(apart int64, a cpu.Array) bool {
		return max(apart, -apart) < min(max(a.Strides[axis], -a.Strides[axis]), 64)
	}
	shape := newShape(int(n), j.kind != ops.ComplexToComplex, row, near(apart[0], out) || near(apart[1], x))
	each, scale := int64(shape.lines), math.Pow(float64(n), -j.power)
	tasks := ops.CeilDiv(row, each)
	take := func() *worker { return workers.take(s, shape) }
	idle, err := cpu.ParallelIn(shape.bytes(), walk.Shape.Count()/row*tasks, grainPoints/(n*each), take, func(w *worker, lo, hi int64) {
		for task := lo; task < hi; task++ {
			first := task % tasks * each
			to, from := offsets(walk, task/tasks*row+first)
			linesOf := func(a cpu.Array, offset, apart int64) lines {
				line := cpu.Line{Data: unsafe.Add(a.Data, offset*ops.Bit(a.Shape[axis] > 0)), Type: a.Type, Stride: a.Strides[axis]}
				return lines{line, apart, int(min(each, row-first)), int(a.Shape[axis])}
			}
			w.run(s, j.fourier, linesOf(out, to, apart[0]), linesOf(x, from, apart[1]), scale)
		}
	})
	for _, w := range idle {
		workers.give(w)
	}
	return err
}

// offsets returns where a walk's two arrays keep the element with the given number.
func offsets(w tensor.Walk, number int64) (first, second int64) {
	for axis, size := range slices.Backward(w.Shape) {
		first, second = first+number%size*w.Strides[0][axis], second+number%size*w.Strides[1][axis]
		number /= size
	}
	return first, second
}
