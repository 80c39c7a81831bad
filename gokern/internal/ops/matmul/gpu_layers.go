package matmul

import (
	"fmt"
	"slices"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// This file plans kernels/matmul/layers.cuh, whose tiling is chosen as for one product with the weights joined.

// joined is the layers that a job's weight stands for. A plain job has none.
type joined struct {
	Product
	alongM bool // they are operand a
}

// tiles returns how many a result of m by n has along each.
func (w *joined) tiles(m, n int64, t tiling) (tilesM, tilesN int64) {
	switch tilesM, tilesN = ops.CeilDiv(m, t.m), ops.CeilDiv(n, t.n); {
	case w.Layers == nil || w.Gated:
	case w.alongM:
		tilesM = w.Tiles(t.m)
	default:
		tilesN = w.Tiles(t.n)
	}
	return tilesM, tilesN
}

// stored returns the results for each accumulator.
func (w *joined) stored() float64 { return scaled(w.Gated, 0.5) }

// fits reports whether a thread would hold both accumulators of each gated output.
func (w *joined) fits(t tiling) bool {
	return !w.Gated || (w.alongM && t.mmaM() == 2) || (!w.alongM && t.n%16 == 0)
}

// Refusal returns why dense weights of 16 bits cannot be multiplied in one launch on Hopper, if they cannot.
func (p Product) Refusal() string {
	for _, l := range p.Layers {
		if !ops.TMAAligned(l.Weight) || !ops.TMAStorable(l.Out) {
			return "needs a multiple of 8 outputs from each weight, and rows of the weights and the result that are dense and aligned to 16 bytes"
		}
	}
	return ""
}

// Plan adds that launch.
func (p Product) Plan(b *ops.Builder) error {
	weight := p.Layers[0].Weight
	weight.Layout = weight.Clone()
	weight.Shape[0] = p.Tiles(1)
	out := p.Joined(rows(weight))
	none := ops.View{Layout: tensor.Layout{}.BroadcastTo(out.Shape)}
	return job{
		name: p.Name, out: out, a: b.Aligned(p.Name, p.X), b: weight, bias: none, residual: none, activation: p.Activation, joined: joined{Product: p},
	}.planWgmma(b)
}

// layersWgmma returns the kernel, given its mainloop's arguments.
func (j job) layersWgmma(t tiling, scheduler ops.TileScheduler, config ops.Config) (ops.Kernel, *ops.Params) {
	w, results, outColumns := j.joined, j.joined.Layers, t.n
	x, tokens, outputs, sharingX, sharingWeights := j.a, t.m, t.n, t.clusterN, t.clusterM
	if w.alongM {
		x, tokens, outputs, sharingX, sharingWeights = j.b, t.n, t.m, t.clusterM, t.clusterN
	}
	if w.Gated { // a block that multicasts loads all of one weight's half
		results, outputs, sharingWeights, outColumns = results[:1], outputs/2, 1, t.n>>ops.Bit(!w.alongM)
	}
	weights := new(ops.Params)
	for i, l := range w.Layers {
		weights.Struct(fmt.Sprintf("at[%d]", i), operandMaps(l.Weight, outputs, sharingWeights))
	}
	p := new(ops.Params).Struct("x", operandMaps(x, tokens, sharingX)).Struct("weights", weights)
	for _, l := range results {
		if j.store(t) == transposedTMAStore {
			l.Out = transpose(l.Out)
		}
		whole, rest := outMaps(l.Out, j.store(t), outColumns)
		p.TensorMap("out", whole).TensorMap("out", rest)
	}
	p.Struct("job", new(ops.Params).Int("tokens", rows(x)).Int("k", j.k())).Struct("layers", w.Params(outputs)).TileScheduler("scheduler", scheduler)
	return ops.Kernel{
		Name: fmt.Sprintf("%s_%s_%s", j.name, wgmma, x.Type.Short()), Header: "matmul/layers.cuh", Design: "LayersWgmma",
		Config: config.With(ops.Config{
			"Element": x.Type, "Layers": len(w.Layers), "Gated": w.Gated, "Swapped": w.alongM, "Activation": ActivationFormula(j.activation, x.Type),
			"Biased": slices.ContainsFunc(w.Layers, func(l Layer) bool { return present(l.Bias) }),
		}),
	}, p
}
