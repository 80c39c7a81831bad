package quantized

import (
	"slices"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// The variants.
const (
	reference     ops.Variant = "reference"
	dequantized   ops.Variant = "dequantized"
	fullPrecision ops.Variant = "full_precision"
	mma           ops.Variant = "mma"
	wgmma         ops.Variant = "wgmma"
)

// QuantizedLinear multiplies by a weight's values, as they are in x's type if that is a float.
var QuantizedLinear = ops.Register(&ops.Op{
	Name: "quantized_linear", Family: family, InPlace: true,
	Params:  linearParams(),
	Results: []ops.Result{{Name: "out"}},
	Refine: func(args []ops.Arg, spec *ops.Spec) error {
		c, err := readCall(args)
		if err == nil {
			*spec, err = c.check()
		}
		return err
	},
	Autocast: []string{"x", "bias", "residual"},
	Variants: []ops.Variant{reference, dequantized, fullPrecision, mma, wgmma},
	Tokens:   []string{"x", "x_scales", "residual"},
	GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		c := must(readCall(args))
		if err := c.w.checkAligned(); err != nil {
			return err
		}
		return c.job(out[0]).planGPU(b)
	},
	CPU: func(args []ops.Arg, out []ops.View) ops.Task { return must(readCall(args)).job(out[0]).onCPU },
	Samples: func(add func(...ops.Arg)) {
		sample := func(t tensor.DType, m, n, k, bits, group int64, order ops.Arg) {
			q, format := SampleWeight(t, n, k, bits, group)
			add(samples.Array(t, m, k), q, order, format, samples.None, samples.None, samples.None, samples.None)
		}
		sample(tensor.BFloat16, 1, 4096, 4096, 4, 128, samples.Array(tensor.Int32, 4096))
		sample(tensor.BFloat16, 2048, 14335, 4000, 8, 32, samples.None)
		sample(tensor.Float16, 2048, 4096, samples.Long, 4, 128, samples.None)
		t := tensor.BFloat16
		fp8, byRows := SampleFloating(t, 4096, 4096, 8, 0)
		add(samples.Array(tensor.Int8, 2048, 4096), fp8, samples.None, byRows, samples.None, samples.Array(t, 2048, 1), samples.None, samples.None)
		mxfp4, format := SampleFloating(tensor.Float32, 2880, 2880, 4, mxGroup)
		add(samples.Array(tensor.Float32, 16, 2880), mxfp4, samples.None, format, samples.None, samples.Array(tensor.Float32, 16, 90), samples.None, samples.None)
		q, format := SampleWeight(t, 4096, 4096, 4, 128)
		add(samples.Array(t, 4096, 4096), q, samples.None, format, samples.Array(t, 4096), samples.None, samples.Text("gelu"), samples.Array(t, 4096, 4096))
	},
})

func linearParams() []ops.Param {
	activation := matmul.ActivationParam
	activation.Default = "None"
	params := slices.Concat([]ops.Param{{Name: "x", Types: tensor.Floats.And(tensor.Int8)}}, weightParams,
		[]ops.Param{{Name: "bias", Optional: true}, {Name: "x_scales", Types: tensor.Floats, Optional: true}, activation})
	for i := range params {
		params[i].Apart = true
	}
	return append(params, ops.Param{Name: "residual", Optional: true, Default: "None"})
}

// call is the arguments as they came. One that is None has an Invalid type.
type call struct {
	w                          weight
	x, bias, xScales, residual ops.View
	activation                 string
}

func readCall(args []ops.Arg) (call, error) {
	w, err := readWeight(args[1:])
	return call{w, args[0].View, args[4].View, args[5].View, args[7].View, args[6].Text}, err
}

// asMatrix returns a view with at least two axes.
func asMatrix(v ops.View) ops.View {
	for v.Rank() < 2 {
		v = v.WithAxis(0)
	}
	return v
}

func (c call) resultType() (tensor.DType, error) {
	result := c.x.Type
	if result == tensor.Int8 {
		if result = c.xScales.Type; !present(c.xScales) {
			result = c.w.dtype
		}
	}
	for i, v := range c.addends() {
		if present(v) && v.Type != result {
			return result, fault.New(fault.Type, "%s is %v and the result is %v, but they must be alike", addendNames[i], v.Type, result)
		}
	}
	return result, nil
}

var addendNames = [2]string{"bias", "residual"}

func (c call) addends() [2]ops.View { return [2]ops.View{c.bias, c.residual} }

func broadcastsTo(from, to tensor.Shape) bool {
	both, ok := tensor.Broadcast(from, to)
	return ok && slices.Equal(both, to)
}

