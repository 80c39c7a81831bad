// Package gray holds rgb_to_gray.
package gray

import (
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/tensor"
)

// RGBToGray is the operation. Its weights are a name, or else three numbers.
var RGBToGray = &ops.Op{
	Name: "rgb_to_gray",
	Params: []ops.Param{
		{Name: "image", Role: ops.ArrayOnly}, {Name: "weights", Role: ops.Setting},
		{Name: "weights[0]", Role: ops.Number}, {Name: "weights[1]", Role: ops.Number}, {Name: "weights[2]", Role: ops.Number},
	},
	Variants: []ops.Variant{"naive"},
	Check:    check,
	GPU:      planGPU,
	CPU:      task,
}

var namedWeights = map[formula][3]float64{percent: {0.21, 0.72, 0.07}, bt601: {0.299, 0.587, 0.114}}

func formulaOf(args []ops.Arg) formula {
	switch {
	case args[2].Kind == ops.Float:
		return custom
	case args[1].Kind == ops.Text:
		return bt601
	}
	return percent
}

func check(args []ops.Arg) (ops.Spec, error) {
	image, last := args[0], args[0].Rank()-1
	switch {
	case image.Type != tensor.Uint8 && !image.Type.IsFloat():
		return ops.Spec{}, fault.New(fault.Type, "image is %v, but must be uint8 or floating-point", image.Type)
	case last < 0 || (image.Shape[last] != 3 && image.Shape[last] != 4):
		return ops.Spec{}, fault.New(fault.Value, "image has shape %v, but needs 3 or 4 channels last", image.Shape)
	case args[1].Kind != ops.None && args[1].Text != "bt601":
		return ops.Spec{}, fault.New(fault.Value, `weights is %q, but must be None, "bt601" or three numbers`, args[1].Text)
	}
	pixels := image.Without(last)
	return ops.Spec{
		Results: []tensor.Layout{tensor.Dense(image.Type, pixels.Shape, tensor.Order(pixels))},
		Flops:   5 * pixels.Count(),
		Split:   ops.Split{Trailing: 1},
	}, nil
}

func task(args []ops.Arg, out []ops.View) ops.Task {
	f := formulaOf(args)
	return func(m ops.Memory) error {
		weights := namedWeights[f]
		if f == custom {
			for i := range weights {
				weights[i] = *(*float64)(m.Address(args[2+i].View))
			}
		}
		return grayCPU(m.Array(out[0]), m.Array(args[0].View), f, weights)
	}
}

// job is a call as the kernels see it.
type job struct {
	elementwise.Map
	out, red    ops.View
	channels    int64
	channelStep int64 // in bytes
	weights     []ops.Arg
}

func planGPU(b *ops.Builder, args []ops.Arg, out []ops.View) error {
	image, last, f := args[0], args[0].Rank()-1, formulaOf(args)
	j := job{out: out[0], red: image.With(image.Without(last)), channels: image.Shape[last],
		channelStep: image.Strides[last], weights: args[2:]}
	j.Map = elementwise.Map{Name: "rgb_to_gray", Prelude: `#include "common/gray.cuh"`,
		Formula: "GrayWeighted", Compute: image.Type.Compute()}
	if image.Type == tensor.Uint8 {
		j.Formula, j.Compute = "GrayWeightedBytes", tensor.Float64
		if name, fixed := map[formula]string{percent: "GrayPercent", bt601: "GrayBt601"}[f]; fixed {
			j.Formula, j.Compute = name, tensor.Int32
		}
	}
	if w, named := namedWeights[f]; named {
		j.weights = []ops.Arg{ops.Constant(w[0]), ops.Constant(w[1]), ops.Constant(w[2])}
	}

	loops, size := ops.NewLoops(-1, j.out, j.red), image.Type.Size()
	pitch := loops.Inner(1) / size
	switch {
	case b.Variant == "naive":
		j.planNaive(b)
	case j.channelStep == size && (pitch == 3 || pitch == 4) && loops.Dense(0) && loops.Sequential(1, pitch*size):
		j.planPacked(b, pitch)
	default:
		green, blue := j.red.Moved(j.channelStep), j.red.Moved(2*j.channelStep)
		j.Plan(b, j.out, append([]ops.Arg{j.red.AsArg(), green.AsArg(), blue.AsArg()}, j.weights...)...)
	}
	return nil
}

// begin returns what both designs' template arguments and parameters begin with.
func (j job) begin(kind, design string, args ...any) (ops.Kernel, *ops.Params) {
	params := new(ops.Params).Address(j.out, j.red)
	for _, weight := range j.weights {
		params.Number(weight, j.Compute)
	}
	return ops.Kernel{Name: j.Name + "_" + kind + "_" + j.out.Type.Short(), Header: "gray_" + kind + ".cuh",
		Design: design, Args: append([]any{j.Formula, j.Compute, j.out.Type}, args...)}, params
}

func (j job) planPacked(b *ops.Builder, pitch int64) {
	span := ops.NewSpan(j.out, ops.Alignment/j.out.Type.Size())
	loading := span.Reach(j.red, pitch)
	if loading == ops.Shifted || pitch > j.channels { // the last pixel's fourth element may not exist
		span = span.Inset()
	}
	threads, unroll := b.Threads(256), b.Unroll(1)
	kernel, params := j.begin("packed", "GrayPacked", threads, span.Width, unroll, pitch, loading)
	b.Launch(kernel, ops.Line(span.Runs, threads*unroll, threads), params.Span(span))
}

func (j job) planNaive(b *ops.Builder) {
	const side = 16
	out, red, size := j.out, j.red, j.out.Type.Size()
	columns, outStep, pixelStep := int64(1), int64(0), int64(0)
	if last := out.Rank() - 1; last >= 0 {
		columns, outStep, pixelStep = out.Shape[last], out.Strides[last], red.Strides[last]
		out, red = out.With(out.Without(last)), red.With(red.Without(last))
	}
	rows := ops.NewLoops(-1, out, red)
	kernel, params := j.begin("naive", "GrayNaive", side, rows.KernelRank(), ops.Index(rows.Runs()))
	geometry := driver.Geometry{
		Grid:  [3]int64{ops.CeilDiv(columns, side), min(ops.CeilDiv(rows.Runs(), side), ops.MaxGridY), 1},
		Block: [3]int64{side, side, 1},
	}
	b.Launch(kernel, geometry, params.Walk(rows).Int(columns, outStep/size, pixelStep/size, j.channelStep/size))
}
