package plan

import (
	"testing"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/conv"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

func randomConvolution(d dice) Request {
	small := func() int64 { return oneOf(d, 1, 1+d.Int64N(12), 8<<d.IntN(6)) }
	t, op := oneOf(d, tensor.BFloat16, tensor.Float16, tensor.Float32, tensor.Float64), oneOf(d, conv.Conv1D, conv.Conv2D)
	groups, channels, outputs := oneOf(d, 1, small()), small(), small()
	if d.IntN(2) == 0 {
		groups, channels, outputs = small(), 1, 1
	}
	x, weight, moves := tensor.Shape{small(), groups * channels}, tensor.Shape{groups * outputs, channels}, []ops.Arg{}
	for len(moves) < len(op.Params)-6 {
		taps, dilation := oneOf(d, 1, 3, 1+d.Int64N(12)), oneOf(d, 1, 1, 1, small())
		x, weight = append(x, (taps-1)*dilation+max(d.length(), 1)), append(weight, taps)
		moves = append(moves, samples.Setting(oneOf(d, 1, 1, 2, small())), samples.Setting(oneOf(d, 0, taps/2, small())), samples.Setting(dilation))
	}
	args := []ops.Arg{d.array(t, x...), d.array(t, weight...), d.optional(d.array(t, weight[0])), samples.Setting(groups), {}}
	return Request{Op: op, Args: append(append(args, moves...), oneOf(d, ops.Exact, ops.TF32x3).AsArg())}
}

func TestRandomConvolutionsPlan(t *testing.T) {
	randomFamily{call: randomConvolution, excused: gridTooSmall}.planAtRandom(t, 1000)
}
