package projections

import (
	"fmt"
	"slices"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/ops/quantized"
	"gokern/gokern/internal/tensor"
)

func (c call) planGPU(b *ops.Builder, out ops.View) error {
	if alone := len(c.layers) == 1; b.Variant == wgmma || (b.Variant == ops.Default && !alone) {
		plan, why := c.inOneLaunch(b.GPU, out)
		if why == "" {
			return plan(b)
		}
		if b.Variant == wgmma {
			return c.planThroughScratch(b, out)
		}
	}
	c.planComposed(b, out)
	return nil
}

// planThroughScratch serves a result whose layout alone is in the way.
func (c call) planThroughScratch(b *ops.Builder, out ops.View) error {
	dense := b.Scratch(tensor.Dense(out.Type, out.Shape, nil))
	plan, why := c.inOneLaunch(b.GPU, dense)
	if why != "" {
		return b.Refuse("%s", why)
	}
	err := plan(b)
	elementwise.Copy(b, out, dense)
	return err
}

// inOneLaunch returns the planner of Hopper's kernel for the weights' kind, or why that cannot serve the call.
func (c call) inOneLaunch(gpu *driver.Properties, out ops.View) (plan func(*ops.Builder) error, why string) {
	p, why := c.joined(gpu, out)
	switch {
	case why != "":
		return nil, why
	case c.layers[0].isQuantized():
		return p.Plan, p.Refusal(gpu)
	}
	return p.Product.Plan, p.Product.Refusal()
}

// joined returns the layers as Hopper's kernels take them, or why none of those can.
func (c call) joined(gpu *driver.Properties, out ops.View) (_ quantized.Product, why string) {
	x, out, folded := asMatrices(c.x.View, out)
	p := quantized.Product{Product: matmul.Product{Name: c.name, X: x, Out: out, Gated: c.gated, Activation: c.activation.Text}}
	switch {
	case gpu.Arch != 90:
		return p, fmt.Sprintf("needs Hopper (sm_90), but this GPU is sm_%d", gpu.Arch)
	case x.Type.Size() != 2:
		return p, fmt.Sprintf("needs x to have a 16-bit type, but it is %v", x.Type)
	case !folded:
		return p, "needs x and the result to have evenly spaced rows"
	case x.Count() == 0 || max(x.Shape[0], x.Shape[1], out.Shape[1]) > maxSide:
		return p, fmt.Sprintf("needs each dimension to be from 1 to %d", maxSide)
	}
	for _, l := range c.layers {
		switch {
		case l.isQuantized() != c.layers[0].isQuantized() || l.order.Present():
			return p, "needs weights that are all dense, or all quantised without act-order"
		case l.n == 0 || l.n%2 != 0 || !ops.InVectors(out, 2) || (l.bias.Present() && !ops.InVectors(l.bias.View, 2)):
			return p, "needs a positive, even number of outputs from each weight, dense and aligned to 4 bytes in the result and the biases"
		}
		p.Layers, p.Formats = append(p.Layers, matmul.Layer{Weight: l.weight.View, Bias: l.bias.View, Outputs: l.n}), append(p.Formats, l.format)
	}
	return p, ""
}

// maxSide bounds each dimension in those kernels, which count the joined outputs in 32 bits.
const maxSide = 1 << 29

// asMatrices returns x and the result with one axis of rows, and whether their strides allow that.
func asMatrices(x, out ops.View) (_, _ ops.View, folded bool) {
	x, out = x.WithAxis(0), out.WithAxis(0)
	shared := out
	shared.Strides = make([]int64, out.Rank())
	ops.FoldIntoRows(&shared, &x, &out)
	if out.Rank() == 2 && out.Shape[0] == 1 { // whose stride is arbitrary, and must not make the result look transposed
		out.Strides = slices.Concat([]int64{ops.RoundUp(out.Shape[1]*out.Type.Size(), ops.Alignment)}, out.Strides[1:])
	}
	return x, out, out.Rank() == 2
}
