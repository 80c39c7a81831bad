package plan

import (
	"fmt"
	"iter"
	"slices"

	"gokern/gokern/internal/jit"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// This file plans a request for other numbers of tokens, to find the kernels that its caller may come to need.

// mostTokens is the longest prompt that is foreseen.
const mostTokens = 8192

// fewTokens is the most for which a kernel may be compiled for their exact number.
const fewTokens = 8

// lengths yields a number of tokens from each class that may have a kernel of its own.
func lengths(yield func(int64) bool) {
	for n := int64(1); n <= mostTokens && yield(n); {
		if n++; n > fewTokens {
			n = ops.RowClass(n + 127*ops.Bit(n > 2048))
		}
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

// withTokens returns the request for new results, with so many tokens in each of [ops.Op.Tokens], and if alone is set, with a
// batch of one. Only those that have the most now change, so a decoding step keeps its queries, and one scale stays one.
func (r Request) withTokens(tokens int64, alone bool) Request {
	var arrays []*ops.Arg
	most := int64(0)
	r.Args, r.Out, r.Overlaps = slices.Clone(r.Args), nil, 0
	for i, param := range r.Op.Params {
		if arg := &r.Args[i]; slices.Contains(r.Op.Tokens, param.Name) && arg.Kind == ops.Array && arg.Rank() > 1 {
			arrays, most = append(arrays, arg), max(most, arg.Shape[arg.Rank()-2])
		}
	}
	for _, a := range arrays {
		shape := slices.Clone(a.Shape)
		if shape[a.Rank()-2] == most {
			shape[a.Rank()-2] = tokens
		}
		if alone && a.Rank() > 2 {
			shape[0] = 1
		}
		a.Layout = tensor.Dense(a.Type, shape, tensor.Order(a.Layout))
	}
	return r
}

// AtAnyLength returns a text that the requests share which differ only in their number of tokens. It reports false if that
// cannot change alone, since another argument, such as a mask, has it too.
func (r Request) AtAnyLength() (key string, ok bool) {
	general := r.withTokens(mostTokens, false)
	if _, err := r.Op.Check(general.Args); err != nil {
		return "", false
	}
	return fmt.Sprint(r.Op.Name, r.Variant, r.RowMajor, general.Args), true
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
				p, err := Make(r.withTokens(tokens, alone))
				if err != nil {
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
