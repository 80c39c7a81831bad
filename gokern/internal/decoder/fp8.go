package decoder

import (
	"slices"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/fp8"
	"gokern/gokern/internal/tensor"
)

// This file has the products on FP8 tensor cores, whose input is first quantised.

// fp8Input is the Fp8Input of python/gokern/_decoder/_rounding.py. It is zero for a layer whose input is never quantised.
type fp8Input struct {
	LeastRows     int64 `json:"least_rows"`
	Columns       int64
	WeightColumns int64 `json:"weight_columns"`
}

const fp8Group = 128 // the fewest columns that share a scale

func (f fp8Input) serves(rows int64) bool { return f.LeastRows > 0 && rows >= f.LeastRows }

// alike reports whether layers can share one quantised input and one product, or none of them ever has such an input.
func alike(layers []linear) bool {
	return !slices.ContainsFunc(layers, func(l linear) bool { return l.FP8Input != layers[0].FP8Input })
}

// widestFP8 returns the most inputs of a layer whose input may be quantised.
func (m *model) widestFP8() (widest int64) {
	layers := []linear{m.Head}
	for _, b := range m.Blocks {
		layers = slices.Concat(layers, b.QKV, b.GateUp, []linear{b.Output, b.Down})
	}
	if slices.ContainsFunc(layers, func(l linear) bool { return l.FP8Input.LeastRows > 0 }) {
		widest = max(m.Embedding.Shape[1], m.Heads*m.HeadDim, m.widestMLP)
	}
	return widest
}

// projectFP8 is [builder.project] for layers that are alike, and are not a merged gate and up. Any norm is part of the quantising.
func (b *builder) projectFP8(p product) {
	rows, width, groups := p.x.Shape[0], p.x.Shape[1], int64(1)
	columns := p.layers[0].FP8Input.Columns
	if columns > 0 {
		groups = ops.CeilDiv(width, columns)
	}
	codes := b.codes.As(rows, width)
	scales := array{Address: b.codeScales.Address, Layout: tensor.Dense(tensor.Float32, tensor.Shape{rows, groups}, []int{1, 0})}
	rest := []any{int64(1), unlessZero(columns), codes.Type.String(), codes, scales}
	switch n := p.norm; {
	case p.delta.Present():
		b.normalizeDelta(p)
		b.Add(p.label, fp8.RMSNorm, slices.Concat([]any{p.delta, p.x, n.Weight, n.Eps, unlessZero(n.Offset)}, rest, []any{p.x})...)
	case n.present():
		b.Add(p.label, fp8.RMSNorm, append([]any{p.x, nil, n.Weight, n.Eps, unlessZero(n.Offset)}, rest...)...)
	default:
		b.Add(p.label, fp8.Quantize, append([]any{p.x}, rest...)...)
	}
	multiply := func(op *ops.Op, layers int, others ...any) {
		b.Add(p.label, op, slices.Concat([]any{codes}, p.arguments(scales, layers), others, []any{p.out.Type.String(), p.out})...)
	}
	switch {
	case p.residual:
		multiply(fp8.ScaledLinear, 1, nil, p.out)
	case p.activation != "":
		multiply(fp8.ScaledGatedLinear, 2, p.activation)
	default:
		multiply(fp8.ScaledMultiLinear, mostLayers)
	}
}
