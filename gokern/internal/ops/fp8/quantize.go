package fp8

import (
	"slices"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/ops/rows"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// Quantize gives x's codes and scales. Its last three arguments, as those of the next two operations, are the block's rows and
// columns, each None for the whole axis, and the codes' type.
var Quantize = defineQuantizer(plain, &ops.Op{
	Name: "quantize_fp8", Params: []ops.Param{{Name: "x", Types: tensor.Floats}},
	Samples: func(add func(...ops.Arg)) {
		side, x := samples.Setting(blockSide), samples.Array(tensor.BFloat16, 1024, 4096)
		add(x, byRow, samples.None, e4m3)
		add(x, side, side, e4m3)
		add(samples.Array(tensor.Float32, 1024, 4095), samples.None, byRow, samples.Text(tensor.Float8E5M2.String()))
	},
})

// RMSNorm quantises what rms_norm gives or, with a residual, add_rms_norm. That one's sum is then a third result.
var RMSNorm = defineQuantizer(rms, &ops.Op{
	Name: "rms_norm_fp8", InPlace: true,
	Params: []ops.Param{
		{Name: "x", Types: tensor.Floats}, {Name: "residual", Like: "x", Wider: true, Optional: true},
		{Name: "weight", Like: "x", Wider: true, Optional: true, Apart: true},
		{Name: "eps", Role: ops.Scalar}, {Name: "offset", Role: ops.Scalar, Optional: true},
	},
	Results: []ops.Result{{Name: "sum", If: "residual"}},
	Samples: func(add func(...ops.Arg)) {
		x := samples.Array(tensor.BFloat16, 1024, 4096)
		add(x, x, samples.Array(x.Type, 4096), ops.Constant(1e-6), samples.None, byRow, samples.None, e4m3)
	},
})

// Gate quantises what silu_mul or gelu_mul gives.
var Gate = defineQuantizer(gate, &ops.Op{
	Name: "gate_fp8",
	Params: []ops.Param{
		{Name: "gate", Types: tensor.Floats}, {Name: "up", Like: "gate"},
		{Name: "activation", Role: ops.Word, Choices: []string{"gelu", "gelu_tanh", "silu"}},
	},
	Samples: func(add func(...ops.Arg)) {
		x := samples.Array(tensor.BFloat16, 1024, 14336)
		add(x, x, samples.Text("silu"), byRow, samples.Setting(blockSide), e4m3)
	},
})

var byRow, e4m3 = samples.Setting(1), samples.Text(tensor.Float8E4M3.String())

// source is what is quantised: the Source of kernels/fp8/quantize_rows.cuh.
type source string

const (
	plain source = "plain"
	gate  source = "gate"
	rms   source = "rms"
)

const sides = "1, 128 or None"

func defineQuantizer(from source, op *ops.Op) *ops.Op {
	op.Family, op.Results = family, append([]ops.Result{{Name: "codes"}, {Name: "scales"}}, op.Results...)
	op.Params = append(op.Params,
		ops.Param{Name: "block_rows", Shown: "block[0]", Role: ops.Integer, Optional: true, Wanted: sides},
		ops.Param{Name: "block_columns", Shown: "block[1]", Role: ops.Integer, Optional: true, Wanted: sides},
		ops.Param{Name: "dtype", Role: ops.DType, Types: tensor.Float8s})
	op.Refine = func(args []ops.Arg, spec *ops.Spec) error {
		return readQuantizing(op, from, args).check(op, args, spec)
	}
	op.GPU = func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		return readQuantizing(op, from, args).into(out).planGPU(b)
	}
	op.CPU = func(args []ops.Arg, out []ops.View) ops.Task { return readQuantizing(op, from, args).into(out).onCPU }
	return ops.Register(op)
}

// quantizing is a call of any of them. What it lacks is None.
type quantizing struct {
	name               string
	from               source
	x, other, weight   ops.View // other is the residual, or up
	eps, offset        ops.Arg
	activation         string
	block              [2]int64
	codes, scales, sum ops.View
}

