package fp8

import (
	"cmp"
	"fmt"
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
	mma   ops.Variant = "mma_sync"
	wgmma ops.Variant = "wgmma"
)

// ScaledLinear is x wᵀ + bias + residual, of FP8 operands. After x and its scales comes a layer, in four arguments as in the
// projections: the weight, its order and format if it is prepacked, and its bias. A weight of codes has scales of its own.
var ScaledLinear = defineProduct(&ops.Op{
	Name: "scaled_linear", InPlace: true,
	Params: slices.Concat(layerParams("weight", "", "bias", "", false, tensor.Float8s...), []ops.Param{
		{Name: "weight_scales", Types: scaleTypes, Optional: true, Apart: true}, {Name: "residual", Types: tensor.Floats, Optional: true},
	}),
	Samples: func(add func(...ops.Arg)) {
		const n, k = 14336, 4096
		none, w, bias := samples.None, samples.Array(tensor.Float8E4M3, n, k), samples.Array(tensor.BFloat16, n)
		add(sampleProduct(4096, k/blockSide, w, none, none, none, samples.Array(tensor.Float32, n/blockSide, k/blockSide), none)...)
		add(sampleProduct(16, 1, w, none, none, bias, samples.Array(tensor.Float32, n, 1), none)...)
		add(sampleProduct(1024, 1, append(sampleLayer(4096), none, samples.Array(tensor.BFloat16, 1024, 4096))...)...)
	},
})

// ScaledMultiLinear gives x's products with one to three prepacked layers, side by side.
var ScaledMultiLinear = defineProduct(&ops.Op{
	Name: "scaled_multi_linear",
	Params: slices.Concat(layerParams("weight0", "weights[0]", "bias0", "biases[0]", false),
		layerParams("weight1", "weights[1]", "bias1", "biases[1]", true), layerParams("weight2", "weights[2]", "bias2", "biases[2]", true)),
	Samples: func(add func(...ops.Arg)) {
		add(sampleProduct(4, 1, slices.Concat(sampleLayer(4096), sampleLayer(1024), sampleLayer(1024))...)...)
	},
})

// ScaledGatedLinear is activation(x gateᵀ + gate_bias) * (x upᵀ + up_bias), of prepacked layers.
var ScaledGatedLinear = defineProduct(&ops.Op{
	Name: "scaled_gated_linear",
	Params: slices.Concat(layerParams("gate", "", "gate_bias", "", false), layerParams("up", "", "up_bias", "", false),
		[]ops.Param{matmul.ActivationParam}),
	Samples: func(add func(...ops.Arg)) {
		add(sampleProduct(1024, 1, slices.Concat(sampleLayer(14336), sampleLayer(14336), []ops.Arg{samples.Text("silu")})...)...)
	},
})

func sampleLayer(n int64) []ops.Arg {
	q, format := quantized.SampleFloating(tensor.BFloat16, n, 4096, 8, 0)
	return []ops.Arg{q, samples.None, format, samples.None}
}

func sampleProduct(rows, groups int64, rest ...ops.Arg) []ops.Arg {
	x := []ops.Arg{samples.Array(tensor.Float8E4M3, rows, 4096), samples.Array(tensor.Float32, rows, groups)}
	return slices.Concat(x, rest, []ops.Arg{samples.Text(tensor.BFloat16.String())})
}

var scaleTypes = tensor.Types{tensor.Float32}

const perLayer = 4 // parameters

func layerParams(weight, weightShown, bias, biasShown string, optional bool, codes ...tensor.DType) []ops.Param {
	wanted := "an FP8 QuantizedWeight"
	if codes != nil {
		wanted = "float8_e4m3fn, float8_e5m2 or " + wanted
	}
	return []ops.Param{
		{Name: weight, Shown: weightShown, Types: append(tensor.Types{tensor.Uint8}, codes...), Optional: optional, Wanted: wanted, Apart: true},
		{Name: weight + "_order", Types: tensor.Types{tensor.Int32}, Optional: true},
		{Name: weight + "_format", Role: ops.Word, Optional: true},
		{Name: bias, Shown: biasShown, Types: tensor.Floats, Optional: true, Apart: true},
	}
}

