package projections

import (
	"cmp"
	"fmt"
	"slices"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// This file has the two passes of a gated feed-forward layer in training. Each is a product and a gate, which Hopper does in
// the product's epilogue. Either way the gate takes the product's rounded result.

// GatedForward gives gate, up and activation(gate) * up, from their input and their layers.
var GatedForward = ops.Register(&ops.Op{
	Name: "gated_linear_forward", Family: "projections", Internal: true, Variants: []ops.Variant{composed, wgmma},
	Params: []ops.Param{
		input, {Name: "gate_weight", Like: "x"}, {Name: "gate_bias", Like: "x", Optional: true},
		{Name: "up_weight", Like: "x"}, {Name: "up_bias", Like: "x", Optional: true}, elementwise.GateActivation,
	},
	Results: []ops.Result{{Name: "gate", Like: "x"}, {Name: "up", Like: "x"}, {Name: "value", Like: "x"}},
	Shapes:  "x[*rows,k] gate_weight[n,k] gate_bias[n] up_weight[n,k] up_bias[n] -> [*rows,n] [*rows,n] [*rows,n]",
	Tokens:  []string{"x"},
	Refine:  countProducts(2),
	GPU:     pass{composeForward, fuseForward}.planGPU,
	CPU:     pass{composeForward, fuseForward}.onCPU,
	Samples: func(add func(...ops.Arg)) {
		for _, t := range []tensor.DType{tensor.BFloat16, tensor.Float32} {
			weight := samples.Array(t, 8192, 2048)
			add(samples.Array(t, 8192, 2048), weight, samples.None, weight, samples.None, samples.Text("silu"))
		}
		weight, bias := samples.Array(tensor.Float16, 8192, 2048), samples.Array(tensor.Float16, 8192)
		add(weight, weight, bias, weight, bias, samples.Text("gelu"))
	},
})

// GatedBackward gives the gradients of gate and of up, from that of the result of the layer which takes activation(gate) * up.
// It can also give that value again, for the gradient of that layer's weight.
var GatedBackward = ops.Register(&ops.Op{
	Name: "gated_linear_backward", Family: "projections", Internal: true, Variants: []ops.Variant{composed, wgmma},
	Params: []ops.Param{
		{Name: "grad", Types: tensor.Floats}, {Name: "weight", Like: "grad"}, {Name: "gate", Like: "grad"}, {Name: "up", Like: "grad"},
		elementwise.GateActivation, {Name: "with_value", Role: ops.Flag},
	},
	Results: []ops.Result{{Name: "gate_grad", Like: "grad"}, {Name: "up_grad", Like: "grad"}, {Name: "value", Like: "grad", If: "with_value"}},
	Shapes:  "grad[*rows,k] weight[k,n] gate[*rows,n] up[*rows,n] -> [*rows,n] [*rows,n] [*rows,n]",
	Refine:  countProducts(1),
	GPU:     pass{composeBackward, fuseBackward}.planGPU,
	CPU:     pass{composeBackward, fuseBackward}.onCPU,
	Samples: func(add func(...ops.Arg)) {
		for i, t := range []tensor.DType{tensor.BFloat16, tensor.Float16, tensor.Float32} {
			gate := samples.Array(t, 8192, 8192)
			add(samples.Array(t, 8192, 2048), samples.Array(t, 2048, 8192), gate, gate, samples.Text([]string{"silu", "gelu_tanh", "silu"}[i]), samples.Setting(1))
		}
	},
})

func countProducts(products int64) func([]ops.Arg, *ops.Spec) error {
	return func(args []ops.Arg, spec *ops.Spec) error {
		result := spec.Results[0]
		spec.Flops = 2 * products * args[0].Count() * result.Shape[result.Rank()-1]
		return nil
	}
}

// composer runs or plans the operations that a pass is made of.
type composer struct {
	call    func(op *ops.Op, out []ops.View, args ...ops.Arg)
	scratch func(tensor.Layout) ops.View
}

type pass struct {
	compose func(c composer, args []ops.Arg, out []ops.View)

	// fuse returns the planner of Hopper's kernel, or why that cannot serve the call.
	fuse func(gpu *driver.Properties, args []ops.Arg, out []ops.View) (plan func(*ops.Builder) error, why string)
}

// fusedPerSM is the least size of a result, for each SM, that is fused by default. With fewer tiles no epilogue is hidden, and
// the plain product may split k.
const fusedPerSM = 2 * 128 * 128

func (p pass) planGPU(b *ops.Builder, args []ops.Arg, out []ops.View) error {
	if b.Variant == wgmma || (b.Variant == ops.Default && out[0].Count() >= fusedPerSM*b.GPU.SMs) {
		plan, why := p.fuse(b.GPU, args, out)
		if why == "" {
			return plan(b)
		}
		if b.Variant == wgmma {
			return b.Refuse("%s", why)
		}
	}
	call := func(op *ops.Op, out []ops.View, args ...ops.Arg) { _, _ = b.Call(op, out, args...) } // the Builder keeps an error
	p.compose(composer{call, b.Scratch}, args, out)
	return nil
}

func (p pass) onCPU(args []ops.Arg, out []ops.View) ops.Task {
	return func(m ops.Memory) (err error) {
		call := func(op *ops.Op, out []ops.View, args ...ops.Arg) {
			if err == nil {
				err = op.CPU(args, out)(m)
			}
		}
		scratch := func(layout tensor.Layout) ops.View {
			m.Buffers = append(slices.Clip(m.Buffers), unsafe.Pointer(&cpu.Make[uint64](m.Scope, ops.CeilDiv(layout.Bytes(), 8))[0]))
			return ops.View{Layout: layout, Buffer: len(m.Buffers) - 1}
		}
		p.compose(composer{call, scratch}, args, out)
		return err
	}
}

func (c composer) multiply(out ops.View, x ops.Arg, l layer) {
	op, args := l.product(x, ops.Arg{}, ops.Exact)
	c.call(op, []ops.View{out}, args...)
}

func forwardCall(args []ops.Arg) call {
	n := args[1].Shape[0]
	return call{
		name: "gated_linear_forward", x: args[0], gated: true, activation: args[5],
		layers: []layer{{weight: args[1], bias: args[2], n: n}, {weight: args[3], bias: args[4], n: n}},
	}
}

func composeForward(c composer, args []ops.Arg, out []ops.View) {
	for i, l := range forwardCall(args).layers {
		c.multiply(out[i], args[0], l)
	}
	forward, _, form := elementwise.Gate(args[5].Text)
	c.call(forward, out[2:], append([]ops.Arg{out[0].AsArg(), out[1].AsArg()}, form...)...)
}

func fuseForward(gpu *driver.Properties, args []ops.Arg, out []ops.View) (func(*ops.Builder) error, string) {
	p, why := forwardCall(args).joined(gpu, out[2])
	if why != "" {
		return nil, why
	}
	p.Factors, why = storableMatrices(args[0].View, out[:2])
	return p.Product.Plan, cmp.Or(why, p.Product.Refusal())
}

func composeBackward(c composer, args []ops.Arg, out []ops.View) {
	ofValue := c.scratch(tensor.Dense(out[0].Type, out[0].Shape, nil))
	c.multiply(ofValue, args[0], layer{weight: transposed(args[1].View).AsArg()})
	operands := []ops.Arg{ofValue.AsArg(), args[2], args[3]}
	if args[5].Int != 0 {
		c.call(elementwise.GateBackward, out, append(operands, args[4])...)
		return
	}
	_, backward, form := elementwise.Gate(args[4].Text)
	c.call(backward, out[:2], append(operands, form...)...)
}

// fuseBackward plans kernels/projections/gated_backward.cuh.
func fuseBackward(gpu *driver.Properties, args []ops.Arg, out []ops.View) (func(*ops.Builder) error, string) {
	weight, valued := args[1].View, args[5].Int != 0
	p, why := call{x: args[0]}.joined(gpu, out[0])
	if why != "" {
		return nil, why
	}
	arrays, why := storableMatrices(args[0].View, []ops.View{args[2].View, args[3].View, out[0], out[1], out[2*ops.Bit(valued)]})
	if why == "" && !ops.TMAAligned(weight) {
		why = "needs rows of the weight that are dense and aligned to 16 bytes"
	}
	return func(b *ops.Builder) error {
		const name = "gated_linear_backward"
		return matmul.Fusion{
			Name: name, X: b.Aligned(name, p.X), Weight: transposed(weight), Long: true, Header: "projections/gated_backward.cuh", Design: "GatedBackward",
			Complete: func(config ops.Config, params *ops.Params, _ int64) {
				config["Formula"], config["Valued"] = elementwise.GateBackwardFormula(args[4].Text, p.X), valued
				config["Prefetches"], config["Streams"] = b.Switch("prefetch", false), b.Switch("evict_first", true)
				params.Address("gate", arrays[0]).Address("up", arrays[1])
				for _, result := range arrays[2:] {
					params.Address("results", result)
				}
				params.Stride("pitch", arrays[0], 0)
			},
		}.Plan(b)
	}, why
}

// storableMatrices returns arrays that have a row for each of x's as matrices of one pitch, or why they are not.
func storableMatrices(x ops.View, arrays []ops.View) (matrices []ops.View, why string) {
	for _, array := range arrays {
		_, matrix, folded := asMatrices(x, array)
		if matrices = append(matrices, matrix); !folded || !ops.TMAStorable(matrix) || matrix.Strides[0] != matrices[0].Strides[0] {
			return nil, fmt.Sprintf("needs gate, up and the results to have dense rows of a multiple of %d bytes, which are aligned and spaced alike", ops.Alignment)
		}
	}
	return matrices, ""
}

func transposed(matrix ops.View) ops.View {
	matrix.Layout = matrix.Clone()
	slices.Reverse(matrix.Shape)
	slices.Reverse(matrix.Strides)
	return matrix
}
