package plan

import (
	"slices"
	"testing"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/experts"
	"gokern/gokern/internal/ops/quantized"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// experts returns a call whose sizes are most often those that the tensor cores and a decoding step take.
func (d dice) experts() Request {
	t := oneOf(d, tensor.Float16, tensor.BFloat16, tensor.BFloat16, tensor.BFloat16, tensor.Float64)
	grain, count, array := oneOf[int64](d, 1, 8, 64, 64), oneOf[int64](d, 1, 3, 8, 128, 4096), samples.Array
	if grain == 1 {
		array = d.array
	}
	width, inner := ops.RoundUp(1+d.Int64N(8192), grain), ops.RoundUp(1+d.Int64N(oneOf[int64](d, 200, 2000, 16000)), grain)
	tokens, topK := 1+d.Int64N(oneOf[int64](d, 1, 8, 300, 100_000)), 1+d.Int64N(8)
	layer := func(n, k int64) []ops.Arg {
		args := []ops.Arg{array(t, count, n, k), {}, {}, d.optional(array(t, count, n))}
		switch bits := oneOf[int64](d, 0, 0, 0, 1, 4, 8); bits {
		case 1: // transposed
			args[0].Layout = tensor.Dense(t, args[0].Shape, []int{0, 2, 1})
		case 4, 8:
			args[0], args[2] = quantized.SampleWeight(t, n, k, bits, oneOf[int64](d, 0, 16, 48, 128))
			args[0] = samples.Array(tensor.Uint8, count, args[0].Shape[0], args[0].Shape[1])
		}
		return args
	}
	x, offsets := []ops.Arg{array(t, tokens, width)}, array(tensor.Int64, count+1)
	switch d.IntN(5) {
	case 0:
		return Request{Op: experts.GroupedLinear, Args: slices.Concat(x, layer(inner, width), []ops.Arg{offsets})}
	case 1:
		return Request{Op: experts.WeightGradient, Args: append(x, array(t, tokens, inner), offsets, samples.Setting(count))}
	}
	return Request{Op: experts.MoE, Args: slices.Concat(x, layer(2*inner, width), layer(width, inner), []ops.Arg{
		array(tensor.Int32, tokens, topK), array(tensor.Float32, tokens, topK), samples.Text("gelu"), samples.Setting(d.Int64N(2)),
		ops.Constant(1), d.optional(ops.Constant(7)), d.optional(array(t, tokens, width)),
	})}
}

func TestRandomExpertsArePlannedWithinTheGPUsLimits(t *testing.T) {
	randomFamily{call: dice.experts}.planAtRandom(t, 400)
}
