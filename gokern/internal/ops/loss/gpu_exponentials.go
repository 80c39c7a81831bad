package loss

import (
	"cmp"
	"slices"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/tensor"
)

// exponentials is the [layer] of kernels/loss/exponentials.cuh. Its rows of the logits' gradient each lack a factor, which
// goes to the far smaller arrays on either side of them.
type exponentials struct {
	*onGPU
	c                                            call
	references, summaries, targetLogits, factors ops.View
	overflowed                                   ops.View
	wide                                         ops.View // float32, as large as a chunk of x
}

// narrowestTile is the fewest columns that have a summary.
const narrowestTile = 64

func (g *onGPU) layer(c call, x ops.View, chunk int64) layer {
	serves := g.GPU.Arch == 90 && x.Type == tensor.BFloat16 && c.softcap.Kind == ops.None && c.smoothing.Kind == ops.None &&
		x.Shape[1] > 0 && x.Shape[1] <= ops.MaxChain(x.Type) && ops.TMAAligned(x) && ops.TMAAligned(c.weight)
	if !serves || !g.Switch("exponentials", chunk*c.classes() >= 1<<22 && chunk > 64) {
		return logits{g, c}
	}
	perToken := func(t tensor.DType, count int64) ops.View { return g.scratch(t, chunk, count) }
	return &exponentials{
		onGPU: g, c: c, references: perToken(tensor.Int32, 2), summaries: perToken(tensor.Float32, 2*ops.CeilDiv(c.classes(), narrowestTile)),
		targetLogits: perToken(tensor.Float32, 1), factors: perToken(tensor.Float32, 1), overflowed: g.scratch(tensor.Int32),
		wide: perToken(tensor.Float32, ops.RoundUp(x.Shape[1], 8)*ops.Bit(c.differentiates())),
	}
}

func (e *exponentials) holdsLogits() bool { return e.c.differentiates() }

// The stages of kernels/loss/references.cuh.
const (
	guess = iota
	check
	finish
)

func (e *exponentials) forward(r rows, x ops.View) {
	e.launch(guess, r, x, 0)
	e.launch(check, r, x, e.multiply(r, x, false))
	e.launch(finish, r, x, e.multiply(r, x, true))
}

// multiply returns the tiles across the classes.
func (e *exponentials) multiply(r rows, x ops.View, again bool) (tiles int64) {
	out := r.gradient
	if out.Present() {
		out.Layout = out.Clone()
		out.Shape[1] = out.Strides[0] / out.Type.Size()
	}
	e.err = cmp.Or(e.err, matmul.Fusion{
		Name: "exponentials", X: x, Weight: e.c.weight, Bias: e.c.bias, Out: out, Header: "loss/exponentials.cuh", Design: "LogitExponentials",
		Complete: func(config ops.Config, p *ops.Params, tileN int64) {
			config["Gradient"], tiles = out.Present(), ops.CeilDiv(e.c.classes(), tileN)
			p.Address("references", e.references).Address("summaries", e.summaries).Address("overflowed", e.overflowed).Bool("again", again)
		},
	}.Plan(e.part("logits")))
	return tiles
}

func (e *exponentials) launch(stage int64, r rows, x ops.View, tiles int64) {
	const threads = 128
	bias, grads, losses := e.c.bias.Or(r.target), r.grad.Or(r.target), r.losses.Or(r.target)
	e.Launch(ops.Kernel{
		Name: "loss_references_" + x.Type.Short(), Header: "loss/references.cuh", Design: "LossReferences",
		Config: ops.Config{"Element": x.Type, "Target": r.target.Type},
	}, ops.Grid(x.Shape[0], threads/ops.WarpSize, threads), new(ops.Params).Matrix("x", x).Matrix("weight", e.c.weight).
		Matrix("gradient", r.gradient.Or(x)).Address("bias", bias).Address("targets", r.target).Address("grads", grads).
		Address("count", r.count.Or(x)).Address("losses", losses).Address("factors", e.factors).Address("target_logits", e.targetLogits).
		Address("references", e.references).Address("summaries", e.summaries).Address("overflowed", e.overflowed).
		Stride("bias_step", bias, 0).Stride("target_step", r.target, 0).Stride("grad_step", grads, 0).Stride("loss_step", losses, 0).
		Bool("has_gradient", r.gradient.Present()).Bool("has_bias", e.c.bias.Present()).Bool("has_grads", r.grad.Present()).
		Bool("has_count", r.count.Present()).Bool("has_losses", r.losses.Present()).Int("stage", stage).Int("tokens", x.Shape[0]).
		Int("inputs", x.Shape[1]).Int("classes", e.c.classes()).Int("tiles", tiles).Int("ignore_index", r.ignoreIndex))
}

// like returns the start of wide as an aligned matrix of v's shape.
func (e *exponentials) like(v ops.View, t tensor.DType) ops.View {
	found := e.wide.With(tensor.Dense(t, e.wide.Shape, nil))
	found.Shape = slices.Clone(v.Shape)
	return found
}

func (e *exponentials) scale(to, from ops.View) {
	elementwise.Map{Name: "scale_rows", Formula: "Mul", Compute: tensor.Float32}.Plan(e.Builder, to, from.AsArg(), slice(e.factors, 0, to.Shape[0]).AsArg())
}

func (e *exponentials) toInput(p matmul.Partial) {
	out := p.Out
	p.Out = e.like(out, tensor.Float32)
	e.product(p)
	e.scale(out, p.Out)
}

func (e *exponentials) weighted(x ops.View) ops.View {
	scaled := e.like(x, x.Type)
	e.scale(scaled, x)
	return scaled
}

func (e *exponentials) weights(to ops.View) { e.copy(to, slice(e.factors, 0, to.Shape[0])) }
