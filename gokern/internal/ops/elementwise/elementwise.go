// Package elementwise holds the operations that apply a formula to each element, and the kernels that do so for arrays of
// any strides.
package elementwise

import (
	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

const family = "elementwise"

// Add is a + b.
var Add = ops.Register(arithmetic{
	name: "add", operands: []string{"a", "b"}, form: form{"Add", addCPU},
	variants: []textbook{
		{name: "f32", only: tensor.Float32, width: 1},
		{name: "f32x4", only: tensor.Float32, width: 4},
		{name: "f16x2", only: tensor.Float16, width: 2},
		{name: "f16x8", only: tensor.Float16, width: 8},
	},
	samples: func(add func(...ops.Arg)) {
		for _, t := range tensor.DTypes {
			for _, x := range samples.Layouts(t, 64, 256) {
				add(x, samples.Array(t, x.Shape...))
			}
			add(samples.Array(t, 1<<32, 255), samples.Array(t, 255))
		}
		add(samples.Array(tensor.Float32, 2, 1, 2, 1, 2, 1, 8), samples.Array(tensor.Float32, 3, 1, 3, 1, 3, 1))
	},
}.op())

// Mul is a * b.
var Mul = ops.Register(arithmetic{
	name: "mul", operands: []string{"a", "b"}, form: form{"Mul", mulCPU},
	samples: func(add func(...ops.Arg)) {
		for _, t := range tensor.DTypes {
			x := samples.Array(t, 64, 256)
			add(x, ops.Constant(2))
			add(x, x.With(tensor.Dense(t, x.Shape, []int{1, 0})).AsArg())
		}
	},
}.op())

// Saxpy is alpha * x + y, fused.
var Saxpy = ops.Register(arithmetic{
	name: "saxpy", operands: []string{"alpha", "x", "y"}, form: form{"Saxpy", saxpyCPU}, types: tensor.Floats,
	variants: []textbook{{name: "naive", width: 1}, {name: "grid_stride", width: 1, gridStride: true}},
	samples: func(add func(...ops.Arg)) {
		for _, t := range tensor.Floats {
			x := samples.Array(t, 64, 256)
			add(ops.Constant(2), x, x)
		}
	},
}.op())

var castTypes = tensor.DTypes.And(tensor.Float8s...)

// Astype is x in another type.
var Astype = ops.Register(&ops.Op{
	Name: "astype", Family: family, InPlace: true,
	Params:  []ops.Param{{Name: "x", Types: castTypes}, {Name: "dtype", Role: ops.DType, Types: castTypes}},
	Results: []ops.Result{{Name: "out", Like: "dtype", Order: []string{"x"}}},
	Shapes:  "x[*shape] -> [*shape]",
	Refine: func(_ []ops.Arg, spec *ops.Spec) error {
		spec.Split = &ops.Split{}
		return nil
	},
	GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		Map{Name: "astype", Formula: "Identity", Compute: out[0].Type}.Plan(b, out[0], args[0])
		return nil
	},
	CPU: func(args []ops.Arg, out []ops.View) ops.Task {
		return func(m ops.Memory) error { return cpu.Convert(m.Array(out[0]), m.Array(args[0].View)) }
	},
	Samples: func(add func(...ops.Arg)) {
		for _, from := range tensor.DTypes {
			for _, to := range tensor.DTypes {
				add(samples.Array(from, 64, 256), samples.Text(to.String()))
			}
		}
		add(samples.Array(tensor.BFloat16, 64, 256), samples.Text(tensor.Float8E4M3.String()))
		add(samples.Array(tensor.Float8E4M3, 64, 256), samples.Text(tensor.Float8E5M2.String()))
	},
})
