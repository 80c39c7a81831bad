// Package projections holds the linear layers that multiply one input by several weights, dense or quantised, which lie
// apart in memory: a transformer's QKV projection and its gated feed-forward layer.
package projections

import (
	"cmp"
	"slices"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/ops/quantized"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// The variants.
const (
	composed ops.Variant = "composed"
	wgmma    ops.Variant = "wgmma"
)

// MultiLinear gives x's products with one to three layers, side by side. After x come four arguments for each layer: its
// weight, that weight's order and format if it is quantised, and its bias.
var MultiLinear = define(false, &ops.Op{
	Name:     "multi_linear",
	Params:   slices.Concat([]ops.Param{input}, threeLayers, []ops.Param{precision}),
	Autocast: []string{"x", "weight0", "bias0", "weight1", "bias1", "weight2", "bias2"},
	Samples: func(add func(...ops.Arg)) {
		for _, call := range sampleCalls(4096, 1024, 1024) {
			add(append(call, samples.None)...)
		}
	},
})

// GatedLinear is activation(x @ gateᵀ + gate_bias) * (x @ upᵀ + up_bias). Its layers are passed as [MultiLinear]'s are.
var GatedLinear = define(true, &ops.Op{
	Name: "gated_linear",
	Params: slices.Concat([]ops.Param{input}, layerParams("gate", "", "gate_bias", "", false), layerParams("up", "", "up_bias", "", false),
		[]ops.Param{matmul.ActivationParam, precision}),
	Autocast: []string{"x", "gate", "gate_bias", "up", "up_bias"},
	Samples: func(add func(...ops.Arg)) {
		for _, call := range sampleCalls(14336, 14336) {
			add(append(call, samples.Text("silu"), samples.None)...)
		}
	},
})

// sampleCalls returns x and the layers, of so many outputs, for each kernel and orientation and for the composed route.
func sampleCalls(outputs ...int64) (calls [][]ops.Arg) {
	const k = 4096
	for _, each := range []struct {
		t          tensor.DType
		rows, bits int64
	}{{tensor.BFloat16, 4, 0}, {tensor.BFloat16, 4096, 0}, {tensor.BFloat16, 4, 4}, {tensor.Float32, 4, 0}} {
		args := []ops.Arg{samples.Array(each.t, each.rows, k)}
		for _, n := range outputs {
			weight, format := samples.Array(each.t, n, k), samples.None
			if each.bits > 0 {
				weight, format = quantized.SampleWeight(each.t, n, k, each.bits, 128)
			}
			args = append(args, weight, samples.None, format, samples.None)
		}
		calls = append(calls, args)
	}
	return calls
}

var (
	input = ops.Param{Name: "x", Types: tensor.Floats}

	threeLayers = slices.Concat(layerParams("weight0", "weights[0]", "bias0", "biases[0]", false),
		layerParams("weight1", "weights[1]", "bias1", "biases[1]", true), layerParams("weight2", "weights[2]", "bias2", "biases[2]", true))

	precision = func() ops.Param {
		p := ops.PrecisionParam(ops.TF32, ops.TF32x3)
		p.Optional, p.Default = true, "None"
		return p
	}()
)

const perLayer = 4 // parameters

func layerParams(weight, weightShown, bias, biasShown string, optional bool) []ops.Param {
	return []ops.Param{
		{Name: weight, Shown: weightShown, Like: "x", Types: tensor.Types{tensor.Uint8}, Optional: optional},
		{Name: weight + "_order", Types: tensor.Types{tensor.Int32}, Optional: true},
		{Name: weight + "_format", Role: ops.Word, Optional: true},
		{Name: bias, Shown: biasShown, Like: "x", Optional: true},
	}
}

func define(gated bool, op *ops.Op) *ops.Op {
	op.Family, op.Results, op.Variants = "projections", []ops.Result{{Name: "out"}}, []ops.Variant{composed, wgmma}
	op.Tokens = []string{"x"}
	op.Refine = func(args []ops.Arg, spec *ops.Spec) error {
		c, err := read(op, gated, args)
		if err == nil {
			*spec = c.spec(args)
		}
		return err
	}
	op.GPU = func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		c, _ := read(op, gated, args)
		return c.planGPU(b, out[0])
	}
	op.CPU = func(args []ops.Arg, out []ops.View) ops.Task {
		c, _ := read(op, gated, args)
		return c.onCPU(out[0])
	}
	return ops.Register(op)
}