func readQuantizing(op *ops.Op, from source, args []ops.Arg) quantizing {
	block := args[len(args)-3:]
	q := quantizing{name: op.Name, from: from, x: args[0].View, block: [2]int64{block[0].Int, block[1].Int}}
	switch from {
	case gate:
		q.other, q.activation = args[1].View, args[2].Text
	case rms:
		q.other, q.weight, q.eps, q.offset = args[1].View, args[2].View, args[3], args[4]
	}
	return q
}

func (q quantizing) into(out []ops.View) quantizing {
	if q.codes, q.scales = out[0], out[1]; len(out) > 2 {
		q.sum = out[2]
	}
	return q
}

// blocks returns how many blocks of a side an axis has.
func blocks(length, side int64) int64 {
	if side == wholeAxis {
		return min(length, 1)
	}
	return ops.CeilDiv(length, side)
}

func (q quantizing) check(op *ops.Op, args []ops.Arg, spec *ops.Spec) error {
	shape, last := q.x.Shape, q.x.Rank()-1
	for i, side := range args[len(args)-3:][:2] {
		if side.Kind != ops.None && side.Int != 1 && side.Int != blockSide {
			return fault.New(fault.Value, "block[%d] is %d, but must be %s", i, side.Int, sides)
		}
	}
	switch name := op.Params[0].Name; {
	case last < 0:
		return fault.New(fault.Value, "%s has shape %v, but needs an axis", name, shape)
	case q.other.Present() && !slices.Equal(q.other.Shape, shape):
		return fault.New(fault.Value, "%s has shape %v and %s has shape %v, but they must be equal", name, shape, op.Params[1].Name, q.other.Shape)
	case q.weight.Present() && !slices.Equal(q.weight.Shape, shape[last:]):
		return fault.New(fault.Value, "x has shape %v and weight has shape %v, but that must be %v", shape, q.weight.Shape, shape[last:])
	}
	scales := slices.Clone(shape)
	for axis := max(last-1, 0); axis <= last; axis++ {
		scales[axis] = blocks(shape[axis], q.block[axis-last+1])
	}
	var order []int
	if q.block == [2]int64{1, blockSide} { // a product reads one group's scales of many rows at a time
		order = append([]int{last}, ops.Broadcasting(last, last)...)
	}
	spec.Results = []tensor.Layout{
		tensor.Dense(tensor.Float8s.Named(args[len(args)-1].Text), shape, nil), tensor.Dense(tensor.Float32, scales, order),
	}
	if q.from == rms && q.other.Present() {
		spec.Results = append(spec.Results, tensor.Dense(q.other.Type, shape, nil))
	}
	spec.Flops = shape.Count() * (2 + 5*ops.Bit(q.from != plain))
	return nil
}

// unfused computes any norm or gate into a temporary, and returns what is then left to do.
func (q quantizing) unfused(w workspace) quantizing {
	if q.from == plain {
		return q
	}
	values, x, other, weight := w.temporary(q.x.Type, q.x.Shape), q.x.AsArg(), q.other.AsArg(), ops.Arg{}
	if q.weight.Present() {
		weight = q.weight.AsArg()
	}
	switch out := []ops.View{values}; {
	case q.sum.Present():
		w.call(rows.AddRMSNorm, append(out, q.sum), x, other, weight, q.eps, q.offset)
	case q.from == rms:
		w.call(rows.RMSNorm, out, x, weight, q.eps, q.offset)
	case q.activation == "silu":
		w.call(elementwise.SiluMul, out, x, other)
	default:
		w.call(elementwise.GeluMul, out, x, other, samples.Text(map[string]string{"gelu": "none", "gelu_tanh": "tanh"}[q.activation]))
	}
	return quantizing{name: q.name, from: plain, x: values, block: q.block, codes: q.codes, scales: q.scales}
}

// arranged returns the call with each array as a batch of matrices.
func (q quantizing) arranged(a *arranger) quantizing {
	q.x, q.other, q.weight = a.input(q.x, 3), a.input(q.other, 3), a.input(q.weight, 3)
	a.denseRows = false
	q.codes, q.scales, q.sum = a.output(q.codes, 3), a.output(q.scales, 3), a.output(q.sum, 3)
	return q
}
