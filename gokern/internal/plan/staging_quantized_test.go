package plan

import (
	"slices"
	"testing"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/quantized"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

func TestChunksKeepQuantizedWeightsAndSharedScalesWhole(t *testing.T) {
	const m, n, k = 1 << 17, 8192, 8192
	format, none := ops.Arg{Kind: ops.Text, Text: "v1 8192 8192 uint8 0 none float32 float32"}, ops.Arg{}
	const slabs, slabBytes = n / 64, 64 * (k + 4)
	product := func(scaledRows int64) []ops.Arg {
		return []ops.Arg{samples.Array(tensor.Int8, m, k), samples.Array(tensor.Uint8, slabs, slabBytes), none, format,
			samples.Array(tensor.Float32, n), samples.Array(tensor.Float32, scaledRows, 1), none, none}
	}
	for _, c := range []struct {
		op    *ops.Op
		args  []ops.Arg
		whole []bool // by the result's axis
	}{
		{quantized.QuantizedLinear, product(m), []bool{false, true}},
		{quantized.QuantizedLinear, product(1), []bool{false, true}},
		{quantized.QuantizedLinear, product(m / 2), []bool{true, true}},
		{quantized.Dequantize, []ops.Arg{samples.Array(tensor.Uint8, 64, slabs, slabBytes), none, format}, []bool{false, true, true}},
		{quantized.Quantize, []ops.Arg{samples.Array(tensor.Float32, 64, n, k), {Kind: ops.Int, Int: 4}, none, {Kind: ops.Int}, {Kind: ops.Int}},
			[]bool{false, true, true}},
	} {
		op := withScratch(c.op, func([]ops.Arg, ops.View) int64 { return 0 })
		p := mustMake(t, Request{Op: op, Args: c.args, OnHost: true, GPU: &samples.GPUs[2]})
		var whole []bool
		for axis, size := range p.Steps[0].Staging.size {
			whole = append(whole, size == p.Results[0].Shape[axis])
		}
		if !slices.Equal(whole, c.whole) {
			t.Errorf("%s cuts %v into chunks of %v", op.Name, p.Results[0].Shape, p.Steps[0].Staging.size)
		}
	}
}