// layer is a weight of n outputs and its bias. An argument that it lacks is None.
type layer struct {
	weight, order, format, bias ops.Arg
	n                           int64
}

func (l layer) isQuantized() bool { return l.format.Kind != ops.None }

// call is either operation's checked arguments.
type call struct {
	name       string
	x          ops.Arg
	layers     []layer
	gated      bool // the layers are the gate and up
	activation ops.Arg
	precision  ops.Precision // of the dense layers
}

// read takes arguments that may end before the precision.
func read(op *ops.Op, gated bool, args []ops.Arg) (call, error) {
	c := call{name: op.Name, x: args[0], gated: gated, precision: ops.Exact}
	if len(args) == len(op.Params) {
		c.precision = ops.PrecisionOf(args[len(args)-1], c.x.Type)
	}
	if c.x.Rank() == 0 {
		return c, fault.New(fault.Value, "x has shape %v, but needs an axis", c.x.Shape)
	}
	for i := 1; i+perLayer <= len(args); i += perLayer {
		l := layer{weight: args[i], order: args[i+1], format: args[i+2], bias: args[i+3]}
		if l.weight.Kind == ops.None && l.bias.Kind == ops.None {
			continue
		}
		if err := l.check(c.x.View, op.Params[i:]); err != nil {
			return c, err
		}
		c.layers = append(c.layers, l)
	}
	if gated {
		c.activation = args[1+2*perLayer]
		if gate, up := c.layers[0].n, c.layers[1].n; gate != up {
			return c, fault.New(fault.Value, "gate has %d outputs and up has %d, but they must be equal", gate, up)
		}
	}
	return c, nil
}

// check also finds n. params begins with the layer's own.
func (l *layer) check(x ops.View, params []ops.Param) (err error) {
	weight, bias, shape := cmp.Or(params[0].Shown, params[0].Name), cmp.Or(params[3].Shown, params[3].Name), l.weight.Shape
	switch packed := l.weight.Type == tensor.Uint8; {
	case l.weight.Kind == ops.None:
		return fault.New(fault.Value, "%s is given, but %s is None", bias, weight)
	case packed && !l.isQuantized():
		return fault.New(fault.Type, "x is %v and %s is %v, but they must be alike", x.Type, weight, l.weight.Type)
	case !packed && (l.isQuantized() || l.order.Kind != ops.None):
		return fault.New(fault.Type, "%s is %v, but must be a QuantizedWeight's bytes to have a format or an order", weight, l.weight.Type)
	case packed:
		if shape, err = quantized.ShapeOf(l.weight, l.order, l.format); err != nil {
			return err
		}
	}
	if k := x.Shape[x.Rank()-1]; len(shape) != 2 || shape[1] != k {
		return fault.New(fault.Value, "x has shape %v and %s has shape %v, but that must be (outputs, %d)", x.Shape, weight, shape, k)
	}
	if l.n = shape[0]; l.bias.Kind != ops.None && !slices.Equal(l.bias.Shape, shape[:1]) {
		return fault.New(fault.Value, "%s has shape %v, but must have shape (%d,), as %s has shape %v", bias, l.bias.Shape, l.n, weight, shape)
	}
	return nil
}

// spec lets the rows be cut.
func (c call) spec(args []ops.Arg) ops.Spec {
	last, shape, outputs := c.x.Rank()-1, slices.Clone(c.x.Shape), int64(0)
	for _, l := range c.layers {
		outputs += l.n
	}
	shape[last] = outputs >> ops.Bit(c.gated)
	follows := make([][]int, len(args))
	for i, arg := range args {
		follows[i] = slices.Repeat([]int{ops.Uncut}, arg.Rank())
	}
	follows[0] = append(ops.Broadcasting(last, last), ops.Uncut)
	return ops.Spec{
		Results: []tensor.Layout{tensor.Dense(c.x.Type, shape, nil)}, Flops: 2 * c.x.Count() * outputs,
		Split: &ops.Split{Follows: follows, Keeps: []int{last}},
	}
}