// defineProduct puts x and its scales before an operation's parameters, and the result's type after them.
func defineProduct(op *ops.Op) *ops.Op {
	op.Family, op.Results, op.Variants = family, []ops.Result{{Name: "out", Types: resultTypes}}, []ops.Variant{mma, wgmma}
	op.Tokens = []string{"x", "x_scales", "residual"}
	op.Params = slices.Concat([]ops.Param{{Name: "x", Types: tensor.Float8s, Apart: true}, {Name: "x_scales", Types: scaleTypes, Apart: true}},
		op.Params, []ops.Param{{Name: "dtype", Role: ops.DType, Types: resultTypes}})
	op.Refine = func(args []ops.Arg, spec *ops.Spec) error {
		p, err := readProduct(op, args)
		spec.Results, spec.Flops = []tensor.Layout{p.out.Layout}, 2*p.x.codes.Count()*p.outputs()
		return err
	}
	op.GPU = func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		p, _ := readProduct(op, args)
		p.out = out[0]
		return p.planGPU(b)
	}
	op.CPU = func(args []ops.Arg, out []ops.View) ops.Task {
		p, _ := readProduct(op, args)
		p.out = out[0]
		return p.onCPU
	}
	return ops.Register(op)
}

// operand is codes with their scales.
type operand struct {
	codes, scales ops.View
	height        int64 // of each of its matrices
	shift         int64 // 2^shift rows share a scale, unless all do
}

// readOperand checks that the scales' shape is that of some block.
func readOperand(name string, codes, scales ops.View) (operand, error) {
	o, last := operand{codes: codes, scales: scales, height: 1}, codes.Rank()-1
	if last > 0 {
		o.height = codes.Shape[last-1]
	}
	if scales.Count() == 1 {
		o.scales.Layout = tensor.Layout{Type: scales.Type}
		return o, nil
	}
	groups, bands := blocks(codes.Shape[last], blockSide), blocks(o.height, blockSide)
	fits := scales.Rank() == codes.Rank() && (scales.Shape[last] == 1 || scales.Shape[last] == groups)
	if fits && last > 0 {
		rows := scales.Shape[last-1]
		fits = slices.Equal(scales.Shape[:last-1], codes.Shape[:last-1]) && (rows == 1 || rows == bands || rows == o.height)
		o.shift = 7 * ops.Bit(rows != o.height)
	}
	if fits {
		return o, nil
	}
	wanted := fmt.Sprintf("1 or %d along the last", groups)
	if last > 0 {
		wanted += fmt.Sprintf(" and 1, %d or %d along the one before", bands, o.height)
	}
	return o, fault.New(fault.Value, "%[1]s has shape %[2]v and %[1]s_scales has shape %[3]v, but that must be one number, "+
		"or have %[1]s's axes with %[4]s", name, codes.Shape, scales.Shape, wanted)
}

// layer is a weight of n outputs and its bias. The weight is prepacked, or else an operand.
type layer struct {
	operand
	slabs quantized.FP8Slabs
	bias  ops.View
	n     int64
}

func (l layer) packed() bool { return l.slabs.Bytes.Present() }

// product is a checked call. An array that it lacks is not present.
type product struct {
	name          string
	x             operand
	layers        []layer
	gated         bool // the layers are the gate and up
	activation    string
	out, residual ops.View
}

func (p product) k() int64 { return p.x.codes.Shape[p.x.codes.Rank()-1] }

// outputs returns those of all the layers.
func (p product) outputs() (n int64) {
	for _, l := range p.layers {
		n += l.n
	}
	return n
}

