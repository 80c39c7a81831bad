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
	logits(out, x, weight, bias ops.View)
	product(p matmul.Partial)
	rows(r rows)

	// total sets out to the call's reduction of losses or, without those, to the number of its targets that are not ignored.
	total(c call, out, losses ops.View)

	// chunk returns how many tokens' logits to hold at a time, given how many the memory allows.
	chunk(tokens, most int64) int64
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

// The bytes that a chunk's logits may take.
const (
	logitsBytes      = 1 << 30
	scratchBytes     = 2<<30 - 16<<20 // together with the sums of the weight's gradient
	leastLogitsBytes = 1 << 28        // however large those are
)

// linearCrossEntropy takes the tokens in chunks. A chunk's logits become their own gradient, for two more products.
func linearCrossEntropy(c call, e backEnd) {
	tokens, classes, t := c.target.Count(), c.classes(), c.x.Type
	differentiates, widened := false, false
	for _, v := range []ops.View{c.xGrad, c.weightGrad, c.biasGrad} {
		differentiates, widened = differentiates || v.Present(), widened || (v.Present() && v.Type != t)
	}
	all := c.begin(e, c.reduction == "mean" && differentiates && !widened)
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

	// Each chunk after the first costs a pass over the sums of the weight's gradient. Without those, half the size is as fast.
	pitch, room := ops.RoundUp(classes, 128/t.Size()), int64(logitsBytes/2)
	if c.weightGrad.Present() {
		room = min(max(scratchBytes-sumsBytes(c.weightGrad, t), leastLogitsBytes), logitsBytes)
	}
	chunk := e.chunk(tokens, max(room/(pitch*t.Size()), 1))
	held := e.scratch(t, chunk, pitch)
	held.Shape[1] = classes
	ofWeight := newSums(e, "weight_grad", c.weightGrad, chunk < tokens)
	var ofBias sums
	var ones ops.View
	if c.biasGrad.Present() {
		ofBias, ones = newSums(e, "bias_grad", c.biasGrad.WithAxis(0), chunk < tokens), e.scratch(t, 1, chunk)
		e.ones(ones)
	}
	for lo := int64(0); lo < tokens; lo += chunk {
		hi, r := min(lo+chunk, tokens), all
		r.logits, r.target, r.grad, r.losses = slice(held, 0, hi-lo), slice(target, lo, hi), slice(grads, lo, hi), slice(losses, lo, hi)
		if differentiates {
			r.gradient = r.logits
		}
		e.logits(r.logits, slice(x, lo, hi), c.weight, c.bias)
		e.rows(r)
		if xGrad.Present() && xGrad.Count() > 0 {
			e.product(matmul.Partial{Name: "x_grad", Out: slice(xGrad, lo, hi), A: r.gradient, B: transpose(c.weight)})
		}
		ofWeight.add(e, transpose(r.logits), transpose(slice(x, lo, hi)), lo == 0, hi == tokens)
		if ones.Present() {
			ofBias.add(e, transpose(slice(transpose(ones), 0, hi-lo)), transpose(r.logits), lo == 0, hi == tokens)
		}
	}
}
