// Package conv holds convolution in one and two dimensions, as torch.nn.functional defines it.
package conv

import (
	"slices"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// The operations. Each takes x, weight, bias, groups and padding_name, and then a stride, a padding and a dilation
// for each axis that the filter moves along. padding_name is None, or "same" or "valid" in place of those paddings.
// The precision comes last.
var (
	Conv1D = define("conv1d", []string{""}, func(add func(...ops.Arg)) {
		t := tensor.BFloat16
		add(samples.Array(t, 8, 4096, 4096), samples.Array(t, 4096, 1, 4), samples.None, samples.Setting(4096), samples.None,
			samples.Setting(1), samples.Setting(3), samples.Setting(1), ops.Exact.AsArg())
	})

	Conv2D = define("conv2d", []string{"_h", "_w"}, func(add func(...ops.Arg)) {
		add(SampleArgs(tensor.BFloat16, true, 64, 128, 128, 56, 3, 1, 1)...)
		add(SampleArgs(tensor.BFloat16, true, 64, 192, 192, 56, 7, 1, 192)...)
		add(SampleArgs(tensor.BFloat16, true, 32, 128, 128, 56, 3, 1, 32)...)
		add(SampleArgs(tensor.BFloat16, true, 32, 128, 128, 56, 3, 1, 8)...)
		add(SampleArgs(tensor.BFloat16, false, 32, 12, 16, 56, 3, 1, 1)...)
		add(SampleArgs(tensor.Float32, true, 64, 128, 128, 28, 3, 1, 1)...)
	})
)

// SampleArgs returns a conv2d with a square filter and padding that keeps the size.
func SampleArgs(t tensor.DType, last bool, images, channels, outputs, side, filter, stride, groups int64) []ops.Arg {
	x, weight := samples.Array(t, images, channels, side, side), samples.Array(t, outputs, channels/groups, filter, filter)
	if last {
		x.Layout, weight.Layout = tensor.Dense(t, x.Shape, []int{0, 2, 3, 1}), tensor.Dense(t, weight.Shape, []int{0, 2, 3, 1})
	}
	moves := []ops.Arg{samples.Setting(stride), samples.Setting(filter / 2), samples.Setting(1)}
	return slices.Concat([]ops.Arg{x, weight, samples.Array(t, outputs), samples.Setting(groups), samples.None}, moves, moves, []ops.Arg{ops.Exact.AsArg()})
}

// The variants.
const (
	direct        ops.Variant = "direct"
	registerTiled ops.Variant = "register_tiled"
	depthwise     ops.Variant = "depthwise"
	implicitGemm  ops.Variant = "implicit_gemm"
	strips        ops.Variant = "strips"
)

// mostSetting bounds a stride, a padding and a dilation.
const mostSetting = 1 << 30

// call is either operation's arguments.
type call struct {
	x, weight, bias, groups, paddingName, precision ops.Arg
	moves                                           []move
}

// move says how the filter goes along one axis.
type move struct{ stride, padding, dilation ops.Arg }

func callOf(args []ops.Arg) call {
	c := call{x: args[0], weight: args[1], bias: args[2], groups: args[3], paddingName: args[4], precision: args[len(args)-1]}
	for settings := range slices.Chunk(args[5:len(args)-1], 3) {
		c.moves = append(c.moves, move{settings[0], settings[1], settings[2]})
	}
	return c
}

func define(name string, axes []string, samples func(add func(...ops.Arg))) *ops.Op {
	params := []ops.Param{
		{Name: "x", Types: tensor.Floats}, {Name: "weight", Like: "x"}, {Name: "bias", Like: "x", Optional: true},
		{Name: "groups", Role: ops.Size},
		{
			Name: "padding_name", Role: ops.Word, Optional: true, Choices: []string{"same", "valid"},
			Shown: "padding", Wanted: `"same", "valid" or integers`,
		},
	}
	for _, axis := range axes {
		for _, setting := range []string{"stride", "padding", "dilation"} {
			params = append(params, ops.Param{Name: setting + axis, Role: ops.Size, Shown: setting})
		}
	}
	precision := ops.PrecisionParam(ops.TF32x3)
	precision.Default = "'exact'"
	return ops.Register(&ops.Op{
		Name: name, Family: "conv", Params: append(params, precision), Results: []ops.Result{{Name: "out"}},
		Refine:   func(args []ops.Arg, spec *ops.Spec) error { return callOf(args).layOut(spec) },
		Autocast: []string{"x", "weight", "bias"},
		Variants: []ops.Variant{direct, registerTiled, depthwise, implicitGemm, strips},
		GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
			return callOf(args).job(name, out[0]).planGPU(b)
		},
		CPU:     func(args []ops.Arg, out []ops.View) ops.Task { return callOf(args).job(name, out[0]).onCPU },
		Samples: samples,
	})
}