func readProduct(op *ops.Op, args []ops.Arg) (p product, err error) {
	named := func(name string) (arg ops.Arg) {
		if i := op.Index(name); i >= 0 {
			arg = args[i]
		}
		return arg
	}
	p = product{name: op.Name, gated: op.Index("up") >= 0, activation: named("activation").Text, residual: named("residual").View}
	if p.out.Type = resultTypes.Named(named("dtype").Text); args[0].Rank() == 0 {
		return p, fault.New(fault.Value, "x has shape %v, but needs an axis", args[0].Shape)
	}
	if p.x, err = readOperand("x", args[0].View, args[1].View); err != nil {
		return p, err
	}
	for i := 2; i+perLayer < len(args); i += perLayer {
		if args[i].Present() || args[i+3].Present() {
			if err := p.addLayer(op.Params[i:], args[i:], named("weight_scales").View); err != nil {
				return p, err
			}
		}
	}
	if p.gated && p.layers[0].n != p.layers[1].n {
		return p, fault.New(fault.Value, "gate has %d outputs and up has %d, but they must be equal", p.layers[0].n, p.layers[1].n)
	}
	shape := slices.Clone(args[0].Shape)
	shape[len(shape)-1] = p.outputs() >> ops.Bit(p.gated)
	p.out.Layout = tensor.Dense(p.out.Type, shape, nil)
	return p, p.checkAddend("residual", p.residual, shape)
}

func (p product) checkAddend(name string, v ops.View, shape tensor.Shape) error {
	switch {
	case !v.Present():
	case v.Type != p.out.Type:
		return fault.New(fault.Type, "%s is %v and dtype is %v, but they must be alike", name, v.Type, p.out.Type)
	case !slices.Equal(v.Shape, shape):
		return fault.New(fault.Value, "%s has shape %v, but must have shape %v", name, v.Shape, shape)
	}
	return nil
}

// addLayer checks the one whose parameters and arguments come first.
func (p *product) addLayer(params []ops.Param, args []ops.Arg, scales ops.View) (err error) {
	name, bias, weight := cmp.Or(params[0].Shown, params[0].Name), cmp.Or(params[3].Shown, params[3].Name), args[0].View
	l, shape := layer{bias: args[3].View}, weight.Shape
	switch packed := weight.Type == tensor.Uint8; {
	case !weight.Present():
		return fault.New(fault.Value, "%s is given, but %s is None", bias, name)
	case packed != (args[2].Kind != ops.None) || (!packed && args[1].Present()):
		return fault.New(fault.Type, "%s is %v, but must be %s", name, weight.Type, params[0].Wanted)
	case packed && scales.Present():
		return fault.New(fault.Value, "weight_scales is given, but a QuantizedWeight has its own")
	case !packed && !scales.Present():
		return fault.New(fault.Type, "weight_scales is None, but must be an array unless weight is a QuantizedWeight")
	case packed:
		var ok bool
		if l.slabs, ok, err = quantized.ReadFP8(args[0], args[1], args[2]); err != nil {
			return err
		}
		if !ok || (l.slabs.Group != blockSide && l.slabs.Group < l.slabs.K) {
			return fault.New(fault.Value, "%s has the format %s, but must be one FP8 matrix with scales by row or in groups of 128", name, args[2].Spelled())
		}
		shape = tensor.Shape{l.slabs.N, l.slabs.K}
	}
	if len(shape) != 2 || shape[1] != p.k() {
		return fault.New(fault.Value, "x has shape %v and %s has shape %v, but that must be (outputs, %d)", p.x.codes.Shape, name, shape, p.k())
	}
	if l.n = shape[0]; !l.packed() {
		l.operand, err = readOperand(name, weight, scales)
	} else if len(p.layers) > 0 && l.slabs.Group != p.layers[0].slabs.Group {
		err = fault.New(fault.Value, "%s has scales in other groups than the first weight, but they must be quantised alike", name)
	}
	p.layers = append(p.layers, l)
	return cmp.Or(err, p.checkAddend(bias, l.bias, shape[:1]))
}

// arranged returns the call with x, the result and the residual as matrices, biases as rows, and scales as batches of matrices
// whose stride is zero along any axis that shares one.
func (p product) arranged(a *arranger) product {
	anyStrides := &arranger{workspace: a.workspace}
	arrange := func(o *operand) {
		o.codes, o.scales = anyStrides.input(o.codes, 2), anyStrides.input(o.scales, 3)
		o.scales.Layout = o.scales.BroadcastTo(o.scales.Shape)
	}
	arrange(&p.x)
	p.layers = slices.Clone(p.layers)
	for i := range p.layers {
		arrange(&p.layers[i].operand)
		p.layers[i].bias = a.input(p.layers[i].bias, 2)
	}
	p.residual, p.out = a.input(p.residual, 2), a.output(p.out, 2)
	return p
}
