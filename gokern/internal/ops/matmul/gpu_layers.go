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

func (w *joined) biased() bool {
	return slices.ContainsFunc(w.Layers, func(l Layer) bool { return present(l.Bias) })
}

// stored returns the results for each accumulator.
func (w *joined) stored() float64 { return scaled(w.Gated, 0.5) + flag(w.Factors != nil) }

// fits reports whether a thread would hold both accumulators of each gated output. Factors leave by TMA, in whole sectors.
func (w *joined) fits(t tiling) bool {
	if w.Factors != nil {
		return !w.alongM && t.n%32 == 0 && t.clusterK == 1
	}
	return !w.Gated || (w.alongM && t.mmaM() == 2) || (!w.alongM && t.n%16 == 0)
}

// Refusal returns why dense weights of 16 bits cannot be multiplied in one launch on Hopper, if they cannot.
func (p Product) Refusal() string {
	for _, l := range p.Layers {
		if !ops.TMAAligned(l.Weight) || l.Outputs%8 != 0 || !ops.TMAStorable(p.Out) {
			return "needs a multiple of 8 outputs from each weight, and rows of the weights and the result that are dense and aligned to 16 bytes"
		}
	}
	return ""
}

// Plan adds that launch.
func (p Product) Plan(b *ops.Builder) error {
	weight := p.Layers[0].Weight
	weight.Layout = weight.Clone()
	weight.Shape[0] = columns(p.Out) << ops.Bit(p.Gated)
	out := p.Joined(rows(weight))
	none := ops.View{Layout: tensor.Layout{}.BroadcastTo(out.Shape)}
	return job{
		name: p.Name, out: out, a: b.Aligned(p.Name, p.X), b: weight, bias: none, residual: none, activation: p.Activation, joined: joined{Product: p},
	}.planWgmma(b)
}

// layersWgmma returns the kernel, given its mainloop's arguments.
func (j job) layersWgmma(t tiling, scheduler ops.TileScheduler, config ops.Config) (ops.Kernel, *ops.Params) {
	w, out, outColumns := j.joined, j.joined.Out, t.n
	x, tokens, outputs, sharingX, cuts := j.a, t.m, t.n, t.clusterN, t.clusterM
	if w.alongM {
		x, tokens, outputs, sharingX, cuts, out = j.b, t.n, t.m, t.clusterM, t.clusterN, transpose(out)
	}
	if w.Gated { // a slice is one weight's half of a tile
		cuts, outColumns = 2, t.n>>ops.Bit(!w.alongM)
	}
	p, slice, first := new(ops.Params).Struct("x", operandMaps(x, tokens, sharingX)), outputs/cuts, int64(0)
	for _, l := range w.Layers {
		for _, height := range []int64{slice, (first + l.Outputs) % slice, min((slice-first%slice)%slice, l.Outputs)} { // of WeightMaps' boxes
			m := ops.TensorMapOf(l.Weight, swizzleBytes/j.size(), height*ops.Bit(height <= l.Outputs))
			m.Promote256 = promotes256(l.Weight)
			p.TensorMap("weights", m)
		}
		first += l.Outputs * ops.Bit(!w.Gated)
	}
	whole, rest := outMaps(out, j.store(t), outColumns)
	p.TensorMap("out", whole).TensorMap("out_rest", rest)
	header, design := "matmul/layers.cuh", "LayersWgmma"
	for _, factor := range w.Factors {
		header, design = "matmul/gated_forward.cuh", "GatedForward"
		whole, rest = outMaps(factor, tmaStore, outColumns)
		p.TensorMap("factors", whole).TensorMap("factors", rest)
	}
	p.Struct("job", new(ops.Params).Int("tokens", rows(x)).Int("outputs", columns(w.Out)).Int("k", j.k())).
		Struct("layers", w.Params()).TileScheduler("scheduler", scheduler)
	return ops.Kernel{
		Name: fmt.Sprintf("%s_%s_%s", j.name, wgmma, x.Type.Short()), Header: header, Design: design,
		Config: config.With(ops.Config{
			"Element": x.Type, "Layers": len(w.Layers), "Gated": w.Gated, "Swapped": w.alongM, "Activation": ActivationFormula(j.activation, x.Type),
			"Biased": w.biased(),
		}),
	}, p
}