// channelAxis returns where the channels of x and the result are: 1 after a batch, and otherwise 0.
func (c call) channelAxis() int { return c.x.Rank() - len(c.moves) - 1 }

func (c call) same() bool { return c.paddingName.Text == "same" }

func (c call) layOut(spec *ops.Spec) error {
	for _, check := range []func() error{c.checkSettings, c.checkShapes} {
		if err := check(); err != nil {
			return err
		}
	}
	channel := c.channelAxis()
	shape := append(slices.Clone(c.x.Shape[:channel]), c.weight.Shape[0])
	for axis := range c.moves {
		length, err := c.resultLength(axis)
		if err != nil {
			return err
		}
		shape = append(shape, length)
	}
	axes := ops.Broadcasting(len(shape), len(shape))
	order := axes
	if c.channelsLast() {
		order = slices.Concat(axes[:channel], axes[channel+1:], axes[channel:channel+1])
	}
	spec.Results, spec.Flops = []tensor.Layout{tensor.Dense(c.x.Type, shape, order)}, 2*shape.Count()*c.weight.Shape[1:].Count()
	spec.Split = &ops.Split{Follows: [][]int{axes[:channel], nil, nil}, Keeps: axes[channel:]} // only the batch is cut
	return nil
}

func (c call) checkSettings() error {
	if c.groups.Int < 1 {
		return fault.New(fault.Value, "groups is %d, but must be at least 1", c.groups.Int)
	}
	for _, m := range c.moves {
		for _, setting := range []struct {
			ops.Arg
			name  string
			least int64
		}{{m.stride, "stride", 1}, {m.padding, "padding", 0}, {m.dilation, "dilation", 1}} {
			if setting.Int < setting.least || setting.Int > mostSetting {
				return fault.New(fault.Value, "%s is %d, but must be from %d to 2^30", setting.name, setting.Int, setting.least)
			}
		}
		if c.same() && m.stride.Int != 1 {
			return fault.New(fault.Value, `stride is %d, but padding "same" needs a stride of 1`, m.stride.Int)
		}
	}
	return nil
}

func (c call) mismatch(format string, args ...any) error {
	return fault.New(fault.Value, "x has shape %v and weight has shape %v, but "+format,
		append([]any{c.x.Shape, c.weight.Shape}, args...)...)
}

func (c call) checkShapes() error {
	x, weight, groups, channel := c.x.Shape, c.weight.Shape, c.groups.Int, c.channelAxis()
	sides := []string{"length", "height, width"}[len(c.moves)-1]
	switch {
	case channel != 0 && channel != 1:
		return c.mismatch("x must be (batch, channels, %s) or (channels, %s)", sides, sides)
	case len(weight) != len(c.moves)+2:
		return c.mismatch("weight must be (outputs, channels / groups, %s)", sides)
	case weight.Count() == 0:
		return c.mismatch("weight must not be empty")
	case x[channel]%groups != 0:
		return c.mismatch("the %d channels must divide into %d groups", x[channel], groups)
	case weight[0]%groups != 0:
		return c.mismatch("the %d outputs must divide into %d groups", weight[0], groups)
	case x[channel]/groups != weight[1]:
		return c.mismatch("with groups=%d weight's second axis must have length %d", groups, x[channel]/groups)
	case x.Count() == 0 && x[:channel].Count() != 0:
		return c.mismatch("only x's batch may be empty")
	case c.bias.Kind == ops.Array && !slices.Equal(c.bias.Shape, weight[:1]):
		return fault.New(fault.Value, "bias has shape %v, but must have one value for each output, %v", c.bias.Shape, weight[:1])
	}
	return nil
}

// padding returns the zeros before an axis. "same" has one more after it if the filter's reach is even.
func (c call) padding(axis int) int64 {
	switch m := c.moves[axis]; {
	case c.same():
		return m.dilation.Int * (c.weight.Shape[2+axis] - 1) / 2
	case c.paddingName.Kind == ops.None:
		return m.padding.Int
	}
	return 0
}

func (c call) resultLength(axis int) (int64, error) {
	length, gaps := c.x.Shape[c.channelAxis()+1+axis], c.weight.Shape[2+axis]-1
	stride, dilation := c.moves[axis].stride.Int, c.moves[axis].dilation.Int
	if c.same() {
		if gaps > 2*mostSetting/dilation {
			return 0, c.mismatch(`with dilation %d "same" is a padding of over 2^30`, dilation)
		}
		return length, nil
	}
	padded := length + 2*c.padding(axis)
	if padded == 0 || gaps > (padded-1)/dilation {
		return 0, c.mismatch("the filter's %d taps, with dilation %d, must fit the padded input's %d", gaps+1, dilation, padded)
	}
	return (padded-1-gaps*dilation)/stride + 1, nil
}
