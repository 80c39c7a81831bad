package decoder

import (
	"slices"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/attention"
	"gokern/gokern/internal/ops/decoding"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/ops/projections"
	"gokern/gokern/internal/ops/quantized"
	"gokern/gokern/internal/ops/rows"
)

// This file chooses the operations for the two kinds of work in a step.

// product is one to three linear layers of one input, with what comes before and after them.
type product struct {
	label  string
	x, out array

	delta     array // if there is one, x += deltaNorm(delta) comes first
	deltaNorm norm
	norm      norm // of x, if there is one

	layers     []linear
	activation string // if there is one, the layers are the gate and up, or one quantised layer that has both
	residual   bool   // the one layer is added to out
}

// mostLayers is how many layers multi_linear has parameters for.
const mostLayers = 3

// arguments returns an input and so many layers, of which those beyond the product's are None.
func (p product) arguments(x array, count int) []any {
	layers, args := make([]linear, count), []any{x}
	copy(layers, p.layers)
	for _, l := range layers {
		args = append(args, l.Weight, l.Order, l.Format, l.Bias)
	}
	return args
}

func (b *builder) project(p product) {
	inFP8 := slices.ContainsFunc(p.layers, func(l linear) bool { return l.FP8Input.serves(p.x.Shape[0]) })
	if !inFP8 && b.projectFused(p) {
		return
	}
	switch apart := inFP8 && !alike(p.layers); {
	case p.activation != "" && (apart || len(p.layers) == 1):
		b.projectThenGate(p)
	case apart:
		b.projectApart(p)
	case inFP8:
		b.projectFP8(p)
	default:
		b.projectFloats(p)
	}
}

// projectFloats multiplies x in its own type.
func (b *builder) projectFloats(p product) {
	x := b.normalize(p)
	args := p.arguments(x, len(p.layers))
	switch l := p.layers[0]; {
	case p.residual && l.Format != "":
		b.Add(p.label, quantized.QuantizedLinear, append(args, nil, nil, p.out, p.out)...)
	case p.residual:
		b.Add(p.label, matmul.Linear, x, l.Weight, l.Bias, nil, p.out, "exact", p.out)
	case p.activation == "":
		b.Add(p.label, projections.MultiLinear, append(p.arguments(x, mostLayers), nil, p.out)...)
	default:
		b.Add(p.label, projections.GatedLinear, append(args, p.activation, nil, p.out)...)
	}
}

// projectThenGate stores the gate and up side by side.
func (b *builder) projectThenGate(p product) {
	n, plain := p.out.Shape[1], p
	plain.activation, plain.out = "", b.both.As(b.rows, 2*n)
	b.project(plain)
	if gate, up := plain.out.Slice(1, 0, n), plain.out.Slice(1, n, 2*n); p.activation == "silu" {
		b.Add(p.label, elementwise.SiluMul, gate, up, p.out)
	} else {
		b.Add(p.label, elementwise.GeluMul, gate, up, []string{"none", "tanh"}[ops.Bit(p.activation == "gelu_tanh")], p.out)
	}
}

// projectApart gives each layer a product of its own.
func (b *builder) projectApart(p product) {
	x, first := b.normalize(p), int64(0)
	for _, l := range p.layers {
		shape, err := l.shape()
		if err != nil || len(shape) != 2 || first+shape[0] > p.out.Shape[1] {
			break
		}
		b.project(product{label: p.label, x: x, out: p.out.Slice(1, first, first+shape[0]), layers: []linear{l}})
		first += shape[0]
	}
	if first != p.out.Shape[1] && b.Err == nil {
		b.Err = fault.New(fault.Value, "%s: the layers must be matrices with %d outputs in all", p.label, p.out.Shape[1])
	}
}

// normalize adds what comes before a product's layers, and returns their input.
func (b *builder) normalize(p product) array {
	if !p.norm.present() {
		return p.x
	}
	normed := b.normed.As(p.x.Shape...)
	if n := p.norm; p.delta.Present() {
		b.normalizeDelta(p)
		b.Add(p.label, rows.AddRMSNorm, p.delta, p.x, n.Weight, n.Eps, unlessZero(n.Offset), normed, p.x)
	} else {
		b.Add(p.label, rows.RMSNorm, p.x, n.Weight, n.Eps, unlessZero(n.Offset), normed)
	}
	return normed
}

func (b *builder) normalizeDelta(p product) {
	b.Add(p.label, rows.RMSNorm, p.delta, p.deltaNorm.Weight, p.deltaNorm.Eps, unlessZero(p.deltaNorm.Offset), p.delta)
}

// attend takes b.qkv to b.attended, and stores the keys and values. If the step decodes, there are no owners or offsets.
func (b *builder) attend(l *block, keys, values array) {
	if b.attendFused(l, keys, values) {
		return
	}
	b.Add("attention", decoding.RotateAndCache, keys, values, b.qkv, l.Rotary.Cos, l.Rotary.Sin, b.table, b.ends, b.owners,
		l.QNorm.Weight, l.QNorm.Eps, l.QNorm.Offset, l.KNorm.Weight, l.KNorm.Eps, l.KNorm.Offset, b.Heads, b.q)
	b.Add("attention", attention.Paged, b.q, keys, values, b.table, b.lengths, b.offsets,
		"bottom_right", unlessZero(l.Window), l.Scale, unlessZero(l.Softcap), l.Sinks, nil, nil, nil, nil, b.attended)
}

func unlessZero[T int64 | float64](value T) any {
	if value == 0 {
		return nil
	}
	return value
}