func (c call) check() (ops.Spec, error) {
	dtype, err := c.resultType()
	if err != nil {
		return ops.Spec{}, err
	}
	mismatch := func(why string) (ops.Spec, error) {
		return ops.Spec{}, fault.New(fault.Value, "x has shape %v and q has shape %v, but %s", c.x.Shape, c.w.shape(), why)
	}
	x := asMatrix(c.x)
	if c.x.Rank() == 0 || columns(x) != c.w.k {
		return mismatch("their last dimensions must be equal")
	}
	lead, ok := tensor.Broadcast(batch(x), batch(c.w.packed))
	if !ok {
		return mismatch("their batch dimensions must broadcast")
	}
	shape := slices.Concat(lead, tensor.Shape{rows(x), c.w.n})
	if c.x.Rank() == 1 {
		shape = slices.Delete(shape, len(lead), len(lead)+1)
	}
	for i, v := range c.addends() {
		if !broadcastsTo(v.Shape, shape) {
			return ops.Spec{}, fault.New(fault.Value, "%s has shape %v, but must broadcast to the result's %v", addendNames[i], v.Shape, shape)
		}
	}
	if s := asMatrix(c.xScales); present(s) && (!broadcastsTo(batch(s), lead) || !divides(rows(s), rows(x)) ||
		(columns(s) != c.w.groups() && !divides(columns(s), c.w.k))) {
		return ops.Spec{}, fault.New(fault.Value, "x_scales has shape %v, but must be (..., rows, groups), where ... broadcasts to %v, "+
			"rows divides %d, and groups is the weight's %d or divides %d", c.xScales.Shape, lead, rows(x), c.w.groups(), c.w.k)
	}
	result := tensor.Dense(dtype, shape, nil)
	return ops.Spec{Results: []tensor.Layout{result}, Flops: 2 * shape.Count() * c.w.k, Split: c.split(len(lead), len(shape))}, nil
}

func divides(part, whole int64) bool { return part == whole || (part > 0 && whole%part == 0) }

// split lets the batch be cut, and the rows unless some but not all of them share their scales.
func (c call) split(lead, rank int) *ops.Split {
	inBatch := func(v ops.View, row int) []int {
		if v.Rank() < 2 {
			return nil
		}
		return append(ops.Broadcasting(v.Rank()-2, lead), row)
	}
	keeps, scaledRow := []int{rank - 1}, lead
	if scaled := rows(asMatrix(c.xScales)); scaled > 1 && scaled < rows(asMatrix(c.x)) {
		keeps, scaledRow = append(keeps, lead), ops.Uncut
	}
	return &ops.Split{Keeps: keeps, Follows: [][]int{
		inBatch(c.x, lead), inBatch(c.w.packed, ops.Uncut), nil, nil, ops.Broadcasting(c.bias.Rank(), rank), inBatch(c.xScales, scaledRow),
		nil, ops.Broadcasting(c.residual.Rank(), rank),
	}}
}

// job is a checked call: out = activation((x * xScales) wᵀ + bias) + residual, for each index of the batch.
//
// Every view but the weight's order has the batch's axes and two more, with strides of zero where it is broadcast. Batch
// axes that share one weight are folded into the rows where the strides allow. A view that the call lacks has an Invalid
// type. Only k may be zero.
type job struct {
	w                     weight
	out, x, bias, xScales ops.View // (m, n), (m, k), (m, n) and (m/xRows, ceil(k/xGroup))
	residual              ops.View // (m, n)
	activation            string
	joined                matmul.Product // if it has layers, what w stands for
	xRows, xGroup         int64          // the rows and columns of x that share one of xScales

	// If out takes only the float32 sums: the elements between those of k's splits, and the type that they will be rounded to.
	splitStride int64
	result      tensor.DType
}

func (c call) job(out ops.View) job {
	likeOut := func(v ops.View) ops.View {
		if v = v.With(v.BroadcastTo(out.Shape)); c.x.Rank() == 1 {
			return v.WithAxis(out.Rank() - 1)
		}
		return v
	}
	j := job{w: c.w, out: likeOut(out), bias: likeOut(c.bias), residual: likeOut(c.residual), activation: c.activation}
	inBatch := func(v ops.View) ops.View {
		v = asMatrix(v)
		return v.With(v.BroadcastTo(append(batch(j.out), rows(v), columns(v))))
	}
	j.x, j.xScales, j.w.packed = inBatch(c.x), inBatch(c.xScales), inBatch(c.w.packed)
	j.xRows, j.xGroup = j.m()/rows(j.xScales), c.w.group
	if groups := columns(j.xScales); groups != c.w.groups() {
		j.xGroup = max(c.w.k/groups, 1)
	}
	ops.FoldIntoRows(&j.w.packed, &j.out, &j.x, &j.bias, &j.xScales, &j.residual)
	return j
}

func (j job) m() int64 { return rows(j.out) }
