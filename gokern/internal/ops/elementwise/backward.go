package elementwise

import (
	"maps"
	"slices"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// The backward passes of the activations. grad is the gradient of the forward result. The other operands broadcast to
// it, and each result has its shape and type.
var (
	// ActivationBackward gives grad times the derivative of one of linear's activations at x + bias.
	ActivationBackward = ops.Register(&ops.Op{
		Name: "activation_backward", Family: family, Internal: true, InPlace: true,
		Params: []ops.Param{
			{Name: "grad"}, {Name: "x", Role: ops.Operand}, {Name: "bias", Role: ops.Operand},
			{Name: "activation", Role: ops.Word, Choices: slices.Sorted(maps.Keys(derivatives))},
		},
		Results: []ops.Result{gradient("x_grad", "x", "bias")},
		Shapes:  "grad[*shape] x~[*shape] bias~[*shape] -> [*shape]",
		Refine:  refineBackward,
		GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
			formula := "BiasedBackward<" + derivatives[args[3].Text] + "<%s>>"
			backwardMap(args[3].Text+"_backward", formula, out[0]).Plan(b, out[0], args[:3]...)
			return nil
		},
		CPU: func(args []ops.Arg, out []ops.View) ops.Task {
			return func(m ops.Memory) error {
				return activationBackwardCPU(args[3].Text, m.Array(out[0]), arrays(m, args[:3]))
			}
		},
		Samples: func(add func(...ops.Arg)) {
			for _, t := range tensor.Floats {
				x := samples.Array(t, 4096, 4096)
				add(x, x, samples.Array(t, 4096), samples.Text("gelu"))
			}
			for _, activation := range []string{"relu", "gelu_tanh", "silu"} {
				x := samples.Array(tensor.BFloat16, 64, 512)
				add(x, x, ops.Constant(1), samples.Text(activation))
			}
		},
	})

	// SiluMulBackward gives the gradients of gate and of up.
	SiluMulBackward = ops.Register(&ops.Op{
		Name: "silu_mul_backward", Family: family, Internal: true,
		Params:  []ops.Param{{Name: "grad"}, {Name: "gate", Role: ops.Operand}, {Name: "up", Role: ops.Operand}},
		Results: []ops.Result{gradient("gate_grad", "gate", "up"), gradient("up_grad", "gate", "up")},
		Shapes:  "grad[*shape] gate~[*shape] up~[*shape] -> [*shape] [*shape]",
		Refine:  refineBackward,
		GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
			backwardMap("silu_mul_backward", "SiluMulBackward<%s>", out[0]).planPair(b, args, out...)
			return nil
		},
		CPU: func(args []ops.Arg, out []ops.View) ops.Task {
			return func(m ops.Memory) error { return siluMulBackwardCPU(m.Array(out[0]), m.Array(out[1]), arrays(m, args)) }
		},
		Samples: func(add func(...ops.Arg)) {
			for _, t := range tensor.Floats {
				x := samples.Array(t, 4096, 4096)
				add(x, x, x)
			}
		},
	})
)

// derivatives names each activation's derivative in kernels/elementwise/activation_backward.cuh.
var derivatives = map[string]string{"relu": "ReluBackward", "gelu": "GeluBackward", "gelu_tanh": "GeluTanhBackward", "silu": "SiluBackward"}

// gradient declares a result that is computed from grad and the operands.
func gradient(name string, operands ...string) ops.Result {
	return ops.Result{Name: name, Promoted: true, Types: tensor.Floats, Order: append([]string{"grad"}, operands...)}
}

func refineBackward(args []ops.Arg, spec *ops.Spec) error {
	if needed := spec.Results[0].Type; needed != args[0].Type {
		return fault.New(fault.Value, "grad is %v, but the operands need %v", args[0].Type, needed)
	}
	spec.Flops = 12 * args[0].Count()
	return nil
}

func backwardMap(name, formula string, out ops.View) Map {
	return Map{Name: name, Formula: typed(formula, out), Prelude: `#include "elementwise/activation_backward.cuh"`,
		Compute: out.Type.Compute(), Promoted: true}
}
