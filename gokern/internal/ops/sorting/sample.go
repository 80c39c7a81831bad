package sorting

import (
	"math/bits"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// Sample draws an index from each row of logits. kernels/sorting/sample.cuh has the formula.
var Sample = ops.Register(&ops.Op{
	Name: "sample", Family: "sorting",
	Params:     sampleParams,
	Results:    []ops.Result{{Name: "out", Type: tensor.Int64}},
	Shapes:     "logits[*rows,tokens] uniform~[*rows] temperature~[*rows] top_k~[*rows] top_p~[*rows] min_p~[*rows] -> [*rows]",
	Mismatches: map[string]string{"rank": "it needs a last axis of tokens"},
	Refine: func(args []ops.Arg, spec *ops.Spec) error {
		rows := args[0].Rank() - 1
		if args[0].Shape[rows] == 0 && spec.Results[0].Count() > 0 {
			return fault.New(fault.Value, "logits has shape %v, but a row needs at least one token", args[0].Shape)
		}
		if args[1+topK].Kind == ops.Float {
			return fault.New(fault.Type, "top_k is a float, but must be an integer, an array of them or None")
		}
		spec.Split = &ops.Split{Follows: [][]int{append(ops.Broadcasting(rows, rows), ops.Uncut)}}
		for _, arg := range args[1:] {
			spec.Split.Follows = append(spec.Split.Follows, ops.Broadcasting(arg.Rank(), rows))
		}
		return nil
	},
	GPU: planSample,
	CPU: func(args []ops.Arg, out []ops.View) ops.Task {
		return func(m ops.Memory) error { return sampleOnCPU(m, args, out[0]) }
	},
	Samples: func(add func(...ops.Arg)) {
		number := ops.Constant(0.5)
		add(samples.Array(tensor.Float32, 64, 128256), samples.Array(tensor.Float32, 64), number, samples.Array(tensor.Int32, 64), number, samples.None)
	},
})

// The settings, which follow the logits.
const (
	uniform = iota
	temperature
	topK
	topP
	minP
	settings
)

var (
	wideFloats   = tensor.Types{tensor.Float32, tensor.Float64}
	sampleParams = []ops.Param{
		{Name: "logits", Types: tensor.Floats},
		{Name: "uniform", Role: ops.Operand, Types: wideFloats},
		{Name: "temperature", Role: ops.Operand, Types: wideFloats},
		{Name: "top_k", Role: ops.Operand, Types: tensor.Types{tensor.Int32, tensor.Int64}, Optional: true},
		{Name: "top_p", Role: ops.Operand, Types: wideFloats, Optional: true},
		{Name: "min_p", Role: ops.Operand, Types: wideFloats, Optional: true},
	}
)

// setting returns an argument, with the number that filters nothing in place of None.
func setting(args []ops.Arg, which int) ops.Arg {
	if arg := args[1+which]; arg.Kind != ops.None {
		return arg
	}
	return ops.Constant(float64(ops.Bit(which == topP)))
}

// fractionBits returns those of a token's weight, which leave room for the sum of a row's.
func fractionBits(tokens int64) int64 { return int64(63 - bits.Len64(uint64(tokens))) }

func planSample(b *ops.Builder, args []ops.Arg, results []ops.View) error {
	out, logits := results[0], args[0].View
	s, err := newSelection(b, logits, out.Rank(), 1)
	if err != nil {
		return err
	}
	p := new(ops.Params).Address("out", out).Address("logits", logits)
	views := []ops.View{out, logits.With(logits.Without(s.axis))}
	for which := range settings {
		arg, array, number, bytes := setting(args, which), out, ops.Constant(0), int64(0)
		if arg.Kind == ops.Array {
			array, bytes = arg.With(arg.BroadcastTo(out.Shape)), arg.Type.Size()
		} else {
			number = arg
		}
		param := sampleParams[1+which]
		p.Struct(param.Name, new(ops.Params).Address("data", array).Int("bytes", bytes).Number("number", number, param.Types[1]))
		views = append(views, array)
	}
	k := ops.Kernel{Name: "sample", Header: "sorting/sample.cuh", Design: "Sample", Config: ops.Config{"Largest": true}}
	return s.launch(b, k, leastCapacity, p.Int("fraction_bits", fractionBits(s.width())), ops.NewLoops(-1, views...))
}
