package plan

import (
	"slices"
	"strings"
	"testing"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/fp8"
	"gokern/gokern/internal/ops/quantized"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// scaled returns FP8 codes, and their scales in any blocks.
func (d dice) scaled(shape ...int64) []ops.Arg {
	scales, last := slices.Clone(shape), len(shape)-1
	if scales[last] = oneOf(d, 1, ops.CeilDiv(shape[last], 128)); last > 0 {
		scales[last-1] = oneOf(d, 1, ops.CeilDiv(shape[last-1], 128), shape[last-1])
	}
	return []ops.Arg{d.array(oneOf(d, tensor.Float8s...), shape...), d.array(tensor.Float32, oneOf(d, scales, scales, nil)...)}
}

func (d dice) fp8() Request {
	t, n, k, group := oneOf(d, tensor.BFloat16, tensor.Float16, tensor.Float32), d.length(), d.length(), oneOf[int64](d, 0, 128)
	rows := oneOf(d, tensor.Shape{}, tensor.Shape{d.length()}, tensor.Shape{d.length()}, tensor.Shape{3, d.length()})
	shape, none, dtype := slices.Concat(rows, tensor.Shape{k}), samples.None, []ops.Arg{samples.Text(t.String())}
	layer := func(n int64) []ops.Arg {
		q, format := quantized.SampleFloating(t, n, k, 8, group)
		return []ops.Arg{q, none, format, d.optional(d.array(t, n))}
	}
	side := func() ops.Arg { return oneOf(d, none, samples.Setting(1), samples.Setting(128)) }
	format, x := []ops.Arg{side(), side(), samples.Text(oneOf(d, tensor.Float8s...).String())}, d.scaled(shape...)
	values, other, weight := d.array(t, shape...), d.array(t, shape...), d.scaled(n, k)
	residual := d.optional(d.array(t, append(rows, n)...))
	call := func(op *ops.Op, args ...[]ops.Arg) Request { return Request{Op: op, Args: slices.Concat(args...)} }
	return oneOf(d,
		call(fp8.Quantize, []ops.Arg{values}, format),
		call(fp8.Gate, []ops.Arg{values, other, samples.Text("gelu")}, format),
		call(fp8.RMSNorm, []ops.Arg{values, d.optional(other), d.optional(d.array(t, k)), ops.Constant(1), none}, format),
		call(fp8.ScaledLinear, x, []ops.Arg{weight[0], none, none, d.optional(d.array(t, n)), weight[1], residual}, dtype),
		call(fp8.ScaledLinear, x, layer(n), []ops.Arg{none, residual}, dtype),
		call(fp8.ScaledMultiLinear, x, layer(n), layer(d.length()), layer(d.length()), dtype),
		call(fp8.ScaledGatedLinear, x, layer(n), layer(n), []ops.Arg{samples.Text("silu")}, dtype))
}

func TestRandomFP8CallsArePlannedWithinTheGPUsLimits(t *testing.T) {
	excused := func(r Request, p *Plan, err error) bool {
		return gridTooSmall(r, p, err) || strings.Contains(err.Error(), "must each be at most")
	}
	randomFamily{call: dice.fp8, excused: excused}.planAtRandom(t, 400)
}
