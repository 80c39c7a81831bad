package loss

import (
	"slices"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// ScaleGradient multiplies one of [WithGradients]'s by the loss's own, and rounds it to dtype.
var ScaleGradient = ops.Register(&ops.Op{
	Name: "scale_gradient", Family: "loss", Internal: true, InPlace: true,
	Params: []ops.Param{
		{Name: "gradient", Types: tensor.Floats}, {Name: "factor", Types: grad.Types, Apart: true}, {Name: "dtype", Role: ops.DType, Types: tensor.Floats},
	},
	Results: []ops.Result{{Name: "out", Like: "dtype"}},
	Shapes:  "gradient[*shape] factor[] -> [*shape]",
	Refine: func(args []ops.Arg, _ *ops.Spec) error {
		if wanted := args[0].Type.Compute(); args[1].Type != wanted {
			return fault.New(fault.Type, "factor is %v, but must be %v", args[1].Type, wanted)
		}
		return nil
	},
	GPU: planScale,
	CPU: func(args []ops.Arg, out []ops.View) ops.Task {
		return func(m ops.Memory) error {
			h, product := newOnCPU(m), out[0]
			if product.Type != args[0].Type {
				product = h.scratch(args[0].Type, product.Shape...)
			}
			if h.do(elementwise.Mul.CPU(args[:2], []ops.View{product})); product.Type != out[0].Type {
				h.copy(out[0], product)
			}
			return h.err
		}
	},
	Samples: func(add func(...ops.Arg)) {
		add(samples.Array(tensor.BFloat16, 128256, 2048), samples.Array(tensor.Float32), samples.Text("bfloat16"))
	},
})

func planScale(b *ops.Builder, args []ops.Arg, results []ops.View) error {
	out, gradient := results[0], args[0].View
	isDense := func(v ops.View) bool {
		return v.Phase == 0 && slices.Equal(v.Strides, tensor.Dense(v.Type, v.Shape, nil).Strides)
	}
	if !isDense(out) || !isDense(gradient) {
		product, err := b.Call(elementwise.Mul, nil, args[0], args[1])
		if err == nil {
			elementwise.Copy(b, out, product[0])
		}
		return err
	}
	const threads = 256
	vector := min(ops.Alignment/out.Type.Size(), out.Count()&-out.Count())
	vectors := out.Count() / vector
	b.Launch(ops.Kernel{
		Name: "scale_gradient_" + out.Type.Short(), Header: "loss/scale.cuh", Design: "ScaleGradient",
		Config: ops.Config{"Element": gradient.Type, "Out": out.Type, "Threads": threads, "VectorWidth": vector},
	}, ops.Grid(min(vectors, 4*b.GPU.SMs*b.GPU.ThreadsPerSM), threads, threads),
		new(ops.Params).Address("out", out).Address("gradient", gradient).Address("factor", args[1].View).Int("vectors", vectors))
	return nil
}
