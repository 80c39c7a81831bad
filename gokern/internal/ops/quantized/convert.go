package quantized

import (
	"fmt"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// Quantize rounds a weight to packed codes.
var Quantize = ops.Register(&ops.Op{
	Name: "quantize", Family: family,
	Params: []ops.Param{
		{Name: "weight", Types: tensor.Floats}, {Name: "bits", Role: ops.Integer},
		{Name: "group_size", Role: ops.Integer, Optional: true}, {Name: "symmetric", Role: ops.Flag},
		{Name: "floating", Role: ops.Flag, Default: "0"}, // bits="fp8"
	},
	Results: []ops.Result{{Name: "q"}},
	Refine: func(args []ops.Arg, spec *ops.Spec) error {
		f, err := quantizedFormat(args)
		if err == nil {
			*spec = byMatrices(f.packedLayout(batch(args[0].View)), args)
		}
		return err
	},
	GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		w := weight{format: must(quantizedFormat(args)), packed: out[0]}
		if err := w.checkAligned(); err != nil {
			return err
		}
		return w.planQuantize(b, args[0].View)
	},
	CPU: func(args []ops.Arg, out []ops.View) ops.Task {
		w := weight{format: must(quantizedFormat(args)), packed: out[0]}
		return func(m ops.Memory) error { return w.quantize(m, args[0].View) }
	},
	Samples: func(add func(...ops.Arg)) {
		weight := samples.Array(tensor.BFloat16, 4096, 4096)
		add(weight, samples.Setting(4), samples.Setting(128), samples.Setting(0), samples.Setting(0))
		add(weight, samples.Setting(8), samples.None, samples.Setting(0), samples.Setting(1))
	},
})

// Dequantize writes a weight's values.
var Dequantize = ops.Register(&ops.Op{
	Name: "dequantize", Family: family, Params: weightParams, Results: []ops.Result{{Name: "out", Types: tensor.Floats}},
	Refine: func(args []ops.Arg, spec *ops.Spec) error {
		w, err := readWeight(args)
		if err == nil {
			*spec = byMatrices(tensor.Dense(w.dtype, w.shape(), nil), args)
		}
		return err
	},
	GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		w := must(readWeight(args))
		if err := w.checkAligned(); err != nil {
			return err
		}
		w.planDequantize(b, out[0])
		return nil
	},
	CPU: func(args []ops.Arg, out []ops.View) ops.Task {
		w := must(readWeight(args))
		return func(m ops.Memory) error { return w.dequantize(m, out[0]) }
	},
	Samples: func(add func(...ops.Arg)) {
		q, format := SampleWeight(tensor.BFloat16, 4096, 4096, 4, 128)
		add(q, samples.None, format)
	},
})

// SampleWeight returns a weight with zero points.
func SampleWeight(t tensor.DType, n, k, bits, group int64) (q, format ops.Arg) {
	return sampleOf(fmt.Sprintf("v1 %d %d uint%d %d packed %v %v", n, k, bits, group, t, t))
}

// SampleFloating returns a weight of FP8, or at 4 bits of MXFP4, whose group must be 32.
func SampleFloating(t tensor.DType, n, k, bits, group int64) (q, _ ops.Arg) {
	return sampleOf(fmt.Sprintf("v2 %d %d %s %d none %v %v", n, k, format{bits: bits, floating: true}.name(), group, floatingScales(bits), t))
}

func sampleOf(text string) (q, format ops.Arg) {
	format = samples.Text(text)
	return ops.View{Layout: must(parseFormat(format)).packedLayout(nil)}.AsArg(), format
}

// quantizedFormat returns the format of what [Quantize] makes of its arguments.
func quantizedFormat(args []ops.Arg) (format, error) {
	from, bits, group, symmetric, floating := args[0].View, args[1], args[2], args[3], args[4].Int == 1
	switch {
	case from.Rank() < 2 || max(rows(from), columns(from)) > longestSide:
		return format{}, fault.New(fault.Value, "weight has shape %v, but must be (..., outputs, inputs), each at most 2^40", from.Shape)
	case (bits.Int != 4 || floating) && bits.Int != 8:
		return format{}, fault.New(fault.Value, `bits is %s, but must be 4 or 8, or "fp8"`, bits.Spelled())
	case group.Kind == ops.Int && group.Int < 1:
		return format{}, fault.New(fault.Value, "group_size is %s, but must be positive, or None for the whole row", group.Spelled())
	}
	f := format{n: rows(from), k: columns(from), bits: bits.Int, zeros: packedZeros, scales: from.Type, dtype: from.Type}
	if f.group = groupWithin(0, f.k); group.Kind == ops.Int {
		f.group = groupWithin(group.Int, f.k)
	}
	if floating {
		f.floating, f.zeros, f.scales = true, noZeros, floatingScales(f.bits)
	} else if symmetric.Int == 1 {
		f.signed, f.zeros = true, noZeros
	}
	return f, nil
}

func (f format) packedLayout(batch tensor.Shape) tensor.Layout {
	return tensor.Dense(tensor.Uint8, append(batch, f.slabs(), f.slabBytes()), nil)
}

// byMatrices describes an operation that makes each matrix of its result from one of its first argument.
func byMatrices(result tensor.Layout, args []ops.Arg) ops.Spec {
	lead, follows := result.Rank()-2, make([][]int, len(args))
	follows[0] = ops.Broadcasting(lead, lead)
	return ops.Spec{Results: []tensor.Layout{result}, Split: &ops.Split{Follows: follows, Keeps: []int{lead, lead + 1}}}
}
