package plan

import (
	"iter"
	"slices"

	"gokern/gokern/internal/jit"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// This file plans a request for other numbers of tokens, to find the kernels that its caller may come to need.

// mostTokens is the longest prompt that is foreseen.
const mostTokens = 8192

// lengths yields a number of tokens from each class that may have a kernel of its own.
func lengths(yield func(int64) bool) {
	for n := int64(1); n <= mostTokens && yield(n); {
		n = ops.RowClass(n + 1 + 127*ops.Bit(n >= 2048))
	}
}

// Sources yields the plan's kernels.
func (p *Plan) Sources() iter.Seq[jit.Source] {
	return func(yield func(jit.Source) bool) {
		for _, step := range p.Steps {
			if step.Launch != nil && !yield(step.Launch.Source) {
				return
			}
		}
	}
}

// WithTokens returns the request for new results, with so many tokens in each of [ops.Op.Tokens], and if alone is set, with a
// batch of one. If the first has fewer than the rest, as the queries of a decoding step do, it keeps them.
func (r Request) WithTokens(tokens int64, alone bool) Request {
	var arrays []*ops.Arg
	r.Args, r.Out, r.Overlaps = slices.Clone(r.Args), nil, 0
	for i, param := range r.Op.Params {
		if arg := &r.Args[i]; slices.Contains(r.Op.Tokens, param.Name) && arg.Kind == ops.Array && arg.Rank() > 1 {
			arrays = append(arrays, arg)
		}
	}
	count := func(a *ops.Arg) int64 { return a.Shape[a.Rank()-2] }
	keepsFirst := len(arrays) > 1 && count(arrays[0]) < count(arrays[1])
	for i, a := range arrays {
		shape := slices.Clone(a.Shape)
		if i > 0 || !keepsFirst {
			shape[a.Rank()-2] = tokens
		}
		if alone && a.Rank() > 2 {
			shape[0] = 1
		}
		a.Layout = tensor.Dense(a.Type, shape, tensor.Order(a.Layout))
	}
	return r
}

// AtOtherLengths yields the kernels that the request would get with other numbers of tokens, many of them more than once.
func (r Request) AtOtherLengths() iter.Seq[jit.Source] {
	batches := []bool{false}
	if first := r.Args[0]; first.Rank() > 2 && first.Shape[0] > 1 {
		batches = append(batches, true)
	}
	return func(yield func(jit.Source) bool) {
		for tokens := range lengths {
			for _, alone := range batches {
				p, err := Make(r.WithTokens(tokens, alone))
				if err != nil { // another argument, such as a mask, has the present length
					continue
				}
				for source := range p.Sources() {
					if !yield(source) {
						return
					}
				}
			}
		}
	}
}
