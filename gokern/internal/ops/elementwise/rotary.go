package elementwise

import (
	"slices"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// Rotary gives x*cos + (-second half of x, first half of x)*sin, with the halves along the last axis. If interleaved,
// each two neighbours are a pair instead. The columns of x beyond those of cos and sin are copied.
var Rotary = ops.Register(rotation("rotary", false))

// RotaryBackward is the transpose of [Rotary]: given the result's gradient as x, it gives that of x.
var RotaryBackward = ops.Register(rotation("rotary_backward", true))

func rotation(name string, transposed bool) *ops.Op {
	return &ops.Op{
		Name: name, Family: family, Internal: transposed,
		Params: []ops.Param{
			{Name: "x", Types: tensor.Floats}, {Name: "cos", Types: tensor.Floats}, {Name: "sin", Types: tensor.Floats},
			{Name: "interleaved", Role: ops.Flag, Optional: true, Default: "None"},
		},
		Results: []ops.Result{{Name: "out", Promoted: true, Order: []string{"x", "cos", "sin"}}},
		Shapes:  "x[...,dim] cos[...,rotated%2] sin[...,rotated] -> [...,dim]",
		Mismatches: map[string]string{
			"rank": "each needs a last dimension", "rotated%2": "the last dimension of cos and sin must be even",
			"rotated": "the last dimensions of cos and sin must be equal", "...": "their other dimensions must broadcast",
		},
		Refine: func(args []ops.Arg, spec *ops.Spec) error {
			if x, cos := args[0].View, args[1].View; width(cos) > width(x) {
				return fault.New(fault.Value, "x has shape %v and cos has shape %v, but cos must be no wider than x", x.Shape, cos.Shape)
			}
			last := spec.Results[0].Rank() - 1
			spec.Flops, spec.Split = 3*spec.Results[0].Count(), &ops.Split{Follows: make([][]int, len(args)), Keeps: []int{last}}
			for i, arg := range args[:3] {
				spec.Split.Follows[i] = append(ops.Broadcasting(arg.Rank()-1, last), ops.Uncut)
			}
			return nil
		},
		GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
			m := Map{Name: name, Formula: "Rotary", Prelude: `#include "elementwise/rotary.cuh"`, Compute: out[0].Type.Compute(), Promoted: true}
			switch rotated, interleaved := width(args[1].View), args[3].Int != 0; {
			case rotated == 0:
				Copy(b, out[0], args[0].With(args[0].BroadcastTo(out[0].Shape)))
			case rotated < width(out[0]) || interleaved:
				m.planRotaryRows(b, out[0], args[:3], interleaved, transposed)
			default:
				parts := rotationParts(args, out[0], transposed)
				m.planPair(b, parts[:6], parts[6].View, parts[7].View)
			}
			return nil
		},
		CPU: func(args []ops.Arg, out []ops.View) ops.Task {
			x, rotated := args[0].With(args[0].BroadcastTo(out[0].Shape)), width(args[1].View)
			parts, rest := rotationParts(args, out[0], transposed), width(x)-rotated
			return func(m ops.Memory) error {
				if rest > 0 {
					err := cpu.Convert(m.Array(columns(out[0], rotated, rest, 1)), m.Array(columns(x, rotated, rest, 1)))
					if err != nil || rotated == 0 {
						return err
					}
				}
				a := arrays(m, parts)
				if err := cpuRotateFirst.Map(a[6], []cpu.Array{a[0], a[2], a[1], a[4]}); err != nil {
					return err
				}
				return cpuRotateSecond.Map(a[7], []cpu.Array{a[1], a[3], a[0], a[5]})
			}
		},
		Samples: func(add func(...ops.Arg)) {
			x, angles, fewer := samples.Array(tensor.BFloat16, 4, 4096, 32, 128), samples.Array(tensor.BFloat16, 4096, 1, 128), samples.Array(tensor.BFloat16, 4096, 1, 64)
			add(x, angles, angles, samples.Setting(0))
			add(x, fewer, fewer, samples.Setting(0))
			add(x, angles, angles, samples.Setting(1))
		},
	}
}

func width(v ops.View) int64 { return v.Shape[v.Rank()-1] }

// columns returns so many of a view's columns, step apart.
func columns(v ops.View, first, count, step int64) ops.View {
	last := v.Rank() - 1
	v = v.With(v.Clone()).Moved(first * v.Strides[last])
	v.Shape[last], v.Strides[last] = count, v.Strides[last]*step
	return v
}

// rotationParts returns the first and then the second elements of the rotated pairs of x, cos, sin and out. The
// transpose is the same formula with those exchanged, in all but sin.
func rotationParts(args []ops.Arg, out ops.View, transposed bool) (parts []ops.Arg) {
	rotated := width(args[1].View)
	apart, step := rotated/2, int64(1)
	if args[3].Int != 0 {
		apart, step = 1, 2
	}
	for i, arg := range append(args[:3:3], out.AsArg()) {
		parts = append(parts, columns(arg.View, 0, rotated/2, step).AsArg(), columns(arg.View, apart, rotated/2, step).AsArg())
		if transposed && i != 2 {
			slices.Reverse(parts[2*i:])
		}
	}
	return parts
}

// planRotaryRows adds the launch of RotaryRows, for x, cos and sin.
func (m Map) planRotaryRows(b *ops.Builder, out ops.View, in []ops.Arg, interleaved, transposed bool) {
	views, half := []ops.View{out}, width(in[1].View)/2
	for _, arg := range in {
		v := columns(arg.View, 0, width(out), 1) // the kernel reads no angle beyond the last
		views = append(views, v.With(v.BroadcastTo(out.Shape)))
	}
	loops := ops.NewLoops(out.Rank()-1, views...)
	loops.Walk, loops.Vector = loops.WithInnermost(loops.Kept), ops.Alignment/out.Type.Size()
	for loops.Access(0) != ops.Aligned || (half<<ops.Bit(interleaved))%loops.Vector != 0 {
		loops.Vector /= 2
	}
	threads := b.Threads(256 + 256*ops.Bit(loops.Vector == 1))
	kernel, params := m.kernel("rows", "RotaryRows", out, "out", loops.Vector, in, []ops.Access{loops.Access(1), loops.Access(2), loops.Access(3)})
	kernel.Header, kernel.Prelude = "elementwise/rotary.cuh", ""
	kernel.Config.With(ops.Config{"Threads": threads, "Rank": loops.KernelRank(), "Index": ops.Index(loops.Iterations()), "Interleaved": interleaved, "Transposed": transposed})
	b.Launch(kernel, ops.Grid(loops.Iterations(), threads, threads), params.Walk("walk", loops).Int("half", half))
}

var (
	cpuRotateFirst  = cpu.Kernels{Float32: rotateRuns[float32](-1), Float64: rotateRuns[float64](-1)}
	cpuRotateSecond = cpu.Kernels{Float32: rotateRuns[float32](1), Float64: rotateRuns[float64](1)}
)

// rotateRuns returns the kernel for in[0]*in[1] + sign*in[2]*in[3].
func rotateRuns[T vec.Float](sign T) func([]T, cpu.Runs[T]) {
	return func(dst []T, in cpu.Runs[T]) {
		partner, sin := in[2][:len(dst)], in[3][:len(dst)]
		for i := range dst {
			dst[i] = sign * partner[i] * sin[i]
		}
		vec.FMA(dst, in[0], in[1], dst)
	}
}
