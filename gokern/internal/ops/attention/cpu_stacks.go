package attention

import (
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
)

// stackElements are those of a stack's queries and results, which stay in the first-level cache.
const stackElements = 4096

// stacks cuts a dense batch of tiny heads into blocks of several, which share the cost of a block. They lie along one axis:
// the batch or the KV heads.
type stacks struct {
	*pass
	axis         int
	heads, along int64 // in a whole stack, and the stacks along the axis
}

// stacks returns some of one head each if the job does not suit.
func (p *pass) stacks() stacks {
	s, rows := stacks{pass: p, axis: headAxis, heads: 1}, p.queries()*p.group()
	if p.ragged != nil || p.keys() > vec.ShortRow || p.dim() == 0 {
		return s
	}
	if p.kvHeads() < min(p.batch(), 16) && !present(p.lengths) {
		s.axis = batchAxis
	}
	s.heads = max(min(blockRows/rows, stackElements/(rows*(p.dim()+p.valueDim())), p.k.Shape[s.axis]), 1)
	s.along = ops.CeilDiv(p.k.Shape[s.axis], s.heads)
	return s
}

func (s *stacks) count() int64 { return s.batch() * s.kvHeads() / s.k.Shape[s.axis] * s.along }

func (s *stacks) block(number int64) block {
	batch, kvHead := number/s.along, number%s.along*s.heads
	heads := min(s.heads, s.k.Shape[s.axis]-kvHead)
	if s.axis == batchAxis {
		batch, kvHead = kvHead, batch
	}
	own := sequence{number: batch, queryCount: s.queries(), validKeys: s.length(batch)}
	return block{pass: s.pass, sequence: own, kvHead: kvHead, count: heads * s.queries() * s.group(), more: heads - 1, axis: s.axis}
}
