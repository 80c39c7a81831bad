package plan

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/quantized"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// weight returns a quantised weight of any format, as its operations take it, and how many groups a row has.
func (d dice) weight(t tensor.DType, batch tensor.Shape, n, k int64) (args []ops.Arg, groups int64) {
	bits, group := oneOf[int64](d, 4, 8), oneOf(d, 0, 32, 32, 64, 128, 128, 128+128*d.Int64N(8), 16+16*d.Int64N(40), d.length())
	zeros := oneOf(d, "none", "none", "packed", "packed", "packed", "packed", "wide")
	scales := oneOf(d, t, t, t, t, tensor.Float32, tensor.Float32, tensor.Float64)
	version, codes := 1, fmt.Sprint(oneOf(d, "int", "uint"), bits)
	if d.IntN(3) == 0 {
		if version, codes, zeros, scales = 2, "fp8", "none", tensor.Float32; bits == 4 {
			codes, group, scales = "mxfp4", 32, tensor.Uint8
		}
	}
	if groups = min(k, 1); group > 0 {
		groups = ops.CeilDiv(k, group)
	}
	record := 64*scales.Size() + 8*map[string]int64{"packed": bits, "wide": 32}[zeros]
	packed := slices.Concat(batch, tensor.Shape{ops.CeilDiv(n, 64), ops.CeilDiv(k, 64)*512*bits + groups*record})
	format := fmt.Sprintf("v%d %d %d %s %d %s %v %v", version, n, k, codes, group, zeros, scales, t)
	return []ops.Arg{samples.Array(tensor.Uint8, packed...), oneOf(d, ops.Arg{}, d.optional(d.array(tensor.Int32, k))), samples.Text(format)}, groups
}

func (d dice) quantized() Request {
	t := oneOf(d, tensor.Float16, tensor.Float16, tensor.BFloat16, tensor.BFloat16, tensor.BFloat16, tensor.Float32, tensor.Float64)
	m, n, k, batch := d.length(), d.length(), d.length(), tensor.Shape{}
	for range oneOf(d, 0, 0, 0, 1, 1, 2, 5) {
		batch = append(batch, oneOf(d, 1, 2, 3, 7, 12, d.length()))
	}
	weight, groups := d.weight(t, oneOf(d, nil, d.broadcasting(batch)), n, k)
	switch d.IntN(16) {
	case 0:
		return Request{Op: quantized.Dequantize, Args: weight}
	case 1:
		return Request{Op: quantized.Quantize, Args: []ops.Arg{
			d.array(t, append(batch, n, k)...), samples.Setting(oneOf[int64](d, 4, 8)), d.optional(samples.Setting(1 + d.length())), samples.Setting(d.Int64N(2)),
			samples.Setting(0),
		}}
	}
	x, xScales := d.array(t, append(d.broadcasting(batch), m, k)...), ops.Arg{}
	switch d.IntN(12) {
	case 0:
		x = d.array(t, k)
	case 1, 2:
		x = d.array(oneOf(d, t, tensor.Int8), x.Shape...)
		xScales = d.array(t, append(d.broadcasting(x.Shape[:x.Rank()-2]), oneOf(d, 1, m), oneOf(d, 1, groups, k))...)
	}
	r := Request{Op: quantized.QuantizedLinear, Args: slices.Concat([]ops.Arg{x}, weight, []ops.Arg{{}, xScales, {}, {}})}
	if spec, err := check(r); err == nil {
		r.Args[4] = d.optional(oneOf(d, d.array(t, n), d.array(t, d.broadcasting(spec.Results[0].Shape)...)))
		r.Args[7] = d.optional(d.array(t, d.broadcasting(spec.Results[0].Shape)...))
	}
	return r
}

// quantizedExcuse also lets quantize refuse an out that no earlier call could have given.
func quantizedExcuse(r Request, p *Plan, err error) bool {
	return gridTooSmall(r, p, err) || r.Op == quantized.Quantize && r.Out != nil && strings.HasPrefix(err.Error(), "q is")
}

func TestRandomQuantizedCallsArePlannedWithinTheGPUsLimits(t *testing.T) {
	randomFamily{call: dice.quantized, excused: quantizedExcuse}.planAtRandom(t, 2000)
}
