package decoder

import (
	"gokern/gokern/internal/ops/attention"
	"gokern/gokern/internal/ops/decoding"
	"gokern/gokern/internal/ops/projections"
)

// This file has Hopper's route for a step that only decodes: five launches a layer, or six with experts, which load weights and old keys while those
// before them run. What they read early is written before the step's embedding, whose wait covers it.

func (b *builder) projectFused(p product) bool {
	if !b.decodes {
		return false
	}
	var residual array
	if p.residual {
		residual = p.out
	}
	args := append(p.arguments(p.x, mostLayers), p.activation, residual,
		p.norm.Weight, p.norm.Eps, p.norm.Offset, p.delta, p.deltaNorm.Weight, p.deltaNorm.Eps, p.deltaNorm.Offset, p.out)
	if p.delta.Present() {
		args = append(args, b.normed) // other blocks are still reading x when the first writes the sum
	}
	fused := b.AddFused(p.label, projections.StepLinear, args...)
	if fused && p.delta.Present() {
		b.x, b.normed = b.normed, b.x
	}
	return fused
}

// routeFused leaves the experts' input in b.normed. choice is the first arguments of a router.
func (b *builder) routeFused(p product, choice []any) bool {
	router, n := p.layers[0], p.norm
	return b.decodes && !p.delta.Present() && router.Format == "" &&
		b.AddFused(p.label, decoding.StepRouter, append(choice, b.normed, p.x, n.Weight, n.Eps, n.Offset, router.Weight, router.Bias)...)
}

func (b *builder) attendFused(l *block, keys, values array) bool {
	if !b.decodes || l.QNorm.Eps != l.KNorm.Eps || l.QNorm.Offset != l.KNorm.Offset {
		return false
	}
	heads, firstValue := b.qkv.As(b.rows, b.Heads+2*b.KVHeads, b.HeadDim), b.Heads+b.KVHeads
	return b.AddFused("attention", attention.Step,
		heads.Slice(1, 0, b.Heads), heads.Slice(1, b.Heads, firstValue), heads.Slice(1, firstValue, firstValue+b.KVHeads),
		keys, values, b.table, b.lengths, l.Rotary.Cos, l.Rotary.Sin, l.QNorm.Weight, l.KNorm.Weight, l.QNorm.Eps, l.QNorm.Offset,
		unlessZero(l.Window), l.Scale, unlessZero(l.Softcap), l.Sinks, b.attended)
}
