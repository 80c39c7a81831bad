package blur

import (
	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/tensor"
)

var (
	cpuSum = cpu.Kernels{
		Int32: sumRuns[int32], Int64: sumRuns[int64], Float32: sumRuns[float32], Float64: sumRuns[float64],
	}
	// The padding is really added, because -0 + 0 is not -0.
	cpuPadding = cpu.Scalar(new(float64))
)

// blurCPU sets out[i] to (x[i-1] + x[i]) + x[i+1] along axis, with +0 outside. out must not overlap x.
//
// It is an elementwise sum of three shifted views, once for the interior and once for each end, so
// it follows the order of memory whichever the axis is.
func blurCPU(out, x cpu.Array, axis int) error {
	n := x.Shape[axis]
	if n == 1 {
		return cpuSum.Map(out, []cpu.Array{cpuPadding, x, cpuPadding})
	}
	if n > 2 {
		if err := blurInterior(out, x, axis); err != nil {
			return err
		}
	}
	first := []cpu.Array{cpuPadding, x.Select(axis, 0), x.Select(axis, 1)}
	if err := cpuSum.Map(out.Select(axis, 0), first); err != nil {
		return err
	}
	last := []cpu.Array{x.Select(axis, n-2), x.Select(axis, n-1), cpuPadding}
	return cpuSum.Map(out.Select(axis, n-1), last)
}

// blurInterior writes all of out but the two ends of axis, where it may leave anything.
func blurInterior(out, x cpu.Array, axis int) error {
	shift := int64(1)
	// Arrays that flatten are summed straight across the ends of their lines: one long run is much
	// faster than many short ones.
	if x.Rank() > 1 {
		if walk := tensor.NewWalk(out.Layout, x.Layout); walk.Rank() == 1 {
			shift, axis = out.Strides[axis]/walk.Inner(0), 0
			out.Shape, out.Strides = walk.Shape, walk.Strides[0]
			x.Shape, x.Strides = walk.Shape, walk.Strides[1]
		}
	}
	n := x.Shape[axis]
	in := []cpu.Array{x.Slice(axis, 0, n-2*shift), x.Slice(axis, shift, n-shift), x.Slice(axis, 2*shift, n)}
	return cpuSum.Map(out.Slice(axis, shift, n-shift), in)
}

func sumRuns[T vec.Number](dst []T, in cpu.Runs[T]) {
	vec.Add(dst, in[0], in[1])
	vec.Add(dst, dst, in[2])
}
