package matmul

import "gokern/gokern/internal/ops"

// Product is x (tokens, k) times several linear layers, for one launch. Its result is their results side by side or, if
// Gated, Activation of the first's times the second's.
type Product struct {
	Name       string
	X, Out     ops.View
	Layers     []Layer
	Gated      bool
	Activation string
	Factors    []ops.View // of a Gated one on dense weights: where it also stores gate and up, if it does. Both are [ops.TMAStorable].
}

// Layer is one of a [Product]'s. It has an even number of outputs, along which the result and any Bias are dense and aligned
// to pairs.
type Layer struct {
	Weight, Bias ops.View
	Outputs      int64
}

// Joined returns the result of a product with one weight of so many outputs, as which this one is planned. Only its layout
// has a meaning.
func (p Product) Joined(outputs int64) ops.View {
	out := p.Out
	out.Layout = out.Clone()
	out.Shape[1] = outputs
	return out
}

// Params returns the LinearLayers of kernels/common/layers.cuh.
func (p Product) Params() *ops.Params {
	params := new(ops.Params).Address("out", p.Out)
	var outputs, biased, first []int64
	var before int64
	for _, l := range p.Layers {
		outputs, biased = append(outputs, l.Outputs), append(biased, l.Outputs*ops.Bit(present(l.Bias)))
		first, before = append(first, before), before+l.Outputs
		if !present(l.Bias) {
			l.Bias = p.Out
		}
		params.Address("bias", l.Bias)
	}
	return params.Int("outputs", outputs...).Int("biased", biased...).Int("first", first...).Stride("pitch", p.Out, 0)
}
