package experts

import (
	"slices"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

var (
	groupedParams = slices.Concat([]ops.Param{input}, layerParams("weight", "bias"), []ops.Param{offsetsParam})
	offsetsParam  = ops.Param{Name: "offsets", Types: indices}
)

// GroupedLinear multiplies the rows of x from offsets[e] to offsets[e+1] by expert e. Other rows give zeros.
var GroupedLinear = ops.Register(&ops.Op{
	Name: "grouped_linear", Family: family, Params: groupedParams, Variants: variants,
	Results:  []ops.Result{{Name: "out"}},
	Autocast: []string{"x", "weight", "bias"},
	Tokens:   []string{"x"},
	Refine: func(args []ops.Arg, spec *ops.Spec) error {
		g, err := readGrouped(args)
		if err != nil {
			return err
		}
		rows := g.x.Shape[0]
		out := tensor.Dense(g.x.Type, tensor.Shape{rows, g.n}, nil)
		spec.Results, spec.Flops, spec.Bytes = []tensor.Layout{out}, 2*out.Count()*g.k, g.x.Bytes()+g.bytesOf(rows)+out.Bytes()
		return nil
	},
	GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		g, _ := readGrouped(args)
		return g.planGPU(b, out[0])
	},
	CPU: func(args []ops.Arg, out []ops.View) ops.Task {
		g, _ := readGrouped(args)
		return func(m ops.Memory) error { return g.onCPU(m, out[0]) }
	},
	Samples: func(add func(...ops.Arg)) {
		t := tensor.BFloat16
		add(slices.Concat([]ops.Arg{samples.Array(t, 16384, 2048)}, sampleLayer(t, 8, 4096, 2048, 0), []ops.Arg{samples.Array(tensor.Int32, 9)})...)
	},
})

type grouped struct {
	layer
	x, offsets ops.View
}

func readGrouped(args []ops.Arg) (g grouped, err error) {
	g.x, g.offsets = args[0].View, args[5].View
	if g.layer, err = readLayer(g.x, groupedParams[1:], args[1:]); err != nil {
		return g, err
	}
	if g.x.Rank() != 2 || g.x.Shape[1] != g.k || g.x.Shape[0] > maxSide {
		return g, fault.New(fault.Value, "x has shape %v and weight has shape %v, but x must be (rows, %d), with at most 2^30 rows", g.x.Shape, g.shape(), g.k)
	}
	if !slices.Equal(g.offsets.Shape, tensor.Shape{g.experts + 1}) {
		return g, fault.New(fault.Value, "offsets has shape %v, but must have shape (%d,) for %d experts", g.offsets.Shape, g.experts+1, g.experts)
	}
	return g, nil
}

// WeightGradient gives gradᵀ x over each expert's rows.
var WeightGradient = ops.Register(&ops.Op{
	Name: "grouped_weight_gradient", Family: family, Internal: true, Variants: variants,
	Params:  []ops.Param{{Name: "grad", Types: tensor.Floats}, {Name: "x", Like: "grad"}, offsetsParam, countParam},
	Results: []ops.Result{{Name: "weight_grad", Like: "grad", ZeroIfEmpty: []string{"x"}}},
	Shapes:  "grad[rows,n] x[rows,k] offsets[count+1] -> [count,n,k]",
	Refine: func(args []ops.Arg, spec *ops.Spec) error {
		spec.Flops = 2 * args[0].Count() * args[1].Shape[1]
		return checkSides(args[0].Shape, spec.Results[0].Shape)
	},
	GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		return gradient{args[0].View, args[1].View, args[2].View, out[0]}.planGPU(b)
	},
	CPU: func(args []ops.Arg, out []ops.View) ops.Task {
		return gradient{args[0].View, args[1].View, args[2].View, out[0]}.onCPU
	},
	Samples: func(add func(...ops.Arg)) {
		t := tensor.BFloat16
		add(samples.Array(t, 65536, 1536), samples.Array(t, 65536, 2048), samples.Array(tensor.Int32, 129), samples.Setting(128))
	},
})

type gradient struct{ grad, x, offsets, out ops.View }

func checkSides(shapes ...tensor.Shape) error {
	for _, shape := range shapes {
		if slices.Max(shape) > maxSide {
			return fault.New(fault.Value, "an array has shape %v, but each axis must be at most 2^30 long", shape)
		}
	}
	return nil
}
