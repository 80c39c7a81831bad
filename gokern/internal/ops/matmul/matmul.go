// Package matmul holds matrix multiplication, alone and with a linear layer's bias, activation and residual.
package matmul

import (
	"slices"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// Matmul is a @ b.
var Matmul = define(matmulOf, &ops.Op{
	Name:       "matmul",
	Params:     []ops.Param{{Name: "a", Types: tensor.Floats, Apart: true}, {Name: "b", Like: "a", Apart: true}, precision},
	Results:    []ops.Result{{Name: "out", Like: "a"}},
	Shapes:     "a[...,m?,k] b[...,k,n?] -> [...,m?,n?]",
	Mismatches: map[string]string{"rank": "each needs an axis", "k": innerDimensions},
	Autocast:   []string{"a", "b"},
	Samples: func(add func(...ops.Arg)) {
		for _, t := range []tensor.DType{tensor.BFloat16, tensor.Float32, tensor.Float64} {
			square := samples.Array(t, 4096, 4096)
			add(square, square, exact)
			add(samples.Array(t, 4096), square, exact)
		}
		add(samples.Array(tensor.Float16, 3, 77, 150), samples.Array(tensor.Float16, 3, 150, 300), exact)
		wide := samples.Array(tensor.Float32, 4096, 4096)
		add(wide, wide, ops.TF32.AsArg())
		add(wide, wide, ops.TF32x3.AsArg())
		add(samples.Array(tensor.Float32, 24, 4096), wide, ops.TF32x3.AsArg())
		add(samples.Array(tensor.Float32, 24, 4096), wide, exact)
		add(samples.Array(tensor.Float64, 64, 4097), samples.Array(tensor.Float64, 4097, 4097), exact)
		add(samples.Array(tensor.Float32, 9999, 16, 16), samples.Array(tensor.Float32, 9999, 16, 16), exact)
		add(samples.Array(tensor.Float64, 3, 1<<22), samples.Array(tensor.Float64, 1<<22, 3), exact)
	},
})

// Linear is activation(x @ weightᵀ + bias) + residual.
var Linear = define(linearOf, &ops.Op{
	Name: "linear",
	Params: []ops.Param{
		{Name: "x", Types: tensor.Floats, Apart: true},
		{Name: "weight", Like: "x", Apart: true},
		{Name: "bias", Like: "x", Optional: true, Apart: true},
		ActivationParam,
		{Name: "residual", Like: "x", Optional: true},
		precision,
	},
	Results:    []ops.Result{{Name: "out", Like: "x"}},
	Shapes:     "x[*rows,k] weight[n?,k] bias~[*rows,n?] residual~[*rows,n?] -> [*rows,n?]",
	Mismatches: map[string]string{"rank": "x needs an axis, and weight must be (outputs, inputs)", "k": innerDimensions},
	Autocast:   []string{"x", "weight", "bias", "residual"},
	Tokens:     []string{"x", "residual"},
	Samples:    sampleLinear,
})

// sampleLinear reaches each way in and out of the tensor cores, the epilogues that need the most registers, each kernel's
// promotion, and split-K.
func sampleLinear(add func(...ops.Arg)) {
	plain := func(t tensor.DType, m, n, k int64) {
		add(samples.Array(t, m, k), samples.Array(t, n, k), samples.None, samples.None, samples.None, exact)
	}
	for _, t := range []tensor.DType{tensor.BFloat16, tensor.Float32, tensor.Float64} {
		plain(t, 4, 4096, 4096)
	}
	t := tensor.BFloat16
	add(samples.Array(t, 8192, 1024), samples.Array(t, 4096, 1024), samples.Array(t, 4096), samples.Text("gelu"),
		samples.Array(t, 8192, 4096), exact)
	plain(t, 8192, 50257, 1024)
	plain(t, 16, 14336, 1024)
	plain(t, 32, 14336, 1024)
	for _, t := range []tensor.DType{tensor.Float16, tensor.Float32} {
		plain(t, 8, 8, samples.Long)
		plain(t, 4096, 4096, samples.Long)
	}
}

const innerDimensions = "their inner dimensions must be equal"

var (
	precision = ops.PrecisionParam(ops.TF32, ops.TF32x3)
	exact     = samples.Text("exact")
)

// The variants.
const (
	naive         ops.Variant = "naive"
	tiled         ops.Variant = "tiled"
	registerTiled ops.Variant = "register_tiled"
	mma           ops.Variant = "mma"
	wgmma         ops.Variant = "wgmma"
	fewRows       ops.Variant = "few_rows"
	small         ops.Variant = "small"
)

// call is either operation's arguments. One that it lacks is None.
type call struct {
	a, b, bias, activation, residual ops.Arg
	transposed                       bool // b's last axis is the inner one, as a weight's is
}

func matmulOf(args []ops.Arg) call { return call{a: args[0], b: args[1]} }

func linearOf(args []ops.Arg) call {
	return call{args[0], args[1], args[2], args[3], args[4], true}
}

// define completes a declaration whose last parameter is the precision.
func define(read func([]ops.Arg) call, op *ops.Op) *ops.Op {
	jobOf := func(args []ops.Arg, out []ops.View) job {
		allowed := ops.PrecisionOf(args[len(args)-1], out[0].Type)
		j := newJob(op.Name, read(args), out[0], allowed == ops.TF32)
		j.tf32x3 = allowed == ops.TF32x3
		return j
	}
	op.Family, op.InPlace = "matmul", true
	op.Variants = []ops.Variant{naive, tiled, registerTiled, mma, wgmma, fewRows, small, cublas}
	op.Refine = func(args []ops.Arg, spec *ops.Spec) error {
		result := spec.Results[0]
		spec.Flops, spec.Split = 2*result.Count()*columns(args[0].View), read(args).split(args, result.Rank())
		return nil
	}
	op.GPU = func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		j := jobOf(args, out)
		if b.Variant == cublas || (b.Variant == ops.Default && j.leftToCuBLAS(b.GPU)) {
			return j.planCuBLAS(b)
		}
		return j.plan(b, b.Variant)
	}
	op.CPU = func(args []ops.Arg, out []ops.View) ops.Task { return jobOf(args, out).onCPU }
	return ops.Register(op)
}

// matrices returns a as (..., m, k) and b as (..., n, k). A vector is one row.
func (c call) matrices() (a, b ops.View) {
	asMatrix := func(v ops.View) ops.View {
		if v.Rank() == 1 {
			return v.WithAxis(0)
		}
		return v
	}
	if a, b = asMatrix(c.a.View), asMatrix(c.b.View); !c.transposed && c.b.Rank() > 1 {
		b = transpose(b)
	}
	return a, b
}

// split lets the batch, the rows and the columns be cut, but not k, whose sum is rounded once. a and b lead args.
func (c call) split(args []ops.Arg, rank int) *ops.Split {
	follows := make([][]int, len(args))
	for i, arg := range args {
		follows[i] = ops.Broadcasting(arg.Rank(), rank)
	}
	batchRank := max(c.a.Rank(), c.b.Rank(), 2) - 2
	own := [2][]int{{batchRank, ops.Uncut}, {ops.Uncut, rank - 1}}
	if c.transposed {
		slices.Reverse(own[1])
	}
	for i, axes := range own {
		follows[i] = []int{ops.Uncut}
		if args[i].Rank() > 1 {
			follows[i] = append(ops.Broadcasting(args[i].Rank()-2, batchRank), axes...)
		}
	}
	return &ops.Split{Follows: follows}
}
