package blur

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"gokern/gokern/internal/cpu/cputest"
	"gokern/gokern/internal/tensor"
)

func TestCPUAgainstExactArithmetic(t *testing.T) {
	rng := cputest.Rand()
	for _, shape := range cputest.Shapes {
		for _, dtype := range tensor.DTypes {
			if len(shape) == 0 {
				continue
			}
			axis, result := rng.IntN(len(shape)), tensor.Promote(dtype, tensor.Int32)
			x, out := cputest.Random(rng, dtype, shape), cputest.New(cputest.RandomLayout(rng, result, shape))
			if result == dtype && rng.IntN(2) == 0 {
				out = cputest.New(x.Layout)
			}
			at := func(index []int64, shift int64) cputest.Value {
				index = slices.Clone(index)
				if index[axis] += shift; index[axis] < 0 || index[axis] >= shape[axis] {
					return cputest.Value{Type: result.Compute()}
				}
				return x.Get(index).To(result.Compute())
			}
			out.Check(t, blurCPU(out.Array, x.Array, axis), func(i []int64) cputest.Value {
				return cputest.Add(cputest.Add(at(i, -1), at(i, 0)), at(i, 1)).To(result)
			}, x.Array)
		}
	}
}

func TestCPUKnownResults(t *testing.T) {
	minusZero, shape := math.Copysign(0, -1), tensor.Shape{2, 3}
	x := cputest.Of(tensor.Float32, shape, 2, 3, 5, minusZero, minusZero, minusZero)
	out := cputest.Dense(tensor.Float32, shape...)
	out.Check(t, blurCPU(out.Array, x.Array, 1), cputest.Of(tensor.Float32, shape, 5, 10, 8, 0, minusZero, 0).Get)
}

func TestCPUReversedArrays(t *testing.T) {
	layout := tensor.Layout{Type: tensor.Int32, Shape: tensor.Shape{3, 2}, Strides: []int64{-8, -4}}
	x, out := cputest.New(layout), cputest.New(layout)
	for index := range cputest.Indices(layout.Shape) {
		x.Set(index, cputest.Integer(tensor.Int32, 1<<(2*index[0]+index[1])))
	}
	out.Check(t, blurCPU(out.Array, x.Array, 0), cputest.Of(tensor.Int32, layout.Shape, 5, 10, 21, 42, 20, 40).Get)
}

func BenchmarkCPU(b *testing.B) {
	for _, shape := range []tensor.Shape{{256}, {1 << 24}, {4096, 4096}, {1 << 22, 4}} {
		x, out := cputest.Dense(tensor.Float32, shape...), cputest.Dense(tensor.Float32, shape...)
		for axis := range shape {
			cputest.Benchmark(b, fmt.Sprint(shape, axis), func() error { return blurCPU(out.Array, x.Array, axis) }, x, out)
		}
	}
}
