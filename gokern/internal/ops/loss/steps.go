package loss

import (
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/tensor"
)

// This file puts the losses together from a few kinds of step, in the same way on either back end.

// backEnd plans those steps, or carries them out. It keeps the first error.
type backEnd interface {
	scratch(t tensor.DType, shape ...int64) ops.View
	copy(to, from ops.View)
	ones(v ops.View)
	linear(out ops.View, args []ops.Arg)
	product(p matmul.Partial)
	rows(r rows)

	// total sets out to the call's reduction of losses or, without those, to the number of its targets that are not ignored.
	total(c call, out, losses ops.View)

	// chunk returns how many tokens' logits to hold at a time, given how many the memory allows.
	chunk(tokens, most int64) int64
	layer(c call, x ops.View, chunk int64) layer
}

// rows is the pass over some logits. It writes losses and gradient where those are present, and the last may be the logits.
type rows struct {
	call             // of which the target, grad and settings count
	logits, gradient ops.View
	losses           ops.View
	count            ops.View // if present, it divides the gradient
	scale            float64  // multiplies it
}

// begin returns the pass over all rows, but for its logits and gradient.
func (c call) begin(e backEnd, mean bool) rows {
	r := rows{call: c, losses: c.loss, scale: 1}
	if c.loss.Present() && c.reduction != "none" {
		r.losses = e.scratch(c.loss.Type, c.target.Shape...)
	}
	if c.grad.Present() {
		r.grad = c.grad.With(c.grad.BroadcastTo(c.target.Shape))
	}
	if mean && c.target.Count() > 0 {
		r.count = e.scratch(c.x.Type.Compute())
		e.total(c, r.count, ops.View{})
	}
	return r
}

func (c call) finish(e backEnd, r rows) {
	if c.loss.Present() && c.reduction != "none" {
		e.total(c, c.loss, r.losses)
	}
}

func crossEntropy(c call, e backEnd) {
	r := c.begin(e, c.reduction == "mean" && c.xGrad.Present())
	if r.logits, r.gradient = c.x, c.xGrad; c.target.Count() > 0 {
		e.rows(r)
	}
	c.finish(e, r)
}

const (
	logitsBytes  = 1 << 30        // that a chunk's logits may take
	scratchBytes = 2<<30 - 32<<20 // that a chunk may take, together with the sums of the weight's gradient
	leastBytes   = 1 << 28        // that it may take however large those are
)

// mostTokens returns how many a chunk has memory for, if a token's logits take so many bytes.
func (c call) mostTokens(logits int64) int64 {
	besides := logits/16 + 4*c.weight.Shape[1] + 64 // the most that any layer takes for a token
	if !c.weightGrad.Present() {
		// Only the sums of that gradient, over which each chunk passes, make the largest chunks any faster.
		return max(logitsBytes*5/8/(logits+besides), 1)
	}
	return max(min(logitsBytes/logits, max(scratchBytes-sumsBytes(c.weightGrad, c.x.Type), leastBytes)/(logits+besides)), 1)
}

// linearCrossEntropy takes the tokens in chunks. A chunk's logits become their own gradient, for two more products.
func linearCrossEntropy(c call, e backEnd) {
	tokens, t := c.target.Count(), c.x.Type
	widened := t == tensor.Float16 && !c.grad.Present() // as WithGradients says
	all := c.begin(e, c.reduction == "mean" && c.differentiates() && !widened)
	defer c.finish(e, all)
	if tokens == 0 {
		return
	}
	if widened {
		all.scale = halfScale
	}
	lead := c.target.Rank()
	x, target, grads := flatInput(e, c.x, lead), flatInput(e, c.target, lead), flatInput(e, all.grad, lead)
	losses, keepLosses := flatOutput(e, all.losses, lead)
	xGrad, keepXGrad := flatOutput(e, c.xGrad, lead)
	defer keepLosses()
	defer keepXGrad()

	pitch := ops.RoundUp(c.classes(), 128/t.Size())
	chunk := e.chunk(tokens, c.mostTokens(pitch*t.Size()))
	l, ofWeight := e.layer(c, x, chunk), newSums(e, "weight_grad", c.weightGrad, chunk < tokens)
	var ofBias sums
	var held, weights ops.View
	if l.holdsLogits() {
		held = e.scratch(t, chunk, pitch)
		held.Shape[1] = c.classes()
	}
	if c.biasGrad.Present() {
		ofBias, weights = newSums(e, "bias_grad", c.biasGrad.WithAxis(0), chunk < tokens), e.scratch(t, chunk, 1)
	}
	for lo := int64(0); lo < tokens; lo += chunk {
		hi, r := min(lo+chunk, tokens), all
		r.logits, r.target, r.grad, r.losses = slice(held, 0, hi-lo), slice(target, lo, hi), slice(grads, lo, hi), slice(losses, lo, hi)
		if c.differentiates() {
			r.gradient = r.logits
		}
		l.forward(r, slice(x, lo, hi))
		if xGrad.Present() && xGrad.Count() > 0 {
			l.toInput(matmul.Partial{Name: "x_grad", Out: slice(xGrad, lo, hi), A: r.gradient, B: transpose(c.weight)})
		}
		if ofWeight.out.Present() {
			ofWeight.add(e, transpose(r.gradient), transpose(l.weighted(slice(x, lo, hi))), lo == 0, hi == tokens)
		}
		if ofBias.out.Present() {
			l.weights(slice(weights, 0, hi-lo))
			ofBias.add(e, transpose(slice(weights, 0, hi-lo)), transpose(r.gradient), lo == 0, hi == tokens)
		}
	}
}
