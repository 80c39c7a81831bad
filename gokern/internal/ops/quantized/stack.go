package quantized

import (
	"fmt"
	"strings"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/tensor"
)

// Stack describes a checked weight (experts, n, k) to the kernels of package experts.
type Stack struct {
	w    weight
	text string
}

// NewStack takes three arguments that [ShapeOf] has accepted.
func NewStack(q, order, format ops.Arg) Stack {
	return Stack{must(readWeight([]ops.Arg{q, order, format})), format.Text}
}

// Name returns that of its codes.
func (s Stack) Name() string { return s.w.name() }

// CheckAligned refuses bytes that no kernel can load.
func (s Stack) CheckAligned() error { return s.w.checkAligned() }

// Refusal returns why the tensor cores cannot multiply it by x, if they cannot.
func (s Stack) Refusal(gpu *driver.Properties, x ops.View) string {
	if present(s.w.order) {
		return "does not take a weight with g_idx"
	}
	return job{w: s.w, x: x, out: x}.refusal(gpu, mma)
}

// Config returns a QuantizedWeight's arguments.
func (s Stack) Config() ops.Config { return s.w.config() }

// Params returns a PackedExperts.
func (s Stack) Params() *ops.Params {
	return new(ops.Params).Struct("w", s.w.params()).Struct("order", s.w.columnOrder()).Stride("stride", s.w.packed, 0)
}

// MaxSteps returns the steps of 64 columns that a stage may have.
func (s Stack) MaxSteps() int64 { return s.w.maxSteps() }

// Stage returns the size of a QuantizedStage, and its GroupSize.
func (s Stack) Stage(slabs, tokens, steps int64) (bytes, group int64) {
	return s.w.stageBytes(slabs, tokens, steps), s.w.stagedGroup(steps)
}

// Joined returns the product of x with all the slabs as one weight, and the rows from one expert to the next. Those are
// zero if the experts do not lie end to end.
func (s Stack) Joined(x ops.View) (p Product, expertRows int64) {
	experts, words := s.w.packed.Shape[0], strings.Fields(s.text)
	if present(s.w.order) || (s.w.slabs() > 1 && s.w.packed.Strides[1] != s.w.slabBytes()) ||
		(experts > 1 && s.w.packed.Strides[0] != s.w.slabs()*s.w.slabBytes()) {
		return p, 0
	}
	expertRows = s.w.slabs() * slabRows
	words[1] = fmt.Sprint(experts * expertRows)
	all := s.w.packed.With(tensor.Dense(tensor.Uint8, tensor.Shape{experts * s.w.slabs(), s.w.slabBytes()}, nil))
	return Product{
		Product: matmul.Product{X: x, Out: x, Layers: []matmul.Layer{{Weight: all, Outputs: experts * expertRows}}},
		Formats: []ops.Arg{{Kind: ops.Text, Text: strings.Join(words, " ")}},
	}, expertRows
}
