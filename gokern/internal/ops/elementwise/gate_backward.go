package elementwise

import (
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// GateBackward gives the gradients of gate and of up, and activation(gate) * up again, with the forward pass's bits. So
// the layer that multiplies that value need not keep it for its weight's gradient.
var GateBackward = ops.Register(&ops.Op{
	Name: "gate_backward", Family: family, Internal: true,
	Params: []ops.Param{
		{Name: "grad", Types: tensor.Floats}, {Name: "gate", Like: "grad"}, {Name: "up", Like: "grad"}, GateActivation,
	},
	Results: []ops.Result{gradient("gate_grad", "gate", "up"), gradient("up_grad", "gate", "up"), gradient("value", "gate", "up")},
	Shapes:  "grad[*shape] gate[*shape] up[*shape] -> [*shape] [*shape] [*shape]",
	Refine:  refineBackward,
	GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		m := backwardMap("gate_backward", withValue(args[3].Text), out[0])
		m.Prelude = geluMulPrelude
		m.planPair(b, args[:3], out...)
		return nil
	},
	CPU: func(args []ops.Arg, out []ops.View) ops.Task {
		forward, backward, form := Gate(args[3].Text)
		in := append(args[:3:3], form...)
		gradients, value := backward.CPU(in, out[:2]), forward.CPU(in[1:], out[2:])
		return func(m ops.Memory) error {
			if err := gradients(m); err != nil {
				return err
			}
			return value(m)
		}
	},
	Samples: func(add func(...ops.Arg)) {
		for i, activation := range []string{"gelu", "gelu_tanh", "silu"} {
			x := samples.Array([]tensor.DType{tensor.Float32, tensor.Float16, tensor.BFloat16}[i], 64, 768)
			add(x, x, x, samples.Text(activation))
		}
	},
})

// GateActivation names the activation of a gate.
var GateActivation = ops.Param{Name: "activation", Role: ops.Word, Choices: []string{"gelu", "gelu_tanh", "silu"}}

// Gate returns the operation of activation(gate) * up and its backward pass, and the arguments that follow their arrays.
func Gate(activation string) (forward, backward *ops.Op, form []ops.Arg) {
	if name, isGelu := geluForms[activation]; isGelu {
		return GeluMul, GeluMulBackward, []ops.Arg{samples.Text(name)}
	}
	return SiluMul, SiluMulBackward, nil
}

// GateBackwardFormula spells the formula of [GateBackward] for arrays of that one's type. It needs kernels/elementwise/gelu_mul.cuh.
func GateBackwardFormula(activation string, like ops.View) string {
	return typed(withValue(activation), like)
}

func withValue(activation string) string { return "WithValue<" + gateFormulas[activation] + ">" }

var (
	geluForms    = map[string]string{"gelu": "none", "gelu_tanh": "tanh"}
	gateFormulas = map[string]string{
		"gelu":      "GeluMul<Gelu<%s>>, GeluMulBackward<Gelu<%s>, GeluBackward<%s>>",
		"gelu_tanh": "GeluMul<GeluTanh<%s>>, GeluMulBackward<GeluTanh<%s>, GeluTanhBackward<%s>>",
		"silu":      "SiluMul<%s>, SiluMulBackward<%s>",
	}
)
