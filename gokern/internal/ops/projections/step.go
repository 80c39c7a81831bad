package projections

import (
	"slices"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/ops/quantized"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// StepLinear is a linear layer of a decoding step with its neighbours, in one launch. Its arguments are those of
// [MultiLinear], less the precision and with x as a matrix, and then some that may each be None:
//
//	activation                   the two layers are a gate and up, as in [GatedLinear]
//	residual                     is added to the result, which may take its place
//	norm, eps, offset            the layers take rms_norm(x)
//	delta, its norm, eps, offset rms_norm(delta) is first added to x, and that sum is a second result
//
// The kernel reads the layers and the norms' weights while earlier kernels still run, so none of those may write them.
var StepLinear = ops.Register(&ops.Op{
	Name: "step_linear", Family: "projections", Internal: true, InPlace: true,
	Params: slices.Concat([]ops.Param{{Name: "x", Types: tensor.Floats, Apart: true}}, threeLayers,
		[]ops.Param{matmul.ActivationParam, {Name: "residual", Like: "x", Optional: true}}, normParams(""),
		[]ops.Param{{Name: "delta", Like: "x", Optional: true, Apart: true}}, normParams("delta_")),
	Results: []ops.Result{{Name: "out"}, {Name: "sum", If: "delta"}},
	Refine: func(args []ops.Arg, spec *ops.Spec) error {
		s, err := readStep(args)
		if err != nil {
			return err
		}
		if *spec = s.spec(args); s.delta.Present() {
			spec.Results = append(spec.Results, tensor.Dense(s.x.Type, s.x.Shape, nil))
		}
		spec.Split = nil
		return s.checkShapes(spec.Results[0].Shape)
	},
	GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		s, _ := readStep(args)
		return s.planGPU(b, out[0], out[1])
	},
	Serves: servesStep,
	Samples: func(add func(...ops.Arg)) {
		norm := []ops.Arg{samples.Array(tensor.BFloat16, 4096), ops.Constant(1e-6), ops.Constant(1)}
		plain, packed := sampleCalls(4096, 1024, 1024)[0], sampleCalls(14336, 14336)[2]
		fp8, byRows := quantized.SampleFloating(tensor.BFloat16, 4096, 4096, 8, 0)
		add(slices.Concat([]ops.Arg{plain[0], fp8, samples.None, byRows}, make([]ops.Arg, 2*perLayer+2), plain[:1], make([]ops.Arg, 7))...)
		add(slices.Concat(plain, make([]ops.Arg, 2), norm, plain[:1], norm)...)
		add(slices.Concat(packed, make([]ops.Arg, perLayer), []ops.Arg{samples.Text("silu"), samples.None}, norm, make([]ops.Arg, 4))...)
	},
})

func normParams(prefix string) []ops.Param {
	return []ops.Param{
		{Name: prefix + "norm", Like: "x", Optional: true},
		{Name: prefix + "eps", Role: ops.Scalar, Optional: true}, {Name: prefix + "offset", Role: ops.Scalar, Optional: true},
	}
}

type norm struct{ weight, eps, offset ops.Arg }

// step is a call of StepLinear.
type step struct {
	call
	residual, delta ops.Arg
	norm, deltaNorm norm
}

func readStep(args []ops.Arg) (step, error) {
	layers, rest := args[:1+len(threeLayers)], args[1+len(threeLayers):]
	c, err := read(MultiLinear, false, layers)
	c.name, c.activation, c.gated = "step_linear", rest[0], rest[0].Kind != ops.None
	if err == nil && c.gated && (len(c.layers) != 2 || c.layers[0].n != c.layers[1].n) {
		err = fault.New(fault.Value, "activation is given, but needs two layers with as many outputs")
	}
	return step{c, rest[1], rest[5], norm{rest[2], rest[3], rest[4]}, norm{rest[6], rest[7], rest[8]}}, err
}

func (s step) checkShapes(out tensor.Shape) error {
	fits := func(v ops.Arg, shape tensor.Shape) bool { return !v.Present() || slices.Equal(v.Shape, shape) }
	whole := func(n norm) bool {
		return !n.weight.Present() || (fits(n.weight, s.x.Shape[1:]) && n.eps.IsNumber() && n.offset.IsNumber())
	}
	if s.x.Rank() != 2 || !fits(s.residual, out) || !fits(s.delta, s.x.Shape) || (s.gated && s.residual.Present()) {
		return fault.New(fault.Value, "x has shape %v, but must be a matrix, as delta is, and a residual must be like an ungated result", s.x.Shape)
	}
	if !whole(s.norm) || !whole(s.deltaNorm) || s.delta.Present() != s.deltaNorm.weight.Present() {
		return fault.New(fault.Value, "a norm needs a weight as wide as x, eps and offset, and delta needs a norm")
	}
	return nil
}
