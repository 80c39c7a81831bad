package conv

import (
	"fmt"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// maxSide bounds what every kernel but the direct one counts in 32 bits.
const maxSide = 1 << 30

func (j job) planGPU(b *ops.Builder) error {
	variant := b.Variant
	if variant == ops.Default {
		variant = j.fastest(b.GPU)
	}
	if why := j.refusal(b.GPU, variant); why != "" {
		return b.Refuse("%s", why)
	}
	switch variant {
	case direct:
		j.planDirect(b)
		return nil
	case depthwise:
		return j.planDepthwise(b)
	case strips:
		return j.planStrips(b)
	}
	return j.planGemm(b, variant == implicitGemm)
}

// refusal returns why a variant cannot serve the call, if it cannot.
func (j job) refusal(gpu *driver.Properties, variant ops.Variant) string {
	filter, longest := sides(j.weight), int64(0)
	for i, side := range sides(j.x) {
		longest = max(longest, side, j.padding[i], sides(j.out)[i])
	}
	switch {
	case variant == direct:
		return ""
	case variant == depthwise && (j.groups != j.x.Shape[channelAxis] || j.groups != j.out.Shape[channelAxis]):
		return fmt.Sprintf("needs a group for each channel and output, but there are %d, %d and %d",
			j.groups, j.x.Shape[channelAxis], j.out.Shape[channelAxis])
	case variant == depthwise && j.x.Type == tensor.Float64:
		return "does not take float64"
	case variant == depthwise && (!j.suitsWindows() || longest > maxSide/4):
		return windowLimits
	case variant == implicitGemm && gpu.Arch < 80 && j.x.Type != tensor.Float16:
		return fmt.Sprintf("needs sm_80 or later for any type but float16, but this GPU is sm_%d", gpu.Arch)
	case variant == strips && (!j.suitsStrips() || longest > maxSide/4):
		return stripLimits
	case max(longest, j.pixels(), j.x.Shape[batchAxis]*j.groups, (j.weight.Shape[channelAxis]+64)*filter[0]*filter[1]) > maxSide:
		return fmt.Sprintf("needs at most %d pixels, planes and weights for an output", maxSide)
	}
	return ""
}

const windowLimits = "needs a filter of at most 11 by 11 or 1 by 32, a stride of 1 or 2, no dilation, and sides of at most 2^28"

// suitsWindows reports whether the filter and its moves are ones that the depthwise kernels take.
func (j job) suitsWindows() bool {
	filter := sides(j.weight)
	return max(filter[0], filter[1]) <= 11+21*ops.Bit(filter[0] == 1) && max(j.stride[0], j.stride[1]) <= 2 && max(j.dilation[0], j.dilation[1]) == 1
}

// sides returns a view's height and width.
func sides(v ops.View) [2]int64 { return [2]int64(v.Shape[heightAxis:]) }

// pixels returns the results for each output.
func (j job) pixels() int64 { return j.out.Count() / j.out.Shape[channelAxis] }

func (j job) kernel(name, design string, config ops.Config) ops.Kernel {
	return ops.Kernel{
		Name: fmt.Sprintf("%s_%s_%s", j.name, name, j.x.Type.Short()), Header: "conv/" + name + ".cuh", Design: design,
		Config: config.With(ops.Config{"Element": j.x.Type}),
	}
}

// images returns an Images of kernels/conv/job.cuh.
func images(v ops.View) *ops.Params {
	return new(ops.Params).Address("data", v).
		Stride("image", v, batchAxis).Stride("channel", v, channelAxis).Stride("row", v, heightAxis).Stride("column", v, widthAxis).
		Int("height", v.Shape[heightAxis]).Int("width", v.Shape[widthAxis])
}

// params starts a kernel's parameters with its ConvJob.
func (j job) params() *ops.Params {
	p := new(ops.Params).Struct("out", images(j.out)).Struct("x", images(j.x)).Struct("weight", images(j.weight))
	biased := j.bias.Type != tensor.Invalid
	if biased {
		p.Address("bias", j.bias).Stride("bias_step", j.bias, 0)
	} else {
		p.Int("bias", 0).Int("bias_step", 0)
	}
	p.Bool("biased", biased).Int("stride", j.stride[:]...).Int("padding", j.padding[:]...).Int("dilation", j.dilation[:]...)
	return new(ops.Params).Struct("job", p)
}

func (j job) planDirect(b *ops.Builder) {
	inner := tensor.Dense(tensor.Uint8, j.out.Shape, tensor.Order(j.out.Layout)).Strides
	b.Launch(j.kernel("direct", "ConvDirect", ops.Config{"Index": ops.Index(j.out.Count())}), ops.Grid(j.out.Count(), 256, 256),
		j.params().Int("count", j.out.Count()).Int("channels", j.weight.Shape[channelAxis]).Divisor("outputs", j.weight.Shape[0]/j.groups).
			Divisor("inner_elements", inner...).Divisor("sizes", j.out.Shape...))
}
