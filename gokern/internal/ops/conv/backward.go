package conv

import (
	"slices"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// DepthwiseBackward gives the gradients that its flags ask for, of a batched 2-D convolution with a group for each channel and
// output. The paddings are those before the first row and column, and grad's shape implies the others.
var DepthwiseBackward = ops.Register(&ops.Op{
	Name: "depthwise_conv_backward", Family: "conv", Internal: true,
	Params: []ops.Param{
		{Name: "grad", Types: tensor.Floats}, {Name: "x", Like: "grad"}, {Name: "weight", Like: "grad"},
		{Name: "stride_h", Role: ops.Size}, {Name: "stride_w", Role: ops.Size}, {Name: "padding_h", Role: ops.Size}, {Name: "padding_w", Role: ops.Size},
		{Name: "needs_x", Role: ops.Flag}, {Name: "needs_weight", Role: ops.Flag}, {Name: "needs_bias", Role: ops.Flag},
	},
	Results: []ops.Result{
		{Name: "x_grad", If: "needs_x"}, {Name: "weight_grad", If: "needs_weight", ZeroIfEmpty: []string{"grad"}},
		{Name: "bias_grad", If: "needs_bias", ZeroIfEmpty: []string{"grad"}},
	},
	Refine: layOutGradients,
	GPU:    func(b *ops.Builder, args []ops.Arg, out []ops.View) error { return backwardOf(args, out).planGPU(b) },
	CPU:    func(args []ops.Arg, out []ops.View) ops.Task { return backwardOf(args, out).onCPU },
	Samples: func(add func(...ops.Arg)) {
		for _, each := range []struct {
			last           bool
			filter, stride int64
		}{{true, 7, 1}, {false, 3, 2}} {
			forward := SampleArgs(tensor.BFloat16, each.last, 64, 192, 192, 56, each.filter, each.stride, 192)
			grad, yes := SampleArgs(tensor.BFloat16, each.last, 64, 192, 192, 56/each.stride, 1, 1, 192)[0], samples.Setting(1)
			add(grad, forward[0], forward[1], forward[5], forward[5], forward[6], forward[6], yes, yes, yes)
		}
	},
})

// backward is the forward pass's job, with the result's gradient as out, and the gradients that are wanted.
type backward struct {
	job
	xGrad, weightGrad, biasGrad ops.View
}

func backwardOf(args []ops.Arg, out []ops.View) backward {
	return backward{job{
		name: "conv_backward", out: args[0].View, x: args[1].View, weight: args[2].View, groups: args[2].Shape[0],
		stride: [2]int64{args[3].Int, args[4].Int}, padding: [2]int64{args[5].Int, args[6].Int}, dilation: [2]int64{1, 1},
	}, out[0], out[1], out[2]}
}

// dense returns a layout of that shape in x's memory format.
func (j job) dense(shape tensor.Shape) tensor.Layout {
	if (call{x: j.x.AsArg(), weight: j.weight.AsArg(), moves: make([]move, 2)}).channelsLast() {
		return tensor.Dense(j.x.Type, shape, []int{batchAxis, heightAxis, widthAxis, channelAxis})
	}
	return tensor.Dense(j.x.Type, shape, nil)
}

func layOutGradients(args []ops.Arg, spec *ops.Spec) error {
	grad, x, weight := args[0].Shape, args[1].Shape, args[2].Shape
	if len(grad) != 4 || len(x) != 4 || len(weight) != 4 || !slices.Equal(grad[:2], x[:2]) || !slices.Equal(weight[:2], tensor.Shape{x[1], 1}) ||
		weight.Count() == 0 || x[1:].Count() == 0 || grad[1:].Count() == 0 {
		return fault.New(fault.Value, "grad has shape %v, x has shape %v and weight has shape %v, but those are no depthwise convolution's", grad, x, weight)
	}
	j := backwardOf(args, make([]ops.View, 3))
	if min(j.stride[0], j.stride[1]) < 1 || min(j.padding[0], j.padding[1]) < 0 || max(j.padding[0], j.padding[1]) > maxSide/4 || !j.suitsWindows() {
		return fault.New(fault.Value, "the filter is %v, the strides are %v and the paddings are %v, but the gradient %s", weight[2:], j.stride, j.padding, windowLimits)
	}
	for i, layout := range []tensor.Layout{j.dense(x), tensor.Dense(j.x.Type, weight, nil), tensor.Dense(j.x.Type, weight[:1], nil)} {
		if args[7+i].Int != 0 {
			spec.Results = append(spec.Results, layout)
		}
	}
	if len(spec.Results) == 0 {
		return fault.New(fault.Value, "no gradient is asked for")
	}
	spec.Flops = 2 * (args[7].Int + args[8].Int) * grad.Count() * j.taps()
	return nil
}

// stepped returns every step-th element of an axis, from first on to whichever end that leads.
func stepped(v ops.View, axis int, first, step int64) ops.View {
	v = v.Moved(first * v.Strides[axis]).With(v.Clone())
	v.Shape[axis], v.Strides[axis] = ops.CeilDiv(v.Shape[axis]-first, step), v.Strides[axis]*step
	if step < 0 {
		v.Shape[axis] = first/-step + 1
	}
	return v
}

// phase returns the convolution that gives x's gradient at the pixels with these remainders by the strides: of the result's
// gradient, by the taps that reach those pixels, in reverse. Its padding may be negative. It reports whether any tap does.
func (j backward) phase(remainders [2]int64) (p job, reached bool) {
	p, reached = job{name: j.name, out: j.xGrad, x: j.out, weight: j.weight, groups: j.groups, stride: j.dilation, dilation: j.dilation}, true
	for i, remainder := range remainders {
		axis, stride := heightAxis+i, j.stride[i]
		first := (remainder + j.padding[i]) % stride
		taps := ops.CeilDiv(j.weight.Shape[axis]-first, stride)
		p.out, p.padding[i] = stepped(p.out, axis, remainder, stride), taps-1-(remainder+j.padding[i])/stride
		if reached = reached && taps > 0; reached {
			p.weight = stepped(p.weight, axis, first+(taps-1)*stride, -stride)
		}
	}
	return p, reached
}
