package matmul

import "gokern/gokern/internal/ops"

// Product is x (tokens, k) times several linear layers, for one launch. Its result is their results side by side or, if
// Gated, Activation of the first's times the second's.
type Product struct {
	Name       string
	X          ops.View
	Layers     []Layer
	Gated      bool
	Activation string
}

// Layer is one of a [Product]'s. Out is (tokens, outputs), the same for a gate and up, and all have one row stride. It and
// any Bias are dense along an even number of outputs, and aligned to pairs.
type Layer struct{ Weight, Bias, Out ops.View }

// Outputs returns the width of the layer's result.
func (l Layer) Outputs() int64 { return columns(l.Out) }

// Tiles returns how many tiles of so many outputs the layers have, if none spans two.
func (p Product) Tiles(width int64) (count int64) {
	for _, l := range p.Layers {
		count += ops.CeilDiv(l.Outputs(), width)
	}
	return count
}

// Joined returns the result of a product with one weight of so many outputs, as which this one is planned. Only its layout
// has a meaning.
func (p Product) Joined(outputs int64) ops.View {
	out := p.Layers[0].Out
	out.Layout = out.Clone()
	out.Shape[1] = outputs
	return out
}

// Params returns the LinearLayers of kernels/common/layers.cuh, for tiles of so many outputs.
func (p Product) Params(width int64) *ops.Params {
	params := new(ops.Params)
	for _, l := range p.Layers {
		params.Address("out", l.Out)
	}
	var outputs, biased, first []int64
	var tiles int64
	for _, l := range p.Layers {
		outputs, biased = append(outputs, l.Outputs()), append(biased, l.Outputs()*ops.Bit(present(l.Bias)))
		first, tiles = append(first, tiles), tiles+ops.CeilDiv(l.Outputs(), width)
		if !present(l.Bias) {
			l.Bias = l.Out
		}
		params.Address("bias", l.Bias)
	}
	return params.Int("outputs", outputs...).Int("biased", biased...).Int("first", first...).Stride("pitch", p.Layers[0].Out, 0)
}
