package experts

import (
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// planGPU takes the route of a decoding step if it can. The other sorts the pairs, multiplies twice and combines.
func (c mixture) planGPU(b *ops.Builder, out ops.View) error {
	pairs, experts := c.keys.Count(), c.down.experts
	if b.Variant == ops.Default && c.servesStep(b) && b.Switch("step", true) {
		return c.planStep(b, out)
	}
	integers := func(shape ...int64) ops.View { return b.Scratch(tensor.Dense(tensor.Int32, shape, nil)) }
	r := routing{c.keys, experts, integers(experts + 1), integers(pairs), integers(c.keys.Shape...)}
	hidden, results := c.rowsOf(b, c.down.k), c.rowsOf(b, c.down.n)
	list := newTileList(b, pairs, experts)
	// The first product has the pairs sorted. The second lists its tiles again only if they are of another height.
	write := func(b *ops.Builder, wanted tileList) {
		if list.tileRows == 0 {
			r.sort(b, wanted)
		} else if !list.isOf(b, wanted.tileRows) {
			wanted.fromOffsets(b, r.offsets, slice(results, 1, 0, 0))
		}
		list = wanted
	}
	var err error
	if hidden.Count() > 0 && experts > 0 {
		first := product{name: "moe_gate_up", layer: c.gateUp, x: c.x, order: r.order, topK: c.keys.Shape[1], list: list, write: write}
		err = b.Part("gate_up", func(b *ops.Builder) error { return first.planGated(b, hidden, c.gate, r.offsets.Moved(4*experts)) })
	}
	if err == nil && pairs > 0 && experts > 0 {
		err = b.Part("down", product{name: "moe_down", layer: c.down, x: hidden, out: results, list: list, write: write, counter: 1}.plan)
	} else if pairs > 0 {
		write(b, list.of(maxSide, 1))
	}
	r.combine(b, out, results, c.weights, c.residual)
	return err
}

// rowsOf returns scratch with a row for each pair.
func (c mixture) rowsOf(b *ops.Builder, width int64) ops.View {
	return scratchRows(b, c.x.Type, c.keys.Count(), width)
}

func scratchRows(b *ops.Builder, t tensor.DType, rows, width int64) ops.View {
	like := tensor.Dense(t, tensor.Shape{rows, width}, nil)
	if width == 0 {
		return b.Scratch(like)
	}
	return b.AlignedScratch(ops.View{Layout: like})
}

// planGated applies the gate in the product's epilogue where that has one. listed is the number of rows with an expert.
func (p product) planGated(b *ops.Builder, hidden ops.View, g gate, listed ops.View) error {
	t, width := hidden.Type, hidden.Shape[1]
	if p.out, p.gate = hidden, g; p.variant(b) == wgmma && p.refusal(b.GPU, wgmma) == "" {
		return p.plan(b)
	}
	p.out, p.gate = scratchRows(b, t, hidden.Shape[0], p.n), gate{}
	vector := vectorWidth(width, hidden)
	err := p.plan(b)
	b.Launch(ops.Kernel{
		Name: "moe_gate_" + t.Short(), Header: "experts/gate.cuh", Design: "ApplyGate",
		Config: g.config(t).With(ops.Config{"Element": t, "Width": vector, "Index": ops.Index(hidden.Count()/vector + 256)}),
	}, ops.Grid(hidden.Count()/vector, 256, 256),
		new(ops.Params).Matrix("out", hidden).Matrix("gate_up", p.out).Address("rows", listed).Divisor("vectors", width/vector).Struct("gate", g.params(t)))
	return err
}

var derivatives = map[string]string{"relu": "ReluBackward", "gelu": "GeluBackward", "gelu_tanh": "GeluTanhBackward", "silu": "SiluBackward"}

func planGateBackward(b *ops.Builder, args []ops.Arg, out []ops.View) error {
	grad, gateUp, weights, g := args[0].View, args[1].View, args[2].View, readGate(args[3:])
	t, rows, width := grad.Type, grad.Shape[0], grad.Shape[1]
	b.Launch(ops.Kernel{
		Name: "moe_gate_backward_" + t.Short(), Header: "experts/gate.cuh", Design: "GateBackward",
		Config: g.config(t).With(ops.Config{
			"Element": t, "Weight": weights.Type, "Width": vectorWidth(width, grad, gateUp, out[0], out[1]), "Backward": ops.Template(derivatives[g.plain()], t),
		}),
	}, ops.Grid(rows, 8, 256), new(ops.Params).Matrix("gate_up_grad", out[0]).Matrix("hidden", out[1]).Matrix("weight_grad", out[2]).
		Matrix("grad", grad).Matrix("gate_up", gateUp).Matrix("weights", weights).Int("rows", rows).Int("width", width).Struct("gate", g.params(t)))
	return nil
}
