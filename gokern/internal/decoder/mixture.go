package decoder

import (
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/decoding"
	"gokern/gokern/internal/ops/experts"
)

// This file has the blocks whose MLP is a mixture of experts.

type mixture struct {
	Router       linear
	TopK         int64 `json:"top_k"`
	Normalized   bool
	Interleaved  bool
	Alpha, Limit float64

	experts int64
}

func (b *block) completeMixture() error {
	m := b.Mixture
	router, err := m.Router.shape()
	if err != nil {
		return err
	}
	down, err := b.Down.shape()
	switch {
	case err != nil:
		return err
	case len(router) != 2 || len(down) != 3 || router[0] != down[0] || len(b.GateUp) != 1:
		return fault.New(fault.Value, "the router has shape %v and down %v, but they must be (experts, inputs) and (experts, outputs, inputs), "+
			"with one gate_up", router, down)
	case m.TopK < 1 || m.TopK > router[0]:
		return fault.New(fault.Value, "top_k is %d, but must be from 1 to the number of experts, %d", m.TopK, router[0])
	}
	m.experts = router[0]
	return nil
}

// mix adds the experts' output to x, as addToX does.
func (b *builder) mix(l *block) {
	m := l.Mixture
	chosen, shares := b.chosen.As(b.rows, m.TopK), b.shares.As(b.rows, m.TopK)
	choice := []any{chosen, shares, b.ends, ops.Bit(m.Normalized)}
	if p := b.reading(product{label: "router", norm: l.MLPNorm, layers: []linear{m.Router}}); !b.routeFused(p, choice) {
		p = product{label: p.label, x: b.normalize(p), out: b.routerLogits.As(b.rows, m.experts), layers: p.layers}
		b.project(p)
		b.Add(p.label, decoding.ChooseExperts, append(choice, p.out)...)
	}
	residual, out := b.x, b.x
	if b.pending = l.PostMLPNorm; b.pending.present() {
		residual, out = array{}, b.delta
	}
	args := product{layers: []linear{l.GateUp[0], l.Down}}.arguments(b.normed, 2)
	b.Add("experts", experts.MoE, append(args, chosen, shares, l.Activation, ops.Bit(m.Interleaved), m.Alpha, unlessZero(m.Limit), residual, out)...)
}
